//! Waking the tasks that read something when it changes.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) type Waker = Arc<Notify>;

/// Drops dead entries from a map that is about to grow. It then reserves room, so that a map which
/// stays full is not scanned for each new entry.
pub fn evict_when_full<K: Eq + Hash, V>(
    map: &mut HashMap<K, V>,
    mut is_alive: impl FnMut(&V) -> bool,
) {
    if map.len() == map.capacity() {
        map.retain(|_, value| is_alive(value));
        map.reserve(map.len());
    }
}

/// Tasks to wake once. Each subscribes again when it next reads.
#[derive(Default)]
pub(crate) struct Wakers(HashMap<usize, Weak<Notify>>);

impl Wakers {
    pub fn add(&mut self, waker: &Waker) {
        evict_when_full(&mut self.0, |waker| waker.strong_count() > 0);
        self.0.insert(Arc::as_ptr(waker) as usize, Arc::downgrade(waker));
    }

    pub fn any_alive(&self) -> bool {
        self.0.values().any(|waker| waker.strong_count() > 0)
    }

    pub fn wake(&mut self) {
        for waker in self.0.drain().filter_map(|(_, waker)| waker.upgrade()) {
            waker.notify_one();
        }
    }
}

/// Lets state that is only in memory wake its readers, as a watch does.
#[derive(Default)]
pub struct Signal(pub(crate) Mutex<Wakers>);

impl Signal {
    pub fn notify(&self) {
        self.0.lock().wake();
    }
}
