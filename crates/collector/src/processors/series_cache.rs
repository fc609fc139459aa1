//! Most processors look only at names and tags. They are run once for each series, on an event
//! whose values are only their own positions, and later events are changed as that one was.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farside_api::Result;
use farside_api::gnmic::Labels;
use foldhash::HashMap;

use super::Processor;
use crate::event::{Event, EventValue};

/// For all caches together. Past this, one that grows forgets all it has.
const MAX_BYTES: usize = 256 << 20;
static ALL_BYTES: AtomicUsize = AtomicUsize::new(0);
/// Tags that have not been seen for this long are forgotten.
const EXPIRY: Duration = Duration::from_secs(600);
/// About what a map of tags takes, besides its text.
const MAP_BYTES: usize = 640;
/// No text has this byte.
const SEPARATOR: u8 = 0xff;

/// The names of an event's values, each with the position that its value had.
type Layout = Rc<[(String, usize)]>;

/// `None` stands for a part that stays as it is.
#[derive(Clone)]
enum Outcome {
    Dropped,
    Kept { tags: Option<Arc<Labels>>, layout: Option<Layout> },
}

/// The series that have the same tags.
#[derive(Default)]
struct Group {
    /// In the order of their indexes in `layouts`.
    outcomes: Vec<(u32, Outcome)>,
    bytes: usize,
    is_used: bool,
}

pub(super) struct SeriesCache {
    chain: Vec<Processor>,
    /// For an event's own name and those of its values and deletes, an index in `layouts`.
    names: HashMap<Box<[u8]>, u32>,
    /// The last that those names were given, to be shared.
    layouts: Vec<Option<Layout>>,
    groups: HashMap<Box<[u8]>, Group>,
    bytes: usize,
    /// How many of those are in `ALL_BYTES`.
    counted_bytes: usize,
    expired_at: Instant,
    key: Vec<u8>,
}

fn join<'a>(key: &'a mut Vec<u8>, parts: impl Iterator<Item = &'a str>) -> &'a [u8] {
    key.clear();
    for part in parts {
        key.extend_from_slice(part.as_bytes());
        key.push(SEPARATOR);
    }
    key
}

fn tags_key<'a>(key: &'a mut Vec<u8>, tags: &'a Labels) -> &'a [u8] {
    join(key, tags.iter().flat_map(|(name, value)| [&**name, &**value]))
}

impl Drop for SeriesCache {
    fn drop(&mut self) {
        ALL_BYTES.fetch_sub(self.counted_bytes, Relaxed);
    }
}

impl SeriesCache {
    pub fn new(chain: Vec<Processor>) -> Self {
        Self {
            chain,
            names: HashMap::default(),
            layouts: Vec::new(),
            groups: HashMap::default(),
            bytes: 0,
            counted_bytes: 0,
            expired_at: Instant::now(),
            key: Vec::new(),
        }
    }

    pub fn apply(&mut self, events: &mut Vec<Event>) -> Result<()> {
        self.expire();
        let mut known = self.look_up(events);
        if known.iter().any(|(_, outcome)| outcome.is_none()) {
            self.learn(events, &mut known)?;
        }
        let mut known = known.into_iter();
        let mut old = Vec::new();
        events.retain_mut(|event| {
            let Some((_, Some(Outcome::Kept { tags, layout }))) = known.next() else {
                return false;
            };
            if let Some(tags) = tags {
                event.tags = tags;
            }
            if let Some(layout) = layout {
                old.clear();
                old.extend(std::iter::from_fn(|| Some(event.values.pop_first()?.1)));
                for (name, position) in layout.iter() {
                    event.values.insert(name.clone(), old[*position].clone());
                }
            }
            true
        });
        Ok(())
    }

    fn expire(&mut self) {
        let change =
            self.bytes.wrapping_sub(std::mem::replace(&mut self.counted_bytes, self.bytes));
        if change != 0 && ALL_BYTES.fetch_add(change, Relaxed).wrapping_add(change) > MAX_BYTES {
            *self = Self::new(std::mem::take(&mut self.chain));
        } else if self.expired_at.elapsed() > EXPIRY {
            self.expired_at = Instant::now();
            let unused = self.groups.extract_if(|_, group| !std::mem::take(&mut group.is_used));
            self.bytes -= unused.map(|(_, group)| group.bytes).sum::<usize>();
        }
    }

