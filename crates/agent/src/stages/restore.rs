//! Putting etcd back as a snapshot has it. Each control node makes the same new cluster from the
//! same file. That cluster has a new identity, so a member that has not got there yet stays out.

use anyhow::Result;
use farside_api::upgrade::Restore;
use farside_artifacts::Program;
use farside_node::Ports;
use farside_node::etcd::restore;
use tokio::time::{Duration, sleep};

use super::{Node, host_of};

impl Node {
    /// Carries out the order to restore, if there is one that it has not.
    pub(super) async fn restore(&self) {
        let Some(order) = &self.orders().restore else { return };
        while let Err(error) = self.try_restore(order).await {
            self.say(Some(format!("restoring: {error:#}")));
            sleep(Duration::from_millis(500)).await;
        }
    }

    async fn try_restore(&self, order: &Restore) -> Result<()> {
        let mut ledger = self.ledger()?;
        if ledger.restored.as_ref() == Some(&order.id) {
            return Ok(());
        }
        if self.is_control() {
            let (state, snapshot) =
                (self.agent.state.folder(), self.agent.state.blobs().path(&order.snapshot));

            let members = self.controls().map(host_of).collect::<Result<Vec<_>>>()?;
            let (tool, made) = (
                self.programs()?.path(Program::Etcd)?.with_file_name("etcdutl"),
                state.join(format!("etcd.{}", order.snapshot.hex())),
            );
            // Made before anything is stopped, so that a bad snapshot harms nothing.
            let _ = std::fs::remove_dir_all(&made);
            if let Err(error) =
                restore(&tool, &snapshot, &made, &self.host, &members, &order.id, Ports::STANDARD)
                    .await
            {
                // It is not tried again, or it might succeed long after anyone wanted it.
                (ledger.restored, ledger.restore_failure) =
                    (Some(order.id.clone()), Some(format!("{error:#}")));
                return self.store(&ledger);
            }
            self.agent.update_report(|report| {
                (report.serves_api, report.trouble) = (false, Some("it is restoring etcd".into()))
            });
            while self.stop_control_plane().is_err() {
                sleep(Duration::from_millis(100)).await;
            }
            let (data, replaced) = (state.join("etcd"), state.join("etcd.replaced"));
            if data.exists() {
                let _ = std::fs::remove_dir_all(&replaced);
                std::fs::rename(&data, replaced)?;
            }
            std::fs::rename(made, data)?;
            rustix::fs::syncfs(std::fs::File::open(state)?)?;
        }
        (ledger.restored, ledger.restore_failure) = (Some(order.id.clone()), None);
        self.store(&ledger)?;
        self.say(None);
        Ok(())
    }
}
