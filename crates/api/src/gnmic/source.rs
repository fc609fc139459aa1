//! TargetSource: Targets from an inventory.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{GnmicDuration, Labels, kind};
use crate::Conditions;

kind! { "TargetSource", "targetsources", "TargetSourceStatus", "An inventory that Targets are made from.",
    pub struct TargetSourceSpec {
        /// Where it is.
        pub provider: Provider,
        /// For each Target, unless its entry says otherwise.
        #[serde(default)]
        pub target_labels: Labels,
        /// The same.
        pub target_port: Option<i32>,
        /// The same.
        pub target_profile: Option<String>,
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Provider {
    /// JSON, polled or pushed.
    pub http: Option<HttpProvider>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HttpProvider {
    /// What to poll.
    pub url: Option<String>,
    /// How.
    pub method: Option<HttpMethod>,
    /// What a POST sends.
    pub body: Option<String>,
    /// More headers.
    pub headers: Labels,
    /// The pause between polls.
    pub interval: Option<GnmicDuration>,
    /// For each request.
    pub timeout: Option<GnmicDuration>,
    /// Whom to trust.
    pub tls: Option<SourceTls>,
    /// How to log in.
    pub authentication: Option<Authentication>,
    /// CEL over `self`, the whole reply, and `item`.
    pub mapping: ResponseMapping,
    /// For a reply with no Link header.
    pub pagination: Pagination,
    /// Lets the inventory send its changes.
    pub push: Option<PushConfig>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum HttpMethod {
    Get,
    Post,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct KeySelector {
    /// The object's name.
    #[serde(default)]
    pub name: String,
    /// Its key.
    pub key: String,
    /// A poll goes on without it. A push never does.
    #[serde(default)]
    pub optional: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SourceTls {
    /// Takes any certificate.
    pub insecure_skip_verify: bool,
    /// In a ConfigMap.
    pub ca_bundle_ref: Option<KeySelector>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Authentication {
    /// With a name and a password.
    pub basic: Option<BasicAuth>,
    /// With a token.
    pub token: Option<TokenAuth>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BasicAuth {
    /// JSON with a `username` and a `password`.
    pub credential_secret_ref: KeySelector,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TokenAuth {
    /// The word before it, such as Bearer.
    pub scheme: String,
    /// The token.
    pub token_secret_ref: KeySelector,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ResponseMapping {
    /// Gives the list; by default the reply is that.
    pub targets_field: String,
    /// In place of `item.name`.
    pub name: String,
    /// In place of `item.address`.
    pub address: String,
    /// In place of `item.port`.
    pub port: String,
    /// Over `item.labels`.
    pub labels: String,
    /// In place of `item.targetProfile`.
    pub target_profile: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Pagination {
    /// CEL that gives the next page's address or token, or null.
    pub next_field: String,
    /// The parameter that a token goes in.
    pub request_param: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PushConfig {
    /// It is off unless this is true.
    pub enabled: bool,
    /// Without this, whoever reaches the operator may push.
    pub auth: Option<PushAuth>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct PushAuth {
    /// By a token.
    pub bearer: Option<BearerAuth>,
    /// By an HMAC of the body.
    pub signature: Option<SignatureAuth>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BearerAuth {
    /// The token.
    pub token_secret_ref: Option<KeySelector>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SignatureAuth {
    /// Its hash.
    #[serde(default)]
    pub algorithm: HmacAlgorithm,
    /// The header that has it, in hex.
    pub header: String,
    /// Its key.
    pub secret_ref: KeySelector,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HmacAlgorithm {
    Sha1,
    Sha256,
    #[default]
    Sha512,
}

/// The observed state of a TargetSource.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TargetSourceStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// The first of its conditions that is True.
    pub status: Option<String>,
    /// The Targets that it has.
    pub targets_count: Option<i32>,
    /// When a poll last gave a whole list.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub last_sync: Option<Timestamp>,
    /// Stalled, Reconciling, Degraded and Ready.
    #[serde(default)]
    pub conditions: Conditions,
}

/// The reasons of a TargetSource's conditions. Each is also the type of the condition that is True.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum TargetSourceReason {
    Ready,
    Reconciling,
    Degraded,
    Stalled,
}
