//! Observes what the planner needs, and applies the actions that it returns.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use farside_api::site::Stage;
use farside_node::os;
use tokio::time::Instant;

use super::{NodeReconciler, StageContext};
use crate::coordination::{SiteRequest, SiteResponse};
use crate::error::{Queued, describe};
use crate::planner::{Action, ChangeKind, Effect, LockState, ObservedSite, Planner, UpgradeState};

const REBOOT_TIMEOUT: Duration = Duration::from_secs(300);
const SNAPSHOTS_BEFORE_UPGRADES: u16 = 2;

impl NodeReconciler {
    async fn observe_site(&self, state: &UpgradeState) -> Result<ObservedSite> {
        let is_alone = self.is_new || self.peers().next().is_none();
        let response = match self.site_request(SiteRequest::Get).await {
            // With its API server down, a single node must still be able to install a fix.
            Err(_) if is_alone => SiteResponse::default(),
            response => response.context("waiting to read the site's lock")?,
        };
        let lock = match response.lock {
            Some(holder) if holder == self.me.name => LockState::Ours,
            _ if is_alone => LockState::NotNeeded,
            Some(holder) => LockState::Theirs(holder),
            None => LockState::Free,
        };
        // Only whoever might go next asks the others, or a large site would do little else.
        let needs_peers =
            !is_alone && (state.change.is_some() || !matches!(lock, LockState::Theirs(_)));
        let peers = if needs_peers { self.observe_peers(true).await } else { Vec::new() };
        Ok(ObservedSite {
            lock,
            is_cordoned_by_upgrade: response.is_cordoned_by_upgrade,
            has_old_pods: response.has_old_pods,
            devices: response.devices,
            peers,
        })
    }

    /// Runs until the stage has nothing more to change, or there is something to wait for.
    pub async fn run_planner(&self, stage: Option<Stage>, ctx: &mut StageContext) -> Result<()> {
        loop {
            let state = self.upgrade_state()?;
            let applied = state.applied_change();
            let site = self.observe_site(&state).await.map_err(describe);
            ctx.local.health_error = match applied {
                Some(_) if self.is_new => os::check_health().await.err().map(describe),
                Some(change) => {
                    self.apply_change(change).await?;
                    self.health_error().await
                }
                None => None,
            };
            if applied.is_none() && !self.is_new {
                ctx.local.outdated = self.outdated_kinds()?;
            }
            ctx.local.os = os::version();
            ctx.local.boot = os::boot_id()?;
            ctx.local.is_timed_out = ctx.since.elapsed() > self.release.deadline();
            let site = site.as_ref().map_err(String::as_str);
            let planner =
                Planner { state: &state, desired: &self.desired, local: &ctx.local, site };
            match planner.plan(stage) {
                Action::Done => return Ok(()),
                Action::Stop => bail!("stopping the upgrade"),
                Action::Queue(message) => bail!(Queued(message)),
                Action::Wait(message) => {
                    if let Some(change) = state.change.filter(|_| ctx.local.health_error.is_some())
                    {
                        self.restart_if_slow(ctx, services_to_restart_if_slow(change.kind));
                    }
                    bail!(message)
                }
                Action::Store(next) => {
                    tracing::info!(change = ?next.change.as_ref().map(|change| (change.kind, &change.phase)), "storing the upgrade state");
                    if let Some(change) = next.applied_change().filter(|_| applied.is_none()) {
                        self.save_previous_launches(change.kind)?;
                    }
                    self.store_upgrade_state(&next)?;
                    ctx.local.record_upgrade_state(&next);
                    (ctx.since, ctx.has_restarted) = (Instant::now(), false);
                }
                Action::Perform(effect) => {
                    let error = self.perform(effect, &state).await.err().map(describe);
                    ctx.local.record_effect(effect, error.clone());
                    error.map_or(Ok(()), |error| bail!(error))?;
                }
            }
        }
    }

    /// An agent of the first release restarts at once each program that it configures otherwise. So
    /// nodes go back to an older agent one at a time, and that agent gives the lock back.
    pub async fn lock_for_older_agent(&self, ctx: &StageContext) -> Result<()> {
        loop {
            let state = self.upgrade_state()?;
            let is_older = self.release.serial < state.serial
                || state.finished.contains(&self.desired.release);
            if !state.is_reconfigured || !is_older {
                return Ok(());
            }
            let site = Ok(&self.observe_site(&state).await?);
            let planner =
                Planner { state: &state, desired: &self.desired, local: &ctx.local, site };
            match planner.plan_handover() {
                Action::Perform(effect) => self.perform(effect, &state).await?,
                Action::Queue(message) => bail!(Queued(message)),
                Action::Wait(message) => bail!(message),
                Action::Done | Action::Stop | Action::Store(_) => return Ok(()),
            }
        }
    }

    async fn perform(&self, effect: Effect, state: &UpgradeState) -> Result<()> {
        let desired = state.change.as_ref().map_or(&self.desired, |change| &change.desired);
        let updater = || {
            let driver = desired.os_driver.context("the Release names no driver for its OS")?;
            anyhow::Ok(os::Updater { driver, state: self.state.folder() })
        };
        let image = self.release.os.as_ref().and_then(|os| os.files.first());
        let image = || image.map(|file| self.blob_path(file)).context("the Release brings no OS");
        let request = match effect {
            Effect::Lock => SiteRequest::Lock,
            Effect::Unlock => SiteRequest::Unlock,
            Effect::Drain => SiteRequest::Drain,
            Effect::Uncordon => SiteRequest::Uncordon,
            Effect::ReplacePods => SiteRequest::ReplacePods,
            Effect::Snapshot => {
                let folder = self.state.backups();
                self.etcd()?.save_snapshot(&folder, "upgrade", SNAPSHOTS_BEFORE_UPGRADES).await?;
                return Ok(());
            }
            Effect::StageOs => {
                return updater()?.stage(&image()?).await.context("cannot stage the new OS");
            }
            Effect::ConfirmOs => {
                return updater()?.confirm().await.context("cannot confirm the new OS");
            }
            Effect::Reboot | Effect::RollBackOs => {
                match effect {
                    Effect::Reboot => updater()?.activate(&image()?).await?,
                    _ => updater()?.roll_back().await?,
                }
                let rebooted_at = Some(jiff::Timestamp::now());
                self.store_upgrade_state(&UpgradeState { rebooted_at, ..self.upgrade_state()? })?;
                self.report_activity(Some("rebooting".into()));
                os::reboot().await?;
                tokio::time::sleep(REBOOT_TIMEOUT).await;
                bail!("the machine did not reboot");
            }
        };
        self.site_request(request).await.map(drop)
    }
}

fn services_to_restart_if_slow(kind: ChangeKind) -> &'static [&'static str] {
    match kind {
        ChangeKind::Etcd => &["etcd"],
        ChangeKind::Runtime | ChangeKind::Os => &["containerd", "kubelet"],
        ChangeKind::ControlPlane => &["kube-apiserver"],
        ChangeKind::Kubelet | ChangeKind::KubeletPatch => &["kubelet", "kube-proxy"],
        ChangeKind::Pods => &[],
    }
}
