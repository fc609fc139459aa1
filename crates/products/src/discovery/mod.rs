//! Environment discovery. Jobs gather facts about the `cluster` and each `host`; `probes` and a
//! product's own expressions then judge them, with no I/O.

mod cluster;
mod host;
mod judge;
pub(crate) mod probes;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_api::product::Host;
use farside_api::{Object, READY, kinds};
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::cluster::ClusterFacts;
pub use self::host::HostFacts;
pub(crate) use self::judge::conditions;
pub use self::judge::{Finding, worst};
use crate::Jobs;
use crate::placement::DPU;

/// Where a host's Job sees its files.
pub const HOST_ROOT: &str = "/host";
const JOBS_AT_ONCE: usize = 16;
const MAX_ANNOTATION_BYTES: usize = 256;

/// One run's facts.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Survey {
    pub cluster: Reading<ClusterFacts>,
    pub nodes: BTreeMap<String, Node>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading<T> {
    /// The last that were read. Values go on using them, so that a probe's failure redeploys nothing.
    pub facts: Option<T>,
    /// Why this run has none.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Node {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// The keys of those that keep pods off, less Kubernetes's own.
    pub taints: Vec<String>,
    pub pod_cidr: Option<String>,
    pub host: Reading<HostFacts>,
}

impl<T> From<Result<T, String>> for Reading<T> {
    fn from(outcome: Result<T, String>) -> Self {
        Self { error: outcome.as_ref().err().cloned(), facts: outcome.ok() }
    }
}

impl<T> Reading<T> {
    fn fresh(&self) -> Result<&T, &str> {
        self.facts
            .as_ref()
            .filter(|_| self.error.is_none())
            .ok_or(self.error.as_deref().unwrap_or("it has not run"))
    }
}

impl Node {
    fn of(node: &Object) -> Self {
        let mut annotations = node.metadata.annotations.clone().unwrap_or_default();
        annotations.retain(|_, value| value.len() <= MAX_ANNOTATION_BYTES);
        let taints =
            node.items("/spec/taints").iter().filter(|taint| taint["effect"] != "PreferNoSchedule");
        let taints = taints
            .filter_map(|taint| taint["key"].as_str())
            .filter(|key| !key.starts_with("node.kubernetes.io/"));
        Self {
            labels: node.metadata.labels.clone().unwrap_or_default(),
            annotations,
            taints: taints.map(String::from).collect(),
            pod_cidr: node.text("/spec/podCIDR").map(String::from),
            host: Reading::default(),
        }
    }

    /// Its label has the last word.
    pub(crate) fn is_dpu(&self) -> bool {
        self.labels
            .get(DPU)
            .map_or(self.host.facts.as_ref().is_some_and(|host| host.dpu), |label| label == "true")
    }

    /// As expressions see it.
    fn variable(&self, name: &str) -> Value {
        let mut all = json!(self.host.facts);
        let own = json!({"name": name, "dpu": self.is_dpu(), "labels": self.labels, "annotations": self.annotations, "taints": self.taints});
        farside_manifest::merge_values(&mut all, own);
        all
    }
}

/// A new run is due when this changes.
pub(crate) fn outline(nodes: &[Arc<Object>]) -> Value {
    nodes
        .iter()
        .map(|node| {
            json!([
                node.uid(),
                node.conditions().is_true(READY),
                node.metadata.labels,
                Node::of(node).taints
            ])
        })
        .collect()
}

async fn probe_host(jobs: &Jobs, node: &Object) -> Result<HostFacts, String> {
    if !node.conditions().is_true(READY) {
        return Err("the node is not Ready".into());
    }
    let paths = [("sys", "/sys"), ("etc", "/etc"), ("memory", "/proc/meminfo")];
    let volumes = paths.map(|(name, path)| json!({"name": name, "hostPath": {"path": path}}));
    let mounts = paths.map(|(name, path)| json!({"name": name, "mountPath": format!("{HOST_ROOT}{path}"), "readOnly": true}));
    let pod = json!({"nodeName": node.name(), "hostNetwork": true, "tolerations": [{"operator": "Exists"}], "volumes": volumes});
    jobs.run("host", pod, json!(mounts)).await
}

impl Survey {
    /// For a person's command, which reads the cluster as them, and so needs no ServiceAccount.
    pub async fn as_caller(jobs: &Jobs) -> Self {
        Self::gather(jobs, ClusterFacts::read(&jobs.cluster)).await
    }

    pub(crate) async fn by_jobs(jobs: &Jobs) -> Self {
        let cluster = async {
            let pod = jobs.account(crate::jobs::DISCOVERY, cluster::rights()).await?;
            jobs.run("cluster", pod, Value::Null).await
        };
        Self::gather(jobs, cluster).await
    }

    async fn gather(
        jobs: &Jobs,
        cluster: impl Future<Output = Result<ClusterFacts, String>>,
    ) -> Self {
        let nodes = match jobs.cluster.list(&kinds::NODE, "", "").await {
            Ok(nodes) => nodes,
            Err(error) => return Self::failed(format!("cannot list the nodes: {error}")),
        };
        let one = |node: Object| async move {
            (
                node.name().to_owned(),
                Node { host: probe_host(jobs, &node).await.into(), ..Node::of(&node) },
            )
        };
        let (cluster, nodes) = tokio::join!(
            cluster,
            stream::iter(nodes).map(one).buffer_unordered(JOBS_AT_ONCE).collect()
        );
        Self { cluster: cluster.into(), nodes }.with_embedded_cni()
    }

    /// k3s runs Flannel within itself, so only the nodes tell of it.
    fn with_embedded_cni(mut self) -> Self {
        let has_flannel = self
            .nodes
            .values()
            .any(|own| own.annotations.contains_key("flannel.alpha.coreos.com/backend-type"));
        if let Some(facts) =
            self.cluster.facts.as_mut().filter(|own| has_flannel && own.cni.is_empty())
        {
            facts.cni.push("Flannel".into());
        }
        self
    }

    /// A run that could not start.
    pub fn failed(why: String) -> Self {
        Self { cluster: Err(why).into(), nodes: BTreeMap::new() }
    }

    /// Takes from an earlier run the facts that this one lacks.
    pub(crate) fn after(mut self, earlier: &Self) -> Self {
        if self.nodes.is_empty() && self.cluster.error.is_some() {
            self.nodes = earlier.nodes.clone();
            self.nodes
                .values_mut()
                .for_each(|node| node.host.error.clone_from(&self.cluster.error));
        }
        self.cluster.facts = self.cluster.facts.or(earlier.cluster.facts.clone());
        for (name, node) in self.nodes.iter_mut().filter(|(_, node)| node.host.facts.is_none()) {
            node.host.facts = earlier.nodes.get(name).and_then(|old| old.host.facts.clone());
        }
        self
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.cluster.facts.is_some() && self.nodes.values().all(|node| node.host.facts.is_some())
    }

    /// What expressions see as `facts`.
    pub fn facts(&self) -> Value {
        let mut facts = json!(self.cluster.facts.clone().unwrap_or_default());
        let known = self.nodes.iter().filter(|(_, node)| node.host.facts.is_some());
        facts["nodes"] = known.map(|(name, node)| node.variable(name)).collect();
        facts
    }

    pub(crate) fn hosts(&self) -> Vec<Host> {
        let host = |(name, node): (&String, &Node)| {
            let HostFacts { sriov, addresses, .. } = node.host.facts.clone()?;
            Some(Host { name: name.clone(), dpu: node.is_dpu(), sriov, addresses })
        };
        self.nodes.iter().filter_map(host).collect()
    }
}
