//! Whether a site answers. A watch on a dead link just goes quiet, so a site in use is probed.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::observer::{Waker, Wakers};
use crate::{Cluster, ClusterError};

const WHILE_UP: Duration = Duration::from_secs(10);
const WHILE_DOWN: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
enum State {
    #[default]
    Up,
    Unprobed,
    Down(ClusterError),
}

#[derive(Default)]
pub(crate) struct Reachability {
    state: watch::Sender<State>,
    wakers: Mutex<Wakers>,
    doubt: Arc<Notify>,
}

impl Reachability {
    pub fn start_probing(cluster: &Arc<Cluster>) {
        cluster.reachability.state.send_replace(State::Unprobed);
        let (doubt, cluster) = (cluster.reachability.doubt.clone(), Arc::downgrade(cluster));
        tokio::spawn(async move {
            while let Some(cluster) = cluster.upgrade() {
                let answer = probe(&cluster).await;
                let pause = if answer.is_ok() { WHILE_UP } else { WHILE_DOWN };
                cluster.reachability.record(answer);
                drop(cluster);
                let _ = tokio::time::timeout(pause, doubt.notified()).await;
            }
        });
    }

    /// An outage keeps its first cause, so that it is one status write and not many.
    fn record(&self, answer: Result<(), ClusterError>) {
        let changed = self.state.send_if_modified(|state| {
            match (&*state, answer) {
                (State::Up, Ok(())) | (State::Down(_), Err(_)) => return false,
                (_, Ok(())) => *state = State::Up,
                (_, Err(error)) => *state = State::Down(error),
            }
            true
        });
        if changed {
            self.wakers.lock().wake();
        }
    }

    /// Asks for a probe now, because a watch broke.
    pub fn doubt(&self) {
        if matches!(*self.state.borrow(), State::Up) {
            self.doubt.notify_one();
        }
    }

    pub async fn check(&self, waker: &Waker) -> Result<(), ClusterError> {
        let _ = self.state.subscribe().wait_for(|state| !matches!(state, State::Unprobed)).await;
        self.wakers.lock().add(waker);
        match &*self.state.borrow() {
            State::Down(error) => Err(error.clone()),
            State::Up | State::Unprobed => Ok(()),
        }
    }

    /// Ends when the site has gone away and come back.
    pub async fn returned(&self) {
        let mut state = self.state.subscribe();
        let _ = state.wait_for(|state| matches!(state, State::Down(_))).await;
        let _ = state.wait_for(|state| matches!(state, State::Up)).await;
    }
}

async fn probe(cluster: &Cluster) -> Result<(), ClusterError> {
    match tokio::time::timeout(PATIENCE, cluster.readiness()).await {
        Err(_) => Err(cluster.silent()),
        Ok(Err(ClusterError::Refused { code: 500.., .. })) => Err(ClusterError::Unreachable {
            cluster: cluster.name().into(),
            cause: "its API server is not ready".into(),
        }),
        Ok(Err(error @ ClusterError::Unreachable { .. })) => Err(error),
        // Even a refusal proves that the site is there.
        Ok(_) => Ok(()),
    }
}
