//! What both sides deliver: public charts, or the plain manifests of one.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use farside_api::flux::REQUESTED_AT;
use farside_api::{Kind, Object, ObjectRef, READY, STALLED, kinds};
use farside_cluster::{Cluster, Observer};
use farside_manifest::{Tree, parse_document, to_flow_yaml};
use farside_node::output_of;
use farside_sandbox::{Layout, Origin, peer};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::bench::sandbox_command;

const SMALL: &str = "podinfo";
const WITH_HOOKS: &str = "ingress-nginx";
const LARGE: &str = "kube-prometheus-stack";
const NAMESPACE: &str = "default";
const SOURCE: &str = "bench";
/// Stands for each application's name in the manifests.
const PLACEHOLDER: &str = "placeholder";
const STALL_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Install,
    Upgrade,
}

impl Phase {
    pub const ALL: [Self; 2] = [Self::Install, Self::Upgrade];

    fn version(self) -> &'static str {
        if self == Self::Install { "1.0.0" } else { "1.0.1" }
    }
}

pub(super) fn check_charts() -> Result<()> {
    [SMALL, WITH_HOOKS, LARGE]
        .iter()
        .try_for_each(|chart| peer(&format!("charts/{chart}")).map(drop))
}

fn name(number: u32) -> String {
    format!("app-{number}")
}

/// Of each hundred, two are large and eight have hooks. Their values let many share one cluster.
fn chart_and_values(number: u32) -> (&'static str, Value) {
    let off = json!({"enabled": false});
    match number % 50 {
        10 => (LARGE, json!({"prometheusOperator": {"admissionWebhooks": off, "tls": off}})),
        5 | 15 | 25 | 35 => {
            let controller = json!({"replicaCount": 0, "service": {"type": "ClusterIP"}, "ingressClassResource": off});
            (WITH_HOOKS, json!({"controller": controller}))
        }
        _ => (SMALL, json!({"replicaCount": 0})),
    }
}

pub(super) struct Workload {
    hub: Arc<Cluster>,
    origin: Origin,
    kind: Kind,
    size: u32,
    manifests: String,
}

impl Workload {
    pub async fn new(layout: &Layout, hub: Arc<Cluster>, kind: Kind, size: u32) -> Result<Self> {
        let line = format!("helm template {PLACEHOLDER} --skip-tests --set=replicaCount=0");
        let mut helm = sandbox_command(layout, "hub", &line);
        helm.arg(peer(&format!("charts/{SMALL}"))?);
        let manifests = output_of(helm).await?;
        Ok(Self { hub, origin: Origin::from_layout(layout)?, kind, size, manifests })
    }

    /// Gives the revision that the phase ends with.
    pub fn publish(&self, phase: Phase) -> Result<String> {
        let version = phase.version();
        if self.kind == kinds::KUSTOMIZATION {
            let mut files = Tree::default();
            for name in (0..self.size).map(name) {
                let kustomization =
                    json!({"resources": ["all.yaml"], "commonAnnotations": {"version": version}});
                files.insert(&format!("{name}/kustomization.yaml"), kustomization.to_string())?;
                files.insert(
                    &format!("{name}/all.yaml"),
                    self.manifests.replace(PLACEHOLDER, &name),
                )?;
            }
            return Ok(format!("main@sha1:{}", self.origin.commit("git/bench", "main", &files)?));
        }
        for chart in [SMALL, WITH_HOOKS, LARGE] {
            let mut files = Tree::read_folder(&peer(&format!("charts/{chart}"))?)?;
            let mut metadata =
                parse_document(files.get("Chart.yaml").context("a chart has no Chart.yaml")?)?;
            metadata["version"] = version.into();
            files.insert("Chart.yaml", to_flow_yaml(&metadata))?;
            self.origin.publish_chart("charts/bench", &files)?;
        }
        Ok(version.into())
    }

    fn source(&self, phase: Phase) -> Value {
        let (kind, spec) = match self.kind == kinds::KUSTOMIZATION {
            true => (
                kinds::GIT_REPOSITORY,
                json!({"url": self.origin.url("git/bench"), "ref": {"branch": "main"}, "interval": "1h"}),
            ),
            false => (
                kinds::HELM_REPOSITORY,
                json!({"url": self.origin.url("charts/bench"), "interval": "1h"}),
            ),
        };
        let metadata = json!({"annotations": {REQUESTED_AT: phase.version()}});
        ObjectRef::new(kind, NAMESPACE, SOURCE)
            .manifest(json!({"metadata": metadata, "spec": spec}))
    }

    fn object(&self, number: u32) -> Value {
        let (chart, values) = chart_and_values(number);
        let spec = if self.kind == kinds::KUSTOMIZATION {
            let source = json!({"kind": "GitRepository", "name": SOURCE});
            json!({"sourceRef": source, "path": name(number), "targetNamespace": NAMESPACE, "prune": true, "wait": true, "interval": "1h", "timeout": "10m"})
        } else {
            let source = json!({"kind": "HelmRepository", "name": SOURCE});
            json!({"chart": {"spec": {"chart": chart, "sourceRef": source}}, "values": values, "interval": "1h", "timeout": "10m"})
        };
        ObjectRef::new(self.kind.clone(), NAMESPACE, &name(number)).manifest(json!({"spec": spec}))
    }

    /// An upgrade is only a new revision of the source.
    pub async fn deliver(&self, phase: Phase, revision: &str) -> Result<()> {
        let observer = Observer::default();
        let source = self.hub.apply("bench", &self.source(phase)).await?.object_ref();
        if phase == Phase::Install {
            // Flux would sit out a fixed delay for a source that is not Ready.
            while !observer
                .get(&self.hub, &source)
                .await?
                .is_some_and(|found| found.conditions().is_true(READY))
            {
                tokio::time::timeout(STALL_TIMEOUT, observer.changed())
                    .await
                    .context("the source did not turn Ready")?;
            }
            let create = async |number| self.hub.create(&self.object(number)).await.map(drop);
            stream::iter(0..self.size).map(create).buffer_unordered(4).try_collect::<()>().await?;
        }
        let is_done = |object: &Arc<Object>| {
            let applied = object
                .text("/status/lastAppliedRevision")
                .or(object.text("/status/history/0/chartVersion"));
            applied == Some(revision) && object.conditions().is_true(READY)
        };
        loop {
            let mut pending = observer.list(&self.hub, &self.kind, NAMESPACE, "").await?;
            let has_all = pending.len() == self.size as usize;
            pending.retain(|object| !is_done(object));
            if has_all && pending.is_empty() {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
            let is_quiet = tokio::time::timeout(STALL_TIMEOUT, observer.changed()).await.is_err();
            if let Some(stuck) =
                pending.iter().find(|object| is_quiet || object.conditions().is_true(STALLED))
            {
                let message =
                    stuck.ready_condition().map(|ready| ready.message).unwrap_or_default();
                bail!("{} did not turn Ready: {message}", stuck.object_ref());
            }
        }
    }
}
