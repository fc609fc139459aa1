//! The objects and files that tests deliver.

use farside_api::{Kind, kinds};
use farside_manifest::{Tree, merge_values};
use farside_sandbox::BUSYBOX_IMAGE;
use serde_json::{Value, json};

pub fn merged(mut base: Value, over: Value) -> Value {
    merge_values(&mut base, over);
    base
}

pub fn object(kind: &Kind, name: &str, rest: Value) -> Value {
    merged(
        json!({"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": name}}),
        rest,
    )
}

pub fn tree(files: &[(&str, String)]) -> Tree {
    let mut tree = Tree::default();
    files.iter().for_each(|(path, text)| tree.insert(path, text.as_str()).unwrap());
    tree
}

pub fn chart(version: &str, files: &[(&str, String)]) -> Tree {
    let metadata = json!({"apiVersion": "v2", "name": "app", "version": version}).to_string();
    tree(&[&[("Chart.yaml", metadata)], files].concat())
}

/// A Flux object that delivers from the sources of `case` to its namespace at the site.
fn delivery(kind: &Kind, case: &str, spec: Value) -> Value {
    let site = json!({"targetNamespace": case, "kubeConfig": {"secretRef": {"name": "site-1-kubeconfig"}}, "interval": "1h"});
    object(kind, case, json!({"metadata": {"labels": {"case": case}}, "spec": merged(site, spec)}))
}

pub fn kustomization(case: &str, spec: Value) -> Value {
    let base = json!({"sourceRef": {"kind": "GitRepository", "name": case}, "prune": true});
    delivery(&kinds::KUSTOMIZATION, case, merged(base, spec))
}

pub fn release(case: &str, spec: Value) -> Value {
    let chart =
        json!({"spec": {"chart": "app", "sourceRef": {"kind": "HelmRepository", "name": case}}});
    delivery(&kinds::HELM_RELEASE, case, merged(json!({"chart": chart, "releaseName": case}), spec))
}

pub fn named(name: &str, manifest: Value) -> Value {
    merged(manifest, json!({"metadata": {"name": name}}))
}

pub fn function(case: &str) -> Value {
    object(
        &kinds::NF_DEPLOYMENT,
        case,
        json!({"spec": {"selector": {"matchLabels": {"case": case}}}}),
    )
}

pub fn config_map(name: &str, value: &str) -> String {
    object(&kinds::CONFIG_MAP, name, json!({"data": {"key": value}})).to_string()
}

fn pod(container: Value, rest: Value) -> Value {
    let container = merged(json!({"name": "main", "image": BUSYBOX_IMAGE}), container);
    merged(json!({"terminationGracePeriodSeconds": 0, "containers": [container]}), rest)
}

/// One pod that sleeps, unless `container` says otherwise.
pub fn deployment(name: &str, container: Value) -> String {
    let template =
        json!({"metadata": {"labels": {"app": name}}, "spec": pod(container, json!({}))});
    let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": template});
    object(&kinds::DEPLOYMENT, name, json!({"spec": spec})).to_string()
}

/// What tells Farside that Flux is deployed. It has no pod.
pub fn flux_controller() -> Value {
    merged(
        deployment("helm-controller", json!({})).parse().unwrap(),
        json!({"metadata": {"labels": {"app.kubernetes.io/part-of": "flux"}}, "spec": {"replicas": 0}}),
    )
}

/// A container that cannot start until the ConfigMap `gate` exists.
pub fn gated() -> Value {
    json!({"envFrom": [{"configMapRef": {"name": "gate"}}]})
}

pub const NO_IMAGE: &str = "localhost/never-pushed:1";

pub fn unpullable() -> Value {
    json!({"image": NO_IMAGE})
}

/// A Job that ends at once, unless `container` says otherwise; a Helm hook if `hook` is given.
pub fn job(name: &str, hook: Option<&str>, container: Value) -> String {
    let spec =
        pod(merged(json!({"command": ["true"]}), container), json!({"restartPolicy": "Never"}));
    let annotations = hook.map_or(json!({}), |hook| json!({"helm.sh/hook": hook}));
    let rest = json!({"metadata": {"annotations": annotations}, "spec": {"backoffLimit": 0, "template": {"spec": spec}}});
    object(&kinds::JOB, name, rest).to_string()
}

/// The CRD of a namespaced kind that takes any fields.
pub fn definition(group: &str, kind: &str) -> String {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]});
    object(&kinds::CRD, &format!("{plural}.{group}"), json!({"spec": spec})).to_string()
}
