//! From a change at a site to its NFDeployment on the hub.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farside_api::{Kind, ObjectRef, READY, kinds};
use farside_cluster::{Cluster, Observer};
use farside_manifest::Tree;
use farside_sandbox::{BUSYBOX_IMAGE, Layout, Origin};
use serde_json::json;

use super::Measurement;

const CHANGES: usize = 200;
const TARGET_MS: f64 = 500.0;
const PATIENCE: Duration = Duration::from_secs(60);

/// An NFDeployment of one Deployment, at a real site.
pub(super) struct Function {
    hub: Arc<Cluster>,
    site: Arc<Cluster>,
    observer: Observer,
}

fn named(kind: Kind) -> ObjectRef {
    ObjectRef::new(kind, "default", "bench")
}

impl Function {
    pub async fn deliver(layout: &Layout) -> Result<Self> {
        let (hub, site, origin) =
            (layout.connect("hub").await?, layout.connect("site-1").await?, Origin::of(layout)?);
        let (labels, workload) = (json!({"app": "bench"}), named(kinds::DEPLOYMENT));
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

        let function = Self { hub, site, observer: Observer::default() };
        function.becomes(true).await.map(|()| function)
    }

    async fn becomes(&self, is_ready: bool) -> Result<()> {
        let watch = async {
            while (self.observer.get(&self.hub, &named(kinds::NF_DEPLOYMENT)).await?)
                .is_none_or(|found| found.conditions().is_true(READY) != is_ready)
            {
                self.observer.changed().await;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(PATIENCE, watch).await.context("the NFDeployment did not follow")?
    }

    /// Makes it unhealthy, and then healthy again. Only the first is timed.
    pub async fn time_a_change(&self) -> Result<Duration> {
        let (workload, started) = (named(kinds::DEPLOYMENT), Instant::now());
        self.site.merge(&workload, &json!({"spec": {"replicas": 1}})).await?;
        self.becomes(false).await?;
        let took = started.elapsed();
        self.site.merge(&workload, &json!({"spec": {"replicas": 0}})).await?;
        self.becomes(true).await.map(|()| took)
    }
}

/// The 99th percentile.
pub(super) fn slowest(name: &'static str, mut times: Vec<Duration>) -> Result<Measurement> {
    let rank = (times.len() * 99).div_ceil(100).checked_sub(1).context("no change was timed")?;
    Ok(Measurement::at_most(
        name,
        times.select_nth_unstable(rank).1.as_secs_f64() * 1000.0,
        "ms",
        TARGET_MS,
    ))
}

pub(super) async fn run(layout: &Layout) -> Result<Measurement> {
    let (function, mut times) = (Function::deliver(layout).await?, Vec::new());
    for _ in 0..CHANGES {
        times.push(function.time_a_change().await?);
    }
    slowest("status", times)
}
