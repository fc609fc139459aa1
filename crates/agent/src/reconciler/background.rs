//! Background tasks that keep an installed node running, whatever an upgrade is waiting for.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use farside_api::site::Stage;
use farside_cluster::Backoff;
use farside_node::etcd::newest_snapshot;
use farside_node::until;
use tokio::time::sleep;

use super::NodeReconciler;
use crate::coordination::SiteRequest;
use crate::error::describe;
use crate::planner::RunningParts;
use crate::state::{AgentLink, InstalledFiles};

const INTERVAL: Duration = Duration::from_secs(60);
const SCHEDULED_LABEL: &str = "scheduled";

pub(super) async fn run(node: &NodeReconciler) -> Infallible {
    if node.is_new {
        until(|| async { node.has_passed(Stage::Finish).then_some(()) }).await;
    }
    // A reboot has undone these, and none may wait for another.
    let (.., never) = tokio::join!(
        retry(async || node.ensure_all_running()),
        retry(async || node.set_up_pod_network().await),
        retry(async || node.write_bootstrap_files()),
        retry(async || node.delete_removed_nodes().await),
        retry(async || node.release_stale_lock().await),
        retry(async || node.prefetch_images().await),
        run_periodic_tasks(node),
    );
    never
}

async fn run_periodic_tasks(node: &NodeReconciler) -> Infallible {
    let schedule = node.node_config().backup.filter(|_| node.is_control());
    let interval = schedule
        .map_or(INTERVAL, |schedule| schedule.interval.0.clamp(Duration::from_secs(1), INTERVAL));
    let back_up = async || {
        let Some(schedule) = schedule else { return Ok(()) };
        let folder = node.state.backups();
        let age = newest_snapshot(&folder, SCHEDULED_LABEL)
            .and_then(|file| file.metadata().ok()?.modified().ok()?.elapsed().ok());
        if age.is_none_or(|age| age >= schedule.interval.0) {
            node.etcd()?.save_snapshot(&folder, SCHEDULED_LABEL, schedule.keep).await?;
        }
        Ok(())
    };
    loop {
        let outcomes =
            [node.renew_certificates().await, node.restore_images().await, back_up().await];
        let errors: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
        errors.iter().for_each(|error| tracing::warn!("{error:#}"));
        sleep(if errors.is_empty() { interval } else { interval.min(INTERVAL / 6) }).await;
    }
}

async fn retry(work: impl AsyncFn() -> Result<()>) {
    let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(5));
    let mut last_message = String::new();
    while let Err(message) = work().await.map_err(describe) {
        if message != last_message {
            tracing::info!("{message}");
            last_message = message;
        }
        sleep(backoff.next_delay()).await;
    }
}

impl NodeReconciler {
    /// A restore can bring back a lock or a cordon from the middle of an old upgrade.
    async fn release_stale_lock(&self) -> Result<()> {
        if self.node_config().restore.is_some() && !self.is_new && self.has_passed(Stage::Finish) {
            self.site_request(SiteRequest::Uncordon).await?;
            self.site_request(SiteRequest::Unlock).await?;
        }
        Ok(())
    }

    /// The files of the Release before this one stay, so that going back needs no download.
    pub fn collect_garbage(&self, running: &RunningParts) -> Result<()> {
        let state = &self.state;
        let mut installed: InstalledFiles = state.read_or_default()?;
        let current: Vec<_> = self.release.files().map(|file| file.digest.clone()).collect();
        if installed.files[1] != current {
            installed.files = [std::mem::take(&mut installed.files[1]), current];
        }
        installed.images.retain(|image| self.release.images.contains(image));
        state.write(&installed)?;
        let linked = [AgentLink::Current, AgentLink::LastGood].map(|link| state.link(link));
        state.blobs().retain(|digest, _| {
            installed.files.concat().contains(digest)
                || linked.contains(&Some(state.blobs().path(digest)))
        });
        // Shims of the old runtime live on with their pods, and still run its runc.
        let running = [&running.etcd, &running.control_plane, &running.kubelet];
        for entry in state.parts().read_dir()?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if !name.starts_with("runtime-") && !running.iter().any(|part| part.folder == name) {
                let _ = std::fs::remove_dir_all(entry.path());
            }
        }
        Ok(())
    }
}
