//! `farside release push`: the files go first, so that a Release never names what the hub lacks.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use farside_api::release::File;
use farside_artifacts::PublicKey;
use farside_link::HubInfo;
use futures::future::try_join_all;

use super::Folder;
use crate::commands::store;
use crate::connection::Connection;
use crate::output::print;

const AT_ONCE: usize = 4;

pub(super) async fn run(folder: &Folder, connection: &Connection) -> Result<()> {
    let release = folder.read()?;
    let (name, signed) = (release.name(), &release.body["spec"]);
    let spec = PublicKey::named_in(name, signed)?.verify(name, signed)?;
    let hub = connection.open().await?.cluster;
    let known = hub.get(&release.reference()).await?;
    ensure!(
        known.as_ref().is_none_or(|known| known.body["spec"] == *signed),
        "the hub has another Release called {name}; build this one under a new name"
    );

    let proxy = HubInfo::read(&hub).await?.proxy(&hub)?;
    let files: Vec<_> = spec
        .files()
        .map(|file| (&file.digest, file))
        .collect::<BTreeMap<_, _>>()
        .into_values()
        .collect();
    let bar = store::progress_bar(files.iter().map(|file| file.size).sum())?;
    let push = async |file: &File| {
        let open = || open(&folder.blobs().path(&file.digest), file.size);
        let pushed = store::upload(&proxy, "/blobs", (&file.digest, file.size), open, &bar).await;
        pushed.with_context(|| format!("cannot push {}; pushing again resumes", file.name))
    };
    for some in files.chunks(AT_ONCE) {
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
    ensure!(
        source.metadata()?.len() == size,
        "{} has changed; build the Release again",
        path.display()
    );
    Ok(source)
}
