//! Sending a file to one of the hub's stores, with resume, and fetching one.

use std::io::{Read, Seek, SeekFrom};

use anyhow::{Result, ensure};
use axum::http::Request;
use farside_api::Digest;
use farside_artifacts::Blobs;
use farside_cluster::Cluster;
use farside_link::blobs::{PIECE_BYTES, UploadProgress};
use indicatif::{ProgressBar, ProgressStyle};

/// In a row, with no progress between.
const MAX_CONFLICTS: usize = 20;

/// One of the hub's blob stores. The last two are a namespace's.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HubStore {
    Releases,
    Archives(String),
    Images(String),
}

impl HubStore {
    /// Its route at the proxy.
    fn path(&self) -> Result<String> {
        let (namespace, contents) = match self {
            Self::Releases => return Ok("/blobs".into()),
            Self::Archives(namespace) => (namespace, "archives"),
            Self::Images(namespace) => (namespace, "images"),
        };
        ensure!(farside_api::is_dns_label(namespace), "{namespace:?} is not a namespace's name");
        Ok(format!("/packages/{namespace}/{contents}"))
    }
}

pub fn progress_bar(bytes: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("Pushing {bar:30} {bytes}/{total_bytes}")?;
    Ok(ProgressBar::new(bytes).with_style(style))
}

/// One after another, with a progress bar.
pub async fn upload_all(
    proxy: &Cluster,
    from: &Blobs,
    blobs: &[(&HubStore, &Digest)],
) -> Result<()> {
    let sizes = blobs.iter().map(|(_, digest)| Ok(from.path(digest).metadata()?.len()));
    let sizes = sizes.collect::<Result<Vec<_>>>()?;
    let bar = progress_bar(sizes.iter().sum())?;
    for ((store, digest), size) in blobs.iter().zip(sizes) {
        let open = || Ok(std::fs::File::open(from.path(digest))?);
        upload(proxy, store, (digest, size), open, &bar).await?;
    }
    bar.finish_and_clear();
    Ok(())
}

pub async fn download(
    proxy: &Cluster,
    store: &HubStore,
    digest: &Digest,
    mut to: impl FnMut(&[u8]) -> std::io::Result<()>,
) -> Result<()> {
    let request = Request::get(format!("{}/{digest}/content", store.path()?)).body(Vec::new())?;
    let mut body =
        Box::pin(proxy.send_without_timeout(proxy.client().request_stream(request)).await?);
    let mut buffer = vec![0; 1 << 18];
    while let length @ 1.. = futures::AsyncReadExt::read(&mut body, &mut buffer).await? {
        to(&buffer[..length])?;
    }
    Ok(())
}

/// `open` is called only if the hub lacks some of it.
pub async fn upload<R: Read + Seek>(
    proxy: &Cluster,
    store: &HubStore,
    (digest, size): (&Digest, u64),
    open: impl FnOnce() -> Result<R>,
    bar: &ProgressBar,
) -> Result<()> {
    let store = store.path()?;
    // A connection of its own keeps a file's pieces with one of the hub's replicas.
    let connect = || Cluster::connect(proxy.name(), proxy.config().clone());
    let dedicated = (size > PIECE_BYTES).then(connect).transpose()?;
    let proxy = dedicated.as_deref().unwrap_or(proxy);
    let stored_bytes = async || {
        let request = Request::get(format!("{store}/{digest}")).body(Vec::new())?;
        let progress = proxy.send_without_timeout(proxy.client().request(request)).await?;
        let UploadProgress::Bytes(stored) = progress else { return anyhow::Ok(None) };
        Ok(Some(if stored < size { stored } else { 0 }))
    };
    let Some(mut offset) = stored_bytes().await? else {
        bar.inc(size);
        return Ok(());
    };
    let mut source = open()?;
    let mut shown = 0;
    let mut conflicts = 0;
    loop {
        source.seek(SeekFrom::Start(offset))?;
        let mut piece = Vec::with_capacity(PIECE_BYTES.min(size) as usize);
        let length = (&mut source).take(PIECE_BYTES).read_to_end(&mut piece)? as u64;
        let request = Request::put(format!("{store}/{digest}/{size}/{offset}")).body(piece)?;
        offset = match proxy.send_without_timeout(proxy.client().request_text(request)).await {
            // It has reached another replica all the same.
            Err(error) if error.is_conflict() && conflicts < MAX_CONFLICTS => {
                conflicts += 1;
                stored_bytes().await?.unwrap_or(size)
            }
            sent => sent.map(|_| offset + length)?,
        };
        if offset > shown {
            bar.inc(offset - shown);
            (shown, conflicts) = (offset, 0);
        }
        if length == 0 || offset >= size {
            return Ok(());
        }
    }
}
