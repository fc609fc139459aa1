//! Snapshots of etcd, kept as `<time>-<label>.db`, and restoring one.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::{Etcd, peer_url};
use crate::{Host, Ports, flag, output_of};

const TIMEOUT: Duration = Duration::from_secs(600);
/// A snapshot is whole pages, and then their SHA-256.
const PAGE_BYTES: u64 = 512;
const HASH_BYTES: u64 = 32;

#[derive(Deserialize)]
struct StreamMessage {
    result: SnapshotChunk,
}

#[derive(Deserialize)]
struct SnapshotChunk {
    blob: String,
}

/// Oldest first. An empty label stands for any.
fn list_snapshots(folder: &Path, label: &str) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> =
        paths.filter(|path| path.to_string_lossy().ends_with(&format!("{label}.db"))).collect();
    found.sort();
    found
}

pub fn newest_snapshot(folder: &Path, label: &str) -> Option<PathBuf> {
    list_snapshots(folder, label).pop()
}

impl Etcd {
    /// Takes a snapshot, and keeps the newest `keep` that have this label.
    pub async fn save_snapshot(&self, folder: &Path, label: &str, keep: u16) -> Result<PathBuf> {
        std::fs::create_dir_all(folder)?;
        let url = format!("https://127.0.0.1:{}/v3/maintenance/snapshot", self.ports.etcd);
        let response = self.client.post(url).body("{}").timeout(TIMEOUT).send().await;
        let response = response.and_then(reqwest::Response::error_for_status);
        let mut response = response.context("cannot get a snapshot from etcd")?;
        let mut unread = Vec::new();
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        while let Some(chunk) = response.chunk().await? {
            unread.extend(chunk);
            while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                let message = serde_json::from_slice::<StreamMessage>(&unread[..end]).ok();
                let message = message.context("etcd's snapshot was interrupted")?;
                file.write_all(&BASE64_STANDARD.decode(message.result.blob)?)?;
                unread.drain(..=end);
            }
        }
        let length = file.as_file().metadata()?.len();
        ensure!(length % PAGE_BYTES == HASH_BYTES, "etcd's snapshot is incomplete");
        file.as_file().sync_all()?;
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ");
        let path = folder.join(format!("{time}-{label}.db"));
        file.persist(&path)?;
        std::fs::File::open(folder)?.sync_all()?;
        let others = list_snapshots(folder, label).into_iter().rev().filter(|old| *old != path);
        others.skip(usize::from(keep).saturating_sub(1)).try_for_each(std::fs::remove_file)?;
        Ok(path)
    }
}

/// Makes the data folder of `host`, in a new cluster of `members` that `id` names.
pub async fn restore(
    etcdutl: &Path,
    snapshot: &Path,
    data: &Path,
    host: &Host,
    members: &[Host],
    id: &str,
) -> Result<()> {
    ensure!(etcdutl.exists(), "the Release's etcd has no etcdutl; build one with Debian's etcd");
    let entry = |member: &Host| format!("{}={}", member.name, peer_url(member, Ports::STANDARD));
    let cluster: Vec<_> = members.iter().map(entry).collect();
    let mut command = farside_artifacts::child_command(etcdutl);
    command.args(["snapshot", "restore"]).arg(snapshot).arg(flag("data-dir", data)).args([
        format!("--name={}", host.name),
        format!("--initial-cluster={}", cluster.join(",")),
        format!("--initial-cluster-token={id}"),
        format!("--initial-advertise-peer-urls={}", peer_url(host, Ports::STANDARD)),
    ]);
    // Watchers must see a newer revision, and drop their caches.
    command.args(["--bump-revision=1000000000", "--mark-compacted"]);
    output_of(command).await.map(drop).map_err(|error| {
        anyhow::anyhow!("{}", error.to_string().lines().last().unwrap_or_default())
    })
}
