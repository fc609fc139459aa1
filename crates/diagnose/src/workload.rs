//! From a custom resource to its workloads, and from a workload to its pods.

use std::sync::Arc;

use farside_api::flux::KUSTOMIZATION_NAME;
use farside_api::nephio::NfReason;
use farside_api::{Kind, LabelSelector, Object, kinds};
use farside_cluster::health::{Health, Status, delivered};
use farside_cluster::{ObjectReader, Result};
use jiff::Timestamp;

use crate::{Finding, HealthRules, State, events, events_and_logs, local, pod};

const MAX_PODS_NAMED: usize = 5;

pub(crate) const WORKLOADS: [Kind; 6] = [
    kinds::DEPLOYMENT,
    kinds::STATEFUL_SET,
    kinds::DAEMON_SET,
    kinds::REPLICA_SET,
    kinds::JOB,
    kinds::POD,
];

farside_api::views! {
    struct WorkloadSpec { selector: Option<LabelSelector> }
}

/// Whether a controller says that it gave up waiting for a workload or a hook.
pub(crate) fn is_wait_failure(message: &str) -> bool {
    let words = format!(" {} ", message.replace(|c: char| !c.is_alphanumeric(), " "));
    ["timed out", "timeout", "deadline", "stalled", "not ready", "not healthy", "hook", "hooks"]
        .iter()
        .any(|phrase| words.contains(&format!(" {phrase} ")))
}

pub(crate) fn pod_selector(workload: &Object) -> Option<LabelSelector> {
    is_workload(&workload.gvk()).then(|| workload.spec_view::<WorkloadSpec>().selector)?
}

/// Whether objects of this kind run pods.
pub fn is_workload(kind: &Kind) -> bool {
    WORKLOADS.iter().any(|workload| workload.is(kind))
}

fn is_unclaimed(workload: &Object) -> bool {
    workload.metadata.owner_references.as_ref().is_none_or(Vec::is_empty)
        && workload.label(KUSTOMIZATION_NAME).is_none()
        && workload.annotation("meta.helm.sh/release-name").is_none()
}

/// By name, as files often have no uids.
pub(crate) fn is_owner(owner: &Object, workload: &Object) -> bool {
    workload.metadata.owner_references.iter().flatten().any(|named| {
        named.name == owner.name() && Kind::new(&named.api_version, &named.kind).is(&owner.gvk())
    })
}

/// The workloads that an operator runs for a custom resource.
pub(crate) async fn owned_workloads(
    cluster: &impl ObjectReader,
    object: &Object,
) -> Result<Vec<Arc<Object>>> {
    if !object.gvk().is_custom() {
        return Ok(Vec::new());
    }
    let mut all = Vec::new();
    for kind in [kinds::DEPLOYMENT, kinds::STATEFUL_SET, kinds::DAEMON_SET] {
        all.extend(cluster.list(&kind, object.namespace(), "").await?);
    }
    // OAI's controller leaves no mark on its workloads, so they are those that nothing else claims.
    let is_unmarked =
        local::is_run_by_oai(object) && !all.iter().any(|found| is_owner(object, found));
    all.retain(|found| if is_unmarked { is_unclaimed(found) } else { is_owner(object, found) });
    Ok(all)
}

/// The health that delivery waits on, for an object of any kind.
pub async fn health(
    cluster: &impl ObjectReader,
    object: &Object,
    rules: &HealthRules,
    now: Timestamp,
) -> Health {
    match rules.health(object) {
        Some(health) => health,
        None if !local::is_local(object) => delivered(object, now),
        None => match owned_workloads(cluster, object).await {
            Ok(workloads) => local::local_health(object, &workloads, now),
            Err(error) => {
                let message = format!("cannot read its workloads: {error}");
                Health::new(Status::Unknown, "Unreadable", message)
            }
        },
    }
}

/// An object's health, and its causes. Only an unhealthy workload has its pods read.
pub async fn assess_object(
    cluster: &impl ObjectReader,
    object: &Object,
    rules: &HealthRules,
    now: Timestamp,
) -> Finding {
    let health = health(cluster, object, rules, now).await;
    if health.is_current() {
        return Finding::health(object, health.status, health.message);
    }
    let reports_failure = object.gvk().is_custom()
        && health.status == Status::Failed
        && health.reason != NfReason::JudgedByWorkloads.to_string();
    let mut finding = with_pods(cluster, object, health, now).await;
    for workload in owned_workloads(cluster, object).await.unwrap_or_default() {
        let health = delivered(&workload, now);
        if !health.is_current() {
            let mut cause = with_pods(cluster, &workload, health, now).await;
            events_and_logs::add_to(&mut cause, cluster, &workload).await;
            finding.causes.push(cause);
        }
    }
    finding.causes.sort_by_key(|cause| cause.causes.is_empty());
    // The workloads of an earlier spec do not explain a spec that the controller refuses.
    if reports_failure && !finding.causes.is_empty() && !finding.extract_recorded_cause() {
        finding.is_root_cause = !is_wait_failure(&finding.message);
    }
    events_and_logs::add_to(&mut finding, cluster, object).await;
    finding
}

