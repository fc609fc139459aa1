//! The state of each target, output and input, and those who follow it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use farside_api::gnmic::rest::{Change, Phase, Section, State, StateEvent};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct Board {
    states: Mutex<BTreeMap<(Section, String), State>>,
    inboxes: Mutex<Vec<(Section, Weak<Inbox>)>>,
}

/// The names that have changed. So a slow follower misses no outcome, and costs little.
#[derive(Default)]
struct Inbox {
    names: Mutex<BTreeSet<String>>,
    filled: Notify,
}

pub(crate) struct Follower {
    board: Arc<Board>,
    section: Section,
    inbox: Arc<Inbox>,
    known: BTreeSet<String>,
}

/// One entry's place on the board.
#[derive(Clone)]
pub(crate) struct Slot {
    board: Arc<Board>,
    key: (Section, String),
}

impl Board {
    pub fn slot(self: &Arc<Self>, section: Section, name: &str) -> Slot {
        Slot { board: self.clone(), key: (section, name.into()) }
    }

    pub fn get(&self, section: Section, name: &str) -> Option<State> {
        self.states.lock().get(&(section, name.into())).cloned()
    }

    /// It hears first of all that there is.
    pub fn follow(self: &Arc<Self>, section: Section) -> Follower {
        let inbox = Arc::new(Inbox::default());
        self.inboxes.lock().push((section, Arc::downgrade(&inbox)));
        let all: Vec<_> = self
            .states
            .lock()
            .keys()
            .filter(|key| key.0 == section)
            .map(|key| key.1.clone())
            .collect();
        inbox.names.lock().extend(all);
        inbox.filled.notify_one();
        Follower { board: self.clone(), section, inbox, known: BTreeSet::new() }
    }
}

impl Slot {
    pub fn set(&self, mut state: State) {
        state.intended_state = "enabled".into();
        let mut states = self.board.states.lock();
        let known = states.get(&self.key);
        state.last_updated = known.and_then(|known| known.last_updated);
        if known == Some(&state) {
            return;
        }
        if known.is_none_or(|known| {
            (known.state, &known.failed_reason) != (state.state, &state.failed_reason)
        }) {
            tracing::info!(kind = %self.key.0, name = ?self.key.1, state = %state.state, reason = ?state.failed_reason);
        }
        states.insert(self.key.clone(), State { last_updated: Some(Timestamp::now()), ..state });
        drop(states);
        self.tell();
    }

    /// Running, unless there is a fault.
    pub fn report(&self, fault: Option<String>) {
        let state = if fault.is_some() { Phase::Failed } else { Phase::Running };
        self.set(State { state, failed_reason: fault.unwrap_or_default(), ..State::default() });
    }

    pub fn clear(&self) {
        self.board.states.lock().remove(&self.key);
        self.tell();
    }

    fn tell(&self) {
        self.board.inboxes.lock().retain(|(section, inbox)| {
            let Some(inbox) = inbox.upgrade() else { return false };
            if *section == self.key.0 {
                inbox.names.lock().insert(self.key.1.clone());
                inbox.filled.notify_one();
            }
            true
        });
    }
}

impl Follower {
    pub async fn changes(&mut self) -> Vec<StateEvent> {
        self.inbox.filled.notified().await;
        let names = std::mem::take(&mut *self.inbox.names.lock());
        let event = |name: String| {
            let object = self.board.get(self.section, &name);
            let event_type = match object {
                Some(_) if self.known.insert(name.clone()) => Change::Create,
                Some(_) => Change::Update,
                None => {
                    self.known.remove(&name);
                    Change::Delete
                }
            };
            StateEvent {
                timestamp: Some(Timestamp::now()),
                store: "state".into(),
                kind: self.section,
                name,
                event_type,
                object,
            }
        };
        names.into_iter().map(event).collect()
    }
}
