//! Product: one version of something that has many components, described as data.

mod check;
mod instance;

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::check::{Check, CheckScope, Probe, Severity};
pub use self::instance::*;
use crate::GoDuration;
use crate::flux::{any_map, any_maps};

/// What a product is made of, and what it needs.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "farside.dev",
    version = "v1alpha1",
    kind = "Product",
    doc = "One version of a product that has many components. It cannot be changed.",
    printcolumn = r#"{"name":"Product","type":"string","jsonPath":".spec.name"}"#,
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".spec.version"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct ProductSpec {
    /// The name that all its versions share.
    pub name: String,
    /// A semantic version.
    pub version: String,
    /// Its components.
    pub components: Vec<ComponentTemplate>,
    /// The CRDs that it owns.
    #[serde(default)]
    pub crds: CrdSources,
    /// CRDs that it needs and others may use, such as Gateway API's.
    #[serde(default)]
    pub shared_crds: Vec<SharedCrds>,
    /// What a cluster must have.
    #[serde(default)]
    pub checks: Vec<Check>,
    /// For each size's name, a map that expressions see as `size`.
    #[serde(default)]
    #[schemars(schema_with = "any_map")]
    pub sizes: Map<String, Value>,
    /// The size of an instance that names none.
    pub default_size: Option<String>,
    /// A JSON Schema of an instance's settings.
    #[serde(default)]
    #[schemars(schema_with = "any_map")]
    pub settings: Map<String, Value>,
    /// The labels and the taint that DPU nodes get.
    #[serde(default)]
    pub dpu: DpuNodeSpec,
}

/// One component of a product.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ComponentTemplate {
    /// Up to 28 lower-case letters, digits and dashes.
    pub name: String,
    /// What comes before `Available` in its condition; by default its name in CamelCase.
    pub title: Option<String>,
    /// Its chart.
    pub chart: ChartName,
    /// Each image as `PATH:TAG` in the instance's registry, under the name that expressions use.
    #[serde(default)]
    pub images: BTreeMap<String, String>,
    /// The components that must be available first.
    #[serde(default)]
    pub depends_on: Vec<String>,
    /// It runs on the DPU nodes, where there are any.
    #[serde(default)]
    pub data_plane: bool,
    /// CEL that says whether it is installed; by default it is.
    pub enabled: Option<String>,
    /// Fixed values for its chart.
    #[serde(default)]
    #[schemars(schema_with = "any_map")]
    pub values: Map<String, Value>,
    /// For each dotted path in its values, CEL that gives the value. A null sets nothing.
    #[serde(default)]
    pub set: BTreeMap<String, String>,
    /// How long it may take to turn healthy; 5m by default.
    pub timeout: Option<GoDuration>,
}

/// A chart in the instance's registry.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ChartName {
    /// Its name, which in an OCI registry may be a path.
    pub name: String,
    /// Its exact version.
    pub version: String,
}

/// Where CRDs come from.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CrdSources {
    /// The CRDs themselves.
    #[schemars(schema_with = "any_maps")]
    pub manifests: Vec<Value>,
    /// Charts that hold them in `crds/`, or as templates with nothing to fill in.
    pub charts: Vec<ChartName>,
}

/// CRDs that are installed if they are absent, and never changed or removed.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SharedCrds {
    /// What messages call them.
    pub name: String,
    /// The range of their versions that is accepted, such as `>=1.2 <2`.
    pub accepts: String,
    /// The annotation that gives a CRD's version; by default Gateway API's.
    pub version_annotation: Option<String>,
    /// Those to install.
    #[serde(default)]
    pub crds: CrdSources,
    /// The names of further CRDs, which someone else must install.
    #[serde(default)]
    pub requires: Vec<String>,
}

/// The labels and the taint of DPU nodes.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DpuNodeSpec {
    /// Labels, beside `farside.dev/dpu=true`.
    pub labels: BTreeMap<String, String>,
    /// The key of their NoSchedule taint; `dpu` by default.
    pub taint: Option<String>,
}

impl DpuNodeSpec {
    pub fn taint(&self) -> &str {
        self.taint.as_deref().unwrap_or("dpu")
    }
}

impl ProductSpec {
    /// The name of its object, by convention.
    pub fn object_name(&self) -> String {
        format!("{}-{}", self.name, self.version.to_lowercase().replace('+', "-"))
    }
}
