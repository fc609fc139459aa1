//! The one state machine that takes a node to its Release.
//!
//! A stage skips what is already right, and fails with what it is waiting for. So resuming, after
//! a crash or a reboot or new orders, is walking the stages again. On the first walk a stage starts
//! its programs. On later ones the planner changes them, while `upkeep` keeps the node running.

mod changes;
mod cluster;
mod monitor;
mod platform;
mod preflight;
mod reboot;
mod registries;
mod restore;
mod services;
mod site_wide;
mod upkeep;
mod workloads;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use farside_api::ObjectRef;
use farside_api::release::ReleaseSpec;
use farside_api::site::{Blockage, Member, PassedStage, Progress, Role, Stage};
use farside_cluster::Backoff;
use farside_link::protocol::Orders;
use farside_link::token::Ticket;
use farside_node::{Host, Pki};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

pub(crate) use self::cluster::node_named;
use crate::planner::{Goal, Ledger, Own};
use crate::state::Ordered;
use crate::{Agent, peers, token_source, uplink};

/// A stage that has failed for this long is reported as blocked. It is still tried.
const PATIENCE: Duration = Duration::from_secs(180);

/// A failure that waiting will not mend, so it is reported at once and tried again rarely.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Hopeless(pub String);

impl Hopeless {
    pub const PAUSE: Duration = Duration::from_secs(30);
}

/// A wait for another node's work, which is no blockage however long it takes.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Queued(pub String);

/// The Release is at fault. An upgrade stops, and is not tried again until someone asks.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Failed(String);

/// This node, under one set of orders.
pub(crate) struct Node {
    pub agent: Arc<Agent>,
    pub ordered: Arc<Ordered>,
    pub me: Member,
    pub host: Host,
    pub pki: Pki,
    pub site: ObjectRef,
    pub release: ReleaseSpec,
    pub ordered_at: Instant,
    /// The node that it last fetched from, and when that answered.
    pub sharer: tokio::sync::watch::Sender<Option<(farside_api::site::KeyId, Instant)>>,
    ticket: Ticket,
    goal: Goal,
    /// It has never finished a Release.
    is_new: bool,
    has_images: AtomicBool,
}

/// What one walk remembers from one try to the next.
struct Walk {
    own: Own,
    /// When the stage began, or the ledger last changed.
    since: Instant,
    has_restarted: bool,
    is_replaced: bool,
}

pub(crate) fn host_of(member: &Member) -> Result<Host> {
    Ok(Host {
        name: member.name.clone(),
        address: member.address.with_context(|| format!("{} has no address", member.name))?,
    })
}

/// Returns only when another agent has been put in this one's place.
pub(crate) async fn keep(agent: &Arc<Agent>) {
    let mut orders = agent.orders.subscribe();
    loop {
        let current = orders.borrow_and_update().clone();
        let follow = async {
            let Some(ordered) = current else { return std::future::pending().await };
            let node = Arc::new(Node::new(agent, ordered).await?);
            node.restore().await;
            tokio::select! {
                () = Box::pin(node.walk()) => Ok(()),
                Err(error) = peers::serve(node.clone()) => Err(error),
                never = Box::pin(registries::serve(node.clone())) => match never {},
                never = monitor::keep(&node) => match never {},
                never = Box::pin(upkeep::keep(&node)) => match never {},
            }
        };
        tokio::select! {
            outcome = follow => match outcome {
                Ok(()) => return,
                Err(error) => {
                    agent.update_report(|report| report.objection = Some(format!("{error:#}")));
                    let _ = orders.changed().await;
                }
            },
            _ = orders.changed() => {}
        }
    }
}

impl Node {
    async fn new(agent: &Arc<Agent>, ordered: Arc<Ordered>) -> Result<Self> {
        let (ticket, orders) = (token_source::ticket(&agent.options).await?, &ordered.orders);
        let me =
            orders.nodes.iter().find(|member| member.key_id == agent.key.id() && !member.removed);
        let me = me.context("its orders do not list this node")?.clone();
        let release = uplink::verified(&ticket, &orders.release)?;
        let goal = preflight::goal_of(orders, &release, me.role == Some(Role::Control));
        let mut ledger: Ledger = agent.state.read()?.unwrap_or_default();
        let is_new = ledger.finished.is_empty();
        if is_new && ledger.change.is_none() {
            (ledger.running, ledger.restored) =
                (goal.running(), orders.restore.as_ref().map(|restore| restore.id.clone()));
            agent.state.write(&ledger)?;
        }
        let node = Self {
            agent: agent.clone(),
            host: host_of(&me)?,
            site: ticket.site_name(),
            pki: Pki::at(agent.state.folder()),
            has_images: false.into(),
            ordered_at: Instant::now(),
            sharer: Default::default(),
            ordered,
            me,
            release,
            ticket,
            goal,
            is_new,
        };
        node.publish(&ledger);
        Ok(node)
    }

