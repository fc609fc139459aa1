//! The processors that add tags.

use std::sync::Arc;

use farside_api::gnmic::Labels;
use farside_api::{Result, permanent};
use foldhash::HashMap;
use serde_json::Value;

use super::filter::for_each_selected;
use super::pattern::{Patterns, Selector};
use super::{Processor, for_each_event, for_each_event_by};
use crate::config::ConfigKeys;
use crate::event::Event;

fn add_tags(event: &mut Event, tags: impl IntoIterator<Item = (String, String)>, overwrite: bool) {
    for (name, value) in tags {
        if event.tags.get(&name).is_none_or(|old| overwrite && *old != value) {
            Arc::make_mut(&mut event.tags).insert(name, value);
        }
    }
}

pub(super) fn add(keys: &mut ConfigKeys) -> Result<Processor> {
    let deletes = Patterns::read(keys, "deletes")?;
    let added: Labels = keys.take("add")?;
    let overwrite = keys.take("overwrite")?;
    let has_delete = move |event: &Event| event.deletes.iter().any(|path| deletes.is_match(path));
    for_each_selected(keys, has_delete, move |event, is_selected| {
        if is_selected {
            add_tags(event, added.clone(), overwrite);
        }
        true
    })
}

pub(super) fn extract(keys: &mut ConfigKeys) -> Result<Processor> {
    let selector = Selector::read(keys)?;
    let overwrite = keys.take("overwrite")?;
    for_each_event_by(!selector.reads_values(), move |event| {
        let mut found = Vec::new();
        for (pattern, text) in selector.pairs(event) {
            let Some(groups) = pattern.captures(text) else { continue };
            found.extend(pattern.capture_names().flatten().map(|name| {
                (name.into(), groups.name(name).map_or("", |group| group.as_str()).into())
            }));
        }
        add_tags(event, found, overwrite);
    })
}

pub(super) fn from_values(keys: &mut ConfigKeys) -> Result<Processor> {
    let selector = Selector::read_for_values(keys)?;
    let keep: bool = keys.take("keep")?;
    for_each_event(move |event| {
        let mut found = Vec::new();
        event.values.retain(|name, value| {
            let is_selected = selector.selects_value(name, value);
            found.extend(is_selected.then(|| (name.clone(), value.to_string())));
            keep || !is_selected
        });
        add_tags(event, found, true);
    })
}

/// Each value, after the count at which it came.
type ByTagValues = HashMap<Vec<String>, (u64, String)>;

/// Makes a value a tag of every event that has all the tags of that value's event.
struct ValueTag {
    value_name: String,
    tag_name: String,
    consumes: bool,
    /// By the names of an event's tags.
    seen: HashMap<Vec<String>, ByTagValues>,
    count: u64,
}

impl ValueTag {
    fn read(keys: &mut ConfigKeys) -> Result<Self> {
        let value_name = keys.text("value-name", "")?;
        if value_name.is_empty() {
            return Err(permanent!("it needs a value-name"));
        }
        let tag_name = keys.text("tag-name", &value_name)?;
        let consumes = keys.take("consume")?;
        Ok(Self { value_name, tag_name, consumes, seen: HashMap::default(), count: 0 })
    }

    fn learn(&mut self, event: &mut Event) {
        let Some(value) = event.values.get(&self.value_name) else { return };
        self.count += 1;
        let by_values = self.seen.entry(event.tags.keys().cloned().collect()).or_default();
        by_values.insert(event.tags.values().cloned().collect(), (self.count, value.to_string()));
        if self.consumes {
            event.values.remove(&self.value_name);
        }
    }

    fn tag(&self, event: &mut Event) {
        let matching = self.seen.iter().filter_map(|(names, by_values)| {
            let values = names.iter().map(|name| event.tags.get(name).cloned());
            by_values.get(&values.collect::<Option<Vec<_>>>()?)
        });
        let latest = matching.max().map(|(_, value)| (self.tag_name.clone(), value.clone()));
        add_tags(event, latest, true);
    }
}

/// Within one message.
pub(super) fn value_tag(keys: &mut ConfigKeys) -> Result<Processor> {
    let mut rule = ValueTag::read(keys)?;
    Ok(Processor::new(move |events| {
        events.iter_mut().for_each(|event| rule.learn(event));
        events.iter_mut().for_each(|event| rule.tag(event));
        rule.seen.clear();
    }))
}

/// For every later event.
pub(super) fn value_tag_v2(keys: &mut ConfigKeys) -> Result<Processor> {
    let entries: Vec<Value> = keys.take("rules")?;
    let rules = entries.iter().map(|entry| keys.nested("rules", entry, ValueTag::read));
    let mut rules = rules.collect::<Result<Vec<_>>>()?;
    for_each_event(move |event| {
        for rule in &mut rules {
            rule.learn(event);
            rule.tag(event);
        }
    })
}
