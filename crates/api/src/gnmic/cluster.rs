//! Cluster: a set of collectors.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Labels, kind};
use crate::Conditions;
use crate::flux::{any_map, any_maps};

kind! { "Cluster", "clusters", "ClusterStatus", "Collectors that share its Pipelines' targets.",
    pub struct ClusterSpec {
        /// Farside's image, or gnmic's.
        pub image: String,
        /// How many pods it has.
        pub replicas: Option<i32>,
        /// As a container has them.
        #[serde(default)]
        #[schemars(schema_with = "any_map")]
        pub resources: Option<Value>,
        /// As a container has it.
        #[serde(default)]
        #[schemars(schema_with = "any_maps")]
        pub env: Vec<Value>,
        /// What each pod serves.
        pub api: Option<ApiConfig>,
        /// How the pods prove themselves to targets, and check them.
        #[serde(rename = "clientTLS")]
        pub client_tls: Option<ClusterTls>,
        /// Where targets dial in.
        pub grpc_tunnel: Option<GrpcTunnelConfig>,
        /// How targets are shared.
        pub target_distribution: Option<TargetDistribution>,
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ApiConfig {
    /// The port that takes its configuration.
    pub rest_port: Option<i32>,
    /// The port of its own gNMI server.
    pub gnmi_port: Option<i32>,
    /// Mutual TLS, without which credentials reach the pods in the clear.
    pub tls: Option<ClusterTls>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterTls {
    /// A cert-manager Issuer, or else a Secret with a CA's `tls.crt` and `tls.key`.
    pub issuer_ref: String,
    /// A ConfigMap whose `ca.crt` is trusted.
    pub bundle_ref: Option<String>,
    /// Takes certificates from cert-manager's CSI driver.
    #[serde(rename = "useCSIDriver")]
    pub use_csi_driver: bool,
}

impl ClusterTls {
    pub fn bundle(&self) -> Option<&str> {
        self.bundle_ref.as_deref().filter(|name| !name.is_empty())
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct GrpcTunnelConfig {
    /// The pods' port, and the Service's.
    pub port: i32,
    /// With a bundleRef, targets must show a certificate.
    pub tls: Option<ClusterTls>,
    /// Its Service.
    pub service: Option<ServiceConfig>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServiceConfig {
    /// Its type.
    #[serde(rename = "type")]
    pub type_: Option<ServiceType>,
    /// More labels.
    pub labels: Labels,
    /// More annotations.
    pub annotations: Labels,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum ServiceType {
    ClusterIP,
    NodePort,
    LoadBalancer,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TargetDistribution {
    /// The most targets that a pod takes; 0 sets no limit.
    pub pod_capacity: Option<i64>,
}

impl ClusterSpec {
    pub fn replicas(&self) -> usize {
        self.replicas.unwrap_or(1).max(1) as usize
    }

    pub fn rest_port(&self) -> i32 {
        self.api.as_ref().and_then(|api| api.rest_port).unwrap_or(7890)
    }

    pub fn gnmi_port(&self) -> Option<i32> {
        self.api.as_ref()?.gnmi_port.filter(|port| *port != 0)
    }

    pub fn pod_capacity(&self) -> Option<usize> {
        let capacity = self.target_distribution.as_ref()?.pod_capacity?;
        capacity.try_into().ok().filter(|capacity| *capacity > 0)
    }
}

/// The observed state of a Cluster.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterStatus {
    /// The pods that answer.
    pub ready_replicas: i32,
    /// What picks its pods.
    pub selector: String,
    /// Its enabled Pipelines.
    pub pipelines_count: i32,
    /// The targets that they collect.
    pub targets_count: i32,
    /// Those that no pod has room for.
    pub unassigned_targets: i32,
    /// Subscriptions, once for each Pipeline.
    pub subscriptions_count: i32,
    /// The same, of inputs.
    pub inputs_count: i32,
    /// The same, of outputs.
    pub outputs_count: i32,
    /// Ready, ConfigApplied, CapacityExhausted and, with TLS, CertificatesReady.
    #[serde(default)]
    pub conditions: Conditions,
}

/// The reasons of a Cluster's conditions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum ClusterReason {
    ClusterReady,
    ClusterPartiallyReady,
    ClusterNotReady,
    ClusterInvalid,
    Progressing,
    ConfigurationApplied,
    ConfigurationFailed,
    CertificatesIssued,
    CertificatesPending,
    SufficientCapacity,
    InsufficientCapacity,
}
