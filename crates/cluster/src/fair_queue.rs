//! Fair queuing of requests to the hub's API server. Ten thousand tasks may want it at once, and the few that
//! want something else must not wait behind them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use farside_api::Kind;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::wakers::evict_when_full;

const MAX_PER_FLOW: usize = 4;
/// A backlog loses nothing by going slowly, and more at once only makes the server slow for all.
const MAX_PER_BACKLOG: usize = 2;
const MAX_IN_FLIGHT: usize = 64;

/// The same number of permits for each key.
pub struct KeyedSemaphore<K> {
    permits: usize,
    semaphores: Mutex<HashMap<K, Arc<Semaphore>>>,
}

impl<K: Eq + Hash> KeyedSemaphore<K> {
    pub fn new(permits: usize) -> Self {
        Self { permits, semaphores: Mutex::default() }
    }

    pub fn get(&self, key: K) -> Arc<Semaphore> {
        let mut semaphores = self.semaphores.lock();
        evict_when_full(&mut semaphores, |flow| Arc::strong_count(flow) > 1);
        semaphores.entry(key).or_insert_with(|| Semaphore::new(self.permits).into()).clone()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Verb {
    Read,
    Create,
    Change,
    Status,
}

/// A request first queues in its flow: with those of its namespace, kind and verb. Only the head of
/// each flow queues for the server, so flows are served round-robin. A request that finds its flow
/// full is part of its namespace's backlog, and queues with the rest of that too.
pub(crate) struct FairQueue {
    flows: KeyedSemaphore<(String, Kind, Verb)>,
    backlogs: KeyedSemaphore<String>,
    all: Semaphore,
}

impl Default for FairQueue {
    fn default() -> Self {
        Self {
            flows: KeyedSemaphore::new(MAX_PER_FLOW),
            backlogs: KeyedSemaphore::new(MAX_PER_BACKLOG),
            all: Semaphore::new(MAX_IN_FLIGHT),
        }
    }
}

impl FairQueue {
    /// The permit lasts until the result is dropped.
    pub async fn acquire(&self, verb: Verb, kind: &Kind, namespace: &str) -> impl Sized + use<'_> {
        let flow = self.flows.get((namespace.into(), kind.clone(), verb));
        let is_behind = flow.available_permits() == 0;
        let in_flow = flow.acquire_owned().await;
        let in_backlog = match is_behind {
            true => Some(self.backlogs.get(namespace.into()).acquire_owned().await),
            false => None,
        };
        (in_flow, in_backlog, self.all.acquire().await)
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
            let queue = FairQueue::default();
            let served = Mutex::new(Vec::new());
            let request = async |tenant: usize| {
                let _permit = queue.acquire(Verb::Status, &kinds::SITE, &tenant.to_string()).await;
                served.lock().push(tenant);
                tokio::task::yield_now().await;
            };
            let flood = (0..10_000).map(|at| at % flooders);
            // Unconstrained, so that all have queued before any is done.
            tokio::task::unconstrained(join_all(flood.chain([flooders]).map(&request))).await;
            let place = served.lock().iter().position(|tenant| *tenant == flooders).unwrap();
            assert!(place <= flooders * MAX_PER_FLOW, "{place} went first");
        }
    }

    #[tokio::test]
    async fn a_backlog_goes_two_at_a_time_whatever_its_lanes() {
        let queue = FairQueue::default();
        let under_way = Arc::new(());
        let seen = Mutex::new(Vec::new());
        let request = async |at: usize| {
            let verb = [Verb::Status, Verb::Change, Verb::Create][at % 3];
            let _permit = queue.acquire(verb, &kinds::SITE, "a").await;
            let _counted = under_way.clone();
            seen.lock().push(Arc::strong_count(&under_way) - 1);
            tokio::task::yield_now().await;
        };
        tokio::task::unconstrained(join_all((0..900).map(&request))).await;
        let seen = seen.into_inner();
        assert_eq!(seen[3 * MAX_PER_FLOW - 1], 3 * MAX_PER_FLOW);
        assert_eq!(seen[100..].iter().max(), Some(&MAX_PER_BACKLOG));
    }
}
