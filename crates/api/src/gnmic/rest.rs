//! What an operator and a collector say to each other, in gnmic's keys.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Encoding, GnmicDuration, History, Labels};

pub const APPLY: &str = "/api/v1/config/apply";
pub const TARGETS: &str = "/api/v1/targets";
pub const HEALTH: &str = "/api/v1/healthz";
pub const EVENTS: &str = "/api/v1/sse";
/// Only Farside's collector has this route.
pub const LEASE: &str = "/api/v1/lease";
/// A pod whose lease is older than this checks whether it is cut off.
pub const LEASE_DURATION: std::time::Duration = std::time::Duration::from_secs(10);
pub const PROCESSORS_KEY: &str = "event-processors";

pub type Entries = BTreeMap<String, Value>;

/// All that a collector is to do. Each entry is decoded apart, so that one fault spoils no other.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Config {
    #[serde(deserialize_with = "entries")]
    pub targets: Entries,
    #[serde(deserialize_with = "entries")]
    pub subscriptions: Entries,
    #[serde(deserialize_with = "entries")]
    pub outputs: Entries,
    #[serde(deserialize_with = "entries")]
    pub inputs: Entries,
    #[serde(deserialize_with = "entries")]
    pub processors: Entries,
    #[serde(deserialize_with = "entries")]
    pub tunnel_target_matches: Entries,
}

/// What the operator sends a pod every few seconds.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Lease {
    /// Other pods of its Cluster. If it reaches none of them, it is cut off.
    pub peers: Vec<std::net::SocketAddr>,
}

/// Go writes an empty map as null.
fn entries<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Entries, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

fn is_zero<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A struct of gnmic's keys, from which a zero value is left out.
macro_rules! gnmic_config {
    ($(#[$about:meta])* $name:ident { $($(#[$more:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$about])*
        #[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, rename_all = "kebab-case")]
        pub struct $name {
            $($(#[$more])* #[serde(skip_serializing_if = "is_zero")] pub $field: $type,)*
        }
    };
}

gnmic_config! {
    /// It holds credentials, so it has no `Debug`.
    TargetConfig {
        name: String,
        address: String,
        username: String,
        password: String,
        token: String,
        auth_scheme: String,
        metadata: Labels,
        timeout: Option<GnmicDuration>,
        retry_timer: Option<GnmicDuration>,
        encoding: Option<Encoding>,
        insecure: bool,
        skip_verify: Option<bool>,
        tls_ca: String,
        tls_cert: String,
        tls_key: String,
        tls_server_name: String,
        tls_version: String,
        tls_min_version: String,
        tls_max_version: String,
        cipher_suites: Vec<String>,
        tcp_keepalive: Option<GnmicDuration>,
        grpc_keepalive: Option<GrpcKeepalive>,
        proxy: String,
        gzip: bool,
        event_tags: Labels,
        subscriptions: Vec<String>,
        outputs: Vec<String>,
    }
}

gnmic_config! {
    /// gnmic's own operator sends these under their names in Go.
    GrpcKeepalive {
        #[serde(alias = "Time")]
        time: Option<GnmicDuration>,
        #[serde(alias = "Timeout")]
        timeout: Option<GnmicDuration>,
        #[serde(alias = "PermitWithoutStream")]
        permit_without_stream: bool,
    }
}

gnmic_config! {
    SubscriptionConfig {
        name: String,
        prefix: String,
        target: String,
        set_target: bool,
        models: Vec<String>,
        paths: Vec<String>,
        mode: String,
        stream_mode: String,
        encoding: Option<Encoding>,
        qos: Option<u32>,
        sample_interval: Option<GnmicDuration>,
        heartbeat_interval: Option<GnmicDuration>,
        suppress_redundant: bool,
        updates_only: bool,
        depth: u32,
        history: Option<History>,
        stream_subscriptions: Vec<SubscriptionConfig>,
        outputs: Vec<String>,
    }
}

/// The body of a refusal. Farside's collector also gives one with a 200, for what it left out; each
/// then starts with a section and a key, as in `outputs default/core/bus: `.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ApiErrors {
    pub errors: Vec<String>,
}

/// What has a state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[derive(strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Section {
    Targets,
    Outputs,
    Inputs,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[derive(strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Phase {
    Running,
    Failed,
    Stopping,
    Stopped,
    Paused,
    #[default]
    #[serde(other)]
    Starting,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct State {
    pub intended_state: String,
    pub state: Phase,
    #[serde(skip_serializing_if = "is_zero")]
    pub failed_reason: String,
    pub last_updated: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_zero")]
    pub connection_state: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub subscriptions: BTreeMap<String, Phase>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EventType {
    Create,
    Update,
    Delete,
}

/// The data of one server-sent event.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct StateEvent {
    pub timestamp: Option<Timestamp>,
    pub store: String,
    pub kind: Section,
    pub name: String,
    pub event_type: EventType,
    pub object: Option<State>,
}

/// Hides the credentials in some of a configuration.
pub fn mask_secrets(value: &mut Value) {
    const SECRET: [&str; 8] =
        ["password", "token", "credential", "secret", "username", "headers", "metadata", "seed"];
    fn hide(value: &mut Value) {
        match value {
            Value::Object(fields) => fields.values_mut().for_each(hide),
            other => *other = "***".into(),
        }
    }
    match value {
        Value::Object(fields) => {
            for (key, field) in fields {
                // An entry's own key has slashes, and may have any of those words.
                let is_secret = !key.contains('/')
                    && SECRET.iter().any(|word| key.to_lowercase().contains(word));
                if is_secret { hide(field) } else { mask_secrets(field) }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(mask_secrets),
        Value::String(text) => *text = mask_address(text),
        _ => {}
    }
}

/// An address without its user, password and query. Other text stays as it is.
fn mask_address(text: &str) -> String {
    let (address, query) = match text.split_once('?') {
        // Unless the mark is a part of the password.
        Some((address, rest)) if address.contains("://") && !rest.contains('@') => {
            (address, "?***")
        }
        _ => (text, ""),
    };
    match (address.split_once("://"), address.rsplit_once('@')) {
        (Some((scheme, _)), Some((_, host))) => format!("{scheme}://***@{host}{query}"),
        (None, Some((userinfo, host))) if userinfo.contains(':') && host.contains(':') => {
            format!("***@{host}")
        }
        _ => format!("{address}{query}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn credentials_are_masked_wherever_they_lie() {
        let mut config = json!({"a/token-ring": {
            "password": 1234, "sasl": {"user": "u", "password": "horse"}, "headers": {"X-Key": "horse"},
            "address": "nats://u:horse@one:4222", "url": "http://db/write?p=horse", "proxy": "socks5://u:ho?rse@p:1",
            "bare": "u:horse@one:4222", "path": "/metrics",
        }});
        mask_secrets(&mut config);
        let expected = json!({"a/token-ring": {
            "password": "***", "sasl": {"user": "u", "password": "***"}, "headers": {"X-Key": "***"},
            "address": "nats://***@one:4222", "url": "http://db/write?***", "proxy": "socks5://***@p:1",
            "bare": "***@one:4222", "path": "/metrics",
        }});
        assert_eq!(config, expected);
    }
}
