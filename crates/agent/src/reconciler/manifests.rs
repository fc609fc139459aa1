//! Applies, prunes and checks the Release's manifests.

use anyhow::{Context, Result, bail, ensure};
use farside_api::flux::Inventory;
use farside_api::release::File;
use farside_api::site::Stage;
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::health::delivered;
use farside_cluster::{Cluster, FileReader};
use farside_diagnose::{HealthRules, assess_object, is_workload};
use farside_manifest::objects_in;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::NodeReconciler;
use crate::coordination::SharedState;
use crate::error::ReleaseFailed;

/// Deleting one of these would delete what users have put in it.
const NEVER_PRUNED: [&str; 4] =
    ["Namespace", "CustomResourceDefinition", "PersistentVolume", "PersistentVolumeClaim"];

/// Why an object is not healthy, down to its pods.
pub(super) async fn unhealthy_cause(api: &Cluster, object: &Object) -> Result<Option<String>> {
    if delivered(object, Timestamp::now()).is_current() {
        return Ok(None);
    }
    let pods = match is_workload(&object.gvk()) {
        true => api.list(&kinds::POD, object.namespace(), "").await?,
        false => Vec::new(),
    };
    let reader = FileReader::from_iter(pods);
    let health = assess_object(&reader, object, &HealthRules::default(), Timestamp::now()).await;
    Ok(Some(health.summary()))
}

impl NodeReconciler {
    /// An object that names no namespace is in `default`.
    pub fn read_manifests(&self, files: &[File]) -> Result<Vec<Value>> {
        let mut manifests = Vec::new();
        for file in files {
            let text = std::fs::read(self.blob_path(file)).with_context(|| file.name.clone())?;
            let documents =
                objects_in(&file.name, &text).map_err(|error| ReleaseFailed(error.to_string()))?;
            for mut manifest in documents.into_iter().map(|document| document.value) {
                ensure!(
                    manifest["metadata"]["name"].is_string(),
                    ReleaseFailed(format!("{}: an object has no name", file.name))
                );
                if manifest["metadata"]["namespace"].is_null() {
                    manifest["metadata"]["namespace"] = "default".into();
                }
                manifests.push(manifest);
            }
        }
        Ok(manifests)
    }

    /// Fails until all of it is healthy.
    pub async fn apply_manifests(&self, api: &Cluster, files: &[File]) -> Result<()> {
        let manifests = self.read_manifests(files)?;
        let mut pending = None;
        // Objects join the inventory before they are created, so that none is ever missed by a
        // prune.
        let add_to_inventory = |shared: &mut SharedState| {
            let mut objects = shared.inventory.objects();
            objects.extend(manifests.iter().map(ObjectRef::from_manifest));
            shared.inventory = Inventory::from_objects(&objects);
        };
        SharedState::update(api, add_to_inventory).await?;
        for mut manifest in manifests {
            let name = ObjectRef::from_manifest(&manifest);
            let is_on_delete = self.node_config().drain && name.kind.is(&kinds::DAEMON_SET);
            if is_on_delete && let Some(Value::Object(spec)) = manifest.get_mut("spec") {
                spec.insert("updateStrategy".into(), json!({"type": "OnDelete"}));
            }
            let applied = api.apply("farside-release", &manifest).await;
            let live = applied.with_context(|| format!("cannot apply {name}"))?;
            // Its pods are replaced node by node, later.
            let is_observed = live.observed_generation() == Some(live.generation());
            let is_deferred = is_on_delete && is_observed && live.generation() > 1;
            if pending.is_none() && !is_deferred {
                pending = unhealthy_cause(api, &live).await?;
            }
        }
        pending.map_or(Ok(()), |cause| bail!("waiting for {cause}"))
    }

    /// All that this Release keeps at this site.
    fn release_objects(&self) -> Result<Vec<ObjectRef>> {
        let release = &self.release;
        let chosen = self.node_config().cloud_provider.as_ref();
        let providers =
            release.cloud_providers.iter().filter(|provider| Some(&provider.name) == chosen);
        let mut files = Vec::from_iter(release.manifests.iter().map(|staged| staged.file.clone()));
        files.extend(release.storage.iter().chain(&release.ongoing).cloned());
        files.extend(providers.map(|provider| provider.manifests.clone()));
        Ok(self.read_manifests(&files)?.iter().map(ObjectRef::from_manifest).collect())
    }

    /// The long-running workloads, once this node has finished its desired Release.
    pub fn finished_workloads(&self) -> Option<Vec<ObjectRef>> {
        let mut objects = self.has_passed(Stage::Finish).then(|| self.release_objects().ok())??;
        objects.retain(|name| is_workload(&name.kind) && !name.kind.is(&kinds::JOB));
        Some(objects)
    }

    pub async fn prune(&self, api: &Cluster) -> Result<()> {
        let desired = self.release_objects()?;
        let listed = SharedState::update(api, |_| {}).await?.inventory.objects();
        let (kept, stale): (Vec<_>, Vec<_>) =
            listed.into_iter().partition(|name| desired.iter().any(|desired| desired.is(name)));
        for name in stale.iter().filter(|name| !NEVER_PRUNED.contains(&&*name.kind.name)) {
            // A cluster-scoped object may be the same one under another namespace.
            let is_renamed = api.is_namespaced(&name.kind).await == Ok(false)
                && desired.iter().any(|new| new.kind.is(&name.kind) && new.name == name.name);
            if !is_renamed {
                api.delete(name).await.with_context(|| format!("cannot delete {name}"))?;
            }
        }
        let inventory = Inventory::from_objects(&kept);
        SharedState::update(api, |shared| shared.inventory = inventory).await.map(drop)
    }

    pub async fn check_manifests(&self, api: &Cluster) -> Result<()> {
        for name in self.release_objects()? {
            match api.get(&name).await? {
                Some(found) if let Some(cause) = unhealthy_cause(api, &found).await? => {
                    bail!("waiting for {cause}")
                }
                None if !name.kind.is(&kinds::JOB) => bail!("{name} has gone missing"),
                _ => {}
            }
        }
        Ok(())
    }
}
