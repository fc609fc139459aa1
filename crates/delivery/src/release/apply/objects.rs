//! Applying a revision's objects, and deleting those that only the revision before it had.

use std::collections::HashSet;

use farside_api::{Error, MANAGED_BY, Object, ObjectRef, Result, kinds, permanent, transient};
use farside_cluster::{Cluster, ClusterError};
use futures::future::join_all;
use serde_json::Value;

use super::RevisionApplier;
use crate::release::helm::MANAGER;
use crate::release::outage::request_error;
use crate::release::ownership::{self, RELEASE_NAME, RELEASE_NAMESPACE};
use crate::wait::HealthTarget;

/// Objects of one kind are applied together. Helm has sorted the kinds.
const BATCH_SIZE: usize = 8;
const ERRORS_SHOWN: usize = 3;

/// Makes a rendered manifest what Helm sends.
pub(super) async fn prepare(cluster: &Cluster, manifest: &mut Value) -> Result<()> {
    let name = ObjectRef::from_manifest(manifest);
    if name.name.is_empty() {
        let kind = &name.kind.name;
        return Err(permanent!("a {kind} has no name, which server-side apply needs; give it one"));
    }
    let is_namespaced = match cluster.is_namespaced(&name.kind).await {
        Ok(is_namespaced) => is_namespaced,
        Err(error) => return Err(request_error(format_args!("cannot apply {name}"), error)),
    };
    if let (false, Some(metadata)) = (is_namespaced, manifest["metadata"].as_object_mut()) {
        metadata.remove("namespace");
    }
    Ok(())
}

pub(super) fn apply_error(name: &ObjectRef, error: ClusterError) -> Error {
    match error {
        // The API server quotes the values that it finds fault with.
        ClusterError::Refused { code: code @ (400 | 500), .. } if name.kind.is(&kinds::SECRET) => {
            transient!("cannot apply {name}: it is invalid (HTTP {code}); check its template")
        }
        _ => request_error(format_args!("cannot apply {name}"), error),
    }
}

fn set_metadata(manifest: &mut Value, field: &str, entries: &[(&str, &str)]) {
    let map = &mut manifest["metadata"][field];
    let mut merged = map.as_object().cloned().unwrap_or_default();
    merged.values_mut().filter(|value| value.is_null()).for_each(|value| *value = "".into());
    merged.extend(entries.iter().map(|(key, value)| (key.to_string(), Value::from(*value))));
    *map = merged.into();
}

impl RevisionApplier<'_> {
    /// The revision's manifests, marked as this release's. Of one that repeats, the last counts.
    pub(super) async fn owned_manifests(&self) -> Result<Vec<Value>> {
        let address = self.helm.address;
        let owner = [(RELEASE_NAME, &*address.name), (RELEASE_NAMESPACE, &*address.namespace)];
        let mut seen = HashSet::new();
        let mut manifests = Vec::new();
        for mut manifest in self.release.all_manifests()?.into_iter().rev() {
            prepare(self.helm.cluster, &mut manifest).await?;
            set_metadata(&mut manifest, "labels", &[(MANAGED_BY, "Helm")]);
            set_metadata(&mut manifest, "annotations", &owner);
            if seen.insert(ObjectRef::from_manifest(&manifest)) {
                manifests.push(manifest);
            }
        }
        manifests.reverse();
        Ok(manifests)
    }

    /// `earlier` is what the revision before had, in an upgrade. As in Helm, an object that is
    /// refused does not keep the others back, unless an upgrade was to create it.
    pub(super) async fn apply_and_prune(
        &self,
        manifests: Vec<Value>,
        earlier: Option<Vec<ObjectRef>>,
    ) -> Result<Vec<HealthTarget>> {
        let cluster = self.helm.cluster;
        let earlier = match earlier {
            Some(earlier) => Some(
                ownership::scoped(cluster, earlier)
                    .await
                    .map_err(|error| request_error("cannot read the cluster's kinds", error))?,
            ),
            None => None,
        };
        let is_new = |name: &ObjectRef| {
            earlier.as_ref().is_some_and(|all| !all.iter().any(|old| old.is(name)))
        };
        let mut applied = Vec::new();
        let mut errors = Vec::new();
        let by_kind = manifests.chunk_by(|a, b| a["kind"] == b["kind"]);
        for batch in by_kind.flat_map(|manifests| manifests.chunks(BATCH_SIZE)) {
            let results = join_all(batch.iter().map(|manifest| self.apply_one(manifest))).await;
            let mut must_stop = false;
            for (manifest, result) in batch.iter().zip(results) {
                let name = ObjectRef::from_manifest(manifest);
                match result {
                    Ok(live) => applied.push(HealthTarget::applied(manifest, live)),
                    Err(error @ ClusterError::Unreachable { .. }) => {
                        return Err(apply_error(&name, error));
                    }
                    Err(error) => {
                        must_stop |= is_new(&name);
                        errors.push(apply_error(&name, error).to_string());
                    }
                }
            }
            if must_stop {
                break;
            }
        }
        if !errors.is_empty() {
            errors.truncate(ERRORS_SHOWN);
            return Err(Error::Transient(errors.join("; ")));
        }
        for name in earlier.into_iter().flatten() {
            if !applied.iter().any(|kept| kept.name.is(&name)) {
                let deleted = self.helm.delete_dropped(&name, |_| true).await;
                deleted
                    .map_err(|error| request_error(format_args!("cannot delete {name}"), error))?;
            }
        }
        Ok(applied)
    }

    pub(super) async fn apply_one(&self, manifest: &Value) -> Result<Object, ClusterError> {
        self.helm.cluster.apply(MANAGER, manifest).await
    }
}
