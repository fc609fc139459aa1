//! Packages on their way to the hub's store and back.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::app::{
    AppPackageReason, AppPackageSpec, AppPackageStatus, ChartSource, GitSource, IMPORTED, Image,
    ImageName,
};
use farside_api::flux::LocalRef;
use farside_api::{Digest, GoDuration, Object, READY, STALLED, kinds};
use farside_apps::package::{Files, Package, PackageDefaults};
use farside_apps::{StoredPackage, names};
use farside_artifacts::{BlobArchive, Blobs};
use farside_cluster::drop_nulls;
use serde_json::json;

use super::client::AppClient;
use crate::connection::RECONCILE_TIMEOUT;
use crate::output::warn;
use crate::transfer::{HubStore, download, upload_all};

const OCI_ARCHIVE: BlobArchive =
    BlobArchive { description: "index.json", blob_prefix: "blobs/sha256/", max_description_mib: 4 };
const IMAGE_PULL_TIMEOUT: GoDuration = GoDuration(Duration::from_secs(3 * 3600));

type Digests = BTreeSet<Digest>;

/// Picks one of the hub's two stores of a namespace.
pub(super) type StoreOf = fn(String) -> HubStore;

/// Where the hub fetches a package, and the images that it holds with it.
#[derive(clap::Args, Default)]
pub(super) struct RemoteArgs {
    /// Have the hub fetch the chart PACKAGE, in version -v, from this Helm repository or oci://HOST/PATH
    #[arg(long, value_name = "URL", requires = "app_version", conflicts_with = "git")]
    repo: Option<String>,
    /// Have the hub build the kustomize folder PACKAGE, at the tag or commit -v, of this repository
    #[arg(long, value_name = "URL", requires = "app_version")]
    git: Option<String>,
    /// A Secret with the login for that repository, its ca.crt, or both
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,
    /// An image for the hub to hold: it pulls NAME, or takes an OCI archive; may repeat
    #[arg(long = "image", value_name = "NAME[=FILE]")]
    images: Vec<String>,
    /// A Secret with the login for those images' registry, its ca.crt, or both
    #[arg(long, value_name = "NAME", requires = "images")]
    image_secret: Option<String>,
    /// Reach OCI registries over plain HTTP
    #[arg(long)]
    insecure: bool,
}

/// A package that has been read and checked.
pub(super) struct LoadedPackage {
    pub files: Files,
    pub package: Arc<Package>,
    /// The AppPackage, if that is where it came from.
    pub stored_as: Option<StoredPackage>,
    pub images: Vec<Image>,
}

impl LoadedPackage {
    pub fn from_files(files: Files, hints: &PackageDefaults) -> Result<Self> {
        let package = Package::read_complete(&files, hints)?.into();
        Ok(Self { package, files, stored_as: None, images: Vec::new() })
    }

    pub fn application(&self) -> &str {
        &self.package.contents.application
    }

    /// That of its AppPackage.
    pub fn name(&self) -> String {
        let stored = self.stored_as.as_ref().map(|stored| stored.object.name().into());
        stored.unwrap_or_else(|| names::package(&self.package.contents))
    }
}

fn fetch_failure(package: &Object) -> Option<String> {
    let ready = package.ready_condition()?;
    (ready.reason() == Some(AppPackageReason::FetchFailed)).then_some(ready.message)
}

fn secret(name: &Option<String>) -> Option<LocalRef> {
    name.clone().map(|name| LocalRef { name })
}

/// Unpacks an OCI archive, and returns its image's digest and blobs.
fn unpack_image(file: &Path, to: &Blobs) -> Result<(Digest, Digests)> {
    #[derive(serde::Deserialize)]
    struct Index {
        #[serde(default)]
        manifests: BTreeSet<Descriptor>,
    }
    #[derive(serde::Deserialize, PartialEq, Eq, PartialOrd, Ord)]
    struct Descriptor {
        digest: Option<String>,
    }
    let index: Index =
        serde_json::from_slice(&OCI_ARCHIVE.unpack(file, to)?).context("its index.json")?;
    let digests = Vec::from_iter(index.manifests.into_iter().filter_map(|entry| entry.digest));
    let [only] = <[_; 1]>::try_from(digests).ok().context("it must hold one image")?;
    let digest = Digest::try_from(only).map_err(|why| anyhow!(why))?;
    let lacks = |missing| anyhow!("{missing} is missing, or is not for Linux on x86-64");
    let blobs = to.image(&digest).map_err(lacks)?;
    Ok((digest, blobs))
}

