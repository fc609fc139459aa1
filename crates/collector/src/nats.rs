//! A connection to NATS, for an output or an input.

use std::time::Duration;

use async_nats::{Client, ConnectOptions, ServerAddr};
use farside_api::gnmic::GnmicDuration;
use farside_api::{Result, permanent, transient};

use crate::config::ConfigKeys;
use crate::tls::TlsFiles;

/// Enough for what the client usually reads in one turn. It drops the rest.
const MAX_UNREAD_MESSAGES: usize = 1 << 20;

/// What follows the stream's name in a subject of JetStream.
#[derive(Clone, Copy, Default, PartialEq, serde::Deserialize)]
pub(crate) enum SubjectFormat {
    #[default]
    #[serde(rename = "static", alias = "")]
    Static,
    #[serde(rename = "target.subscription")]
    TargetSubscription,
    #[serde(rename = "subscription.target")]
    SubscriptionTarget,
    #[serde(rename = "subscription.target.path")]
    Path,
    #[serde(rename = "subscription.target.pathKeys")]
    PathWithKeys,
}

pub(crate) struct Nats {
    servers: Vec<ServerAddr>,
    username: String,
    password: String,
    tls: Option<TlsFiles>,
    /// Between tries.
    pub interval: Duration,
}

impl Nats {
    pub fn read(keys: &mut ConfigKeys) -> Result<Self> {
        let address = keys.text("address", "localhost:4222")?;
        let servers: Result<Vec<ServerAddr>, _> =
            address.split(',').map(|server| server.trim().parse()).collect();
        let servers =
            servers.map_err(|_| permanent!("address: it must be like nats://HOST:4222"))?;
        let in_address = |part: fn(&ServerAddr) -> Option<&str>| {
            servers.iter().find_map(part).unwrap_or_default()
        };
        Ok(Self {
            username: keys.text("username", in_address(ServerAddr::username))?,
            password: keys.text("password", in_address(ServerAddr::password))?,
            tls: keys.take("tls")?,
            interval: GnmicDuration::or(keys.take("connect-time-wait")?, 2),
            servers,
        })
    }

    pub fn read_stream(keys: &mut ConfigKeys) -> Result<String> {
        let is_invalid = |c: char| c.is_whitespace() || ".*>/\\".contains(c);
        let name = Some(keys.text("stream", "")?);
        name.filter(|name| !name.is_empty() && !name.contains(is_invalid))
            .ok_or(permanent!("stream: it must be a name, with no space, dot, slash, * or >"))
    }

    /// Once made, it connects again by itself.
    pub async fn connect(&self) -> Result<Client> {
        let interval = self.interval;
        let delay = move |tries| if tries > 1 { interval } else { Duration::ZERO };
        let mut options = ConnectOptions::new()
            .name("farside")
            .ping_interval(Duration::from_secs(10))
            .subscription_capacity(MAX_UNREAD_MESSAGES)
            .reconnect_delay_callback(delay);
        if !self.username.is_empty() {
            options = options.user_and_password(self.username.clone(), self.password.clone());
        }
        if let Some(files) = &self.tls {
            options = options.require_tls(true).tls_client_config(files.client()?);
        }
        let client = options.connect(&self.servers).await;
        client.map_err(|error| transient!("cannot connect to NATS: {error}"))
    }
}
