//! AppPackage: one uploaded version of an application.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Goal, PodSecurity};
use crate::{Conditions, Digest};

/// Where the package's archive is. It cannot be changed.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "farside.dev",
    version = "v1alpha1",
    kind = "AppPackage",
    doc = "One version of a StarlingX application.",
    namespaced,
    status = "AppPackageStatus",
    printcolumn = r#"{"name":"Application","type":"string","jsonPath":".status.contents.application"}"#,
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.contents.version"}"#,
    printcolumn = r#"{"name":"Format","type":"string","jsonPath":".status.contents.format"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
pub struct AppPackageSpec {
    /// An HTTP or HTTPS address from which the hub fetches it, once.
    pub url: Option<String>,
    /// Its SHA-256. With no url, it names what `farside app upload` put in the hub's store.
    pub digest: Option<Digest>,
    /// The application's name, if metadata.yaml has none.
    pub application: Option<String>,
    /// Its version, if metadata.yaml has none.
    pub version: Option<String>,
    /// The form to read, if it holds both; flux by default.
    pub format: Option<Form>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    Flux,
    Armada,
}

/// The observed state of a package.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AppPackageStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// The SHA-256 of the archive in the hub's store.
    pub digest: Option<Digest>,
    /// What it holds, once it has been read.
    pub contents: Option<Contents>,
    /// Ready, whose message says why it was refused.
    pub conditions: Conditions,
}

/// What a package holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Contents {
    /// The application's name.
    pub application: String,
    /// Its version.
    pub version: String,
    /// Its form.
    pub format: Form,
    /// Its manifest's name.
    pub manifest_name: String,
    /// Its manifest's file or folder.
    pub manifest_file: String,
    /// What metadata.yaml asks of its lifecycle.
    pub rules: Rules,
    /// What in it is not acted on.
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// What metadata.yaml asks of an application's lifecycle.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Rules {
    /// An update to it keeps the stored values.
    pub keeps_overrides: bool,
    /// An update to it keeps the stored switches.
    pub keeps_attributes: bool,
    /// Apps with autoUpdate move to it.
    pub auto_update: bool,
    /// The versions that may be updated to it; any, if empty.
    pub from_versions: Vec<String>,
    /// A failed update to it stays as it is.
    pub no_rollback: bool,
    /// The oldest Kubernetes that it runs on.
    pub minimum_kubernetes: Option<String>,
    /// The newest Kubernetes that it runs on.
    pub maximum_kubernetes: Option<String>,
    /// The state of an App that names none.
    pub desired_state: Option<Goal>,
    /// It is removed only by force.
    pub forbids_remove: bool,
    /// It is deleted only by force.
    pub forbids_delete: bool,
    /// `system helm-override-update --reapply` applies it.
    pub reapplies_on_demand: bool,
    /// The applications that it needs: one from each inner list.
    pub dependencies: Vec<Vec<Need>>,
    /// The dependents that do not hold up its removal or update.
    pub exempt_dependents: Vec<Need>,
    /// The level for its namespaces.
    pub pod_security: Option<PodSecurity>,
    /// A Release that names a version of it updates it.
    pub platform_managed: bool,
    /// Whether that is before or after Kubernetes; absent if a Release must not update to it.
    pub with_platform: Option<Timing>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Timing {
    Pre,
    Post,
}

/// Some versions of another application.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Need {
    /// The application's name.
    pub name: String,
    /// A regular expression that its whole version must match.
    pub version: String,
    /// What to do if it is not applied.
    pub action: NeedAction,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum NeedAction {
    Ignore,
    Warn,
    Error,
    Apply,
}
