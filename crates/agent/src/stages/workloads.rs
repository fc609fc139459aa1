//! The Release's images and manifests.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail, ensure};
use farside_api::flux::Inventory;
use farside_api::release::File;
use farside_api::site::Stage;
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::health::delivered;
use farside_cluster::{Cluster, Files};
use farside_diagnose::{HealthRules, examine, is_workload};
use farside_manifest::objects_in;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Failed, Node, Walk};
use crate::board::Board;
use crate::state::Installed;

/// Deleting one of these would delete what users have put in it.
const NEVER_PRUNED: [&str; 4] =
    ["Namespace", "CustomResourceDefinition", "PersistentVolume", "PersistentVolumeClaim"];

/// What is amiss with an object, down to its pods.
pub(super) async fn unhealthy(api: &Cluster, object: &Object) -> Result<Option<String>> {
    if delivered(object, Timestamp::now()).is_current() {
        return Ok(None);
    }
    let pods = if is_workload(&object.type_of()) {
        api.list(&kinds::POD, object.namespace(), "").await?
    } else {
        Vec::new()
    };
    Ok(Some(
        examine(&Files::from_iter(pods), object, &HealthRules::default(), Timestamp::now())
            .await
            .summary(),
    ))
}

impl Node {
    /// Loads those images that `wanted` picks, unless containerd has them as the Release does.
    pub(super) async fn load_images(&self, wanted: fn(&str) -> bool) -> Result<()> {
        let programs = self.programs()?;
        let (worker, mut installed) =
            (self.worker(&programs), self.agent.state.read::<Installed>()?.unwrap_or_default());
        let held = worker.image_names().await?;
        for image in self.release.images.iter().filter(|image| wanted(&image.name)) {
            if !held.contains(&image.name) || !installed.images.contains(image) {
                worker.load_image(&self.agent.state.blobs().path(&image.digest)).await?;
                let is_there = worker.image_names().await?.contains(&image.name);
                ensure!(
                    is_there,
                    Failed(format!("the archive of {} holds an image of another name", image.name))
                );
                installed.images.retain(|old| old.name != image.name);
                installed.images.push(image.clone());
                self.agent.state.write(&installed)?;
            }
        }
        Ok(())
    }

    pub(super) async fn deliver_workloads(&self, walk: &mut Walk) -> Result<()> {
        if !self.has_images.load(Ordering::Relaxed) {
            self.load_images(|_| true).await?;
            self.has_images.store(true, Ordering::Relaxed);
        }
        // A pod may land on any node, so all of them must have its image, and their new kubelet.
        if !self.is_new && self.leader().await?.is_none() {
            let lags = |peer: &crate::planner::Peer| {
                peer.answer
                    .as_ref()
                    .is_none_or(|answer| answer.release != self.goal.release || !answer.has_images)
            };
            // A dead leader is not waited for by the one that has taken its place.
            let has_led = |name: &str| self.seniors().any(|senior| senior.name == name);
            if let Some(late) =
                self.ask_all(false).await.iter().find(|peer| lags(peer) && !has_led(&peer.name))
            {
                walk.since = Instant::now();
                let what = format!("waiting for {} to load the images", late.name);
                return Err(if late.answer.is_some() {
                    super::Queued(what).into()
                } else {
                    anyhow::anyhow!(what)
                });
            }
        }
        self.once(Stage::Workloads, walk, async |api| {
            for stage in self
                .release
                .manifests
                .iter()
                .map(|manifests| manifests.stage)
                .collect::<BTreeSet<_>>()
            {
                let files = self
                    .release
                    .manifests
                    .iter()
                    .filter(|manifests| manifests.stage == stage)
                    .map(|manifests| manifests.file.clone());
                self.apply(api, &files.collect::<Vec<_>>())
                    .await
                    .with_context(|| format!("manifests of stage {stage}"))?;
            }
            self.prune(api).await
        })
        .await?;
        if self.is_new { Ok(()) } else { self.change(Some(Stage::Workloads), walk).await }
    }

