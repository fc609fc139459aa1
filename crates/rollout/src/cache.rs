//! Decodes each version of an object once. A fleet is larger than the processor's caches, so the
//! time goes in waiting for memory.

use std::cell::OnceCell;
use std::sync::Arc;
use std::thread;

use farside_api::{Condition, Object};
use jiff::Timestamp;
use serde::de::DeserializeOwned;

/// Fewer objects are read in less time than it takes to start a thread.
const MIN_CHUNK_LEN: usize = 500;

/// An object, with the summary that every reconcile reads.
pub(crate) struct Cached<T, D> {
    pub object: Arc<Object>,
    pub summary: T,
    status: OnceCell<Box<Status<D>>>,
}

/// The parts of a status that few reconciles read.
pub(crate) struct Status<D> {
    /// It describes the object's present generation.
    pub is_current: bool,
    pub ready: Option<Condition>,
    pub details: D,
}

impl<T, D> Cached<T, D> {
    fn new<'a>(object: &'a Arc<Object>, summarize: impl FnOnce(&'a Object) -> T) -> Self {
        Self { summary: summarize(object), object: object.clone(), status: OnceCell::new() }
    }
}

impl<T, D: DeserializeOwned + Default> Cached<T, D> {
    /// Decoded on first use.
    pub fn status(&self) -> &Status<D> {
        self.status.get_or_init(|| {
            Box::new(Status {
                is_current: self.object.is_observed(),
                ready: self.object.ready_condition(),
                details: self.object.status().unwrap_or_default(),
            })
        })
    }
}

impl<D> Status<D> {
    pub fn message(&self) -> String {
        self.ready.as_ref().map(|ready| ready.message.clone()).unwrap_or_default()
    }

    pub fn ready_since(&self) -> Option<Timestamp> {
        self.ready.as_ref()?.last_transition_time
    }
}

fn summarize_each<'a, T, D>(
    objects: &'a [Arc<Object>],
    mut summarize: impl FnMut(&'a Object) -> T,
) -> impl Iterator<Item = Cached<T, D>> {
    objects.iter().map(move |object| Cached::new(object, &mut summarize))
}

/// Shares a large fleet out among the cores, each with its own summarizer.
fn summarize_in_parallel<'a, T: Send, D: Send, R: FnMut(&'a Object) -> T>(
    objects: &'a [Arc<Object>],
    new_summarizer: impl Fn() -> R + Sync,
) -> Vec<Cached<T, D>> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let mut chunks = objects.chunks(objects.len().div_ceil(cores).max(MIN_CHUNK_LEN));
    let first = chunks.next().unwrap_or_default();
    let new_summarizer = &new_summarizer;
    thread::scope(|scope| {
        let workers = Vec::from_iter(chunks.map(|chunk| {
            let work = move || summarize_each(chunk, new_summarizer()).collect::<Vec<_>>();
            (chunk, thread::Builder::new().spawn_scoped(scope, work))
        }));
        let mut all = Vec::with_capacity(objects.len());
        all.extend(summarize_each(first, new_summarizer()));
        for (chunk, worker) in workers {
            match worker.map(thread::ScopedJoinHandle::join) {
                Ok(Ok(mut entries)) => all.append(&mut entries),
                // The thread could not be started.
                _ => all.extend(summarize_each(chunk, new_summarizer())),
            }
        }
        all
    })
}

/// Summarizes the objects that `cache` lacks. Any order works; sorted by name is fastest.
pub(crate) fn refresh<'a, T: Send, D: Send, R: FnMut(&'a Object) -> T>(
    cache: &mut Vec<Cached<T, D>>,
    objects: &'a [Arc<Object>],
    new_summarizer: impl Fn() -> R + Sync,
) {
    if cache.is_empty() && !objects.is_empty() {
        *cache = summarize_in_parallel(objects, new_summarizer);
        return;
    }
    let mut summarize = new_summarizer();

    // Mostly no object has come or gone.
    if cache.len() == objects.len() {
        let changed =
            cache.iter_mut().zip(objects).filter(|(entry, new)| !Arc::ptr_eq(&entry.object, new));
        for (entry, object) in changed.take_while(|(entry, new)| entry.object.name() == new.name())
        {
            *entry = Cached::new(object, &mut summarize);
        }
        if cache.iter().zip(objects).all(|(entry, new)| Arc::ptr_eq(&entry.object, new)) {
            return;
        }
    }
    let mut earlier = std::mem::take(cache).into_iter().peekable();
    cache.extend(objects.iter().map(|object| {
        let is_same = |entry: &Cached<T, D>| Arc::ptr_eq(&entry.object, object);
        let is_passed = |entry: &Cached<T, D>| entry.object.name() <= object.name();
        while earlier.next_if(|entry| !is_same(entry) && is_passed(entry)).is_some() {}
        earlier.next_if(is_same).unwrap_or_else(|| Cached::new(object, &mut summarize))
    }));
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use proptest::prelude::*;

    use super::*;

    fn named(name: u8, generation: i64) -> Arc<Object> {
        let metadata = serde_json::json!({"name": format!("{name:03}"), "generation": generation});
        Object::from_value(serde_json::json!({"metadata": metadata})).unwrap().into()
    }

    #[test]
    fn a_fleet_that_is_shared_among_threads_keeps_its_order() {
        for count in [1, MIN_CHUNK_LEN, MIN_CHUNK_LEN + 1, 5 * MIN_CHUNK_LEN + 3] {
            let objects = Vec::from_iter((0..count).map(|index| named(0, index as i64)));
            let all: Vec<Cached<_, ()>> = summarize_in_parallel(&objects, || Object::generation);
            assert!(all.iter().map(|entry| entry.summary).eq(0..count as i64), "{count}");
            assert!(
                all.iter().zip(&objects).all(|(entry, given)| Arc::ptr_eq(&entry.object, given))
            );
        }
    }

    proptest! {
        /// Each round leaves each name out, keeps its object, or gives it a new one.
        #[test]
        fn only_what_has_changed_is_read_again(
            rounds in prop::collection::vec((prop::collection::vec(0..3u8, 12), any::<bool>()), 1..8),
        ) {
            let mut cache = Vec::<Cached<_, ()>>::new();
            let mut objects_by_name = vec![None; 12];
            let mut is_ordered = true;
            for (round, (changes, is_reversed)) in rounds.into_iter().enumerate() {
                let mut new = 0;
                for (name, change) in changes.into_iter().enumerate() {
                    objects_by_name[name] = objects_by_name[name].take().filter(|_| change == 1).or_else(|| {
                        new += usize::from(change > 0);
                        (change > 0).then(|| named(name as u8, round as i64))
                    });
                }
                let mut objects = Vec::from_iter(objects_by_name.iter().flatten().cloned());
                let reads = AtomicUsize::new(0);
                if is_reversed {
                    objects.reverse();
                }
                let summarize = |object: &Object| (object.name().to_owned(), object.generation());
                refresh(&mut cache, &objects, || |object| {
                    reads.fetch_add(1, Ordering::Relaxed);
                    summarize(object)
                });
                prop_assert!(cache.iter().map(|entry| entry.summary.clone()).eq(objects.iter().map(|object| summarize(object))));
                let was_ordered = std::mem::replace(&mut is_ordered, !is_reversed);
                prop_assert!(reads.into_inner() == new || !(was_ordered && is_ordered));
            }
        }
    }
}
