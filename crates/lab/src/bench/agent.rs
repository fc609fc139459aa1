//! The resident memory of a node's agent, once the node is Ready and left alone.

use std::time::Duration;

use anyhow::Result;
use farside_sandbox::Layout;

use super::Measurement;
use super::probes::Process;

const TARGET_MB: f64 = 20.0;
/// Long enough for two heartbeats and three looks at the node's health.
const SAMPLES: usize = 35;

pub(super) async fn run(layout: &Layout) -> Result<Measurement> {
    let pid = std::fs::read_to_string(layout.logs("site-1/node-1").join("agent.pid"))?;
    let agent = Process(layout.inside("site-1", "node-1")?.join("proc").join(pid));
    let mut most = 0.0_f64;
    for _ in 0..SAMPLES {
        tokio::time::sleep(Duration::from_secs(1)).await;
        most = most.max(agent.mebibytes("VmRSS")? * f64::from(1 << 20) / 1e6);
    }
    Ok(Measurement::at_most("agent", most, "MB", TARGET_MB))
}
