//! Blobs over HTTP, with resume.

use std::io::{self, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::http::{HeaderMap, Response, StatusCode, header};
use farside_artifacts::Incoming;
use futures::StreamExt;

/// An upload is sent in pieces of this size.
pub const PIECE_BYTES: u64 = 8 << 20;
const CHUNK_BYTES: usize = 256 << 10;
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// How much of a blob the hub has.
#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Held {
    Whole,
    Bytes(u64),
}

/// A file from `offset` on, and how many bytes that is.
fn read(file: &Path, offset: u64) -> io::Result<(Body, u64)> {
    let mut file = std::fs::File::open(file)?;
    let length = file.metadata()?.len().saturating_sub(offset);
    file.seek(SeekFrom::Start(offset))?;
    let chunks =
        tokio_util::io::ReaderStream::with_capacity(tokio::fs::File::from_std(file), CHUNK_BYTES);
    Ok((Body::from_stream(chunks), length))
}

/// Answers a GET, whose Range may be `bytes=N-`.
pub fn answer(file: &Path, request: &HeaderMap) -> io::Result<Response<Body>> {
    let range = request.get(header::RANGE).and_then(|range| range.to_str().ok());
    let offset =
        range.and_then(|range| range.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok());
    let offset = offset.filter(|offset| file.metadata().is_ok_and(|file| *offset < file.len()));
    let (body, length) = read(file, offset.unwrap_or(0))?;
    let mut response = Response::builder().header(header::CONTENT_LENGTH, length);
    if let Some(offset) = offset {
        let range = format!("bytes {offset}-{}/{}", offset + length - 1, offset + length);
        response =
            response.status(StatusCode::PARTIAL_CONTENT).header(header::CONTENT_RANGE, range);
    }
    response.body(body).map_err(io::Error::other)
}

/// Reads on to the end of a piece that is refused. Its sender would otherwise find the connection
/// broken, and never learn why.
pub async fn discard(chunks: &mut BodyDataStream) {
    let mut left = 2 * PIECE_BYTES;
    while let Ok(Some(Ok(chunk))) = tokio::time::timeout(STALL_TIMEOUT, chunks.next()).await
        && let Some(rest) = left.checked_sub(chunk.len() as u64)
    {
        left = rest;
    }
}

/// Adds a body to a blob, and puts the blob in place once it has `size` bytes. What arrives before
/// a break is kept. `whole` says that the body is all that there is.
pub async fn write(
    mut blob: Incoming,
    chunks: &mut BodyDataStream,
    size: u64,
    whole: bool,
) -> io::Result<Held> {
    while let Some(chunk) = tokio::time::timeout(STALL_TIMEOUT, chunks.next()).await? {
        blob.write(&chunk.map_err(io::Error::other)?)?;
        if blob.received() > size {
            break;
        }
    }
    if blob.received() < size && !whole {
        return Ok(Held::Bytes(blob.received()));
    }
    tokio::task::spawn_blocking(move || blob.finish()).await?.map(|()| Held::Whole)
}
