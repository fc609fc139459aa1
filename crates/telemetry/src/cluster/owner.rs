//! Writing the objects that a Cluster owns, and only when there is something to write.

use std::collections::HashMap;
use std::sync::Arc;

use farside_api::gnmic::ClusterSpec;
use farside_api::{Kind, Object, ObjectRef, fingerprint};
use farside_cluster::{Cluster, Observer};
use serde_json::{Value, json};

use crate::MANAGER;
use crate::names::{CLUSTER_LABEL, Names};

/// The fingerprint of what was written, and the object's version after that.
pub(super) type Written = (String, Option<String>);

pub(super) struct Owner<'a> {
    pub api: &'a Arc<Cluster>,
    pub observer: &'a Observer,
    pub cluster: &'a Object,
    pub spec: &'a ClusterSpec,
    pub names: &'a Names<'a>,
    pub written: &'a mut HashMap<ObjectRef, Written>,
}

fn version(object: &Object) -> Option<String> {
    object
        .metadata
        .generation
        .map(|own| format!("{} {own}", object.uid()))
        .or(object.metadata.resource_version.clone())
}

impl Owner<'_> {
    pub fn near(&self, kind: Kind, name: &str) -> ObjectRef {
        ObjectRef::new(kind, self.names.namespace, name)
    }

    pub async fn get(&self, name: &ObjectRef) -> Result<Option<Arc<Object>>, String> {
        self.observer.get(self.api, name).await.map_err(|error| error.to_string())
    }

    pub async fn need(&self, kind: Kind, name: &str) -> Result<Arc<Object>, String> {
        let name = self.near(kind, name);
        self.get(&name).await?.ok_or_else(|| format!("{name} does not exist"))
    }

    /// By server-side apply, or with `patch` by that JSON patch, which leaves nothing of an older form.
    pub async fn put_by(
        &mut self,
        mut manifest: Value,
        patch: Option<Value>,
    ) -> Result<(), String> {
        let name = ObjectRef::of_manifest(&manifest);
        self.names
            .labels()
            .into_iter()
            .for_each(|(key, value)| manifest["metadata"]["labels"][key] = value.into());
        manifest["metadata"]["ownerReferences"] = self.cluster.as_owner();
        let (found, digest) = (self.get(&name).await?, fingerprint(&json!([manifest, patch])));
        match &found {
            Some(found) if found.label(CLUSTER_LABEL) != Some(self.names.cluster) => {
                return Err(format!(
                    "{name} belongs to something else; delete it, or name the Cluster otherwise"
                ));
            }
            Some(found) if self.written.get(&name) == Some(&(digest.clone(), version(found))) => {
                return Ok(());
            }
            _ => {}
        }
        let written = match patch.filter(|_| found.is_some()) {
            Some(patch) => self.api.patch(MANAGER, &name, patch).await,
            None => self.api.apply(MANAGER, &manifest).await,
        };
        let written = written.map_err(|error| format!("{name}: {error}"))?;
        self.written.insert(name, (digest, version(&written)));
        Ok(())
    }

    pub async fn put(&mut self, manifest: Value) -> Result<(), String> {
        self.put_by(manifest, None).await
    }

    /// Deletes the rest of a kind.
    pub async fn prune(&mut self, kind: &Kind, kept: &[String]) -> Result<(), String> {
        let all = self
            .observer
            .list(self.api, kind, self.names.namespace, CLUSTER_LABEL)
            .await
            .map_err(|error| error.to_string())?;
        for own in all.iter().filter(|own| {
            own.is_owned_by(self.cluster)
                && !own.is_deleting()
                && !kept.iter().any(|name| name == own.name())
        }) {
            self.api.delete(&own.reference()).await.map_err(|error| error.to_string())?;
            self.written.remove(&own.reference());
        }
        Ok(())
    }
}
