//! Keeping the data plane to DPU nodes, and all else off them.

use std::collections::BTreeSet;

use farside_api::Object;
use farside_api::product::DpuMarks;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The label of a DPU node. A person may set it too.
pub(crate) const DPU: &str = "farside.dev/dpu";
/// The annotation that says which of a node's marks are ours, in version 1 of [`Added`].
const ADDED: &str = "farside.dev/marks-v1";

#[derive(Default, Serialize, Deserialize)]
struct Added {
    labels: BTreeSet<String>,
    taints: BTreeSet<String>,
}

fn added(node: &Object) -> Option<Added> {
    serde_json::from_str(node.annotation(ADDED)?).ok()
}

/// Taints are one list, so a patch holds only for the node as it was read.
fn patch(node: &Object, labels: Value, taints: Vec<Value>, added: Option<Added>) -> Value {
    let annotations = json!({ADDED: added.map(|added| json!(added).to_string())});
    let metadata = json!({"resourceVersion": node.metadata.resource_version, "labels": labels, "annotations": annotations});
    json!({"metadata": metadata, "spec": {"taints": taints}})
}

/// A patch that gives a DPU node the marks that it lacks. A label with another value stays.
pub(crate) fn mark(node: &Object, marks: &DpuMarks, is_tainted: bool) -> Option<Value> {
    let (mut added, mut labels, mut taints) =
        (added(node).unwrap_or_default(), json!({}), node.items("/spec/taints").to_vec());
    let wanted = marks.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    for (key, value) in wanted.chain([(DPU, "true")]).filter(|(key, _)| node.label(key).is_none()) {
        labels[key] = value.into();
        added.labels.insert(key.into());
    }
    if is_tainted && !taints.iter().any(|taint| taint["key"] == marks.taint()) {
        taints.push(json!({"key": marks.taint(), "value": "true", "effect": "NoSchedule"}));
        added.taints.insert(marks.taint().into());
    } else if labels == json!({}) {
        return None;
    }
    Some(patch(node, labels, taints, Some(added)))
}

/// A patch that takes away what `mark` added.
pub(crate) fn unmark(node: &Object) -> Option<Value> {
    let Added { labels, taints } = added(node)?;
    let stays = |taint: &&Value| !taints.iter().any(|key| taint["key"] == **key);
    let is_ours = |key: &String| key != DPU || node.label(DPU) == Some("true");
    let labels = labels.into_iter().filter(is_ours).map(|key| (key, Value::Null)).collect();
    Some(patch(
        node,
        labels,
        node.items("/spec/taints").iter().filter(stays).cloned().collect(),
        None,
    ))
}

/// Steers any chart's pods, whatever values it takes. Tolerations have no merge key, so this replaces them.
pub(crate) fn post_renderers(taint: &str) -> Value {
    let pod = json!({"nodeSelector": {DPU: "true"}, "tolerations": [{"key": taint, "operator": "Exists"}]});
    let step = |kind: farside_api::Kind| {
        let patch = farside_api::ObjectRef::new(kind.clone(), "", "any")
            .manifest(json!({"spec": {"template": {"spec": pod}}}));
        json!({"target": {"group": kind.group(), "kind": kind.name}, "patch": patch.to_string()})
    };
    use farside_api::kinds::{DAEMON_SET, DEPLOYMENT, JOB, STATEFUL_SET};
    json!([{"kustomize": {"patches": ([DEPLOYMENT, STATEFUL_SET, DAEMON_SET, JOB].map(step))}}])
}
