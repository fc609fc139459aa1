//! Environment discovery. Jobs collect facts about the `cluster` and each `host`. With no I/O,
//! `evaluate` then runs the built-in `probes` and a product's custom checks on them.

mod cluster;
mod evaluate;
mod host;
pub(crate) mod probes;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_api::product::HostStatus;
use farside_api::{Error, Object, READY, Result, kinds, transient};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{self as core, NodeSpec, PodSpec, Volume, VolumeMount};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::cluster::ClusterFacts;
pub(crate) use self::evaluate::conditions;
pub use self::evaluate::{Finding, worst_outcomes};
pub use self::host::HostFacts;
use crate::Jobs;
use crate::dpu::DPU_LABEL;
use crate::jobs::DISCOVERY_ACCOUNT;

/// Where a host's Job sees its files.
pub const HOST_ROOT: &str = "/host";
const MAX_CONCURRENT_JOBS: usize = 16;
const MAX_ANNOTATION_BYTES: usize = 256;

/// The facts from one run of discovery.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DiscoverySnapshot {
    pub cluster: Observed<ClusterFacts>,
    pub nodes: BTreeMap<String, NodeFacts>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Observed<T> {
    /// The last facts that were read. Values keep using them, so that a probe's failure redeploys nothing.
    pub facts: Option<T>,
    /// Why this run could not read them.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeFacts {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// The keys of the taints that keep pods off, except Kubernetes's own.
    pub taints: Vec<String>,
    pub pod_cidr: Option<String>,
    pub host: Observed<HostFacts>,
}

impl<T> From<Result<T>> for Observed<T> {
    fn from(result: Result<T>) -> Self {
        Self { error: result.as_ref().err().map(Error::to_string), facts: result.ok() }
    }
}

impl<T> Observed<T> {
    /// The facts, if this run read them.
    fn fresh(&self) -> Result<&T> {
        let cause = || Error::transient(self.error.as_deref().unwrap_or("it has not run"));
        self.facts.as_ref().filter(|_| self.error.is_none()).ok_or_else(cause)
    }
}

impl NodeFacts {
    fn new(node: &Object) -> Self {
        let labels = node.metadata.labels.clone().unwrap_or_default();
        let mut annotations = node.metadata.annotations.clone().unwrap_or_default();
        annotations.retain(|_, value| value.len() <= MAX_ANNOTATION_BYTES);
        let NodeSpec { taints, pod_cidr, .. } = node.spec().unwrap_or_default();
        let taints =
            taints.into_iter().flatten().filter(|taint| taint.effect != "PreferNoSchedule");
        let taints =
            taints.map(|taint| taint.key).filter(|key| !key.starts_with("node.kubernetes.io/"));
        Self { labels, annotations, taints: taints.collect(), pod_cidr, host: Observed::default() }
    }

    /// Its label overrides what was discovered.
    pub(crate) fn is_dpu(&self) -> bool {
        let was_detected = self.host.facts.as_ref().is_some_and(|host| host.dpu);
        self.labels.get(DPU_LABEL).map_or(was_detected, |label| label == "true")
    }

    /// As expressions see it.
    fn to_variable(&self, name: &str) -> Value {
        let mut all = json!(self.host.facts);
        let metadata = json!({"name": name, "dpu": self.is_dpu(), "labels": self.labels, "annotations": self.annotations, "taints": self.taints});
        farside_manifest::merge_values(&mut all, metadata);
        all
    }
}

/// A new run is due when this changes.
pub(crate) fn nodes_key(nodes: &[Arc<Object>]) -> Value {
    let key = |node: &Arc<Object>| {
        let is_ready = node.conditions().is_true(READY);
        json!([node.uid(), is_ready, node.metadata.labels, NodeFacts::new(node).taints])
    };
    nodes.iter().map(key).collect()
}

