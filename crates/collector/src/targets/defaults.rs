//! From a target's entry, and a file's defaults for every target, to what is dialled.

use std::net::Ipv6Addr;

use farside_api::gnmic::rest::TargetConfig;
use farside_api::{Result, permanent};
use serde_json::{Map, Value};

use crate::config::{ConfigKeys, decode};

/// The keys at the top of a file that stand for those of each target.
pub(crate) const DEFAULT_KEYS: [&str; 20] = [
    "port",
    "retry",
    "timeout",
    "metadata",
    "encoding",
    "insecure",
    "skip-verify",
    "gzip",
    "username",
    "password",
    "token",
    "auth-scheme",
    "tls-ca",
    "tls-cert",
    "tls-key",
    "tls-server-name",
    "tls-version",
    "tls-min-version",
    "tls-max-version",
    "log-tls-secret",
];
const DEFAULT_PORT: u16 = 57400;

#[derive(Default)]
pub(crate) struct TargetDefaults {
    port: Option<u16>,
    keys: Map<String, Value>,
}

/// Takes what YAML and the environment make of a value: a password of digits, or `"true"`.
pub(super) fn normalize(keys: &mut Map<String, Value>) {
    for (key, value) in keys {
        let is_text = ["name", "address", "username", "password", "token"].contains(&key.as_str());
        match (key.as_str(), &*value) {
            ("encoding", Value::String(name)) => {
                *value = name.to_uppercase().replace('-', "_").into()
            }
            ("insecure" | "skip-verify" | "gzip", Value::String(text)) => {
                *value = text.to_lowercase().parse::<bool>().map_or(value.clone(), Value::Bool)
            }
            (_, Value::Number(number)) if is_text || key.ends_with("version") => {
                *value = number.to_string().into()
            }
            _ => {}
        }
    }
}

fn with_port(address: &str, port: u16) -> String {
    match address.trim() {
        address if address.parse::<Ipv6Addr>().is_ok() => format!("[{address}]:{port}"),
        address if address.ends_with(']') || !address.contains(':') => format!("{address}:{port}"),
        address => address.into(),
    }
}

impl TargetDefaults {
    pub fn take(file: &mut ConfigKeys) -> Result<Self> {
        let given = DEFAULT_KEYS.iter().filter_map(|key| file.unread.remove_entry(*key));
        let mut keys = Map::from_iter(given);
        let port = keys.remove("port").map(|port| {
            let text = port.as_str().map_or(port.to_string(), String::from);
            text.parse().map_err(|_| permanent!("port: it must be a number up to 65535"))
        });
        if let Some(retry) = keys.remove("retry") {
            keys.insert("retry-timer".into(), retry);
        }
        normalize(&mut keys);
        decode::<TargetConfig>(&keys.clone().into())?;
        Ok(Self { port: port.transpose()?, keys })
    }

    pub fn read(&self, name: &str, entry: &Value) -> Result<(TargetConfig, ConfigKeys)> {
        let mut keys = ConfigKeys::new(entry)?;
        keys.refuse(&["proto-files", "proto-dirs"])?;
        // Only gnmic's clustering reads these.
        keys.unread.remove("tags");
        normalize(&mut keys.unread);
        for (key, value) in &self.keys {
            keys.unread.entry(key).or_insert_with(|| value.clone());
        }
        let mut target: TargetConfig = keys.take_rest()?;
        for text in
            [&mut target.name, &mut target.address].into_iter().filter(|text| text.is_empty())
        {
            *text = name.into();
        }
        let port = self.port.unwrap_or(DEFAULT_PORT);
        let addresses = target.address.split(',').map(|address| with_port(address, port));
        target.address = Vec::from_iter(addresses).join(",");
        Ok((target, keys))
    }
}
