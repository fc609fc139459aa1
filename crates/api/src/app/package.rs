//! AppPackage: one uploaded version of an application.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use serde_json::json;

use super::{ChartSource, GitSource, Goal, HeldImage, Image, PodSecurity};
use crate::flux::LocalRef;
use crate::{Conditions, Digest, fingerprint};

/// The annotation that holds the spec with its digests, for a package that was imported after it was
/// ordered. The key gives the version of the format.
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
    /// Images that the hub holds, for Sites with `pullFromHub`.
    #[schemars(length(max = 200))]
    pub images: Vec<Image>,
    /// Its SHA-256. With nothing to fetch, it names what `farside app upload` put in the hub's store.
    pub digest: Option<Digest>,
    /// The application's name, if metadata.yaml has none.
    pub application: Option<String>,
    /// Its version, if metadata.yaml has none.
    pub version: Option<String>,
    /// The form to read, if it holds both; flux by default.
    pub format: Option<Form>,
}

impl AppPackageSpec {
    /// The name of the AppPackage that an App's `source` stands for. It is stored, so it is made of
    /// these fields for ever.
    pub fn name(&self) -> String {
        fn secret(named: &Option<LocalRef>) -> Option<&String> {
            named.as_ref().map(|named| &named.name)
        }
        let chart =
            self.chart.as_ref().map(|c| json!([c.repository, c.name, c.version, c.insecure]));
        let git = self.git.as_ref().map(|git| json!([git.url, git.reference, git.path]));
        let images = self.images.iter();
        let images: Vec<_> = images
            .map(|i| json!([i.name, i.digest, i.from, secret(&i.secret_ref), i.insecure]))
            .collect();
        let origin = json!([self.url, chart, git, secret(&self.secret_ref), self.digest]);
        let mark =
            fingerprint(&json!([origin, images, self.application, self.version, self.format]));
        let stem =
            self.application.as_deref().or(self.chart.as_ref().map(|chart| chart.name.as_str()));
        let stem = stem.filter(|stem| stem.len() <= 50 && crate::is_label(stem));
        format!("{}-{mark}", stem.unwrap_or("package"))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    Flux,
    Armada,
    Chart,
    Kustomize,
}

impl Form {
    /// Whether it is one release, whose place the App gives.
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
    pub images: Vec<HeldImage>,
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
