//! Reading objects: whole specs, which are checked, and views of the few fields that are needed.

use std::collections::BTreeMap;

use farside_api::gnmic::ClusterSpec;
use farside_api::{Object, Result, is_dns_label, permanent, views};
use farside_cluster::data_value;
use k8s_openapi::api::core::v1::{ContainerPort, Volume, VolumeMount};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) const MAX_PODS: usize = 1000;

/// The spec, unless it has a field that `T` lacks.
pub(crate) fn strict_spec<T: DeserializeOwned>(object: &Object) -> Result<T> {
    let (spec, unknown) = object.spec_and_unknown_fields()?;
    match unknown.is_empty() {
        true => Ok(spec),
        false => Err(permanent!("a {} has no {}", object.kind, unknown.join(", "))),
    }
}

pub(crate) fn cluster_spec(cluster: &Object) -> Result<ClusterSpec> {
    let spec: ClusterSpec = strict_spec(cluster)?;
    // A StatefulSet puts 11 more characters after its name, in a label.
    if !is_dns_label(cluster.name()) || cluster.name().len() > 46 {
        return Err(permanent!(
            "its name must have up to 46 lower-case letters, digits and dashes"
        ));
    }
    match (1..=MAX_PODS as i32).contains(&spec.replicas.unwrap_or(1)) {
        true => Ok(spec),
        false => Err(permanent!("spec.replicas must be from 1 to {MAX_PODS}")),
    }
}

/// One key of a Secret or a ConfigMap.
pub(crate) fn data_text(object: &Object, key: &str) -> Result<String> {
    let text = data_value(object, key).and_then(|bytes| String::from_utf8(bytes).ok());
    text.filter(|text| !text.is_empty()).ok_or(permanent!("{} has no {key}", object.object_ref()))
}

views! {
    /// What says whether a Cluster runs a Pipeline, even if the rest of its spec is invalid.
    pub(crate) struct PipelineSpecView { pub cluster_ref: String, enabled: Option<Value> }
    pub(crate) struct TargetStatusView {
        pub cluster_states: BTreeMap<String, Option<ClusterStateView>>,
    }
    pub(crate) struct ClusterStateView { pub pod: String }
    pub(crate) struct PodSpecView { pub containers: Vec<ContainerView>, pub volumes: Vec<Volume> }
    pub(crate) struct ContainerView {
        pub ports: Vec<ContainerPort>,
        pub volume_mounts: Vec<VolumeMount>,
    }
    pub(crate) struct PodStatusView {
        pub phase: String,
        #[serde(rename = "podIP")]
        pub pod_ip: String,
    }
}

impl PipelineSpecView {
    /// A value that is not a boolean counts, so that it is reported.
    pub fn is_enabled(&self) -> bool {
        self.enabled.as_ref().is_some_and(|enabled| *enabled != false)
    }
}
