//! Blobs over HTTP, with resume.

use std::io::{self, Seek, SeekFrom};
use std::path::Path;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use axum::http::{HeaderMap, Response, StatusCode, header};
use farside_artifacts::BlobWriter;
use futures::StreamExt;

/// An upload is sent in pieces of this size.
pub const PIECE_BYTES: u64 = 8 << 20;
const CHUNK_BYTES: usize = 256 << 10;
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// How much of a blob the hub has.
#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum UploadProgress {
    Whole,
    Bytes(u64),
}

/// A file from `offset` on, and how many bytes that is.
fn body_from(file: &Path, offset: u64) -> io::Result<(Body, u64)> {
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
    let (body, length) = body_from(file, offset.unwrap_or(0))?;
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
    let mut remaining = 2 * PIECE_BYTES;
    while let Ok(Some(Ok(chunk))) = tokio::time::timeout(STALL_TIMEOUT, chunks.next()).await
        && let Some(rest) = remaining.checked_sub(chunk.len() as u64)
    {
        remaining = rest;
    }
}

/// Appends a body to a blob, and commits the blob once it has `size` bytes or this is the last
/// piece. What arrives before an interruption is kept.
pub async fn write(
    mut blob: BlobWriter,
    chunks: &mut BodyDataStream,
    size: u64,
    is_last_piece: bool,
) -> io::Result<UploadProgress> {
    while let Some(chunk) = tokio::time::timeout(STALL_TIMEOUT, chunks.next()).await? {
        blob.write(&chunk.map_err(io::Error::other)?)?;
        if blob.received() > size {
            break;
        }
    }
    if blob.received() < size && !is_last_piece {
        return Ok(UploadProgress::Bytes(blob.received()));
    }
    tokio::task::spawn_blocking(move || blob.finish()).await?.map(|()| UploadProgress::Whole)
}
