//! Gathers what the planner needs, and does what it says.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use farside_api::site::{Role, Stage};
use farside_node::etcd::Etcd;
use farside_node::{Ports, os};
use futures::future::join_all;
use tokio::time::Instant;

use super::{Node, Walk};
use crate::board::{self, Request, Seen};
use crate::planner::{Action, Answer, Effect, Kind, Ledger, Lock, Peer, Phase, Planner, Site};

const REBOOT_PATIENCE: Duration = Duration::from_secs(300);
const SNAPSHOTS_BEFORE_UPGRADES: u16 = 2;

impl Node {
    /// Through this node's own API server if it can, and otherwise through a control node.
    pub(super) async fn at_site(&self, request: Request) -> Result<Seen> {
        let is_only = self.is_control() && self.controls().count() == 1;
        if !is_only && !self.agent.report.borrow().serves_api {
            return self.ask_any("site", &request).await;
        }
        let api = self.agent.api.borrow().clone().context("its API server is not up")?;
        board::serve(&api, &self.orders().nodes, &self.me.name, request).await
    }

    /// Health is looked at anew, and only if it is asked for.
    pub async fn answer(&self, with_health: bool) -> Result<Answer> {
        let (ledger, progress) = (self.ledger()?, self.progress());
        Ok(Answer {
            versions: ledger.versions(self.is_control(), os::version()),
            trouble: if with_health { self.trouble().await } else { None },
            release: self.goal.release.clone(),
            passed: progress
                .iter()
                .flat_map(|progress| &progress.stages)
                .map(|passed| passed.stage)
                .collect(),
            failed: ledger.failure_of(&self.goal).map(|failure| failure.of.clone()),
            is_blocked: progress.is_some_and(|progress| progress.blockage.is_some()),
            has_images: self.has_images.load(Ordering::Relaxed)
                || self.has_passed(Stage::Workloads),
        })
    }

    pub(super) async fn ask_all(&self, with_health: bool) -> Vec<Peer> {
        let ask = async |peer: &farside_api::site::Member| Peer {
            name: peer.name.clone(),
            is_control: peer.role == Some(Role::Control),
            answer: self.ask(peer, "ping", &with_health).await.ok(),
        };
        join_all(self.peers().map(ask)).await
    }

    async fn look(&self, ledger: &Ledger) -> Result<Site> {
        let is_alone = self.is_new || self.peers().next().is_none();
        let seen = match self.at_site(Request::Look).await {
            // With its API server down, a lone node must still be able to take a fix.
            Err(_) if is_alone => Seen::default(),
            seen => seen.context("waiting to see the site's lock")?,
        };
        let lock = match seen.lock {
            Some(holder) if holder == self.me.name => Lock::Ours,
            _ if is_alone => Lock::Needless,
            Some(holder) => Lock::Theirs(holder),
            None => Lock::Free,
        };
        // Only whoever might go next asks the others, or a large site would do little else.
        let asks = !is_alone && (ledger.change.is_some() || !matches!(lock, Lock::Theirs(_)));
        let peers = if asks { self.ask_all(true).await } else { Vec::new() };
        Ok(Site {
            lock,
            is_cordoned: seen.is_cordoned,
            has_old_pods: seen.has_old_pods,
            devices: seen.devices,
            peers,
        })
    }

