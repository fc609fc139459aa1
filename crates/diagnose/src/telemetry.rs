//! A cluster's telemetry in brief: the targets on each collector, and whatever is failing.

use std::collections::BTreeMap;

use farside_api::gnmic::{self, TargetStatus};
use farside_api::{Object, READY};
use farside_cluster::{Cluster, Result};
use serde::Serialize;

#[derive(Serialize)]
pub struct TelemetryOverview {
    pub clusters: Vec<Summary>,
    pub pipelines: Vec<Summary>,
    pub sources: Vec<Summary>,
    pub pods: Vec<Pod>,
    /// Each as `namespace/name`.
    pub uncollected: Vec<String>,
}

#[derive(Serialize)]
pub struct Summary {
    pub namespace: String,
    pub name: String,
    pub targets: i64,
    pub ready: bool,
    pub message: String,
}

#[derive(Default, Serialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub ready: Vec<String>,
    /// Why, by target.
    pub failing: BTreeMap<String, String>,
}

farside_api::views! {
    struct Counts { targets_count: i64, clusters: i64 }
}

fn summary(object: &Object) -> Summary {
    let conditions = object.conditions();
    let ready = conditions.get(READY).filter(|ready| ready.is_for_generation(object.generation()));
    Summary {
        namespace: object.namespace().into(),
        name: object.name().into(),
        targets: object.status_view::<Counts>().targets_count,
        ready: ready.is_some_and(|ready| ready.is_true()),
        message: ready
            .map_or("waiting for `farside operator`".into(), |ready| ready.message.clone()),
    }
}

fn pods(targets: &[Object]) -> Vec<Pod> {
    let mut all = BTreeMap::new();
    for target in targets {
        let status: TargetStatus = target.status().unwrap_or_default();
        for state in status.cluster_states.into_values() {
            let pod = all.entry((target.namespace(), state.pod.clone())).or_insert_with(|| Pod {
                namespace: target.namespace().into(),
                name: state.pod.clone(),
                ..Pod::default()
            });
            if state.is_ready() && state.failed_reason.is_none() {
                pod.ready.push(target.name().into());
            } else {
                let why = state.failed_reason.or(state.state).unwrap_or_default();
                pod.failing.insert(target.name().into(), why);
            }
        }
    }
    all.into_values().collect()
}

impl TelemetryOverview {
    /// Of one namespace, or with none, of all. A cluster that lacks the kinds has nothing.
    pub async fn read(cluster: &Cluster, namespace: &str) -> Result<Self> {
        let list = async |kind| match cluster.list(&kind, namespace, "").await {
            Err(error) if error.is_not_found() => Ok(Vec::new()),
            listed => listed,
        };
        let (clusters, pipelines, sources, targets) = futures::try_join!(
            list(gnmic::CLUSTER),
            list(gnmic::PIPELINE),
            list(gnmic::TARGET_SOURCE),
            list(gnmic::TARGET)
        )?;
        let [clusters, pipelines, sources] =
            [clusters, pipelines, sources].map(|all| all.iter().map(summary).collect());
        let idle = targets.iter().filter(|target| target.status_view::<Counts>().clusters == 0);
        let uncollected =
            idle.map(|target| format!("{}/{}", target.namespace(), target.name())).collect();
        Ok(Self { clusters, pipelines, sources, pods: pods(&targets), uncollected })
    }
}
