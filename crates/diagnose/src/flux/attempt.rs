//! Whether a HelmRelease has done what was last asked of it.

use farside_api::flux::{REQUESTED_AT, Reason};
use farside_api::{ConditionStatus, Object, READY, STALLED};

use super::view::{FluxObject, HelmAction};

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
    let conditions = release.conditions();
    let FluxObject { spec, status } = release.view();
    let current = |type_| conditions.get(type_).filter(|found| status.is_current(release, found));
    let requested = release.annotation(REQUESTED_AT);
    let is_handled =
        requested.is_none() || requested == status.last_handled_reconcile_at.as_deref();
    let Some(ready) = current(READY).filter(|_| is_handled) else {
        return Attempt::Pending;
    };
    // A chart that does not render uses up no try, so it would be tried for ever.
    let retries = |action: HelmAction, failures| action.remediation.retries > 0 && failures > 0;
    let is_retrying = retries(spec.install, status.install_failures)
        || retries(spec.upgrade, status.upgrade_failures);
    match (ready.status, ready.reason::<Reason>()) {
        _ if current(STALLED).is_some_and(|stalled| stalled.is_true()) => Attempt::Failed,
        (ConditionStatus::False, Some(UninstallFailed)) => Attempt::Failed,
        _ if release.is_deleting() => Attempt::Pending,
        (ConditionStatus::True, _) if release.is_observed() => Attempt::Succeeded,
        _ if is_retrying => Attempt::Retrying,
        (ConditionStatus::False, Some(InstallFailed | UpgradeFailed | TestFailed)) => {
            Attempt::Failed
        }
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
        let requested = json!({"metadata": {"annotations": {REQUESTED_AT: "new"}}});
        let deleting = json!({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}});
        let of_earlier = json!({"status": {"lastAttemptedGeneration": 1}});
        for (status, reason, rest, expected) in [
            ("False", "UpgradeFailed", of_earlier, Attempt::Pending),
            ("True", "InstallSucceeded", json!({}), Attempt::Succeeded),
            ("True", "InstallSucceeded", json!({"metadata": {"generation": 3}}), Attempt::Pending),
            ("False", "UpgradeFailed", json!({}), Attempt::Failed),
            ("False", "UpgradeFailed", requested, Attempt::Pending),
            ("False", "InstallFailed", retried, Attempt::Retrying),
            ("False", "ArtifactFailed", json!({}), Attempt::Pending),
            ("False", "UpgradeFailed", deleting, Attempt::Pending),
        ] {
            let ready = json!({"type": "Ready", "status": status, "reason": reason, "observedGeneration": 2});
            let mut release = json!({"metadata": {"generation": 2}, "status": {"observedGeneration": 2, "conditions": [ready]}});
            for (section, fields) in rest.as_object().unwrap() {
                for (key, value) in fields.as_object().unwrap() {
                    release[section][key] = value.clone();
                }
            }
            assert_eq!(attempt(&Object::from_value(release).unwrap()), expected, "{reason} {rest}");
        }
    }
}
