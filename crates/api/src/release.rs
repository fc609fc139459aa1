//! Release: everything that a node runs, by digest.

use std::borrow::Cow;
use std::fmt;

use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::GoDuration;

/// What a node runs. It cannot be changed.
#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "farside.dev",
    version = "v1alpha1",
    kind = "Release",
    doc = "A signed list of everything that a node runs.",
    printcolumn = r#"{"name":"Kubernetes","type":"string","jsonPath":".spec.kubernetes.version"}"#,
    printcolumn = r#"{"name":"Agent","type":"string","jsonPath":".spec.agent.version"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct ReleaseSpec {
    /// Orders Releases: a node refuses a lower one than it has run.
    #[serde(default)]
    pub serial: u64,
    /// The farside binary, as `bin/farside`.
    pub agent: Part,
    /// The operating system that a node must run; any, if absent.
    pub os: Option<OperatingSystem>,
    /// etcd.
    pub etcd: Part,
    /// Kubernetes's own programs.
    pub kubernetes: Part,
    /// containerd, runc, the network plugins and DNS.
    pub runtime: Part,
    /// OCI archives that every node loads.
    #[serde(default)]
    pub images: Vec<File>,
    /// Manifests that are applied to the site, by stage.
    #[serde(default)]
    pub manifests: Vec<Manifests>,
    /// Files that every node writes, each named by its path, with the Site's variables filled in.
    #[serde(default)]
    pub bootstrap: Vec<File>,
    /// The clouds that a Site can name.
    #[serde(default)]
    pub cloud_providers: Vec<CloudProvider>,
    /// Manifests of storage settings.
    #[serde(default)]
    pub storage: Vec<File>,
    /// Jobs that each site runs once, in order, each known by its name.
    #[serde(default)]
    pub migrations: Vec<File>,
    /// Manifests of the data plane's ongoing objects, applied last.
    #[serde(default)]
    pub ongoing: Vec<File>,
    /// The versions that platform-managed applications are updated to.
    #[serde(default)]
    pub applications: Vec<Application>,
    /// How long each step of an upgrade may take; 10m by default.
    pub deadline: Option<GoDuration>,
    /// The signature over this Release's name and every other field.
    pub signature: Option<Signature>,
}

/// Programs that are released together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Part {
    /// Their version.
    pub version: String,
    /// Their files.
    pub files: Vec<File>,
}

/// An operating system.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct OperatingSystem {
    /// The IMAGE_VERSION, or else VERSION_ID, in its /etc/os-release.
    pub version: String,
    /// What installs it. With none, a node must run it already.
    pub driver: Option<OsDriver>,
    /// Its image, for the driver.
    #[serde(default)]
    pub files: Vec<File>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OsDriver {
    Slots,
    Bootc,
    Rauc,
}

/// A cloud's integration.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CloudProvider {
    /// What a Site calls it.
    pub name: String,
    /// The keys that the site's Secret kube-system/cloud-credentials must hold.
    pub keys: Vec<String>,
    /// A Job that completes if the cloud accepts them.
    pub check: File,
    /// What is then applied.
    pub manifests: File,
}

/// A version of an application.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Application {
    /// The application's name.
    pub name: String,
    /// Its version.
    pub version: String,
}

/// A blob in the hub's store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct File {
    /// Its path on the node; for an image, the image's name.
    pub name: String,
    /// Its SHA-256.
    pub digest: Digest,
    /// Its size in bytes.
    pub size: u64,
}

/// Kubernetes objects in one file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Manifests {
    /// A stage is applied once every lower one is healthy.
    pub stage: u32,
    #[serde(flatten)]
    pub file: File,
}

/// An Ed25519 signature.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Signature {
    /// The key that made it. A node trusts only the key in its token.
    pub public_key: String,
    /// The signature, in base64.
    pub value: String,
}

impl ReleaseSpec {
    pub const AGENT_FILE: &str = "bin/farside";

    pub fn agent_file(&self) -> Option<&File> {
        self.agent.files.iter().find(|file| file.name == Self::AGENT_FILE)
    }

    pub fn deadline(&self) -> std::time::Duration {
        self.deadline.map_or(std::time::Duration::from_secs(600), |deadline| deadline.0)
    }

    /// The files that one node applies for the whole site.
    pub fn site_wide_files(&self) -> impl Iterator<Item = &File> {
        let clouds = self.cloud_providers.iter().flat_map(|cloud| [&cloud.check, &cloud.manifests]);
        let manifests = self.manifests.iter().map(|manifests| &manifests.file);
        manifests.chain(clouds).chain(&self.storage).chain(&self.migrations).chain(&self.ongoing)
    }

    pub fn files(&self) -> impl Iterator<Item = &File> {
        let parts = [&self.agent, &self.etcd, &self.kubernetes, &self.runtime];
        let parts = parts.into_iter().flat_map(|part| &part.files);
        let os = self.os.iter().flat_map(|os| &os.files);
        parts.chain(os).chain(&self.images).chain(&self.bootstrap).chain(self.site_wide_files())
    }
}

/// `sha256:` and 64 hex digits, so it is safe in a path.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn sha256(bytes: &[u8]) -> Self {
        Self(format!("sha256:{}", crate::sha256_hex(bytes)))
    }

    pub fn from_hash(hash: impl AsRef<[u8]>) -> Self {
        Self(format!("sha256:{}", hex::encode(hash)))
    }

    pub fn hex(&self) -> &str {
        self.0.trim_start_matches("sha256:")
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_hex = |hex: &str| {
            hex.len() == 64 && hex.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
        };
        let is_digest = text.strip_prefix("sha256:").is_some_and(is_hex);
        is_digest.then_some(Self(text)).ok_or("not a digest, which is sha256: and 64 hex digits")
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl JsonSchema for Digest {
    fn schema_name() -> Cow<'static, str> {
        "Digest".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": "^sha256:[0-9a-f]{64}$"})
    }
}
