//! Tells a broken way to the cluster from a fault of the release, in helm's own words. The first
//! must use up no retry and stop no rollout, though the way may be whole again a moment later.

use farside_cluster::SITE_UNREACHABLE_LEAD;

/// From helm and client-go. A bare "EOF" or "connection refused" proves nothing: templates and the
/// site's webhooks fail with those too.
const SIGNS: [&str; 5] = [
    SITE_UNREACHABLE_LEAD,
    "ubernetes cluster unreachable",
    "could not get apiVersions from Kubernetes",
    "could not get server version from Kubernetes",
    "error when reading response body",
];

/// `server` is the cluster's URL, which Go quotes when a request gets no answer.
pub(super) fn is_outage(complaint: &str, server: &str) -> bool {
    let unanswered = format!(" \"{}/", server.trim_end_matches('/'));
    SIGNS.iter().any(|sign| complaint.contains(sign)) || complaint.contains(&unanswered)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_way_to_the_cluster_counts() {
        for (complaint, expected) in [
            (
                "could not get apiVersions from Kubernetes: unexpected error when reading response body. Please retry. Original error: unexpected EOF",
                true,
            ),
            (
                r#"create: failed to create: Post "https://hub:1/sites/a/b/api/v1/secrets": EOF"#,
                true,
            ),
            (r#"kubernetes cluster unreachable: Get "/version": EOF"#, true),
            ("apply failed: the hub cannot reach the site: b has no tunnel to the hub", true),
            ("parse error at (app/templates/a.yaml:3): unexpected EOF", false),
            (
                r#"failed calling webhook "a": Post "https://a.svc:443/check": connection refused"#,
                false,
            ),
            ("failed pre-install: context deadline exceeded", false),
        ] {
            assert_eq!(
                super::is_outage(complaint, "https://hub:1/sites/a/b"),
                expected,
                "{complaint}"
            );
        }
    }
}
