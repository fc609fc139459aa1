//! From a change at a site to its NFDeployment on the hub.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farside_api::{ObjectRef, READY, kinds};
use farside_cluster::Observer;
use farside_manifest::Tree;
use farside_sandbox::{BUSYBOX_IMAGE, Layout, Origin};
use serde_json::json;

use super::Measurement;

const CHANGES: usize = 200;
const TARGET_MS: f64 = 500.0;
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) async fn run(layout: &Layout) -> Result<Measurement> {
    let (hub, site, origin) =
        (layout.connect("hub").await?, layout.connect("site-1").await?, Origin::of(layout)?);
    let named = |kind| ObjectRef::new(kind, "default", "bench");
    let (labels, workload, function) =
        (json!({"app": "bench"}), named(kinds::DEPLOYMENT), named(kinds::NF_DEPLOYMENT));
    // Its pod has no node, so with one replica it is unhealthy, and with none healthy.
    let pod = json!({"nodeSelector": {"none": "none"}, "containers": [{"name": "main", "image": BUSYBOX_IMAGE}]});
    let spec = json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    let mut files = Tree::default();
    files.insert("workload.yaml", workload.manifest(json!({"spec": spec})).to_string())?;
    origin.commit("git/bench", "main", &files)?;
    let delivery = json!({
        "sourceRef": {"kind": "GitRepository", "name": "bench"}, "kubeConfig": {"secretRef": {"name": "site-1-kubeconfig"}},
        "interval": "1h", "prune": true, "wait": true,
    });
    for (kind, spec) in [
        (
            kinds::GIT_REPOSITORY,
            json!({"url": origin.url("git/bench"), "ref": {"branch": "main"}, "interval": "1h"}),
        ),
        (kinds::KUSTOMIZATION, delivery),
        (kinds::NF_DEPLOYMENT, json!({"selector": {}})),
    ] {
        hub.apply("farside-bench", &named(kind).manifest(json!({"spec": spec}))).await?;
    }

    let observer = Observer::default();
    let becomes = async |is_ready: bool| {
        let watch = async {
            while observer
                .get(&hub, &function)
                .await?
                .is_none_or(|found| found.conditions().is_true(READY) != is_ready)
            {
                observer.changed().await;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(PATIENCE, watch).await.context("the NFDeployment did not follow")?
    };
    let mut times = Vec::new();
    for _ in 0..CHANGES {
        becomes(true).await?;
        let started = Instant::now();
        site.merge(&workload, &json!({"spec": {"replicas": 1}})).await?;
        becomes(false).await?;
        times.push(started.elapsed());
        site.merge(&workload, &json!({"spec": {"replicas": 0}})).await?;
    }
    let slow = *times.select_nth_unstable(CHANGES * 99 / 100 - 1).1;
    Ok(Measurement::at_most("status", slow.as_secs_f64() * 1000.0, "ms", TARGET_MS))
}
