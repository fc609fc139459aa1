//! The rules of a hub's backup and restore: which objects are left out, and in what form and order
//! the rest are created on a new cluster.

use std::collections::{HashMap, HashSet};

use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use serde_json::{Value, json};

use crate::restored::{ORIGIN, UNCONFIRMED};
use crate::rollout::DecodedRollout;
use crate::site::{Mode, SiteSpec};
use crate::{DecodeError, Object, ObjectRef, kinds};

/// The uids of restored objects, by the uids that they had in the backup.
pub type NewUids = HashMap<String, String>;

/// Whether a Secret or ConfigMap belongs to this cluster or installation. The next makes its own.
pub fn is_cluster_specific(object: &Object, system_namespace: &str) -> bool {
    let secret_type = object.parse::<Secret>().ok().and_then(|secret| secret.type_);
    secret_type.as_deref() == Some("kubernetes.io/service-account-token")
        || object.name() == "kube-root-ca.crt"
        || object.namespace() == "kube-system"
        || (object.namespace() == system_namespace
            && (object.name().starts_with("farside-") || object.label("owner") == Some("helm")))
}

/// Namespaces first, then each object after its owners, and then `last`, which shows that all is
/// there. The objects of one batch can be created at once.
pub fn restore_batches<'a>(objects: &'a [Object], last: &ObjectRef) -> Vec<Vec<&'a Object>> {
    let mut pending = Vec::from_iter(objects);
    let mut batches = Vec::new();
    while !pending.is_empty() {
        let pending_uids: HashSet<_> = pending.iter().map(|object| object.uid()).collect();
        let rank = |object: &Object| {
            let mut owners = object.metadata.owner_references.iter().flatten();
            match object.object_ref() {
                name if name.kind == kinds::NAMESPACE => 0,
                name if name == *last => 3,
                _ if owners.any(|owner| pending_uids.contains(owner.uid.as_str())) => 2,
                _ => 1,
            }
        };
        let lowest = pending.iter().map(|object| rank(object)).min();
        batches.push(pending.extract_if(.., |object| Some(rank(object)) == lowest).collect());
    }
    batches
}

/// What to create in place of a saved object.
pub fn object_to_create(saved: &Object, uids: &NewUids) -> Result<Object, DecodeError> {
    let mut new = saved.clone();
    let metadata = &mut new.metadata;
    (metadata.uid, metadata.resource_version, metadata.generation) = Default::default();
    (metadata.creation_timestamp, metadata.managed_fields) = Default::default();
    let owners = metadata.owner_references.get_or_insert_default();
    owners.retain_mut(|owner| uids.get(&owner.uid).map(|uid| owner.uid.clone_from(uid)).is_some());
    let kind = saved.gvk();
    let annotations = metadata.annotations.get_or_insert_default();
    if [kinds::SITE, kinds::APP_SET, kinds::ROLLOUT].contains(&kind) {
        annotations.insert(ORIGIN.into(), json!(saved.origin()).to_string());
    }
    if kind == kinds::HELM_RELEASE
        || (kind == kinds::SITE && saved.spec::<SiteSpec>()?.mode == Mode::Managed)
    {
        annotations.insert(UNCONFIRMED.into(), "true".into());
    }
    // An old request to restore etcd must not be carried out again.
    if let Some(spec) = new.body["spec"].as_object_mut().filter(|_| kind == kinds::SITE) {
        spec.remove("restore");
    }
    if kind == kinds::ROLLOUT
        && DecodedRollout::from_object(saved).is_some_and(|rollout| rollout.is_progressing())
    {
        new.body["spec"]["paused"] = true.into();
    }
    // Its source may name an old revision, and nothing at the site says which is later.
    if kind == kinds::KUSTOMIZATION {
        new.body["spec"]["suspend"] = true.into();
    }
    if let Some(fields) = new.body.as_object_mut() {
        fields.retain(|key, value| key != "status" && !value.is_null());
    }
    Ok(new)
}

/// The saved status, of whatever kind, unless a controller has already written one on `live`.
pub fn status_to_restore(saved: &Object, live: &Object) -> Option<Value> {
    // Flux's CRDs default it to -1.
    let is_unwritten = live.at("/status").is_none_or(|status| status["observedGeneration"] == -1);
    let mut status = saved.at("/status").filter(|_| is_unwritten)?.clone();
    reset_generations(&mut status, saved.generation());
    Some(status)
}

/// A new object's generation is 1. What described an older one must not pass for describing it.
fn reset_generations(status: &mut Value, generation: i64) {
    match status {
        Value::Array(items) => {
            items.iter_mut().for_each(|item| reset_generations(item, generation))
        }
        Value::Object(fields) => {
            for (key, value) in fields {
                match value.as_i64().filter(|_| key.ends_with("Generation")) {
                    Some(observed) => *value = i64::from(observed == generation).into(),
                    None => reset_generations(value, generation),
                }
            }
        }
        _ => {}
    }
}

/// Without its earlier field managers, a field that one of them stops applying would stay.
pub fn managed_fields_to_restore(saved: &Object) -> Option<Vec<ManagedFieldsEntry>> {
    let mut entries = saved.metadata.managed_fields.clone()?;
    entries.retain(|entry| entry.api_version.as_ref() == Some(&saved.api_version));
    let is_applied = entries.iter().any(|entry| entry.operation.as_deref() == Some("Apply"));
    (is_applied && saved.gvk() != kinds::NAMESPACE).then_some(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(kind: crate::Kind, name: &str, mut body: Value) -> Object {
        body["metadata"]["uid"] = name.into();
        Object::from_value(ObjectRef::new(kind, "", name).manifest(body)).unwrap()
    }

    #[test]
    fn owners_are_restored_before_their_dependents() {
        let ca = object(kinds::SECRET, "ca", json!({}));
        let site = object(kinds::SITE, "site", json!({}));
        let owned = json!({"metadata": {"ownerReferences": [site.owner_reference()]}});
        let namespace = object(kinds::NAMESPACE, "ns", json!({}));
        let objects = [ca, object(kinds::SECRET, "key", owned), site, namespace];
        let batches = restore_batches(&objects, &objects[0].object_ref());
        let firsts = Vec::from_iter(batches.iter().map(|batch| batch[0].name()));
        assert_eq!(firsts, ["ns", "site", "key", "ca"]);
    }

    #[test]
    fn a_restored_object_repeats_nothing() {
        let restore = json!({"snapshot": crate::Digest::sha256(b""), "id": "1"});
        for (kind, spec, expected) in [
            (kinds::SITE, json!({"restore": restore}), json!({})),
            (kinds::KUSTOMIZATION, json!({}), json!({"suspend": true})),
        ] {
            let saved = object(kind, "a", json!({"spec": spec, "status": {}}));
            let new = object_to_create(&saved, &NewUids::new()).unwrap();
            assert_eq!(new.body, json!({"spec": expected}));
        }
    }
}
