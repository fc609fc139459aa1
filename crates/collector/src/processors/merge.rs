//! The processors that make one event of several.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use farside_api::Result;
use foldhash::HashMap;

use super::Processor;
use crate::config::ConfigKeys;
use crate::event::Event;

fn absorb(into: &mut Event, event: Event) {
    if into.tags != event.tags {
        Arc::make_mut(&mut into.tags).extend(Arc::unwrap_or_clone(event.tags));
    }
    into.values.extend(event.values);
    into.deletes.extend(event.deletes);
}

/// Joins each event to the first with the same key. One with no key stays as it is.
fn join_by<K: Hash + Eq>(
    events: &mut Vec<Event>,
    key: impl Fn(&Event) -> Option<K>,
    join: fn(&mut Event, Event),
) {
    let mut indexes = HashMap::<K, usize>::default();
    for event in std::mem::take(events) {
        match key(&event).map(|key| indexes.entry(key)) {
            Some(Entry::Occupied(index)) => join(&mut events[*index.get()], event),
            Some(Entry::Vacant(index)) => {
                index.insert(events.len());
                events.push(event);
            }
            None => events.push(event),
        }
    }
}

pub(super) fn merge(keys: &mut ConfigKeys) -> Result<Processor> {
    let always: bool = keys.take("always")?;
    let key = move |event: &Event| Some(if always { 0 } else { event.timestamp });
    Ok(Processor::new(move |events| {
        join_by(events, key, |into, event| {
            into.timestamp = into.timestamp.max(event.timestamp);
            absorb(into, event);
        })
    }))
}

pub(super) fn group_by(keys: &mut ConfigKeys) -> Result<Processor> {
    let tags: Vec<String> = keys.take("tags")?;
    let by_name: bool = keys.take("by-name")?;
    let key = move |event: &Event| {
        let values = tags.iter().map(|tag| event.tags.get(tag).cloned());
        let values = values.collect::<Option<Vec<_>>>().filter(|values| !values.is_empty())?;
        Some((by_name.then(|| event.name.clone()), values))
    };
    Ok(Processor::new(move |events| join_by(events, &key, absorb)))
}
