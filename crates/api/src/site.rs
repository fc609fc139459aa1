//! Site and Registration.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bootstrap::Bootstrap;
use crate::registry::Registry;
use crate::release::Signature;
use crate::rollout::Assignment;
use crate::upgrade::{BackupSchedule, Restore, Upgrade, Versions, Window};
use crate::{Conditions, DecodeError, Digest, Object, ObjectRef, kinds};

/// The label that names the Site of a Registration or a WorkloadCluster.
pub const SITE_LABEL: &str = "farside.dev/site";

/// What a site is made of.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "farside.dev",
    version = "v1alpha1",
    kind = "Site",
    doc = "An edge cluster that the hub reaches.",
    namespaced,
    status = "SiteStatus",
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.state"}"#,
    printcolumn = r#"{"name":"Release","type":"string","jsonPath":".status.release"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct SiteSpec {
    /// Managed (the default) is built from bare nodes. Attached is a cluster that runs the agent
    /// as a pod. Imported is one that the kubeconfig in the Secret `<name>-import` reaches.
    pub mode: Mode,
    /// Waits for three nodes, and makes them all control nodes.
    pub high_availability: bool,
    /// The Release that a Managed site is built with. Rollouts take it on from there.
    pub initial_release: Option<String>,
    /// Pins it to a Release, so that Rollouts of other Releases skip it. Changing this upgrades the
    /// site, within its window and its budgets.
    pub release: Option<String>,
    /// What the upgrade to that Release does not wait for.
    pub emergency: Option<Emergency>,
    /// Admits a node only once a person has approved its Registration.
    pub require_approval: bool,
    /// A Release that has failed is tried again when this changes.
    pub attempt: u32,
    /// Leave, signed with the release key, to take an older Release that the site never ran.
    pub permit: Option<Signature>,
    /// When an upgrade may start; at any time, if absent.
    pub maintenance_window: Option<Window>,
    /// Replaces the pods of a Release's DaemonSets node by node, each drained, control nodes last.
    pub drain: bool,
    /// What AppSets' values and the Release's bootstrap files are filled in with. They are no place for secrets.
    pub variables: BTreeMap<String, String>,
    /// The one of the Release's cloud providers that this site runs on.
    pub cloud_provider: Option<String>,
    /// The bytes a second at which a node may download from the hub.
    #[schemars(range(min = 16384))]
    pub download_limit: Option<u64>,
    /// Has each control node take snapshots of etcd.
    pub backup: Option<BackupSchedule>,
    /// Set by `farside site restore`.
    pub restore: Option<Restore>,
    /// Mirrors, logins and private CAs for the registries that its nodes pull from.
    #[schemars(length(max = 64))]
    pub registries: Vec<Registry>,
    /// Its nodes ask the hub first for each image, through their tunnels.
    pub pull_from_hub: bool,
}

/// What one upgrade overrides.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Emergency {
    /// It counts only while `spec.release` names this Release.
    pub release: String,
    /// The upgrade starts outside the maintenance window.
    #[serde(default)]
    pub ignore_windows: bool,
    /// It starts though a partner is down or changing, or the Release has failed at another site.
    #[serde(default)]
    pub ignore_budgets: bool,
}

