//! What a HelmRelease says about each of Helm's actions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Image, Json6902Patch, Patch, Target};
use crate::GoDuration;

/// How to install.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Install {
    /// Creates the target namespace if it is missing.
    pub create_namespace: bool,
    /// Overrides spec.timeout for an install.
    pub timeout: Option<GoDuration>,
    /// Completes the install without waiting for health.
    pub disable_wait: bool,
    /// Does not wait for Jobs to complete.
    pub disable_wait_for_jobs: bool,
    /// Runs no hooks.
    pub disable_hooks: bool,
    /// Skips the chart's values.schema.json.
    pub disable_schema_validation: bool,
    /// Skips the check of the manifests against the cluster's schemas.
    #[serde(rename = "disableOpenAPIValidation")]
    pub disable_open_api_validation: bool,
    /// Fails on an object that exists already, and does not adopt it.
    pub disable_take_ownership: bool,
    /// Uses the name of an uninstalled release again, as the engine always does.
    pub replace: bool,
    /// What to do with the chart's CRDs; Create by default.
    pub crds: Option<CrdPolicy>,
    /// The older way to say `crds: Skip`.
    #[serde(rename = "skipCRDs")]
    pub skip_crds: bool,
    /// Applies on the server; true by default.
    pub server_side_apply: Option<bool>,
    /// Whether a failure is undone or only tried again.
    pub strategy: Strategy,
    /// What to do when an install fails: uninstall, then try again.
    pub remediation: InstallRemediation,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct InstallRemediation {
    /// How many more tries to make; 0 by default, negative for no limit.
    pub retries: i64,
    /// Uninstalls after the last try too.
    pub remediate_last_failure: Option<bool>,
    /// Overrides test.ignoreFailures after an install.
    pub ignore_test_failures: Option<bool>,
}

/// How to upgrade.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Upgrade {
    /// Overrides spec.timeout for an upgrade.
    pub timeout: Option<GoDuration>,
    /// Completes the upgrade without waiting for health.
    pub disable_wait: bool,
    /// Does not wait for Jobs to complete.
    pub disable_wait_for_jobs: bool,
    /// Runs no hooks.
    pub disable_hooks: bool,
    /// Skips the chart's values.schema.json.
    pub disable_schema_validation: bool,
    /// Skips the check of the manifests against the cluster's schemas.
    #[serde(rename = "disableOpenAPIValidation")]
    pub disable_open_api_validation: bool,
    /// Fails on an object that exists already, and does not adopt it.
    pub disable_take_ownership: bool,
    /// Replaces objects whole; on the server, takes over their fields.
    pub force: bool,
    /// Deletes the objects that an upgrade made if helm itself fails.
    pub cleanup_on_fail: bool,
    /// What to do with the chart's CRDs; Create by default.
    pub crds: Option<CrdPolicy>,
    /// Whether to apply on the server; by default as the last revision did.
    pub server_side_apply: ServerSideApply,
    /// Whether a failure is undone or only tried again.
    pub strategy: Strategy,
    /// What to do when an upgrade fails: undo it, then try again.
    pub remediation: UpgradeRemediation,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct UpgradeRemediation {
    /// How many more tries to make; 0 by default, negative for no limit.
    pub retries: i64,
    /// Undoes the last try too; true by default when retries is above 0.
    pub remediate_last_failure: Option<bool>,
    /// Overrides test.ignoreFailures after an upgrade.
    pub ignore_test_failures: Option<bool>,
    /// How to undo a failed upgrade; rollback by default.
    pub strategy: RemediationStrategy,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RemediationStrategy {
    #[default]
    Rollback,
    Uninstall,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CrdPolicy {
    Skip,
    Create,
    CreateReplace,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ServerSideApply {
    Enabled,
    Disabled,
    #[default]
    Auto,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Strategy {
    /// RemediateOnFailure, the default, follows remediation. RetryOnFailure never undoes or gives up.
    pub name: StrategyName,
    /// The delay between the retries of RetryOnFailure; 5m by default.
    pub retry_interval: Option<GoDuration>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum StrategyName {
    #[default]
    RemediateOnFailure,
    RetryOnFailure,
}

/// How to roll back.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Rollback {
    /// Overrides spec.timeout for a rollback.
    pub timeout: Option<GoDuration>,
    /// Completes the rollback without waiting for health.
    pub disable_wait: bool,
    /// Does not wait for Jobs to complete.
    pub disable_wait_for_jobs: bool,
    /// Runs no hooks.
    pub disable_hooks: bool,
    /// Replaces objects whole; on the server, takes over their fields.
    pub force: bool,
    /// Deletes the objects that a failed rollback made.
    pub cleanup_on_fail: bool,
    /// Whether to apply on the server; by default as the last revision did.
    pub server_side_apply: ServerSideApply,
}

/// How to uninstall.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Uninstall {
    /// Overrides spec.timeout for an uninstall.
    pub timeout: Option<GoDuration>,
    /// Does not wait for the objects to go.
    pub disable_wait: bool,
    /// Runs no hooks.
    pub disable_hooks: bool,
    /// Keeps Helm's records of the release.
    pub keep_history: bool,
    /// What becomes of what the objects own, such as pods; background by default.
    pub deletion_propagation: DeletionPropagation,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DeletionPropagation {
    #[default]
    Background,
    Foreground,
    Orphan,
}

/// The chart's tests.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Test {
    /// Runs them once each revision is healthy.
    pub enable: bool,
    /// Overrides spec.timeout for each test.
    pub timeout: Option<GoDuration>,
    /// Lets a revision count as good though they fail.
    pub ignore_failures: bool,
    /// The tests to run, or to leave out.
    pub filters: Vec<TestFilter>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TestFilter {
    /// The test's name.
    pub name: String,
    /// Leaves it out.
    #[serde(default)]
    pub exclude: bool,
}

/// Comparing the cluster with the release, at each interval.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DriftDetection {
    /// `warn` reports drift, and `enabled` also corrects it; `disabled` by default.
    pub mode: DriftMode,
    /// Fields that may differ.
    pub ignore: Vec<DriftIgnoreRule>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DriftMode {
    Enabled,
    Warn,
    #[default]
    Disabled,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct DriftIgnoreRule {
    /// JSON pointers, such as `/spec/replicas`; an empty one is the whole object.
    pub paths: Vec<String>,
    /// The objects that it is for; by default all.
    pub target: Option<Target>,
}

/// A change to what the chart renders.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct PostRenderer {
    /// The change, as kustomize makes it.
    #[serde(default)]
    pub kustomize: KustomizeRenderer,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KustomizeRenderer {
    /// Strategic merge or JSON 6902 patches.
    pub patches: Vec<Patch>,
    /// Other names, tags or digests for images.
    pub images: Vec<Image>,
    /// The older form of strategic merge patches.
    #[schemars(schema_with = "super::any_maps")]
    pub patches_strategic_merge: Vec<serde_json::Value>,
    /// The older form of JSON 6902 patches.
    pub patches_json6902: Vec<Json6902Patch>,
}
