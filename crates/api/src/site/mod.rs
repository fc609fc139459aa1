//! The Site resource.

mod registration;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

pub use self::registration::*;
use crate::bootstrap::Bootstrap;
use crate::registry::Registry;
use crate::release::Signature;
use crate::rollout::Assignment;
pub use crate::upgrade::Stage;
use crate::upgrade::{BackupSchedule, Restore, Upgrade, Window};
use crate::{Conditions, DecodeError, Object, ObjectRef, kinds};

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
// A field that only a Managed site can use also needs a rule in `crds.rs`.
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
    /// Lets the upgrade to the pinned Release ignore the maintenance window or the budgets.
    pub emergency: Option<Emergency>,
    /// Admits a node only once a person has approved its Registration.
    pub require_approval: bool,
    /// A Release that has failed is tried again when this changes.
    pub attempt: u32,
    /// Permission, signed with the release key, to install an older Release that the site never ran.
    pub permit: Option<Signature>,
    /// When an upgrade may start; at any time, if absent.
    pub maintenance_window: Option<Window>,
    /// Replaces the pods of a Release's DaemonSets node by node, each drained, control nodes last. An upgrade of the OS, or of Kubernetes's minor version, drains the nodes of a larger site in any case.
    pub drain: bool,
    /// Variables for AppSets' values and the Release's bootstrap files. Do not put secrets here.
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
    /// The spec, with `release` and `attempt` resolved from its pin, its assignment or its status.
    pub fn effective(site: &Object) -> Result<Self, DecodeError> {
        let mut spec: Self = site.spec()?;
        let assigned = Assignment::for_release(site);
        spec.emergency.take_if(|emergency| Some(&emergency.release) != spec.release.as_ref());
        if spec.release.is_some() {
            // Its Rollout may have taken the pin back, or have been resumed.
            if let Some(assigned) = assigned {
                spec.attempt = spec.attempt.wrapping_add(assigned.round);
                spec.release = assigned.goal.or(spec.release);
            }
        } else {
            spec.attempt = spec.attempt.wrapping_add(assigned.as_ref().map_or(0, |a| a.attempt));
            #[derive(Deserialize)]
            struct Status {
                release: Option<String>,
            }
            let running = || site.status::<Status>().ok()?.release;
            spec.release =
                assigned.and_then(|a| a.goal).or_else(running).or(spec.initial_release.clone());
        }
        Ok(spec)
    }
}

#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    JsonSchema,
    Display,
    EnumString,
)]
pub enum Mode {
    #[default]
    Managed,
    Attached,
    Imported,
}

impl Mode {
    /// Reads no other field, so it works for a Site whose spec does not decode.
    pub fn from_site(site: &Object) -> Option<Self> {
        #[derive(Deserialize)]
        struct Spec {
            mode: Option<Mode>,
        }
        Some(site.spec::<Spec>().ok()?.mode.unwrap_or_default())
    }
}

/// The observed state of a site.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SiteStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// The site's overall state.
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

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display, EnumString,
)]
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display)]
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
    pub fn from_public_key(key: &[u8]) -> Self {
        Self(crate::sha256_hex(key)[..32].into())
    }

    pub fn short(&self) -> &str {
        self.0.get(..12).unwrap_or(&self.0)
    }

    /// Its name follows from the key, so that no node can be registered twice.
    pub fn registration(&self, site: &ObjectRef) -> ObjectRef {
        let name = format!("{}-{}", site.name, self.short());
        ObjectRef::new(kinds::REGISTRATION, &site.namespace, &name)
    }
}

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
    pub fn object_ref(self, site: &ObjectRef) -> ObjectRef {
        let name = match self {
            Self::Enrolment => format!("{}-enrolment", site.name),
            Self::Import => format!("{}-import", site.name),
            Self::Kubeconfig => crate::nephio::kubeconfig_secret_name(&site.name),
        };
        ObjectRef::new(kinds::SECRET, &site.namespace, &name)
    }
}