    pub fn orders(&self) -> &Orders {
        &self.ordered.orders
    }

    pub fn is_control(&self) -> bool {
        self.me.role == Some(Role::Control)
    }

    /// The site's other nodes.
    pub fn peers(&self) -> impl Iterator<Item = &Member> + Send {
        self.orders()
            .nodes
            .iter()
            .filter(|member| !member.removed && member.key_id != self.me.key_id)
    }

    pub fn controls(&self) -> impl Iterator<Item = &Member> + Send {
        self.orders()
            .nodes
            .iter()
            .filter(|member| member.role == Some(Role::Control) && !member.removed)
    }

    /// The control nodes that come before this one, and so lead if they can.
    pub fn seniors(&self) -> impl Iterator<Item = &Member> + Send {
        self.controls().take_while(|control| control.key_id != self.me.key_id)
    }

    fn ledger(&self) -> Result<Ledger> {
        Ok(self.agent.state.read()?.unwrap_or_default())
    }

    fn store(&self, ledger: &Ledger) -> Result<()> {
        self.agent.state.write(ledger).map(|()| self.publish(ledger))
    }

    fn publish(&self, ledger: &Ledger) {
        let versions = Some(ledger.versions(self.is_control(), farside_node::os::version()));
        self.agent.update_report(|report| {
            (report.versions, report.restored) = (versions, ledger.restored.clone());
            report.restore_failure.clone_from(&ledger.restore_failure);
        });
    }

    /// Walks the stages, then rests. It returns only if the agent was replaced on the way.
    async fn walk(&self) {
        let own = Own { is_control: self.is_control(), ..Own::default() };
        let mut walk =
            Walk { own, since: Instant::now(), has_restarted: false, is_replaced: false };
        self.note(|progress| {
            drop(progress.blockage.take_if(|blockage| {
                blockage.failed_attempt.is_some_and(|old| old != self.goal.attempt)
            }))
        });
        // Until it is up, nothing else would start its programs again after a reboot.
        for stage in Stage::ALL
            .into_iter()
            .filter(|stage| self.is_new || !self.has_passed(*stage))
            .collect::<Vec<_>>()
        {
            self.pass(stage, &mut walk).await;
            if walk.is_replaced {
                return;
            }
        }
        self.say(None);
        crate::memory::shrink();
        std::future::pending().await
    }

    /// Tries a stage until it is done.
    async fn pass(&self, stage: Stage, walk: &mut Walk) {
        let (mut retries, mut complaint) =
            (Backoff::new(Duration::from_millis(100), Duration::from_secs(1)), String::new());
        let (started_at, patience) =
            (Some(Timestamp::now()), PATIENCE.min(self.release.deadline() * 2));
        let mut report_at = Instant::now() + patience;
        (walk.since, walk.has_restarted) = (Instant::now(), false);
        self.say(None);
        while let (began, Err(error)) = (Instant::now(), self.attempt(stage, walk).await) {
            if error.is::<Queued>() {
                walk.since = Instant::now();
            }
            // A try that lasted, such as a long download, was getting somewhere.
            if error.is::<Queued>() || began.elapsed() > PATIENCE {
                report_at = Instant::now() + patience;
                if self.progress().is_some_and(|progress| progress.blockage.is_some()) {
                    self.note(|progress| progress.blockage = None);
                }
            }
            let (message, is_hopeless) =
                (format!("{error:#}"), error.is::<Hopeless>() || error.is::<Failed>());
            if is_hopeless || Instant::now() >= report_at {
                report_at = Instant::now() + patience;
                self.note(|progress| {
                    progress.blockage =
                        Some(Blockage { stage, message: message.clone(), failed_attempt: None })
                });
            }
            if message != complaint {
                tracing::info!(%stage, "{message}");
                self.say(Some(message.clone()));
                complaint = message;
            }
            sleep(if is_hopeless { Hopeless::PAUSE } else { retries.step() }).await;
        }
        self.note(|progress| {
            progress.blockage.take_if(|blockage| blockage.stage == stage || !self.is_new);
            if !progress.has_passed(stage) && !walk.is_replaced {
                tracing::info!(%stage, "done");
                progress.stages.push(PassedStage {
                    stage,
                    started_at,
                    finished_at: Timestamp::now(),
                });
            }
        });
    }

