//! HelmRelease.

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    CommonMetadata, CommonStatus, Dependency, DriftDetection, HealthExpression, Install, Inventory,
    KubeConfigRef, PostRenderer, Rollback, SourceRef, Test, Uninstall, Upgrade, any_map, non_empty,
    or,
};
use crate::{GoDuration, ObjectRef, sha256_hex};

/// Which chart to install, with what values, and what to do when it fails.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "helm.toolkit.fluxcd.io",
    version = "v2",
    kind = "HelmRelease",
    doc = "A Helm release, kept installed on a cluster.",
    shortname = "hr",
    namespaced,
    status = "HelmReleaseStatus"
)]
#[serde(default, rename_all = "camelCase")]
pub struct HelmReleaseSpec {
    /// The chart to install.
    pub chart: Option<ChartTemplate>,
    /// An OCIRepository that is the chart, in place of chart.
    pub chart_ref: Option<SourceRef>,
    /// Values, which override those of valuesFrom.
    #[schemars(schema_with = "any_map")]
    pub values: Map<String, Value>,
    /// ConfigMaps and Secrets that hold values; a later one wins.
    pub values_from: Vec<ValuesRef>,
    /// The release's name; by default `[<targetNamespace>-]<name>`.
    pub release_name: Option<String>,
    /// The namespace to install in; by default this object's.
    pub target_namespace: Option<String>,
    /// The namespace for Helm's records; by default this object's.
    pub storage_namespace: Option<String>,
    /// The cluster to install on; by default the hub.
    pub kube_config: Option<KubeConfigRef>,
    /// The ServiceAccount to act as, in the namespace of that cluster that is named like this one.
    pub service_account_name: Option<String>,
    /// HelmReleases that must be Ready first.
    pub depends_on: Vec<Dependency>,
    /// How often to compare the release with this spec; 10m by default.
    pub interval: Option<GoDuration>,
    /// How long an action and its wait for health may take; 5m by default.
    pub timeout: Option<GoDuration>,
    /// How many revisions Helm keeps; 5 by default, 0 for all.
    pub max_history: Option<u32>,
    /// Which objects an action waits for.
    pub wait_strategy: WaitStrategy,
    /// How to install.
    pub install: Install,
    /// How to upgrade.
    pub upgrade: Upgrade,
    /// How to roll back.
    pub rollback: Rollback,
    /// How to uninstall.
    pub uninstall: Uninstall,
    /// Whether to run the chart's tests.
    pub test: Test,
    /// Whether to compare the cluster with the release.
    pub drift_detection: DriftDetection,
    /// Changes to what the chart renders, made in this order.
    pub post_renderers: Vec<PostRenderer>,
    /// Labels and annotations for every object.
    pub common_metadata: CommonMetadata,
    /// How to assess kinds that do not follow kstatus.
    pub health_check_exprs: Vec<HealthExpression>,
    /// Stops all action on the release.
    pub suspend: bool,
}

/// Names a Secret with the login of a PostgreSQL database, where Helm then keeps the release's records.
pub const SQL_STORAGE: &str = "farside.dev/helm-sql-storage";

/// Where a release lives on its cluster.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ReleaseAddress {
    pub name: String,
    pub namespace: String,
    pub storage_namespace: String,
}

impl HelmReleaseSpec {
    pub fn address(&self, object: &ObjectRef) -> ReleaseAddress {
        let mut name = match (non_empty(&self.release_name), non_empty(&self.target_namespace)) {
            (Some(name), _) => name.to_owned(),
            (None, Some(namespace)) => format!("{namespace}-{}", object.name),
            (None, None) => object.name.clone(),
        };
        if name.len() > 53 {
            let digest = sha256_hex(name.as_bytes());
            name = format!("{}-{}", &name[..name.floor_char_boundary(40)], &digest[..12]);
        }
        ReleaseAddress {
            name,
            namespace: or(&self.target_namespace, &object.namespace).into(),
            storage_namespace: or(&self.storage_namespace, &object.namespace).into(),
        }
    }
}

