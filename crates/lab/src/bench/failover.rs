//! From the death of one of two replicas until kubectl reaches a site again.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farside_node::{output_of, until};
use farside_sandbox::{Layout, set_power};

use super::{Measurement, sandbox_command};

const TARGET_SECONDS: f64 = 15.0;
const TIMEOUT: Duration = Duration::from_secs(120);
/// A node takes a tunnel that ends sooner for a failure, and then pauses for longer.
const STEADY: Duration = Duration::from_secs(6);

pub(super) async fn run(layout: &Layout) -> Result<Measurement> {
    let works = async |flags: &str| {
        let line = format!("kubectl get nodes{flags}");
        let ask =
            until(|| async { output_of(sandbox_command(layout, "site-1", &line)).await.ok() });
        tokio::time::timeout(TIMEOUT, ask).await.context("kubectl does not reach the site")
    };
    let mut slowest = Duration::ZERO;
    // After the first, the one that is killed is always the one that has the tunnel.
    for number in [1, 2, 1, 2] {
        tokio::time::sleep(STEADY).await;
        let name = format!("hub-{number}");
        let started = Instant::now();
        set_power(layout, &name, false).await?;
        works("").await?;
        slowest = slowest.max(started.elapsed());
        set_power(layout, &name, true).await?;
        let [proxy, _] = layout.replica(number)?;
        works(&format!(" --server=https://{proxy}/sites/default/site-1")).await?;
    }
    Ok(Measurement::at_most("failover", slowest.as_secs_f64(), "s", TARGET_SECONDS))
}
