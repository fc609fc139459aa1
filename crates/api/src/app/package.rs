//! AppPackage: one uploaded version of an application.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{ChartSource, DesiredState, GitSource, Image, PodSecurity, StoredImage};
use crate::flux::LocalRef;
use crate::{Conditions, Digest, fingerprint};

/// The annotation that holds the spec with its digests, for a package that was imported after it was
/// created. The key gives the version of the format.
pub const IMPORTED: &str = "v1.farside.dev/imported";

/// Where the package's archive is. It cannot be changed.
#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "farside.dev",
    version = "v1alpha1",
    kind = "AppPackage",
    doc = "One version of an application: a StarlingX package, a plain chart or a kustomize folder.",
    namespaced,
    status = "AppPackageStatus",
    printcolumn = r#"{"name":"Application","type":"string","jsonPath":".status.contents.application"}"#,
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.contents.version"}"#,
    printcolumn = r#"{"name":"Format","type":"string","jsonPath":".status.contents.format"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct AppPackageSpec {
    /// An HTTP or HTTPS address from which the hub fetches it, once.
    pub url: Option<String>,
    /// A chart that the hub fetches, once.
    pub chart: Option<ChartSource>,
    /// A folder that the hub fetches and builds, once.
    pub git: Option<GitSource>,
    /// A Secret with the login for one of those three, its `ca.crt`, or both.
    pub secret_ref: Option<LocalRef>,
    /// Images that the hub stores, for Sites with `pullFromHub`.
    #[schemars(length(max = 200))]
    pub images: Vec<Image>,
    /// Its SHA-256. With nothing to fetch, it names what `farside app upload` put in the hub's store.
    pub digest: Option<Digest>,
    /// The application's name, if metadata.yaml has none.
    pub application: Option<String>,
    /// Its version, if metadata.yaml has none.
    pub version: Option<String>,
    /// The format to read, if the package has both; flux by default.
    pub format: Option<PackageFormat>,
}

impl AppPackageSpec {
    /// The name of the AppPackage that is created for an App's `source`. It is stored, so the fields
    /// that it is derived from must never change.
    pub fn name(&self) -> String {
        fn secret_name(secret_ref: &Option<LocalRef>) -> Option<&String> {
            secret_ref.as_ref().map(|secret_ref| &secret_ref.name)
        }
        let chart =
            self.chart.as_ref().map(|c| json!([c.repository, c.name, c.version, c.insecure]));
        let git = self.git.as_ref().map(|git| json!([git.url, git.reference, git.path]));
        let image = |image: &Image| {
            json!([
                image.name,
                image.digest,
                image.from,
                secret_name(&image.secret_ref),
                image.insecure
            ])
        };
        let images: Vec<_> = self.images.iter().map(image).collect();
        let origin = json!([self.url, chart, git, secret_name(&self.secret_ref), self.digest]);
        let hash =
            fingerprint(&json!([origin, images, self.application, self.version, self.format]));
        let prefix =
            self.application.as_deref().or(self.chart.as_ref().map(|chart| chart.name.as_str()));
        let prefix = prefix.filter(|prefix| prefix.len() <= 50 && crate::is_dns_label(prefix));
        format!("{}-{hash}", prefix.unwrap_or("package"))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PackageFormat {
    Flux,
    Armada,
    Chart,
    Kustomize,
}

impl PackageFormat {
    /// Whether it is a single release, whose name and namespace come from the App.
    pub fn is_plain(self) -> bool {
        matches!(self, Self::Chart | Self::Kustomize)
    }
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
    /// Its images that are in the hub's store.
    pub images: Vec<StoredImage>,
    /// Ready, whose message says why it was refused.
    pub conditions: Conditions,
}

/// The reasons of an AppPackage's Ready condition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum AppPackageReason {
    Uploaded,
    Progressing,
    /// The hub keeps retrying.
    FetchFailed,
    UploadFailed,
}

/// A summary of a package.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Contents {
    /// The application's name.
    pub application: String,
    /// Its version.
    pub version: String,
    /// Its format.
    pub format: PackageFormat,
    /// Its manifest's name.
    pub manifest_name: String,
    /// Its manifest's file or folder.
    pub manifest_file: String,
    /// The lifecycle rules in its metadata.yaml.
    pub rules: Rules,
    /// The parts of the package that are ignored.
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// The lifecycle rules in an application's metadata.yaml.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Rules {
    /// An update to it keeps the stored values.
    pub keeps_overrides: bool,
    /// An update to it keeps charts enabled or disabled as they were.
    pub keeps_attributes: bool,
    /// Apps with autoUpdate move to it.
    pub auto_update: bool,
    /// The versions that may be updated to it; any, if empty.
    pub from_versions: Vec<String>,
    /// A failed update to it is not rolled back.
    pub no_rollback: bool,
    /// The oldest Kubernetes that it runs on.
    pub minimum_kubernetes: Option<String>,
    /// The newest Kubernetes that it runs on.
    pub maximum_kubernetes: Option<String>,
    /// The desired state of an App that sets no spec.state.
    pub desired_state: Option<DesiredState>,
    /// It is removed only by force.
    pub forbids_remove: bool,
    /// It is deleted only by force.
    pub forbids_delete: bool,
    /// `system helm-override-update --reapply` applies it.
    pub reapplies_on_demand: bool,
    /// The applications that it needs: one from each inner list.
    pub dependencies: Vec<Vec<AppDependency>>,
    /// The dependents that do not block its removal or update.
    pub exempt_dependents: Vec<AppDependency>,
    /// The Pod Security level for its namespaces.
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

/// A dependency on certain versions of another application.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AppDependency {
    /// The application's name.
    pub name: String,
    /// A regular expression that its whole version must match.
    pub version: String,
    /// What to do if it is not applied.
    pub action: DependencyAction,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum DependencyAction {
    Ignore,
    Warn,
    Error,
    Apply,
}
