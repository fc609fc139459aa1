//! From the death of one of two replicas until kubectl reaches a site again.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farside_artifacts::tied_command;
use farside_node::{output_of, until};
use farside_sandbox::{Layout, set_power};

use super::Measurement;

const TARGET_SECONDS: f64 = 15.0;
const PATIENCE: Duration = Duration::from_secs(120);
/// A node takes a tunnel that ends sooner for a failure, and then pauses for longer.
const STEADY: Duration = Duration::from_secs(6);

pub(super) async fn run(layout: &Layout) -> Result<Measurement> {
    let works = async |flags: &[String]| {
        let ask = until(|| async {
            let mut kubectl = tied_command(layout.bin().join("kubectl"));
            kubectl.args(["get", "nodes"]).args(flags).env("HOME", layout.root());
            kubectl.env("KUBECONFIG", layout.kubeconfig("site-1"));
            output_of(kubectl).await.ok()
        });
        tokio::time::timeout(PATIENCE, ask).await.context("kubectl does not reach the site")
    };
    let mut slowest = Duration::ZERO;
    // After the first, the one that is killed is always the one that has the tunnel.
    for number in [1, 2, 1, 2] {
        tokio::time::sleep(STEADY).await;
        let (name, started) = (format!("hub-{number}"), Instant::now());
        set_power(layout, &name, false).await?;
        works(&[]).await?;
        slowest = slowest.max(started.elapsed());
        set_power(layout, &name, true).await?;
        let [proxy, _] = layout.replica(number)?;
        works(&[format!("--server=https://{proxy}/sites/default/site-1")]).await?;
    }
    Ok(Measurement::at_most("failover", slowest.as_secs_f64(), "s", TARGET_SECONDS))
}
