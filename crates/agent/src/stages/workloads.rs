//! The Release's images and manifests.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use farside_api::ObjectRef;
use farside_api::site::Stage;
use farside_cluster::health::delivered;
use farside_manifest::objects_in;
use jiff::Timestamp;

use super::{Hopeless, Node, Walk};

impl Node {
    /// Loads those images that `wanted` picks and containerd lacks.
    pub(super) async fn load_images(&self, walk: &Walk, wanted: fn(&str) -> bool) -> Result<()> {
        let worker = self.worker(walk);
        for image in self.release.images.iter().filter(|image| wanted(&image.name)) {
            if !worker.has_image(&image.name).await? {
                worker.load_image(&self.agent.fetch(&self.site, image).await?).await?;
                ensure!(
                    worker.has_image(&image.name).await?,
                    Hopeless(format!(
                        "the archive of {} holds an image of another name",
                        image.name
                    ))
                );
            }
        }
        Ok(())
    }

    /// The leader applies each stage of manifests once the one before is healthy. Every control
    /// node waits for them, so that one of them takes over if the leader dies.
    pub(super) async fn deliver_workloads(&self, walk: &mut Walk) -> Result<()> {
        self.load_images(walk, |_| true).await?;
        if !self.is_control() || self.has_passed(Stage::Workloads) || self.elect(walk).await {
            return Ok(());
        }
        let (api, mut stages) = (self.api().await?, BTreeMap::<u32, Vec<_>>::new());
        for manifests in &self.release.manifests {
            let text = std::fs::read(self.agent.fetch(&self.site, &manifests.file).await?)?;
            let objects = objects_in(&manifests.file.name, &text)
                .map_err(|error| Hopeless(error.to_string()))?;
            stages
                .entry(manifests.stage)
                .or_default()
                .extend(objects.into_iter().map(|document| document.value));
        }
        for (stage, manifests) in stages {
            let mut unhealthy = None;
            for mut manifest in manifests {
                let kind = ObjectRef::of_manifest(&manifest).kind;
                if api.is_namespaced(&kind).await?
                    && manifest["metadata"].is_object()
                    && manifest["metadata"]["namespace"].is_null()
                {
                    manifest["metadata"]["namespace"] = "default".into();
                }
                let name = ObjectRef::of_manifest(&manifest);
                let live = if walk.leads {
                    api.apply("farside-release", &manifest).await.map(Some)
                } else {
                    api.get(&name).await
                };
                let health = live
                    .with_context(|| format!("cannot apply {name}"))?
                    .map(|live| delivered(&live, Timestamp::now()));
                if !health.as_ref().is_some_and(|health| health.is_current()) {
                    unhealthy.get_or_insert(format!(
                        "{name}: {}",
                        health.map_or("it does not exist".into(), |health| health.message)
                    ));
                }
            }
            if let Some(what) = unhealthy {
                bail!("manifests of stage {stage}: waiting for {what}");
            }
        }
        Ok(())
    }
}
