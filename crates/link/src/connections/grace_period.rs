//! How long nodes get to connect to a hub, before they are reported as gone. No I/O.

use std::time::Duration;

use tokio::time::Instant;

const MIN_DURATION: Duration = Duration::from_secs(45);
/// After each new node. It is longer than a node's longest backoff.
const EXTENSION: Duration = Duration::from_secs(25);
/// So that a site that is gone is reported, however many others keep connecting.
const MAX_DURATION: Duration = Duration::from_secs(180);

pub(super) struct GracePeriod {
    began: Instant,
    ends: Instant,
}

impl GracePeriod {
    pub fn new(now: Instant) -> Self {
        Self { began: now, ends: now + MIN_DURATION }
    }

    pub fn end(&self, now: Instant) -> Option<Instant> {
        Some(self.ends).filter(|ends| now < *ends)
    }

    /// A large fleet takes a while, and is waited for while it keeps coming.
    pub fn record_connect(&mut self, now: Instant) {
        self.extend(now, EXTENSION);
    }

    /// A replica has died, and its nodes will look for another.
    pub fn record_replica_loss(&mut self, now: Instant) {
        match self.end(now) {
            Some(_) => self.extend(now, MIN_DURATION),
            None => *self = Self::new(now),
        }
    }

    fn extend(&mut self, now: Instant, by: Duration) {
        if now < self.ends {
            self.ends = self.ends.max(now + by).min(self.began + MAX_DURATION);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_lasts_while_nodes_keep_coming_and_no_longer() {
        let start = Instant::now();
        let none = Vec::new;
        let at = |second| start + Duration::from_secs(second);
        for (connects, losses, end) in [
            (none(), none(), 45),
            (vec![1, 19], none(), 45),
            (vec![30, 50], none(), 75),
            (vec![46], none(), 45),
            (Vec::from_iter(0..500), none(), 180),
            (none(), vec![100], 145),
            (none(), vec![40, 80, 120, 160], 180),
        ] {
            let mut grace_period = GracePeriod::new(start);
            connects.iter().for_each(|second| grace_period.record_connect(at(*second)));
            losses.iter().for_each(|second| grace_period.record_replica_loss(at(*second)));
            assert_eq!(grace_period.end(at(end - 1)), Some(at(end)), "{connects:?} {losses:?}");
            assert_eq!(grace_period.end(at(end)), None);
        }
    }
}
