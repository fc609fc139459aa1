//! The ways in which a pass stops short.

use farside_api::flux::Reason;
use farside_cluster::{AccessError, ClusterError};

/// `Blocked` and `Stalled` are looked at again on every change, our own status writes included.
/// So they must come before a pass has saved any progress.
#[derive(Debug, PartialEq)]
pub(crate) enum Halt {
    /// Waits for something that is watched.
    Blocked(Reason, String),
    /// Is tried again on a timer.
    Failed(Reason, String),
    /// Waits a moment for the rest of a change, with no word in the status: until this time, or until
    /// something that it read changes.
    Deferred(Option<tokio::time::Instant>),
    /// Needs a person.
    Stalled(Reason, String),
    /// The hub itself could not be read or written.
    Hub(ClusterError),
}

impl From<ClusterError> for Halt {
    fn from(error: ClusterError) -> Self {
        Self::Hub(error)
    }
}

impl Halt {
    pub fn failed(reason: Reason, message: impl ToString) -> Self {
        Self::Failed(reason, message.to_string())
    }

    /// A request to the target cluster failed during the step `doing`.
    pub fn at_target(reason: Reason, doing: impl std::fmt::Display, error: &ClusterError) -> Self {
        match error {
            ClusterError::Unreachable { .. } => Self::failed(Reason::ClusterUnreachable, error),
            _ => Self::Failed(reason, format!("{doing}: {error}")),
        }
    }

    pub fn redacted(self, secrets: &farside_manifest::Secrets) -> Self {
        match self {
            Self::Failed(reason, message) => Self::Failed(reason, secrets.redact(&message)),
            other => other,
        }
    }

    /// The same trouble, told as part of something larger.
    pub fn reworded(self, tell: impl FnOnce(String) -> Self) -> Self {
        match self {
            Self::Blocked(_, why) | Self::Failed(_, why) | Self::Stalled(_, why) => tell(why),
            other @ (Self::Hub(_) | Self::Deferred(_)) => other,
        }
    }

    pub fn into_message(self) -> String {
        match self {
            Self::Blocked(_, why) | Self::Failed(_, why) | Self::Stalled(_, why) => why,
            Self::Hub(error) => error.to_string(),
            Self::Deferred(_) => "another change is under way".into(),
        }
    }

    pub fn no_access(reason: Reason, error: &AccessError) -> Self {
        let is_down = matches!(error, AccessError::Cluster(ClusterError::Unreachable { .. }));
        Self::Blocked(if is_down { Reason::ClusterUnreachable } else { reason }, error.to_string())
    }
}
