//! Changes to events, as gnmic's processors of the same names make them.

mod filter;
mod go_layout;
mod jq;
mod merge;
mod pattern;
mod strings;
mod tags;
#[cfg(test)]
mod tests;
mod time;
mod values;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use farside_api::gnmic::rest::{Entries, PROCESSORS_KEY};
use farside_api::{Result, permanent};
use serde_json::Value;

use self::jq::Condition;
use crate::config::{ConfigKeys, PluginConfig, unsupported};
use crate::event::Event;

/// For one output or input, counting each use by `event-combine`.
const MAX_PROCESSORS: usize = 1000;
const MAX_NESTING: usize = 16;
/// What these give for an event depends on which others come with it.
const COMBINING_TYPES: [&str; 4] = ["event-merge", "event-group-by", "event-value-tag", "event-jq"];

/// It is given the events of one message.
type Processor = Box<dyn FnMut(&mut Vec<Event>)>;
/// How many values were given up on.
type LostValues = Rc<Cell<u64>>;

fn for_each_event(mut change: impl FnMut(&mut Event) + 'static) -> Result<Processor> {
    Ok(Box::new(move |events| events.iter_mut().for_each(&mut change)))
}

struct Builder<'a> {
    entries: &'a Entries,
    lost: LostValues,
    count: usize,
    combines_events: bool,
}

impl Builder<'_> {
    fn build(&mut self, parent: &mut ConfigKeys, name: &str, depth: usize) -> Result<Processor> {
        let name_shown = format!("the processor {name}");
        let entry =
            self.entries.get(name).ok_or_else(|| permanent!("{name_shown} does not exist"))?;
        let only =
            entry.as_object().filter(|entry| entry.len() == 1).and_then(|map| map.iter().next());
        let (type_, config) =
            only.ok_or_else(|| permanent!("{name_shown} must be a map from one type to its keys"))?;
        self.count += 1;
        if depth > MAX_NESTING || self.count > MAX_PROCESSORS {
            return Err(permanent!(
                "too many processors are combined; look for one that names itself"
            ));
        }
        self.combines_events |= COMBINING_TYPES.contains(&type_.as_str());
        parent.nested(&name_shown, config, |keys| match type_.as_str() {
            "event-add-tag" => tags::add(keys),
            "event-allow" => filter::allow(keys),
            "event-combine" => self.combine(keys, depth),
            "event-convert" => values::convert(keys),
            "event-data-convert" => values::convert_data(keys),
            "event-date-string" => time::date_string(keys),
            "event-delete" => filter::delete(keys),
            "event-drop" => filter::drop(keys),
            "event-duration-convert" => time::convert_duration(keys),
            "event-extract-tags" => tags::extract(keys),
            "event-group-by" => merge::group_by(keys),
            "event-ieeefloat32" => values::ieee_float32(keys),
            "event-jq" => jq::processor(keys, self.lost.clone()),
            "event-merge" => merge::merge(keys),
            "event-override-ts" => time::override_timestamp(keys),
            "event-rate-limit" => filter::rate_limit(keys),
            "event-strings" => strings::processor(keys),
            "event-time-epoch" => time::epoch(keys),
            "event-to-tag" => tags::from_values(keys),
            "event-value-tag" => tags::value_tag(keys),
            "event-value-tag-v2" => tags::value_tag_v2(keys),
            "event-write" => filter::write(keys),
            other => Err(unsupported(other)),
        })
    }

    /// Each step's processor gets the events that meet the step's condition.
    fn combine(&mut self, keys: &mut ConfigKeys, depth: usize) -> Result<Processor> {
        let mut steps = Vec::new();
        for step in keys.take::<Vec<Value>>("processors")? {
            let (condition, name) = keys.nested("processors", &step, |step| {
                Ok((Condition::read(step)?, step.text("name", "")?))
            })?;
            steps.push((condition, self.build(keys, &name, depth + 1)?));
        }
        if steps.is_empty() {
            return Err(permanent!("it needs processors"));
        }
        Ok(Box::new(move |events| {
            for (condition, processor) in &mut steps {
                let is_passed_over =
                    |event: &mut Event| condition.as_ref().is_some_and(|test| !test.holds(event));
                let passed_over: Vec<_> = events.extract_if(.., is_passed_over).collect();
                processor(events);
                events.extend(passed_over);
                events.sort_by_key(|event| event.timestamp);
            }
        }))
    }
}

pub(crate) struct Processors {
    chain: RefCell<Vec<Processor>>,
    lost: LostValues,
    combines_events: bool,
}

impl Processors {
    /// With the entry's other keys.
    pub fn new(plugin: &PluginConfig) -> Result<(Self, ConfigKeys)> {
        let mut keys = ConfigKeys::new(&plugin.entry)?;
        let entries = &plugin.processors;
        let mut builder =
            Builder { entries, lost: Rc::default(), count: 0, combines_events: false };
        let names: Vec<String> = keys.take(PROCESSORS_KEY)?;
        let chain = names.iter().map(|name| builder.build(&mut keys, name, 0));
        let chain = chain.collect::<Result<Vec<_>>>()?.into();
        Ok((Self { chain, lost: builder.lost, combines_events: builder.combines_events }, keys))
    }

    pub fn combines_events(&self) -> bool {
        self.combines_events
    }

    /// Gives how many values were lost, as a processor failed on them.
    pub fn apply(&self, events: &mut Vec<Event>) -> u64 {
        for processor in self.chain.borrow_mut().iter_mut() {
            if !events.is_empty() {
                processor(events);
            }
        }
        self.lost.take()
    }
}
