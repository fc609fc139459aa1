//! From a workload to its pods.

use farside_api::{Kind, LabelSelector, Object, kinds};
use farside_cluster::Objects;
use farside_cluster::health::{Status, delivered};
use jiff::Timestamp;
use serde::Deserialize;

use crate::{Finding, State, pod};

const MAX_PODS_NAMED: usize = 5;

pub(crate) const WORKLOADS: [Kind; 6] = [
    kinds::DEPLOYMENT,
    kinds::STATEFUL_SET,
    kinds::DAEMON_SET,
    kinds::REPLICA_SET,
    kinds::JOB,
    kinds::POD,
];

/// Whether objects of this kind run pods.
pub fn is_workload(kind: &Kind) -> bool {
    WORKLOADS.iter().any(|workload| workload.is(kind))
}

/// The health of an object of any kind. Only an unhealthy workload has its pods read.
pub async fn examine(cluster: &impl Objects, object: &Object, now: Timestamp) -> Finding {
    let health = delivered(object, now);
    let mut finding =
        Finding::new(object.reference(), State::Health(health.status), &health.message);
    if health.is_current() || !is_workload(&object.type_of()) {
        return finding;
    }
    if object.type_of().is(&kinds::POD) {
        return pod::trouble(object)
            .map_or(finding, |own| Finding { state: State::Health(health.status), ..own });
    }
    if let Some(refusal) = object.conditions().get("ReplicaFailure").filter(|c| c.is_true()) {
        // The refusal names a new pod at each try.
        let why = refusal.message.split_once("\" is ").map_or(&*refusal.message, |(_, why)| why);
        let message = format!("{}: its pods cannot be created: {why}", refusal.reason);
        finding.causes.push(Finding::new(
            object.reference(),
            State::Health(Status::Failed),
            message,
        ));
    }
    let Some(Ok(selector)) = object.at("/spec/selector").map(LabelSelector::deserialize) else {
        return finding;
    };
    match cluster.list(&kinds::POD, object.namespace(), "").await {
        Ok(mut pods) => {
            pods.retain(|pod| selector.matches(pod));
            // The newest run what was last asked for.
            pods.sort_by(|a, b| b.metadata.creation_timestamp.cmp(&a.metadata.creation_timestamp));
            finding
                .causes
                .extend(pods.iter().filter_map(|pod| pod::trouble(pod)).take(MAX_PODS_NAMED));
        }
        Err(error) => finding.detail = Some(format!("cannot read its pods: {error}")),
    }
    finding
}

/// Whether a workload has ever run its present template in full.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rollout {
    UnderWay,
    Unknown,
    Finished,
}

pub(crate) fn rollout(object: &Object) -> Rollout {
    let observed = object.integer("/status/observedGeneration");
    let is_behind = observed.is_some_and(|observed| observed != object.generation());
    match object.conditions().get("Progressing") {
        _ if is_behind || object.type_of().is(&kinds::JOB) => Rollout::UnderWay,
        Some(progressing) if progressing.reason == "NewReplicaSetAvailable" => Rollout::Finished,
        Some(_) => Rollout::UnderWay,
        None => Rollout::Unknown,
    }
}
