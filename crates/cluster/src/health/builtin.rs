//! kstatus's rules for Kubernetes's own kinds.

use farside_api::{Object, READY};
use jiff::{SignedDuration, Timestamp};

use super::{Health, Status, condition, holds};

const SCHEDULING_GRACE: SignedDuration = SignedDuration::from_secs(15);

pub(super) fn judge(object: &Object, now: Timestamp) -> Option<Health> {
    Some(match (object.type_of().group(), object.kind.as_str()) {
        ("apps" | "extensions", "Deployment") => deployment(object),
        ("apps", "StatefulSet") => stateful_set(object),
        ("apps" | "extensions", "DaemonSet") => daemon_set(object),
        ("apps" | "extensions", "ReplicaSet") => replica_set(object),
        ("", "Pod") => pod(object, now),
        ("batch", "Job") => job(object),
        ("", "Service") => service(object),
        ("", "PersistentVolumeClaim") => volume_claim(object),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => definition(object),
        ("", "ConfigMap" | "Secret") | ("batch", "CronJob") | ("policy", "PodDisruptionBudget") => {
            Health::current("up to date")
        }
        _ => return None,
    })
}

/// Compares the counts in a workload's status with the number of pods that it should have.
struct Counts<'a> {
    object: &'a Object,
    desired: i64,
}

impl<'a> Counts<'a> {
    fn of(object: &'a Object) -> Self {
        Self { object, desired: object.integer("/spec/replicas").unwrap_or(1) }
    }

    fn get(&self, field: &str) -> i64 {
        self.object.body["status"][field].as_i64().unwrap_or(0)
    }

    fn short_of(&self, goal: i64, field: &str, reason: &str, what: &str) -> Option<Health> {
        let have = self.get(field);
        (have < goal).then(|| Health::waiting(reason, format!("{have} of {goal} pods {what}")))
    }

    fn short(&self, field: &str, reason: &str, what: &str) -> Option<Health> {
        self.short_of(self.desired, field, reason, what)
    }

    fn surplus(&self) -> Option<Health> {
        let extra = self.get("replicas").saturating_sub(self.desired);
        (extra > 0).then(|| {
            Health::waiting(
                "ExtraPods",
                format!(
                    "the rollout is not over: {} pods run where {} should",
                    self.get("replicas"),
                    self.desired
                ),
            )
        })
    }

    fn ready(&self) -> Health {
        Health::current(format!("{0} of {0} pods ready", self.desired))
    }
}

fn deployment(object: &Object) -> Health {
    let progressing = condition(object, "Progressing");
    if let Some(stuck) = progressing.filter(|c| c.reason == "ProgressDeadlineExceeded") {
        return Health::failed(stuck.reason, "the rollout passed its progress deadline");
    }
    let has_deadline =
        object.integer("/spec/progressDeadlineSeconds").is_some_and(|s| s != i64::from(i32::MAX));
    let rolled_out =
        progressing.is_some_and(|c| c.status == "True" && c.reason == "NewReplicaSetAvailable");
    let counts = Counts::of(object);
    let updated = counts.get("updatedReplicas");
    (counts.short("replicas", "LessReplicas", "created"))
        .or_else(|| counts.short("updatedReplicas", "LessUpdated", "updated"))
        .or_else(|| counts.surplus())
        .or_else(|| counts.short_of(updated, "availableReplicas", "LessAvailable", "available"))
        .or_else(|| counts.short("readyReplicas", "LessReady", "ready"))
        .unwrap_or_else(|| {
            if has_deadline && !rolled_out {
                Health::waiting("ReplicaSetNotAvailable", "the new ReplicaSet is not available yet")
            } else if !holds(object, "Available") {
                Health::waiting("DeploymentNotAvailable", "not available yet")
            } else {
                counts.ready()
            }
        })
}

fn stateful_set(object: &Object) -> Health {
    if object.text("/spec/updateStrategy/type") == Some("OnDelete") {
        return Health::current("pods are updated only when deleted");
    }
    let counts = Counts::of(object);
    let rollout = || match object.integer("/spec/updateStrategy/rollingUpdate/partition") {
        Some(partition) => {
            let goal = counts.desired.saturating_sub(partition);
            counts.short_of(goal, "updatedReplicas", "PartitionRollout", "updated")
        }
        None => counts.short("currentReplicas", "LessCurrent", "current").or_else(|| {
            (object.text("/status/currentRevision") != object.text("/status/updateRevision"))
                .then(|| Health::waiting("RevisionMismatch", "pods are moving to the new revision"))
        }),
    };
    (counts.short("replicas", "LessReplicas", "created"))
        .or_else(|| counts.short("readyReplicas", "LessReady", "ready"))
        .or_else(|| counts.surplus())
        .or_else(rollout)
        .unwrap_or_else(|| counts.ready())
}

