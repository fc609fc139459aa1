//! From a custom resource to its workloads, and from a workload to its pods.

use std::sync::Arc;

use farside_api::{Kind, LabelSelector, Object, kinds};
use farside_cluster::health::{Health, Status, delivered};
use farside_cluster::{ClusterError, Objects};
use jiff::Timestamp;
use serde::Deserialize;

use crate::{Finding, HealthRules, State, local, pod};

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

/// The workloads of a namespace that an operator might have made.
pub(crate) async fn controllers_in(
    cluster: &impl Objects,
    namespace: &str,
) -> Result<Vec<Arc<Object>>, ClusterError> {
    let mut found = Vec::new();
    for kind in [kinds::DEPLOYMENT, kinds::STATEFUL_SET, kinds::DAEMON_SET] {
        found.extend(cluster.list(&kind, namespace, "").await?);
    }
    Ok(found)
}

/// By name, as files often have no uids.
pub(crate) fn is_owner(owner: &Object, workload: &Object) -> bool {
    workload.metadata.owner_references.iter().flatten().any(|named| {
        named.name == owner.name()
            && Kind::new(&named.api_version, &named.kind).is(&owner.type_of())
    })
}

/// The workloads that an operator runs for a custom resource.
pub(crate) async fn operated(
    cluster: &impl Objects,
    object: &Object,
) -> Result<Vec<Arc<Object>>, ClusterError> {
    if local::is_local(object) {
        return local::workloads(cluster, object).await;
    }
    if !object.type_of().is_custom() {
        return Ok(Vec::new());
    }
    let mut found = controllers_in(cluster, object.namespace()).await?;
    found.retain(|workload| is_owner(object, workload));
    Ok(found)
}

/// The verdict that delivery waits on, for an object of any kind.
pub async fn health(
    cluster: &impl Objects,
    object: &Object,
    rules: &HealthRules,
    now: Timestamp,
) -> Health {
    match rules.judge(object) {
        Some(health) => health,
        None if !local::is_local(object) => delivered(object, now),
        None => match local::workloads(cluster, object).await {
            Ok(workloads) => local::judge(object, &workloads, now),
            Err(error) => Health::new(
                Status::Unknown,
                "Unreadable",
                format!("cannot read its workloads: {error}"),
            ),
        },
    }
}

/// An object's health, and its causes. Only an unhealthy workload has its pods read.
pub async fn examine(
    cluster: &impl Objects,
    object: &Object,
    rules: &HealthRules,
    now: Timestamp,
) -> Finding {
    let health = health(cluster, object, rules, now).await;
    if health.is_current() {
        return Finding::new(object.reference(), State::Health(health.status), health.message);
    }
    let mut finding = with_pods(cluster, object, health, now).await;
    for workload in operated(cluster, object).await.unwrap_or_default() {
        let health = delivered(&workload, now);
        if !health.is_current() {
            let cause = with_pods(cluster, &workload, health, now).await;
            finding.causes.push(heard(cluster, &workload, cause).await);
        }
    }
    finding.causes.sort_by_key(|cause| cause.causes.is_empty());
    heard(cluster, object, finding).await
}

/// Adds events and log lines, if the reader wants them.
async fn heard(cluster: &impl Objects, object: &Object, mut finding: Finding) -> Finding {
    if let Some(witness) = cluster.witness() {
        let lines = crate::testimony::of(witness, object).await;
        finding.detail = finding
            .detail
            .take()
            .into_iter()
            .chain(lines)
            .reduce(|all, line| format!("{all}\n{line}"));
    }
    finding
}

async fn with_pods(
    cluster: &impl Objects,
    object: &Object,
    health: Health,
    now: Timestamp,
) -> Finding {
    let mut finding =
        Finding::new(object.reference(), State::Health(health.status), &health.message);
    if !is_workload(&object.type_of()) {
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
            // A pod that is only slow has its cause in events, if anywhere.
            let slow = |pod: &Object| {
                let health = cluster
                    .witness()
                    .map(|_| delivered(pod, now))
                    .filter(|health| !health.is_current())?;
                Some(Finding::new(pod.reference(), State::Health(health.status), health.message))
            };
            let ailing =
                pods.iter().filter_map(|pod| Some((pod, pod::trouble(pod).or_else(|| slow(pod))?)));
            for (pod, cause) in ailing.take(MAX_PODS_NAMED).collect::<Vec<_>>() {
                finding.causes.push(heard(cluster, pod, cause).await);
            }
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
    match object.conditions().get("Progressing").filter(|_| is_workload(&object.type_of())) {
        _ if is_behind || object.type_of().is(&kinds::JOB) => Rollout::UnderWay,
        Some(progressing) if progressing.reason == "NewReplicaSetAvailable" => Rollout::Finished,
        Some(_) => Rollout::UnderWay,
        None => Rollout::Unknown,
    }
}
