//! A rate limit for each address, or each key. Many nodes may share an address behind NAT, so the
//! burst is generous.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const INTERVAL: Duration = Duration::from_millis(100);
const BURST: u32 = 100;

/// A token bucket for each caller, stored as the time at which it is full again.
pub struct RateLimiter<K = IpAddr>(Mutex<HashMap<K, Instant>>);

impl<K> Default for RateLimiter<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash> RateLimiter<K> {
    /// Whether the caller's next request would be refused. This takes no token.
    pub fn is_exhausted(&self, caller: K, now: Instant) -> bool {
        self.0.lock().get(&caller).is_some_and(|full_at| *full_at >= now + INTERVAL * (BURST - 1))
    }
    pub fn allow(&self, caller: K, now: Instant) -> bool {
        let mut buckets = self.0.lock();
        farside_cluster::evict_when_full(&mut buckets, |full_at| *full_at > now);
        let full_at = buckets.entry(caller).or_insert(now);
        let is_allowed = *full_at < now + INTERVAL * BURST;
        if is_allowed {
            *full_at = now.max(*full_at) + INTERVAL;
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_its_rate_and_harms_no_other_address() {
        let limiter = RateLimiter::<IpAddr>::default();
        let now = Instant::now();
        let admitted =
            |last: u8, at| (0..1000).filter(|_| limiter.allow([10, 0, 0, last].into(), at)).count();
        let later = now + Duration::from_secs(1);
        assert_eq!([admitted(1, now), admitted(2, now), admitted(1, later)], [100, 100, 10]);
    }
}
