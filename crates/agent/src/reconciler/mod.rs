//! The one state machine that takes a node to its Release.
//!
//! A stage skips what is already right, and fails with what it is waiting for. So after a crash, a
//! reboot or a new node config, the stages simply run again. On a new node a stage starts its
//! programs. In an upgrade the planner changes them, while `background` keeps the node running.

mod background;
mod changes;
mod download;
mod health;
mod host;
mod images;
mod join;
mod manifests;
mod peers;
mod preflight;
mod reboot;
mod registries;
mod restore;
mod services;
mod site_wide;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use farside_api::ObjectRef;
use farside_api::release::{File, ReleaseSpec};
use farside_api::site::{Blockage, Member, PassedStage, Progress, Role, Stage};
use farside_cluster::{Backoff, Cluster};
use farside_link::protocol::NodeConfig;
use farside_link::token::EnrolmentConfig;
use farside_node::etcd::Etcd;
use farside_node::{Component, Host, Pki, Ports};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::error::{PERMANENT_RETRY_DELAY, Queued, ReleaseFailed, is_permanent};
use crate::planner::{DesiredState, Failure, ObservedNode, UpgradeState};
use crate::state::{StateDir, StoredConfig};
use crate::{Agent, token_source};

/// A stage that has failed for this long is reported as blocked. It is still tried.
const BLOCKED_AFTER: Duration = Duration::from_secs(180);

/// Reconciles this node to one node config. A new config gets a new reconciler.
struct NodeReconciler {
    agent: Arc<Agent>,
    state: StateDir,
    config: Arc<StoredConfig>,
    me: Member,
    host: Host,
    pki: Pki,
    site: ObjectRef,
    release: ReleaseSpec,
    configured_at: Instant,
    /// The node that it last fetched from, and when that answered.
    last_source: tokio::sync::watch::Sender<Option<(farside_api::site::KeyId, Instant)>>,
    enrolment: EnrolmentConfig,
    desired: DesiredState,
    /// It has never finished a Release.
    is_new: bool,
    has_images: AtomicBool,
}

/// What is kept in memory from one attempt at a stage to the next.
struct StageContext {
    local: ObservedNode,
    /// When the stage began, or the upgrade state last changed.
    since: Instant,
    has_restarted: bool,
    is_agent_replaced: bool,
}

fn member_host(member: &Member) -> Result<Host> {
    let address = member.address.with_context(|| format!("{} has no address", member.name))?;
    Ok(Host { name: member.name.clone(), address })
}

pub(crate) fn new_progress(release: &str) -> Progress {
    let started_at = Timestamp::now();
    Progress { release: release.into(), started_at, stages: Vec::new(), blockage: None }
}

/// Returns only when another agent has been put in this one's place.
pub(crate) async fn run(agent: &Arc<Agent>) {
    let mut configs = agent.config.subscribe();
    loop {
        let current = configs.borrow_and_update().clone();
        let reconcile = async {
            let Some(config) = current else { return std::future::pending().await };
            let node = Arc::new(NodeReconciler::new(agent, config).await?);
            node.restore().await;
            tokio::select! {
                () = Box::pin(node.run_stages()) => Ok(()),
                Err(error) = peers::serve(node.clone()) => Err(error),
                never = Box::pin(registries::serve(node.clone())) => match never {},
                never = health::run(&node) => match never {},
                never = Box::pin(background::run(&node)) => match never {},
            }
        };
        tokio::select! {
            outcome = reconcile => match outcome {
                Ok(()) => return,
                Err(error) => {
                    agent.update_report(|report| report.config_error = Some(format!("{error:#}")));
                    let _ = configs.changed().await;
                }
            },
            _ = configs.changed() => {}
        }
    }
}

impl NodeReconciler {
    async fn new(agent: &Arc<Agent>, config: Arc<StoredConfig>) -> Result<Self> {
        let enrolment = token_source::enrolment(&agent.options).await?;
        let node_config = &config.node_config;
        let is_me = |member: &&Member| member.key_id == agent.key.id() && !member.removed;
        let me = node_config.nodes.iter().find(is_me);
        let me = me.context("its node config does not list this node")?.clone();
        let release = enrolment.verify_release(&node_config.release)?;
        let desired =
            preflight::desired_state(node_config, &release, me.role == Some(Role::Control));
        let mut upgrade_state: UpgradeState = agent.state.read_or_default()?;
        let is_new = upgrade_state.finished.is_empty();
        if is_new && upgrade_state.change.is_none() {
            upgrade_state.running = desired.running();
            upgrade_state.restored = node_config.restore.as_ref().map(|restore| restore.id.clone());
            agent.state.write(&upgrade_state)?;
        }
        let node = Self {
            agent: agent.clone(),
            state: agent.state.clone(),
            host: member_host(&me)?,
            site: enrolment.site_name(),
            pki: Pki::at(agent.state.folder()),
            has_images: false.into(),
            configured_at: Instant::now(),
            last_source: Default::default(),
            config,
            me,
            release,
            enrolment,
            desired,
            is_new,
        };
        node.report_upgrade_state(&upgrade_state);
        Ok(node)
    }

