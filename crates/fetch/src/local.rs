//! The work on this machine that goes with a download: temporary folders and unpacking.

use std::path::Path;

use farside_api::{Error, Result, transient};
use farside_manifest::Tree;
use tempfile::TempDir;

/// A private folder that is deleted when dropped.
pub fn temp_dir(parent: &Path) -> Result<TempDir> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    tempfile::Builder::new().permissions(private).tempdir_in(parent).map_err(disk_error)
}

pub fn disk_error(error: std::io::Error) -> Error {
    transient!("cannot write to the hub's state folder: {error}")
}

/// Runs work that would hold up other tasks.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let result = tokio::task::spawn_blocking(work).await;
    result.unwrap_or_else(|_| Err(transient!("reading it crashed, which is a bug")))
}

pub async fn unpack(archive: Vec<u8>) -> Result<Tree> {
    run_blocking(move || Tree::unpack(&archive).map_err(Error::permanent)).await
}
