//! The words and reasons of an install, and of an upgrade.

use farside_api::flux::{Reason, ReleaseAction, ReleaseState};

pub(super) struct Terms {
    pub doing: &'static str,
    pub done: &'static str,
    pub pending: ReleaseState,
    pub succeeded: Reason,
    pub failed: Reason,
}

pub(super) fn terms(action: ReleaseAction) -> Terms {
    use {Reason::*, ReleaseState::*};
    match action {
        ReleaseAction::Install => Terms {
            doing: "installing",
            done: "installed",
            pending: PendingInstall,
            succeeded: InstallSucceeded,
            failed: InstallFailed,
        },
        ReleaseAction::Upgrade => Terms {
            doing: "upgrading to",
            done: "upgraded to",
            pending: PendingUpgrade,
            succeeded: UpgradeSucceeded,
            failed: UpgradeFailed,
        },
    }
}
