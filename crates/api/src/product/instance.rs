//! ProductInstance, and the Components that it becomes.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use strum::{Display, EnumString};

use super::ChartName;
use crate::flux::{LocalRef, any_map};
use crate::{Conditions, GoDuration};

pub const ACCEPTED: &str = "Accepted";
pub const RECONCILED: &str = "Reconciled";
pub const AVAILABLE: &str = "Available";

/// The reasons of the conditions of a ProductInstance and of a Component, apart from discovery's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, EnumString)]
pub enum ProductReason {
    Accepted,
    Reconciled,
    Available,
    /// Not available yet.
    Pending,
    /// Not reconciled yet.
    Waiting,
    /// Not ready yet.
    Progressing,
    Failed,
}

/// The reasons of a ProductInstance's `EnvDiscovery…` conditions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, EnumString)]
pub enum DiscoveryReason {
    EnvDiscoveryDisabled,
    EnvDiscoveryRunning,
    EnvDiscoverySucceeded,
    EnvDiscoveryFailed,
}

/// What to install, from where, and how.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "farside.dev",
    version = "v1alpha1",
    kind = "ProductInstance",
    doc = "One version of a Product, installed in this namespace by `farside operator`.",
    namespaced,
    status = "ProductInstanceStatus",
    printcolumn = r#"{"name":"Product","type":"string","jsonPath":".spec.product"}"#,
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.version"}"#,
    printcolumn = r#"{"name":"Available","type":"string","jsonPath":".status.conditions[?(@.type==\"Available\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Available\")].message"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct ProductInstanceSpec {
    /// The Product's `spec.name`.
    pub product: String,
    /// Its version. One that the cluster lacks is pulled from the registry.
    pub version: String,
    /// Where its charts and images are.
    pub registry: ProductRegistry,
    /// One of the Product's sizes.
    pub size: Option<String>,
    /// Its settings, as the Product's schema describes them. Do not put secrets here.
    #[serde(default)]
    #[schemars(schema_with = "any_map")]
    pub settings: Map<String, Value>,
    /// How the cluster is checked.
    #[serde(default)]
    pub discovery: DiscoverySpec,
    /// If true, wait for a DPU node. If false, treat every node as a host. By default, any DPU nodes that are found are used.
    pub dpu: Option<bool>,
    /// Deleting it also deletes the product's custom resources and CRDs.
    #[serde(default)]
    pub full_cleanup: bool,
    /// The ServiceAccount that its charts are installed as.
    pub service_account_name: Option<String>,
}

/// Where a product's charts and images are.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProductRegistry {
    /// `oci://HOST[/PATH]`, or a Helm repository's address.
    pub url: String,
    /// What comes before each image's path; by default an OCI registry's own host and path.
    pub images: Option<String>,
    /// A Secret with the login for charts, a `ca.crt`, or both.
    pub secret_ref: Option<LocalRef>,
    /// Reaches an OCI registry over plain HTTP.
    #[serde(default)]
    pub insecure: bool,
    /// Image pull Secrets, which the Product's expressions can pass to its charts.
    #[serde(default)]
    pub image_pull_secrets: Vec<LocalRef>,
    /// An image pull policy, which the Product's expressions can pass to its charts.
    pub image_pull_policy: Option<PullPolicy>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

/// How the cluster is checked.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DiscoverySpec {
    /// If false, no check runs.
    pub enabled: Option<bool>,
    /// If false, installation continues when a check fails.
    pub halt_on_fail: Option<bool>,
    /// The names of checks to leave out.
    pub skip: Vec<String>,
    /// The time between runs, at least 1s; 5m by default.
    pub interval: Option<GoDuration>,
}

/// The observed state of a ProductInstance.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ProductInstanceStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// The version that its Components have been given.
    pub version: Option<String>,
    /// Each check's worst outcome.
    pub checks: BTreeMap<String, Outcome>,
    /// What discovery found on each node.
    pub hosts: Vec<HostStatus>,
    /// The CRDs that it uses, which another instance's cleanup does not delete.
    pub crds: Vec<String>,
    /// Accepted, Reconciled and Available; each component's Available; discovery's; and those of kstatus.
    pub conditions: Conditions,
}

/// The outcome of a check, from best to worst.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, Display,
)]
#[strum(serialize_all = "UPPERCASE")]
#[serde(rename_all = "UPPERCASE")]
pub enum Outcome {
    Skip,
    Pass,
    Warn,
    Fail,
}

/// One node.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HostStatus {
    /// Its name.
    pub name: String,
    /// It is a DPU.
    pub dpu: bool,
    /// Its interfaces that can have virtual functions.
    pub sriov: Vec<SriovInterface>,
    /// Each interface's addresses, except those of pods.
    pub addresses: BTreeMap<String, Vec<String>>,
}

/// A physical function.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SriovInterface {
    /// The interface's name.
    pub name: String,
    /// How many virtual functions it has.
    pub virtual_functions: u64,
    /// How many it can have.
    pub capacity: u64,
}

/// One enabled component of a product.
#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "farside.dev",
    version = "v1alpha1",
    kind = "Component",
    doc = "One component of a ProductInstance, which creates it and reverts any change to it.",
    namespaced,
    status = "ComponentStatus",
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".spec.chart.version"}"#,
    printcolumn = r#"{"name":"Available","type":"string","jsonPath":".status.conditions[?(@.type==\"Available\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Available\")].message"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct ComponentSpec {
    /// The component's name in the Product.
    pub name: String,
    /// What comes before `Available` in the instance's condition.
    pub title: String,
    /// Its chart.
    pub chart: ChartName,
    /// The chart's values.
    #[schemars(schema_with = "any_map")]
    pub values: Map<String, Value>,
    /// The enabled components that must be available first.
    pub depends_on: Vec<String>,
    /// It belongs to the data plane.
    pub data_plane: bool,
    /// If it runs only on DPU nodes, the key of their taint.
    pub dpu_taint: Option<String>,
    /// How long it may take to turn healthy.
    pub timeout: Option<GoDuration>,
    /// The ServiceAccount that its chart is installed as.
    pub service_account_name: Option<String>,
}

/// The observed state of a Component.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ComponentStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// Accepted, Reconciled and Available, and those of kstatus.
    pub conditions: Conditions,
}
