//! The cache of unpacked packages: `programs/v1/<name>-<start of its SHA-256>`.
//!
//! A package is unpacked in a temporary folder, under a lock, and renamed when complete. So a folder
//! in the cache is complete, whoever else is running and wherever a download was interrupted.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tokio::task::spawn_blocking;

use super::catalog::Pin;
use super::download::{self, MirrorClient};
use super::{Mirrors, debian};

pub(super) async fn unpacked(sources: &Mirrors, name: &str, pin: &Pin) -> Result<PathBuf> {
    let root = sources.cache.join("programs/v1");
    let stem = format!("{name}-{}", &pin.sha256[..12]);
    let target = root.join(&stem);
    let is_done = || target.is_dir() && sources.save_to.is_none();
    if is_done() {
        return Ok(target);
    }
    let lock =
        fs::create_dir_all(&root).and_then(|()| File::create(root.join(format!("{stem}.lock"))));
    let advice = "set FARSIDE_CACHE to another folder";
    let lock = lock.with_context(|| format!("cannot write to {}; {advice}", root.display()))?;
    let _lock = spawn_blocking(move || lock.lock().map(|()| lock)).await??;
    if is_done() {
        return Ok(target);
    }

    let work = root.join(format!("{stem}.partial"));
    if work.exists() {
        fs::remove_dir_all(&work)?;
    }
    fs::create_dir(&work)?;
    let archive = fetch_package(sources, name, pin, &work).await?;
    if let Some(folder) = &sources.save_to {
        download::verify(&archive, &pin.sha256).context(
            "Debian has replaced the pinned build, and only pinned ones can be checked offline",
        )?;
        let saved = fs::create_dir_all(folder)
            .and_then(|()| fs::copy(&archive, folder.join(pin.file_name())));
        saved.with_context(|| format!("cannot write to {}", folder.display()))?;
    }
    if !target.is_dir() {
        let tree = work.join("tree");
        spawn_blocking(move || unpack(&archive, &tree)).await??;
        fs::rename(work.join("tree"), &target)?;
    }
    fs::remove_dir_all(&work)?;
    Ok(target)
}

/// A verified package file.
async fn fetch_package(sources: &Mirrors, name: &str, pin: &Pin, work: &Path) -> Result<PathBuf> {
    if let Some(folder) = &sources.offline {
        let file = folder.join(pin.file_name());
        download::verify(&file, &pin.sha256).context(
            "fill FARSIDE_PACKAGES with `farside programs --save FOLDER` on a connected machine",
        )?;
        return Ok(file);
    }
    let fetcher = &farside_fetch::Fetcher::for_mirrors();
    let file = work.join(pin.file_name());
    let Some(suite) = &pin.suite else {
        let channel = MirrorClient { fetcher, url: &sources.conda };
        let advice = "check the network, or set FARSIDE_CONDA_MIRROR or FARSIDE_PACKAGES";
        let path = &pin.file;
        let is_found = channel.fetch(path, Some(&pin.sha256), &file).await.context(advice)?;
        ensure!(is_found, "the channel has no {path}; set FARSIDE_CONDA_MIRROR to one that has");
        return Ok(file);
    };

    let mut failure = anyhow::anyhow!("no Debian mirror is configured");
    for url in &sources.debian {
        let mirror = MirrorClient { fetcher, url };
        let attempt = async {
            if !mirror.fetch(&pin.file, Some(&pin.sha256), &file).await? {
                let keyring = &sources.debian_keyring;
                let next = debian::current_build(&mirror, keyring, suite, name, work).await?;
                eprintln!("Debian has dropped {}; taking {}", pin.file_name(), next.file_name());
                let is_found = mirror.fetch(&next.file, Some(&next.sha256), &file).await?;
                ensure!(is_found, "the mirror lists {} but does not have it", next.file);
            }
            Ok(())
        };
        match attempt.await {
            Ok(()) => return Ok(file),
            Err(error) => failure = error,
        }
    }
    Err(failure.context("check the network, or set FARSIDE_DEBIAN_MIRROR or FARSIDE_PACKAGES"))
}

fn unpack(archive: &Path, tree: &Path) -> Result<()> {
    fs::create_dir(tree)?;
    if archive.extension().is_some_and(|extension| extension == "deb") {
        unpack_deb(archive, tree)?;
    } else {
        rattler_package_streaming::fs::extract(archive, tree)?;
        super::relocate::relocate(tree)?;
    }
    // The rename that follows must not reach the disk before the files do.
    Ok(rustix::fs::syncfs(File::open(tree)?)?)
}

fn unpack_deb(archive: &Path, tree: &Path) -> Result<()> {
    let mut members = ar::Archive::new(File::open(archive)?);
    while let Some(member) = members.next_entry() {
        let member = member?;
        let data: Box<dyn Read> = match member.header().identifier() {
            b"data.tar.xz" => Box::new(liblzma::read::XzDecoder::new(member)),
            b"data.tar.gz" => Box::new(flate2::read::GzDecoder::new(member)),
            _ => continue,
        };
        return Ok(tar::Archive::new(data).unpack(tree)?);
    }
    bail!("{} holds no data.tar.xz or data.tar.gz", archive.display())
}
