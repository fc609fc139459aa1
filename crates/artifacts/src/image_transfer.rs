//! Copying images between a registry and the blob store.

use farside_api::app::{Image, ImageName};
use farside_api::{Digest, Error, Result};
use farside_fetch::local::{disk_error, run_blocking};
use farside_fetch::{Fetcher, Login, Registry};

use crate::{Blobs, MAX_MANIFEST_BYTES, Manifest};

/// With more than this, an index is no image of one platform.
const MAX_MANIFESTS: usize = 32;

/// Copies an image to a store, and gives its digest. Blobs that are there are not fetched.
pub async fn pull_image(
    fetcher: &Fetcher,
    image: &Image,
    secret: Login,
    store: &Blobs,
) -> Result<Digest> {
    let name = ImageName::parse(image.from.as_ref().unwrap_or(&image.name))?;
    let mut registry = fetcher.registry(name.repository, image.insecure, secret)?;
    let mut queue = vec![image.digest.as_ref().map_or(name.reference.into(), Digest::to_string)];
    let mut root = None;
    for _ in 0..MAX_MANIFESTS {
        let Some(reference) = queue.pop() else { break };
        let text = registry.manifest_or_index(&reference).await?;
        let manifest = Manifest::parse(&text).filter(|_| text.len() as u64 <= MAX_MANIFEST_BYTES);
        let manifest =
            manifest.ok_or_else(|| registry.error("it has no image for Linux on x86-64"))?;
        for (digest, size) in manifest.blobs.iter().filter(|(digest, _)| !store.has(digest)) {
            pull_blob(&mut registry, digest, *size, store).await?;
        }
        queue.extend(manifest.manifests.iter().map(Digest::to_string));
        let digest = Digest::sha256(&text);
        store.put(&digest, &text).map_err(|error| registry.error(disk_error(error)))?;
        root.get_or_insert(digest);
    }
    let root = root.filter(|root| store.image(root).is_ok());
    Ok(root.ok_or_else(|| registry.error("its index has too many parts"))?)
}

async fn pull_blob(
    registry: &mut Registry,
    digest: &Digest,
    size: u64,
    store: &Blobs,
) -> Result<()> {
    let mut download = registry.blob(digest).await?;
    let failed = |error: std::io::Error| registry.error(format_args!("its blob {digest}: {error}"));
    let mut blob = store.receive(digest).map_err(failed)?;
    blob.truncate().map_err(failed)?;
    while let Some(chunk) = download.chunk().await?
        && blob.received() < size
    {
        blob.write(&chunk).map_err(failed)?;
    }
    let finished = run_blocking(move || blob.finish().map_err(Error::transient)).await;
    Ok(finished.map_err(|error| registry.error(error))?)
}

impl crate::Image {
    pub async fn push(self, registry: Registry, reference: &str) -> Result<()> {
        let Self { layer, config, manifest } = self;
        Ok(registry.push(reference, vec![layer, config], Self::MEDIA_TYPE, &manifest).await?)
    }
}
