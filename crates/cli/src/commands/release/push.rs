//! `farside release push`: the files go first, so that a Release never names what the hub lacks.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use farside_api::release::File;
use farside_link::HubInfo;
use futures::future::try_join_all;

use super::ReleaseFolder;
use crate::connection::ClusterArgs;
use crate::output::print;
use crate::transfer::{HubStore, progress_bar, upload};

const CONCURRENT_UPLOADS: usize = 4;

pub(super) async fn run(folder: &ReleaseFolder, connection: &ClusterArgs) -> Result<()> {
    let (release, spec) = folder.read_verified()?;
    let name = release.name();
    let hub = connection.open().await?.cluster;
    let known = hub.get(&release.object_ref()).await?;
    ensure!(
        known.as_ref().is_none_or(|known| known.body["spec"] == release.body["spec"]),
        "the hub has another Release called {name}; build this one under a new name"
    );

    let proxy = HubInfo::read(&hub).await?.proxy(&hub)?;
    let by_digest: BTreeMap<_, _> = spec.files().map(|file| (&file.digest, file)).collect();
    let files: Vec<_> = by_digest.into_values().collect();
    let bar = progress_bar(files.iter().map(|file| file.size).sum())?;
    let push = async |file: &File| {
        let open = || open(&folder.blobs().path(&file.digest), file.size);
        let pushed =
            upload(&proxy, &HubStore::Releases, (&file.digest, file.size), open, &bar).await;
        pushed.with_context(|| format!("cannot push {}; pushing again resumes", file.name))
    };
    for some in files.chunks(CONCURRENT_UPLOADS) {
        try_join_all(some.iter().map(|file| push(file))).await?;
    }
    bar.finish_and_clear();
    if known.is_none() {
        hub.create(&release).await?;
    }
    print(&format!("Pushed the Release {name}"))
}

fn open(path: &Path, size: u64) -> Result<std::fs::File> {
    let source =
        std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let is_same = source.metadata()?.len() == size;
    ensure!(is_same, "{} has changed; build the Release again", path.display());
    Ok(source)
}