    /// An object that names no namespace is in `default`.
    pub(super) fn manifests(&self, files: &[File]) -> Result<Vec<Value>> {
        let mut manifests = Vec::new();
        for file in files {
            let text = std::fs::read(self.agent.state.blobs().path(&file.digest))
                .with_context(|| file.name.clone())?;
            for mut manifest in objects_in(&file.name, &text)
                .map_err(|error| Failed(error.to_string()))?
                .into_iter()
                .map(|document| document.value)
            {
                ensure!(
                    manifest["metadata"]["name"].is_string(),
                    Failed(format!("{}: an object has no name", file.name))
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
    pub(super) async fn apply(&self, api: &Cluster, files: &[File]) -> Result<()> {
        let (manifests, mut awaited) = (self.manifests(files)?, None);
        // Listed before they are made, so that none is ever forgotten.
        let list = |board: &mut Board| {
            board.inventory = Inventory::of(
                &[
                    board.inventory.objects(),
                    manifests.iter().map(ObjectRef::of_manifest).collect(),
                ]
                .concat(),
            );
        };
        Board::update(api, list).await?;
        for mut manifest in manifests {
            let name = ObjectRef::of_manifest(&manifest);
            let is_held = self.orders().drain && name.kind.is(&kinds::DAEMON_SET);
            if is_held && let Some(Value::Object(spec)) = manifest.get_mut("spec") {
                spec.insert("updateStrategy".into(), json!({"type": "OnDelete"}));
            }
            let live = api
                .apply("farside-release", &manifest)
                .await
                .with_context(|| format!("cannot apply {name}"))?;
            // Its pods are replaced node by node, later.
            let is_left = is_held
                && live.integer("/status/observedGeneration") == Some(live.generation())
                && live.generation() > 1;
            if awaited.is_none() && !is_left {
                awaited = unhealthy(api, &live).await?;
            }
        }
        awaited.map_or(Ok(()), |what| bail!("waiting for {what}"))
    }

    /// All that this Release keeps at this site.
    fn objects(&self) -> Result<Vec<ObjectRef>> {
        let release = &self.release;
        let providers = release
            .cloud_providers
            .iter()
            .filter(|provider| Some(&provider.name) == self.orders().cloud_provider.as_ref());
        let files = (release.manifests.iter().map(|manifests| &manifests.file))
            .chain(release.storage.iter().chain(&release.ongoing))
            .chain(providers.map(|provider| &provider.manifests));
        Ok(self
            .manifests(&files.cloned().collect::<Vec<_>>())?
            .iter()
            .map(ObjectRef::of_manifest)
            .collect())
    }

    /// Those that are meant to keep running, once this node has finished the Release that it is told to run.
    pub(super) fn finished_workloads(&self) -> Option<Vec<ObjectRef>> {
        let mut objects = self.has_passed(Stage::Finish).then(|| self.objects().ok())??;
        objects.retain(|name| is_workload(&name.kind) && !name.kind.is(&kinds::JOB));
        Some(objects)
    }

    async fn prune(&self, api: &Cluster) -> Result<()> {
        let (wanted, listed) =
            (self.objects()?, Board::update(api, |_| {}).await?.inventory.objects());
        let (kept, dropped): (Vec<_>, Vec<_>) =
            listed.into_iter().partition(|name| wanted.iter().any(|wanted| wanted.is(name)));
        for name in dropped.iter().filter(|name| !NEVER_PRUNED.contains(&&*name.kind.name)) {
            // A cluster-scoped object may be the same one under another namespace.
            let is_renamed = api.is_namespaced(&name.kind).await == Ok(false)
                && wanted.iter().any(|new| new.kind.is(&name.kind) && new.name == name.name);
            if !is_renamed {
                api.delete(name).await.with_context(|| format!("cannot delete {name}"))?;
            }
        }
        Board::update(api, |board| board.inventory = Inventory::of(&kept)).await.map(drop)
    }

    pub(super) async fn verify(&self, api: &Cluster) -> Result<()> {
        for name in self.objects()? {
            match api.get(&name).await? {
                Some(found) if let Some(what) = unhealthy(api, &found).await? => {
                    bail!("waiting for {what}")
                }
                None if !name.kind.is(&kinds::JOB) => bail!("{name} has gone missing"),
                _ => {}
            }
        }
        Ok(())
    }
}
