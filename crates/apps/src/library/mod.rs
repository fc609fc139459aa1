//! The hub's packages. Each namespace has a store of its own, so that tenants share none.

mod fetch;
mod keeper;
mod repository;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, bail};
use farside_api::app::{AppPackageSpec, AppPackageStatus, Contents};
use farside_api::{Digest, Object, ObjectRef, READY, STALLED, kinds};
use farside_artifacts::{Depot, absent_or};
use farside_cluster::{Cluster, Clusters, Observer};
use farside_link::HubInfo;
use parking_lot::Mutex;

pub use self::fetch::{Fetch, Fetched, Login};
pub(crate) use self::keeper::keep;
use crate::Wait;
use crate::package::{Files, Hints, Package};

pub struct Library {
    pub(crate) clusters: Arc<Clusters>,
    depot: Depot,
    info: HubInfo,
    fetcher: Box<dyn Fetch>,
    /// By uid, for as long as an operation holds one.
    open: Mutex<HashMap<String, Weak<Package>>>,
}

/// An AppPackage that the hub has read.
pub struct Shelved {
    pub object: Arc<Object>,
    pub digest: Digest,
    pub contents: Contents,
}

impl Shelved {
    pub fn of(object: Arc<Object>) -> Result<Self> {
        let (name, status) = (object.reference(), object.status::<AppPackageStatus>()?);
        let message = status
            .conditions
            .get(READY)
            .map_or("the hub has not read it yet", |ready| &ready.message);
        match (status.digest, status.contents) {
            (Some(digest), Some(contents)) => Ok(Self { object, digest, contents }),
            _ if status.conditions.is_true(STALLED) => bail!("{name} was refused: {message}"),
            _ => bail!(Wait(format!("waiting for {name}: {message}"))),
        }
    }

    /// Its content, given its archive.
    pub fn read(&self, archive: &[u8]) -> Result<(Files, Package)> {
        let files = Files::unpack(archive)?;
        let package = Package::whole(&files, &hints(&self.object)?)?;
        Ok((files, package))
    }
}

/// `None` for what the store lacks. Any other trouble with it may pass.
fn stored<T>(outcome: std::io::Result<T>) -> Result<Option<T>, Wait> {
    absent_or(outcome).map_err(|error| Wait(format!("cannot use the hub's store: {error}")))
}

fn hints(package: &Object) -> Result<Hints> {
    let AppPackageSpec { application, version, format, .. } = package.spec()?;
    Ok(Hints { name: application, version, form: format })
}

impl Library {
    pub fn new(
        clusters: Arc<Clusters>,
        depot: Depot,
        info: HubInfo,
        fetcher: Box<dyn Fetch>,
    ) -> Arc<Self> {
        Arc::new(Self { clusters, depot, info, fetcher, open: Mutex::default() })
    }

    pub(crate) fn hub(&self) -> &Arc<Cluster> {
        self.clusters.hub()
    }

    pub(crate) async fn find(
        &self,
        observer: &Observer,
        namespace: &str,
        name: &str,
    ) -> Result<Shelved> {
        let name = ObjectRef::new(kinds::APP_PACKAGE, namespace, name);
        // A command asks for a package as soon as its own watch shows it Ready, which ours may not.
        let watched =
            observer.get(self.hub(), &name).await?.and_then(|found| Shelved::of(found).ok());
        match watched {
            Some(shelved) => Ok(shelved),
            None => {
                let found = self.hub().get(&name).await?;
                Shelved::of(
                    found
                        .ok_or_else(|| {
                            Wait(format!("waiting for {name}, which does not exist; upload it"))
                        })?
                        .into(),
                )
            }
        }
    }

    pub(crate) async fn open(
        &self,
        package: &Arc<Object>,
        digest: &Digest,
    ) -> Result<Arc<Package>> {
        if let Some(open) = self.open.lock().get(package.uid()).and_then(Weak::upgrade) {
            return Ok(open);
        }
        let path = stored(self.depot.archives(package.namespace()).get(digest).await)?;
        let (hints, digest) = (hints(package)?, digest.clone());
        let lost = Wait(format!(
            "the hub's store lacks the archive of {}; run `farside app upload --package-only`",
            package.reference()
        ));
        let read = move || {
            let archive = path
                .and_then(|path| std::fs::read(path).ok())
                .filter(|archive| farside_api::sha256_hex(archive) == digest.hex());
            Package::whole(&Files::unpack(&archive.ok_or(lost)?)?, &hints)
        };
        let read = Arc::new(
            tokio::task::spawn_blocking(read)
                .await
                .context("reading it crashed, which is a bug")??,
        );
        let mut open = self.open.lock();
        open.retain(|_, package| package.strong_count() > 0);
        open.insert(package.uid().into(), Arc::downgrade(&read));
        Ok(read)
    }
}
