//! An object's state, and the states that cause it.

use std::fmt;

use farside_api::ObjectRef;
use farside_api::nephio::NfState;
use farside_cluster::health::Status;
use serde::{Serialize, Serializer};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum State {
    Delivery(NfState),
    Health(Status),
    App(farside_api::app::AppState),
    Site(farside_api::site::SiteState),
    Rollout(farside_api::rollout::Phase),
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Delivery(state) => state.fmt(f),
            Self::Health(status) => status.fmt(f),
            Self::App(state) => state.fmt(f),
            Self::Site(state) => state.fmt(f),
            Self::Rollout(phase) => phase.fmt(f),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Finding {
    #[serde(serialize_with = "as_text")]
    pub object: ObjectRef,
    pub state: State,
    /// Stays the same for as long as the trouble does, so that storing it is one write.
    pub message: String,
    /// What may differ from one look to the next. It is shown and never stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The most telling comes first.
    pub causes: Vec<Finding>,
}

fn as_text<S: Serializer>(object: &ObjectRef, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(object)
}

impl Finding {
    pub fn new(object: ObjectRef, state: State, message: impl ToString) -> Self {
        Self { object, state, message: message.to_string(), detail: None, causes: Vec::new() }
    }

    fn root(&self) -> &Self {
        self.causes.first().map_or(self, Self::root)
    }

    /// One line that names the object and the root cause.
    pub fn summary(&self) -> String {
        let (own, root) = (format!("{}: {}", self.object, self.message), self.root());
        if self.message.contains(&root.message) {
            own
        } else {
            format!("{own}; {}: {}", root.object, root.message)
        }
    }
}
