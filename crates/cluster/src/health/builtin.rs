//! kstatus's rules for Kubernetes's own kinds.

use farside_api::{Object, READY};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ContainerStatus;

use super::{Health, Status, condition, is_true};

const SCHEDULING_GRACE: SignedDuration = SignedDuration::from_secs(15);

pub(super) fn health(object: &Object, now: Timestamp) -> Option<Health> {
    let spec = || object.spec_view();
    let status = || object.status_view();
    Some(match (object.gvk().group(), object.kind.as_str()) {
        ("apps" | "extensions", "Deployment") => deployment(object, spec(), status()),
        ("apps", "StatefulSet") => stateful_set(spec(), status()),
        ("apps" | "extensions", "DaemonSet") => daemon_set(object, status()),
        ("apps" | "extensions", "ReplicaSet") => replica_set(object, spec(), status()),
        ("", "Pod") => pod(object, status(), now),
        ("batch", "Job") => job(object, status()),
        ("", "Service") => service(spec()),
        ("", "PersistentVolumeClaim") => volume_claim(status()),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => crd(object),
        ("", "ConfigMap" | "Secret") | ("batch", "CronJob") | ("policy", "PodDisruptionBudget") => {
            Health::current("up to date")
        }
        _ => return None,
    })
}

farside_api::views! {
    /// The fields that the rules read, of all the kinds here.
    struct Spec {
        replicas: Option<i64>,
        progress_deadline_seconds: Option<i64>,
        update_strategy: UpdateStrategy,
        #[serde(rename = "type")]
        type_: String,
        #[serde(rename = "clusterIP")]
        cluster_ip: String,
    }
    struct UpdateStrategy { #[serde(rename = "type")] type_: String, rolling_update: RollingUpdate }
    struct RollingUpdate { partition: Option<i64> }
    struct Observed {
        observed_generation: Option<i64>,
        replicas: i64,
        current_replicas: i64,
        updated_replicas: i64,
        available_replicas: i64,
        ready_replicas: i64,
        fully_labeled_replicas: i64,
        current_revision: Option<String>,
        update_revision: Option<String>,
        desired_number_scheduled: Option<i64>,
        current_number_scheduled: i64,
        updated_number_scheduled: i64,
        number_available: i64,
        number_ready: i64,
        phase: String,
        start_time: Option<String>,
    }
    struct PodStatus { container_statuses: Vec<ContainerStatus> }
}

fn too_few(count: i64, desired: i64, reason: &str, adjective: &str) -> Option<Health> {
    (count < desired)
        .then(|| Health::in_progress(reason, format!("{count} of {desired} pods {adjective}")))
}

fn too_many(count: i64, desired: i64) -> Option<Health> {
    let message = || format!("the rollout is not over: {count} pods run where {desired} should");
    (count > desired).then(|| Health::in_progress("ExtraPods", message()))
}

fn all_ready(desired: i64) -> Health {
    Health::current(format!("{desired} of {desired} pods ready"))
}

fn deployment(object: &Object, spec: Spec, status: Observed) -> Health {
    let progressing = condition(object, "Progressing");
    if let Some(stuck) = progressing.filter(|c| c.reason == "ProgressDeadlineExceeded") {
        return Health::failed(stuck.reason, "the rollout passed its progress deadline");
    }
    let has_deadline = spec.progress_deadline_seconds.is_some_and(|s| s != i64::from(i32::MAX));
    let rolled_out =
        progressing.is_some_and(|c| c.status == "True" && c.reason == "NewReplicaSetAvailable");
    let desired = spec.replicas.unwrap_or(1);
    let updated = status.updated_replicas;
    too_few(status.replicas, desired, "LessReplicas", "created")
        .or_else(|| too_few(updated, desired, "LessUpdated", "updated"))
        .or_else(|| too_many(status.replicas, desired))
        .or_else(|| too_few(status.available_replicas, updated, "LessAvailable", "available"))
        .or_else(|| too_few(status.ready_replicas, desired, "LessReady", "ready"))
        .unwrap_or_else(|| {
            if has_deadline && !rolled_out {
                let message = "the new ReplicaSet is not available yet";
                Health::in_progress("ReplicaSetNotAvailable", message)
            } else if !is_true(object, "Available") {
                Health::in_progress("DeploymentNotAvailable", "not available yet")
            } else {
                all_ready(desired)
            }
        })
}

fn stateful_set(spec: Spec, status: Observed) -> Health {
    if spec.update_strategy.type_ == "OnDelete" {
        return Health::current("pods are updated only when deleted");
    }
    let desired = spec.replicas.unwrap_or(1);
    let rollout = || match spec.update_strategy.rolling_update.partition {
        Some(partition) => {
            let desired = desired.saturating_sub(partition);
            too_few(status.updated_replicas, desired, "PartitionRollout", "updated")
        }
        None => too_few(status.current_replicas, desired, "LessCurrent", "current").or_else(|| {
            (status.current_revision != status.update_revision).then(|| {
                Health::in_progress("RevisionMismatch", "pods are moving to the new revision")
            })
        }),
    };
    too_few(status.replicas, desired, "LessReplicas", "created")
        .or_else(|| too_few(status.ready_replicas, desired, "LessReady", "ready"))
        .or_else(|| too_many(status.replicas, desired))
        .or_else(rollout)
        .unwrap_or_else(|| all_ready(desired))
}

fn daemon_set(object: &Object, status: Observed) -> Health {
    if object.metadata.generation.is_none() {
        return Health::in_progress("NoGeneration", "it has no metadata.generation");
    }
    if status.observed_generation.is_none() {
        return Health::in_progress("NoObservedGeneration", "its controller has not seen it yet");
    }
    let Some(desired) = status.desired_number_scheduled else {
        return Health::in_progress("NoDesiredNumber", "its nodes are not counted yet");
    };
    too_few(status.current_number_scheduled, desired, "LessCurrent", "scheduled")
        .or_else(|| too_few(status.updated_number_scheduled, desired, "LessUpdated", "updated"))
        .or_else(|| too_few(status.number_available, desired, "LessAvailable", "available"))
        .or_else(|| too_few(status.number_ready, desired, "LessReady", "ready"))
        .unwrap_or_else(|| all_ready(desired))
}

fn replica_set(object: &Object, spec: Spec, status: Observed) -> Health {
    if let Some(failure) = condition(object, "ReplicaFailure").filter(|c| c.status == "True") {
        return Health::in_progress("ReplicaFailure", failure.summary());
    }
    let desired = spec.replicas.unwrap_or(1);
    too_few(status.fully_labeled_replicas, desired, "LessLabelled", "labelled")
        .or_else(|| too_few(status.available_replicas, desired, "LessAvailable", "available"))
        .or_else(|| too_few(status.ready_replicas, desired, "LessReady", "ready"))
        .or_else(|| too_many(status.replicas, desired))
        .unwrap_or_else(|| all_ready(desired))
}

fn is_crash_looping(container: &ContainerStatus) -> bool {
    let waiting = container.state.as_ref().and_then(|state| state.waiting.as_ref());
    waiting.is_some_and(|waiting| waiting.reason.as_deref() == Some("CrashLoopBackOff"))
}

fn pod(object: &Object, status: Observed, now: Timestamp) -> Health {
    match status.phase.as_str() {
        "" => Health::in_progress("PodNotObserved", "it has no phase yet"),
        "Succeeded" => Health::current("ran to its end and succeeded"),
        "Failed" => Health::current("ran to its end and failed"),
        "Running" if is_true(object, READY) => Health::current("ready"),
        "Running" => {
            let containers = object.status_view::<PodStatus>().container_statuses;
            let Some(ContainerStatus { name, .. }) = containers.into_iter().find(is_crash_looping)
            else {
                return Health::in_progress("PodRunningNotReady", "running, but not ready");
            };
            Health::failed("ContainerCrashLooping", format!("container {name:?} keeps crashing"))
        }
        "Pending" => {
            let scheduled = condition(object, "PodScheduled");
            if !scheduled.is_some_and(|c| c.status == "False" && c.reason == "Unschedulable") {
                return Health::in_progress("PodPending", "pending");
            }
            let created = object.metadata.creation_timestamp.as_ref();
            if created.is_some_and(|created| now.duration_since(created.0) < SCHEDULING_GRACE) {
                Health::in_progress("PodNotScheduled", "not scheduled yet")
            } else {
                Health::failed("PodUnschedulable", "cannot be scheduled")
            }
        }
        other => Health::new(Status::Unknown, "", format!("its phase is {other:?}")),
    }
}

fn job(object: &Object, status: Observed) -> Health {
    if is_true(object, "Complete") {
        Health::current("complete")
    } else if let Some(failed) = condition(object, "Failed").filter(|c| c.status == "True") {
        Health::failed("JobFailed", failed.summary())
    } else if object.is_suspended() && is_true(object, "Suspended") {
        Health::current("suspended")
    } else if status.start_time.is_none() {
        Health::in_progress("JobNotStarted", "not started yet")
    } else {
        Health::current("running")
    }
}

fn service(spec: Spec) -> Health {
    if spec.type_ == "LoadBalancer" && spec.cluster_ip.is_empty() {
        return Health::in_progress("NoIPAssigned", "it has no cluster IP yet");
    }
    Health::current("up to date")
}

fn volume_claim(status: Observed) -> Health {
    match status.phase.as_str() {
        "Bound" => Health::current("bound"),
        _ => Health::in_progress("NotBound", "not bound to a volume"),
    }
}

fn crd(object: &Object) -> Health {
    let health = super::conditions(object).find_map(|c| match (c.type_, c.status) {
        ("NamesAccepted", "False") => Some(Health::failed(c.reason, c.summary())),
        ("Established", "False") if c.reason != "Installing" => {
            Some(Health::failed(c.reason, c.summary()))
        }
        ("Established", "True") => Some(Health::current("established")),
        _ => None,
    });
    health.unwrap_or_else(|| Health::in_progress("Installing", "not established yet"))
}
