//! Writing the objects that a Cluster owns, and only when there is something to write.

use std::collections::HashMap;
use std::sync::Arc;

use farside_api::gnmic::ClusterSpec;
use farside_api::{Error, Kind, Object, ObjectRef, Result, fingerprint, kinds, permanent};
use farside_cluster::{Cluster, Observer};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use crate::FIELD_MANAGER;
use crate::names::{CLUSTER_LABEL, ClusterNames};

/// The last write of an object.
#[derive(PartialEq)]
pub(super) struct Written {
    digest: String,
    version: Option<String>,
}

pub(super) struct OwnedObjects<'a> {
    pub api: &'a Arc<Cluster>,
    pub observer: &'a Observer,
    pub cluster: &'a Object,
    pub spec: &'a ClusterSpec,
    pub names: &'a ClusterNames<'a>,
    pub written: &'a mut HashMap<ObjectRef, Written>,
}

fn version(object: &Object) -> Option<String> {
    let generation = object.metadata.generation.map(|number| format!("{} {number}", object.uid()));
    generation.or(object.metadata.resource_version.clone())
}

impl OwnedObjects<'_> {
    pub async fn get(&self, name: &ObjectRef) -> Result<Option<Arc<Object>>> {
        Ok(self.observer.get(self.api, name).await?)
    }

    pub async fn require(&self, kind: Kind, name: &str) -> Result<Arc<Object>> {
        let name = self.names.object_ref(kind, name);
        self.get(&name).await?.ok_or_else(|| permanent!("{name} does not exist"))
    }

    /// By server-side apply, or with `patch` by that JSON patch, which leaves nothing of an older form.
    pub async fn write(&mut self, mut manifest: Value, patch: Option<Value>) -> Result<()> {
        let name = ObjectRef::from_manifest(&manifest);
        for (key, value) in self.names.labels() {
            manifest["metadata"]["labels"][key] = value.into();
        }
        manifest["metadata"]["ownerReferences"] = self.cluster.owner_references();
        let found = self.get(&name).await?;
        let digest = fingerprint(&json!([manifest, patch]));
        if let Some(found) = &found {
            if found.label(CLUSTER_LABEL) != Some(self.names.cluster) {
                return Err(permanent!(
                    "{name} belongs to something else; delete it, or name the Cluster otherwise"
                ));
            }
            let unchanged = Written { digest: digest.clone(), version: version(found) };
            if self.written.get(&name) == Some(&unchanged) {
                return Ok(());
            }
        }
        let written = match patch.filter(|_| found.is_some()) {
            Some(patch) => self.api.json_patch(FIELD_MANAGER, &name, patch).await,
            None => self.api.apply(FIELD_MANAGER, &manifest).await,
        };
        let written = written.map_err(|error| Error::from(error).context(&name))?;
        self.written.insert(name, Written { digest, version: version(&written) });
        Ok(())
    }

    pub async fn apply(&mut self, object: impl serde::Serialize) -> Result<()> {
        self.write(json!(object), None).await
    }

    pub async fn apply_config_map(&mut self, suffix: &str, key: &str, text: String) -> Result<()> {
        let name = self.names.object_ref(kinds::CONFIG_MAP, &self.names.with_suffix(suffix));
        let data = Some([(key.into(), text)].into());
        self.apply(ConfigMap { metadata: name.metadata(), data, ..Default::default() }).await
    }

    /// Deletes the rest of a kind.
    pub async fn prune(&mut self, kind: &Kind, kept: &[String]) -> Result<()> {
        let namespace = self.names.namespace;
        for object in self.observer.list(self.api, kind, namespace, CLUSTER_LABEL).await? {
            let is_kept = kept.iter().any(|name| name == object.name());
            if object.is_owned_by(self.cluster) && !object.is_deleting() && !is_kept {
                self.api.delete(&object.object_ref()).await?;
                self.written.remove(&object.object_ref());
            }
        }
        Ok(())
    }
}
