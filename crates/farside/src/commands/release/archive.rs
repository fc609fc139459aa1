//! `farside release export` and `import`: a Release as one tar file, laid out as its folder is.

use std::collections::BTreeSet;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use farside_api::Digest;
use farside_artifacts::PublicKey;

use super::Folder;
use crate::commands::blob_archive::BlobArchive;
use crate::connection::Connection;
use crate::output::print;

const LAYOUT: BlobArchive =
    BlobArchive { description: "release.yaml", blobs: "blobs/v1/sha256/", most_mib: 4 };

/// The files of the signed Release in a folder.
fn digests(folder: &Folder) -> Result<BTreeSet<Digest>> {
    let release = folder.read()?;
    let (name, signed) = (release.name(), &release.body["spec"]);
    Ok(PublicKey::named_in(name, signed)?
        .verify(name, signed)?
        .files()
        .map(|file| file.digest.clone())
        .collect())
}

pub(super) fn export(folder: &Folder, out: &Path) -> Result<()> {
    let digests = digests(folder)?;
    LAYOUT.write(out, &std::fs::read(folder.file())?, &folder.blobs(), &digests)?;
    print(&format!("Wrote {}", out.display()))
}

pub(super) async fn import(
    file: &Path,
    keep_in: Option<&Path>,
    connection: &Connection,
) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let folder = Folder { dir: keep_in.unwrap_or(scratch.path()).into() };
    ensure!(
        !folder.file().exists(),
        "{} holds a Release already; name another folder",
        folder.dir.display()
    );
    unpack(file, &folder)
        .with_context(|| format!("cannot use {}; copy it again", file.display()))?;
    match keep_in {
        Some(kept) => print(&format!(
            "Unpacked in {}; `farside release push` takes it from there",
            kept.display()
        )),
        None => super::push::run(&folder, connection).await,
    }
}

fn unpack(file: &Path, folder: &Folder) -> Result<()> {
    farside_node::write_private(folder.file(), LAYOUT.unpack(file, &folder.blobs())?)?;
    let checked = digests(folder).and_then(|digests| {
        match digests.iter().find(|digest| !folder.blobs().has(digest)) {
            Some(lacking) => anyhow::bail!("it lacks {lacking}"),
            None => Ok(()),
        }
    });
    checked.inspect_err(|_| drop(std::fs::remove_file(folder.file())))
}