    /// For each event, the index of its names, and its outcome if that is known.
    fn look_up(&mut self, events: &[Event]) -> Vec<(u32, Option<Outcome>)> {
        let mut known = Vec::with_capacity(events.len());
        for run in events.chunk_by(|a, b| Arc::ptr_eq(&a.tags, &b.tags)) {
            let group = self.groups.get_mut(tags_key(&mut self.key, &run[0].tags));
            let outcomes = group.map_or(&[][..], |group| {
                group.is_used = true;
                &group.outcomes
            });
            for event in run {
                let parts = event.values.keys().chain(&event.deletes).map(String::as_str);
                join(&mut self.key, parts.chain([&*event.name]));
                self.key.extend(event.deletes.len().to_le_bytes());
                let names = self.names.get(&self.key[..]).copied().unwrap_or_else(|| {
                    self.bytes += 2 * self.key.len() + 128;
                    self.layouts.push(None);
                    *self.names.entry(self.key[..].into()).or_insert(self.layouts.len() as u32 - 1)
                });
                let found = outcomes.binary_search_by_key(&names, |(names, _)| *names);
                known.push((names, found.ok().map(|index| outcomes[index].1.clone())));
            }
        }
        known
    }

    /// All at once, as a condition runs in another process. A probe's timestamp says whose it is.
    fn learn(&mut self, events: &[Event], known: &mut [(u32, Option<Outcome>)]) -> Result<()> {
        let unknown = Vec::from_iter((0..events.len()).filter(|index| known[*index].1.is_none()));
        let probe = |index: &usize| {
            let mut probe = Event { timestamp: *index as i64, ..events[*index].clone() };
            let values = probe.values.values_mut().zip(0..);
            values.for_each(|(value, position)| *value = EventValue::Uint(position));
            probe
        };
        let mut probes = Vec::from_iter(unknown.iter().map(probe));
        self.chain.iter_mut().try_for_each(|processor| (processor.apply)(&mut probes))?;
        let mut probes = probes.into_iter().peekable();
        for index in unknown {
            let probe = probes.next_if(|probe| probe.timestamp == index as i64);
            known[index].1 = Some(self.remember(&events[index], known[index].0, probe));
        }
        Ok(())
    }

    fn remember(&mut self, event: &Event, names: u32, probe: Option<Event>) -> Outcome {
        let key = tags_key(&mut self.key, &event.tags);
        let group = self.groups.entry(key.into()).or_default();
        let mut bytes = size_of::<(u32, Outcome)>();
        bytes += if group.outcomes.is_empty() { key.len() + size_of::<Group>() } else { 0 };
        let outcome = probe.map_or(Outcome::Dropped, |probe| {
            let tags = Some(probe.tags).filter(|tags| *tags != event.tags).map(|tags| match group
                .outcomes
                .last()
            {
                Some((_, Outcome::Kept { tags: Some(last), .. })) if *last == tags => last.clone(),
                _ => {
                    bytes += tags
                        .iter()
                        .map(|(name, value)| name.len() + value.len() + 64)
                        .sum::<usize>()
                        + MAP_BYTES;
                    tags
                }
            });
            let position = |value: EventValue| value.number().unwrap_or_default() as usize;
            let layout = probe.values.into_iter().map(|(name, value)| (name, position(value)));
            let layout = Layout::from_iter(layout);
            let before = event.values.keys().zip(0..);
            let is_same = layout.iter().map(|(name, position)| (name, *position)).eq(before);
            let layout = (!is_same).then(|| match &mut self.layouts[names as usize] {
                Some(last) if *last == layout => last.clone(),
                last => {
                    bytes += layout.iter().map(|(name, _)| name.len() + 48).sum::<usize>();
                    last.insert(layout).clone()
                }
            });
            Outcome::Kept { tags, layout }
        });
        if let Err(at) = group.outcomes.binary_search_by_key(&names, |(names, _)| *names) {
            group.outcomes.insert(at, (names, outcome.clone()));
        }
        group.is_used = true;
        group.bytes += bytes;
        self.bytes += bytes;
        outcome
    }
}
