//! Reading one entry of a configuration. No message quotes a value, as that may be a password.

use std::net::{SocketAddr, ToSocketAddrs};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use socket2::{Domain, Socket, Type};

/// They tune or instrument gnmic's own workers, and change nothing that is written.
const TUNING: [&str; 6] =
    ["name", "debug", "enable-metrics", "num-workers", "num-writers", "concurrency-limit"];

pub(crate) fn lacks(what: &str) -> String {
    format!("Farside's collector lacks {what}; do without it, or run gnmic's image")
}

pub(crate) fn decode<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let (path, said) = (error.path().to_string(), error.into_inner().to_string());
        let cause = match said.rsplit_once(", expected ") {
            _ if said.starts_with("unknown field") => return lacks(&format!("the key {path}")),
            Some((_, expected)) => format!("it must be {}", expected.replace("struct ", "a map: ")),
            None => said,
        };
        if path == "." { cause } else { format!("{path}: {cause}") }
    })
}

/// The keys of an entry that have yet to be read.
pub(crate) struct Keys(pub Map<String, Value>);

impl Keys {
    pub fn of(entry: &Value) -> Result<Self, String> {
        let mut all: Map<_, _> = decode::<Option<_>>(entry)?.unwrap_or_default();
        all.retain(|_, value| !value.is_null());
        Ok(Self(all))
    }

    pub fn take<T: DeserializeOwned + Default>(&mut self, key: &str) -> Result<T, String> {
        let read = |value| decode(&value).map_err(|why| format!("{key}: {why}"));
        self.0.remove(key).map_or_else(|| Ok(T::default()), read)
    }

    /// A text, which stands for `default` if it is absent or empty.
    pub fn text(&mut self, key: &str, default: &str) -> Result<String, String> {
        self.take(key).map(|own: String| if own.is_empty() { default.into() } else { own })
    }

    /// Refuses any that is left.
    pub fn finish(self) -> Result<(), String> {
        if let Some(key) = self.0.keys().find(|key| !TUNING.contains(&key.as_str())) {
            return Err(lacks(&format!("the key {key}")));
        }
        self.0.keys().for_each(|key| {
            tracing::info!(key, "this key is for gnmic's own workers, and is not needed")
        });
        Ok(())
    }
}

/// With no host, as in `:9804`, it listens on every address of both families.
pub(crate) fn listen(address: &str) -> Result<tokio::net::TcpListener, String> {
    let bind = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(1024)?;
        tokio::net::TcpListener::from_std(socket.into())
    };
    let first = |address: &str| {
        bind(address.to_socket_addrs()?.next().ok_or(std::io::ErrorKind::AddrNotAvailable)?)
    };
    let bound = match address.starts_with(':') {
        true => first(&format!("[::]{address}")).or_else(|_| first(&format!("0.0.0.0{address}"))),
        false => first(address),
    };
    bound.map_err(|error| format!("cannot listen on {address}: {error}"))
}
