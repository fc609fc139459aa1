//! Reading each version of an object once. A fleet is larger than the processor's caches, so the
//! time goes in waiting for memory.

use std::sync::Arc;
use std::thread;

use farside_api::Object;
use serde_json::Value;

/// Fewer objects are read in less time than it takes to start a thread.
const LEAST_FOR_A_THREAD: usize = 500;

pub(crate) struct Read<T> {
    pub object: Arc<Object>,
    pub facts: T,
}

/// An object, with the parts that every reader looks at.
pub(crate) struct Opened<'a> {
    pub object: &'a Object,
    pub spec: &'a Value,
    pub status: &'a Value,
}

impl<T> Read<T> {
    fn of<'a>(object: &'a Arc<Object>, read: impl FnOnce(Opened<'a>) -> T) -> Self {
        let (spec, status) = (field(&object.body, "spec"), field(&object.body, "status"));
        Self { facts: read(Opened { object, spec, status }), object: object.clone() }
    }
}

/// As `value[name]`. A map's own search fetches each key that it passes, while this tells most
/// apart by their length.
#[inline(always)]
pub(crate) fn field<'a>(value: &'a Value, name: &str) -> &'a Value {
    let found = value.as_object().and_then(|map| map.iter().find(|(key, _)| *key == name));
    found.map_or(&Value::Null, |(_, value)| value)
}

fn read_into<'a, T>(
    all: &mut Vec<Read<T>>,
    objects: &'a [Arc<Object>],
    mut read: impl FnMut(Opened<'a>) -> T,
) {
    all.extend(objects.iter().map(|object| Read::of(object, &mut read)));
}

/// Shares a large fleet out among the cores, each with a reader of its own.
fn read_all<'a, T: Send, R: FnMut(Opened<'a>) -> T>(
    objects: &'a [Arc<Object>],
    reader: impl Fn() -> R + Sync,
) -> Vec<Read<T>> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let mut parts = objects.chunks(objects.len().div_ceil(cores).max(LEAST_FOR_A_THREAD));
    let (own, reader) = (parts.next().unwrap_or_default(), &reader);
    thread::scope(|scope| {
        let helpers = Vec::from_iter(parts.map(|part| {
            let help = move || {
                let mut some = Vec::new();
                read_into(&mut some, part, reader());
                some
            };
            (part, thread::Builder::new().spawn_scoped(scope, help))
        }));
        let mut all = Vec::with_capacity(objects.len());
        read_into(&mut all, own, reader());
        for (part, helper) in helpers {
            match helper.map(thread::ScopedJoinHandle::join) {
                Ok(Ok(mut some)) => all.append(&mut some),
                // There was no thread to be had.
                _ => read_into(&mut all, part, reader()),
            }
        }
        all
    })
}

/// Reads what `known` lacks. Any order gives the right result, and that of names a quick one.
pub(crate) fn refresh<'a, T: Send, R: FnMut(Opened<'a>) -> T>(
    known: &mut Vec<Read<T>>,
    objects: &'a [Arc<Object>],
    reader: impl Fn() -> R + Sync,
) {
    if known.is_empty() && !objects.is_empty() {
        *known = read_all(objects, reader);
        return;
    }
    let mut read = reader();

    // Mostly no object has come or gone.
    if known.len() == objects.len() {
        let changed =
            known.iter_mut().zip(objects).filter(|(own, new)| !Arc::ptr_eq(&own.object, new));
        for (own, object) in changed.take_while(|(own, new)| own.object.name() == new.name()) {
            *own = Read::of(object, &mut read);
        }
        if known.iter().zip(objects).all(|(own, new)| Arc::ptr_eq(&own.object, new)) {
            return;
        }
    }
    let mut earlier = std::mem::take(known).into_iter().peekable();
    known.extend(objects.iter().map(|object| {
        let is_same = |own: &Read<T>| Arc::ptr_eq(&own.object, object);
        while earlier.next_if(|own| !is_same(own) && own.object.name() <= object.name()).is_some() {
        }
        earlier.next_if(is_same).unwrap_or_else(|| Read::of(object, &mut read))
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
        for count in [1, LEAST_FOR_A_THREAD, LEAST_FOR_A_THREAD + 1, 5 * LEAST_FOR_A_THREAD + 3] {
            let objects = Vec::from_iter((0..count).map(|at| named(0, at as i64)));
            let all = read_all(&objects, || |own: Opened| own.object.generation());
            assert!(all.iter().map(|own| own.facts).eq(0..count as i64), "{count}");
            assert!(all.iter().zip(&objects).all(|(own, given)| Arc::ptr_eq(&own.object, given)));
        }
    }

    proptest! {
        /// Each round leaves each name out, keeps its object, or gives it a new one.
        #[test]
        fn only_what_has_changed_is_read_again(
            rounds in prop::collection::vec((prop::collection::vec(0..3u8, 12), any::<bool>()), 1..8),
        ) {
            let (mut known, mut held) = (Vec::new(), vec![None; 12]);
            let mut is_ordered = true;
            for (round, (fates, is_reversed)) in rounds.into_iter().enumerate() {
                let mut new = 0;
                for (name, fate) in fates.into_iter().enumerate() {
                    held[name] = held[name].take().filter(|_| fate == 1).or_else(|| {
                        new += usize::from(fate > 0);
                        (fate > 0).then(|| named(name as u8, round as i64))
                    });
                }
                let (mut objects, reads) = (Vec::from_iter(held.iter().flatten().cloned()), AtomicUsize::new(0));
                if is_reversed {
                    objects.reverse();
                }
                let read = |object: &Object| (object.name().to_owned(), object.generation());
                refresh(&mut known, &objects, || |own: Opened| {
                    reads.fetch_add(1, Ordering::Relaxed);
                    read(own.object)
                });
                prop_assert!(known.iter().map(|own| own.facts.clone()).eq(objects.iter().map(|own| read(own))));
                let was_ordered = std::mem::replace(&mut is_ordered, !is_reversed);
                prop_assert!(reads.into_inner() == new || !(was_ordered && is_ordered));
            }
        }
    }
}
