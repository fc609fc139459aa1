//! Fencing: a process that has led writes nothing once its Lease may have expired.

use std::time::Duration;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::time::Instant;

use crate::{ClusterError, Result};

/// Set once this process leads: the time from which another may, for all that it knows.
pub(crate) static LEADER_UNTIL: Mutex<Option<Deadline>> = Mutex::new(None);

/// One moment on two clocks, as that of timers stands still while the machine is suspended.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    pub timer: Instant,
    since_boot: Duration,
}

impl Deadline {
    pub fn after(time: Duration) -> Self {
        let since_boot = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        Self { timer: Instant::now() + time, since_boot: since_boot + time }
    }

    pub fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    fn has_passed(self) -> bool {
        self.since_boot <= Self::now().since_boot
    }
}

/// Called before each write. A process that was frozen wakes with all its tasks at once, and they
/// must not get ahead of the one that would end it.
pub fn check_leadership() -> Result<()> {
    match LEADER_UNTIL.lock().is_some_and(Deadline::has_passed) {
        true => Err(ClusterError::Invalid("this process's Lease has lapsed".into())),
        false => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_spent_suspended_counts_towards_a_deadline() {
        let far = Deadline::after(Duration::from_secs(3600));
        let slept_through = Deadline { since_boot: Deadline::now().since_boot, ..far };
        assert!(!far.has_passed() && slept_through.has_passed());
    }
}
