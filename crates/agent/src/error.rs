//! How a stage can fail. Any error that is none of these is transient, and is retried with backoff.

use std::time::Duration;

pub(crate) const PERMANENT_RETRY_DELAY: Duration = Duration::from_secs(30);

/// A permanent error is reported at once, and retried rarely.
pub(crate) fn is_permanent(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(farside_api::Error::is_permanent)
}

/// The error with all its causes, on one line.
pub(crate) fn describe(error: anyhow::Error) -> String {
    format!("{error:#}")
}

/// A wait for someone else's work. The stage is not reported as blocked, however long that takes.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Queued(pub String);

/// The Release is at fault. The upgrade stops, and is not retried until a user asks.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct ReleaseFailed(pub String);

#[cfg(test)]
mod tests {
    use farside_api::{permanent, transient};

    #[test]
    fn an_error_stays_permanent_under_context() {
        let is_permanent =
            |error| super::is_permanent(&anyhow::Error::new(error).context("cannot fetch"));
        assert!(is_permanent(permanent!("its digest differs")));
        assert!(!is_permanent(transient!("no answer")));
    }
}
