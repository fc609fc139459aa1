//! `farside release export` and `import`: a Release as one tar file, laid out as its folder is.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use farside_api::Digest;
use farside_artifacts::PublicKey;

use super::Folder;
use crate::connection::Connection;
use crate::output::print;

const BLOBS: &str = "blobs/v1/sha256/";
const MAX_DESCRIPTION_BYTES: u64 = 4 << 20;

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
    let write = || {
        let mut archive = tar::Builder::new(tempfile::NamedTempFile::new_in(
            std::path::absolute(out)?.parent().unwrap_or(out),
        )?);
        archive.append_path_with_name(folder.file(), "release.yaml")?;
        for digest in &digests {
            let added = archive.append_path_with_name(
                folder.blobs().path(digest),
                format!("{BLOBS}{}", digest.hex()),
            );
            added.with_context(|| format!("the Release's file {digest}"))?;
        }
        let file = archive.into_inner()?;
        file.as_file().sync_all()?;
        anyhow::Ok(file.persist(out)?)
    };
    write().with_context(|| format!("cannot write {}", out.display()))?;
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

/// No path in the archive is used as one: each file is known by its name, and checked against it.
fn unpack(file: &Path, folder: &Folder) -> Result<()> {
    let (mut archive, mut description) =
        (tar::Archive::new(std::fs::File::open(file)?), Vec::new());
    for entry in archive.entries()? {
        let mut entry = entry.context("it is not a whole tar file")?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
        if name == "release.yaml" {
            entry.take(MAX_DESCRIPTION_BYTES).read_to_end(&mut description)?;
        } else if let Some(Ok(digest)) =
            name.strip_prefix(BLOBS).map(|hex| Digest::try_from(format!("sha256:{hex}")))
        {
            let (mut blob, mut buffer) = (folder.blobs().receive(&digest)?, vec![0; 1 << 20]);
            blob.start_over()?;
            while let length @ 1.. = entry.read(&mut buffer)? {
                blob.write(&buffer[..length])?;
            }
            blob.finish()?;
        }
    }
    ensure!(!description.is_empty(), "it holds no release.yaml");
    farside_node::write_private(folder.file(), description)?;
    let checked = digests(folder).and_then(|digests| {
        match digests.iter().find(|digest| !folder.blobs().has(digest)) {
            Some(lacking) => anyhow::bail!("it lacks {lacking}"),
            None => Ok(()),
        }
    });
    checked.inspect_err(|_| drop(std::fs::remove_file(folder.file())))
}
