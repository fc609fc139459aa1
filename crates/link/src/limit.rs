//! A rate limit for each address, or each key. Many nodes may share an address behind NAT, so the
//! burst is generous.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const SPACING: Duration = Duration::from_millis(100);
const BURST: u32 = 100;

/// For each caller, the time by which its requests so far are paid for.
pub struct Limiter<K = IpAddr>(Mutex<HashMap<K, Instant>>);

impl<K> Default for Limiter<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash> Limiter<K> {
    /// Whether `admits` would refuse. Asking costs nothing.
    pub fn is_spent(&self, caller: K, now: Instant) -> bool {
        self.0.lock().get(&caller).is_some_and(|paid| *paid >= now + SPACING * (BURST - 1))
    }
    pub fn admits(&self, caller: K, now: Instant) -> bool {
        let mut debts = self.0.lock();
        farside_cluster::sweep(&mut debts, |paid| *paid > now);
        let paid = debts.entry(caller).or_insert(now);
        let admits = *paid < now + SPACING * BURST;
        if admits {
            *paid = now.max(*paid) + SPACING;
        }
        admits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_its_rate_and_harms_no_other_address() {
        let (limiter, now) = (Limiter::<IpAddr>::default(), Instant::now());
        let admitted = |last: u8, at| {
            (0..1000).filter(|_| limiter.admits([10, 0, 0, last].into(), at)).count()
        };
        assert_eq!(
            [admitted(1, now), admitted(2, now), admitted(1, now + Duration::from_secs(1))],
            [100, 100, 10]
        );
    }
}
