//! `farside hub backup`: the hub's objects, its keys and its stores, as one tar file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result};
use farside_api::app::AppPackageStatus;
use farside_api::release::ReleaseSpec;
use farside_api::site::SiteSecret;
use farside_api::{Digest, Object, ObjectRef, farside_crds, flux_crds, kinds, nephio_crds};
use farside_artifacts::{BlobArchive, Blobs};
use farside_cluster::{Cluster, ClusterError, SYSTEM_NAMESPACE};
use serde::{Deserialize, Serialize};

use crate::commands::install::crds::stored_kinds;
use crate::connection::{Hub, list_if_installed};
use crate::output::{print, warn};
use crate::transfer::{HubStore, download};

/// The description's name gives the version of the format.
pub(super) const BACKUP_ARCHIVE: BlobArchive = BlobArchive {
    description: "backup.v1.json",
    blob_prefix: "blobs/sha256/",
    max_description_mib: 4096,
};

#[derive(clap::Args)]
pub struct Args {
    /// The file to write, which will hold the hub's keys and its namespaces' Secrets
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Backup {
    pub objects: Vec<Object>,
    pub blobs: BTreeSet<(HubStore, Digest)>,
}

pub(super) fn ca_secret() -> ObjectRef {
    ObjectRef::new(kinds::SECRET, SYSTEM_NAMESPACE, farside_fleet::AUTHORITY)
}

async fn objects(hub: &Cluster) -> Result<Vec<Object>> {
    let mut all = Vec::new();
    for kind in stored_kinds(&[farside_crds(), nephio_crds(), flux_crds()].concat()) {
        all.extend(list_if_installed(hub, &kind, "").await?);
    }
    let mut namespaces = BTreeSet::from_iter(all.iter().map(|one| one.namespace().to_owned()));
    namespaces.remove("");
    // A site's credential may be revoked after this, so the next cluster makes a new one.
    let sites = all.iter().filter(|object| object.gvk() == kinds::SITE);
    let credentials: BTreeSet<_> =
        sites.map(|site| SiteSecret::Kubeconfig.object_ref(&site.object_ref())).collect();
    let is_excluded = |object: &Object| {
        credentials.contains(&object.object_ref())
            || farside_api::backup::is_cluster_specific(object, SYSTEM_NAMESPACE)
    };
    for namespace in &namespaces {
        all.extend(hub.get(&ObjectRef::new(kinds::NAMESPACE, "", namespace)).await?);
        for kind in [kinds::SECRET, kinds::CONFIG_MAP] {
            let found = hub.list(&kind, namespace, "").await?;
            all.extend(found.into_iter().filter(|object| !is_excluded(object)));
        }
    }
    all.retain(|object| !object.is_deleting());
    let ca = ca_secret();
    let found = hub.get(&ca).await?;
    all.push(found.with_context(|| format!("{ca} does not exist, so this is no hub's cluster"))?);
    Ok(all)
}

struct BlobCopier<'a> {
    proxy: &'a Cluster,
    to: &'a Blobs,
    copied: BTreeSet<(HubStore, Digest)>,
    /// For each object, a file of it that the store lacks.
    missing: BTreeMap<String, Digest>,
}

impl BlobCopier<'_> {
    /// Returns whether the store has it.
    async fn copy(&mut self, owner: &Object, store: &HubStore, digest: &Digest) -> Result<bool> {
        if !self.to.has(digest) {
            let mut blob = self.to.receive(digest)?;
            match download(self.proxy, store, digest, |bytes| blob.write(bytes)).await {
                Err(error) if error.downcast_ref().is_some_and(ClusterError::is_not_found) => {
                    self.missing.insert(owner.object_ref().to_string(), digest.clone());
                    return Ok(false);
                }
                outcome => outcome?,
            }
            blob.finish()
                .with_context(|| format!("a file of {}; upload that again", owner.object_ref()))?;
        }
        self.copied.insert((store.clone(), digest.clone()));
        Ok(true)
    }

    /// Each manifest that arrives names the next blobs to fetch.
    async fn copy_image(&mut self, owner: &Object, store: &HubStore, root: &Digest) -> Result<()> {
        while let Err(next) = self.to.image(root) {
            if self.to.has(&next) || !self.copy(owner, store, &next).await? {
                return Ok(());
            }
        }
        let all = self.to.image(root).unwrap_or_default();
        self.copied.extend(all.into_iter().map(|digest| (store.clone(), digest)));
        Ok(())
    }

    async fn copy_files_of(&mut self, object: &Object) -> Result<()> {
        if object.gvk() == kinds::RELEASE {
            for file in object.spec::<ReleaseSpec>()?.files() {
                self.copy(object, &HubStore::Releases, &file.digest).await?;
            }
        } else if object.gvk() == kinds::APP_PACKAGE {
            let status = object.status::<AppPackageStatus>()?;
            let namespace = object.namespace();
            if let Some(digest) = &status.digest {
                self.copy(object, &HubStore::Archives(namespace.into()), digest).await?;
            }
            let store = HubStore::Images(namespace.into());
            for image in &status.images {
                self.copy_image(object, &store, &image.digest).await?;
            }
        }
        Ok(())
    }
}

pub(super) async fn run(Args { out }: &Args, hub: &Hub) -> Result<()> {
    let beside = std::path::absolute(out)?;
    let scratch = tempfile::tempdir_in(beside.parent().unwrap_or(&beside))
        .with_context(|| format!("cannot write {}", out.display()))?;
    let objects = objects(&hub.cluster).await?;
    let blobs = Blobs::at(scratch.path());
    let proxy = hub.proxy().await?;
    let mut copier =
        BlobCopier { proxy: &proxy, to: &blobs, copied: BTreeSet::new(), missing: BTreeMap::new() };
    for object in &objects {
        copier.copy_files_of(object).await?;
    }
    for (object, digest) in &copier.missing {
        warn(format!("the hub's store lacks {digest}, of {object}; upload that again"));
    }
    let backup = Backup { objects, blobs: copier.copied };
    let digests: BTreeSet<_> = backup.blobs.iter().map(|(_, digest)| digest).collect();
    BACKUP_ARCHIVE.write(out, &serde_json::to_vec(&backup)?, &blobs, digests.iter().copied())?;
    print(&format!(
        "Wrote {}, with {} objects and {} files. Guard it as you do the hub",
        out.display(),
        backup.objects.len(),
        digests.len()
    ))
}
