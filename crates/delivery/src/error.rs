//! How a reconcile ended, which decides its conditions and when it runs again.

use std::fmt::Display;

use farside_api::Error;
use farside_api::flux::Reason;
use farside_cluster::{AccessError, ClusterError};
use farside_fetch::FetchError;
use farside_manifest::Redactor;
use tokio::time::Instant;

pub(crate) type ReconcileResult<T = Outcome> = Result<T, ReconcileError>;

pub(crate) enum Outcome {
    /// Nothing was due.
    Idle,
    /// The reconciliation goes on when something changes, or at this deadline.
    Waiting(Instant),
    /// The reconciliation is over, and the next comes after the interval.
    Done,
}

/// A blocked or stalled object is reconciled again on every change, our own status writes included.
/// So those errors must come before a reconcile has saved any progress.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum ReconcileError {
    /// A transient error is retried on a timer. A permanent one sets Stalled.
    #[error("{1}")]
    Failed(Reason, Error),
    /// Waits for something that is watched.
    #[error("{1}")]
    Blocked(Reason, String),
    /// Waits briefly for the rest of a change, and leaves the status as it is: until this time, or
    /// until something that it read changes.
    #[error("another change is under way")]
    Deferred(Option<Instant>),
    /// The hub itself could not be read or written.
    #[error(transparent)]
    Hub(#[from] ClusterError),
}

/// Is retried whatever its cause, as Flux retries a failed fetch, build or release.
pub(crate) fn retryable(reason: Reason, cause: impl Display) -> ReconcileError {
    ReconcileError::Failed(reason, Error::transient(cause))
}

pub(crate) fn stalled(reason: Reason, cause: impl Display) -> ReconcileError {
    ReconcileError::Failed(reason, Error::permanent(cause))
}

pub(crate) fn invalid_spec(cause: impl Display) -> ReconcileError {
    stalled(Reason::InvalidSpec, cause)
}

pub(crate) fn blocked(reason: Reason, cause: impl Display) -> ReconcileError {
    ReconcileError::Blocked(reason, cause.to_string())
}

/// A request to the target cluster failed during `step`.
pub(crate) fn target_error(reason: Reason, step: &str, error: ClusterError) -> ReconcileError {
    match error {
        ClusterError::Unreachable { .. } => retryable(Reason::ClusterUnreachable, error),
        _ => retryable(reason, format!("{step}: {error}")),
    }
}

pub(crate) fn access_error(reason: Reason, error: &AccessError) -> ReconcileError {
    let is_down = matches!(error, AccessError::Cluster(ClusterError::Unreachable { .. }));
    blocked(if is_down { Reason::ClusterUnreachable } else { reason }, error)
}

/// `reason` is for a failure that has no more specific one.
pub(crate) fn fetch_error(reason: Reason) -> impl Fn(FetchError) -> ReconcileError + Copy {
    move |error| match error {
        FetchError::InvalidUrl(_) => stalled(Reason::URLInvalid, error),
        FetchError::InvalidSecret(_) => blocked(Reason::AuthenticationFailed, error),
        FetchError::Unauthorized(_) => retryable(Reason::AuthenticationFailed, error),
        FetchError::Unverified(reason @ Reason::InvalidVerificationMode, _) => {
            stalled(reason, error)
        }
        FetchError::Unverified(reason, _) => retryable(reason, error),
        FetchError::Failed(_) => retryable(reason, error),
    }
}

impl ReconcileError {
    pub fn redacted(self, secrets: &Redactor) -> Self {
        match self {
            Self::Failed(reason, Error::Transient(text)) => {
                retryable(reason, secrets.redact(&text))
            }
            other => other,
        }
    }

    /// Reports the same cause as part of a larger step.
    pub fn wrap(self, wrap: impl FnOnce(Error) -> Self) -> Self {
        match self {
            Self::Failed(_, error) => wrap(error),
            Self::Blocked(_, cause) => wrap(Error::Transient(cause)),
            Self::Hub(_) | Self::Deferred(_) => self,
        }
    }
}
