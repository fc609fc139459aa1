//! Sending a file to one of the hub's stores, with resume, and fetching one.

use std::io::{Read, Seek, SeekFrom};

use anyhow::Result;
use axum::http::Request;
use farside_api::Digest;
use farside_cluster::Cluster;
use farside_link::blobs::{Held, PIECE_BYTES};
use indicatif::{ProgressBar, ProgressStyle};

/// In a row, with no headway between.
const MAX_DETOURS: usize = 20;

pub fn progress_bar(bytes: u64) -> Result<ProgressBar> {
    Ok(ProgressBar::new(bytes)
        .with_style(ProgressStyle::with_template("Pushing {bar:30} {bytes}/{total_bytes}")?))
}

pub async fn download(
    proxy: &Cluster,
    store: &str,
    digest: &Digest,
    mut to: impl FnMut(&[u8]) -> std::io::Result<()>,
) -> Result<()> {
    let request = Request::get(format!("{store}/{digest}/content")).body(Vec::new())?;
    let mut body = Box::pin(proxy.send_slowly(proxy.client().request_stream(request)).await?);
    let mut buffer = vec![0; 1 << 18];
    while let length @ 1.. = futures::AsyncReadExt::read(&mut body, &mut buffer).await? {
        to(&buffer[..length])?;
    }
    Ok(())
}

/// `store` is the path of the store at the proxy. `open` is called only if the hub lacks some of it.
pub async fn upload<R: Read + Seek>(
    proxy: &Cluster,
    store: &str,
    (digest, size): (&Digest, u64),
    open: impl FnOnce() -> Result<R>,
    bar: &ProgressBar,
) -> Result<()> {
    // A connection of its own keeps a file's pieces with one of the hub's replicas.
    let own = (size > PIECE_BYTES)
        .then(|| Cluster::connect(proxy.name(), proxy.config().clone()))
        .transpose()?;
    let proxy = own.as_deref().unwrap_or(proxy);
    let held = async || {
        let request = Request::get(format!("{store}/{digest}")).body(Vec::new())?;
        anyhow::Ok(match proxy.send_slowly(proxy.client().request(request)).await? {
            Held::Whole => None,
            Held::Bytes(held) => Some(if held < size { held } else { 0 }),
        })
    };
    let Some(mut offset) = held().await? else {
        bar.inc(size);
        return Ok(());
    };
    let (mut source, mut shown, mut detours) = (open()?, 0, 0);
    loop {
        source.seek(SeekFrom::Start(offset))?;
        let mut piece = Vec::with_capacity(PIECE_BYTES.min(size) as usize);
        let length = (&mut source).take(PIECE_BYTES).read_to_end(&mut piece)? as u64;
        let request = Request::put(format!("{store}/{digest}/{size}/{offset}")).body(piece)?;
        offset = match proxy.send_slowly(proxy.client().request_text(request)).await {
            // It has reached another replica all the same.
            Err(error) if error.is_conflict() && detours < MAX_DETOURS => {
                detours += 1;
                held().await?.unwrap_or(size)
            }
            sent => sent.map(|_| offset + length)?,
        };
        if offset > shown {
            bar.inc(offset - shown);
            (shown, detours) = (offset, 0);
        }
        if length == 0 || offset >= size {
            return Ok(());
        }
    }
}