impl AppClient {
    /// Takes `apppackage/NAME` too.
    pub async fn load_package(
        &self,
        path: &Path,
        hints: PackageDefaults,
        origin: &RemoteArgs,
    ) -> Result<LoadedPackage> {
        let text = path.to_string_lossy().into_owned();
        let mut spec = AppPackageSpec::default();
        let version = || hints.version.clone().context("give its version with -v");
        let oci = text.rsplit_once('/').filter(|_| text.starts_with("oci://"));
        let in_repo = origin.repo.as_deref().map(|repo| (repo, text.as_str()));
        if let Some((url, name)) = in_repo.or(oci) {
            let insecure = origin.insecure && url.starts_with("oci://");
            let repository = url.into();
            let name = name.into();
            spec.chart = Some(ChartSource { repository, name, version: version()?, insecure });
        } else if let Some(url) = origin.git.clone() {
            spec.git = Some(GitSource { url, reference: version()?, path: Some(text) });
        } else if let Some(name) = text.strip_prefix("apppackage/").filter(|_| !path.exists()) {
            let is_unchanged = origin.images.is_empty() && origin.secret.is_none();
            ensure!(is_unchanged, "an AppPackage cannot be changed");
            return self.download_package(name).await;
        } else {
            ensure!(origin.secret.is_none(), "--secret is for --repo, --git or an oci:// chart");
            let read = async { LoadedPackage::from_files(Files::load(path).await?, &hints) };
            let source = read.await.with_context(|| super::offline::display_name(path))?;
            source.package.contents.warnings.iter().for_each(warn);
            return Ok(LoadedPackage { images: self.images(origin).await?, ..source });
        }
        self.require_hub().await?;
        (spec.application, spec.format) = (hints.name, hints.form);
        (spec.secret_ref, spec.images) = (secret(&origin.secret), self.images(origin).await?);
        let known = self.hub.get(kinds::APP_PACKAGE, &spec.name()).await?;
        let stored = self.create_package(&spec.name(), &spec, known).await?;
        self.download_package(stored.object.name()).await
    }

    /// Uploads those that come as files.
    async fn images(&self, origin: &RemoteArgs) -> Result<Vec<Image>> {
        let mut images = Vec::new();
        for given in &origin.images {
            let (name, file) = given.split_once('=').unzip();
            let name = name.unwrap_or(given);
            ImageName::parse(name).map_err(|why| anyhow!("--image: {why}"))?;
            let secret_ref = secret(&origin.image_secret);
            let insecure = origin.insecure;
            let mut image = Image { name: name.into(), secret_ref, insecure, ..Image::default() };
            if let Some(file) = file {
                let scratch = tempfile::tempdir()?;
                let blobs = Blobs::at(scratch.path());
                let (digest, all) = unpack_image(Path::new(file), &blobs)
                    .with_context(|| format!("cannot use {file} as an OCI archive"))?;
                self.upload_blobs(HubStore::Images, &blobs, &all).await?;
                image.digest = Some(digest);
            }
            images.push(image);
        }
        Ok(images)
    }

    pub async fn get_package(&self, name: &str) -> Result<StoredPackage> {
        let name = self.hub.object_ref(kinds::APP_PACKAGE, name);
        let found = self.cluster().get(&name).await?;
        let found = found.with_context(|| format!("{name} does not exist; upload it"))?;
        StoredPackage::from_object(found.into())
    }

    pub async fn upload_blobs(&self, to: StoreOf, from: &Blobs, digests: &Digests) -> Result<()> {
        let store = to(self.hub.namespace.clone());
        let blobs = Vec::from_iter(digests.iter().map(|digest| (&store, digest)));
        upload_all(&*self.hub.proxy().await?, from, &blobs).await
    }

    pub async fn download_blob(
        &self,
        store: StoreOf,
        digest: &Digest,
        to: impl FnMut(&[u8]) -> std::io::Result<()>,
    ) -> Result<()> {
        download(&*self.hub.proxy().await?, &store(self.hub.namespace.clone()), digest, to).await
    }

