//! A configuration file, as `gnmic subscribe` and `gnmic collector` read it.

mod environment;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use farside_api::gnmic::rest::{Config, Entries, PROCESSORS_KEY};
use farside_api::{Result, permanent};
use serde::Deserialize;
use serde_json::{Map, Value, json};

pub(crate) use self::environment::{Environment, expand, from_process};
use self::environment::{expand_text, override_keys};
use crate::check::{Findings, check_with};
use crate::config::{ConfigKeys, PluginConfig, decode};
use crate::loader::Loader;
use crate::targets::{DEFAULT_KEYS, TargetDefaults};
use crate::tls::TlsFiles;
use crate::tunnel::GNMI_TYPE;

const SECTIONS: [&str; 6] =
    ["targets", "subscriptions", "outputs", "inputs", "processors", "tunnel-target-matches"];
/// The other keys that are read here.
const SETTINGS: [&str; 9] = [
    "use-tunnel-server",
    "api",
    "api-server",
    "address",
    "loader",
    "targets-file",
    "format",
    "log",
    "debug",
];
pub(crate) const GNMI_SERVER: &str = "gnmi-server";
const SERVERS: [&str; 2] = [GNMI_SERVER, "tunnel-server"];
/// Without one of these, what is collected would be wrong: missing, doubled or undecoded.
const UNSUPPORTED: [&str; 5] =
    ["clustering", "proxy-from-env", "proto-file", "calculate-latency", "request-extensions"];
/// With `subscribe-` in front, each is a default for every subscription.
const SUBSCRIPTION_DEFAULTS: [&str; 6] =
    ["mode", "stream-mode", "sample-interval", "heartbeat-interval", "qos", "depth"];
