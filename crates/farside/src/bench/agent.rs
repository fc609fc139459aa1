//! The resident memory of a node's agent, once the node is Ready and left alone.

use std::time::Duration;

use anyhow::{Context, Result};
use farside_sandbox::Layout;

use super::Measurement;

const TARGET_MB: f64 = 20.0;
/// Long enough for two heartbeats and three looks at the node's health.
const SAMPLES: usize = 35;

pub(super) async fn run(layout: &Layout) -> Result<Measurement> {
    let pid = std::fs::read_to_string(layout.logs("site-1/node-1").join("agent.pid"))?;
    let file = layout.inside("site-1", "node-1")?.join(format!("proc/{pid}/status"));
    let mut most = 0.0_f64;
    for _ in 0..SAMPLES {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let status = std::fs::read_to_string(&file).context("the agent has gone")?;
        let kibibytes = status.lines().find_map(|line| {
            line.strip_prefix("VmRSS:")?.trim().trim_end_matches(" kB").parse::<f64>().ok()
        });
        most = most.max(kibibytes.context("the kernel gives no VmRSS")? * 1024.0 / 1e6);
    }
    Ok(Measurement::at_most("agent", most, "MB", TARGET_MB))
}
