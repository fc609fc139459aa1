//! The Registration resource: one node of a site.

use std::net::Ipv4Addr;

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{KeyId, Role, SiteState};
use crate::upgrade::{Stage, Versions};
use crate::{Conditions, Digest};

/// What a node reported when it registered, and whether it is approved or revoked.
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
    /// Its hardware and its agent.
    #[serde(default)]
    pub facts: Facts,
    /// Admits the node. The hub sets it unless the Site requires approval.
    #[serde(default)]
    pub approved: bool,
    /// Revokes the node's access permanently, and removes it from its cluster.
    #[serde(default)]
    pub revoked: bool,
}

/// A node's hardware and agent.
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
    /// The start of its bring-up or upgrade, a blockage, or the outcome. Intermediate stages are not stored.
    pub progress: Option<Progress>,
    /// Ready, whose message says what the node waits for.
    pub conditions: Conditions,
}

/// A node's progress in installing a Release.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// The Release.
    pub release: String,
    /// When the node started, by its own clock.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub started_at: Timestamp,
    /// The stages that it has passed.
    #[serde(default)]
    pub stages: Vec<PassedStage>,
    /// What blocks it.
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
    /// The cause.
    pub message: String,
    /// The Site's attempt, if the node has given that up. Otherwise it is still trying.
    pub failed_attempt: Option<u32>,
}

/// The reasons of a Registration's Ready condition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum RegistrationReason {
    AwaitingApproval,
    Revoked,
    Waiting,
    Provisioning,
    Upgrading,
    Ready,
    Degraded,
    Blocked,
    Unknown,
}

impl From<SiteState> for RegistrationReason {
    fn from(state: SiteState) -> Self {
        match state {
            SiteState::Waiting => Self::Waiting,
            SiteState::Provisioning => Self::Provisioning,
            SiteState::Upgrading => Self::Upgrading,
            SiteState::Ready => Self::Ready,
            SiteState::Degraded => Self::Degraded,
            SiteState::Blocked => Self::Blocked,
            SiteState::Unknown => Self::Unknown,
        }
    }
}