async fn with_pods(
    cluster: &impl ObjectReader,
    object: &Object,
    health: Health,
    now: Timestamp,
) -> Finding {
    let mut finding = Finding::health(object, health.status, &health.message);
    if object.gvk().is(&kinds::VOLUME_CLAIM) {
        finding.causes.extend(events::cause(cluster, object).await);
    }
    if !is_workload(&object.gvk()) {
        return finding;
    }
    if object.gvk().is(&kinds::POD) {
        let state = State::Health(health.status);
        return pod_cause(cluster, object, now)
            .await
            .map_or(finding, |cause| Finding { state, ..cause });
    }
    if let Some(failure) = object.conditions().get("ReplicaFailure").filter(|c| c.is_true()) {
        let message = not_created(&failure.reason, &failure.message);
        finding.causes.push(Finding::health(object, Status::Failed, message));
    }
    let Some(selector) = pod_selector(object) else {
        return finding;
    };
    let mut pods = match cluster.list(&kinds::POD, object.namespace(), "").await {
        Ok(pods) => pods,
        Err(error) => {
            return Finding { detail: Some(format!("cannot read its pods: {error}")), ..finding };
        }
    };
    pods.retain(|pod| selector.matches(pod));
    // The newest run what was last asked for.
    pods.sort_by(|a, b| b.metadata.creation_timestamp.cmp(&a.metadata.creation_timestamp));
    for pod in &pods {
        if finding.causes.len() < MAX_PODS_NAMED
            && let Some(mut cause) = pod_cause(cluster, pod, now).await
        {
            events_and_logs::add_to(&mut cause, cluster, pod).await;
            finding.causes.push(cause);
        }
    }
    // Only a Deployment and a ReplicaSet have a condition for pods that cannot be created.
    let is_unexplained = finding.causes.is_empty() && !object.gvk().is(&kinds::DEPLOYMENT);
    if is_unexplained
        && pods.is_empty()
        && let Some(mut failure) = events::cause(cluster, object).await
    {
        failure.message = not_created("FailedCreate", &failure.message);
        finding.causes.push(failure);
    }
    finding
}

/// The failure names a new pod at each try, so that is left out.
fn not_created(reason: &str, failure: &str) -> String {
    let why = failure.split_once("\" is ").map_or(failure, |(_, why)| why);
    format!("{reason}: its pods cannot be created: {why}")
}

/// What holds a pod back: by its status, or else by its Events.
async fn pod_cause(cluster: &impl ObjectReader, pod: &Object, now: Timestamp) -> Option<Finding> {
    if let Some(mut failure) = pod::pod_failure(pod) {
        failure.causes.extend(events::unbound_claim(cluster, pod).await);
        return Some(failure);
    }
    let health = delivered(pod, now);
    if health.is_current() {
        return None;
    }
    let cause = if pod.is_deleting() { None } else { events::cause(cluster, pod).await };
    // A person who asks is shown a pod that is only slow, too.
    let slow = || Finding::health(pod, health.status, &health.message);
    cause.or_else(|| cluster.cluster_for_logs().map(|_| slow()))
}

/// Whether a workload has ever run its present template in full.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RolloutProgress {
    UnderWay,
    Unknown,
    Finished,
}

pub(crate) fn rollout(object: &Object) -> RolloutProgress {
    let observed = object.observed_generation();
    let is_behind = observed.is_some_and(|observed| observed != object.generation());
    match object.conditions().get("Progressing").filter(|_| is_workload(&object.gvk())) {
        _ if is_behind || object.gvk().is(&kinds::JOB) => RolloutProgress::UnderWay,
        Some(progressing) if progressing.reason == "NewReplicaSetAvailable" => {
            RolloutProgress::Finished
        }
        Some(_) => RolloutProgress::UnderWay,
        None => RolloutProgress::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_words_make_a_wait_failure() {
        for (message, expected) in [
            ("context deadline exceeded", true),
            ("pre-upgrade hooks failed: job failed", true),
            ("timeout waiting for: [Deployment/a/b status: 'InProgress']", true),
            ("unknown field `colour`, expected one of `image`, `deadlineSeconds`", false),
            ("admission webhook \"a\" denied the request", false),
        ] {
            assert_eq!(is_wait_failure(message), expected, "{message}");
        }
    }
}
