//! Fetching once, with no Flux object: what an AppPackage names.

use std::sync::Arc;
use std::time::Duration;

use farside_api::app::{ChartSource, GitSource, Image, ImageName};
use farside_api::flux::{GitRef, HelmRepositorySpec, KustomizationSpec};
use farside_api::{Digest, Object};
use farside_artifacts::Blobs;
use farside_manifest::Tree;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::halt::Halt;
use crate::kustomization::build_plain;
use crate::source::{Keys, Listing, Shelf, Web, fetch_commit};
use crate::tool::{Tools, off_thread};

const TIMEOUT: Duration = Duration::from_secs(300);

/// In each of these, `secret` holds a login, a `ca.crt`, or both.
#[derive(Default)]
pub struct Fetcher(Web);

async fn within<T>(work: impl Future<Output = Result<T, Halt>>) -> Result<T, String> {
    let outcome = tokio::time::timeout(TIMEOUT, work).await;
    outcome.map_err(|_| "it did not arrive in 5m")?.map_err(Halt::into_message)
}

impl Fetcher {
    pub async fn file(&self, url: &str, secret: Option<Arc<Object>>) -> Result<Vec<u8>, String> {
        within(self.0.file(url, &Keys::in_secret(secret))).await
    }

    pub async fn chart(
        &self,
        source: &ChartSource,
        secret: Option<Arc<Object>>,
    ) -> Result<Vec<u8>, String> {
        let ChartSource { repository, name, version, insecure } = source;
        let is_oci = repository.starts_with("oci://");
        if *insecure && !is_oci {
            return Err("insecure is for an OCI registry; write http:// instead".into());
        }
        let type_ = if is_oci { "oci" } else { "default" };
        let spec = json!({"url": repository, "type": type_, "insecure": insecure, "timeout": "5m"});
        let spec = HelmRepositorySpec::deserialize(spec).map_err(|error| error.to_string())?;
        let mut shelf = Shelf::with(&self.0, &Keys::in_secret(secret), &spec, name)
            .map_err(Halt::into_message)?;
        let all = if is_oci {
            vec![Listing::tagged(version.clone())]
        } else {
            within(shelf.versions()).await?
        };
        let listing = all.iter().find(|listing| listing.version == *version).ok_or_else(|| {
            let some: Vec<_> = all.iter().map(|listing| &listing.version).collect();
            match farside_api::some_of(&some, some.len()) {
                none if none.is_empty() => format!("it has no chart {name:?}; correct the name"),
                some => format!("it has no version {version} of {name}; give one of {some}"),
            }
        })?;
        within(shelf.download(listing)).await
    }

    /// The objects that kustomize makes of the folder.
    pub async fn folder(
        &self,
        tools: &Tools,
        tenant: &str,
        GitSource { url, reference, path }: &GitSource,
        secret: Option<Arc<Object>>,
    ) -> Result<Vec<Value>, String> {
        let is_commit = reference.len() == 40 && reference.chars().all(|c| c.is_ascii_hexdigit());
        let named = |is_it: bool| is_it.then(|| reference.clone());
        let reference =
            GitRef { commit: named(is_commit), tag: named(!is_commit), ..GitRef::default() };
        let keys = Keys::in_secret(secret);
        let archive = within(fetch_commit(&self.0, tools, url, &reference, &keys)).await?;
        let tree =
            off_thread(move || Tree::unpack(&archive).map_err(|error| error.to_string())).await?;
        let spec = json!({"path": path, "interval": "5m", "prune": true, "sourceRef": {"kind": "", "name": ""}});
        let spec = KustomizationSpec::deserialize(spec).map_err(|error| error.to_string())?;
        build_plain(&tools.for_tenant(tenant), tree, &spec).await.map_err(Halt::into_message)
    }

    /// Puts an image in a store, and gives its digest.
    pub async fn image(
        &self,
        image: &Image,
        secret: Option<Arc<Object>>,
        to: &Blobs,
    ) -> Result<Digest, String> {
        let name = ImageName::parse(image.from.as_ref().unwrap_or(&image.name))?;
        let reference = image.digest.as_ref().map_or(name.reference.into(), Digest::to_string);
        let registry = self.0.registry(name.repository, image.insecure, &Keys::in_secret(secret));
        let copy = async { registry?.copy_image(&reference, to).await };
        copy.await.map_err(Halt::into_message)
    }

    pub async fn push_image(
        &self,
        name: &ImageName<'_>,
        is_insecure: bool,
        secret: Option<Arc<Object>>,
        image: farside_artifacts::Image,
    ) -> Result<(), String> {
        let registry = self.0.registry(name.repository, is_insecure, &Keys::in_secret(secret));
        async { registry?.push(name.reference, image).await }.await.map_err(Halt::into_message)
    }
}
