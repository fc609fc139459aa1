//! A loss is over in an instant, so it is reported for long enough to be seen.

use std::time::Duration;

use tokio::time::Instant;

const REPORT_FOR: Duration = Duration::from_secs(30);

/// Follows one count of losses.
#[derive(Default)]
pub(crate) struct LossTracker {
    seen: u64,
    last: Option<Instant>,
}

impl LossTracker {
    pub fn are_recent(&mut self, count: u64) -> bool {
        if std::mem::replace(&mut self.seen, count) != count {
            self.last = Some(Instant::now());
        }
        self.last.is_some_and(|since| since.elapsed() < REPORT_FOR)
    }
}
