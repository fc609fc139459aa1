//! What the status says during and after an install, and an upgrade.

use farside_api::flux::{Reason, ReleaseAction, ReleaseState};

pub(super) struct ActionStatus {
    pub doing: &'static str,
    pub done: &'static str,
    pub pending: ReleaseState,
    pub succeeded: Reason,
    pub failed: Reason,
}

pub(super) fn action_status(action: ReleaseAction) -> ActionStatus {
    use Reason::*;
    use ReleaseState::*;
    match action {
        ReleaseAction::Install => ActionStatus {
            doing: "installing",
            done: "installed",
            pending: PendingInstall,
            succeeded: InstallSucceeded,
            failed: InstallFailed,
        },
        ReleaseAction::Upgrade => ActionStatus {
            doing: "upgrading to",
            done: "upgraded to",
            pending: PendingUpgrade,
            succeeded: UpgradeSucceeded,
            failed: UpgradeFailed,
        },
    }
}