    /// What is under way ends first. A Release that has failed is then left alone, for good.
    async fn attempt(&self, stage: Stage, walk: &mut Walk) -> Result<()> {
        let ledger = self.ledger()?;
        if ledger.change.is_some() || ledger.failure_of(&self.goal).is_some() {
            self.change(None, walk).await?;
        }
        if let Some(failure) = self.ledger()?.failure_of(&self.goal) {
            tracing::warn!(stage = %failure.stage, "failed: {}", failure.cause);
            let blockage = Blockage {
                stage: failure.stage,
                message: failure.cause.clone(),
                failed_attempt: Some(self.goal.attempt),
            };
            self.say(None);
            self.note(|progress| progress.blockage = Some(blockage));
            return std::future::pending().await;
        }
        match Box::pin(self.run(stage, walk)).await {
            Err(error) if error.is::<Failed>() && !self.is_new => {
                let mut ledger = self.ledger()?;
                ledger.fail(self.goal.failure(stage, format!("{error:#}")));
                self.store(&ledger)?;
                bail!("stopping")
            }
            outcome => outcome,
        }
    }

    async fn run(&self, stage: Stage, walk: &mut Walk) -> Result<()> {
        if stage == Stage::Agent {
            self.preflight().await?;
        }
        if self.orders().hold == Some(stage) && (!self.is_new || stage == Stage::Finish) {
            self.note(|progress| progress.blockage = None);
            self.say(Some("waiting for the hub's word".into()));
            return std::future::pending().await;
        }
        match stage {
            Stage::Agent => self.replace_agent(walk).await,
            Stage::OperatingSystem if self.goal.os.is_none() => self.check_operating_system(),
            Stage::OperatingSystem => self.change(Some(stage), walk).await,
            Stage::Etcd | Stage::Kubelet | Stage::Kubernetes if !self.is_new => {
                self.change(Some(stage), walk).await
            }
            Stage::Etcd => self.join_etcd().await,
            Stage::DataPlane => {
                self.install_bootstrap_files()?;
                self.set_up_pod_network().await
            }
            Stage::Kubelet => self
                .start_kubelet()
                .await
                .inspect_err(|_| self.restart_if_slow(walk, &["containerd", "kube-apiserver"])),
            Stage::Election => {
                self.forget_removed().await?;
                self.leader().await.map(drop)
            }
            Stage::Kubernetes => self
                .start_kubernetes()
                .await
                .inspect_err(|_| self.restart_if_slow(walk, &["kubelet"])),
            Stage::CloudProvider => self.integrate_cloud(walk).await,
            Stage::Certificates => self.renew_certificates().await,
            Stage::Workloads => self.deliver_workloads(walk).await,
            Stage::Storage => self.migrate_storage(walk).await,
            Stage::Finish => self.finish(walk).await,
        }
    }

    fn progress(&self) -> Option<Progress> {
        self.agent
            .report
            .borrow()
            .progress
            .clone()
            .filter(|progress| progress.release == self.goal.release)
    }

    fn has_passed(&self, stage: Stage) -> bool {
        self.progress().is_some_and(|progress| progress.has_passed(stage))
    }

    /// Tells the hub what is passing, which nobody stores.
    fn say(&self, doing: Option<String>) {
        self.agent.update_report(|report| report.doing = doing);
    }

    /// Changes the progress, stores it, and reports it.
    fn note(&self, change: impl FnOnce(&mut Progress)) {
        let fresh = || Progress {
            release: self.goal.release.clone(),
            started_at: Timestamp::now(),
            stages: Vec::new(),
            blockage: None,
        };
        let mut progress = self.progress().unwrap_or_else(fresh);
        change(&mut progress);
        // A full disk is what the hub most needs to hear of, so the report goes out regardless.
        if let Err(error) = self.agent.state.write(&progress) {
            tracing::warn!("{error:#}");
        }
        self.agent.update_report(|report| report.progress = Some(progress));
    }
}
