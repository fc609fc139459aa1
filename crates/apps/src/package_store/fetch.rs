//! Getting a package's archive and its images into the hub's store.

use anyhow::{Context, Result, anyhow, bail};
use farside_api::app::{AppPackageSpec, AppPackageStatus, Image, ImageName, StoredImage};
use farside_api::flux::LocalRef;
use farside_api::{Digest, Object, ObjectRef, kinds, transient, views};
use farside_artifacts::pull_image;
use farside_cluster::Observer;
use farside_fetch::Login;
use farside_manifest::Tree;
use futures::future::BoxFuture;
use serde_json::Value;

use super::{PackageStore, store_result};
use crate::package::{Files, Package, download};

/// Runs kustomize, which belongs to the engine.
pub trait Kustomize: Send + Sync {
    /// Builds `path` in `tree`. It waits in the queue of the namespace `tenant`.
    fn build<'a>(
        &'a self,
        tenant: &'a str,
        tree: Tree,
        path: Option<&'a str>,
    ) -> BoxFuture<'a, Result<Vec<Value>>>;
}

views! {
    struct StatusView { contents: Option<serde::de::IgnoredAny> }
}

impl PackageStore {
    pub(super) async fn login(
        &self,
        observer: &Observer,
        package: &Object,
        secret_ref: &Option<LocalRef>,
    ) -> Result<Login> {
        let Some(secret_ref) = secret_ref else { return Ok(None) };
        let name = ObjectRef::new(kinds::SECRET, package.namespace(), &secret_ref.name);
        let found = observer.get(self.hub(), &name).await?;
        Ok(Some(found.ok_or_else(|| transient!("waiting for {name}, which secretRef names"))?))
    }

    /// Fetches what the store lacks, and gives the archive's digest. `logins` are the archive's and
    /// then each image's; one that is missing matters only to what must be fetched.
    pub(super) async fn fetch_missing(
        &self,
        package: &Object,
        spec: &AppPackageSpec,
        mut logins: Vec<Result<Login>>,
        status: &mut AppPackageStatus,
    ) -> Result<Digest> {
        let login = logins.remove(0);
        let store = self.storage.archives(package.namespace());
        let has_source = spec.url.is_some() || spec.chart.is_some() || spec.git.is_some();
        let digest = match status.digest.clone().or(spec.digest.clone()) {
            Some(digest)
                if store_result(store.ensure_stored(&digest).await)?.is_some() || !has_source =>
            {
                digest
            }
            known => self.fetch_archive(package, spec, login?, known).await?,
        };
        status.digest = Some(digest.clone());
        for (image, login) in spec.images.iter().zip(logins) {
            self.store_image(package, image, login, status).await?;
        }
        Ok(digest)
    }

    /// A source must keep serving the same archive.
    async fn fetch_archive(
        &self,
        package: &Object,
        spec: &AppPackageSpec,
        login: Login,
        expected: Option<Digest>,
    ) -> Result<Digest> {
        let failed = |field: &str, cause: anyhow::Error| transient!("spec.{field}: {cause:#}");
        let archive = if let Some(chart) = &spec.chart {
            self.fetcher.chart(chart, login).await.map_err(|error| failed("chart", error.into()))?
        } else if let Some(git) = &spec.git {
            let build = async {
                let tree = self.fetcher.git_tree(git, login, &self.scratch).await?;
                self.kustomize.build(package.namespace(), tree, git.path.as_deref()).await
            };
            let objects = build.await.map_err(|error| failed("git", error))?;
            Files::from_kustomize_output(git, objects)?.pack()?
        } else {
            let url = spec.url.as_deref().context("give spec.url or spec.digest")?;
            let fetched = match login {
                Some(_) => self.fetcher.file(url, login).await.map_err(Into::into),
                None => download(&self.fetcher, url).await,
            };
            fetched.map_err(|error| failed("url", error))?
        };
        let digest = Digest::sha256(&archive);
        if expected.as_ref().is_some_and(|expected| *expected != digest) {
            let cause = format!("its source now gives {digest}; make a new AppPackage for that");
            // A restore may yet bring back the archive that the hub once had.
            let was_stored = package.status_view::<StatusView>().contents.is_some();
            return Err(if was_stored { transient!("{cause}").into() } else { anyhow!(cause) });
        }
        // Anything that is not a package must not be stored, as a tenant could then read it.
        let hints = super::package_hints(package)?;
        let check =
            move || Package::read_complete(&Files::unpack(&archive)?, &hints).map(|_| archive);
        let archive = tokio::task::spawn_blocking(check).await??;
        let store = self.storage.archives(package.namespace());
        store.local.put(&digest, &archive).map_err(farside_fetch::local::disk_error)?;
        store_result(store.replace(&digest).await)?;
        Ok(digest)
    }

    /// Records an image in the status once the store has all of it.
    async fn store_image(
        &self,
        package: &Object,
        image: &Image,
        login: Result<Login>,
        status: &mut AppPackageStatus,
    ) -> Result<()> {
        let name = ImageName::parse(&image.name)?.to_string();
        let store = self.storage.images(package.namespace());
        let recorded = status.images.iter().find(|image| image.name == name);
        let is_recorded = recorded.is_some();
        let digest = match recorded.map(|image| image.digest.clone()).or(image.digest.clone()) {
            Some(digest) if store_result(store.publish_image(&digest).await)? == Some(true) => {
                digest
            }
            digest => {
                let image = Image { digest, ..image.clone() };
                let fetched = pull_image(&self.fetcher, &image, login?, &store.local).await;
                let digest = fetched.map_err(|cause| transient!("the image {name}: {cause}"))?;
                store_result(store.publish_image(&digest).await)?;
                digest
            }
        };
        if is_recorded {
            return Ok(());
        }
        // Nodes ask by name alone, so a second digest under one name would reach sites outside any rollout.
        for other in self.hub().list(&kinds::APP_PACKAGE, package.namespace(), "").await? {
            let images = other.status::<AppPackageStatus>().unwrap_or_default().images;
            if images.iter().any(|image| image.name == name && image.digest != digest) {
                let other = other.object_ref();
                bail!("{other} holds another image as {name}; give this one a new tag");
            }
        }
        status.images.push(StoredImage { name, digest });
        Ok(())
    }

    /// Creates the AppPackage for an App's or an AppSet's `source`, unless it exists.
    pub(crate) async fn ensure_package(
        &self,
        observer: &Observer,
        namespace: &str,
        source: &AppPackageSpec,
    ) -> Result<()> {
        let name = ObjectRef::new(kinds::APP_PACKAGE, namespace, &source.name());
        if observer.get(self.hub(), &name).await?.is_none() {
            let mut manifest = name.manifest(serde_json::json!({"spec": source}));
            farside_cluster::drop_nulls(&mut manifest);
            match self.hub().create(&manifest).await {
                Err(error) if !error.is_conflict() => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }
}