impl SiteSpec {
    /// With the Release that it is to run, whoever says so, and the attempt at that.
    pub fn in_effect(site: &Object) -> Result<Self, DecodeError> {
        let mut spec: Self = site.spec()?;
        let assigned = Assignment::of_release(site);
        spec.emergency.take_if(|emergency| Some(&emergency.release) != spec.release.as_ref());
        if spec.release.is_some() {
            // Its Rollout may have taken the pin back, or have been resumed.
            if let Some(assigned) = assigned {
                spec.attempt = spec.attempt.wrapping_add(assigned.round);
                spec.release = assigned.goal.or(spec.release);
            }
        } else {
            spec.attempt =
                spec.attempt.wrapping_add(assigned.as_ref().map_or(0, |own| own.attempt));
            spec.release = (assigned.and_then(|assigned| assigned.goal))
                .or(site.text("/status/release").map(String::from))
                .or(spec.initial_release.clone());
        }
        Ok(spec)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    #[default]
    Managed,
    Attached,
    Imported,
}

/// The observed state of a site.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SiteStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// The verdict on the site.
    pub state: Option<SiteState>,
    /// The last Release that every node finished.
    pub release: Option<String>,
    /// The attempt of the Rollout's assignment that this status describes.
    pub assignment: Option<u32>,
    /// The Release before the last.
    pub previous_release: Option<String>,
    /// The upgrade that is due or under way.
    pub upgrade: Option<Upgrade>,
    /// The variables that the Release's bootstrap files have at the nodes. Those change by a Rollout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bootstrap: Option<Bootstrap>,
    /// The admitted nodes, in order. A name or a role that is set here never changes.
    pub nodes: Vec<Member>,
    /// The nodes that someone has cordoned.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cordoned: Vec<String>,
    /// When the site was last heard from. It is set only while the site is Unknown.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub last_contact: Option<Timestamp>,
    /// Ready, whose message says what the site waits for.
    pub conditions: Conditions,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SiteState {
    Waiting,
    Provisioning,
    Upgrading,
    Ready,
    Degraded,
    Blocked,
    Unknown,
}

/// A node of a site.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    /// The node's name in its cluster.
    pub name: String,
    /// The node's identity.
    pub key_id: KeyId,
    /// Absent while the site waits for more nodes.
    pub role: Option<Role>,
    /// The address at which the site's other nodes reach it.
    pub address: Option<Ipv4Addr>,
    /// Its pods get addresses in 10.244.<subnet>.0/24.
    pub subnet: u8,
    /// This node makes the cluster; every other joins it.
    #[serde(default)]
    pub founder: bool,
    /// It was revoked, and the cluster is to forget it.
    #[serde(default)]
    pub removed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Role {
    Control,
    Worker,
}

/// A node's identity: the first half of the SHA-256 of its public key, in hex.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(transparent)]
pub struct KeyId(String);

impl KeyId {
    /// `key` is a SubjectPublicKeyInfo in DER.
    pub fn of(key: &[u8]) -> Self {
        Self(crate::sha256_hex(key)[..32].into())
    }

    pub fn short(&self) -> &str {
        self.0.get(..12).unwrap_or(&self.0)
    }

    /// Its name follows from the key, so that no node can be registered twice.
    pub fn registration(&self, site: &ObjectRef) -> ObjectRef {
        ObjectRef::new(
            kinds::REGISTRATION,
            &site.namespace,
            &format!("{}-{}", site.name, self.short()),
        )
    }
}

/// What a node said of itself when it registered, and what a person has decided.
#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "farside.dev",
    version = "v1alpha1",
    kind = "Registration",
    doc = "One node of a site.",
    namespaced,
    status = "RegistrationStatus",
    printcolumn = r#"{"name":"Site","type":"string","jsonPath":".spec.site"}"#,
    printcolumn = r#"{"name":"Node","type":"string","jsonPath":".status.node"}"#,
    printcolumn = r#"{"name":"Role","type":"string","jsonPath":".status.role"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct RegistrationSpec {
    /// The Site, in this namespace.
    pub site: String,
    /// The node's identity.
    pub key_id: KeyId,
    /// When it registered, which orders the nodes of a site.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub registered_at: Timestamp,
    /// What it is.
    #[serde(default)]
    pub facts: Facts,
    /// Admits the node. The hub sets it unless the Site requires approval.
    #[serde(default)]
    pub approved: bool,
    /// Shuts the node out for good, and takes it out of its cluster.
    #[serde(default)]
    pub revoked: bool,
}

