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
/// A backlog loses nothing by going slowly, and more at once only makes the server slow for all.
const OF_A_BACKLOG: usize = 2;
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
/// lane queues for the server, so the lanes are served in rotation. One that finds its lane full is
/// part of its namespace's backlog, and queues with the rest of that too.
pub(crate) struct Turns {
    lanes: Lanes<(String, Kind, Verb)>,
    backlogs: Lanes<String>,
    all: Semaphore,
}

impl Default for Turns {
    fn default() -> Self {
        Self {
            lanes: Lanes::new(IN_EACH_LANE),
            backlogs: Lanes::new(OF_A_BACKLOG),
            all: Semaphore::new(IN_ALL),
        }
    }
}

impl Turns {
    /// The turn lasts until the result is dropped.
    pub async fn take(&self, verb: Verb, kind: &Kind, namespace: &str) -> impl Sized + use<'_> {
        let lane = self.lanes.of((namespace.into(), kind.clone(), verb));
        let is_behind = lane.available_permits() == 0;
        let in_lane = lane.acquire_owned().await;
        let in_backlog = match is_behind {
            true => Some(self.backlogs.of(namespace.into()).acquire_owned().await),
            false => None,
        };
        (in_lane, in_backlog, self.all.acquire().await)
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

    #[tokio::test]
    async fn a_backlog_goes_two_at_a_time_whatever_its_lanes() {
        let (turns, under_way, seen) = (Turns::default(), Arc::new(()), Mutex::new(Vec::new()));
        let ask = async |at: usize| {
            let verb = [Verb::Status, Verb::Change, Verb::Create][at % 3];
            let (_turn, _counted) = (turns.take(verb, &kinds::SITE, "a").await, under_way.clone());
            seen.lock().push(Arc::strong_count(&under_way) - 1);
            tokio::task::yield_now().await;
        };
        tokio::task::unconstrained(join_all((0..900).map(&ask))).await;
        let seen = seen.into_inner();
        assert_eq!(seen[3 * IN_EACH_LANE - 1], 3 * IN_EACH_LANE);
        assert_eq!(seen[100..].iter().max(), Some(&OF_A_BACKLOG));
    }
}
