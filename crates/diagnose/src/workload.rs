//! From a custom resource to its workloads, and from a workload to its pods.

use std::sync::Arc;

use farside_api::{Kind, LabelSelector, Object, kinds};
use farside_cluster::health::{Health, Status, delivered};
use farside_cluster::{ClusterError, Objects};
use jiff::Timestamp;
use serde::Deserialize;

use crate::events;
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
    if object.type_of().is(&kinds::VOLUME_CLAIM) {
        finding.causes.extend(events::cause(cluster, object).await);
    }
    if !is_workload(&object.type_of()) {
        return finding;
    }
    if object.type_of().is(&kinds::POD) {
        return pod_cause(cluster, object, now)
            .await
            .map_or(finding, |cause| Finding { state: State::Health(health.status), ..cause });
    }
    if let Some(refusal) = object.conditions().get("ReplicaFailure").filter(|c| c.is_true()) {
        let message = not_created(&refusal.reason, &refusal.message);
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
            for pod in &pods {
                if finding.causes.len() < MAX_PODS_NAMED
                    && let Some(cause) = pod_cause(cluster, pod, now).await
                {
                    finding.causes.push(heard(cluster, pod, cause).await);
                }
            }
            // Only a Deployment and a ReplicaSet have a condition for pods that cannot be created.
            if finding.causes.is_empty()
                && pods.is_empty()
                && !object.type_of().is(&kinds::DEPLOYMENT)
            {
                let refusal = events::cause(cluster, object).await;
                finding.causes.extend(refusal.map(|refusal| Finding {
                    message: not_created("FailedCreate", &refusal.message),
                    ..refusal
                }));
            }
        }
        Err(error) => finding.detail = Some(format!("cannot read its pods: {error}")),
    }
    finding
}

/// The refusal names a new pod at each try, so that is left out.
fn not_created(reason: &str, refusal: &str) -> String {
    let why = refusal.split_once("\" is ").map_or(refusal, |(_, why)| why);
    format!("{reason}: its pods cannot be created: {why}")
}

/// What holds a pod back: by its status, or else by its Events.
async fn pod_cause(cluster: &impl Objects, pod: &Object, now: Timestamp) -> Option<Finding> {
    if let Some(mut trouble) = pod::trouble(pod) {
        trouble.causes.extend(events::of_claims(cluster, pod).await);
        return Some(trouble);
    }
    let health = delivered(pod, now);
    if health.is_current() {
        return None;
    }
    let cause = if pod.is_deleting() { None } else { events::cause(cluster, pod).await };
    // A person who asks is shown a pod that is only slow, too.
    let slow = || Finding::new(pod.reference(), State::Health(health.status), &health.message);
    cause.or_else(|| cluster.witness().map(|_| slow()))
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
