//! Packages on their way to the hub's store and back.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::app::{AppPackageSpec, ChartSource, GitSource, IMPORTED, Image, ImageName};
use farside_api::flux::LocalRef;
use farside_api::{Digest, GoDuration, Object, READY, STALLED, kinds};
use farside_apps::package::{Files, Hints, Package};
use farside_apps::{FETCH_FAILED, Shelved, names};
use farside_artifacts::Blobs;
use farside_cluster::{Cluster, drop_nulls};
use farside_link::HubInfo;
use serde_json::{Value, json};

use super::client::Apps;
use super::warn;
use crate::commands::blob_archive::BlobArchive;
use crate::commands::store;
use crate::connection::PATIENCE;

const OCI_ARCHIVE: BlobArchive =
    BlobArchive { description: "index.json", blobs: "blobs/sha256/", most_mib: 4 };
const IMAGE_PATIENCE: GoDuration = GoDuration(Duration::from_secs(3 * 3600));

/// The hub's two stores of a namespace.
#[derive(Clone, Copy)]
pub(super) enum Shelf {
    Archives,
    Images,
}

/// Where the hub fetches a package, and the images that it holds with it.
#[derive(clap::Args, Default)]
pub(super) struct Origin {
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
pub(super) struct Source {
    pub files: Files,
    pub package: Arc<Package>,
    /// The AppPackage, if that is where it came from.
    pub stored_as: Option<Shelved>,
    pub images: Vec<Image>,
}

impl Source {
    pub fn of(files: Files, hints: &Hints) -> Result<Self> {
        Ok(Self {
            package: Package::whole(&files, hints)?.into(),
            files,
            stored_as: None,
            images: Vec::new(),
        })
    }

    /// That of its AppPackage.
    pub fn name(&self) -> String {
        let stored = self.stored_as.as_ref().map(|stored| stored.object.name().into());
        stored.unwrap_or_else(|| names::package(&self.package.contents))
    }
}

fn secret(name: &Option<String>) -> Option<LocalRef> {
    name.clone().map(|name| LocalRef { name })
}

/// Unpacks an OCI archive, and gives its image's digest and blobs.
fn unpack_image(file: &Path, to: &Blobs) -> Result<(Digest, BTreeSet<Digest>)> {
    let index: Value =
        serde_json::from_slice(&OCI_ARCHIVE.unpack(file, to)?).context("its index.json")?;
    let listed = index["manifests"].as_array().into_iter().flatten();
    let digests: BTreeSet<_> = listed.filter_map(|entry| entry["digest"].as_str()).collect();
    let only = digests.first().filter(|_| digests.len() == 1).context("it must hold one image")?;
    let digest = Digest::try_from(only.to_string()).map_err(|why| anyhow!(why))?;
    let blobs = to
        .image(&digest)
        .map_err(|lacking| anyhow!("{lacking} is missing, or is not for Linux on x86-64"))?;
    Ok((digest, blobs))
}

impl Apps {
    /// Takes `apppackage/NAME` too.
    pub async fn source(&self, path: &Path, hints: Hints, origin: &Origin) -> Result<Source> {
        let text = path.to_string_lossy().into_owned();
        let (mut spec, version) = (AppPackageSpec::default(), || {
            hints.version.clone().context("give its version with -v")
        });
        let oci = text.rsplit_once('/').filter(|_| text.starts_with("oci://"));
        if let Some((repository, name)) =
            origin.repo.as_deref().map(|repo| (repo, text.as_str())).or(oci)
        {
            let insecure = origin.insecure && repository.starts_with("oci://");
            let (repository, name, version) = (repository.into(), name.into(), version()?);
            spec.chart = Some(ChartSource { repository, name, version, insecure });
        } else if let Some(url) = origin.git.clone() {
            spec.git = Some(GitSource { url, reference: version()?, path: Some(text) });
        } else if let Some(name) = text.strip_prefix("apppackage/").filter(|_| !path.exists()) {
            ensure!(
                origin.images.is_empty() && origin.secret.is_none(),
                "an AppPackage cannot be changed"
            );
            return self.fetch(name).await;
        } else {
            ensure!(origin.secret.is_none(), "--secret is for --repo, --git or an oci:// chart");
            let read = async { Source::of(Files::load(path).await?, &hints) };
            let source = read.await.with_context(|| super::offline::shown(path))?;
            warn(&source.package.contents.warnings);
            return Ok(Source { images: self.images(origin).await?, ..source });
        }
        self.require_hub().await?;
        (spec.application, spec.format) = (hints.name, hints.form);
        (spec.secret_ref, spec.images) = (secret(&origin.secret), self.images(origin).await?);
        let known = self.cluster().get(&self.name(kinds::APP_PACKAGE, &spec.name())).await?;
        self.fetch(self.register(&spec.name(), &spec, known).await?.object.name()).await
    }