/// A chart in a source.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ChartTemplate {
    /// Which chart.
    pub spec: ChartSpec,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ChartSpec {
    /// The chart's name; in a GitRepository, its path.
    pub chart: String,
    /// A version or a range; by default the newest that is no pre-release.
    pub version: Option<String>,
    /// The HelmRepository or GitRepository that holds the chart.
    pub source_ref: SourceRef,
    /// How often, at least, to check the source. A changed index is seen at once.
    pub interval: Option<GoDuration>,
    /// What makes a chart in Git new: its version (the default), or any commit.
    #[serde(default)]
    pub reconcile_strategy: ReconcileStrategy,
    /// Files that take the place of values.yaml, a later one winning; in Git, from its root.
    #[serde(default)]
    pub values_files: Vec<String>,
    /// Ignores any of valuesFiles that are missing.
    #[serde(default)]
    pub ignore_missing_values_files: bool,
    /// The signature that a chart in a registry must have.
    pub verify: Option<super::OciVerification>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WaitStrategy {
    /// With poller, the default, every object. With legacy, no custom resource.
    pub name: WaitStrategyName,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WaitStrategyName {
    #[default]
    Poller,
    Legacy,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ReconcileStrategy {
    #[default]
    ChartVersion,
    Revision,
}

/// Values held in a ConfigMap or Secret of the same namespace.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ValuesRef {
    /// The object's kind.
    pub kind: super::ValuesKind,
    /// The object's name.
    pub name: String,
    /// The key that holds the YAML; values.yaml by default.
    pub values_key: Option<String>,
    /// Where to put the key's text, as the left side of Helm's --set.
    pub target_path: Option<String>,
    /// Puts the text at targetPath as it is, with no reading of commas, lists or types.
    #[serde(default)]
    pub literal: bool,
    /// Ignores a missing object or key.
    #[serde(default)]
    pub optional: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReleaseAction {
    Install,
    Upgrade,
}

/// The observed state of a HelmRelease.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HelmReleaseStatus {
    #[serde(flatten)]
    pub common: CommonStatus,
    /// Recent revisions whose outcome is known, newest first.
    pub history: Vec<Snapshot>,
    /// The namespace that holds Helm's records of the release.
    pub storage_namespace: Option<String>,
    /// The generation that was last tried.
    pub last_attempted_generation: Option<i64>,
    /// The chart version that was last tried.
    pub last_attempted_revision: Option<String>,
    /// The digest of the values that were last tried.
    pub last_attempted_config_digest: Option<String>,
    /// The action that was last tried.
    pub last_attempted_release_action: Option<ReleaseAction>,
    /// Failed actions since the generation, chart version or values last changed.
    pub failures: i64,
    /// Of those, the installs.
    pub install_failures: i64,
    /// Of those, the upgrades.
    pub upgrade_failures: i64,
    /// The last value of the forceAt annotation that was acted on.
    pub last_handled_force_at: Option<String>,
    /// The last value of the resetAt annotation that was acted on.
    pub last_handled_reset_at: Option<String>,
    /// The digest of the postRenderers that the newest revision went through.
    pub observed_post_renderers_digest: Option<String>,
    /// The digest of the commonMetadata that the newest revision was given.
    pub observed_common_metadata_digest: Option<String>,
    /// The release's objects, listed where Helm's records are not at the site.
    pub inventory: Option<Inventory>,
    /// The cluster that the release is installed on.
    pub delivered_to: Option<super::DeliveredTo>,
}

impl HelmReleaseStatus {
    /// Where the release was last seen, which a changed spec may no longer name.
    pub fn address(&self) -> Option<ReleaseAddress> {
        let latest = self.history.first()?;
        Some(ReleaseAddress {
            name: latest.name.clone(),
            namespace: latest.namespace.clone(),
            storage_namespace: non_empty(&self.storage_namespace)?.into(),
        })
    }
}

/// One revision of a release.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Snapshot {
    /// The release's name.
    pub name: String,
    /// The release's namespace.
    pub namespace: String,
    /// Helm's revision number.
    pub version: i64,
    /// Helm's status for the revision.
    pub status: ReleaseState,
    /// The chart's name.
    pub chart_name: String,
    /// The chart's version.
    pub chart_version: String,
    /// The version of the application in the chart.
    pub app_version: Option<String>,
    /// The action that made it, if that was an install or an upgrade for this HelmRelease.
    #[serde(deserialize_with = "crate::or_default")]
    pub action: Option<ReleaseAction>,
    /// The digest of the values.
    pub config_digest: String,
    /// The digest of Helm's record.
    pub digest: String,
    /// When the release was first installed.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub first_deployed: Timestamp,
    /// When this revision was made.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub last_deployed: Timestamp,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ReleaseState {
    Deployed,
    Failed,
    PendingInstall,
    PendingRollback,
    PendingUpgrade,
    Superseded,
    Uninstalled,
    Uninstalling,
    #[default]
    Unknown,
}

impl ReleaseState {
    pub fn is_pending(self) -> bool {
        matches!(self, Self::PendingInstall | Self::PendingUpgrade | Self::PendingRollback)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn releases_are_named_and_placed_as_flux_does() {
        let long = "n".repeat(54);
        let shortened = format!("{}-{}", "n".repeat(40), &sha256_hex(long.as_bytes())[..12]);
        for (spec, expected) in [
            (json!({}), ["upf", "team", "team"]),
            (json!({"targetNamespace": "core"}), ["core-upf", "core", "team"]),
            (json!({"releaseName": "x", "storageNamespace": "s"}), ["x", "team", "s"]),
            (json!({"releaseName": long}), [&shortened, "team", "team"]),
        ] {
            let spec: HelmReleaseSpec = serde_json::from_value(spec).unwrap();
            let at = spec.address(&ObjectRef::new(crate::kinds::HELM_RELEASE, "team", "upf"));
            assert_eq!([at.name, at.namespace, at.storage_namespace], expected);
        }
    }
}
