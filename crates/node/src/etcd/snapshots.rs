//! Snapshots of etcd, kept as `<time>-<label>.db`, and restoring one.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::{Etcd, peer_url};
use crate::{Host, Ports, flag, output_of};

const TIMEOUT: Duration = Duration::from_secs(600);
/// A snapshot is whole pages, and then their SHA-256.
const PAGE_BYTES: u64 = 512;
const HASH_BYTES: u64 = 32;

/// Oldest first. An empty label stands for any.
fn backups(folder: &Path, label: &str) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> =
        paths.filter(|path| path.to_string_lossy().ends_with(&format!("{label}.db"))).collect();
    found.sort();
    found
}

pub fn newest_backup(folder: &Path, label: &str) -> Option<PathBuf> {
    backups(folder, label).pop()
}

impl Etcd {
    /// Takes a snapshot, and keeps the newest `keep` that have this label.
    pub async fn back_up(&self, folder: &Path, label: &str, keep: u16) -> Result<PathBuf> {
        std::fs::create_dir_all(folder)?;
        let url = format!("https://127.0.0.1:{}/v3/maintenance/snapshot", self.ports.etcd);
        let answer = self
            .client
            .post(url)
            .body("{}")
            .timeout(TIMEOUT)
            .send()
            .await
            .and_then(reqwest::Response::error_for_status);
        let (mut answer, mut unread) = (answer.context("etcd gives no snapshot")?, Vec::new());
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        while let Some(chunk) = answer.chunk().await? {
            unread.extend(chunk);
            while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                let piece: Value = serde_json::from_slice(&unread[..end])?;
                file.write_all(&BASE64_STANDARD.decode(
                    piece["result"]["blob"].as_str().context("etcd broke its snapshot off")?,
                )?)?;
                unread.drain(..=end);
            }
        }
        ensure!(
            file.as_file().metadata()?.len() % PAGE_BYTES == HASH_BYTES,
            "etcd's snapshot is not whole"
        );
        file.as_file().sync_all()?;
        let path = folder
            .join(format!("{}-{label}.db", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ")));
        file.persist(&path)?;
        std::fs::File::open(folder)?.sync_all()?;
        backups(folder, label)
            .iter()
            .rev()
            .filter(|old| **old != path)
            .skip(usize::from(keep).saturating_sub(1))
            .try_for_each(std::fs::remove_file)?;
        Ok(path)
    }
}

/// Makes the data folder of `own`, in a new cluster of `members` that `id` names.
pub async fn restore(
    tool: &Path,
    snapshot: &Path,
    data: &Path,
    own: &Host,
    members: &[Host],
    id: &str,
    ports: Ports,
) -> Result<()> {
    ensure!(tool.exists(), "the Release's etcd has no etcdutl; build one with Debian's etcd");
    let cluster: Vec<_> = members
        .iter()
        .map(|member| format!("{}={}", member.name, peer_url(member, ports)))
        .collect();
    let mut command = farside_artifacts::tied_command(tool);
    command.args(["snapshot", "restore"]).arg(snapshot).arg(flag("data-dir", data)).args([
        format!("--name={}", own.name),
        format!("--initial-cluster={}", cluster.join(",")),
        format!("--initial-cluster-token={id}"),
        format!("--initial-advertise-peer-urls={}", peer_url(own, ports)),
    ]);
    // Watchers must take this for news, and drop what they hold.
    command.args(["--bump-revision=1000000000", "--mark-compacted"]);
    output_of(command).await.map(drop).map_err(|error| {
        anyhow::anyhow!("{}", error.to_string().lines().last().unwrap_or_default())
    })
}