    pub async fn download_package(&self, name: &str) -> Result<LoadedPackage> {
        let stored = self.get_package(name).await?;
        let mut archive = Vec::new();
        self.download_blob(HubStore::Archives, &stored.digest, |bytes| archive.write_all(bytes))
            .await?;
        let (files, package) =
            stored.read(&archive).with_context(|| stored.object.object_ref().to_string())?;
        let package = package.into();
        Ok(LoadedPackage { files, package, stored_as: Some(stored), images: Vec::new() })
    }

    /// Returns the AppPackage once the hub has read it, and whether it is new.
    pub async fn store_package(&self, source: &LoadedPackage) -> Result<(StoredPackage, bool)> {
        if let Some(stored) = &source.stored_as {
            return Ok((self.get_package(stored.object.name()).await?, false));
        }
        self.require_hub().await?;
        let archive = source.files.pack()?;
        let contents = &source.package.contents;
        let scratch = tempfile::tempdir()?;
        let digest = Digest::sha256(&archive);
        let blobs = Blobs::at(scratch.path());
        let spec = AppPackageSpec {
            digest: Some(digest.clone()),
            application: Some(contents.application.clone()),
            version: Some(contents.version.clone()),
            format: Some(contents.format),
            images: source.images.clone(),
            ..AppPackageSpec::default()
        };
        let known = self.existing_package(&source.name(), &spec).await?;
        blobs.put(&digest, &archive)?;
        self.upload_blobs(HubStore::Archives, &blobs, &[digest].into()).await?;
        let is_new = known.is_none();
        Ok((self.create_package(&source.name(), &spec, known).await?, is_new))
    }

    /// The AppPackage of this name, which must not differ from `spec`.
    pub async fn existing_package(
        &self,
        name: &str,
        spec: &AppPackageSpec,
    ) -> Result<Option<Object>> {
        let name = self.hub.object_ref(kinds::APP_PACKAGE, name);
        let Some(known) = self.cluster().get(&name).await? else { return Ok(None) };
        let stored: AppPackageSpec = known.spec()?;
        let status: AppPackageStatus = known.status().unwrap_or_default();
        let digest = status.digest.or(stored.digest);
        let has = |image: &Image| {
            let named = stored.images.iter().filter(|other| other.name == image.name);
            named
                .map(|other| other.digest.as_ref())
                .any(|digest| digest.zip(image.digest.as_ref()).is_none_or(|(a, b)| a == b))
        };
        ensure!(
            (digest.is_none() || digest == spec.digest)
                && spec.images.iter().all(has)
                && !known.is_deleting(),
            "the hub has {name} already, with other content or images; give this one a new version"
        );
        Ok(Some(known))
    }

    /// Makes the AppPackage unless it is `known`, and waits for the hub to read it.
    pub async fn create_package(
        &self,
        name: &str,
        spec: &AppPackageSpec,
        known: Option<Object>,
    ) -> Result<StoredPackage> {
        let name = self.hub.object_ref(kinds::APP_PACKAGE, name);
        let mut manifest = name.manifest(json!({"spec": spec}));
        drop_nulls(&mut manifest);
        match &known {
            None => drop(self.cluster().create(&manifest).await?),
            // Nothing else would tell the hub that its store now has what it lost, or could not fetch.
            Some(known) if !known.conditions().is_true(READY) => {
                let annotations = json!({"farside.dev/uploaded-at": jiff::Timestamp::now(), IMPORTED: manifest["spec"].to_string()});
                let patch = json!({"metadata": {"annotations": annotations}});
                self.cluster().merge_patch(&name, &patch).await?;
            }
            Some(_) => {}
        }
        let is_read = |package: &Object| {
            let conditions = package.conditions();
            let has_failed = known.is_none() && fetch_failure(package).is_some();
            conditions.is_true(READY) || conditions.is_true(STALLED) || has_failed
        };
        let pulls = !spec.images.is_empty() && known.is_none();
        let timeout = if pulls { IMAGE_PULL_TIMEOUT } else { RECONCILE_TIMEOUT };
        let read = self.hub.wait_for(&name, timeout, is_read).await;
        let stored = read.and_then(|package| match fetch_failure(&package) {
            Some(message) => Err(anyhow!("the hub cannot fetch it: {message}")),
            None => StoredPackage::from_object(package),
        });
        if stored.is_err() && known.is_none() {
            self.cluster().delete(&name).await?;
        }
        stored
    }
}
