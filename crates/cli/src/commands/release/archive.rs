//! `farside release export` and `import`: a Release as one tar file, laid out as its folder is.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use farside_api::Digest;
use farside_artifacts::BlobArchive;

use super::ReleaseFolder;
use crate::connection::ClusterArgs;
use crate::output::print;

const RELEASE_ARCHIVE: BlobArchive = BlobArchive {
    description: "release.yaml",
    blob_prefix: "blobs/v1/sha256/",
    max_description_mib: 4,
};

/// The files of the signed Release in a folder.
fn digests(folder: &ReleaseFolder) -> Result<BTreeSet<Digest>> {
    Ok(folder.read_verified()?.1.files().map(|file| file.digest.clone()).collect())
}

pub(super) fn export(folder: &ReleaseFolder, out: &Path) -> Result<()> {
    let digests = digests(folder)?;
    RELEASE_ARCHIVE.write(out, &std::fs::read(folder.file())?, &folder.blobs(), &digests)?;
    print(&format!("Wrote {}", out.display()))
}

pub(super) async fn import(
    file: &Path,
    dir: Option<&Path>,
    connection: &ClusterArgs,
) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let folder = ReleaseFolder { dir: dir.unwrap_or(scratch.path()).into() };
    let shown = folder.dir.display();
    ensure!(!folder.file().exists(), "{shown} holds a Release already; name another folder");
    unpack(file, &folder)
        .with_context(|| format!("cannot use {}; copy it again", file.display()))?;
    match dir {
        Some(_) => {
            print(&format!("Unpacked in {shown}; `farside release push` takes it from there"))
        }
        None => super::push::run(&folder, connection).await,
    }
}

fn unpack(file: &Path, folder: &ReleaseFolder) -> Result<()> {
    farside_node::write_private(folder.file(), RELEASE_ARCHIVE.unpack(file, &folder.blobs())?)?;
    let checked = digests(folder).and_then(|digests| {
        let missing = digests.iter().find(|digest| !folder.blobs().has(digest));
        missing.map_or(Ok(()), |missing| anyhow::bail!("it lacks {missing}"))
    });
    checked.inspect_err(|_| drop(std::fs::remove_file(folder.file())))
}
