//! What a spec says about each of Helm's actions, in one shape.

use std::time::Duration;

use farside_api::flux::{
    CrdPolicy, HelmReleaseSpec, ReleaseAction, ServerSideApply, Strategy, StrategyName,
    WaitStrategyName,
};
use farside_api::{GoDuration, Kind, kinds};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// Of an install or an upgrade.
pub(super) struct ActionSettings {
    pub timeout: Duration,
    pub waits: bool,
    pub waits_for_jobs: bool,
    waits_for_custom_resources: bool,
    pub runs_hooks: bool,
    pub checks_schema: bool,
    pub checks_open_api: bool,
    pub takes_ownership: bool,
    pub crds: CrdPolicy,
    pub server_side: ServerSideApply,
    pub ignores_tests: bool,
}

/// The two types share their fields' names, and nothing else.
macro_rules! settings {
    ($spec:ident, $action:expr, $crds:expr, $server_side:expr) => {
        ActionSettings {
            timeout: timeout($spec, $action.timeout),
            waits: !$action.disable_wait,
            waits_for_jobs: !$action.disable_wait_for_jobs,
            waits_for_custom_resources: $spec.wait_strategy.name != WaitStrategyName::Legacy,
            runs_hooks: !$action.disable_hooks,
            checks_schema: !$action.disable_schema_validation,
            checks_open_api: !$action.disable_open_api_validation,
            takes_ownership: !$action.disable_take_ownership,
            crds: $action.crds.unwrap_or($crds),
            server_side: $server_side,
            ignores_tests: $action
                .remediation
                .ignore_test_failures
                .unwrap_or($spec.test.ignore_failures),
        }
    };
}

impl ActionSettings {
    pub fn new(spec: &HelmReleaseSpec, action: ReleaseAction) -> Self {
        let install = &spec.install;
        let upgrade = &spec.upgrade;
        if action == ReleaseAction::Upgrade {
            return settings!(spec, upgrade, CrdPolicy::Create, upgrade.server_side_apply);
        }
        let crds = if install.skip_crds { CrdPolicy::Skip } else { CrdPolicy::Create };
        let server_side = if install.server_side_apply == Some(false) {
            ServerSideApply::Disabled
        } else {
            ServerSideApply::Enabled
        };
        settings!(spec, install, crds, server_side)
    }

    /// Whether a revision is healthy only once its objects of this kind are.
    pub fn waits_for(&self, kind: &Kind) -> bool {
        self.waits
            && (self.waits_for_custom_resources || !kind.is_custom())
            && (self.waits_for_jobs || !kind.is(&kinds::JOB))
    }
}

/// An action's own timeout, or else the spec's.
pub(super) fn timeout(spec: &HelmReleaseSpec, action_timeout: Option<GoDuration>) -> Duration {
    action_timeout.or(spec.timeout).map_or(DEFAULT_TIMEOUT, |timeout| timeout.0)
}

/// The delay between tries, for a strategy that only tries again.
pub(super) fn retry_interval(strategy: Strategy) -> Option<Duration> {
    let interval = strategy.retry_interval.map_or(DEFAULT_TIMEOUT, |interval| interval.0);
    (strategy.name == StrategyName::RetryOnFailure).then_some(interval)
}
