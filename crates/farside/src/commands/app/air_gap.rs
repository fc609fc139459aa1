//! `farside app export` and `import`: an AppPackage and its images, as one tar file.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::Digest;
use farside_api::app::{AppPackageSpec, AppPackageStatus, ImageName};
use farside_artifacts::Blobs;
use serde::{Deserialize, Serialize};

use super::client::Apps;
use super::packages::Shelf;
use crate::commands::blob_archive::BlobArchive;
use crate::output::print;

/// The description's name gives the version of the format.
const LAYOUT: BlobArchive =
    BlobArchive { description: "package.v1.json", blobs: "blobs/sha256/", most_mib: 4 };

/// An AppPackage, with the digest of its archive and of each image.
#[derive(Serialize, Deserialize)]
struct Description {
    name: String,
    spec: AppPackageSpec,
}

impl Description {
    /// Its archive and its images' blobs, or one that `blobs` lacks.
    fn digests(&self, blobs: &Blobs) -> Result<Result<[BTreeSet<Digest>; 2], Digest>> {
        let pinned = |digest: &Option<Digest>| digest.clone().context("it lacks a digest");
        let mut images = BTreeSet::new();
        for image in &self.spec.images {
            match blobs.image(&pinned(&image.digest)?) {
                Ok(own) => images.extend(own),
                Err(lacking) => return Ok(Err(lacking)),
            }
        }
        let archive = pinned(&self.spec.digest)?;
        Ok(if blobs.has(&archive) { Ok([[archive].into(), images]) } else { Err(archive) })
    }
}

impl Apps {
    pub async fn export(&self, name: &str, out: &Path) -> Result<()> {
        let package = match name.strip_prefix("apppackage/") {
            Some(name) => self.shelved(name).await?,
            None => self.shelved(self.find(name).await?.package()).await?,
        };
        let (mut spec, status): (AppPackageSpec, AppPackageStatus) =
            (package.object.spec()?, package.object.status()?);
        spec.digest = Some(package.digest.clone());
        for image in &mut spec.images {
            let name = ImageName::parse(&image.name).map_err(|why| anyhow!(why))?.to_string();
            image.digest =
                status.images.iter().find(|held| held.name == name).map(|held| held.digest.clone());
        }
        let beside = std::path::absolute(out)?;
        let scratch = tempfile::tempdir_in(beside.parent().unwrap_or(&beside));
        let scratch = scratch.with_context(|| format!("cannot write {}", out.display()))?;
        let (blobs, description) =
            (Blobs::at(scratch.path()), Description { name: package.object.name().into(), spec });
        let digests = loop {
            let lacking = match description.digests(&blobs)? {
                Ok(digests) => break digests,
                Err(lacking) => lacking,
            };
            ensure!(!blobs.has(&lacking), "the hub's {lacking} is no image; upload it again");
            let shelf = if lacking == package.digest { Shelf::Archives } else { Shelf::Images };
            let mut blob = blobs.receive(&lacking)?;
            self.receive(shelf, &lacking, |bytes| blob.write(bytes)).await?;
            blob.finish()?;
        };
        LAYOUT.write(out, &serde_json::to_vec(&description)?, &blobs, digests.iter().flatten())?;
        print(&format!("Wrote {}, with {} images", out.display(), description.spec.images.len()))
    }

    pub async fn import(&self, file: &Path) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let blobs = Blobs::at(scratch.path());
        let read = || {
            let description: Description = serde_json::from_slice(&LAYOUT.unpack(file, &blobs)?)
                .context(LAYOUT.description)?;
            ensure!(
                description.name.split('.').all(farside_api::is_label),
                "its package has no valid name"
            );
            let digests =
                description.digests(&blobs)?.map_err(|lacking| anyhow!("it lacks {lacking}"))?;
            Ok((description, digests))
        };
        let (Description { name, spec }, [archive, images]) = read().with_context(|| {
            format!("cannot use {}; copy again what `farside app export` wrote", file.display())
        })?;
        self.require_hub().await?;
        let known = self.namesake(&name, &spec).await?;
        self.send(Shelf::Images, &blobs, &images).await?;
        self.send(Shelf::Archives, &blobs, &archive).await?;
        print(&format!(
            "{} is stored",
            self.register(&name, &spec, known).await?.object.reference()
        ))
    }
}
