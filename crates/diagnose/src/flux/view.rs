//! The fields of Flux's objects that decide their state. One that does not decode hides no other.

use farside_api::flux::{Dependency, HealthCheck, Inventory, Reason, ReleaseState, SourceRef};
use farside_api::{Condition, Object};

farside_api::views! {
    /// A HelmRelease, a Kustomization or a source.
    pub(super) struct FluxObject { pub spec: Spec, pub status: Status }

    pub(super) struct Spec {
        #[serde(rename = "type")]
        pub type_: String,
        pub source_ref: Option<SourceRef>,
        pub chart: ChartTemplate,
        pub chart_ref: Option<SourceRef>,
        pub depends_on: Vec<Dependency>,
        pub health_checks: Vec<HealthCheck>,
        pub wait: bool,
        pub release_name: Option<String>,
        pub target_namespace: Option<String>,
        pub storage_namespace: Option<String>,
        pub install: HelmAction,
        pub upgrade: HelmAction,
    }
    pub(super) struct ChartTemplate { pub spec: ChartSpec }
    pub(super) struct ChartSpec { pub source_ref: Option<SourceRef> }
    pub(super) struct HelmAction { pub disable_wait: bool, pub remediation: Remediation }
    pub(super) struct Remediation { pub retries: i64 }

    pub(super) struct Status {
        pub last_applied_revision: Option<String>,
        pub last_attempted_revision: Option<String>,
        pub last_attempted_generation: Option<i64>,
        pub last_handled_reconcile_at: Option<String>,
        pub failures: i64,
        pub install_failures: i64,
        pub upgrade_failures: i64,
        pub helm_chart: Option<String>,
        pub history: Vec<Snapshot>,
        pub artifact: Option<Artifact>,
    }
    pub(super) struct Snapshot { pub status: ReleaseState }
    pub(super) struct Artifact { pub revision: Option<String> }

    /// Apart from `Status`, as it is large and seldom needed.
    pub(super) struct InventoryStatus { pub inventory: Inventory }
}

impl Status {
    /// Whether a condition describes the object's generation. Flux stamps a condition with the
    /// generation that it finds when it writes, which may be later than the one that it worked on.
    pub fn is_current(&self, object: &Object, condition: &Condition) -> bool {
        use Reason::*;
        let worked_on = match condition.reason() {
            Some(ReconciliationSucceeded) => object.observed_generation(),
            Some(
                InstallSucceeded
                | InstallFailed
                | UpgradeSucceeded
                | UpgradeFailed
                | TestSucceeded
                | TestFailed
                | RollbackSucceeded
                | RollbackFailed
                | UninstallSucceeded
                | RetriesExceeded
                | MissingRollbackTarget,
            ) => self.last_attempted_generation,
            _ => None,
        };
        let generation = object.generation();
        condition.is_for_generation(generation) && worked_on.is_none_or(|last| last >= generation)
    }
}
