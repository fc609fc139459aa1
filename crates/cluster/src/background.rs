//! Slow work that goes on in the background of a reconciler.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::{Observer, Signal};

/// One kind of work, and its last outcome. Dropping it ends the work.
pub struct BackgroundTask<T> {
    key: String,
    running: Option<Running<T>>,
    /// With the time at which it must be done again.
    last: Option<(T, Option<Instant>)>,
}

struct Running<T> {
    slot: Arc<(Signal, Mutex<Option<T>>)>,
    _task: JoinSet<()>,
}

impl<T> Default for BackgroundTask<T> {
    fn default() -> Self {
        Self { key: String::new(), running: None, last: None }
    }
}

impl<T: Clone + Send + 'static> BackgroundTask<T> {
    /// The last outcome for `key`, which stands for all that the work depends on. The work starts
    /// if there is none, or if that is older than `valid_for` allows.
    pub fn outcome<F: Future<Output = T> + Send + 'static>(
        &mut self,
        observer: &Observer,
        key: String,
        valid_for: impl Fn(&T) -> Option<Duration>,
        work: impl FnOnce() -> F,
    ) -> Option<T> {
        if self.key != key {
            *self = Self { key, ..Self::default() };
        }
        let is_due = |due: Instant| due <= Instant::now();
        if let Some(Running { slot, .. }) = &self.running {
            observer.subscribe(&slot.0);
            let ended = slot.1.lock().take();
            if let Some(outcome) = ended {
                let due = valid_for(&outcome).and_then(|delay| Instant::now().checked_add(delay));
                (self.running, self.last) = (None, Some((outcome, due)));
            }
        } else if self.last.as_ref().is_none_or(|(_, due)| due.is_some_and(is_due)) {
            let slot = Arc::new((Signal::default(), Mutex::new(None)));
            observer.subscribe(&slot.0);
            let mut task = JoinSet::new();
            let result_slot = slot.clone();
            let work = work();
            task.spawn(async move {
                let outcome = work.await;
                *result_slot.1.lock() = Some(outcome);
                result_slot.0.notify();
            });
            self.running = Some(Running { slot, _task: task });
        }
        self.last.as_ref().map(|(outcome, _)| outcome.clone())
    }

    /// When `outcome` would start the work again.
    pub fn due(&self) -> Option<Instant> {
        self.last.as_ref().filter(|_| self.running.is_none())?.1
    }
}
