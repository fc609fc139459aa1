//! Labels and taints that keep the data plane on DPU nodes, and everything else off them.

use std::collections::BTreeSet;

use farside_api::kinds::{DAEMON_SET, DEPLOYMENT, JOB, STATEFUL_SET};
use farside_api::product::DpuNodeSpec;
use farside_api::{Kind, Object, ObjectRef};
use k8s_openapi::api::core::v1::{NodeSpec, Taint};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The label of a DPU node. A person may set it too.
pub(crate) const DPU_LABEL: &str = "farside.dev/dpu";
/// The annotation that holds version 1 of [`AddedKeys`].
const ADDED: &str = "farside.dev/marks-v1";

/// The keys of the labels and taints that we added to a node.
#[derive(Default, Serialize, Deserialize)]
struct AddedKeys {
    labels: BTreeSet<String>,
    taints: BTreeSet<String>,
}

fn added(node: &Object) -> Option<AddedKeys> {
    serde_json::from_str(node.annotation(ADDED)?).ok()
}

/// Taints are one list, so the patch applies only to the node as it was read.
fn patch(node: &Object, labels: Value, taints: Vec<Taint>, added: Option<AddedKeys>) -> Value {
    let annotations = json!({ADDED: added.map(|added| json!(added).to_string())});
    let metadata = json!({"resourceVersion": node.metadata.resource_version, "labels": labels, "annotations": annotations});
    json!({"metadata": metadata, "spec": {"taints": taints}})
}

/// A patch that adds the labels and the taint that a DPU node lacks. It overwrites no label.
pub(crate) fn mark_patch(node: &Object, spec: &DpuNodeSpec, needs_taint: bool) -> Option<Value> {
    let mut added = added(node).unwrap_or_default();
    let mut taints = node.spec::<NodeSpec>().ok()?.taints.unwrap_or_default();
    let mut labels = spec.labels.clone();
    labels.insert(DPU_LABEL.into(), "true".into());
    labels.retain(|key, _| node.label(key).is_none());
    added.labels.extend(labels.keys().cloned());
    let key = spec.taint().to_owned();
    if needs_taint && !taints.iter().any(|taint| taint.key == key) {
        added.taints.insert(key.clone());
        let value = Some("true".into());
        taints.push(Taint { key, value, effect: "NoSchedule".into(), time_added: None });
    } else if labels.is_empty() {
        return None;
    }
    Some(patch(node, json!(labels), taints, Some(added)))
}

/// A patch that removes what [`mark_patch`] added.
pub(crate) fn unmark_patch(node: &Object) -> Option<Value> {
    let added = added(node)?;
    let mut taints = node.spec::<NodeSpec>().ok()?.taints.unwrap_or_default();
    taints.retain(|taint| !added.taints.contains(&taint.key));
    let is_ours = |key: &String| key != DPU_LABEL || node.label(DPU_LABEL) == Some("true");
    let labels = added.labels.into_iter().filter(is_ours).map(|key| (key, Value::Null)).collect();
    Some(patch(node, labels, taints, None))
}

/// Moves any chart's pods to the DPU nodes. Tolerations have no merge key, so this replaces them.
pub(crate) fn post_renderers(taint: &str) -> Value {
    let pod = json!({"nodeSelector": {DPU_LABEL: "true"}, "tolerations": [{"key": taint, "operator": "Exists"}]});
    let patch_for = |kind: Kind| {
        let patch = ObjectRef::new(kind.clone(), "", "any")
            .manifest(json!({"spec": {"template": {"spec": pod}}}));
        json!({"target": {"group": kind.group(), "kind": kind.name}, "patch": patch.to_string()})
    };
    let patches = [DEPLOYMENT, STATEFUL_SET, DAEMON_SET, JOB].map(patch_for);
    json!([{"kustomize": {"patches": patches}}])
}
