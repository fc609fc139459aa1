//! From a product's last pod to its Available condition, and what a quiet discovery run writes.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farside_api::product::AVAILABLE;
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_cluster::{Observer, SYSTEM_NAMESPACE};
use farside_sandbox::{Layout, Origin};
use serde_json::json;

use super::Measurement;
use crate::commands::product::example;

const ROUNDS: usize = 5;
const QUIET_RUNS: usize = 3;
const TARGET_MS: f64 = 1000.0;
const PATIENCE: Duration = Duration::from_secs(180);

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
    tokio::time::timeout(PATIENCE, watch).await.context("the product did not get there")?
}

pub(super) async fn run(layout: &Layout) -> Result<[Measurement; 2]> {
    let site = layout.connect("site-1").await?;
    let (server, [product, mut instance]) = example::in_sandbox(&Origin::of(layout)?, "relay")?;
    instance["spec"]["discovery"] = json!({"skip": ["Clock"]});
    for manifest in server.iter().chain([&product]) {
        site.apply("farside-bench", manifest).await?;
    }
    let (name, observer, of_pods) =
        (ObjectRef::of_manifest(&instance), Observer::default(), Observer::default());
    let says = async |type_| {
        Ok(observer.get(&site, &name).await?.is_some_and(|found| found.conditions().is_true(type_)))
    };
    let mut slowest = Duration::ZERO;
    for _ in 0..ROUNDS {
        site.delete(&name).await?;
        until(&observer, async || Ok(observer.get(&site, &name).await?.is_none())).await?;
        let earlier: BTreeSet<_> = site
            .list(&kinds::POD, "default", "")
            .await?
            .iter()
            .map(|pod| pod.uid().to_owned())
            .collect();
        site.apply("farside-bench", &instance).await?;
        let is_new = |pod: &Object| {
            !earlier.contains(pod.uid())
                && pod.name().starts_with("relay-")
                && pod.conditions().is_true(READY)
        };
        let pods = until(&of_pods, async || {
            Ok(of_pods
                .list(&site, &kinds::POD, "default", "")
                .await?
                .iter()
                .filter(|pod| is_new(pod))
                .count()
                == 5)
        });
        let (ready, available) =
            tokio::try_join!(pods, until(&observer, async || says(AVAILABLE).await))?;
        slowest = slowest.max(available.saturating_duration_since(ready));
    }

    site.merge(&name, &json!({"spec": {"discovery": {"interval": "1s"}}})).await?;
    // Each run has two Jobs. One that has been followed by the next has been judged.
    let mut seen = BTreeSet::new();
    let mut version_after = async |runs: usize| {
        let has_run = async || {
            seen.extend(
                of_pods
                    .list(&site, &kinds::JOB, SYSTEM_NAMESPACE, "")
                    .await?
                    .iter()
                    .map(|job| job.uid().to_owned()),
            );
            Ok(seen.len() > 2 * runs)
        };
        until(&of_pods, has_run).await?;
        anyhow::Ok(site.get(&name).await?.and_then(|found| found.metadata.resource_version))
    };
    let (mut last, mut writes) = (version_after(3).await?, 0.0);
    for run in 1..=QUIET_RUNS {
        let now = version_after(3 + run).await?;
        writes += f64::from(u8::from(std::mem::replace(&mut last, now) != last));
    }
    Ok([
        Measurement::at_most("product", slowest.as_secs_f64() * 1000.0, "ms", TARGET_MS),
        Measurement::at_most("product-quiet", writes, "runs that wrote", 0.0),
    ])
}
