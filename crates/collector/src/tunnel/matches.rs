//! The section `tunnel-target-matches`: which devices are collected, and as what targets.

use farside_api::Result;
use regex::Regex;
use serde_json::{Map, Value};

use crate::config::ConfigKeys;
use crate::processors::pattern;
use crate::targets::TargetDefaults;

pub(crate) struct TargetMatch {
    id: Regex,
    type_: Regex,
    config: Map<String, Value>,
}

impl TargetMatch {
    /// With the keys that have no effect.
    pub fn read(entry: &Value, defaults: &TargetDefaults) -> Result<(Self, Vec<String>)> {
        let mut keys = ConfigKeys::new(entry)?;
        let mut read = |key| pattern(&keys.text(key, "")?).map_err(|error| error.context(key));
        let rule = Self { id: read("id")?, type_: read("type")?, config: keys.take("config")? };
        let (_, own) = defaults
            .read("", &rule.config.clone().into())
            .map_err(|error| error.context("config"))?;
        Ok((rule, [keys.finish(), own.finish()].concat()))
    }

    /// The entry of a target, if the device matches.
    pub fn target(&self, id: &str, type_: &str) -> Option<Value> {
        (self.id.is_match(id) && self.type_.is_match(type_)).then(|| {
            let mut entry = self.config.clone();
            // The address is only the name that its certificate must have.
            let is_host = id.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
            entry.insert("address".into(), if is_host { id } else { "localhost" }.into());
            entry.insert("name".into(), id.into());
            entry.into()
        })
    }
}
