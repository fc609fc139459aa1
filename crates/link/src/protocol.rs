//! The messages between a node and its hub. `docs/openapi.json` is generated from these types.
//!
//! Unknown fields are ignored, as a node and its hub may be of different versions.

use std::time::{Duration, Instant};

use farside_api::ObjectRef;
use farside_api::release::Signature;
use farside_api::site::{Facts, Member, Progress, Stage};
use farside_api::upgrade::{BackupSchedule, Restore, Versions};
use jiff::Timestamp;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::log_throttle::LogThrottle;

/// The hub's certificates are for names under this, so they fit whatever address it has.
pub const DOMAIN: &str = "farside.internal";
pub const HUB_NAME: &str = "hub.farside.internal";
/// The value of the Upgrade header that opens a tunnel.
pub const TUNNEL: &str = "farside-tunnel/1";
/// A node that serves its site's API answers 200 here.
pub const PING: &str = "/farside/ping";
/// Under this, a node gives the hub its snapshots and logs.
pub const MAINTENANCE: &str = "/farside/maintenance";
pub const MAX_MESSAGE_BYTES: usize = 64 << 10;
pub(crate) const MIN_RETRY_AFTER: Duration = Duration::from_secs(2);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// The path of one of a site's resources on the hub.
pub fn path(site: &ObjectRef, resource: &str) -> String {
    format!("/v1/tenants/{}/sites/{}/{resource}", site.namespace, site.name)
}

/// A node's request to join a site.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Application")]
pub struct EnrolRequest {
    pub facts: Facts,
    /// The node's clock.
    #[schemars(with = "String")]
    pub time: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Credential {
    /// For the key that the node proved, in PEM.
    pub certificate: String,
}

/// A Release as it was signed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SignedRelease {
    pub name: String,
    pub spec: Value,
}

/// A node's desired configuration.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
// Released clients are generated from this name, and from those of the other schemas.
#[schemars(rename = "Orders")]
pub struct NodeConfig {
    pub high_availability: bool,
    /// Every node of the site that has a role, this one among them.
    pub nodes: Vec<Member>,
    pub release: SignedRelease,
    /// The stage before which the node waits.
    pub hold: Option<Stage>,
    /// This and the rest come from the Site's spec.
    #[serde(default)]
    pub attempt: u32,
    pub permit: Option<Signature>,
    #[serde(default)]
    pub drain: bool,
    #[serde(default)]
    pub variables: std::collections::BTreeMap<String, String>,
    pub cloud_provider: Option<String>,
    pub download_limit: Option<u64>,
    pub backup: Option<BackupSchedule>,
    pub restore: Option<Restore>,
    #[serde(default, rename = "pulling")]
    pub image_pull: ImagePullConfig,
}

/// Where a node gets images.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(rename = "Pulling")]
pub struct ImagePullConfig {
    pub registries: Vec<RegistryAccess>,
    /// It asks the hub first.
    pub from_hub: bool,
    /// Images to pull from the hub now, for a change that waits for the site's window.
    #[serde(rename = "ahead")]
    pub prefetch: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RegistryAccess {
    pub host: String,
    pub mirrors: Vec<String>,
    /// Its CA, in PEM.
    pub authority: Option<String>,
    /// By host.
    pub logins: std::collections::BTreeMap<String, Login>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Login {
    pub user: String,
    pub password: String,
}

impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Login")
    }
}

/// A node's status.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    pub progress: Option<Progress>,
    /// Its tunnel leads to the site's API server.
    pub serves_api: bool,
    /// Why it is not healthy.
    #[serde(rename = "trouble")]
    pub health_error: Option<String>,
    /// Someone other than an upgrade has cordoned its Node.
    pub is_cordoned: bool,
    /// A workload of its Release that is not healthy, with the cause. Only control nodes check
    /// those.
    pub failing_workload: Option<String>,
    /// Why it rejects its node config.
    #[serde(rename = "objection")]
    pub config_error: Option<String>,
    pub versions: Option<Versions>,
    /// What its present stage is waiting for.
    #[serde(rename = "doing")]
    pub waiting_for: Option<String>,
    /// The id of the last etcd restore that it has handled.
    pub restored: Option<String>,
    /// Why that restore failed, leaving etcd as it was.
    pub restore_failure: Option<String>,
}

/// A report, and a long poll for the node config. The hub responds when something has changed, or
/// after some minutes.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Sync")]
pub struct SyncRequest {
    pub report: Report,
    /// The hash of the node config that the node last got.
    #[serde(rename = "ordersHash")]
    pub config_hash: Option<String>,
    /// How many certificates it has got through this tunnel. One that is lost is sent again.
    #[serde(default)]
    pub renewals: u32,
    /// The node's clock.
    #[schemars(with = "String")]
    pub time: Timestamp,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(rename = "News")]
pub struct SyncResponse {
    /// The node config. Present when it differs from the node's.
    #[serde(rename = "orders")]
    pub node_config: Option<NodeConfig>,
    #[serde(rename = "ordersHash")]
    pub config_hash: Option<String>,
    /// Present when the node's certificate is half way through its life.
    pub certificate: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Reason {
    BadRequest,
    TooLarge,
    TooManyRequests,
    TokenMalformed,
    TokenUnsigned,
    TokenAltered,
    TokenExpired,
    TokenRevoked,
    WrongSite,
    NoSuchSite,
    SiteFull,
    ClockOffset,
    AgentVersion,
    NotRegistered,
    AwaitingApproval,
    Revoked,
    CertificateInvalid,
    NotFound,
    Unavailable,
    /// A reason of a later hub.
    #[serde(other)]
    Other,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{reason:?}: {message}")]
#[schemars(rename = "Refusal")]
pub struct HubError {
    pub reason: Reason,
    pub message: String,
    /// With `AgentVersion`, the Release that names the right agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<Box<SignedRelease>>,
    /// It travels as the header `Retry-After`.
    #[serde(skip)]
    pub retry_after: Option<Duration>,
}

impl HubError {
    pub fn new(reason: Reason, message: impl ToString) -> Self {
        Self { reason, message: message.to_string(), release: None, retry_after: None }
    }

    pub fn too_many_requests(cause: &str, delay: Duration) -> Self {
        let refusal = Self::new(Reason::TooManyRequests, format!("{cause}; try again shortly"));
        Self { retry_after: Some(delay.clamp(MIN_RETRY_AFTER, LONGEST_PAUSE)), ..refusal }
    }

    /// The reason, if an error is a refusal.
    pub fn reason_of(error: &anyhow::Error) -> Option<Reason> {
        error.downcast_ref::<Self>().map(|refusal| refusal.reason)
    }
}

impl From<farside_cluster::ClusterError> for HubError {
    fn from(error: farside_cluster::ClusterError) -> Self {
        static THROTTLE: Mutex<LogThrottle> = Mutex::new(LogThrottle::new());
        // The caller may not be authenticated, so the cause stays in the log.
        let times = THROTTLE.lock().count(Instant::now());
        match times {
            Some(times) => tracing::warn!(%error, times, "cannot answer a node"),
            None => tracing::debug!(%error, "cannot answer a node"),
        }
        Self::new(Reason::Unavailable, "the hub cannot use its own cluster just now")
    }
}

impl From<anyhow::Error> for HubError {
    fn from(error: anyhow::Error) -> Self {
        Self::new(Reason::Unavailable, format!("{error:#}"))
    }
}
