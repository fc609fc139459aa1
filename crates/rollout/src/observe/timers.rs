//! The soak and the timeout of a site that is changing.

use std::time::Duration;

use farside_api::{GoDuration, with_context};
use jiff::Timestamp;

use crate::plan::SitePhase;
use crate::site_health::SiteHealth;
use crate::site_health::SiteHealth::*;

/// By site. They are only in memory: time that no hub watched counts neither for a soak nor against
/// a timeout.
pub(crate) type SiteTimers = foldhash::HashMap<String, SiteTimer>;

pub(crate) struct SiteTimer {
    /// That of the assignment which it times.
    pub attempt: u32,
    timeout_start: Timestamp,
    healthy_since: Option<Timestamp>,
    was_awaiting_window: bool,
}

pub(super) fn after(time: Timestamp, delay: Duration) -> Timestamp {
    time.checked_add(delay).unwrap_or(Timestamp::MAX)
}

impl SiteTimer {
    pub fn new(attempt: u32, now: Timestamp) -> Self {
        Self { attempt, timeout_start: now, healthy_since: None, was_awaiting_window: false }
    }

    /// The site's phase, and the time at which that changes by itself.
    pub fn advance(
        &mut self,
        health: SiteHealth,
        soak: Duration,
        timeout: Duration,
        now: Timestamp,
    ) -> (SitePhase, Option<Timestamp>) {
        if std::mem::replace(&mut self.was_awaiting_window, health == AwaitingWindow) {
            self.timeout_start = now;
        }
        let was_healthy = self.healthy_since.take();
        let waits_for = match health {
            Failed(cause) => return (SitePhase::Failed(cause), None),
            Unhealthy(cause) if was_healthy.is_some() => {
                return (SitePhase::Failed(with_context(&cause, "it did not stay healthy")), None);
            }
            Healthy(since) => {
                let since =
                    was_healthy.unwrap_or(now).max(since.unwrap_or(Timestamp::MIN).min(now));
                self.healthy_since = Some(since);
                self.timeout_start = now;
                return match after(since, soak) {
                    end if end <= now => (SitePhase::Succeeded, None),
                    end => (SitePhase::Soaking, Some(end)),
                };
            }
            AwaitingWindow => {
                return (SitePhase::InProgress("its maintenance window is closed".into()), None);
            }
            Progressing(message) | Unhealthy(message) => message,
            Unknown => "nothing is known of its workloads".into(),
        };
        let deadline = after(self.timeout_start, timeout);
        if now < deadline {
            return (SitePhase::InProgress(waits_for), Some(deadline));
        }
        let timed_out = format!("not healthy after {}", GoDuration(timeout));
        (SitePhase::Failed(with_context(&waits_for, timed_out)), None)
    }
}
