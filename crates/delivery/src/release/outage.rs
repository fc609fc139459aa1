//! Tells a lost connection to the cluster from a failure of the release, by helm's error. The first
//! must use up no retry and stop no rollout, though the connection may be back a moment later.

use std::fmt::Display;

use farside_api::flux::Reason;
use farside_api::{Error, transient};
use farside_cluster::{ClusterError, SITE_UNREACHABLE_PREFIX};

use crate::error::ReconcileError;

/// From helm and client-go. A bare "EOF" or "connection refused" proves nothing: templates and the
/// site's webhooks fail with those too.
const OUTAGE_MESSAGES: [&str; 5] = [
    SITE_UNREACHABLE_PREFIX,
    "ubernetes cluster unreachable",
    "could not get apiVersions from Kubernetes",
    "could not get server version from Kubernetes",
    "error when reading response body",
];

/// `server` is the cluster's URL, which Go quotes when a request gets no answer.
pub(super) fn is_outage(message: &str, server: &str) -> bool {
    let unanswered = format!(" \"{}/", server.trim_end_matches('/'));
    OUTAGE_MESSAGES.iter().any(|known| message.contains(known)) || message.contains(&unanswered)
}

/// The engine's own failed request, worded so that `is_outage` tells it as it does helm's.
pub(super) fn request_error(step: impl Display, error: ClusterError) -> Error {
    match error {
        ClusterError::Unreachable { cause, .. } => transient!("{SITE_UNREACHABLE_PREFIX}{cause}"),
        _ => transient!("{step}: {error}"),
    }
}

/// The same, for a failure that has a reason.
pub(super) fn step_error(error: ReconcileError) -> Error {
    match error {
        ReconcileError::Failed(Reason::ClusterUnreachable, _) => {
            transient!("{SITE_UNREACHABLE_PREFIX}{error}")
        }
        _ => Error::transient(error),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_connection_to_the_cluster_counts() {
        let is_outage = |message| super::is_outage(message, "https://hub:1/sites/a/b");
        for message in [
            "could not get apiVersions from Kubernetes: unexpected error when reading response body. Please retry. Original error: unexpected EOF",
            r#"create: failed to create: Post "https://hub:1/sites/a/b/api/v1/secrets": EOF"#,
            r#"kubernetes cluster unreachable: Get "/version": EOF"#,
            "apply failed: the hub cannot reach the site: b has no tunnel to the hub",
        ] {
            assert!(is_outage(message), "{message}");
        }
        for message in [
            "parse error at (app/templates/a.yaml:3): unexpected EOF",
            r#"failed calling webhook "a": Post "https://a.svc:443/check": connection refused"#,
            "failed pre-install: context deadline exceeded",
        ] {
            assert!(!is_outage(message), "{message}");
        }
    }
}
