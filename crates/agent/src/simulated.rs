//! A simulated fleet for load tests: many agents in one process, each with its own key, state
//! folder and tunnel. They enrol, report and verify their node config with the real agent's code.
//! They download and install nothing, and run no cluster.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use farside_api::Digest;
use farside_api::site::{Disk, Facts, Interface, PassedStage, Progress, Stage};
use farside_api::upgrade::Versions;
use farside_node::write_private;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

use crate::state::StateDir;
use crate::{Agent, Options, hub_client};

/// A node reports when it starts, and then after each batch of stages.
const STAGES_PER_REPORT: usize = 4;
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// A command to a simulated fleet: one line of JSON. `On` with a token is a new node, and `Count`
/// is answered with a [`SimulationStats`].
#[derive(Serialize, Deserialize)]
pub enum SimulationCommand {
    On { number: u32, token: Option<String> },
    Off { number: u32 },
    Count,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SimulationStats {
    pub connected: usize,
    /// Since the start.
    pub tunnels_opened: u32,
    /// How often the hub has told a node when to try again.
    #[serde(rename = "put_off")]
    pub too_many_requests: u32,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub tunnels_opened: AtomicU32,
    pub throttled: AtomicU32,
}

/// Replaces the real machine's address and facts.
pub(crate) struct SimulatedMachine {
    /// It dials from an address of its own, as a site would.
    pub source: Ipv4Addr,
    pub counters: Arc<Counters>,
}

impl SimulatedMachine {
    pub fn facts(&self) -> Facts {
        let disk = |name: &str| Disk { name: name.into(), bytes: 1 << 40 };
        let interface =
            |name: &str| Interface { name: name.into(), mac: "02:00:00:00:00:01".into() };
        Facts {
            hostname: "simulated".into(),
            cpu_model: "Simulated".into(),
            cpus: 16,
            memory_bytes: 64 << 30,
            disks: ["sda", "sdb"].map(disk).into(),
            interfaces: ["eth0", "eth1"].map(interface).into(),
            address: Some(Ipv4Addr::new(192, 0, 2, 1)),
            ..Facts::default()
        }
    }
}

/// Runs the commands on standard input until it ends. Each node claims to run the agent `digest`.
pub async fn simulate(folder: &Path, digest: Digest) -> Result<()> {
    let counters = Arc::<Counters>::default();
    let mut nodes = HashMap::<_, (Arc<Agent>, _)>::new();
    let mut commands = BufReader::new(tokio::io::stdin()).lines();
    while let Some(command) = commands.next_line().await? {
        match serde_json::from_str(&command)? {
            SimulationCommand::On { number, token } => {
                ensure!(number < 1 << 22, "there is no loopback address for node {number}");
                let state = StateDir::new(&folder.join(number.to_string()));
                if let Some(token) = token {
                    let _ = std::fs::remove_dir_all(state.folder());
                    write_private(state.token(), token)?;
                }
                let source = (u32::from(Ipv4Addr::new(127, 1, 0, 1)) + number).into();
                let user_data = Some(state.token());
                let key = state.key()?;
                let options = Options { state: state.folder().into(), interface: None, user_data };
                let simulated = Some(SimulatedMachine { source, counters: counters.clone() });
                let agent = Agent::new(options, key, Some(digest.clone()))?;
                let agent = Arc::new(Agent { simulated, ..agent });
                let mut task = JoinSet::new();
                task.spawn(run_node(agent.clone()));
                nodes.insert(number, (agent, task));
            }
            SimulationCommand::Off { number } => drop(nodes.remove(&number)),
            SimulationCommand::Count => {
                let agents = nodes.values().map(|(agent, _)| agent);
                let stats = SimulationStats {
                    connected: agents.filter(|agent| agent.tunnel.borrow().is_some()).count(),
                    tunnels_opened: counters.tunnels_opened.load(Relaxed),
                    too_many_requests: counters.throttled.load(Relaxed),
                };
                println!("{}", serde_json::to_string(&stats)?);
            }
        }
    }
    Ok(())
}

async fn run_node(agent: Arc<Agent>) {
    tokio::select! {
        biased;
        Err(error) = simulate_stages(&agent) => tracing::error!("{error:#}"),
        () = hub_client::run(&agent) => {}
    }
}

async fn simulate_stages(agent: &Agent) -> Result<()> {
    let report_progress = |progress: &Progress| {
        agent.update_report(|report| {
            if progress.has_passed(Stage::Finish) {
                let release = Some(progress.release.clone());
                report.versions = Some(Versions { release, ..Versions::default() });
            }
            (report.progress, report.health_error) = (Some(progress.clone()), None);
        })
    };
    let mut done = agent.state.read::<Progress>()?;
    let mut configs = agent.config.subscribe();
    done.iter().for_each(report_progress);
    loop {
        let config = configs.borrow_and_update().clone();
        let config = config.filter(|config| config.node_config.hold.is_none());
        let release = config.map(|config| config.node_config.release.name.clone());
        let is_pending = |name: &String| done.as_ref().is_none_or(|done| done.release != *name);
        let Some(release) = release.filter(is_pending) else {
            configs.changed().await?;
            continue;
        };
        let mut progress = crate::reconciler::new_progress(&release);
        for stages in Stage::ALL.chunks(STAGES_PER_REPORT) {
            report_progress(&progress);
            let started_at = Some(Timestamp::now());
            tokio::time::sleep(REPORT_INTERVAL).await;
            let passed = |&stage| PassedStage { stage, started_at, finished_at: Timestamp::now() };
            progress.stages.extend(stages.iter().map(passed));
        }
        agent.state.write(&progress)?;
        report_progress(done.insert(progress));
    }
}
