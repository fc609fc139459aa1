//! The node's side: register, then walk the stages.
//!
//! Two processes share a state folder. `farside node` (`supervisor`) sets up the network and keeps
//! programs running, the agent among them. `farside agent` holds the tunnel (`uplink`) and decides
//! what those programs are (`stages`), so it can be restarted or replaced while they run on.

mod attached;
mod balancer;
mod board;
mod download;
mod maintenance;
mod memory;
mod peers;
mod planner;
mod simulated;
mod stages;
mod state;
mod succession;
mod supervisor;
mod token_source;
mod uplink;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use farside_api::Digest;
use farside_cluster::Cluster;
use farside_link::protocol::Report;
use farside_link::{NodeKey, Tunnel};
use tokio::sync::watch;

pub use attached::run_attached;
pub use balancer::balance;
pub use simulated::{Cue, Tally, simulate};
pub use supervisor::supervise;
pub use token_source::enrol;

use crate::state::{Ordered, State};

/// What both processes are told.
#[derive(Debug, Clone)]
pub struct Options {
    pub state: PathBuf,
    /// The outside interface, if not the one with the lowest name.
    pub interface: Option<String>,
    /// The one file to look for a token in, if not the usual places.
    pub user_data: Option<PathBuf>,
}

/// What the agent's tasks share.
struct Agent {
    options: Options,
    state: State,
    key: NodeKey,
    /// Of its own binary; absent in an attached cluster, where nothing is installed.
    digest: Option<Digest>,
    orders: watch::Sender<Option<Arc<Ordered>>>,
    report: watch::Sender<Report>,
    tunnel: watch::Sender<Option<Tunnel>>,
    /// Where the hub's requests go.
    api: watch::Sender<Option<Arc<Cluster>>>,
    /// It has set up the pod network since it started.
    has_network: std::sync::atomic::AtomicBool,
    /// Set in a load fleet.
    stand_in: Option<simulated::StandIn>,
}

impl Agent {
    fn new(options: Options, key: NodeKey, digest: Option<Digest>) -> Result<Self> {
        let state = State::at(&options.state);
        let report = Report {
            progress: state.read()?,
            versions: state.read::<planner::Ledger>()?.map(|ledger| {
                ledger.versions(state.folder().join("etcd").exists(), farside_node::os::version())
            }),
            trouble: Some("it is starting".into()),
            ..Report::default()
        };
        Ok(Self {
            orders: watch::Sender::new(state.read()?.map(Arc::new)),
            report: watch::Sender::new(report),
            tunnel: watch::Sender::default(),
            api: watch::Sender::default(),
            has_network: false.into(),
            stand_in: None,
            options,
            state,
            key,
            digest,
        })
    }

    fn update_report(&self, change: impl FnOnce(&mut Report)) {
        self.report.send_if_modified(|report| {
            let before = report.clone();
            change(report);
            *report != before
        });
    }
}

/// It is ready while it has a tunnel.
async fn answer_probes(agent: &Arc<Agent>, port: Option<u16>) -> Result<()> {
    let agent = agent.clone();
    farside_link::answer_probes("agent", port, move || agent.tunnel.borrow().is_some()).await
}

/// Runs the agent of a managed node. It returns once it has put another agent in its place.
pub async fn run(options: Options, health_port: Option<u16>) -> Result<()> {
    let state = State::at(&options.state);
    let (_lock, key) = (state.lock("agent")?, state.key()?);
    let (digest, _) = farside_artifacts::digest_of(&std::env::current_exe()?)
        .context("cannot read the agent's own binary")?;
    tracing::info!(key = key.id().short(), %digest, "agent started");
    let agent = Arc::new(Agent::new(options, key, Some(digest))?);
    if let Err(error) = answer_probes(&agent, health_port).await {
        tracing::warn!("{error:#}");
    }
    tokio::select! {
        () = uplink::keep(&agent) => {}
        () = stages::keep(&agent) => {}
    }
    tracing::info!("handing over to the Release's agent");
    Ok(())
}
