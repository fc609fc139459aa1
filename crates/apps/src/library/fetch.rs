//! Getting a package's archive and its images into the hub's store.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use farside_api::app::{
    AppPackageSpec, AppPackageStatus, ChartSource, GitSource, HeldImage, Image, ImageName,
};
use farside_api::flux::LocalRef;
use farside_api::{Digest, Object, ObjectRef, kinds};
use farside_artifacts::Blobs;
use farside_cluster::Observer;
use futures::future::BoxFuture;
use serde_json::Value;

use super::{Library, stored};
use crate::Wait;
use crate::package::{Files, Package, download};

pub type Fetched<'a, T> = BoxFuture<'a, Result<T, String>>;
/// It holds a login, a `ca.crt`, or both.
pub type Login = Option<Arc<Object>>;

/// The ways to other people's servers.
pub trait Fetch: Send + Sync {
    fn file<'a>(&'a self, url: &'a str, login: Login) -> Fetched<'a, Vec<u8>>;
    fn chart<'a>(&'a self, source: &'a ChartSource, login: Login) -> Fetched<'a, Vec<u8>>;
    /// What kustomize builds there, in the turn of the namespace `tenant`.
    fn folder<'a>(
        &'a self,
        tenant: &'a str,
        source: &'a GitSource,
        login: Login,
    ) -> Fetched<'a, Vec<Value>>;
    fn image<'a>(&'a self, image: &'a Image, login: Login, to: &'a Blobs) -> Fetched<'a, Digest>;
}

impl Library {
    pub(super) async fn login(
        &self,
        observer: &Observer,
        package: &Object,
        named: &Option<LocalRef>,
    ) -> Result<Login> {
        let Some(named) = named else { return Ok(None) };
        let name = ObjectRef::new(kinds::SECRET, package.namespace(), &named.name);
        let found = observer.get(self.hub(), &name).await?;
        Ok(Some(found.ok_or_else(|| Wait(format!("waiting for {name}, which secretRef names")))?))
    }

    /// Fetches what the store lacks, and gives the archive's digest. `logins` are the archive's and
    /// then each image's; one that is missing matters only to what must be fetched.
    pub(super) async fn gather(
        &self,
        package: &Object,
        spec: &AppPackageSpec,
        mut logins: Vec<Result<Login>>,
        status: &mut AppPackageStatus,
    ) -> Result<Digest> {
        let (login, store) = (logins.remove(0), self.depot.archives(package.namespace()));
        let has_source = spec.url.is_some() || spec.chart.is_some() || spec.git.is_some();
        let digest = match status.digest.clone().or(spec.digest.clone()) {
            Some(digest) if stored(store.keep(&digest).await)?.is_some() || !has_source => digest,
            known => self.fetch_archive(package, spec, login?, known).await?,
        };
        status.digest = Some(digest.clone());
        for (image, login) in spec.images.iter().zip(logins) {
            self.hold_image(package, image, login, status).await?;
        }
        Ok(digest)
    }

    /// What a source gave once is what it must give again.
    async fn fetch_archive(
        &self,
        package: &Object,
        spec: &AppPackageSpec,
        login: Login,
        known: Option<Digest>,
    ) -> Result<Digest> {
        let failed = |field: &'static str| move |why| Wait(format!("spec.{field}: {why}"));
        let archive = match spec {
            AppPackageSpec { chart: Some(chart), .. } => {
                self.fetcher.chart(chart, login).await.map_err(failed("chart"))?
            }
            AppPackageSpec { git: Some(git), .. } => {
                let objects = self.fetcher.folder(package.namespace(), git, login).await;
                Files::wrapping(git, objects.map_err(failed("git"))?)?.pack()?
            }
            AppPackageSpec { url: Some(url), .. } if login.is_some() => {
                self.fetcher.file(url, login).await.map_err(failed("url"))?
            }
            AppPackageSpec { url, .. } => {
                let fetched =
                    download(url.as_deref().context("give spec.url or spec.digest")?).await;
                fetched.map_err(|error| format!("{error:#}")).map_err(failed("url"))?
            }
        };
        let digest = Digest::of(&archive);
        if known.as_ref().is_some_and(|known| *known != digest) {
            let why = format!("its source now gives {digest}; make a new AppPackage for that");
            // A restore may yet bring back the archive that the hub once had.
            let was_held = package.at("/status/contents").is_some();
            return Err(if was_held { Wait(why).into() } else { anyhow!(why) });
        }
        // Whatever else an address gives must not be kept, as a tenant could then read it.
        let hints = super::hints(package)?;
        let check = move || Package::whole(&Files::unpack(&archive)?, &hints).map(|_| archive);
        let archive = tokio::task::spawn_blocking(check).await??;
        let store = self.depot.archives(package.namespace());
        let written = store.local.put(&digest, &archive);
        written
            .map_err(|error| Wait(format!("cannot write to the hub's state folder: {error}")))?;
        stored(store.replace(&digest).await)?;
        Ok(digest)
    }

    /// Notes an image in the status once the store has all of it.
    async fn hold_image(
        &self,
        package: &Object,
        image: &Image,
        login: Result<Login>,
        status: &mut AppPackageStatus,
    ) -> Result<()> {
        let name = ImageName::parse(&image.name).map_err(anyhow::Error::msg)?.to_string();
        let (store, noted) = (
            self.depot.images(package.namespace()),
            status.images.iter().find(|held| held.name == name),
        );
        let is_noted = noted.is_some();
        let digest = match noted.map(|held| held.digest.clone()).or(image.digest.clone()) {
            Some(digest) if stored(store.keep_image(&digest).await)? == Some(true) => digest,
            digest => {
                let image = Image { digest, ..image.clone() };
                let fetched = self.fetcher.image(&image, login?, &store.local).await;
                let digest = fetched.map_err(|why| Wait(format!("the image {name}: {why}")))?;
                stored(store.keep_image(&digest).await)?;
                digest
            }
        };
        if is_noted {
            return Ok(());
        }
        // Nodes ask by name alone, so a second meaning would reach sites outside any rollout.
        for other in self.hub().list(&kinds::APP_PACKAGE, package.namespace(), "").await? {
            let theirs = other.status::<AppPackageStatus>().unwrap_or_default().images;
            if theirs.iter().any(|held| held.name == name && held.digest != digest) {
                bail!(
                    "{} holds another image as {name}; give this one a new tag",
                    other.reference()
                );
            }
        }
        status.images.push(HeldImage { name, digest });
        Ok(())
    }

    /// Makes the AppPackage that an App's or an AppSet's `source` stands for.
    pub(crate) async fn order(
        &self,
        observer: &Observer,
        namespace: &str,
        source: &AppPackageSpec,
    ) -> Result<()> {
        let name = ObjectRef::new(kinds::APP_PACKAGE, namespace, &source.name());
        if observer.get(self.hub(), &name).await?.is_none() {
            let mut manifest = name.manifest(serde_json::json!({"spec": source}));
            farside_cluster::drop_nulls(&mut manifest);
            match self.hub().create(&Object::from_value(manifest)?).await {
                Err(error) if !error.is_conflict() => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }
}
