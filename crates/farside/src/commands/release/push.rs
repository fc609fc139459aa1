//! `farside release push`: the files go first, so that a Release never names what the hub lacks.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use axum::http::Request;
use farside_api::release::File;
use farside_artifacts::PublicKey;
use farside_cluster::Cluster;
use farside_link::HubInfo;
use farside_link::blobs::Held;
use futures::future::try_join_all;
use indicatif::{ProgressBar, ProgressStyle};

use super::Folder;
use crate::connection::Connection;
use crate::output::print;

const PIECE_BYTES: u64 = 8 << 20;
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

    let store = HubInfo::read(&hub).await?.proxy(&hub)?;
    let files: Vec<_> = spec
        .files()
        .map(|file| (&file.digest, file))
        .collect::<BTreeMap<_, _>>()
        .into_values()
        .collect();
    let bar = ProgressBar::new(files.iter().map(|file| file.size).sum());
    bar.set_style(ProgressStyle::with_template("Pushing {bar:30} {bytes}/{total_bytes}")?);
    let push = async |file: &File| {
        let pushed = upload(&store, file, &folder.blobs().path(&file.digest), &bar).await;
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

async fn upload(store: &Cluster, file: &File, path: &Path, bar: &ProgressBar) -> Result<()> {
    let held =
        store.client().request(Request::get(format!("/blobs/{}", file.digest)).body(Vec::new())?);
    let mut offset = match store.send_slowly(held).await? {
        Held::Whole => {
            bar.inc(file.size);
            return Ok(());
        }
        Held::Bytes(held) => {
            if held < file.size {
                held
            } else {
                0
            }
        }
    };
    bar.inc(offset);
    let mut source =
        std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        source.metadata()?.len() == file.size,
        "{} has changed; build the Release again",
        path.display()
    );
    source.seek(SeekFrom::Start(offset))?;
    loop {
        let mut piece = Vec::with_capacity(PIECE_BYTES.min(file.size) as usize);
        let length = (&mut source).take(PIECE_BYTES).read_to_end(&mut piece)? as u64;
        let request =
            Request::put(format!("/blobs/{}/{}/{offset}", file.digest, file.size)).body(piece)?;
        store.send_slowly(store.client().request_text(request)).await?;
        bar.inc(length);
        offset += length;
        if length == 0 || offset >= file.size {
            return Ok(());
        }
    }
}
