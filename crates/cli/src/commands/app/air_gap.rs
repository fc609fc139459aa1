//! `farside app export` and `import`: an AppPackage and its images, as one tar file.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::Digest;
use farside_api::app::{AppPackageSpec, AppPackageStatus, ImageName};
use farside_artifacts::{BlobArchive, Blobs};
use serde::{Deserialize, Serialize};

use super::client::AppClient;
use crate::output::print;
use crate::transfer::HubStore;

/// The description's name gives the version of the format.
const LAYOUT: BlobArchive = BlobArchive {
    description: "package.v1.json",
    blob_prefix: "blobs/sha256/",
    max_description_mib: 4,
};

/// An AppPackage, with the digest of its archive and of each image.
#[derive(Serialize, Deserialize)]
struct ExportedPackage {
    name: String,
    spec: AppPackageSpec,
}

impl ExportedPackage {
    /// Its archive and its images' blobs, or one that `blobs` lacks.
    fn digests(&self, blobs: &Blobs) -> Result<Result<[BTreeSet<Digest>; 2], Digest>> {
        let pinned = |digest: &Option<Digest>| digest.clone().context("it lacks a digest");
        let mut images = BTreeSet::new();
        for image in &self.spec.images {
            match blobs.image(&pinned(&image.digest)?) {
                Ok(digests) => images.extend(digests),
                Err(missing) => return Ok(Err(missing)),
            }
        }
        let archive = pinned(&self.spec.digest)?;
        Ok(if blobs.has(&archive) { Ok([[archive].into(), images]) } else { Err(archive) })
    }
}

impl AppClient {
    pub async fn export(&self, name: &str, out: &Path) -> Result<()> {
        let package = match name.strip_prefix("apppackage/") {
            Some(name) => self.get_package(name).await?,
            None => self.get_package(self.find(name).await?.package()).await?,
        };
        let mut spec: AppPackageSpec = package.object.spec()?;
        let status: AppPackageStatus = package.object.status()?;
        spec.digest = Some(package.digest.clone());
        for image in &mut spec.images {
            let name = ImageName::parse(&image.name).map_err(|why| anyhow!(why))?.to_string();
            let held = status.images.iter().find(|held| held.name == name);
            image.digest = held.map(|held| held.digest.clone());
        }
        let beside = std::path::absolute(out)?;
        let scratch = tempfile::tempdir_in(beside.parent().unwrap_or(&beside));
        let scratch = scratch.with_context(|| format!("cannot write {}", out.display()))?;
        let blobs = Blobs::at(scratch.path());
        let description = ExportedPackage { name: package.object.name().into(), spec };
        let digests = loop {
            let missing = match description.digests(&blobs)? {
                Ok(digests) => break digests,
                Err(missing) => missing,
            };
            ensure!(!blobs.has(&missing), "the hub's {missing} is no image; upload it again");
            let store =
                if missing == package.digest { HubStore::Archives } else { HubStore::Images };
            let mut blob = blobs.receive(&missing)?;
            self.download_blob(store, &missing, |bytes| blob.write(bytes)).await?;
            blob.finish()?;
        };
        LAYOUT.write(out, &serde_json::to_vec(&description)?, &blobs, digests.iter().flatten())?;
        print(&format!("Wrote {}, with {} images", out.display(), description.spec.images.len()))
    }

    pub async fn import(&self, file: &Path) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let blobs = Blobs::at(scratch.path());
        let read = || {
            let description: ExportedPackage =
                serde_json::from_slice(&LAYOUT.unpack(file, &blobs)?)
                    .context(LAYOUT.description)?;
            let has_valid_name = description.name.split('.').all(farside_api::is_dns_label);
            ensure!(has_valid_name, "its package has no valid name");
            let digests =
                description.digests(&blobs)?.map_err(|missing| anyhow!("it lacks {missing}"))?;
            Ok((description, digests))
        };
        let (ExportedPackage { name, spec }, [archive, images]) = read().with_context(|| {
            format!("cannot use {}; copy again what `farside app export` wrote", file.display())
        })?;
        self.require_hub().await?;
        let known = self.existing_package(&name, &spec).await?;
        self.upload_blobs(HubStore::Images, &blobs, &images).await?;
        self.upload_blobs(HubStore::Archives, &blobs, &archive).await?;
        let stored = self.create_package(&name, &spec, known).await?;
        print(&format!("{} is stored", stored.object.object_ref()))
    }
}
