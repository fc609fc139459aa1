//! App: an application's package on one site.

mod package;
mod source;
pub mod versions;

use jiff::Timestamp;
use kube::CustomResource;
pub use package::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
pub use source::*;

use crate::flux::{Access, Inventory, any_map};
use crate::{Conditions, DecodeError, GoDuration, Object};

/// The label that names the App to which an object on the hub belongs.
pub const OWNER: &str = "farside.dev/app";

/// The annotation of an App's NFDeployment that gives the revision which its spec describes.
pub const APP_REVISION: &str = "farside.dev/app-revision";

/// The most that Kubernetes lets a Secret or a ConfigMap hold.
pub const MAX_SECRET_BYTES: usize = 1 << 20;
/// One App's overrides, as JSON. A revision holds them twice, as given and as merged, in one Secret.
pub const MAX_VALUES_BYTES: usize = 500 << 10;

/// Which package to run, where, and with what overrides.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "farside.dev",
    version = "v1alpha1",
    kind = "App",
    doc = "An application's package on one site.",
    namespaced,
    status = "AppStatus",
    printcolumn = r#"{"name":"Site","type":"string","jsonPath":".spec.site"}"#,
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.version"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.state"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct AppSpec {
    /// The AppPackage, in this namespace. Naming another one updates the application.
    pub package: String,
    /// Where to fetch the package, instead of `package`. The hub creates an AppPackage for it.
    pub source: Option<AppPackageSpec>,
    /// The namespace of a plain chart or a kustomize folder; by default the application's name.
    pub target_namespace: Option<String>,
    /// Its Helm release's name; by default the application's name.
    pub release_name: Option<String>,
    /// How long it may take to turn healthy; 5m by default.
    pub timeout: Option<GoDuration>,
    /// Values, for a package that has one chart. `overrides` take precedence.
    #[schemars(schema_with = "any_map")]
    pub values: Map<String, Value>,
    /// The Site, in this namespace; by default the hub's own cluster.
    pub site: Option<String>,
    /// The desired state. If unset, it is applied when its package or a dependent App requires that.
    pub state: Option<DesiredState>,
    /// Sets values for its charts, and enables or disables them. A change is applied at once.
    pub overrides: Vec<Override>,
    /// A Secret whose key `overrides.yaml` holds more overrides, which take precedence.
    pub overrides_from: Option<String>,
    /// Change this number to retry the apply or the removal.
    pub attempt: u32,
    /// Aborts the running operation, and blocks new ones until it is cleared.
    pub abort: bool,
    /// Removes it even if its package forbids that, other Apps need it, or an uninstall fails.
    pub force: bool,
    /// Follows newer AppPackages of the application, where their metadata allows it. The one in
    /// `package` is then the oldest that it runs.
    pub auto_update: bool,
    /// Overrides the new package's `maintain_user_overrides` in an update.
    pub reuse_user_overrides: Option<bool>,
    /// Overrides the new package's `maintain_attributes` in an update.
    pub reuse_attributes: Option<bool>,
    /// Restores the stored overrides of this earlier revision of the same package, once.
    /// Automatic updates pause while it is set.
    pub restore: Option<u32>,
    /// The Pod Security level for namespaces that have none from elsewhere; by default the package's.
    pub pod_security: Option<PodSecurity>,
    /// A Secret to copy to each namespace as `default-registry-key`; by default the one of that name.
    pub pull_secret: Option<String>,
}

