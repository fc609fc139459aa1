//! Reading one entry of a configuration. No message quotes a value, as that may be a password.

use std::sync::Arc;

use farside_api::gnmic::rest::{Entries, PROCESSORS_KEY};
use farside_api::{Error, Result, permanent};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// They tune or instrument gnmic's own workers, and change nothing that is written.
const TUNING_KEYS: [&str; 19] = [
    "name",
    "debug",
    "enable-metrics",
    "num-workers",
    "num-writers",
    "concurrency-limit",
    "buffer-size",
    "target-buffer-size",
    "max-msg-size",
    "health-check-period",
    "healthz-disable-logging",
    "grpc-read-buffer-size",
    "grpc-write-buffer-size",
    "grpc-conn-window-size",
    "grpc-window-size",
    "grpc-static-conn-window-size",
    "grpc-static-stream-window-size",
    "cluster-name",
    "instance-name",
];

pub(crate) fn unsupported(what: &str) -> Error {
    permanent!("Farside's collector lacks {what}; do without it, or run gnmic's image")
}

pub(crate) fn decode<T: DeserializeOwned>(value: &Value) -> Result<T> {
    decode_noting(value, |_| {})
}

/// `unknown` is told the path of each key that `T` lacks.
fn decode_noting<T: DeserializeOwned>(value: &Value, mut unknown: impl FnMut(String)) -> Result<T> {
    let mut note = |path: serde_ignored::Path| unknown(path.to_string().replace("?.", ""));
    let value = serde_ignored::Deserializer::new(value, &mut note);
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = error.path().to_string();
        let message = error.into_inner().to_string();
        let cause = match message.rsplit_once(", expected ") {
            Some((_, expected)) => format!("it must be {}", expected.replace("struct ", "a map: ")),
            None => message,
        };
        if path == "." { Error::Permanent(cause) } else { permanent!("{path}: {cause}") }
    })
}

/// An output's or an input's entry, and those of the processors that it uses.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct PluginConfig {
    pub name: String,
    pub entry: Value,
    pub processors: Entries,
    /// All that the file has.
    pub actions: Arc<Entries>,
}

impl PluginConfig {
    pub fn new(name: &str, entry: &Value, all: &Entries, actions: &Arc<Entries>) -> Self {
        let mut names = Vec::from_iter(entry[PROCESSORS_KEY].as_array().into_iter().flatten());
        let mut processors = Entries::new();
        while let Some(name) = names.pop() {
            if let Some((name, found)) = name.as_str().and_then(|name| all.get_key_value(name))
                && processors.insert(name.clone(), found.clone()).is_none()
            {
                let steps = found["event-combine"]["processors"].as_array().into_iter().flatten();
                names.extend(steps.map(|step| &step["name"]));
            }
        }
        Self { name: name.into(), entry: entry.clone(), processors, actions: actions.clone() }
    }
}

/// The keys of an entry that have yet to be read.
#[derive(Default)]
pub(crate) struct ConfigKeys {
    pub unread: Map<String, Value>,
    /// The paths of keys that have no effect, below those that were read.
    ignored: Vec<String>,
}

impl ConfigKeys {
    pub fn new(entry: &Value) -> Result<Self> {
        let mut unread: Map<_, _> = decode::<Option<_>>(entry)?.unwrap_or_default();
        unread.retain(|_, value| !value.is_null());
        Ok(Self { unread, ignored: Vec::new() })
    }

    pub fn take<T: DeserializeOwned + Default>(&mut self, key: &str) -> Result<T> {
        let Some(value) = self.unread.remove(key) else { return Ok(T::default()) };
        let read = decode_noting(&value, |path| self.ignored.push(format!("{key}.{path}")));
        read.map_err(|error| error.context(key))
    }

    /// Reads all that are left as one struct.
    pub fn take_rest<T: DeserializeOwned>(&mut self) -> Result<T> {
        let rest = std::mem::take(&mut self.unread).into();
        decode_noting(&rest, |path| self.ignored.push(path))
    }

    /// Reads an entry that this one holds or names.
    pub fn nested<T>(
        &mut self,
        name: &str,
        entry: &Value,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut keys = Self::new(entry).map_err(|error| error.context(name))?;
        let found = read(&mut keys).map_err(|error| error.context(name))?;
        self.ignored.extend(keys.finish().into_iter().map(|key| format!("{key} of {name}")));
        Ok(found)
    }

    /// A text, which stands for `default` if it is absent or empty.
    pub fn text(&mut self, key: &str, default: &str) -> Result<String> {
        self.take(key).map(|text: String| if text.is_empty() { default.into() } else { text })
    }

    /// It stands for `default` if it is absent or zero.
    pub fn batch_size(&mut self, key: &str, default: usize) -> Result<usize> {
        self.take(key).map(|size: usize| if size == 0 { default } else { size.min(100_000) })
    }

    /// Fails if one of these is set: gnmic acts on them, and this collector cannot.
    pub fn refuse(&mut self, keys: &[&str]) -> Result<()> {
        let is_set = |value: Value| {
            value != false && value != "" && value.as_array().is_none_or(|items| !items.is_empty())
        };
        let mut set = keys.to_vec();
        set.retain(|key| self.unread.remove(*key).is_some_and(is_set));
        if set.is_empty() {
            Ok(())
        } else {
            Err(unsupported(&format!("the key {}", set.join(", "))))
        }
    }

    /// The keys that have no effect, as they have none in gnmic, and that may be mistakes.
    pub fn finish(self) -> Vec<String> {
        let all = self.unread.into_iter().map(|(key, _)| key).chain(self.ignored);
        all.filter(|key| !TUNING_KEYS.contains(&key.trim_start_matches("api-server."))).collect()
    }
}
