//! Whether a site answered its last probe.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::wakers::{Waker, Wakers};
use crate::{ClusterError, Result};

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
    probe_requested: Arc<Notify>,
}

impl Reachability {
    /// Reads wait for the first probe from now on. The result asks for a probe ahead of its time.
    pub fn require_probe(&self) -> Arc<Notify> {
        self.state.send_replace(State::Unprobed);
        self.probe_requested.clone()
    }

    /// An outage keeps its first cause, so that it is one status write and not many.
    pub fn record(&self, result: Result<()>) {
        let changed = self.state.send_if_modified(|state| {
            match (&*state, result) {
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
    pub fn request_probe(&self) {
        if matches!(*self.state.borrow(), State::Up) {
            self.probe_requested.notify_one();
        }
    }

    pub async fn check(&self, waker: &Waker) -> Result<()> {
        let _ = self.state.subscribe().wait_for(|state| !matches!(state, State::Unprobed)).await;
        self.wakers.lock().add(waker);
        match &*self.state.borrow() {
            State::Down(error) => Err(error.clone()),
            State::Up | State::Unprobed => Ok(()),
        }
    }

    /// Ends when the site has gone away and come back.
    pub async fn reconnected(&self) {
        let mut state = self.state.subscribe();
        let _ = state.wait_for(|state| matches!(state, State::Down(_))).await;
        let _ = state.wait_for(|state| matches!(state, State::Up)).await;
    }
}
