//! From a product's last pod to its Available condition, and what a quiet discovery run writes.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farside_api::product::AVAILABLE;
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_cli::commands::product::example;
use farside_cluster::{Observer, SYSTEM_NAMESPACE};
use farside_sandbox::{Layout, Origin};
use serde_json::json;

use super::Measurement;

const ROUNDS: usize = 5;
const QUIET_RUNS: usize = 3;
const TARGET_MS: f64 = 1000.0;
const TIMEOUT: Duration = Duration::from_secs(180);

async fn until(
    observer: &Observer,
    mut holds: impl AsyncFnMut() -> Result<bool>,
) -> Result<Instant> {
    let watch = async {
        while !holds().await? {
            observer.changed().await;
        }
        Ok(Instant::now())
    };
    tokio::time::timeout(TIMEOUT, watch).await.context("the product did not get there")?
}

pub(super) async fn run(layout: &Layout) -> Result<[Measurement; 2]> {
    let site = layout.connect("site-1").await?;
    let (server, [product, mut instance]) =
        example::in_sandbox(&Origin::from_layout(layout)?, "relay")?;
    instance["spec"]["discovery"] = json!({"skip": ["Clock"]});
    for manifest in server.iter().chain([&product]) {
        site.apply("farside-bench", manifest).await?;
    }
    let name = ObjectRef::from_manifest(&instance);
    let observer = Observer::default();
    let of_pods = Observer::default();
    let is_available = async || {
        let found = observer.get(&site, &name).await?;
        Ok(found.is_some_and(|found| found.conditions().is_true(AVAILABLE)))
    };
    let mut slowest = Duration::ZERO;
    for _ in 0..ROUNDS {
        site.delete(&name).await?;
        until(&observer, async || Ok(observer.get(&site, &name).await?.is_none())).await?;
        let earlier = site.list(&kinds::POD, "default", "").await?;
        let earlier: BTreeSet<_> = earlier.iter().map(|pod| pod.uid().to_owned()).collect();
        site.apply("farside-bench", &instance).await?;
        let is_new = |pod: &Object| {
            !earlier.contains(pod.uid())
                && pod.name().starts_with("relay-")
                && pod.conditions().is_true(READY)
        };
        let pods = until(&of_pods, async || {
            let pods = of_pods.list(&site, &kinds::POD, "default", "").await?;
            Ok(pods.iter().filter(|pod| is_new(pod)).count() == 5)
        });
        let (ready, available) = tokio::try_join!(pods, until(&observer, &is_available))?;
        slowest = slowest.max(available.saturating_duration_since(ready));
    }

    site.merge_patch(&name, &json!({"spec": {"discovery": {"interval": "1s"}}})).await?;
    // Each run has two Jobs. One that has been followed by the next has been evaluated.
    let mut seen = BTreeSet::new();
    let mut version_after = async |runs: usize| {
        let has_run = async || {
            let jobs = of_pods.list(&site, &kinds::JOB, SYSTEM_NAMESPACE, "").await?;
            seen.extend(jobs.iter().map(|job| job.uid().to_owned()));
            Ok(seen.len() > 2 * runs)
        };
        until(&of_pods, has_run).await?;
        anyhow::Ok(site.get(&name).await?.and_then(|found| found.metadata.resource_version))
    };
    let mut last = version_after(3).await?;
    let mut writes = 0.0;
    for run in 1..=QUIET_RUNS {
        let now = version_after(3 + run).await?;
        writes += f64::from(u8::from(std::mem::replace(&mut last, now) != last));
    }
    Ok([
        Measurement::millis_at_most("product", slowest, TARGET_MS),
        Measurement::at_most("product-quiet", writes, "runs that wrote", 0.0),
    ])
}
