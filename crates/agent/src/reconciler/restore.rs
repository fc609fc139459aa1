//! Restores etcd from a snapshot. Each control node makes the same new cluster from the same file.
//! That cluster has a new identity, so a member that has not yet restored cannot join it.

use anyhow::Result;
use farside_api::upgrade::Restore;
use farside_artifacts::Program;
use farside_node::etcd::restore;
use tokio::time::{Duration, sleep};

use super::{NodeReconciler, member_host};

impl NodeReconciler {
    /// Runs the restore that the node config asks for, unless that was already done.
    pub async fn restore(&self) {
        let Some(request) = &self.node_config().restore else { return };
        while let Err(error) = self.try_restore(request).await {
            self.report_activity(Some(format!("restoring: {error:#}")));
            sleep(Duration::from_millis(500)).await;
        }
    }

    async fn try_restore(&self, request: &Restore) -> Result<()> {
        let mut upgrade_state = self.upgrade_state()?;
        if upgrade_state.restored.as_ref() == Some(&request.id) {
            return Ok(());
        }
        upgrade_state.restored = Some(request.id.clone());
        upgrade_state.restore_failure = None;
        if self.is_control() {
            let state = self.state.folder();
            let snapshot = self.state.blobs().path(&request.snapshot);

            let members = self.controls().map(member_host).collect::<Result<Vec<_>>>()?;
            let etcdutl = self.worker()?.programs.path(Program::Etcd)?.with_file_name("etcdutl");
            let new_data = state.join(format!("etcd.{}", request.snapshot.hex()));
            // Made before anything is stopped, so that a bad snapshot harms nothing.
            let _ = std::fs::remove_dir_all(&new_data);
            let restored =
                restore(&etcdutl, &snapshot, &new_data, &self.host, &members, &request.id);
            if let Err(error) = restored.await {
                // It is not tried again, or it might succeed long after anyone wanted it.
                upgrade_state.restore_failure = Some(format!("{error:#}"));
                return self.store_upgrade_state(&upgrade_state);
            }
            self.agent.update_report(|report| {
                report.serves_api = false;
                report.health_error = Some("it is restoring etcd".into());
            });
            while self.stop_control_plane().is_err() {
                sleep(Duration::from_millis(100)).await;
            }
            let data = state.join("etcd");
            let replaced = state.join("etcd.replaced");
            if data.exists() {
                let _ = std::fs::remove_dir_all(&replaced);
                std::fs::rename(&data, replaced)?;
            }
            std::fs::rename(new_data, data)?;
            rustix::fs::syncfs(std::fs::File::open(state)?)?;
        }

        self.store_upgrade_state(&upgrade_state)?;
        self.report_activity(None);
        Ok(())
    }
}
