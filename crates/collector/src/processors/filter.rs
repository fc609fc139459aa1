//! The processors that select events, or parts of them.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::sync::Arc;

use farside_api::{Result, permanent};
use lru::LruCache;
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};

use super::pattern::Selector;
use super::{Condition, Processor, for_each_event_by};
use crate::config::ConfigKeys;
use crate::event::Event;

/// A condition takes the place of the patterns. `keep` is told whether an event is selected.
pub(super) fn for_each_selected(
    keys: &mut ConfigKeys,
    is_also_selected: impl Fn(&Event) -> bool + 'static,
    mut keep: impl FnMut(&mut Event, bool) -> bool + 'static,
) -> Result<Processor> {
    let condition = Condition::read(keys)?;
    let selector = Selector::read(keys)?;
    if let Some(condition) = condition {
        let is_by_series = condition.depends_only_on_series();
        return Ok(condition.into_processor(keep).by_series_if(is_by_series));
    }
    let is_by_series = !selector.reads_values();
    let processor = Processor::new(move |events| {
        events.retain_mut(|event| {
            let is_selected = selector.selects(event) || is_also_selected(event);
            keep(event, is_selected)
        })
    });
    Ok(processor.by_series_if(is_by_series))
}

/// A condition fails on a tag that the event lacks. gnmic then drops the event, and this keeps it.
pub(super) fn drop(keys: &mut ConfigKeys) -> Result<Processor> {
    for_each_selected(keys, |_| false, |_, is_selected| !is_selected)
}

pub(super) fn allow(keys: &mut ConfigKeys) -> Result<Processor> {
    for_each_selected(keys, |_| false, |_, is_selected| is_selected)
}

pub(super) fn delete(keys: &mut ConfigKeys) -> Result<Processor> {
    let selector = Selector::read(keys)?;
    for_each_event_by(!selector.reads_values(), move |event| {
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
    Ok(Processor::new(move |events| {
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
    let has_condition = condition.is_some();
    Ok(condition.unwrap_or_default().into_processor(move |event, holds| {
        if (has_condition && holds) || selector.selects(event) {
            let printed = print(event);
            if let (false, Err(error)) = (has_failed, &printed) {
                tracing::warn!(%error, "event-write cannot write to its dst");
            }
            has_failed = printed.is_err();
        }
        true
    }))
}