    /// Uploads those that come as files.
    async fn images(&self, origin: &Origin) -> Result<Vec<Image>> {
        let mut images = Vec::new();
        for given in &origin.images {
            let (name, file) = given
                .split_once('=')
                .map_or((&given[..], None), |(a, b)| (a, Some(PathBuf::from(b))));
            ImageName::parse(name).map_err(|why| anyhow!("--image: {why}"))?;
            let (secret_ref, insecure) = (secret(&origin.image_secret), origin.insecure);
            let mut image = Image { name: name.into(), secret_ref, insecure, ..Image::default() };
            if let Some(file) = file {
                let scratch = tempfile::tempdir()?;
                let blobs = Blobs::at(scratch.path());
                let unpacked = unpack_image(&file, &blobs);
                let (digest, all) = unpacked
                    .with_context(|| format!("cannot use {} as an OCI archive", file.display()))?;
                self.send(Shelf::Images, &blobs, &all).await?;
                image.digest = Some(digest);
            }
            images.push(image);
        }
        Ok(images)
    }

    pub async fn shelved(&self, name: &str) -> Result<Shelved> {
        let name = self.name(kinds::APP_PACKAGE, name);
        let found = self.cluster().get(&name).await?;
        Shelved::of(found.with_context(|| format!("{name} does not exist; upload it"))?.into())
    }

    /// The proxy, and a store's path there.
    async fn reach(&self, shelf: Shelf) -> Result<(Arc<Cluster>, String)> {
        let namespace = &self.hub.namespace;
        ensure!(farside_api::is_label(namespace), "{namespace:?} is not a namespace's name");
        let shelf = match shelf {
            Shelf::Archives => "archives",
            Shelf::Images => "images",
        };
        let proxy = HubInfo::read(self.cluster()).await?.proxy(self.cluster())?;
        Ok((proxy, format!("/packages/{namespace}/{shelf}")))
    }

    pub async fn send(&self, shelf: Shelf, from: &Blobs, digests: &BTreeSet<Digest>) -> Result<()> {
        let sizes = digests.iter().map(|digest| Ok((digest, from.path(digest).metadata()?.len())));
        let (sizes, (proxy, path)) = (sizes.collect::<Result<Vec<_>>>()?, self.reach(shelf).await?);
        let bar = store::progress_bar(sizes.iter().map(|(_, size)| size).sum())?;
        for (digest, size) in sizes {
            store::upload(
                &proxy,
                &path,
                (digest, size),
                || Ok(std::fs::File::open(from.path(digest))?),
                &bar,
            )
            .await?;
        }
        bar.finish_and_clear();
        Ok(())
    }

    pub async fn receive(
        &self,
        shelf: Shelf,
        digest: &Digest,
        to: impl FnMut(&[u8]) -> std::io::Result<()>,
    ) -> Result<()> {
        let (proxy, path) = self.reach(shelf).await?;
        crate::commands::store::download(&proxy, &path, digest, to).await
    }

    pub async fn fetch(&self, name: &str) -> Result<Source> {
        let (shelved, mut archive) = (self.shelved(name).await?, Vec::new());
        self.receive(Shelf::Archives, &shelved.digest, |bytes| archive.write_all(bytes)).await?;
        let (files, package) =
            shelved.read(&archive).with_context(|| shelved.object.reference().to_string())?;
        Ok(Source { files, package: package.into(), stored_as: Some(shelved), images: Vec::new() })
    }

