//! Changes to events, as gnmic's processors of the same names make them.

mod actions;
mod condition;
mod filter;
mod merge;
mod pattern;
mod scripts;
mod series_cache;
mod strings;
mod tags;
#[cfg(test)]
mod tests;
mod time;
mod trigger;
mod values;

use std::cell::RefCell;
use std::rc::Rc;

use farside_api::gnmic::rest::PROCESSORS_KEY;
use farside_api::{Error, Result, permanent};
use serde_json::Value;

use self::condition::Condition;
pub(crate) use self::pattern::{Patterns, pattern};
use self::series_cache::SeriesCache;
use crate::config::{ConfigKeys, PluginConfig, unsupported};
use crate::event::Event;

/// For one output or input, counting each use by `event-combine`.
const MAX_PROCESSORS: usize = 1000;
const MAX_NESTING: usize = 16;
/// What these give for an event depends on which others come with it.
const COMBINING_TYPES: [&str; 5] =
    ["event-merge", "event-group-by", "event-value-tag", "event-jq", "event-starlark"];

type Apply = Box<dyn FnMut(&mut Vec<Event>) -> Result<()>>;

struct Processor {
    /// It is given the events of one message. After an error they are all lost.
    apply: Apply,
    /// It keeps, drops or changes each event by its names and tags alone, and changes no value.
    depends_only_on_series: bool,
}

impl Processor {
    fn new(mut apply: impl FnMut(&mut Vec<Event>) + 'static) -> Self {
        Self::fallible(move |events| {
            apply(events);
            Ok(())
        })
    }

    fn fallible(apply: impl FnMut(&mut Vec<Event>) -> Result<()> + 'static) -> Self {
        Self { apply: Box::new(apply), depends_only_on_series: false }
    }

    fn by_series_if(self, depends_only_on_series: bool) -> Self {
        Self { depends_only_on_series, ..self }
    }
}

fn for_each_event(change: impl FnMut(&mut Event) + 'static) -> Result<Processor> {
    for_each_event_by(false, change)
}

fn for_each_event_by(
    is_by_series: bool,
    mut change: impl FnMut(&mut Event) + 'static,
) -> Result<Processor> {
    let processor = Processor::new(move |events| events.iter_mut().for_each(&mut change));
    Ok(processor.by_series_if(is_by_series))
}

/// How many values were given up on, and the last cause.
pub(crate) type Loss = (u64, Error);

#[derive(Clone, Default)]
struct Losses(Rc<RefCell<Option<Loss>>>);

impl Losses {
    fn add(&self, events: &[Event], cause: Error) {
        let earlier = self.0.take().map_or(0, |(count, _)| count);
        self.0.replace(Some((earlier + Event::count_values(events) as u64, cause)));
    }
}

struct Builder<'a> {
    plugin: &'a PluginConfig,
    losses: Losses,
    count: usize,
    combines_events: bool,
}

impl Builder<'_> {
    fn build(&mut self, parent: &mut ConfigKeys, name: &str, depth: usize) -> Result<Processor> {
        let name_shown = format!("the processor {name}");
        let entry = self
            .plugin
            .processors
            .get(name)
            .ok_or_else(|| permanent!("{name_shown} does not exist"))?;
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
            "event-jq" => scripts::jq(keys, self.losses.clone()),
            "event-merge" => merge::merge(keys),
            "event-override-ts" => time::override_timestamp(keys),
            "event-rate-limit" => filter::rate_limit(keys),
            "event-starlark" => scripts::starlark(keys),
            "event-strings" => strings::processor(keys),
            "event-time-epoch" => time::epoch(keys),
            "event-to-tag" => tags::from_values(keys),
            "event-trigger" => trigger::processor(keys, &self.plugin.actions),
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
                Ok((Condition::read(step)?.unwrap_or_default(), step.text("name", "")?))
            })?;
            steps.push((condition, self.build(keys, &name, depth + 1)?));
        }
        if steps.is_empty() {
            return Err(permanent!("it needs processors"));
        }
        Ok(Processor::fallible(move |events| {
            for (condition, processor) in &mut steps {
                let mut selected = condition.extract(events)?;
                let outcome =
                    if selected.is_empty() { Ok(()) } else { (processor.apply)(&mut selected) };
                events.splice(..0, selected);
                outcome?;
                events.sort_by_key(|event| event.timestamp);
            }
            Ok(())
        }))
    }
}

/// Puts each run of processors that depend only on the series behind one cache.
fn with_caches(chain: Vec<Processor>) -> Vec<Processor> {
    let mut chain = chain.into_iter().peekable();
    let next = || {
        let run = std::iter::from_fn(|| chain.next_if(|next| next.depends_only_on_series));
        let run = Vec::from_iter(run);
        if run.is_empty() {
            return chain.next();
        }
        let mut cache = SeriesCache::new(run);
        Some(Processor::fallible(move |events| cache.apply(events)))
    };
    std::iter::from_fn(next).collect()
}

pub(crate) struct Processors {
    chain: RefCell<Vec<Processor>>,
    losses: Losses,
    combines_events: bool,
}

impl Processors {
    /// With the entry's other keys.
    pub fn new(plugin: &PluginConfig) -> Result<(Self, ConfigKeys)> {
        let (processors, keys) = Self::without_caches(plugin)?;
        processors.chain.replace(with_caches(processors.chain.take()));
        Ok((processors, keys))
    }

    fn without_caches(plugin: &PluginConfig) -> Result<(Self, ConfigKeys)> {
        let mut keys = ConfigKeys::new(&plugin.entry)?;
        let mut builder =
            Builder { plugin, losses: Losses::default(), count: 0, combines_events: false };
        let names: Vec<String> = keys.take(PROCESSORS_KEY)?;
        let chain = names.iter().map(|name| builder.build(&mut keys, name, 0));
        let chain = chain.collect::<Result<Vec<_>>>()?.into();
        Ok((Self { chain, losses: builder.losses, combines_events: builder.combines_events }, keys))
    }

    pub fn combines_events(&self) -> bool {
        self.combines_events
    }

    pub fn apply(&self, events: &mut Vec<Event>) -> Option<Loss> {
        for processor in self.chain.borrow_mut().iter_mut() {
            if !events.is_empty()
                && let Err(cause) = (processor.apply)(events)
            {
                self.losses.add(&std::mem::take(events), cause);
            }
        }
        self.losses.0.take()
    }
}