    fn node_config(&self) -> &NodeConfig {
        &self.config.node_config
    }

    fn is_control(&self) -> bool {
        self.me.role == Some(Role::Control)
    }

    fn members(&self) -> impl Iterator<Item = &Member> + Send {
        self.node_config().nodes.iter().filter(|member| !member.removed)
    }

    /// The site's other nodes.
    fn peers(&self) -> impl Iterator<Item = &Member> + Send {
        self.members().filter(|member| member.key_id != self.me.key_id)
    }

    fn controls(&self) -> impl Iterator<Item = &Member> + Send {
        self.members().filter(|member| member.role == Some(Role::Control))
    }

    /// The control nodes that come before this one, and so lead if they can.
    fn earlier_controls(&self) -> impl Iterator<Item = &Member> + Send {
        self.controls().take_while(|control| control.key_id != self.me.key_id)
    }

    fn upgrade_state(&self) -> Result<UpgradeState> {
        self.state.read_or_default()
    }

    fn blob_path(&self, file: &File) -> PathBuf {
        self.state.blobs().path(&file.digest)
    }

    fn etcd(&self) -> Result<Etcd> {
        Etcd::local(&self.pki, Ports::STANDARD)
    }

    /// The site's API server, with a worker's or a control node's rights.
    async fn api(&self) -> Result<Arc<Cluster>> {
        let component = if self.is_control() { Component::Agent } else { Component::Kubelet };
        self.pki.connect(component, Ports::STANDARD.api).await
    }

    fn store_upgrade_state(&self, upgrade_state: &UpgradeState) -> Result<()> {
        self.state.write(upgrade_state).map(|()| self.report_upgrade_state(upgrade_state))
    }

    fn report_upgrade_state(&self, upgrade_state: &UpgradeState) {
        let versions = Some(upgrade_state.versions(self.is_control(), farside_node::os::version()));
        self.agent.update_report(|report| {
            report.versions = versions;
            report.restored.clone_from(&upgrade_state.restored);
            report.restore_failure.clone_from(&upgrade_state.restore_failure);
        });
    }

    /// Runs the stages, then idles. It returns only if the agent was replaced.
    async fn run_stages(&self) {
        let local = ObservedNode { is_control: self.is_control(), ..ObservedNode::default() };
        let since = Instant::now();
        let mut ctx = StageContext { local, since, has_restarted: false, is_agent_replaced: false };
        let is_earlier = |attempt| attempt != self.desired.attempt;
        let is_stale = |blockage: &mut Blockage| blockage.failed_attempt.is_some_and(is_earlier);
        self.update_progress(|progress| drop(progress.blockage.take_if(is_stale)));
        // Until a new node is up, nothing else would start its programs again after a reboot.
        let is_pending = |stage: &Stage| self.is_new || !self.has_passed(*stage);
        for stage in Vec::from_iter(Stage::ALL.into_iter().filter(is_pending)) {
            self.retry_stage(stage, &mut ctx).await;
            if ctx.is_agent_replaced {
                return;
            }
        }
        self.report_activity(None);
        crate::memory::release_unused();
        std::future::pending().await
    }

    /// Tries a stage until it is done.
    async fn retry_stage(&self, stage: Stage, ctx: &mut StageContext) {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        let mut last_message = String::new();
        let started_at = Some(Timestamp::now());
        let blocked_after = BLOCKED_AFTER.min(self.release.deadline() * 2);
        let mut report_at = Instant::now() + blocked_after;
        (ctx.since, ctx.has_restarted) = (Instant::now(), false);
        self.report_activity(None);
        while let (attempted_at, Err(error)) =
            (Instant::now(), self.attempt_stage(stage, ctx).await)
        {
            if error.is::<Queued>() {
                ctx.since = Instant::now();
            }
            // A long attempt, such as a download, was making progress.
            if error.is::<Queued>() || attempted_at.elapsed() > BLOCKED_AFTER {
                report_at = Instant::now() + blocked_after;
                if self.progress().is_some_and(|progress| progress.blockage.is_some()) {
                    self.update_progress(|progress| progress.blockage = None);
                }
            }
            let message = format!("{error:#}");
            let needs_user = is_permanent(&error) || error.is::<ReleaseFailed>();
            if needs_user || Instant::now() >= report_at {
                report_at = Instant::now() + blocked_after;
                let blockage = Blockage { stage, message: message.clone(), failed_attempt: None };
                self.update_progress(|progress| progress.blockage = Some(blockage));
            }
            if message != last_message {
                tracing::info!(%stage, "{message}");
                self.report_activity(Some(message.clone()));
                last_message = message;
            }
            sleep(if needs_user { PERMANENT_RETRY_DELAY } else { backoff.next_delay() }).await;
        }
        self.update_progress(|progress| {
            progress.blockage.take_if(|blockage| blockage.stage == stage || !self.is_new);
            if !progress.has_passed(stage) && !ctx.is_agent_replaced {
                tracing::info!(%stage, "done");
                let finished_at = Timestamp::now();
                progress.stages.push(PassedStage { stage, started_at, finished_at });
            }
        });
    }

