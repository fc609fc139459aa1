//! Keeps an error that every node runs into from flooding the log.

use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct LogThrottle {
    logged_at: Option<Instant>,
    errors_since: u64,
}

impl LogThrottle {
    pub const fn new() -> Self {
        Self { logged_at: None, errors_since: 0 }
    }

    /// Counts an error. If a line is due, returns how many errors it stands for.
    pub fn count(&mut self, now: Instant) -> Option<u64> {
        self.errors_since += 1;
        self.logged_at.is_none_or(|last| now >= last + INTERVAL).then(|| {
            self.logged_at = Some(now);
            std::mem::take(&mut self.errors_since)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_error_is_logged_at_once_and_the_rest_are_counted() {
        let mut throttle = LogThrottle::new();
        let start = Instant::now();
        let counts =
            [0, 0, 9, 10, 19, 60].map(|at| throttle.count(start + Duration::from_secs(at)));
        assert_eq!(counts, [Some(1), None, None, Some(3), None, Some(2)]);
    }
}
