//! `farside hub backup`: the hub's objects, its keys and its stores, as one tar file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use farside_api::app::AppPackageStatus;
use farside_api::release::ReleaseSpec;
use farside_api::site::SiteSecret;
use farside_api::{Digest, Object, ObjectRef, farside_crds, flux_crds, kinds, nephio_crds};
use farside_artifacts::Blobs;
use farside_cluster::{Cluster, ClusterError, SYSTEM_NAMESPACE};
use farside_link::HubInfo;
use serde::{Deserialize, Serialize};

use crate::commands::blob_archive::BlobArchive;
use crate::commands::install::remove::kinds_of;
use crate::commands::store::download;
use crate::connection::Hub;
use crate::output::print;

/// The description's name gives the version of the format.
pub(super) const LAYOUT: BlobArchive =
    BlobArchive { description: "backup.v1.json", blobs: "blobs/sha256/", most_mib: 4096 };

#[derive(clap::Args)]
pub struct Args {
    /// The file to write, which will hold the hub's keys and its namespaces' Secrets
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Backup {
    pub objects: Vec<Object>,
    pub blobs: BTreeSet<(Store, Digest)>,
}

/// The last two are a namespace's.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Store {
    Releases,
    Archives(String),
    Images(String),
}

impl Store {
    /// At the proxy.
    pub fn path(&self) -> Result<String> {
        let (namespace, shelf) = match self {
            Self::Releases => return Ok("/blobs".into()),
            Self::Archives(namespace) => (namespace, "archives"),
            Self::Images(namespace) => (namespace, "images"),
        };
        ensure!(farside_api::is_label(namespace), "{namespace:?} is not a namespace's name");
        Ok(format!("/packages/{namespace}/{shelf}"))
    }
}

pub(super) fn authority() -> ObjectRef {
    ObjectRef::new(kinds::SECRET, SYSTEM_NAMESPACE, farside_fleet::AUTHORITY)
}

async fn objects(hub: &Cluster) -> Result<Vec<Object>> {
    let mut all = Vec::new();
    for kind in kinds_of(&[farside_crds(), nephio_crds(), flux_crds()].concat()) {
        match hub.list(&kind, "", "").await {
            Err(error) if error.is_not_found() => {}
            listed => all.extend(listed?),
        }
    }
    let mut namespaces: BTreeSet<_> = all.iter().map(|own| own.namespace().to_owned()).collect();
    namespaces.remove("");
    // What belongs to this cluster, or to this installation, is made anew on the next. So is a
    // site's credential, which may be withdrawn after this.
    let credentials: BTreeSet<_> = all
        .iter()
        .filter(|own| own.type_of() == kinds::SITE)
        .map(|site| SiteSecret::Kubeconfig.of(&site.reference()))
        .collect();
    let is_local = |own: &Object| {
        credentials.contains(&own.reference())
            || own.text("/type") == Some("kubernetes.io/service-account-token")
            || own.name() == "kube-root-ca.crt"
            || own.namespace() == "kube-system"
            || (own.namespace() == SYSTEM_NAMESPACE
                && (own.name().starts_with("farside-") || own.label("owner") == Some("helm")))
    };
    for namespace in &namespaces {
        all.extend(hub.get(&ObjectRef::new(kinds::NAMESPACE, "", namespace)).await?);
        for kind in [kinds::SECRET, kinds::CONFIG_MAP] {
            all.extend(
                hub.list(&kind, namespace, "").await?.into_iter().filter(|own| !is_local(own)),
            );
        }
    }
    all.retain(|own| !own.is_deleting());
    all.push(
        hub.get(&authority()).await?.with_context(|| {
            format!("{} does not exist, so this is no hub's cluster", authority())
        })?,
    );
    Ok(all)
}

struct Copier<'a> {
    proxy: &'a Cluster,
    to: &'a Blobs,
    copied: BTreeSet<(Store, Digest)>,
    /// For each object, a file of it that the store lacks.
    lacking: BTreeMap<String, Digest>,
}

impl Copier<'_> {
    /// Gives whether the store has it.
    async fn copy(&mut self, owner: &Object, store: &Store, digest: &Digest) -> Result<bool> {
        if !self.to.has(digest) {
            let mut blob = self.to.receive(digest)?;
            match download(self.proxy, &store.path()?, digest, |bytes| blob.write(bytes)).await {
                Err(error) if error.downcast_ref().is_some_and(ClusterError::is_not_found) => {
                    self.lacking.insert(owner.reference().to_string(), digest.clone());
                    return Ok(false);
                }
                outcome => outcome?,
            }
            blob.finish()
                .with_context(|| format!("a file of {}; upload that again", owner.reference()))?;
        }
        self.copied.insert((store.clone(), digest.clone()));
        Ok(true)
    }

    async fn copy_files_of(&mut self, object: &Object) -> Result<()> {
        if object.type_of() == kinds::RELEASE {
            for file in object.spec::<ReleaseSpec>()?.files() {
                self.copy(object, &Store::Releases, &file.digest).await?;
            }
        } else if object.type_of() == kinds::APP_PACKAGE {
            let (status, namespace) = (object.status::<AppPackageStatus>()?, object.namespace());
            if let Some(digest) = &status.digest {
                self.copy(object, &Store::Archives(namespace.into()), digest).await?;
            }
            let store = Store::Images(namespace.into());
            for image in &status.images {
                loop {
                    match self.to.image(&image.digest) {
                        Ok(all) => {
                            break self
                                .copied
                                .extend(all.into_iter().map(|own| (store.clone(), own)));
                        }
                        Err(next)
                            if !self.to.has(&next) && self.copy(object, &store, &next).await? => {}
                        Err(_) => break,
                    }
                }
            }
        }
        Ok(())
    }
}

pub(super) async fn run(Args { out }: &Args, hub: &Hub) -> Result<()> {
    let beside = std::path::absolute(out)?;
    let scratch = tempfile::tempdir_in(beside.parent().unwrap_or(&beside))
        .with_context(|| format!("cannot write {}", out.display()))?;
    let (objects, blobs) = (objects(&hub.cluster).await?, Blobs::at(scratch.path()));
    let proxy = HubInfo::read(&hub.cluster).await?.proxy(&hub.cluster)?;
    let mut copier =
        Copier { proxy: &proxy, to: &blobs, copied: BTreeSet::new(), lacking: BTreeMap::new() };
    for object in &objects {
        copier.copy_files_of(object).await?;
    }
    for (object, digest) in &copier.lacking {
        eprintln!("warning: the hub's store lacks {digest}, of {object}; upload that again");
    }
    let backup = Backup { objects, blobs: copier.copied };
    let digests: BTreeSet<_> = backup.blobs.iter().map(|(_, digest)| digest).collect();
    LAYOUT.write(out, &serde_json::to_vec(&backup)?, &blobs, digests.iter().copied())?;
    print(&format!(
        "Wrote {}, with {} objects and {} files. Guard it as you do the hub",
        out.display(),
        backup.objects.len(),
        digests.len()
    ))
}
