//! Keeps a fault that every node runs into from flooding the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const SPACING: Duration = Duration::from_secs(10);

/// When a line was last logged, and how often the fault has come since.
pub(crate) struct Seldom(Mutex<(Option<Instant>, u64)>);

impl Seldom {
    pub const fn new() -> Self {
        Self(Mutex::new((None, 0)))
    }

    /// If a line is due, how many faults it stands for.
    pub fn count(&self, now: Instant) -> Option<u64> {
        let (last, times) = &mut *self.0.lock();
        *times += 1;
        last.is_none_or(|last| now >= last + SPACING).then(|| {
            *last = Some(now);
            std::mem::take(times)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_is_told_at_once_and_the_rest_are_counted() {
        let (seldom, start) = (Seldom::new(), Instant::now());
        assert_eq!(
            [0, 0, 9, 10, 19, 60].map(|at| seldom.count(start + Duration::from_secs(at))),
            [Some(1), None, None, Some(3), None, Some(2)]
        );
    }
}
