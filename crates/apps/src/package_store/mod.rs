//! The hub's packages. Each namespace has a store of its own, so that tenants share none.

mod fetch;
mod reconciler;
mod repository;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, bail};
use farside_api::app::{AppPackageSpec, AppPackageStatus, Contents};
use farside_api::{Digest, Object, ObjectRef, READY, STALLED, kinds, transient};
use farside_artifacts::{UploadStore, ignore_not_found};
use farside_cluster::{Cluster, Clusters, Observer};
use farside_fetch::Fetcher;
use farside_link::HubInfo;
use parking_lot::Mutex;

pub use self::fetch::Kustomize;
pub(crate) use self::reconciler::run;
use crate::package::{Files, Package, PackageDefaults};

pub struct PackageStore {
    pub(crate) clusters: Arc<Clusters>,
    storage: UploadStore,
    info: HubInfo,
    fetcher: Fetcher,
    kustomize: Box<dyn Kustomize>,
    /// For temporary files.
    scratch: PathBuf,
    /// Parsed packages by uid, for as long as an operation holds one.
    cache: Mutex<HashMap<String, Weak<Package>>>,
}

/// An AppPackage that the hub has read.
pub struct StoredPackage {
    pub object: Arc<Object>,
    pub digest: Digest,
    pub contents: Contents,
}

impl StoredPackage {
    pub fn from_object(object: Arc<Object>) -> Result<Self> {
        let name = object.object_ref();
        let status = object.status::<AppPackageStatus>()?;
        let ready = status.conditions.get(READY);
        let message = ready.map_or("the hub has not read it yet", |ready| &ready.message);
        match (status.digest, status.contents) {
            (Some(digest), Some(contents)) => Ok(Self { object, digest, contents }),
            _ if status.conditions.is_true(STALLED) => bail!("{name} was refused: {message}"),
            _ => bail!(transient!("waiting for {name}: {message}")),
        }
    }

    /// Its content, given its archive.
    pub fn read(&self, archive: &[u8]) -> Result<(Files, Package)> {
        let files = Files::unpack(archive)?;
        let package = Package::read_complete(&files, &package_hints(&self.object)?)?;
        Ok((files, package))
    }
}

/// `None` for what the store lacks. Any other error is transient.
fn store_result<T>(outcome: std::io::Result<T>) -> farside_api::Result<Option<T>> {
    ignore_not_found(outcome).map_err(|error| transient!("cannot use the hub's store: {error}"))
}

fn package_hints(package: &Object) -> Result<PackageDefaults> {
    let AppPackageSpec { application, version, format, .. } = package.spec()?;
    Ok(PackageDefaults { name: application, version, form: format })
}

impl PackageStore {
    pub fn new(
        clusters: Arc<Clusters>,
        storage: UploadStore,
        info: HubInfo,
        kustomize: Box<dyn Kustomize>,
        scratch: PathBuf,
    ) -> Arc<Self> {
        let fetcher = Fetcher::default();
        let cache = Mutex::default();
        Arc::new(Self { clusters, storage, info, fetcher, kustomize, scratch, cache })
    }

    pub(crate) fn hub(&self) -> &Arc<Cluster> {
        self.clusters.hub()
    }

    pub(crate) async fn find(
        &self,
        observer: &Observer,
        namespace: &str,
        name: &str,
    ) -> Result<StoredPackage> {
        let name = ObjectRef::new(kinds::APP_PACKAGE, namespace, name);
        // A command asks for a package as soon as its own watch shows it Ready, which ours may not.
        let cached = observer.get(self.hub(), &name).await?;
        if let Some(Ok(package)) = cached.map(StoredPackage::from_object) {
            return Ok(package);
        }
        let missing = || transient!("waiting for {name}, which does not exist; upload it");
        StoredPackage::from_object(self.hub().get(&name).await?.ok_or_else(missing)?.into())
    }

    pub(crate) async fn open(&self, package: &Object, digest: &Digest) -> Result<Arc<Package>> {
        if let Some(cached) = self.cache.lock().get(package.uid()).and_then(Weak::upgrade) {
            return Ok(cached);
        }
        let path = store_result(self.storage.archives(package.namespace()).get(digest).await)?;
        let hints = package_hints(package)?;
        let digest = digest.clone();
        let missing = transient!(
            "the hub's store lacks the archive of {}; run `farside app upload --package-only`",
            package.object_ref()
        );
        let read = move || {
            let archive = path
                .and_then(|path| std::fs::read(path).ok())
                .filter(|archive| farside_api::sha256_hex(archive) == digest.hex());
            Package::read_complete(&Files::unpack(&archive.ok_or(missing)?)?, &hints)
        };
        let parsed = tokio::task::spawn_blocking(read).await;
        let parsed = Arc::new(parsed.context("reading it crashed, which is a bug")??);
        let mut cache = self.cache.lock();
        cache.retain(|_, package| package.strong_count() > 0);
        cache.insert(package.uid().into(), Arc::downgrade(&parsed));
        Ok(parsed)
    }
}
