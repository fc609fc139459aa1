//! The objects that an instance owns.

use std::sync::Arc;

use farside_api::{Object, ObjectRef};
use farside_cluster::{Cluster, Observer};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde_json::{Value, json};

use crate::MANAGER;
use crate::status::{NotReadyCause, StepResult};

pub(crate) const INSTANCE_LABEL: &str = "farside.dev/instance";
/// On a Component and its HelmRelease, the fingerprint of the spec that the instance gave it.
pub(crate) const DIGEST: &str = "farside.dev/digest";
/// On a HelmRelease, the components that it depends on, which are deleted after it.
pub(crate) const DEPENDS_ON: &str = "farside.dev/depends-on";

/// The name of a Component and of its HelmRelease.
pub(crate) fn component_name(instance: &str, component: &str) -> String {
    format!("{instance}.{component}")
}

/// The metadata of an object that belongs to `instance`.
pub(crate) fn metadata(
    name: &ObjectRef,
    instance: &str,
    owner_references: Option<Vec<OwnerReference>>,
) -> ObjectMeta {
    let labels = Some([(INSTANCE_LABEL.into(), instance.into())].into());
    ObjectMeta { labels, owner_references, ..name.metadata() }
}

/// Creates an object, or replaces its whole spec, so that no field which a person added stays.
pub(crate) async fn create_or_replace(
    cluster: &Arc<Cluster>,
    observer: &Observer,
    name: &ObjectRef,
    metadata: ObjectMeta,
    spec: Value,
) -> StepResult<Arc<Object>> {
    let is_current = |found: &Object| {
        found.at("/spec") == Some(&spec)
            && found.includes(&json!({"metadata": metadata}))
            && !found.is_deleting()
    };
    if let Some(cached) = observer.get(cluster, name).await?.filter(|found| is_current(found)) {
        return Ok(cached);
    }
    let Some(found) = cluster.get(name).await? else {
        let manifest = name.manifest(json!({"metadata": metadata, "spec": spec}));
        return Ok(cluster.create(&manifest).await?.into());
    };
    let is_owned = found.metadata.owner_references == metadata.owner_references;
    let instance = metadata.labels.as_ref().and_then(|labels| labels.get(INSTANCE_LABEL));
    if !is_owned && found.label(INSTANCE_LABEL) != instance.map(String::as_str) {
        let advice = "delete it, or give the instance another name";
        return Err(NotReadyCause::Failed(format!("{name} belongs to something else; {advice}")));
    }
    if found.is_deleting() {
        return Err(NotReadyCause::Waiting(format!("waiting for the old {name} to be deleted")));
    }
    if is_current(&found) {
        return Ok(found.into());
    }
    // In one request, so that no one sees a spec with another's digest.
    let mut merged = json!(found.metadata);
    farside_manifest::merge_values(&mut merged, json!(metadata));
    let add = |path: &str, value: &Value| json!({"op": "add", "path": path, "value": value});
    let fields = ["labels", "annotations", "ownerReferences"].into_iter();
    let patch = fields
        .filter_map(|field| Some(add(&format!("/metadata/{field}"), merged.get(field)?)))
        .chain([add("/spec", &spec)]);
    Ok(cluster.json_patch(MANAGER, name, patch.collect()).await?.into())
}
