//! A load fleet: many agents in one process, each with its own key, state folder and tunnel. They
//! enrol, report and check their orders with the real agent's code. Only a node's own work is
//! simulated: it downloads and installs nothing, and runs no cluster.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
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

use crate::state::State;
use crate::{Agent, Options, uplink};

/// A node reports when it sets out, and then after every so many stages, which take this long.
const STAGES_AT_ONCE: usize = 4;
const STEP: Duration = Duration::from_secs(1);

/// What a load fleet is told, in JSON, one on each line.
#[derive(Serialize, Deserialize)]
pub enum Cue {
    /// With a token, it is a new node.
    On {
        number: u32,
        token: Option<String>,
    },
    Off {
        number: u32,
    },
    /// It is answered with a [`Tally`].
    Count,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub connected: usize,
    /// Since the start.
    pub tunnels_opened: u32,
    /// How often the hub has told a node when to try again.
    pub put_off: u32,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub tunnels_opened: AtomicU32,
    pub put_off: AtomicU32,
}

/// What stands in for a machine.
pub(crate) struct StandIn {
    /// It dials from an address of its own, as a site would.
    pub source: Ipv4Addr,
    pub counters: Arc<Counters>,
}

impl StandIn {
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

/// Follows the cues on standard input, until that ends. Each node claims to run the agent `digest`.
pub async fn simulate(folder: &Path, digest: Digest) -> Result<()> {
    let (counters, mut nodes) = (Arc::<Counters>::default(), HashMap::new());
    let mut cues = BufReader::new(tokio::io::stdin()).lines();
    while let Some(cue) = cues.next_line().await? {
        match serde_json::from_str(&cue)? {
            Cue::On { number, token } => {
                ensure!(number < 1 << 22, "there is no address of loopback for node {number}");
                let state = State::at(&folder.join(number.to_string()));
                if let Some(token) = token {
                    let _ = std::fs::remove_dir_all(state.folder());
                    write_private(state.token(), token)?;
                }
                let source = (u32::from(Ipv4Addr::new(127, 1, 0, 1)) + number).into();
                let (user_data, key) = (Some(state.token()), state.key()?);
                let options = Options { state: state.folder().into(), interface: None, user_data };
                let stand_in = Some(StandIn { source, counters: counters.clone() });
                let agent =
                    Arc::new(Agent { stand_in, ..Agent::new(options, key, Some(digest.clone()))? });
                let mut task = JoinSet::new();
                task.spawn(live(agent.clone()));
                nodes.insert(number, (agent, task));
            }
            Cue::Off { number } => drop(nodes.remove(&number)),
            Cue::Count => {
                let tally = Tally {
                    connected: nodes.values().filter(|own| own.0.tunnel.borrow().is_some()).count(),
                    tunnels_opened: counters.tunnels_opened.load(Relaxed),
                    put_off: counters.put_off.load(Relaxed),
                };
                println!("{}", serde_json::to_string(&tally)?);
            }
        }
    }
    Ok(())
}

async fn live(agent: Arc<Agent>) {
    tokio::select! {
        biased;
        Err(error) = work(&agent) => tracing::error!("{error:#}"),
        () = uplink::keep(&agent) => {}
    }
}

async fn work(agent: &Agent) -> Result<()> {
    let show = |progress: &Progress| {
        agent.update_report(|report| {
            if progress.has_passed(Stage::Finish) {
                let release = Some(progress.release.clone());
                report.versions = Some(Versions { release, ..Versions::default() });
            }
            (report.progress, report.trouble) = (Some(progress.clone()), None);
        })
    };
    let (mut done, mut orders) = (agent.state.read::<Progress>()?, agent.orders.subscribe());
    done.iter().for_each(show);
    loop {
        let ordered = orders.borrow_and_update().clone();
        let release = ordered
            .filter(|own| own.orders.hold.is_none())
            .map(|own| own.orders.release.name.clone());
        let Some(release) =
            release.filter(|name| done.as_ref().is_none_or(|own| own.release != *name))
        else {
            orders.changed().await?;
            continue;
        };
        let mut progress =
            Progress { release, started_at: Timestamp::now(), stages: Vec::new(), blockage: None };
        for stages in Stage::ALL.chunks(STAGES_AT_ONCE) {
            show(&progress);
            let started_at = Some(Timestamp::now());
            tokio::time::sleep(STEP).await;
            let passed = |stage: &Stage| PassedStage {
                stage: *stage,
                started_at,
                finished_at: Timestamp::now(),
            };
            progress.stages.extend(stages.iter().map(passed));
        }
        agent.state.write(&progress)?;
        show(done.insert(progress));
    }
}
