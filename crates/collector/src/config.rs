//! Reading one entry of a configuration. No message quotes a value, as that may be a password.

use farside_api::gnmic::rest::{Entries, PROCESSORS_KEY};
use farside_api::{Error, Result, permanent};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// They tune or instrument gnmic's own workers, and change nothing that is written.
const IGNORED_KEYS: [&str; 6] =
    ["name", "debug", "enable-metrics", "num-workers", "num-writers", "concurrency-limit"];

pub(crate) fn unsupported(what: &str) -> Error {
    permanent!("Farside's collector lacks {what}; do without it, or run gnmic's image")
}

pub(crate) fn decode<T: DeserializeOwned>(value: &Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = error.path().to_string();
        let message = error.into_inner().to_string();
        let cause = match message.rsplit_once(", expected ") {
            _ if message.starts_with("unknown field") => {
                return unsupported(&format!("the key {path}"));
            }
            Some((_, expected)) => format!("it must be {}", expected.replace("struct ", "a map: ")),
            None => message,
        };
        if path == "." { Error::Permanent(cause) } else { permanent!("{path}: {cause}") }
    })
}

/// An output's or an input's entry, and those of its processors.
#[derive(Clone, PartialEq)]
pub(crate) struct PluginConfig {
    pub entry: Value,
    pub processors: Vec<(String, Option<Value>)>,
}

impl PluginConfig {
    pub fn new(entry: &Value, processors: &Entries) -> Self {
        let names = entry[PROCESSORS_KEY].as_array().into_iter().flatten();
        let resolve = |name: &str| (name.into(), processors.get(name).cloned());
        let processors = names.filter_map(Value::as_str).map(resolve).collect();
        Self { entry: entry.clone(), processors }
    }
}

/// The keys of an entry that have yet to be read.
pub(crate) struct ConfigKeys(pub Map<String, Value>);

impl ConfigKeys {
    pub fn new(entry: &Value) -> Result<Self> {
        let mut all: Map<_, _> = decode::<Option<_>>(entry)?.unwrap_or_default();
        all.retain(|_, value| !value.is_null());
        Ok(Self(all))
    }

    pub fn take<T: DeserializeOwned + Default>(&mut self, key: &str) -> Result<T> {
        let read = |value| decode(&value).map_err(|error| error.context(key));
        self.0.remove(key).map_or_else(|| Ok(T::default()), read)
    }

    /// A text, which stands for `default` if it is absent or empty.
    pub fn text(&mut self, key: &str, default: &str) -> Result<String> {
        self.take(key).map(|text: String| if text.is_empty() { default.into() } else { text })
    }

    /// It stands for `default` if it is absent or zero.
    pub fn batch_size(&mut self, key: &str, default: usize) -> Result<usize> {
        self.take(key).map(|size: usize| if size == 0 { default } else { size.min(100_000) })
    }

    /// Refuses any that is left.
    pub fn finish(self) -> Result<()> {
        if let Some(key) = self.0.keys().find(|key| !IGNORED_KEYS.contains(&key.as_str())) {
            return Err(unsupported(&format!("the key {key}")));
        }
        self.0.keys().for_each(|key| {
            tracing::info!(key, "this key is for gnmic's own workers, and is not needed")
        });
        Ok(())
    }
}
