//! Keeps a node that has been up running what its ledger says, whatever an upgrade is waiting for.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use farside_api::site::Stage;
use farside_cluster::Backoff;
use farside_node::etcd::{Etcd, newest_backup};
use farside_node::{Ports, until};
use tokio::time::sleep;

use super::Node;
use crate::board::Request;
use crate::planner::Ledger;
use crate::state::{Installed, Link};

const ROUND: Duration = Duration::from_secs(60);
const SCHEDULED: &str = "scheduled";

pub(super) async fn keep(node: &Node) -> Infallible {
    if node.is_new {
        until(|| async { node.has_passed(Stage::Finish).then_some(()) }).await;
    }
    let schedule = node.orders().backup.filter(|_| node.is_control());
    let pause =
        schedule.map_or(ROUND, |schedule| schedule.interval.0.clamp(Duration::from_secs(1), ROUND));
    // A reboot has undone these, and none may wait for another.
    tokio::join!(
        insist(async || node.run_services()),
        insist(async || node.set_up_pod_network().await),
        insist(async || node.write_bootstrap_files()),
        insist(async || node.forget_removed().await),
        insist(async || node.let_go().await),
        insist(async || node.pull_ahead().await),
        async {
            loop {
                let back_up = async {
                    let (Some(schedule), folder) = (schedule, node.agent.state.backups()) else {
                        return Ok(());
                    };
                    let age = newest_backup(&folder, SCHEDULED)
                        .and_then(|file| file.metadata().ok()?.modified().ok()?.elapsed().ok());
                    if age.is_none_or(|age| age >= schedule.interval.0) {
                        Etcd::local(&node.pki, Ports::STANDARD)?
                            .back_up(&folder, SCHEDULED, schedule.keep)
                            .await?;
                    }
                    Ok(())
                };
                let outcomes =
                    [node.renew_certificates().await, node.restore_images().await, back_up.await];
                let errors: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
                errors.iter().for_each(|error| tracing::warn!("{error:#}"));
                sleep(if errors.is_empty() { pause } else { pause.min(ROUND / 6) }).await;
            }
        }
    )
    .6
}

async fn insist(work: impl AsyncFn() -> Result<()>) {
    let (mut retries, mut complaint) =
        (Backoff::new(Duration::from_millis(250), Duration::from_secs(5)), String::new());
    while let Err(why) = work().await.map_err(|error| format!("{error:#}")) {
        if why != complaint {
            tracing::info!("{why}");
            complaint = why;
        }
        sleep(retries.step()).await;
    }
}

impl Node {
    /// A restore can bring back a lock or a cordon from the middle of an old upgrade.
    async fn let_go(&self) -> Result<()> {
        if self.orders().restore.is_some() && !self.is_new && self.has_passed(Stage::Finish) {
            self.at_site(Request::Uncordon).await?;
            self.at_site(Request::Unlock).await?;
        }
        Ok(())
    }

    /// Nothing could pull again what garbage collection has removed.
    async fn restore_images(&self) -> Result<()> {
        let (programs, installed) =
            (self.programs()?, self.agent.state.read::<Installed>()?.unwrap_or_default());
        let held = self.worker(&programs).image_names().await?;
        for image in installed.images.iter().filter(|image| !held.contains(&image.name)) {
            tracing::info!(image = image.name, "importing again");
            self.worker(&programs)
                .load_image(&self.agent.state.blobs().path(&image.digest))
                .await?;
        }
        Ok(())
    }

    /// The files of the Release before this one stay, so that going back needs no download.
    pub(super) fn discard_old_files(&self, ledger: &Ledger) -> Result<()> {
        let state = &self.agent.state;
        let mut installed: Installed = state.read()?.unwrap_or_default();
        let own: Vec<_> = self.release.files().map(|file| file.digest.clone()).collect();
        if installed.files[1] != own {
            installed.files = [std::mem::take(&mut installed.files[1]), own];
        }
        installed.images.retain(|image| self.release.images.contains(image));
        state.write(&installed)?;
        let linked = [Link::Agent, Link::Proven].map(|link| state.link(link));
        state.blobs().retain(|digest, _| {
            installed.files.concat().contains(digest)
                || linked.contains(&Some(state.blobs().path(digest)))
        });
        // Shims of the old runtime live on with their pods, and still run its runc.
        let running =
            [&ledger.running.etcd, &ledger.running.control_plane, &ledger.running.kubelet];
        for entry in state.parts().read_dir()?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if !name.starts_with("runtime-") && !running.iter().any(|build| build.folder == name) {
                let _ = std::fs::remove_dir_all(entry.path());
            }
        }
        Ok(())
    }
}
