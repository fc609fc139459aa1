//! Targets, and how they are reached.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{GnmicDuration, Labels, NoStatus, kind};

kind! { "Target", "targets", "TargetStatus", "A device that speaks gNMI.",
    pub struct TargetSpec {
        /// Its host and port.
        pub address: String,
        /// Its TargetProfile.
        pub profile: String,
    }
}

/// The observed state of a Target.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TargetStatus {
    /// How many Clusters collect it.
    pub clusters: i32,
    /// READY if it is so in each, or else DEGRADED.
    pub connection_state: Option<String>,
    /// By Cluster.
    #[serde(default)]
    pub cluster_states: BTreeMap<String, ClusterState>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterState {
    /// The pod that has it.
    pub pod: String,
    /// Such as starting, running or failed.
    pub state: Option<String>,
    /// As gRPC names it.
    pub connection_state: Option<String>,
    /// What went wrong.
    pub failed_reason: Option<String>,
    /// Whether each is running or stopped.
    #[serde(default)]
    pub subscriptions: Labels,
    /// When this last changed.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub last_updated: Option<Timestamp>,
}

impl ClusterState {
    pub fn is_ready(&self) -> bool {
        self.state.as_deref() == Some("running")
            && self.connection_state.as_deref() == Some("READY")
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Encoding {
    #[default]
    #[serde(alias = "json")]
    Json,
    #[serde(alias = "bytes")]
    Bytes,
    #[serde(alias = "proto")]
    Proto,
    #[serde(alias = "ascii")]
    Ascii,
    #[serde(alias = "json_ietf")]
    JsonIetf,
}

kind! { "TargetProfile", "targetprofiles", "NoStatus", "How some targets are reached.",
    #[serde(default)]
    pub struct TargetProfileSpec {
        /// A Secret with a `username` and a `password`, or a `token`.
        pub credentials_ref: Option<String>,
        /// For a Subscription that names none.
        pub encoding: Option<Encoding>,
        /// For connecting.
        pub timeout: Option<GnmicDuration>,
        /// The first pause before connecting again.
        pub retry_timer: Option<GnmicDuration>,
        /// Turns TLS on. Only a Cluster's clientTLS.bundleRef has the target's certificate checked.
        pub tls: Option<ProfileTls>,
        /// The pause between TCP's probes.
        pub tcp_keep_alive: Option<GnmicDuration>,
        /// HTTP/2's pings.
        pub grpc_keep_alive: Option<KeepAlive>,
        /// Such as `socks5://HOST:PORT`.
        pub proxy: Option<String>,
        /// Compresses gRPC's messages.
        pub gzip_compression: bool,
        /// Tags for the targets' events.
        pub labels: Labels,
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ProfileTls {
    /// The name to ask for, in place of the address's host.
    pub server_name: Option<String>,
    /// 1.1, 1.2 or 1.3.
    pub min_version: Option<String>,
    /// The same.
    pub max_version: Option<String>,
    /// For TLS 1.2, by IANA's names.
    pub cipher_suites: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KeepAlive {
    /// The pause between them.
    pub time: Option<GnmicDuration>,
    /// How long an answer may take.
    pub timeout: Option<GnmicDuration>,
    /// Sends them with no subscription open, too.
    pub permit_without_stream: bool,
}

kind! { "TunnelTargetPolicy", "tunneltargetpolicies", "NoStatus", "Which devices may dial in.",
    pub struct TunnelTargetPolicySpec {
        /// Their TargetProfile.
        pub profile: String,
        /// By default, any device.
        #[serde(rename = "match")]
        pub match_: Option<TunnelMatch>,
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct TunnelMatch {
    /// A regular expression for its type.
    #[serde(rename = "type")]
    pub type_: String,
    /// One for its id.
    pub id: String,
}
