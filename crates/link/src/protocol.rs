//! The messages between a node and its hub. `docs/openapi.json` is generated from these types.
//!
//! Unknown fields are passed over, as a node and its hub are of different versions.

use std::time::{Duration, Instant};

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use farside_api::ObjectRef;
use farside_api::release::Signature;
use farside_api::site::{Facts, Member, Progress, Stage};
use farside_api::upgrade::{BackupSchedule, Restore, Versions};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::http::Json;
use crate::seldom::Seldom;

/// The value of the Upgrade header that opens a tunnel.
pub const TUNNEL: &str = "farside-tunnel/1";
/// A node that serves its site's API answers 200 here.
pub const PING: &str = "/farside/ping";
/// Under this, a node gives the hub its snapshots and logs.
pub const MAINTENANCE: &str = "/farside/maintenance";
pub const MAX_MESSAGE_BYTES: usize = 64 << 10;
const LEAST_PAUSE: Duration = Duration::from_secs(2);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// The path of one of a site's resources on the hub.
pub fn path(site: &ObjectRef, resource: &str) -> String {
    format!("/v1/tenants/{}/sites/{}/{resource}", site.namespace, site.name)
}

/// A node's request to join a site.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Application {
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

/// A node's manifests: what it is to be.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Orders {
    pub high_availability: bool,
    /// Every node of the site that has a role, this one among them.
    pub nodes: Vec<Member>,
    pub release: SignedRelease,
    /// The stage before which the node waits.
    pub hold: Option<Stage>,
    /// This and the rest are as in the Site's spec.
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
    #[serde(default)]
    pub pulling: Pulling,
}

/// Where a node gets images.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Pulling {
    pub registries: Vec<RegistryAccess>,
    /// It asks the hub first.
    pub from_hub: bool,
    /// Images to pull from the hub now, for a change that waits for the site's window.
    pub ahead: Vec<String>,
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

/// How a node is.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    pub progress: Option<Progress>,
    /// Its tunnel leads to the site's API server.
    pub serves_api: bool,
    /// Why it is not healthy.
    pub trouble: Option<String>,
    /// Someone other than an upgrade has cordoned its Node.
    pub is_cordoned: bool,
    /// A workload of its Release that is not healthy, with the cause. Control nodes look at those.
    pub failing_workload: Option<String>,
    /// Why it does not follow its orders.
    pub objection: Option<String>,
    pub versions: Option<Versions>,
    /// What its present stage is waiting for.
    pub doing: Option<String>,
    /// The last order to restore etcd that it has carried out.
    pub restored: Option<String>,
    /// Why it could not, and left etcd as it was.
    pub restore_failure: Option<String>,
}

/// A report, and a request for orders. The hub answers when it has news, or after some minutes.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sync {
    pub report: Report,
    /// The hash of the orders that the node last got.
    pub orders_hash: Option<String>,
    /// How many certificates it has got through this tunnel. One that is lost is sent again.
    #[serde(default)]
    pub renewals: u32,
    /// The node's clock.
    #[schemars(with = "String")]
    pub time: Timestamp,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct News {
    /// Present when they differ from the node's.
    pub orders: Option<Orders>,
    pub orders_hash: Option<String>,
    /// Present when the node's certificate is half spent.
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
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
    /// With `AgentVersion`, the Release that names the right agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<Box<SignedRelease>>,
    /// It travels as the header `Retry-After`.
    #[serde(skip)]
    pub retry_after: Option<Duration>,
}

impl Refusal {
    pub fn new(reason: Reason, message: impl ToString) -> Self {
        Self { reason, message: message.to_string(), release: None, retry_after: None }
    }

    pub fn put_off(why: &str, pause: Duration) -> Self {
        let retry_after = Some(pause.clamp(LEAST_PAUSE, LONGEST_PAUSE));
        Self {
            retry_after,
            ..Self::new(Reason::TooManyRequests, format!("{why}; try again shortly"))
        }
    }

    /// The reason, if an error is a refusal.
    pub fn reason_in(error: &anyhow::Error) -> Option<Reason> {
        error.downcast_ref::<Self>().map(|refusal| refusal.reason)
    }
}

impl From<farside_cluster::ClusterError> for Refusal {
    fn from(error: farside_cluster::ClusterError) -> Self {
        static LOGGED: Seldom = Seldom::new();
        // The caller may be a stranger, so the cause stays in the log.
        match LOGGED.count(Instant::now()) {
            Some(times) => tracing::warn!(%error, times, "cannot answer a node"),
            None => tracing::debug!(%error, "cannot answer a node"),
        }
        Self::new(Reason::Unavailable, "the hub cannot use its own cluster just now")
    }
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self::new(Reason::Unavailable, format!("{error:#}"))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        use Reason::*;
        let status = match self.reason {
            BadRequest | Other => StatusCode::BAD_REQUEST,
            TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            TooManyRequests => {
                let seconds = self.retry_after.unwrap_or(LEAST_PAUSE).as_secs();
                return (
                    StatusCode::TOO_MANY_REQUESTS,
                    [(header::RETRY_AFTER, seconds)],
                    Json(self),
                )
                    .into_response();
            }
            TokenMalformed | TokenUnsigned | TokenAltered | TokenExpired | TokenRevoked => {
                StatusCode::UNAUTHORIZED
            }
            NotRegistered | CertificateInvalid => StatusCode::UNAUTHORIZED,
            WrongSite | AwaitingApproval | Revoked => StatusCode::FORBIDDEN,
            NoSuchSite | NotFound => StatusCode::NOT_FOUND,
            SiteFull | ClockOffset | AgentVersion => StatusCode::CONFLICT,
            Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, Json(self)).into_response()
    }
}
