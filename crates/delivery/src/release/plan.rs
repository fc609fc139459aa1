//! The next step for a release: a pure function of what Helm has stored and what has failed.

use farside_api::flux::ReleaseAction::{Install, Upgrade};
use farside_api::flux::RemediationStrategy::{Rollback, Uninstall};
use farside_api::flux::{HelmReleaseSpec, Reason, ReleaseAction, ReleaseState};

use super::settings::retry_interval;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Release(ReleaseAction),
    /// Mark a revision that a dead helm left pending as failed.
    Unlock,
    AwaitHealth,
    Rollback(i64),
    Uninstall,
    GiveUp(Reason),
    InSync,
}

/// The newest revision in Helm's storage.
#[derive(Debug, Clone, Copy)]
pub(super) struct LatestRevision {
    pub state: ReleaseState,
    /// It has the chart and values that are wanted.
    pub is_desired: bool,
    /// It was seen to become healthy.
    pub is_confirmed: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct ObservedRelease {
    pub latest: Option<LatestRevision>,
    /// The newest earlier revision that worked.
    pub good_revision: Option<i64>,
    /// Both count only what failed with the chart and values that are wanted now.
    pub install_failures: i64,
    pub upgrade_failures: i64,
    pub is_forced: bool,
    /// The last action was an upgrade, or the release was found already installed.
    pub was_upgrading: bool,
}

/// A failed action is remediated, by a rollback or an uninstall, before each of `remediation.retries`.
/// With the strategy `RetryOnFailure` it is only tried again. An App decides on its own recovery.
pub(super) fn plan(spec: &HelmReleaseSpec, observed: &ObservedRelease) -> Step {
    let install = &spec.install.remediation;
    let upgrade = &spec.upgrade.remediation;
    let [retries_install_on_failure, retries_upgrade_on_failure] =
        [spec.install.strategy, spec.upgrade.strategy]
            .map(|strategy| retry_interval(strategy).is_some());
    let exhausted = |failures, retries| !observed.is_forced && retries >= 0 && failures > retries;
    let installs_exhausted =
        exhausted(observed.install_failures, install.retries) && !retries_install_on_failure;
    let upgrades_exhausted =
        exhausted(observed.upgrade_failures, upgrade.retries) && !retries_upgrade_on_failure;
    // A failed upgrade that was uninstalled must not leave the site with nothing.
    let is_exhausted = |action| installs_exhausted || (upgrades_exhausted && action == Upgrade);
    let give_up = Step::GiveUp(Reason::RetriesExceeded);
    let attempt = |action| if is_exhausted(action) { give_up } else { Step::Release(action) };
    let Some(latest) = observed.latest else { return attempt(Install) };
    match latest.state {
        ReleaseState::Uninstalled => attempt(Install),
        ReleaseState::Uninstalling => Step::Uninstall,
        ReleaseState::PendingInstall
        | ReleaseState::PendingUpgrade
        | ReleaseState::PendingRollback => Step::Unlock,
        ReleaseState::Deployed if !latest.is_desired || observed.is_forced => attempt(Upgrade),
        ReleaseState::Deployed if latest.is_confirmed => Step::InSync,
        ReleaseState::Deployed => Step::AwaitHealth,
        ReleaseState::Failed | ReleaseState::Superseded | ReleaseState::Unknown => {
            let is_install = observed.upgrade_failures == 0
                || (observed.install_failures > 0 && !observed.was_upgrading);
            let failed = if is_install { Install } else { Upgrade };
            let retries_on_failure =
                if is_install { retries_install_on_failure } else { retries_upgrade_on_failure };
            let failures = observed.install_failures + observed.upgrade_failures;
            if observed.is_forced || retries_on_failure || failures == 0 {
                // An install that was cut off is made again, so that its hooks run.
                let never_worked = latest.is_desired
                    && observed.good_revision.is_none()
                    && !observed.was_upgrading;
                return Step::Release(if never_worked { Install } else { Upgrade });
            }
            let (strategy, remediates_last) = match failed {
                Install => (Uninstall, install.remediate_last_failure.unwrap_or(false)),
                Upgrade => (
                    upgrade.strategy,
                    upgrade.remediate_last_failure.unwrap_or(upgrade.retries > 0),
                ),
            };
            match (strategy, observed.good_revision) {
                _ if is_exhausted(failed) && !remediates_last => give_up,
                (Uninstall, _) => Step::Uninstall,
                (Rollback, Some(revision)) => Step::Rollback(revision),
                (Rollback, None) => Step::GiveUp(Reason::MissingRollbackTarget),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::ReleaseState::{Deployed, Failed, PendingInstall};
    use super::*;

    const GIVE_UP: Step = Step::GiveUp(Reason::RetriesExceeded);
    const INSTALL: Step = Step::Release(Install);
    const UPGRADE: Step = Step::Release(Upgrade);

    fn spec(retries: i64) -> HelmReleaseSpec {
        let action = json!({"remediation": {"retries": retries}});
        serde_json::from_value(json!({"install": action, "upgrade": action})).unwrap()
    }

    fn stored(state: ReleaseState, is_desired: bool, is_confirmed: bool) -> ObservedRelease {
        let latest = Some(LatestRevision { state, is_desired, is_confirmed });
        ObservedRelease { latest, ..ObservedRelease::default() }
    }

    #[test]
    fn each_state_has_its_step() {
        let failed = stored(Failed, true, false);
        let upgraded = ObservedRelease { good_revision: Some(1), upgrade_failures: 1, ..failed };
        let no_target = Step::GiveUp(Reason::MissingRollbackTarget);
        for (retries, observed, expected) in [
            (0, ObservedRelease::default(), INSTALL),
            (0, stored(Deployed, true, true), Step::InSync),
            (0, stored(Deployed, true, false), Step::AwaitHealth),
            (0, stored(Deployed, false, true), UPGRADE),
            (0, ObservedRelease { is_forced: true, ..stored(Deployed, true, true) }, UPGRADE),
            (0, stored(PendingInstall, true, false), Step::Unlock),
            (0, failed, INSTALL),
            (0, ObservedRelease { was_upgrading: true, ..failed }, UPGRADE),
            (0, stored(Failed, false, false), UPGRADE),
            (0, ObservedRelease { install_failures: 1, ..failed }, GIVE_UP),
            (1, ObservedRelease { install_failures: 1, ..failed }, Step::Uninstall),
            (0, upgraded, GIVE_UP),
            (1, upgraded, Step::Rollback(1)),
            (1, ObservedRelease { upgrade_failures: 2, ..upgraded }, Step::Rollback(1)),
            (1, ObservedRelease { good_revision: None, ..upgraded }, no_target),
            (-1, ObservedRelease { install_failures: 99, ..ObservedRelease::default() }, INSTALL),
        ] {
            assert_eq!(plan(&spec(retries), &observed), expected, "{retries}, {observed:?}");
        }
    }

    #[test]
    fn an_upgrade_that_is_remediated_by_an_uninstall_is_installed_again() {
        let remediation = json!({"strategy": "uninstall", "remediateLastFailure": true});
        let spec =
            serde_json::from_value(json!({"upgrade": {"remediation": remediation}})).unwrap();
        let failed = stored(Failed, true, false);
        let failed = ObservedRelease { upgrade_failures: 1, was_upgrading: true, ..failed };
        assert_eq!(plan(&spec, &failed), Step::Uninstall);
        assert_eq!(plan(&spec, &ObservedRelease { latest: None, ..failed }), INSTALL);
        let installed = ObservedRelease { install_failures: 1, was_upgrading: false, ..failed };
        assert_eq!(plan(&spec, &installed), GIVE_UP);
    }

    #[test]
    fn retry_on_failure_never_undoes_or_gives_up() {
        let action = json!({"strategy": {"name": "RetryOnFailure"}});
        let spec = serde_json::from_value(json!({"install": action, "upgrade": action})).unwrap();
        let failed = stored(Failed, true, false);
        assert_eq!(plan(&spec, &ObservedRelease { install_failures: 9, ..failed }), INSTALL);
        let upgraded = ObservedRelease { good_revision: Some(1), upgrade_failures: 9, ..failed };
        assert_eq!(plan(&spec, &upgraded), UPGRADE);
    }

    proptest! {
        #[test]
        fn a_release_that_always_fails_is_tried_once_more_than_its_retries(retries in 0..5i64, installed: bool) {
            let old = stored(Deployed, false, true).latest;
            let mut observed = ObservedRelease { latest: old.filter(|_| installed), good_revision: installed.then_some(1), ..ObservedRelease::default() };
            for _ in 0..20 {
                match plan(&spec(retries), &observed) {
                    Step::Release(action) => {
                        *if action == Install { &mut observed.install_failures } else { &mut observed.upgrade_failures } += 1;
                        observed.latest = stored(Failed, true, false).latest;
                    }
                    Step::Rollback(_) => observed.latest = old,
                    Step::Uninstall => observed.latest = None,
                    _ => break,
                }
            }
            prop_assert_eq!(plan(&spec(retries), &observed), GIVE_UP);
            prop_assert_eq!(observed.install_failures + observed.upgrade_failures, retries + 1);
            prop_assert_eq!(observed.latest.unwrap().state == Deployed, installed && retries > 0);
        }
    }
}
