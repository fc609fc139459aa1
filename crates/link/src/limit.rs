//! A rate limit for each address. Many nodes may share one behind NAT, so the burst is generous.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const SPACING: Duration = Duration::from_millis(100);
const BURST: u32 = 100;

/// For each address, the time by which its requests so far are paid for.
#[derive(Default)]
pub struct Limiter(Mutex<HashMap<IpAddr, Instant>>);

impl Limiter {
    /// Whether `admits` would refuse. Asking costs nothing.
    pub fn is_spent(&self, address: IpAddr, now: Instant) -> bool {
        self.0.lock().get(&address).is_some_and(|paid| *paid >= now + SPACING * (BURST - 1))
    }
    pub fn admits(&self, address: IpAddr, now: Instant) -> bool {
        let mut debts = self.0.lock();
        farside_cluster::sweep(&mut debts, |paid| *paid > now);
        let paid = debts.entry(address).or_insert(now);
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
        let (limiter, now) = (Limiter::default(), Instant::now());
        let admitted = |last: u8, at| {
            (0..1000).filter(|_| limiter.admits([10, 0, 0, last].into(), at)).count()
        };
        assert_eq!(
            [admitted(1, now), admitted(2, now), admitted(1, now + Duration::from_secs(1))],
            [100, 100, 10]
        );
    }
}