async fn read_host(jobs: &Jobs, node: &Object) -> Result<HostFacts> {
    if !node.conditions().is_true(READY) {
        return Err(transient!("the node is not Ready"));
    }

    let paths = [("sys", "/sys"), ("etc", "/etc"), ("memory", "/proc/meminfo")];
    let volumes = paths.map(|(name, path)| {
        let host_path = Some(core::HostPathVolumeSource { path: path.into(), type_: None });
        Volume { name: name.into(), host_path, ..Default::default() }
    });
    let mounts = paths.map(|(name, path)| {
        let mount_path = format!("{HOST_ROOT}{path}");
        VolumeMount { name: name.into(), mount_path, read_only: Some(true), ..Default::default() }
    });
    let any_taint = core::Toleration { operator: Some("Exists".into()), ..Default::default() };
    let pod = PodSpec {
        node_name: Some(node.name().into()),
        host_network: Some(true),
        tolerations: Some(vec![any_taint]),
        volumes: Some(volumes.into()),
        ..Default::default()
    };
    jobs.run(jobs.job("host", pod, Some(mounts.into()))).await
}

impl DiscoverySnapshot {
    /// For the CLI, which reads the cluster with the user's rights, and so needs no ServiceAccount.
    pub async fn as_caller(jobs: &Jobs) -> Self {
        Self::collect(jobs, ClusterFacts::read(&jobs.cluster)).await
    }

    pub(crate) async fn collect_with_jobs(jobs: &Jobs) -> Self {
        let cluster = async {
            let pod = jobs.apply_rbac(DISCOVERY_ACCOUNT, cluster::rbac_rules()).await?;
            jobs.run(jobs.job("cluster", pod, None)).await
        };
        Self::collect(jobs, cluster).await
    }

    async fn collect(jobs: &Jobs, cluster: impl Future<Output = Result<ClusterFacts>>) -> Self {
        let nodes = match jobs.cluster.list(&kinds::NODE, "", "").await {
            Ok(nodes) => nodes,
            Err(error) => return Self::failed(transient!("cannot list the nodes: {error}")),
        };
        let read_node = |node: Object| async move {
            let host = read_host(jobs, &node).await.into();
            (node.name().to_owned(), NodeFacts { host, ..NodeFacts::new(&node) })
        };
        let nodes =
            stream::iter(nodes).map(read_node).buffer_unordered(MAX_CONCURRENT_JOBS).collect();
        let (cluster, nodes) = tokio::join!(cluster, nodes);
        Self { cluster: cluster.into(), nodes }.with_embedded_cni()
    }

    /// k3s embeds Flannel, so only the nodes' annotations show it.
    fn with_embedded_cni(mut self) -> Self {
        const FLANNEL: &str = "flannel.alpha.coreos.com/backend-type";
        let has_flannel = self.nodes.values().any(|node| node.annotations.contains_key(FLANNEL));
        if let Some(facts) = self.cluster.facts.as_mut().filter(|facts| facts.cni.is_empty()) {
            facts.cni.extend(has_flannel.then(|| "Flannel".into()));
        }
        self
    }

    /// A run that could not start.
    pub fn failed(error: Error) -> Self {
        Self { cluster: Err(error).into(), nodes: BTreeMap::new() }
    }

    /// Takes from an earlier run the facts that this one lacks.
    pub(crate) fn with_fallback(mut self, earlier: &Self) -> Self {
        if self.nodes.is_empty() && self.cluster.error.is_some() {
            self.nodes = earlier.nodes.clone();
            for node in self.nodes.values_mut() {
                node.host.error.clone_from(&self.cluster.error);
            }
        }
        self.cluster.facts = self.cluster.facts.or(earlier.cluster.facts.clone());
        for (name, node) in self.nodes.iter_mut().filter(|(_, node)| node.host.facts.is_none()) {
            node.host.facts = earlier.nodes.get(name).and_then(|old| old.host.facts.clone());
        }
        self
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.cluster.facts.is_some() && self.nodes.values().all(|node| node.host.facts.is_some())
    }

    /// What expressions see as `facts`.
    pub fn facts(&self) -> Value {
        let mut facts = json!(self.cluster.facts.clone().unwrap_or_default());
        let known = self.nodes.iter().filter(|(_, node)| node.host.facts.is_some());
        facts["nodes"] = known.map(|(name, node)| node.to_variable(name)).collect();
        facts
    }

    pub(crate) fn hosts(&self) -> Vec<HostStatus> {
        let host = |(name, node): (&String, &NodeFacts)| {
            let HostFacts { sriov, addresses, .. } = node.host.facts.clone()?;
            Some(HostStatus { name: name.clone(), dpu: node.is_dpu(), sriov, addresses })
        };
        self.nodes.iter().filter_map(host).collect()
    }
}
