//! The objects that an instance owns.

use std::sync::Arc;

use farside_api::{Object, ObjectRef};
use farside_cluster::{Cluster, Observer};
use serde_json::{Value, json};

use crate::MANAGER;
use crate::standing::Short;

/// The label that names the instance.
pub(crate) const INSTANCE: &str = "farside.dev/instance";
/// On a Component and its HelmRelease, the fingerprint of the spec that the instance gave it.
pub(crate) const DIGEST: &str = "farside.dev/digest";
/// On a HelmRelease, the parts that it depends on, which outlast it.
pub(crate) const NEEDS: &str = "farside.dev/depends-on";

/// That of a Component and of its HelmRelease.
pub(crate) fn part_name(instance: &str, part: &str) -> String {
    format!("{instance}.{part}")
}

/// Makes an object, or gives it this whole spec, so that nothing which a person has added stays.
pub(crate) async fn put(
    cluster: &Arc<Cluster>,
    observer: &Observer,
    manifest: Value,
) -> Result<Arc<Object>, Short> {
    let name = ObjectRef::of_manifest(&manifest);
    let is_so = |found: &Object| {
        found.body["spec"] == manifest["spec"]
            && found.includes(&json!({"metadata": manifest["metadata"]}))
            && !found.is_deleting()
    };
    if let Some(found) = observer.get(cluster, &name).await?.filter(|found| is_so(found)) {
        return Ok(found);
    }
    let Some(found) = cluster.get(&name).await? else {
        let object =
            Object::from_value(manifest).map_err(|error| Short::Failed(error.to_string()))?;
        return Ok(cluster.create(&object).await?.into());
    };
    let is_owned =
        json!(found.metadata.owner_references) == manifest["metadata"]["ownerReferences"];
    if !is_owned && found.label(INSTANCE) != manifest["metadata"]["labels"][INSTANCE].as_str() {
        return Err(Short::Failed(format!(
            "{name} belongs to something else; delete it, or name the instance otherwise"
        )));
    }
    if found.is_deleting() {
        return Err(Short::Waiting(format!("waiting for the old {name} to go")));
    }
    if is_so(&found) {
        return Ok(found.into());
    }
    // In one request, so that no one sees a spec with another's digest.
    let mut metadata = json!(found.metadata);
    farside_manifest::merge_values(&mut metadata, manifest["metadata"].clone());
    let add = |path: String, value: &Value| json!({"op": "add", "path": path, "value": value});
    let parts = ["labels", "annotations", "ownerReferences"]
        .into_iter()
        .filter(|part| !metadata[part].is_null());
    let patch = parts
        .map(|part| add(format!("/metadata/{part}"), &metadata[part]))
        .chain([add("/spec".into(), &manifest["spec"])]);
    Ok(cluster.patch(MANAGER, &name, patch.collect()).await?.into())
}