const TYPES_WITH_FORMAT: [&str; 6] = ["file", "tcp", "udp", "nats", "jetstream", "kafka"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct ApiServer {
    pub address: String,
    pub enable_metrics: bool,
    pub tls: Option<TlsFiles>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct TunnelServer {
    pub address: String,
    pub tls: Option<TlsFiles>,
    /// As in `tunnel-target-matches`.
    targets: Vec<Value>,
}

/// What only a file sets. It holds for every configuration that the API is given too.
#[derive(Default)]
pub(crate) struct Settings {
    pub defaults: TargetDefaults,
    pub actions: Arc<Entries>,
    /// The entry of an output that gets every message.
    pub gnmi_server: Option<Value>,
    pub has_tunnel_server: bool,
}

impl Settings {
    pub fn plugin(&self, name: &str, entry: &Value, config: &Config) -> PluginConfig {
        PluginConfig::new(name, entry, &config.processors, &self.actions)
    }
}

pub(crate) struct ConfigFile {
    pub api: Option<ApiServer>,
    pub logs: bool,
    pub config: Config,
    pub settings: Settings,
    pub tunnel: Option<TunnelServer>,
    pub loader: Option<Loader>,
    /// Of the parts that are not in `config`.
    pub findings: Findings,
}

/// gnmic reads every key of a file in lower case, names and tags too. So that a name still finds
/// its entry, it is changed where it is used as well.
fn lower_keys(value: &mut Value, is_name: bool) {
    match value {
        Value::String(name) if is_name && !name.contains('$') => *name = name.to_lowercase(),
        Value::Array(items) => items.iter_mut().for_each(|item| lower_keys(item, is_name)),
        Value::Object(fields) => {
            for (key, mut field) in std::mem::take(fields) {
                let key = if key.contains('$') { key } else { key.to_lowercase() };
                let names_entries = ["subscriptions", "outputs", "processors", PROCESSORS_KEY]
                    .contains(&key.as_str())
                    && field.is_array();
                let is_flag = ["subscribe-name", "subscribe-output"].contains(&key.as_str());
                lower_keys(&mut field, names_entries || is_flag || (is_name && key == "name"));
                fields.insert(key, field);
            }
        }
        _ => {}
    }
}

/// For names that came from the environment or a loader.
pub(crate) fn with_lower_references(mut entry: Value) -> Value {
    for key in ["subscriptions", "outputs", PROCESSORS_KEY] {
        entry.get_mut(key).into_iter().for_each(|names| lower_keys(names, true));
    }
    entry
}

/// A list, or one text with commas or spaces.
fn take_words(keys: &mut ConfigKeys, key: &str) -> Result<Vec<String>> {
    if !keys.unread.get(key).is_some_and(Value::is_string) {
        return keys.take(key);
    }
    let text: String = keys.take(key)?;
    Ok(text.split([',', ' ']).filter(|word| !word.is_empty()).map(String::from).collect())
}

fn set_default(entry: &mut Value, key: &str, value: &Value) {
    if let Some(fields) = entry.as_object_mut()
        && fields.get(key).is_none_or(|given| given.is_null() || given == "")
    {
        fields.insert(key.into(), value.clone());
    }
}

impl ConfigFile {
    /// An error is about the whole file. An entry that is refused is left out.
    pub fn read(mut file: Value, environment: &Environment) -> Result<Self> {
        file = decode::<Option<Map<_, _>>>(&file)?.unwrap_or_default().into();
        lower_keys(&mut file, false);
        override_keys(
            &mut file,
            &[&SECTIONS[..], &SETTINGS, &DEFAULT_KEYS, &SERVERS, &UNSUPPORTED].concat(),
            environment,
        );
        let mut all = ConfigKeys::new(&file)?;
        let keys = &mut all;
        for (key, value) in &mut keys.unread {
            let is_text_section = key == "targets" && value.is_string();
            if [&SETTINGS[..], &DEFAULT_KEYS, &SERVERS].concat().contains(&key.as_str())
                || is_text_section
            {
                expand(value, key, environment)?;
            }
        }
        keys.refuse(&UNSUPPORTED)?;
        let mut findings = Findings::default();
        let gnmi_server = keys.take::<Option<Map<_, _>>>(GNMI_SERVER)?.map(|mut entry| {
            entry.insert("type".into(), "gnmi".into());
            Value::from(entry)
        });
        let mut tunnel: Option<TunnelServer> = keys.take("tunnel-server")?;
        let mut matches =
            tunnel.as_mut().map(|server| std::mem::take(&mut server.targets)).unwrap_or_default();
        if keys.take("use-tunnel-server")? && matches.is_empty() {
            matches.push(json!({"type": GNMI_TYPE}));
        }
        let address: Option<String> = keys.take("api")?;
        let api = keys.take::<Option<ApiServer>>("api-server")?;
        let mut api = api.or(address.is_some().then(ApiServer::default));
        if let Some(api) = api.as_mut().filter(|api| api.address.is_empty()) {
            api.address = address.unwrap_or_default();
        }
        let logs = keys.take::<bool>("log")? | keys.take::<bool>("debug")?;

        let path: Option<String> = keys.take("targets-file")?;
        let entry = keys.take::<Option<Value>>("loader")?;
        let mut loader = None;
        if let Some(entry) = path.map(|path| json!({"type": "file", "path": path})).or(entry) {
            let read = Loader::read(&entry).map(|(read, keys)| {
                loader = Some(read);
                keys.finish()
            });
            findings.record("loader", read);
        }
        let mut config = read_sections(keys, environment, &mut findings)?;
        for (index, mut entry) in matches.into_iter().enumerate() {
            entry
                .get_mut("config")
                .into_iter()
                .for_each(|target| *target = with_lower_references(target.take()));
            config.tunnel_target_matches.insert(format!("tunnel-server.targets.{index:04}"), entry);
        }
        let has_targets = loader.is_some()
            || !config.targets.is_empty()
            || !config.tunnel_target_matches.is_empty();
        let is_quiet: bool = keys.take("subscribe-quiet")?;
        if has_targets && !is_quiet && file["outputs"].as_object().is_none_or(Map::is_empty) {
            config.outputs.insert("default-stdout".into(), json!({"type": "file"}));
        }
        apply_flags(keys, &mut config)?;
        let settings = Settings {
            defaults: TargetDefaults::take(keys)?,
            actions: keys.take::<Entries>("actions")?.into(),
            gnmi_server,
            has_tunnel_server: tunnel.is_some(),
        };

        // A map or a list under another key holds anchors, or is for another of gnmic's commands.
        keys.unread.retain(|_, value| !value.is_object() && !value.is_array());
        findings.record("the file", Ok(all.finish()));
        Ok(Self { api, logs, config, settings, tunnel, loader, findings })
    }

    pub fn check(&self) -> Findings {
        let mut config = self.config.clone();
        config
            .outputs
            .extend(self.settings.gnmi_server.clone().map(|entry| (GNMI_SERVER.into(), entry)));
        let Findings { refusals, warnings } = check_with(&config, &self.settings);
        Findings {
            refusals: [&self.findings.refusals[..], &refusals].concat(),
            warnings: [&self.findings.warnings[..], &warnings].concat(),
        }
    }
}

fn read_sections(
    keys: &mut ConfigKeys,
    environment: &Environment,
    findings: &mut Findings,
) -> Result<Config> {
    let mut addresses = take_words(keys, "address")?;
    if keys.unread.get("targets").is_some_and(Value::is_string) && addresses.is_empty() {
        addresses = take_words(keys, "targets")?;
    }
    // As in gnmic, `address` takes the place of `targets`.
    if !addresses.is_empty() {
        let targets = addresses.into_iter().map(|address| (address, Value::Null));
        keys.unread.insert("targets".into(), targets.collect());
    }
    let mut sections = Map::new();
    for section in SECTIONS {
        let mut entries = Map::new();
        for (name, mut entry) in keys.take::<Entries>(section)? {
            let expanded = expand(&mut entry, &name, environment)
                .and_then(|()| expand_text(&name, "its name", environment));
            match expanded {
                Ok(name) => drop(entries.insert(name, with_lower_references(entry))),
                Err(cause) => findings.record(format!("{section} {name}"), Err(cause)),
            }
        }
        sections.insert(section.into(), entries.into());
    }
    decode(&sections.into())
}

/// In a file, gnmic also takes the flags of its commands.
fn apply_flags(keys: &mut ConfigKeys, config: &mut Config) -> Result<()> {
    let paths = take_words(keys, "subscribe-path")?;
    if !paths.is_empty() {
        let mut entry = json!({"paths": paths});
        for key in ["prefix", "target", "set-target", "updates-only", "suppress-redundant"] {
            entry[key] = keys.take(&format!("subscribe-{key}"))?;
        }
        config.subscriptions = [("default".into(), entry)].into();
    }
    for key in SUBSCRIPTION_DEFAULTS {
        if let Some(value) = keys.take::<Option<Value>>(&format!("subscribe-{key}"))? {
            config.subscriptions.values_mut().for_each(|entry| set_default(entry, key, &value));
        }
    }
    if let Some(format) = keys.take::<Option<Value>>("format")? {
        let outputs = config.outputs.values_mut();
        let outputs =
            outputs.filter(|entry| TYPES_WITH_FORMAT.iter().any(|name| entry["type"] == *name));
        outputs.for_each(|entry| set_default(entry, "format", &format));
    }
    let mut select = |flag: &str, entries: &mut Entries| {
        let names = take_words(keys, flag)?;
        if let Some(name) = names.iter().find(|name| !entries.contains_key(*name)) {
            return Err(permanent!("{flag}: the file has no {name:?}; correct it"));
        }
        entries.retain(|name, _| names.is_empty() || names.contains(name));
        Ok(names)
    };
    select("subscribe-output", &mut config.outputs)?;
    let names = select("subscribe-name", &mut config.subscriptions)?;
    if !names.is_empty() {
        let targets = config.targets.values_mut().filter_map(Value::as_object_mut);
        targets.for_each(|target| drop(target.remove("subscriptions")));
    }
    Ok(())
}