    /// A change in progress is finished first. A Release that has failed is then left alone.
    async fn attempt_stage(&self, stage: Stage, ctx: &mut StageContext) -> Result<()> {
        let upgrade_state = self.upgrade_state()?;
        if upgrade_state.change.is_some() || upgrade_state.failure_for(&self.desired).is_some() {
            self.run_planner(None, ctx).await?;
        }
        if let Some(Failure { stage, cause, .. }) = self.upgrade_state()?.failure_for(&self.desired)
        {
            tracing::warn!(%stage, "failed: {cause}");
            let failed_attempt = Some(self.desired.attempt);
            let blockage = Blockage { stage: *stage, message: cause.clone(), failed_attempt };
            self.report_activity(None);
            self.update_progress(|progress| progress.blockage = Some(blockage));
            return std::future::pending().await;
        }
        match Box::pin(self.run_stage(stage, ctx)).await {
            Err(error) if error.is::<ReleaseFailed>() && !self.is_new => {
                let mut upgrade_state = self.upgrade_state()?;
                upgrade_state.record_failure(self.desired.failure(stage, format!("{error:#}")));
                self.store_upgrade_state(&upgrade_state)?;
                bail!("stopping the upgrade")
            }
            outcome => outcome,
        }
    }

    async fn run_stage(&self, stage: Stage, ctx: &mut StageContext) -> Result<()> {
        if stage == Stage::Agent {
            self.preflight().await?;
        }
        if self.node_config().hold == Some(stage) && (!self.is_new || stage == Stage::Finish) {
            self.update_progress(|progress| progress.blockage = None);
            self.report_activity(Some("waiting for the hub to allow this stage".into()));
            return std::future::pending().await;
        }
        match stage {
            Stage::Agent => self.replace_agent(ctx).await,
            Stage::OperatingSystem if self.desired.os.is_none() => self.check_operating_system(),
            Stage::OperatingSystem => self.run_planner(Some(stage), ctx).await,
            Stage::Etcd | Stage::Kubelet | Stage::Kubernetes if !self.is_new => {
                self.run_planner(Some(stage), ctx).await
            }
            Stage::Etcd => self.join_etcd().await,
            Stage::DataPlane => {
                self.install_bootstrap_files()?;
                self.set_up_pod_network().await
            }
            Stage::Kubelet => {
                let started = self.start_kubelet().await;
                started
                    .inspect_err(|_| self.restart_if_slow(ctx, &["containerd", "kube-apiserver"]))
            }
            Stage::Election => {
                self.delete_removed_nodes().await?;
                self.leader().await.map(drop)
            }
            Stage::Kubernetes => {
                let started = self.start_kubernetes().await;
                started.inspect_err(|_| self.restart_if_slow(ctx, &["kubelet"]))
            }
            Stage::CloudProvider => self.install_cloud_provider(ctx).await,
            Stage::Certificates => self.renew_certificates().await,
            Stage::Workloads => self.apply_workloads(ctx).await,
            Stage::Storage => self.migrate_storage(ctx).await,
            Stage::Finish => self.finish(ctx).await,
        }
    }

    fn progress(&self) -> Option<Progress> {
        let progress = self.agent.report.borrow().progress.clone();
        progress.filter(|progress| progress.release == self.desired.release)
    }

    fn has_passed(&self, stage: Stage) -> bool {
        self.progress().is_some_and(|progress| progress.has_passed(stage))
    }

    /// Tells the hub what the node is waiting for. This is not stored.
    fn report_activity(&self, waiting_for: Option<String>) {
        self.agent.update_report(|report| report.waiting_for = waiting_for);
    }

    /// Changes the progress, stores it, and reports it.
    fn update_progress(&self, change: impl FnOnce(&mut Progress)) {
        let mut progress = self.progress().unwrap_or_else(|| new_progress(&self.desired.release));
        change(&mut progress);
        // A full disk is what the hub most needs to hear of, so the report goes out regardless.
        if let Err(error) = self.state.write(&progress) {
            tracing::warn!("{error:#}");
        }
        self.agent.update_report(|report| report.progress = Some(progress));
    }
}
