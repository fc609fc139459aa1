//! Release: everything that a node runs, by digest.

use std::borrow::Cow;
use std::fmt;

use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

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
pub struct ReleaseSpec {
    /// The farside binary, as `bin/farside`.
    pub agent: Part,
    /// The operating system that a node must run; any, if absent.
    pub os: Option<Part>,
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

    pub fn files(&self) -> impl Iterator<Item = &File> {
        let parts =
            [&self.agent, &self.etcd, &self.kubernetes, &self.runtime].into_iter().chain(&self.os);
        let manifests = self.manifests.iter().map(|manifests| &manifests.file);
        parts.flat_map(|part| &part.files).chain(&self.images).chain(manifests)
    }
}

/// `sha256:` and 64 hex digits, so it is safe in a path.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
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