/// What a node is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Facts {
    /// Its host name.
    pub hostname: String,
    /// The agent's version.
    pub agent_version: String,
    /// The digest of the agent's binary.
    pub agent_digest: Option<Digest>,
    /// The firmware's UUID. Boards may share one, so it identifies nothing.
    pub firmware_uuid: Option<String>,
    /// The processor's model.
    pub cpu_model: String,
    /// How many processors it has.
    pub cpus: u32,
    /// Its memory, in bytes.
    pub memory_bytes: u64,
    /// Its disks.
    pub disks: Vec<Disk>,
    /// Its physical network interfaces.
    pub interfaces: Vec<Interface>,
    /// The address of its outside interface.
    pub address: Option<Ipv4Addr>,
}

/// A disk.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Disk {
    /// Its name, such as `sda`.
    pub name: String,
    /// Its size.
    pub bytes: u64,
}

/// A network interface.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Interface {
    /// Its name, such as `eth0`.
    pub name: String,
    /// Its hardware address.
    pub mac: String,
}

/// The observed state of a node.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RegistrationStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// The node's name in its cluster.
    pub node: Option<String>,
    /// Its role, once it has one.
    pub role: Option<Role>,
    /// How far its clock is ahead of the hub's; 0 if within a few seconds.
    pub clock_offset_seconds: Option<i64>,
    /// What it ran when `progress` was last stored.
    pub versions: Option<Versions>,
    /// The start of its bring-up or upgrade, a blockage, or the outcome. Passing stages are not stored.
    pub progress: Option<Progress>,
    /// Ready, whose message says what the node waits for.
    pub conditions: Conditions,
}

/// A node's way to a Release.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// The Release.
    pub release: String,
    /// When the node set out, by its own clock.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub started_at: Timestamp,
    /// The stages that it has passed.
    #[serde(default)]
    pub stages: Vec<PassedStage>,
    /// What keeps it from going on.
    pub blockage: Option<Blockage>,
}

impl Progress {
    pub fn has_passed(&self, stage: Stage) -> bool {
        self.stages.iter().any(|passed| passed.stage == stage)
    }
}

/// A stage that is done.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PassedStage {
    /// The stage.
    pub stage: Stage,
    /// When it was last begun, by the node's clock.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub started_at: Option<Timestamp>,
    /// When it was first done, by the node's clock.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub finished_at: Timestamp,
}

/// A stage that cannot be done.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Blockage {
    /// The stage.
    pub stage: Stage,
    /// Why not.
    pub message: String,
    /// The Site's attempt, if the node has given that up. Otherwise it is still trying.
    pub failed_attempt: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Stage {
    Agent,
    OperatingSystem,
    Etcd,
    DataPlane,
    Kubelet,
    Election,
    Kubernetes,
    CloudProvider,
    Certificates,
    Workloads,
    Storage,
    Finish,
}

impl Stage {
    pub const ALL: [Self; 12] = {
        use Stage::*;
        [
            Agent,
            OperatingSystem,
            Etcd,
            DataPlane,
            Kubelet,
            Election,
            Kubernetes,
            CloudProvider,
            Certificates,
            Workloads,
            Storage,
            Finish,
        ]
    };
}

macro_rules! shown_by_name {
    ($($type:ty),*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{self:?}")
            }
        }
    )*};
}
shown_by_name!(Mode, SiteState, Role, Stage);

/// The Secrets that belong to a site, in its namespace.
#[derive(Debug, Clone, Copy)]
pub enum SiteSecret {
    /// The key that signs its tokens, and the ids of the revoked ones.
    Enrolment,
    /// The user's kubeconfig of an imported cluster.
    Import,
    /// A kubeconfig that leads through the hub's proxy.
    Kubeconfig,
}

impl SiteSecret {
    pub fn of(self, site: &ObjectRef) -> ObjectRef {
        let name = match self {
            Self::Enrolment => format!("{}-enrolment", site.name),
            Self::Import => format!("{}-import", site.name),
            Self::Kubeconfig => crate::nephio::kubeconfig_secret_name(&site.name),
        };
        ObjectRef::new(kinds::SECRET, &site.namespace, &name)
    }
}
