//! Sending a file to one of the hub's stores, with resume, and fetching one.

use std::io::{Read, Seek, SeekFrom};

use anyhow::Result;
use axum::http::Request;
use farside_api::Digest;
use farside_cluster::Cluster;
use farside_link::blobs::Held;
use indicatif::{ProgressBar, ProgressStyle};

const PIECE_BYTES: u64 = 8 << 20;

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
    let held = proxy.client().request(Request::get(format!("{store}/{digest}")).body(Vec::new())?);
    let mut offset = match proxy.send_slowly(held).await? {
        Held::Whole => {
            bar.inc(size);
            return Ok(());
        }
        Held::Bytes(held) if held < size => held,
        Held::Bytes(_) => 0,
    };
    bar.inc(offset);
    let mut source = open()?;
    source.seek(SeekFrom::Start(offset))?;
    loop {
        let mut piece = Vec::with_capacity(PIECE_BYTES.min(size) as usize);
        let length = (&mut source).take(PIECE_BYTES).read_to_end(&mut piece)? as u64;
        let request = Request::put(format!("{store}/{digest}/{size}/{offset}")).body(piece)?;
        proxy.send_slowly(proxy.client().request_text(request)).await?;
        bar.inc(length);
        offset += length;
        if length == 0 || offset >= size {
            return Ok(());
        }
    }
}
