//! Who may enrol now, and when the others should come back. No I/O.
//!
//! Nodes that waited their turn here would time out and dial again, and their handshakes alone would
//! take the hub's whole processor.

use std::collections::HashMap;
use std::time::Duration;

use farside_cluster::{KeyedSemaphore, evict_when_full};
use farside_link::protocol::LONGEST_PAUSE;
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

const MAX_CONCURRENT: usize = 32;
const SPACING: Duration = Duration::from_millis(25);

/// Each tenant has its own.
pub(super) struct EnrolmentQueue {
    permits: KeyedSemaphore<String>,
    /// The latest time at which a node was told to retry.
    last_retry_at: Mutex<HashMap<String, Instant>>,
}

impl Default for EnrolmentQueue {
    fn default() -> Self {
        Self { permits: KeyedSemaphore::new(MAX_CONCURRENT), last_retry_at: Mutex::default() }
    }
}

impl EnrolmentQueue {
    /// A permit, or how long to wait before retrying.
    pub fn try_admit(&self, tenant: &str, now: Instant) -> Result<OwnedSemaphorePermit, Duration> {
        self.permits.get(tenant.into()).try_acquire_owned().map_err(|_| {
            let mut last_retry_at = self.last_retry_at.lock();
            evict_when_full(&mut last_retry_at, |last| *last > now);
            let last = last_retry_at.entry(tenant.into()).or_insert(now);
            *last = (now.max(*last) + SPACING).min(now + LONGEST_PAUSE);
            *last - now
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_spread_out_and_holds_up_no_other_tenant() {
        let queue = EnrolmentQueue::default();
        let now = Instant::now();
        let mut answers = Vec::from_iter((0..20_000).map(|_| queue.try_admit("flood", now)));
        let delays =
            Vec::from_iter(answers.iter().filter_map(|answer| answer.as_ref().err().copied()));
        assert_eq!(delays.len(), 20_000 - MAX_CONCURRENT);
        assert_eq!(
            [delays[0], delays[999], delays[15_000]],
            [SPACING, SPACING * 1000, LONGEST_PAUSE]
        );
        assert!(queue.try_admit("other", now).is_ok());

        drop(answers.swap_remove(0));
        let _permit = queue.try_admit("flood", now).unwrap();
        let later = now + LONGEST_PAUSE;
        assert_eq!(queue.try_admit("flood", later).err(), Some(SPACING));
    }
}
