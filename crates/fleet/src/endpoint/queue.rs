//! Who may enrol now, and when the others should come back. No I/O.
//!
//! Nodes that waited their turn here would time out and dial again, and their handshakes alone would
//! take the hub's whole processor.

use std::collections::HashMap;
use std::time::Duration;

use farside_cluster::{Lanes, sweep};
use farside_link::protocol::LONGEST_PAUSE;
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

const AT_ONCE: usize = 32;
const SPACING: Duration = Duration::from_millis(25);

/// Each tenant has its own.
pub(super) struct Queue {
    places: Lanes<String>,
    /// The last time that a node has been given.
    booked: Mutex<HashMap<String, Instant>>,
}

impl Default for Queue {
    fn default() -> Self {
        Self { places: Lanes::new(AT_ONCE), booked: Mutex::default() }
    }
}

impl Queue {
    /// A place, or how long to stay away.
    pub fn join(&self, tenant: &str, now: Instant) -> Result<OwnedSemaphorePermit, Duration> {
        self.places.of(tenant.into()).try_acquire_owned().map_err(|_| {
            let mut booked = self.booked.lock();
            sweep(&mut booked, |last| *last > now);
            let last = booked.entry(tenant.into()).or_insert(now);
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
        let (queue, now) = (Queue::default(), Instant::now());
        let mut answers = Vec::from_iter((0..20_000).map(|_| queue.join("flood", now)));
        let pauses = Vec::from_iter(answers.iter().filter_map(|own| own.as_ref().err().copied()));
        assert_eq!(pauses.len(), 20_000 - AT_ONCE);
        assert_eq!(
            [pauses[0], pauses[999], pauses[15_000]],
            [SPACING, SPACING * 1000, LONGEST_PAUSE]
        );
        assert!(queue.join("other", now).is_ok());

        drop(answers.swap_remove(0));
        let (_place, later) = (queue.join("flood", now).unwrap(), now + LONGEST_PAUSE);
        assert_eq!(queue.join("flood", later).err(), Some(SPACING));
    }
}
