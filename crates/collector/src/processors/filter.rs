//! The processors that select events, or parts of them.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::sync::Arc;

use farside_api::{Result, permanent};
use lru::LruCache;
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};

use super::pattern::Selector;
use super::{Condition, Processor, for_each_event};
use crate::config::ConfigKeys;
use crate::event::Event;

/// A condition takes the place of the patterns.
fn read_filter(keys: &mut ConfigKeys) -> Result<impl Fn(&Event) -> bool + use<>> {
    let condition = Condition::read(keys)?;
    let selector = Selector::read(keys)?;
    Ok(move |event: &Event| {
        condition.as_ref().map_or_else(|| selector.selects(event), |test| test.holds(event))
    })
}

/// A condition fails on a tag that the event lacks. gnmic then drops the event, and this keeps it.
pub(super) fn drop(keys: &mut ConfigKeys) -> Result<Processor> {
    let is_selected = read_filter(keys)?;
    Ok(Box::new(move |events| events.retain(|event| !is_selected(event))))
}

pub(super) fn allow(keys: &mut ConfigKeys) -> Result<Processor> {
    let is_selected = read_filter(keys)?;
    Ok(Box::new(move |events| events.retain(&is_selected)))
}

pub(super) fn delete(keys: &mut ConfigKeys) -> Result<Processor> {
    let selector = Selector::read(keys)?;
    for_each_event(move |event| {
        event.values.retain(|name, value| !selector.selects_value(name, value));
        if selector.selects_any_tag(event) {
            Arc::make_mut(&mut event.tags).retain(|name, value| !selector.selects_tag(name, value));
        }
    })
}

/// By the events' own timestamps, for each set of tags.
pub(super) fn rate_limit(keys: &mut ConfigKeys) -> Result<Processor> {
    let per_second: f64 = keys.take("per-second")?;
    if per_second <= 0.0 {
        return Err(permanent!("per-second: it must be more than 0"));
    }
    let size = NonZeroUsize::new(keys.take("cache-size")?).map_or(1000, NonZeroUsize::get);
    // Not sized ahead, as `cache-size` may be any number.
    let mut last_kept = LruCache::<_, i64>::unbounded();
    Ok(Box::new(move |events| {
        events.retain(|event| {
            let is_early = |last: &i64| {
                let elapsed = event.timestamp.saturating_sub(*last);
                elapsed != 0 && elapsed as f64 * per_second < 1e9
            };
            if last_kept.get(&event.tags).is_some_and(is_early) {
                return false;
            }
            last_kept.put(event.tags.clone(), event.timestamp);
            if last_kept.len() > size {
                last_kept.pop_lru();
            }
            true
        })
    }))
}

fn open(destination: &str) -> io::Result<Box<dyn Write>> {
    Ok(match destination {
        "stdout" => Box::new(io::stdout()),
        "stderr" => Box::new(io::stderr()),
        path => Box::new(std::fs::File::options().create(true).append(true).open(path)?),
    })
}

/// Prints the selected events, and passes all of them on.
pub(super) fn write(keys: &mut ConfigKeys) -> Result<Processor> {
    let condition = Condition::read(keys)?;
    let selector = Selector::read(keys)?;
    let destination = keys.text("dst", "stdout")?;
    let separator = keys.text("separator", "\n")?;
    let indent = keys.text("indent", "")?;
    let mut writer = None;
    let mut has_failed = false;
    let mut print = move |event: &Event| {
        let mut text = Vec::new();
        let formatter = PrettyFormatter::with_indent(indent.as_bytes());
        match indent.is_empty() {
            true => serde_json::to_writer(&mut text, event),
            false => event.serialize(&mut Serializer::with_formatter(&mut text, formatter)),
        }?;
        text.extend(separator.bytes());
        let writer = match &mut writer {
            Some(writer) => writer,
            none => none.insert(open(&destination)?),
        };
        writer.write_all(&text).and_then(|()| writer.flush())
    };
    for_each_event(move |event| {
        if condition.as_ref().is_some_and(|test| test.holds(event)) || selector.selects(event) {
            let printed = print(event);
            if let (false, Err(error)) = (has_failed, &printed) {
                tracing::warn!(%error, "event-write cannot write to its dst");
            }
            has_failed = printed.is_err();
        }
    })
}
