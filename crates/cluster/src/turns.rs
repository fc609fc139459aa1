//! Taking turns at the hub's API server. Ten thousand tasks may want it at once, and the few that
//! want something else must not wait behind them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use farside_api::Kind;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::sweep;

const IN_EACH_LANE: usize = 4;
const IN_ALL: usize = 64;

/// The same number of places for each key.
pub struct Lanes<K> {
    width: usize,
    open: Mutex<HashMap<K, Arc<Semaphore>>>,
}

impl<K: Eq + Hash> Lanes<K> {
    pub fn new(width: usize) -> Self {
        Self { width, open: Mutex::default() }
    }

    pub fn of(&self, key: K) -> Arc<Semaphore> {
        let mut open = self.open.lock();
        sweep(&mut open, |lane| Arc::strong_count(lane) > 1);
        open.entry(key).or_insert_with(|| Semaphore::new(self.width).into()).clone()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Verb {
    Read,
    Create,
    Change,
    Status,
}

/// A request first queues with those of its namespace, kind and verb. Only the head of each such
/// lane queues for the server, so the lanes are served in rotation.
pub(crate) struct Turns {
    lanes: Lanes<(String, Kind, Verb)>,
    all: Semaphore,
}

impl Default for Turns {
    fn default() -> Self {
        Self { lanes: Lanes::new(IN_EACH_LANE), all: Semaphore::new(IN_ALL) }
    }
}

impl Turns {
    /// The turn lasts until the result is dropped.
    pub async fn take(&self, verb: Verb, kind: &Kind, namespace: &str) -> impl Sized + use<'_> {
        let lane = self.lanes.of((namespace.into(), kind.clone(), verb));
        (lane.acquire_owned().await, self.all.acquire().await)
    }
}

#[cfg(test)]
mod tests {
    use farside_api::kinds;
    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn a_flood_delays_another_tenant_by_one_round() {
        for flooders in [1, 100] {
            let (turns, served) = (Turns::default(), Mutex::new(Vec::new()));
            let ask = async |tenant: usize| {
                let _turn = turns.take(Verb::Status, &kinds::SITE, &tenant.to_string()).await;
                served.lock().push(tenant);
                tokio::task::yield_now().await;
            };
            let flood = (0..10_000).map(|at| at % flooders);
            // Unconstrained, so that all have queued before any is done.
            tokio::task::unconstrained(join_all(flood.chain([flooders]).map(&ask))).await;
            let place = served.lock().iter().position(|tenant| *tenant == flooders).unwrap();
            assert!(place <= flooders * IN_EACH_LANE, "{place} went first");
        }
    }
}
