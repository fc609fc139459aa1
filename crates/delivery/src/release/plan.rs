//! The next step for a release: a pure function of what Helm has stored and what has failed.

use farside_api::flux::{HelmReleaseSpec, Reason, ReleaseAction, ReleaseState, Remedy};

use super::settings::retry_pause;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Act(ReleaseAction),
    /// Mark a revision that a dead helm left pending as failed.
    Unlock,
    AwaitHealth,
    Rollback(i64),
    Uninstall,
    GiveUp(Reason),
    Rest,
}

/// The newest revision in Helm's storage.
#[derive(Debug, Clone, Copy)]
pub(super) struct Latest {
    pub state: ReleaseState,
    /// It has the chart and values that are wanted.
    pub is_wanted: bool,
    /// It was seen to become healthy.
    pub is_confirmed: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Facts {
    pub latest: Option<Latest>,
    /// The newest earlier revision that worked.
    pub good_revision: Option<i64>,
    /// Both count only what failed with the chart and values that are wanted now.
    pub install_failures: i64,
    pub upgrade_failures: i64,
    pub is_forced: bool,
    /// The last action was an upgrade, or the release was found already installed.
    pub was_upgrading: bool,
}

pub(super) fn plan(spec: &HelmReleaseSpec, facts: &Facts) -> Step {
    let (install, upgrade) = (&spec.install.remediation, &spec.upgrade.remediation);
    let [installs_again, upgrades_again] = [spec.install.strategy, spec.upgrade.strategy]
        .map(|strategy| retry_pause(strategy).is_some());
    let spent = |failures, retries| retries >= 0 && failures > retries;
    let installs_are_spent =
        !facts.is_forced && spent(facts.install_failures, install.retries) && !installs_again;
    let upgrades_are_spent =
        !facts.is_forced && spent(facts.upgrade_failures, upgrade.retries) && !upgrades_again;
    // A failed upgrade that was uninstalled must not leave the site with nothing.
    let is_spent =
        |action| installs_are_spent || (upgrades_are_spent && action == ReleaseAction::Upgrade);
    let attempt = |action| {
        if is_spent(action) { Step::GiveUp(Reason::RetriesExceeded) } else { Step::Act(action) }
    };
    let Some(latest) = facts.latest else { return attempt(ReleaseAction::Install) };
    match latest.state {
        ReleaseState::Uninstalled => attempt(ReleaseAction::Install),
        ReleaseState::Uninstalling => Step::Uninstall,
        ReleaseState::PendingInstall
        | ReleaseState::PendingUpgrade
        | ReleaseState::PendingRollback => Step::Unlock,
        ReleaseState::Deployed if !latest.is_wanted || facts.is_forced => {
            attempt(ReleaseAction::Upgrade)
        }
        ReleaseState::Deployed if latest.is_confirmed => Step::Rest,
        ReleaseState::Deployed => Step::AwaitHealth,
        ReleaseState::Failed | ReleaseState::Superseded | ReleaseState::Unknown => {
            let is_install =
                facts.upgrade_failures == 0 || (facts.install_failures > 0 && !facts.was_upgrading);
            let failed = if is_install { ReleaseAction::Install } else { ReleaseAction::Upgrade };
            let only_retries = if is_install { installs_again } else { upgrades_again };
            if facts.is_forced
                || only_retries
                || facts.install_failures + facts.upgrade_failures == 0
            {
                // An install that was cut off is made again, so that its hooks run.
                let never_worked =
                    latest.is_wanted && facts.good_revision.is_none() && !facts.was_upgrading;
                return Step::Act(if never_worked {
                    ReleaseAction::Install
                } else {
                    ReleaseAction::Upgrade
                });
            }
            let (remedy, undoes_last) = match failed {
                ReleaseAction::Install => {
                    (Remedy::Uninstall, install.remediate_last_failure.unwrap_or(false))
                }
                ReleaseAction::Upgrade => (
                    upgrade.strategy,
                    upgrade.remediate_last_failure.unwrap_or(upgrade.retries > 0),
                ),
            };
            match (remedy, facts.good_revision) {
                _ if is_spent(failed) && !undoes_last => Step::GiveUp(Reason::RetriesExceeded),
                (Remedy::Uninstall, _) => Step::Uninstall,
                (Remedy::Rollback, Some(revision)) => Step::Rollback(revision),
                (Remedy::Rollback, None) => Step::GiveUp(Reason::MissingRollbackTarget),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::ReleaseAction::{Install, Upgrade};
    use super::ReleaseState::{Deployed, Failed, PendingInstall};
    use super::*;

    fn spec(retries: i64) -> HelmReleaseSpec {
        let action = json!({"remediation": {"retries": retries}});
        serde_json::from_value(json!({"install": action, "upgrade": action})).unwrap()
    }

    fn stored(state: ReleaseState, is_wanted: bool, is_confirmed: bool) -> Facts {
        Facts { latest: Some(Latest { state, is_wanted, is_confirmed }), ..Facts::default() }
    }

    #[test]
    fn each_state_has_its_step() {
        let failed = stored(Failed, true, false);
        let upgraded = Facts { good_revision: Some(1), upgrade_failures: 1, ..failed };
        for (retries, facts, expected) in [
            (0, Facts::default(), Step::Act(Install)),
            (0, stored(Deployed, true, true), Step::Rest),
            (0, stored(Deployed, true, false), Step::AwaitHealth),
            (0, stored(Deployed, false, true), Step::Act(Upgrade)),
            (0, Facts { is_forced: true, ..stored(Deployed, true, true) }, Step::Act(Upgrade)),
            (0, stored(PendingInstall, true, false), Step::Unlock),
            (0, failed, Step::Act(Install)),
            (0, Facts { was_upgrading: true, ..failed }, Step::Act(Upgrade)),
            (0, stored(Failed, false, false), Step::Act(Upgrade)),
            (0, Facts { install_failures: 1, ..failed }, Step::GiveUp(Reason::RetriesExceeded)),
            (1, Facts { install_failures: 1, ..failed }, Step::Uninstall),
            (0, upgraded, Step::GiveUp(Reason::RetriesExceeded)),
            (1, upgraded, Step::Rollback(1)),
            (1, Facts { upgrade_failures: 2, ..upgraded }, Step::Rollback(1)),
            (
                1,
                Facts { good_revision: None, ..upgraded },
                Step::GiveUp(Reason::MissingRollbackTarget),
            ),
            (-1, Facts { install_failures: 99, ..Facts::default() }, Step::Act(Install)),
        ] {
            assert_eq!(plan(&spec(retries), &facts), expected, "{retries} retries, {facts:?}");
        }
    }

    #[test]
    fn an_upgrade_that_is_remedied_by_an_uninstall_is_installed_again() {
        let remediation = json!({"strategy": "uninstall", "remediateLastFailure": true});
        let spec =
            serde_json::from_value(json!({"upgrade": {"remediation": remediation}})).unwrap();
        let failed =
            Facts { upgrade_failures: 1, was_upgrading: true, ..stored(Failed, true, false) };
        assert_eq!(plan(&spec, &failed), Step::Uninstall);
        assert_eq!(plan(&spec, &Facts { latest: None, ..failed }), Step::Act(Install));
        let installed = Facts { install_failures: 1, was_upgrading: false, ..failed };
        assert_eq!(plan(&spec, &installed), Step::GiveUp(Reason::RetriesExceeded));
    }

    #[test]
    fn retry_on_failure_never_undoes_or_gives_up() {
        let action = json!({"strategy": {"name": "RetryOnFailure"}});
        let spec = serde_json::from_value(json!({"install": action, "upgrade": action})).unwrap();
        let failed = stored(Failed, true, false);
        assert_eq!(plan(&spec, &Facts { install_failures: 9, ..failed }), Step::Act(Install));
        let upgraded = Facts { good_revision: Some(1), upgrade_failures: 9, ..failed };
        assert_eq!(plan(&spec, &upgraded), Step::Act(Upgrade));
    }

    proptest! {
        #[test]
        fn a_release_that_always_fails_is_tried_once_more_than_its_retries(retries in 0..5i64, installed: bool) {
            let old = stored(Deployed, false, true).latest;
            let mut facts = Facts { latest: old.filter(|_| installed), good_revision: installed.then_some(1), ..Facts::default() };
            for _ in 0..20 {
                match plan(&spec(retries), &facts) {
                    Step::Act(action) => {
                        *if action == Install { &mut facts.install_failures } else { &mut facts.upgrade_failures } += 1;
                        facts.latest = stored(Failed, true, false).latest;
                    }
                    Step::Rollback(_) => facts.latest = old,
                    Step::Uninstall => facts.latest = None,
                    _ => break,
                }
            }
            prop_assert_eq!(plan(&spec(retries), &facts), Step::GiveUp(Reason::RetriesExceeded));
            prop_assert_eq!(facts.install_failures + facts.upgrade_failures, retries + 1);
            prop_assert_eq!(facts.latest.unwrap().state == Deployed, installed && retries > 0);
        }
    }
}