fn daemon_set(object: &Object) -> Health {
    if object.metadata.generation.is_none() {
        return Health::waiting("NoGeneration", "it has no metadata.generation");
    }
    if object.at("/status/observedGeneration").is_none() {
        return Health::waiting("NoObservedGeneration", "its controller has not seen it yet");
    }
    let Some(desired) = object.integer("/status/desiredNumberScheduled") else {
        return Health::waiting("NoDesiredNumber", "its nodes are not counted yet");
    };
    let counts = Counts { object, desired };
    (counts.short("currentNumberScheduled", "LessCurrent", "scheduled"))
        .or_else(|| counts.short("updatedNumberScheduled", "LessUpdated", "updated"))
        .or_else(|| counts.short("numberAvailable", "LessAvailable", "available"))
        .or_else(|| counts.short("numberReady", "LessReady", "ready"))
        .unwrap_or_else(|| counts.ready())
}

fn replica_set(object: &Object) -> Health {
    if let Some(failure) = condition(object, "ReplicaFailure").filter(|c| c.status == "True") {
        return Health::waiting("ReplicaFailure", failure.words());
    }
    let counts = Counts::of(object);
    (counts.short("fullyLabeledReplicas", "LessLabelled", "labelled"))
        .or_else(|| counts.short("availableReplicas", "LessAvailable", "available"))
        .or_else(|| counts.short("readyReplicas", "LessReady", "ready"))
        .or_else(|| counts.surplus())
        .unwrap_or_else(|| counts.ready())
}

fn pod(object: &Object, now: Timestamp) -> Health {
    match object.text("/status/phase").unwrap_or_default() {
        "" => Health::waiting("PodNotObserved", "it has no phase yet"),
        "Succeeded" => Health::current("ran to its end and succeeded"),
        "Failed" => Health::current("ran to its end and failed"),
        "Running" if holds(object, READY) => Health::current("ready"),
        "Running" => {
            let mut containers = object.items("/status/containerStatuses").iter();
            match containers.find(|c| c["state"]["waiting"]["reason"] == "CrashLoopBackOff") {
                Some(container) => Health::failed(
                    "ContainerCrashLooping",
                    format!("container {} keeps crashing", container["name"]),
                ),
                None => Health::waiting("PodRunningNotReady", "running, but not ready"),
            }
        }
        "Pending" => {
            let scheduled = condition(object, "PodScheduled");
            if !scheduled.is_some_and(|c| c.status == "False" && c.reason == "Unschedulable") {
                return Health::waiting("PodPending", "pending");
            }
            let created = object.metadata.creation_timestamp.as_ref();
            if created.is_some_and(|created| now.duration_since(created.0) < SCHEDULING_GRACE) {
                Health::waiting("PodNotScheduled", "not scheduled yet")
            } else {
                Health::failed("PodUnschedulable", "cannot be scheduled")
            }
        }
        other => Health::new(Status::Unknown, "", format!("its phase is {other:?}")),
    }
}

fn job(object: &Object) -> Health {
    if holds(object, "Complete") {
        Health::current("complete")
    } else if let Some(failed) = condition(object, "Failed").filter(|c| c.status == "True") {
        Health::failed("JobFailed", failed.words())
    } else if object.is_suspended() && holds(object, "Suspended") {
        Health::current("suspended")
    } else if object.at("/status/startTime").is_none() {
        Health::waiting("JobNotStarted", "not started yet")
    } else {
        Health::current("running")
    }
}

fn service(object: &Object) -> Health {
    let has_address = object.text("/spec/clusterIP").is_some_and(|address| !address.is_empty());
    if object.text("/spec/type") == Some("LoadBalancer") && !has_address {
        return Health::waiting("NoIPAssigned", "it has no cluster IP yet");
    }
    Health::current("up to date")
}

fn volume_claim(object: &Object) -> Health {
    match object.text("/status/phase") {
        Some("Bound") => Health::current("bound"),
        _ => Health::waiting("NotBound", "not bound to a volume"),
    }
}

fn definition(object: &Object) -> Health {
    let verdict = super::conditions(object).find_map(|c| match (c.type_, c.status) {
        ("NamesAccepted", "False") => Some(Health::failed(c.reason, c.words())),
        ("Established", "False") if c.reason != "Installing" => {
            Some(Health::failed(c.reason, c.words()))
        }
        ("Established", "True") => Some(Health::current("established")),
        _ => None,
    });
    verdict.unwrap_or_else(|| Health::waiting("Installing", "not established yet"))
}
