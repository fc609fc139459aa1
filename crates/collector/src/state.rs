//! The state of each target, output and input, and its watchers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use farside_api::gnmic::rest::{EventType, Phase, Section, State, StateEvent};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct StateStore {
    states: Mutex<BTreeMap<(Section, String), State>>,
    watchers: Mutex<Vec<(Section, Weak<Changes>)>>,
}

/// The names that have changed. So a slow watcher misses no outcome, and costs little.
#[derive(Default)]
struct Changes {
    names: Mutex<BTreeSet<String>>,
    notify: Notify,
}

pub(crate) struct StateWatcher {
    store: Arc<StateStore>,
    section: Section,
    changes: Arc<Changes>,
    known: BTreeSet<String>,
}

/// Writes the state of one entry.
#[derive(Clone)]
pub(crate) struct StateHandle {
    store: Arc<StateStore>,
    key: (Section, String),
}

impl StateStore {
    pub fn handle(self: &Arc<Self>, section: Section, name: &str) -> StateHandle {
        StateHandle { store: self.clone(), key: (section, name.into()) }
    }

    pub fn get(&self, section: Section, name: &str) -> Option<State> {
        self.states.lock().get(&(section, name.into())).cloned()
    }

    /// It hears first of all that there is.
    pub fn watch(self: &Arc<Self>, section: Section) -> StateWatcher {
        let changes = Arc::new(Changes::default());
        self.watchers.lock().push((section, Arc::downgrade(&changes)));
        let name_in_section = |key: &(Section, String)| (key.0 == section).then(|| key.1.clone());
        let names: Vec<_> = self.states.lock().keys().filter_map(name_in_section).collect();
        changes.names.lock().extend(names);
        changes.notify.notify_one();
        StateWatcher { store: self.clone(), section, changes, known: BTreeSet::new() }
    }
}

impl StateHandle {
    pub fn set(&self, mut state: State) {
        state.intended_state = "enabled".into();
        let mut states = self.store.states.lock();
        let old = states.get(&self.key);
        state.last_updated = old.and_then(|old| old.last_updated);
        if old == Some(&state) {
            return;
        }
        if old.is_none_or(|old| {
            (old.state, &old.failed_reason) != (state.state, &state.failed_reason)
        }) {
            tracing::info!(kind = %self.key.0, name = ?self.key.1, state = %state.state, reason = ?state.failed_reason);
        }
        states.insert(self.key.clone(), State { last_updated: Some(Timestamp::now()), ..state });
        drop(states);
        self.notify_watchers();
    }

    /// Running, unless there is an error.
    pub fn report(&self, error: Option<String>) {
        let state = if error.is_some() { Phase::Failed } else { Phase::Running };
        self.set(State { state, failed_reason: error.unwrap_or_default(), ..State::default() });
    }

    pub fn clear(&self) {
        self.store.states.lock().remove(&self.key);
        self.notify_watchers();
    }

    fn notify_watchers(&self) {
        self.store.watchers.lock().retain(|(section, changes)| {
            let Some(changes) = changes.upgrade() else { return false };
            if *section == self.key.0 {
                changes.names.lock().insert(self.key.1.clone());
                changes.notify.notify_one();
            }
            true
        });
    }
}

impl StateWatcher {
    pub async fn next_events(&mut self) -> Vec<StateEvent> {
        self.changes.notify.notified().await;
        let names = std::mem::take(&mut *self.changes.names.lock());
        let event = |name: String| {
            let object = self.store.get(self.section, &name);
            let event_type = match object {
                Some(_) if self.known.insert(name.clone()) => EventType::Create,
                Some(_) => EventType::Update,
                None => {
                    self.known.remove(&name);
                    EventType::Delete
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
