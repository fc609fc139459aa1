//! Getting images into containerd.

use anyhow::{Result, ensure};

use super::NodeReconciler;
use crate::error::ReleaseFailed;
use crate::state::InstalledFiles;

impl NodeReconciler {
    /// Loads the images that pass `filter`, unless containerd already has the Release's version.
    pub async fn load_images(&self, filter: fn(&str) -> bool) -> Result<()> {
        let worker = self.worker()?;
        let mut installed = self.state.read_or_default::<InstalledFiles>()?;
        let present = worker.image_names().await?;
        for image in self.release.images.iter().filter(|image| filter(&image.name)) {
            if !present.contains(&image.name) || !installed.images.contains(image) {
                worker.load_image(&self.blob_path(image)).await?;
                let is_loaded = worker.image_names().await?.contains(&image.name);
                let message =
                    format!("the archive of {} holds an image of another name", image.name);
                ensure!(is_loaded, ReleaseFailed(message));
                installed.images.retain(|old| old.name != image.name);
                installed.images.push(image.clone());
                self.state.write(&installed)?;
            }
        }
        Ok(())
    }

    /// Nothing could pull again what garbage collection has removed.
    pub async fn restore_images(&self) -> Result<()> {
        let worker = self.worker()?;
        let installed = self.state.read_or_default::<InstalledFiles>()?;
        let present = worker.image_names().await?;
        for image in installed.images.iter().filter(|image| !present.contains(&image.name)) {
            tracing::info!(image = image.name, "importing again");
            worker.load_image(&self.blob_path(image)).await?;
        }
        Ok(())
    }

    pub async fn prefetch_images(&self) -> Result<()> {
        let worker = self.worker()?;
        for image in &self.node_config().image_pull.prefetch {
            if !worker.image_names().await?.contains(image) {
                self.write_mirrors()?;
                worker.pull_image(image).await?;
            }
        }
        Ok(())
    }
}
