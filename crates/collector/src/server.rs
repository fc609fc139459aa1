//! Serving HTTP, for the REST API and for Prometheus.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use farside_api::{Error, Result, transient};
use farside_link::tls::Server;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

use crate::tls::TlsFiles;

const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// With no host, as in `:9804`, it listens on every address of both families.
pub(crate) fn listen(address: &str) -> Result<TcpListener> {
    let bind = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(1024)?;
        TcpListener::from_std(socket.into())
    };
    let first = |address: &str| {
        bind(address.to_socket_addrs()?.next().ok_or(std::io::ErrorKind::AddrNotAvailable)?)
    };
    let bound = match address.starts_with(':') {
        true => first(&format!("[::]{address}")).or_else(|_| first(&format!("0.0.0.0{address}"))),
        false => first(address),
    };
    bound.map_err(|error| transient!("cannot listen on {address}: {error}"))
}

/// When its certificate is renewed, it starts again with the new one.
pub(crate) fn serve(
    listener: TcpListener,
    routes: axum::Router,
    tls: Option<TlsFiles>,
) -> Result<impl Future<Output = Result<()>>> {
    let first =
        tls.map(|files| Ok::<_, Error>((files.contents(), files.server()?, files))).transpose()?;
    let serve = async move {
        let Some((mut contents, mut config, files)) = first else {
            return axum::serve(listener, routes).await;
        };
        let listener = listener.into_std()?;
        loop {
            let listener = TcpListener::from_std(listener.try_clone()?)?;
            (contents, config) = tokio::select! {
                () = Server::from(config).serve(listener, routes.clone(), IDLE_TIMEOUT) => return Ok(()),
                renewed = files.renewed(&contents) => renewed,
            };
        }
    };
    Ok(async move { serve.await.map_err(Error::transient) })
}
