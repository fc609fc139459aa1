//! From a message in the queue to what an output writes.

use std::cell::RefCell;
use std::sync::Arc;

use farside_api::Result;
use foldhash::HashMap;
use serde::Deserialize;
use serde_json::json;

use super::{Message, OutputMetrics};
use crate::config::{ConfigKeys, PluginConfig, unsupported};
use crate::event::{Event, EventMeta, SUBSCRIPTION_TARGET, host_of};
use crate::gnmi::SubscribeResponse;
use crate::processors::Processors;
use crate::script::{Language, Script};

const MAX_TARGET_NAMES: usize = 100_000;

pub(super) fn read_template(keys: &mut ConfigKeys, key: &str) -> Result<Option<Script>> {
    let source = Some(keys.text(key, "")?).filter(|source| !source.is_empty());
    let template = source.map(|source| Script::new(Language::Template, source));
    template.transpose().map_err(|error| error.context(key))
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum AddTarget {
    #[default]
    #[serde(rename = "")]
    Never,
    IfNotPresent,
    Overwrite,
}

/// What every output does to a message before it writes it.
pub(super) struct Transformer {
    processors: Processors,
    add_target: AddTarget,
    overrides_time: bool,
    pub metrics: Arc<OutputMetrics>,
    target_template: Option<Script>,
    /// What the template gave, by its input.
    target_names: RefCell<HashMap<Vec<u8>, String>>,
}

pub(super) fn now() -> i64 {
    jiff::Timestamp::now().as_nanosecond() as i64
}

impl Transformer {
    pub fn read(plugin: &PluginConfig, metrics: Arc<OutputMetrics>) -> Result<(Self, ConfigKeys)> {
        let (processors, mut keys) = Processors::new(plugin)?;
        // gnmic's cache lets processors see the events of many messages together.
        if keys.unread.remove("cache").is_some() && processors.combines_events() {
            return Err(unsupported("a cache for processors that combine events"));
        }
        let transformer = Self {
            processors,
            add_target: keys.take("add-target")?,
            overrides_time: keys.take("override-timestamps")?,
            metrics,
            target_template: read_template(&mut keys, "target-template")?,
            target_names: RefCell::default(),
        };
        Ok((transformer, keys))
    }

    /// The name of the target that a message came from. A template that fails gives the usual one.
    pub fn target_name(&self, meta: &EventMeta) -> String {
        let given = meta.tags.get(SUBSCRIPTION_TARGET).map(String::as_str);
        let usual = || given.unwrap_or(host_of(&meta.source)).into();
        let Some(template) = &self.target_template else { return usual() };
        let mut input = json!({"source": meta.source, "subscription-name": meta.subscription, SUBSCRIPTION_TARGET: ""});
        meta.tags.iter().for_each(|(key, value)| input[key] = json!(value));
        let mut names = self.target_names.borrow_mut();
        if names.len() >= MAX_TARGET_NAMES {
            names.clear();
        }
        let render = |input: &Vec<u8>| match template.render(input.clone()) {
            Ok(name) => String::from_utf8_lossy(&name).into_owned(),
            Err(cause) => {
                tracing::warn!(?cause, source = meta.source, "target-template fails");
                usual()
            }
        };
        names.entry(input.to_string().into()).or_insert_with_key(render).clone()
    }

    pub fn changes_responses(&self) -> bool {
        self.overrides_time || self.add_target != AddTarget::Never
    }

    pub fn response(&self, meta: &EventMeta, bytes: &[u8]) -> Option<SubscribeResponse> {
        let Some(mut response) = SubscribeResponse::read(bytes) else {
            self.metrics.count_lost(1);
            return None;
        };
        if let Some(update) = response.update.as_mut().filter(|_| self.changes_responses()) {
            let prefix = update.prefix.get_or_insert_default();
            if self.add_target == AddTarget::Overwrite
                || (self.add_target == AddTarget::IfNotPresent && prefix.target.is_empty())
            {
                prefix.target = self.target_name(meta);
            }
            if self.overrides_time {
                update.timestamp = now();
            }
        }
        Some(response)
    }

    pub fn events(&self, message: &Message) -> Vec<Event> {
        let mut events = match message {
            Message::Gnmi(meta, bytes) => {
                let notification = self.response(meta, bytes).and_then(|response| response.update);
                let (events, lost) = meta.events(notification.unwrap_or_default());
                self.metrics.count_lost(lost);
                events
            }
            Message::Events(events) if self.overrides_time => {
                events.iter().map(|event| Event { timestamp: now(), ..event.clone() }).collect()
            }
            Message::Events(events) => events.to_vec(),
        };
        self.metrics.record(self.processors.apply(&mut events));
        events
    }
}
