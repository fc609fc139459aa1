//! `farside hub restore`: the objects while no hub runs, and then the stores once one does.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farside_api::backup::{
    NewUids, managed_fields_to_restore, object_to_create, restore_batches, status_to_restore,
};
use farside_api::{GoDuration, Object};
use farside_artifacts::Blobs;
use farside_cluster::Cluster;
use farside_link::HubInfo;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::backup::{BACKUP_ARCHIVE, Backup, ca_secret};
use crate::commands::install;
use crate::connection::Hub;
use crate::output::print;
use crate::transfer::upload_all;

const CONCURRENT_WRITES: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// What `farside hub backup` wrote
    #[arg(long, value_name = "FILE")]
    from: PathBuf,
    /// When to stop waiting for the new hub; running the command again resumes
    #[arg(long, default_value = "30m")]
    timeout: GoDuration,
}

/// Returns its old uid and its new. One that is there already is kept.
async fn restore_object(hub: &Cluster, saved: &Object, uids: &NewUids) -> Result<(String, String)> {
    let name = saved.object_ref();
    let restore = async {
        let live = match hub.get(&name).await? {
            Some(live) => live,
            None => hub.create(&object_to_create(saved, uids)?).await?,
        };
        if let Some(status) = status_to_restore(saved, &live) {
            hub.merge_patch_status(&name, &json!({"status": status})).await?;
        }
        if let Some(entries) = managed_fields_to_restore(saved) {
            hub.merge_patch(&name, &json!({"metadata": {"managedFields": entries}})).await?;
        }
        anyhow::Ok((saved.uid().into(), live.uid().into()))
    };
    restore.await.with_context(|| format!("cannot restore {name}; fix that, and run this again"))
}

async fn restore_objects(hub: &Cluster, objects: &[Object]) -> Result<()> {
    let mut uids = NewUids::new();
    for batch in restore_batches(objects, &ca_secret()) {
        let writes = stream::iter(batch).map(|saved| restore_object(hub, saved, &uids));
        let restored: Vec<_> = writes.buffer_unordered(CONCURRENT_WRITES).try_collect().await?;
        uids.extend(restored);
    }
    Ok(())
}

/// Waits for the new hub, and connects to its proxy.
async fn wait_for_proxy(hub: &Hub, timeout: GoDuration) -> Result<Arc<Cluster>> {
    let mut last = String::new();
    let reach = async {
        loop {
            let answers = async {
                ensure!(hub.is_running().await?, "no hub is running");
                let info = HubInfo::read(&hub.cluster).await?;
                tokio::net::TcpStream::connect(&info.proxy_address)
                    .await
                    .with_context(|| format!("cannot reach its proxy at {}; forward its port, and run this with FARSIDE_PROXY_ADDRESS", info.proxy_address))?;
                info.proxy(&hub.cluster)
            };
            match answers.await {
                Ok(proxy) => return proxy,
                Err(why) if std::mem::replace(&mut last, format!("{why:#}")) != last => {
                    eprintln!("Waiting: {last}")
                }
                Err(_) => {}
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let proxy = tokio::time::timeout(timeout.0, reach).await.ok();
    proxy.with_context(|| format!("after {timeout}, {last}; run this again once it runs"))
}

pub(super) async fn run(Args { from, timeout }: &Args, hub: &Hub) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let blobs = Blobs::at(scratch.path());
    let read = || {
        let backup = serde_json::from_slice(&BACKUP_ARCHIVE.unpack(from, &blobs)?).ok();
        let backup: Backup = backup.context("its list of objects is damaged")?;
        let is_whole = backup.blobs.iter().all(|(_, digest)| blobs.has(digest));
        ensure!(is_whole, "it lacks some of its files");
        let ca = backup.objects.iter().find(|object| object.object_ref() == ca_secret());
        let key = ca.context("it lacks the hub's CA")?.parse::<Secret>()?.data;
        Ok((backup, key))
    };
    let (backup, key) = read().with_context(|| {
        format!("cannot use {}; copy again what `farside hub backup` wrote", from.display())
    })?;
    let cluster = &hub.cluster;
    let is_running = hub.is_running().await?;
    let found = cluster.get(&ca_secret()).await?;
    ensure!(
        found.map_or(!is_running, |ca| ca.parse().is_ok_and(|ca: Secret| ca.data == key)),
        "another hub has run on this cluster, with a CA of its own; stop it, delete {} if nothing has enrolled with it, and run this again",
        ca_secret()
    );
    if is_running {
        eprintln!("A hub with this backup's CA is running, so its objects are left as they are");
    } else {
        cluster.apply("farside", &install::namespace()).await?;
        install::crds::ensure(cluster).await?;
        restore_objects(cluster, &backup.objects).await?;
        let count = backup.objects.len();
        eprintln!(
            "{count} objects are back. Now start the hub, at the address that its nodes know"
        );
    }
    let wanted = Vec::from_iter(backup.blobs.iter().map(|(store, digest)| (store, digest)));
    upload_all(&*wait_for_proxy(hub, *timeout).await?, &blobs, &wanted).await?;
    print(
        "The hub is restored. `farside status -A` shows any site that is ahead of the backup. Rollouts that were moving are paused, and Kustomizations are suspended",
    )
}
