//! GitRepository, HelmRepository and OCIRepository.

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CommonStatus, GitVerification, LocalRef, OciVerification};
use crate::GoDuration;

/// Where to fetch, and how often.
#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "source.toolkit.fluxcd.io",
    version = "v1",
    kind = "GitRepository",
    doc = "A Git repository that Kustomizations read.",
    shortname = "gitrepo",
    namespaced,
    status = "SourceStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct GitRepositorySpec {
    /// The repository's HTTP, HTTPS or SSH address.
    pub url: String,
    /// What to fetch; by default the branch `master`.
    #[serde(default, rename = "ref")]
    pub reference: GitRef,
    /// A Secret with `username` and `password`, or `bearerToken`; and `ca.crt` for a private CA.
    /// For SSH, one with `identity` and `known_hosts`.
    pub secret_ref: Option<LocalRef>,
    /// With `github`, the Secret describes a GitHub App; `generic` by default.
    #[serde(default)]
    pub provider: GitProvider,
    /// Files to leave out, written as a .gitignore is.
    pub ignore: Option<String>,
    /// The keys of which one must have signed the commit or its tag.
    pub verify: Option<GitVerification>,
    /// How often to look for a new commit.
    pub interval: GoDuration,
    /// How long a fetch may take; 60s by default.
    pub timeout: Option<GoDuration>,
    /// Stops fetching.
    #[serde(default)]
    pub suspend: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum GitProvider {
    #[default]
    Generic,
    Github,
    Aws,
    Azure,
}

/// Of those given, the last in this list counts: branch, tag, semver, name, commit.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct GitRef {
    /// A branch.
    pub branch: Option<String>,
    /// A tag.
    pub tag: Option<String>,
    /// A version range; the highest tag in it is fetched.
    pub semver: Option<String>,
    /// A reference's full name, such as `refs/pull/7/head`.
    pub name: Option<String>,
    /// A commit's full SHA-1.
    pub commit: Option<String>,
}

/// Where to fetch, and how often.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "source.toolkit.fluxcd.io",
    version = "v1",
    kind = "HelmRepository",
    plural = "helmrepositories",
    doc = "A chart repository that HelmReleases read.",
    shortname = "helmrepo",
    namespaced,
    status = "SourceStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct HelmRepositorySpec {
    /// The HTTP or HTTPS address of the folder that holds index.yaml, or an `oci://` address.
    pub url: String,
    /// `oci` for charts in a registry.
    #[serde(default, rename = "type")]
    pub type_: HelmRepositoryType,
    /// Reaches a registry by plain HTTP.
    #[serde(default)]
    pub insecure: bool,
    /// A Secret with `ca.crt` for a private CA; and `tls.crt` and `tls.key` for a client's own.
    pub cert_secret_ref: Option<LocalRef>,
    /// A Secret with `username` and `password`, or `bearerToken`; and `ca.crt` for a private CA.
    pub secret_ref: Option<LocalRef>,
    /// Sends the credentials also to other hosts that the index names.
    #[serde(default)]
    pub pass_credentials: bool,
    /// How often to fetch the index; 1m by default.
    pub interval: Option<GoDuration>,
    /// How long a fetch may take; 60s by default.
    pub timeout: Option<GoDuration>,
    /// Stops fetching.
    #[serde(default)]
    pub suspend: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HelmRepositoryType {
    #[default]
    Default,
    Oci,
}

impl HelmRepositorySpec {
    /// The URL's scheme decides the type.
    pub fn from_url(url: &str) -> Self {
        let is_oci = url.starts_with("oci://");
        let type_ = if is_oci { HelmRepositoryType::Oci } else { HelmRepositoryType::Default };
        Self { url: url.into(), type_, ..Self::default() }
    }
}

/// Where to fetch, and how often.
#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "source.toolkit.fluxcd.io",
    version = "v1",
    kind = "OCIRepository",
    root = "OciRepository",
    plural = "ocirepositories",
    doc = "Manifests or a chart in a registry.",
    shortname = "ocirepo",
    namespaced,
    status = "SourceStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct OciRepositorySpec {
    /// The repository, as `oci://HOST/PATH`, with no tag.
    pub url: String,
    /// What to fetch; by default the tag `latest`.
    #[serde(default, rename = "ref")]
    pub reference: OciRef,
    /// The layer to take; by default the first.
    #[serde(default)]
    pub layer_selector: LayerSelector,
    /// A Secret with `.dockerconfigjson`, or with `username` and `password`.
    pub secret_ref: Option<LocalRef>,
    /// A Secret with `ca.crt` for a private CA; and `tls.crt` and `tls.key` for a client's own.
    pub cert_secret_ref: Option<LocalRef>,
    /// Reaches the registry by plain HTTP.
    #[serde(default)]
    pub insecure: bool,
    /// Files to leave out, written as a .gitignore is.
    pub ignore: Option<String>,
    /// The signature that the manifest must have.
    pub verify: Option<OciVerification>,
    /// How often to look for a new digest.
    pub interval: GoDuration,
    /// How long a fetch may take; 60s by default.
    pub timeout: Option<GoDuration>,
    /// Stops fetching.
    #[serde(default)]
    pub suspend: bool,
}

/// Of those given, the last in this list counts: tag, semver, digest.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct OciRef {
    /// A tag.
    pub tag: Option<String>,
    /// A version range; the highest tag in it is fetched.
    pub semver: Option<String>,
    /// A regular expression that such a tag must match.
    pub semver_filter: Option<String>,
    /// A manifest's digest.
    pub digest: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LayerSelector {
    /// The first layer of this type is taken.
    pub media_type: Option<String>,
    /// `extract`, the default, leaves out ignored files; `copy` keeps the layer as it is.
    pub operation: LayerOperation,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LayerOperation {
    #[default]
    Extract,
    Copy,
}

/// The observed state of a source.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SourceStatus {
    #[serde(flatten)]
    pub common: CommonStatus,
    /// The last thing fetched. It stays while later fetches fail.
    pub artifact: Option<Artifact>,
}

/// What a source fetched.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Artifact {
    /// The revision at the origin, such as `main@sha1:…`.
    pub revision: String,
    /// The digest of the stored file.
    pub digest: String,
    /// The file's place in the hub's artifact store.
    pub path: String,
    /// The same place as a URL. The store is not served over HTTP.
    pub url: String,
    /// The file's size in bytes.
    pub size: i64,
    /// When this revision was stored.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub last_update_time: Timestamp,
}
