//! A connection to NATS, for an output or an input.

use std::time::Duration;

use async_nats::{Client, ConnectOptions, ServerAddr};
use farside_api::gnmic::Span;

use crate::settings::Keys;
use crate::tls::{Limits, TlsFiles};

/// Enough for what the client usually reads in one turn. It drops the rest.
const MOST_UNREAD_MESSAGES: usize = 1 << 20;

pub(crate) struct Nats {
    servers: Vec<ServerAddr>,
    username: String,
    password: String,
    tls: Option<TlsFiles>,
    /// Between tries.
    pub pause: Duration,
}

impl Nats {
    pub fn read(keys: &mut Keys) -> Result<Self, String> {
        let servers: Result<Vec<ServerAddr>, _> = keys
            .text("address", "localhost:4222")?
            .split(',')
            .map(|own| own.trim().parse())
            .collect();
        let servers = servers.map_err(|_| "address: it must be like nats://HOST:4222")?;
        let in_address = |part: fn(&ServerAddr) -> Option<&str>| {
            servers.iter().find_map(part).unwrap_or_default()
        };
        Ok(Self {
            username: keys.text("username", in_address(ServerAddr::username))?,
            password: keys.text("password", in_address(ServerAddr::password))?,
            tls: keys.take("tls")?,
            pause: Span::or(keys.take("connect-time-wait")?, 2),
            servers,
        })
    }

    /// Once made, it connects again by itself.
    pub async fn connect(&self) -> Result<Client, String> {
        let pause = self.pause;
        let mut options =
            ConnectOptions::new().name("farside").ping_interval(Duration::from_secs(10));
        options = options
            .subscription_capacity(MOST_UNREAD_MESSAGES)
            .reconnect_delay_callback(move |tries| if tries > 1 { pause } else { Duration::ZERO });
        if !self.username.is_empty() {
            options = options.user_and_password(self.username.clone(), self.password.clone());
        }
        if let Some(files) = &self.tls {
            options = options.require_tls(true).tls_client_config(files.client(Limits::default())?);
        }
        options
            .connect(&self.servers)
            .await
            .map_err(|error| format!("cannot connect to NATS: {error}"))
    }
}