    /// Gives the AppPackage once the hub has read it, and whether it is new.
    pub async fn store(&self, source: &Source) -> Result<(Shelved, bool)> {
        if let Some(stored) = &source.stored_as {
            return Ok((self.shelved(stored.object.name()).await?, false));
        }
        self.require_hub().await?;
        let (archive, contents, scratch) =
            (source.files.pack()?, &source.package.contents, tempfile::tempdir()?);
        let (digest, blobs) = (Digest::of(&archive), Blobs::at(scratch.path()));
        let spec = AppPackageSpec {
            digest: Some(digest.clone()),
            application: Some(contents.application.clone()),
            version: Some(contents.version.clone()),
            format: Some(contents.format),
            images: source.images.clone(),
            ..AppPackageSpec::default()
        };
        let known = self.namesake(&source.name(), &spec).await?;
        blobs.put(&digest, &archive)?;
        self.send(Shelf::Archives, &blobs, &[digest].into()).await?;
        let is_new = known.is_none();
        Ok((self.register(&source.name(), &spec, known).await?, is_new))
    }

    /// The AppPackage of this name, which must not differ from `spec`.
    pub async fn namesake(&self, name: &str, spec: &AppPackageSpec) -> Result<Option<Object>> {
        let name = self.name(kinds::APP_PACKAGE, name);
        let Some(known) = self.cluster().get(&name).await? else { return Ok(None) };
        let (own, digest): (AppPackageSpec, _) = (known.spec()?, known.text("/status/digest"));
        let digest = digest.map(String::from).or(own.digest.as_ref().map(Digest::to_string));
        let has = |image: &Image| {
            own.images.iter().any(|own| {
                own.name == image.name
                    && own.digest.as_ref().zip(image.digest.as_ref()).is_none_or(|(a, b)| a == b)
            })
        };
        ensure!(
            (digest.is_none() || digest == spec.digest.as_ref().map(Digest::to_string))
                && spec.images.iter().all(has)
                && !known.is_deleting(),
            "the hub has {name} already, with other content or images; give this one a new version"
        );
        Ok(Some(known))
    }

    /// Makes the AppPackage unless it is `known`, and waits for the hub to read it.
    pub async fn register(
        &self,
        name: &str,
        spec: &AppPackageSpec,
        known: Option<Object>,
    ) -> Result<Shelved> {
        let name = self.name(kinds::APP_PACKAGE, name);
        let mut manifest = name.manifest(json!({"spec": spec}));
        drop_nulls(&mut manifest);
        match &known {
            None => drop(self.cluster().create(&Object::from_value(manifest)?).await?),
            // Nothing else would tell the hub that its store now has what it lost, or could not fetch.
            Some(known) if !known.conditions().is_true(READY) => {
                let annotations = json!({"farside.dev/uploaded-at": jiff::Timestamp::now(), IMPORTED: manifest["spec"].to_string()});
                self.cluster()
                    .merge(&name, &json!({"metadata": {"annotations": annotations}}))
                    .await?;
            }
            Some(_) => {}
        }
        let is_read = |package: &Object| {
            let conditions = package.conditions();
            let has_failed =
                conditions.get(READY).is_some_and(|ready| ready.reason == FETCH_FAILED);
            conditions.is_true(READY)
                || conditions.is_true(STALLED)
                || (has_failed && known.is_none())
        };
        let patience =
            if spec.images.is_empty() || known.is_some() { PATIENCE } else { IMAGE_PATIENCE };
        let stored = self.hub.until(&name, patience, is_read).await.and_then(|package| {
            let failure = package
                .conditions()
                .get(READY)
                .filter(|ready| ready.reason == FETCH_FAILED)
                .cloned();
            failure.map_or_else(
                || Shelved::of(package),
                |ready| Err(anyhow!("the hub cannot fetch it: {}", ready.message)),
            )
        });
        if stored.is_err() && known.is_none() {
            self.cluster().delete(&name).await?;
        }
        stored
    }
}
