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
const TIMEOUT: Duration = Duration::from_secs(60);

/// An NFDeployment of one Deployment, at a real site.
pub(super) struct TestFunction {
    hub: Arc<Cluster>,
    site: Arc<Cluster>,
    observer: Observer,
}

fn named(kind: Kind) -> ObjectRef {
    ObjectRef::new(kind, "default", "bench")
}

impl TestFunction {
    pub async fn deliver(layout: &Layout) -> Result<Self> {
        let hub = layout.connect("hub").await?;
        let site = layout.connect("site-1").await?;
        let origin = Origin::from_layout(layout)?;
        let labels = json!({"app": "bench"});
        let workload = named(kinds::DEPLOYMENT);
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
        let repository =
            json!({"url": origin.url("git/bench"), "ref": {"branch": "main"}, "interval": "1h"});
        for (kind, spec) in [
            (kinds::GIT_REPOSITORY, repository),
            (kinds::KUSTOMIZATION, delivery),
            (kinds::NF_DEPLOYMENT, json!({"selector": {}})),
        ] {
            hub.apply("farside-bench", &named(kind).manifest(json!({"spec": spec}))).await?;
        }

        let function = Self { hub, site, observer: Observer::default() };
        function.wait_for_ready(true).await.map(|()| function)
    }

    async fn wait_for_ready(&self, is_ready: bool) -> Result<()> {
        let watch = async {
            while (self.observer.get(&self.hub, &named(kinds::NF_DEPLOYMENT)).await?)
                .is_none_or(|found| found.conditions().is_true(READY) != is_ready)
            {
                self.observer.changed().await;
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(TIMEOUT, watch).await.context("the NFDeployment did not follow")?
    }

    /// Makes it unhealthy, and then healthy again. Only the first is timed.
    pub async fn time_a_change(&self) -> Result<Duration> {
        let workload = named(kinds::DEPLOYMENT);
        let started = Instant::now();
        self.site.merge_patch(&workload, &json!({"spec": {"replicas": 1}})).await?;
        self.wait_for_ready(false).await?;
        let took = started.elapsed();
        self.site.merge_patch(&workload, &json!({"spec": {"replicas": 0}})).await?;
        self.wait_for_ready(true).await.map(|()| took)
    }
}

pub(super) fn percentile_99(name: &'static str, mut times: Vec<Duration>) -> Result<Measurement> {
    let rank = (times.len() * 99).div_ceil(100).checked_sub(1).context("no change was timed")?;
    Ok(Measurement::millis_at_most(name, *times.select_nth_unstable(rank).1, TARGET_MS))
}

pub(super) async fn run(layout: &Layout) -> Result<Measurement> {
    let function = TestFunction::deliver(layout).await?;
    let mut times = Vec::new();
    for _ in 0..CHANGES {
        times.push(function.time_a_change().await?);
    }
    percentile_99("status", times)
}