impl AppSpec {
    /// The spec, normalized: `source` is resolved to `package`, and `values` moved into `overrides`.
    pub fn from_app(app: &Object) -> Result<Self, DecodeError> {
        let mut spec: Self = app.spec()?;
        if let Some(source) = &spec.source {
            spec.package = source.name();
        }
        spec.overrides = Override::prepend_values(std::mem::take(&mut spec.values), spec.overrides);
        Ok(spec)
    }
    pub fn access(&self) -> Access {
        let secret = self.site.as_deref().map(crate::nephio::kubeconfig_secret_name);
        secret.map(Access::with_kubeconfig).unwrap_or_default()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DesiredState {
    Uploaded,
    Applied,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PodSecurity {
    Privileged,
    Baseline,
    Restricted,
}

/// A user's settings for one chart.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Override {
    /// The chart's name in the package, or its release name, which is the same in every format. Optional if the package has one chart.
    #[serde(default)]
    pub chart: String,
    /// Its namespace, where the name alone is not enough.
    pub namespace: Option<String>,
    /// Enables or disables the chart.
    pub enabled: Option<bool>,
    /// Values, merged over the package's.
    #[serde(default)]
    #[schemars(schema_with = "any_map")]
    pub values: Map<String, Value>,
}

impl Override {
    pub(crate) fn prepend_values(values: Map<String, Value>, rest: Vec<Self>) -> Vec<Self> {
        let first = (!values.is_empty()).then(|| Self { values, ..Self::default() });
        first.into_iter().chain(rest).collect()
    }
}

/// The observed state of an application.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AppStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// The current state.
    pub state: AppState,
    /// The state after the last finished operation.
    pub settled_state: AppState,
    /// The application's name.
    pub application: Option<String>,
    /// The version that it has. During an update, and after a failed one, that is the old one.
    pub version: Option<String>,
    /// That version's AppPackage.
    pub package: Option<String>,
    /// The running operation.
    pub operation: Option<Operation>,
    /// A digest of the spec that was last acted on.
    pub handled: Option<String>,
    /// Why the last operation failed.
    pub cause: Option<String>,
    /// Why Ready is False.
    pub root_cause: Option<crate::Cause>,
    /// The last revision that was applied successfully.
    pub revision: Option<u32>,
    /// The values of spec.restore and spec.attempt that have been acted on.
    pub restored: Option<String>,
    /// The last update that a platform upgrade asked for, and that has been acted on.
    pub assignment: Option<crate::upgrade::Assignment>,
    /// The value of spec.package at that update. Until it changes, the update's package is used instead.
    pub superseded: Option<String>,
    /// Each release, in the order of applying.
    pub releases: Vec<ReleaseProgress>,
    /// The Apps that must be applied before this one can be.
    pub needs: Vec<String>,
    /// The namespaces at the site that hold a copy of the pull secret.
    pub pull_secret_namespaces: Vec<String>,
    /// The package's other objects at the site.
    pub inventory: Option<Inventory>,
    /// Problems that do not block the application.
    pub warnings: Vec<String>,
    /// Recent operations, newest first.
    pub history: Vec<PastOperation>,
    /// Ready, with Reconciling or Stalled where they apply.
    pub conditions: Conditions,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum AppState {
    #[default]
    Uploading,
    Uploaded,
    UploadFailed,
    Applying,
    Applied,
    ApplyFailed,
    Updating,
    Recovering,
    Removing,
    RemoveFailed,
}

impl AppState {
    /// Whether any of it may be at the site.
    pub fn is_installed(self) -> bool {
        !matches!(self, Self::Uploading | Self::Uploaded | Self::UploadFailed)
    }
}

/// An operation that has begun.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Operation {
    /// What it does.
    pub kind: OperationKind,
    /// Its number, which is that of the revision that it applies.
    pub revision: u32,
    /// The AppPackage that it is about.
    pub package: String,
    /// That package's version.
    pub version: String,
    /// The spec's `attempt` when it began.
    #[serde(default)]
    pub attempt: u32,
    /// Why it failed. It is set while the old version is being restored.
    pub failure: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OperationKind {
    Apply,
    Update,
    Rollback,
    Remove,
}

/// An operation that has ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PastOperation {
    #[serde(flatten)]
    pub operation: Operation,
    /// How it ended.
    pub outcome: Outcome,
    /// When it ended.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub finished_at: Timestamp,
}

impl PastOperation {
    /// Whether it applied its revision successfully.
    pub fn has_succeeded(&self) -> bool {
        self.outcome == Outcome::Succeeded && self.operation.kind != OperationKind::Remove
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Succeeded,
    Failed,
    Recovered,
    Superseded,
}

/// One release of an application.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReleaseProgress {
    /// Its chart's name in the package.
    pub name: String,
    /// The HelmRelease that delivers it.
    pub helm_release: String,
    /// Its progress.
    pub state: ReleaseStage,
    /// What it waits for, or why it failed.
    pub message: Option<String>,
    /// When its current wait began.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub since: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReleaseStage {
    Pending,
    Applying,
    Applied,
    Failed,
    Removing,
}

/// The reasons of an App's Ready condition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum AppReason {
    Uploaded,
    Applied,
    Progressing,
    /// It is applied, and a workload is unhealthy.
    NotReady,
    /// Its site cannot be reached.
    Unknown,
    /// What the spec asks for was not started.
    Refused,
    Aborted,
    UploadFailed,
    ApplyFailed,
    UpdateFailed,
    RemoveFailed,
}

macro_rules! display_as_serialized {
    ($($type:ty),*) => {$(
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
display_as_serialized!(AppState, OperationKind, Outcome, ReleaseStage, PackageFormat, PodSecurity);
