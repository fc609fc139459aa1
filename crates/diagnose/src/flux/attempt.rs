//! Whether a HelmRelease has done what was last asked of it.

use farside_api::flux::{REQUESTED_AT, Reason};
use farside_api::{Object, READY, STALLED, Truth};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    Pending,
    /// An action failed, and the spec allows more tries.
    Retrying,
    Succeeded,
    Failed,
}

/// Conditions from before the last change or request count for nothing.
pub fn attempt(release: &Object) -> Attempt {
    use Reason::*;
    let (conditions, generation) = (release.conditions(), release.generation());
    let current = |type_| conditions.get(type_).filter(|found| found.describes(generation));
    let asked = release.annotation(REQUESTED_AT);
    let Some(ready) = current(READY)
        .filter(|_| asked.is_none() || asked == release.text("/status/lastHandledReconcileAt"))
    else {
        return Attempt::Pending;
    };
    // A chart that does not render uses up no try, so it would be tried for ever.
    let retries = |action: &str| {
        release.integer(&format!("/spec/{action}/remediation/retries")) > Some(0)
            && release.integer(&format!("/status/{action}Failures")) > Some(0)
    };
    match (ready.status, Reason::parse(&ready.reason)) {
        _ if current(STALLED).is_some_and(|stalled| stalled.is_true()) => Attempt::Failed,
        (Truth::False, Some(UninstallFailed)) => Attempt::Failed,
        _ if release.is_deleting() => Attempt::Pending,
        (Truth::True, _) if release.integer("/status/observedGeneration") == Some(generation) => {
            Attempt::Succeeded
        }
        _ if retries("install") || retries("upgrade") => Attempt::Retrying,
        (Truth::False, Some(InstallFailed | UpgradeFailed | TestFailed)) => Attempt::Failed,
        _ => Attempt::Pending,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_news_of_the_last_request_counts() {
        let retried = json!({"spec": {"install": {"remediation": {"retries": 2}}}, "status": {"installFailures": 1}});
        for (status, reason, rest, expected) in [
            ("True", "InstallSucceeded", json!({}), Attempt::Succeeded),
            ("True", "InstallSucceeded", json!({"metadata": {"generation": 3}}), Attempt::Pending),
            ("False", "UpgradeFailed", json!({}), Attempt::Failed),
            (
                "False",
                "UpgradeFailed",
                json!({"metadata": {"annotations": {REQUESTED_AT: "new"}}}),
                Attempt::Pending,
            ),
            ("False", "InstallFailed", retried, Attempt::Retrying),
            ("False", "ArtifactFailed", json!({}), Attempt::Pending),
            (
                "False",
                "UpgradeFailed",
                json!({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}}),
                Attempt::Pending,
            ),
        ] {
            let ready = json!({"type": "Ready", "status": status, "reason": reason, "observedGeneration": 2});
            let mut release = json!({"metadata": {"generation": 2}, "status": {"observedGeneration": 2, "conditions": [ready]}});
            for (section, fields) in rest.as_object().unwrap() {
                fields
                    .as_object()
                    .unwrap()
                    .iter()
                    .for_each(|(key, value)| release[section][key] = value.clone());
            }
            assert_eq!(attempt(&Object::from_value(release).unwrap()), expected, "{reason} {rest}");
        }
    }
}
