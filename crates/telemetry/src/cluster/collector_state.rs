//! What the operator knows of one collector: what it reports, and what it has been sent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use farside_api::Error;
use farside_api::gnmic::rest::{Config, Phase, Section, State, mask_secrets};
use farside_manifest::Redactor;
use serde_json::{Value, json};

#[derive(Clone, Default, PartialEq)]
pub(super) enum Connectivity {
    #[default]
    Unknown,
    Connected,
    Lost(Error),
}

#[derive(Clone)]
pub(super) struct AppliedConfig {
    pub config: Arc<Config>,
    /// Why each entry that the collector left out was rejected.
    pub rejections: Vec<String>,
}

#[derive(Clone, Default)]
pub(super) struct CollectorState {
    pub connectivity: Connectivity,
    /// `None` until it has first listed its targets.
    pub states: Option<BTreeMap<(Section, String), State>>,
    /// The targets that it has been told of, and may not have reported yet.
    pub sent_targets: BTreeSet<String>,
    pub desired: Option<Arc<Config>>,
    pub applied: Option<AppliedConfig>,
    /// Why it does not take `desired`.
    pub apply_error: Option<String>,
    /// Counts whatever a list that is on its way may have missed.
    pub revision: u64,
    pub secrets: Arc<Redactor>,
}

impl CollectorState {
    pub fn target_state(&self, key: &str) -> Option<&State> {
        self.states.as_ref()?.get(&(Section::Targets, key.into()))
    }

    /// The targets that it may be collecting.
    pub fn targets(&self) -> Option<BTreeSet<String>> {
        let reported = self.states.as_ref()?.iter().filter_map(|((section, key), state)| {
            (*section == Section::Targets && state.state != Phase::Stopped).then_some(key)
        });
        Some(reported.chain(&self.sent_targets).cloned().collect())
    }

    pub fn redact(&self, message: &str) -> String {
        let message = self.secrets.redact(message);
        message[..message.floor_char_boundary(1000)].into()
    }

    /// The key at its head says whose it is, so that stays even if a password is a word of it.
    pub fn redact_rejection(&self, message: &str, config: &Value) -> String {
        let is_entry = |head: &str| {
            head.split_once(' ').is_some_and(|(section, key)| config[section].get(key).is_some())
        };
        match message.split_once(": ") {
            Some((head, cause)) if is_entry(head) => format!("{head}: {}", self.redact(cause)),
            _ => self.redact(message),
        }
    }

    pub fn unapplied_config(&self) -> Option<Arc<Config>> {
        let applied = self.applied.as_ref().filter(|_| self.apply_error.is_none());
        let desired = self.desired.clone();
        desired.filter(|desired| applied.is_none_or(|last| !Arc::ptr_eq(desired, &last.config)))
    }

    /// Whether it no longer has a target that it took, and is still to have.
    pub fn has_dropped(&self, is_gone: impl Fn(&String) -> bool) -> bool {
        let both = self.desired.as_ref().zip(self.applied.as_ref());
        both.is_some_and(|(desired, applied)| {
            Arc::ptr_eq(desired, &applied.config) && desired.targets.keys().any(is_gone)
        })
    }
}

/// All that `mask_secrets` hides in a configuration, as a pod's messages may quote it.
pub fn secrets_in(config: &Config) -> Redactor {
    fn differences<'a>(plain: &'a Value, masked: &Value, found: &mut BTreeSet<&'a str>) {
        match plain {
            _ if plain == masked => {}
            Value::Object(fields) => {
                for (key, value) in fields.iter().filter(|(key, _)| *key != "username") {
                    differences(value, &masked[key], found);
                }
            }
            other => found.extend(other.as_str()),
        }
    }
    let plain = json!(config);
    let mut masked = json!(config);
    let mut found = BTreeSet::new();
    let mut secrets = Redactor::default();
    mask_secrets(&mut masked);
    differences(&plain, &masked, &mut found);
    secrets.add_secret(&json!(found));
    secrets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rejection_keeps_its_key_and_has_its_secrets_redacted() {
        let body = json!({"outputs": {"horse-farm/p/o": {"password": "horse-farm"}}});
        let secrets = secrets_in(&serde_json::from_value(body.clone()).unwrap()).into();
        let collector = CollectorState { secrets, ..CollectorState::default() };
        let redacted =
            collector.redact_rejection("outputs horse-farm/p/o: horse-farm is wrong", &body);
        assert_eq!(redacted, "outputs horse-farm/p/o: *** is wrong");
        assert!(!collector.redact_rejection("outputs horse-farm: wrong", &body).contains("horse"));
    }
}