    /// Follows the planner until the stage has nothing more to change, or there is something to wait for.
    pub(super) async fn change(&self, stage: Option<Stage>, walk: &mut Walk) -> Result<()> {
        loop {
            let ledger = self.ledger()?;
            let is_under_way =
                ledger.change.as_ref().is_some_and(|change| change.phase != Phase::Begun);
            let site = self.look(&ledger).await.map_err(|error| format!("{error:#}"));
            walk.own.trouble = match is_under_way {
                true if self.is_new => os::check().await.err().map(|error| format!("{error:#}")),
                true => {
                    if let Some(change) = &ledger.change {
                        self.apply_change(change).await?;
                    }
                    self.trouble().await
                }
                false => None,
            };
            if !is_under_way && !self.is_new {
                walk.own.outdated = self.outdated()?;
            }
            (walk.own.os, walk.own.boot) = (os::version(), os::boot_id()?);
            walk.own.is_overdue = walk.since.elapsed() > self.release.deadline();
            let site = site.as_ref().map_err(String::as_str);
            match (Planner { ledger: &ledger, goal: &self.goal, own: &walk.own, site }).next(stage)
            {
                Action::Pass => return Ok(()),
                Action::Stop => bail!("stopping"),
                Action::Queue(what) => bail!(super::Queued(what)),
                Action::Wait(what) => {
                    if let Some(change) = ledger.change.filter(|_| walk.own.trouble.is_some()) {
                        self.restart_if_slow(walk, services_of(change.kind));
                    }
                    bail!(what)
                }
                Action::Store(next) => {
                    tracing::info!(change = ?next.change.as_ref().map(|change| (change.kind, &change.phase)), "storing");
                    if let Some(change) = next
                        .change
                        .as_ref()
                        .filter(|change| !is_under_way && change.phase != Phase::Begun)
                    {
                        self.save_way_back(change.kind)?;
                    }
                    self.store(&next)?;
                    walk.own.note_stored(&next);
                    (walk.since, walk.has_restarted) = (Instant::now(), false);
                }
                Action::Do(effect) => {
                    let outcome =
                        self.perform(effect, &ledger).await.map_err(|error| format!("{error:#}"));
                    walk.own.note(effect, outcome.clone());
                    outcome.map_err(|why| anyhow!(why))?;
                }
            }
        }
    }

    /// An agent of the first release restarts at once each program that it configures otherwise. So
    /// nodes go back to an older agent one at a time, and that agent gives the lock back.
    pub(super) async fn lock_for_older_agent(&self, walk: &Walk) -> Result<()> {
        loop {
            let ledger = self.ledger()?;
            let is_older =
                self.release.serial < ledger.serial || ledger.finished.contains(&self.goal.release);
            if !ledger.is_reconfigured || !is_older {
                return Ok(());
            }
            let site = self.look(&ledger).await?;
            match (Planner { ledger: &ledger, goal: &self.goal, own: &walk.own, site: Ok(&site) })
                .before_handover()
            {
                Action::Do(effect) => self.perform(effect, &ledger).await?,
                Action::Queue(what) => bail!(super::Queued(what)),
                Action::Wait(what) => bail!(what),
                Action::Pass | Action::Stop | Action::Store(_) => return Ok(()),
            }
        }
    }

    async fn perform(&self, effect: Effect, ledger: &Ledger) -> Result<()> {
        let goal = ledger.change.as_ref().map_or(&self.goal, |change| &change.goal);
        let system =
            || Some(os::System { driver: goal.os_driver?, state: self.agent.state.folder() });
        let system = || system().context("the Release names no driver for its OS");
        let image = || {
            let file = self
                .release
                .os
                .as_ref()
                .and_then(|os| os.files.first())
                .context("the Release brings no OS")?;
            anyhow::Ok(self.agent.state.blobs().path(&file.digest))
        };
        let request = match effect {
            Effect::Lock => Request::Lock,
            Effect::Unlock => Request::Unlock,
            Effect::Drain => Request::Drain,
            Effect::Uncordon => Request::Uncordon,
            Effect::ReplacePods => Request::ReplacePods,
            Effect::Snapshot => {
                let etcd = Etcd::local(&self.pki, Ports::STANDARD)?;
                return etcd
                    .back_up(&self.agent.state.backups(), "upgrade", SNAPSHOTS_BEFORE_UPGRADES)
                    .await
                    .map(drop);
            }
            Effect::Stage => {
                return system()?.stage(&image()?).await.context("cannot stage the new OS");
            }
            Effect::Confirm => {
                return system()?.confirm().await.context("cannot confirm the new OS");
            }
            Effect::Reboot | Effect::FallBack => {
                match effect {
                    Effect::Reboot => system()?.activate(&image()?).await?,
                    _ => system()?.fall_back().await?,
                }
                self.store(&Ledger {
                    rebooted_at: Some(jiff::Timestamp::now()),
                    ..self.ledger()?
                })?;
                self.say(Some("rebooting".into()));
                os::reboot().await?;
                tokio::time::sleep(REBOOT_PATIENCE).await;
                bail!("the machine did not reboot");
            }
        };
        self.at_site(request).await.map(drop)
    }
}

fn services_of(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::Etcd => &["etcd"],
        Kind::Runtime | Kind::Os => &["containerd", "kubelet"],
        Kind::ControlPlane => &["kube-apiserver"],
        Kind::Kubelet | Kind::KubeletPatch => &["kubelet", "kube-proxy"],
        Kind::Pods => &[],
    }
}
