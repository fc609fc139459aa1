//! How long nodes get to find a hub. No I/O.

use std::time::Duration;

use tokio::time::Instant;

const AT_LEAST: Duration = Duration::from_secs(45);
/// Longer than a node's longest pause between two tries.
const AFTER_ARRIVAL: Duration = Duration::from_secs(25);
/// So that a site that is gone is called so, whatever the others do.
const AT_MOST: Duration = Duration::from_secs(180);

pub(super) struct Settling {
    began: Instant,
    ends: Instant,
}

impl Settling {
    pub fn from(now: Instant) -> Self {
        Self { began: now, ends: now + AT_LEAST }
    }

    pub fn end(&self, now: Instant) -> Option<Instant> {
        Some(self.ends).filter(|ends| now < *ends)
    }

    /// A large fleet takes a while, and is waited for while it keeps coming.
    pub fn note_arrival(&mut self, now: Instant) {
        self.extend(now, AFTER_ARRIVAL);
    }

    /// A replica has died, and its nodes will look for another.
    pub fn note_loss(&mut self, now: Instant) {
        match self.end(now) {
            Some(_) => self.extend(now, AT_LEAST),
            None => *self = Self::from(now),
        }
    }

    fn extend(&mut self, now: Instant, by: Duration) {
        if now < self.ends {
            self.ends = self.ends.max(now + by).min(self.began + AT_MOST);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_lasts_while_nodes_keep_coming_and_no_longer() {
        let (start, none) = (Instant::now(), Vec::new);
        let at = |second| start + Duration::from_secs(second);
        for (arrivals, losses, end) in [
            (none(), none(), 45),
            (vec![1, 19], none(), 45),
            (vec![30, 50], none(), 75),
            (vec![46], none(), 45),
            (Vec::from_iter(0..500), none(), 180),
            (none(), vec![100], 145),
            (none(), vec![40, 80, 120, 160], 180),
        ] {
            let mut settling = Settling::from(start);
            arrivals.iter().for_each(|second| settling.note_arrival(at(*second)));
            losses.iter().for_each(|second| settling.note_loss(at(*second)));
            assert_eq!(settling.end(at(end - 1)), Some(at(end)), "{arrivals:?} {losses:?}");
            assert_eq!(settling.end(at(end)), None);
        }
    }
}
