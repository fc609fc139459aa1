//! Sending a file to one of the hub's stores, with resume.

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
