//! The one state machine that takes a node to its Release.
//!
//! A stage skips what is already right, and fails with what it is waiting for. So resuming, after
//! a crash or a reboot or new orders, is walking every stage again from the first.

mod cluster;
mod monitor;
mod platform;
mod workloads;

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use farside_api::ObjectRef;
use farside_api::release::ReleaseSpec;
use farside_api::site::{Blockage, Member, PassedStage, Progress, Role, Stage};
use farside_artifacts::Programs;
use farside_cluster::Backoff;
use farside_node::{Host, Pki};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::state::{Ordered, Services};
use crate::{Agent, peers, supervisor, token_source, uplink};

/// A stage that has failed for this long is reported as blocked. It is still tried.
const PATIENCE: Duration = Duration::from_secs(180);
/// Walking again renews certificates.
const WALK_EVERY: Duration = Duration::from_secs(6 * 3600);

/// A failure that waiting will not mend, so it is reported at once and tried again rarely.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Hopeless(pub String);

impl Hopeless {
    pub const PAUSE: Duration = Duration::from_secs(30);
}

/// This node, under one set of orders.
pub(crate) struct Node {
    pub agent: Arc<Agent>,
    pub ordered: Arc<Ordered>,
    pub me: Member,
    pub host: Host,
    pub pki: Pki,
    site: ObjectRef,
    release: ReleaseSpec,
}

/// What earlier stages of one walk leave for later ones.
#[derive(Default)]
struct Walk {
    programs: Programs,
    leads: bool,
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
            tokio::select! {
                replaced = tokio::time::timeout(WALK_EVERY, node.walk()) => anyhow::Ok(replaced.is_ok()),
                Err(error) = peers::serve(node.clone()), if node.is_control() => Err(error),
                never = monitor::keep(&node) => match never {},
            }
        };
        tokio::select! {
            outcome = follow => match outcome {
                Ok(true) => return,
                Ok(false) => {}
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
        let ticket = token_source::ticket(&agent.options).await?;
        let me = ordered
            .orders
            .nodes
            .iter()
            .find(|member| member.key_id == agent.key.id() && !member.removed);
        let me = me.context("its orders do not list this node")?.clone();
        let (release, pki) =
            (uplink::verified(&ticket, &ordered.orders.release)?, Pki::at(agent.state.folder()));
        Ok(Self {
            agent: agent.clone(),
            host: host_of(&me)?,
            site: ticket.site_name(),
            ordered,
            me,
            pki,
            release,
        })
    }

    fn is_control(&self) -> bool {
        self.me.role == Some(Role::Control)
    }

    pub fn controls(&self) -> impl Iterator<Item = &Member> + Send {
        self.ordered
            .orders
            .nodes
            .iter()
            .filter(|member| member.role == Some(Role::Control) && !member.removed)
    }

    /// Walks the stages, then rests. It returns only if the agent was replaced on the way.
    async fn walk(&self) {
        let mut walk = Walk::default();
        for stage in Stage::ALL {
            self.pass(stage, &mut walk).await;
            if walk.is_replaced {
                return;
            }
        }
        std::future::pending().await
    }

    /// Tries a stage until it is done.
    async fn pass(&self, stage: Stage, walk: &mut Walk) {
        let (mut retries, mut complaint) =
            (Backoff::new(Duration::from_millis(100), Duration::from_secs(1)), String::new());
        let mut report_at = Instant::now() + PATIENCE;
        self.note(|_| {});
        while let Err(error) = self.run(stage, walk).await {
            let (message, is_hopeless) = (format!("{error:#}"), error.is::<Hopeless>());
            if is_hopeless || Instant::now() >= report_at {
                report_at = Instant::now() + PATIENCE;
                self.note(|progress| {
                    progress.blockage = Some(Blockage { stage, message: message.clone() })
                });
            }
            if message != complaint {
                tracing::info!(%stage, "{message}");
                complaint = message;
            }
            sleep(if is_hopeless { Hopeless::PAUSE } else { retries.step() }).await;
        }
        self.note(|progress| {
            progress.blockage.take_if(|blockage| blockage.stage == stage);
            if !progress.has_passed(stage) && !walk.is_replaced {
                tracing::info!(%stage, "done");
                progress.stages.push(PassedStage { stage, finished_at: Timestamp::now() });
            }
        });
    }

    async fn run(&self, stage: Stage, walk: &mut Walk) -> Result<()> {
        match stage {
            Stage::Agent => self.replace_agent(walk).await,
            Stage::OperatingSystem => self.check_operating_system(),
            Stage::Etcd => self.join_etcd(walk).await,
            Stage::DataPlane => self.set_up_pod_network(walk).await,
            Stage::Kubelet => self.start_kubelet(walk).await,
            Stage::Election => {
                self.forget_removed().await?;
                self.elect(walk).await;
                Ok(())
            }
            Stage::Kubernetes => self.start_kubernetes(walk).await,
            Stage::Certificates => self.renew_certificates().await,
            Stage::Workloads => self.deliver_workloads(walk).await,
            // Nothing that a Release or a Site can hold asks for either.
            Stage::CloudProvider | Stage::Storage => Ok(()),
            Stage::Finish => self.finish().await,
        }
    }

    pub fn has_passed(&self, stage: Stage) -> bool {
        self.agent
            .report
            .borrow()
            .progress
            .as_ref()
            .is_some_and(|progress| progress.has_passed(stage))
    }

    /// Changes the progress, stores it, and reports it.
    fn note(&self, change: impl FnOnce(&mut Progress)) {
        let release = &self.ordered.orders.release.name;
        let known = self
            .agent
            .report
            .borrow()
            .progress
            .clone()
            .filter(|progress| progress.release == *release);
        let fresh = || Progress {
            release: release.clone(),
            started_at: Timestamp::now(),
            stages: Vec::new(),
            blockage: None,
        };
        let mut progress = known.unwrap_or_else(fresh);
        change(&mut progress);
        // A full disk is what the hub most needs to hear of, so the report goes out regardless.
        if let Err(error) = self.agent.state.write(&progress) {
            tracing::warn!("{error:#}");
        }
        self.agent.update_report(|report| report.progress = Some(progress));
    }

    /// Has `farside node` keep a program running. One that is unchanged is not restarted.
    fn keep_running(&self, name: &str, command: &Command) -> Result<()> {
        let mut services: Services = self.agent.state.read()?.unwrap_or_default();
        services.insert(name.into(), command.into());
        self.agent.state.write(&services)?;
        supervisor::wake();
        Ok(())
    }
}
