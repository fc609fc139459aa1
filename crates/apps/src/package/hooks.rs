//! What Armada does around a release that a HelmRelease has no field for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct ArmadaHooks {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub wait: Vec<WorkloadSelector>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub delete_before_upgrade: Vec<WorkloadSelector>,
}

/// The annotation in which a package's HelmRelease holds its [`ArmadaHooks`].
pub(super) const ARMADA_HOOKS: &str = "farside.dev/armada";

/// Workloads of a release's namespace, by label.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct WorkloadSelector {
    #[serde(rename = "type")]
    pub workload: Workload,
    pub labels: BTreeMap<String, String>,
    /// A wait is not over while none matches.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub required: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_ready: Option<MinReady>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Workload {
    Job,
    CronJob,
    DaemonSet,
    StatefulSet,
    Deployment,
    Pod,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum MinReady {
    Count(i64),
    Percent(i64),
}
