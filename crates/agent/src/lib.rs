//! The node's side: enrol with the hub, then reconcile the node to its Release.
//!
//! Two processes share a state folder. `farside node` (`supervisor`) sets up the network and keeps
//! programs running, the agent among them. `farside agent` holds the tunnel (`hub_client`) and
//! decides what those programs are (`reconciler`), so it can be replaced while they keep running.

mod attached;
mod backup_and_support;
mod balancer;
mod coordination;
mod download;
mod error;
mod hub_client;
mod memory;
mod planner;
mod reconciler;
mod self_update;
mod simulated;
mod state;
mod supervisor;
mod token_source;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
pub use attached::run_attached;
pub use balancer::balance;
use farside_api::Digest;
use farside_cluster::Cluster;
use farside_link::protocol::Report;
use farside_link::{NodeKey, Tunnel};
use farside_node::os;
pub use simulated::{SimulationCommand, SimulationStats, simulate};
pub use supervisor::supervise;
pub use token_source::enrol;
use tokio::sync::watch;

use crate::planner::UpgradeState;
use crate::state::{StateDir, StoredConfig};

/// The options of both `farside node` and `farside agent`.
#[derive(Debug, Clone)]
pub struct Options {
    pub state: PathBuf,
    /// The uplink interface, if not the one with the lowest name.
    pub interface: Option<String>,
    /// The one file to look for a token in, if not the usual places.
    pub user_data: Option<PathBuf>,
}

/// What the agent's tasks share.
struct Agent {
    options: Options,
    state: StateDir,
    key: NodeKey,
    /// The digest of its own binary. Absent in an attached cluster, where nothing is installed.
    digest: Option<Digest>,
    config: watch::Sender<Option<Arc<StoredConfig>>>,
    report: watch::Sender<Report>,
    tunnel: watch::Sender<Option<Tunnel>>,
    /// The API server to which the hub's requests are proxied.
    api: watch::Sender<Option<Arc<Cluster>>>,
    /// It has set up the pod network since it started.
    has_network: std::sync::atomic::AtomicBool,
    /// Set in a simulated fleet.
    simulated: Option<simulated::SimulatedMachine>,
}

impl Agent {
    fn new(options: Options, key: NodeKey, digest: Option<Digest>) -> Result<Self> {
        let state = StateDir::new(&options.state);
        let is_control = state.folder().join("etcd").exists();
        let versions = |stored: UpgradeState| stored.versions(is_control, os::version());
        let report = Report {
            progress: state.read()?,
            versions: state.read()?.map(versions),
            health_error: Some("it is starting".into()),
            ..Report::default()
        };
        Ok(Self {
            config: watch::Sender::new(state.read()?.map(Arc::new)),
            report: watch::Sender::new(report),
            tunnel: watch::Sender::default(),
            api: watch::Sender::default(),
            has_network: false.into(),
            simulated: None,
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
async fn serve_probes(agent: &Arc<Agent>, port: Option<u16>) -> Result<()> {
    let agent = agent.clone();
    farside_link::answer_probes("agent", port, move || agent.tunnel.borrow().is_some()).await
}

/// Runs the agent of a managed node. It returns once it has put another agent in its place.
pub async fn run(options: Options, health_port: Option<u16>) -> Result<()> {
    let state = StateDir::new(&options.state);
    let _lock = state.lock("agent")?;
    let key = state.key()?;
    let (digest, _) = farside_artifacts::digest_of(&std::env::current_exe()?)
        .context("cannot read the agent's own binary")?;
    tracing::info!(key = key.id().short(), %digest, "agent started");
    let agent = Arc::new(Agent::new(options, key, Some(digest))?);
    if let Err(error) = serve_probes(&agent, health_port).await {
        tracing::warn!("{error:#}");
    }
    tokio::select! {
        () = hub_client::run(&agent) => {}
        () = reconciler::run(&agent) => {}
    }
    tracing::info!("handing over to the Release's agent");
    Ok(())
}
