//! Nephio's kinds: NFDeployment, NFConfig and WorkloadCluster.

pub mod v1alpha1;

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::{Cause, Condition, ConditionStatus, Conditions, Kind, LabelSelector, Object, kinds};

/// A network function: the Flux objects that deliver it, and one status for them all.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "workload.nephio.org",
    version = "v1alpha2",
    kind = "NFDeployment",
    root = "NfDeployment",
    plural = "nfdeployments",
    doc = "A network function: the Flux objects that deliver it, and one status for them all.",
    namespaced,
    status = "NfDeploymentStatus",
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.nfoNfDeploymentStatus"}"#,
    printcolumn = r#"{"name":"Cluster","type":"string","jsonPath":".status.deployedCluster"}"#,
    printcolumn = r#"{"name":"Deployed-In","type":"string","jsonPath":".status.deployedNamespace"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct NfDeploymentSpec {
    /// Chooses the HelmReleases and Kustomizations, in this namespace, that make up the function.
    pub selector: Option<LabelSelector>,
    /// Objects that the function depends on. HelmReleases and Kustomizations count in its status.
    pub parameters_refs: Option<Vec<ParametersRef>>,
    /// The controller that implements the function.
    pub provider: Option<String>,
}

/// An object in the same namespace.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ParametersRef {
    /// The object's apiVersion.
    pub api_version: Option<String>,
    /// The object's kind.
    pub kind: Option<String>,
    /// The object's name.
    pub name: Option<String>,
}

impl ParametersRef {
    fn flux_kind(&self) -> Option<Kind> {
        [kinds::HELM_RELEASE, kinds::KUSTOMIZATION].into_iter().find(|kind| {
            let version = self.api_version.as_deref().unwrap_or(&kind.api_version);
            Kind::new(version, self.kind.as_deref().unwrap_or_default()).is(kind)
        })
    }
}

impl NfDeploymentSpec {
    /// The HelmReleases and Kustomizations that `parametersRefs` names.
    pub fn referenced_objects(&self) -> Vec<(Kind, &str)> {
        let refs = self.parameters_refs.iter().flatten();
        refs.filter_map(|named| {
            Some((named.flux_kind()?, named.name.as_deref().unwrap_or_default()))
        })
        .collect()
    }

    /// Whether the hub writes this function's status. Otherwise its provider does.
    pub fn is_delivered_by_flux(&self) -> bool {
        self.selector.is_some() || !self.referenced_objects().is_empty()
    }

    pub fn selects(&self, object: &Object) -> bool {
        let named = |(kind, name): &(Kind, &str)| object.gvk().is(kind) && object.name() == *name;
        self.selector.as_ref().is_some_and(|selector| selector.matches(object))
            || self.referenced_objects().iter().any(named)
    }
}

/// The observed state of a network function.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NfDeploymentStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// The WorkloadCluster that the function runs on; several are sorted and comma-separated.
    pub deployed_cluster: Option<String>,
    /// The namespace that the function runs in; several are sorted and comma-separated.
    pub deployed_namespace: Option<String>,
    /// The state of the whole function.
    pub nfo_nf_deployment_status: Option<NfState>,
    /// The kstatus conditions that the function's own controller reports at the site.
    pub local_nf_deployment_status: Option<Vec<LocalCondition>>,
    /// What the GitOps engine reports.
    pub git_ops_specific_status: Option<Vec<GitOpsStatus>>,
    /// Why the function is not ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root_cause: Option<Cause>,
    /// Ready, with Reconciling or Stalled where they apply, as kstatus reads them.
    pub conditions: Conditions,
}

// Best first, so that the greatest of several states is the state of them all.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, Display,
)]
pub enum NfState {
    Ready,
    Deploying,
    #[serde(rename = "Not Ready")]
    #[strum(to_string = "Not Ready")]
    NotReady,
    Failed,
    Stalled,
    Unknown,
    Terminating,
}

/// The reasons of an NFDeployment's conditions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, EnumString)]
pub enum NfReason {
    Ready,
    Deploying,
    NotReady,
    Failed,
    Stalled,
    Unknown,
    Terminating,
    /// The controller of a local NFDeployment does not follow kstatus, so its workloads decide.
    JudgedByWorkloads,
    /// It has no workloads either, so the conditions of that controller decide.
    JudgedByReport,
    PodsServe,
    NoPodServes,
}

impl From<NfState> for NfReason {
    fn from(state: NfState) -> Self {
        match state {
            NfState::Ready => Self::Ready,
            NfState::Deploying => Self::Deploying,
            NfState::NotReady => Self::NotReady,
            NfState::Failed => Self::Failed,
            NfState::Stalled => Self::Stalled,
            NfState::Unknown => Self::Unknown,
            NfState::Terminating => Self::Terminating,
        }
    }
}

/// A kstatus condition of a local NFDeployment. The hub adds where it came from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LocalCondition {
    #[serde(flatten)]
    pub condition: Condition,
    /// The WorkloadCluster that the local object is on.
    pub cluster: Option<String>,
    /// The local object's namespace.
    pub namespace: Option<String>,
    /// The local object's name.
    pub name: Option<String>,
    /// The local object's generation, if that has been healthy.
    pub healthy_generation: Option<i64>,
}

impl From<Condition> for LocalCondition {
    fn from(condition: Condition) -> Self {
        Self { condition, cluster: None, namespace: None, name: None, healthy_generation: None }
    }
}

/// The report of one GitOps engine.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct GitOpsStatus {
    /// The conditions of every selected Flux object.
    #[serde(default)]
    pub flux_conditions: Vec<FluxCondition>,
}

/// A condition copied from a Flux object.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FluxCondition {
    /// The object's apiVersion.
    #[serde(default)]
    pub api_version: String,
    /// The object's kind.
    #[serde(default)]
    pub kind: String,
    /// The object's name.
    #[serde(default)]
    pub name: String,
    /// The condition's type.
    #[serde(rename = "type")]
    pub type_: String,
    /// The condition's status.
    pub status: ConditionStatus,
    /// The condition's reason.
    pub reason: String,
    /// The condition's message.
    pub message: String,
    /// When the condition last changed.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub last_transition_time: Timestamp,
}

/// The settings of a network function.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "workload.nephio.org",
    version = "v1alpha1",
    kind = "NFConfig",
    root = "NfConfig",
    doc = "Settings that an NFDeployment names in parametersRefs.",
    namespaced,
    status = "EmptyStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct NfConfigSpec {
    /// Whole objects of any shape, for the function's provider to read.
    #[serde(default)]
    #[schemars(schema_with = "crate::flux::any_maps")]
    pub config_refs: Vec<serde_json::Value>,
}

/// A cluster that runs network functions. The Secret `<name>-kubeconfig` gives access to it.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "infra.nephio.org",
    version = "v1alpha1",
    kind = "WorkloadCluster",
    doc = "A cluster that runs network functions.",
    namespaced,
    status = "EmptyStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadClusterSpec {
    /// The cluster's unique name.
    pub cluster_name: Option<String>,
    /// The CNIs that the cluster has, for Nephio's package functions.
    pub cnis: Option<Vec<String>>,
    /// The master interface for secondary networks, for Nephio's package functions.
    pub master_interface: Option<String>,
}

/// Empty, as in Nephio.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct EmptyStatus {}

/// On an NFDeployment: the sites that hold its Flux objects, as `SITE[/NAMESPACE]`, comma-separated.
pub const ENGINE_SITE: &str = "farside.dev/engine-site";

/// The Secret that holds a site's kubeconfig.
pub fn kubeconfig_secret_name(cluster: &str) -> String {
    format!("{cluster}-kubeconfig")
}
