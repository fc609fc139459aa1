//! A local NFDeployment: one that a controller at the site turns into workloads.
//!
//! Nephio asks such controllers to follow kstatus, and the real ones do not. free5GC's never writes
//! Ready, writes `Stalled=False` on failure and `Available=True` whatever its Deployment says, and
//! reports that Deployment's generation. OAI's says only whether it created its objects. So where
//! there is no kstatus to go by, the workloads decide.

use std::sync::Arc;

use farside_api::nephio::NfDeploymentSpec;
use farside_api::nephio::NfReason::{JudgedByReport, JudgedByWorkloads};
use farside_api::{Condition, Conditions, Object, ObjectRef, READY, RECONCILING, STALLED, kinds};
use farside_cluster::health::{Health, Status, delivered, kstatus};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

use crate::Finding;

farside_api::views! {
    struct LocalStatus { local_nf_deployment_status: Vec<serde_json::Value> }
}

const OAI_CREATED: &str = "resourceCreation";
const FREE5GC_UNAVAILABLE: &str = "MinimumReplicasNotAvailable";

#[derive(Debug, Clone)]
pub struct LocalFunction {
    pub name: ObjectRef,
    pub generation: i64,
    /// Its controller has not yet seen this generation.
    pub is_generation_unobserved: bool,
    pub finding: Finding,
    /// Its kstatus conditions, or a Ready of our own where it has none to trust.
    pub conditions: Vec<Condition>,
}

impl LocalFunction {
    pub(crate) fn new(object: &Object, health: &Health, finding: Finding) -> Self {
        let reported = conditions(object);
        let generation = object.generation();
        let is_kstatus = |c: &&Condition| [READY, RECONCILING, STALLED].contains(&&*c.type_);
        let conditions = if follows_kstatus(&reported) {
            reported.iter().filter(is_kstatus).cloned().collect()
        } else {
            vec![Condition {
                type_: READY.into(),
                status: health.is_current().into(),
                reason: health.reason.clone(),
                message: health.message.clone(),
                observed_generation: Some(generation),
                last_transition_time: None,
            }]
        };
        let name = object.object_ref();
        let is_generation_unobserved = health.is_generation_unobserved();
        Self { name, generation, is_generation_unobserved, finding, conditions }
    }
}

pub(crate) fn is_local(object: &Object) -> bool {
    object.gvk().is(&kinds::NF_DEPLOYMENT)
        && !object.spec::<NfDeploymentSpec>().is_ok_and(|spec| spec.is_delivered_by_flux())
}

fn conditions(object: &Object) -> Conditions {
    let local = object.status_view::<LocalStatus>().local_nf_deployment_status.into_iter();
    let local: Conditions = local.filter_map(|item| Condition::deserialize(item).ok()).collect();
    let standard = object.conditions();
    if follows_kstatus(&local) && !follows_kstatus(&standard) { local } else { standard }
}

fn follows_kstatus(conditions: &Conditions) -> bool {
    conditions.get(READY).is_some()
        || conditions.is_true(RECONCILING)
        || conditions.is_true(STALLED)
}

pub(crate) fn is_run_by_oai(object: &Object) -> bool {
    is_local(object) && object.conditions().get(OAI_CREATED).is_some()
}

pub(crate) fn local_health(object: &Object, workloads: &[Arc<Object>], now: Timestamp) -> Health {
    let conditions = conditions(object);
    let generation = object.generation();
    // Go writes 0 for one that was never set.
    let observed = object.observed_generation().filter(|observed| *observed != 0);
    if object.is_deleting() || follows_kstatus(&conditions) {
        let observed = observed.or_else(|| conditions.get(READY)?.observed_generation);
        let mut object = object.clone();
        object.body["status"] = json!({"observedGeneration": observed, "conditions": conditions});
        return kstatus(&object, now);
    }
    // Neither controller takes a condition back, so only the last that it wrote counts.
    let last = conditions.iter().max_by_key(|condition| condition.last_transition_time);
    let message = last.map(|last| format!("{}: {}", last.type_, last.message)).unwrap_or_default();
    let is_failure = |last: &Condition| match &*last.type_ {
        OAI_CREATED => !last.is_true(),
        "Failed" | "Error" => last.is_true(),
        other => other.starts_with("invalid"),
    };
    if last.is_some_and(is_failure) {
        return Health::new(Status::Failed, JudgedByReport, message);
    }
    let is_stalled =
        last.is_some_and(|last| last.type_ == STALLED && last.reason == FREE5GC_UNAVAILABLE);
    let with_health = workloads.iter().map(|workload| (workload, delivered(workload, now)));
    let unhealthy = with_health.filter(|(_, health)| !health.is_current());
    if let Some((workload, health)) =
        unhealthy.min_by_key(|(_, health)| health.status != Status::Failed)
    {
        let has_failed = is_stalled || health.status == Status::Failed;
        let status = if has_failed { Status::Failed } else { Status::InProgress };
        let message = format!("{}: {}", workload.object_ref(), health.message);
        return Health::new(status, JudgedByWorkloads, message);
    }
    if !workloads.is_empty() {
        return Health::new(Status::Current, JudgedByWorkloads, "its workloads are healthy");
    }
    let status = match last {
        _ if is_stalled => Status::Failed,
        Some(last) if last.type_ == OAI_CREATED => Status::Current,
        Some(last) if last.type_ == "Available" && last.is_true() => Status::Current,
        Some(last) if last.type_ == "Available" || last.reason == FREE5GC_UNAVAILABLE => {
            Status::InProgress
        }
        _ if observed == Some(generation) => Status::Current,
        Some(_) => Status::InProgress,
        None => {
            let provider = object.spec_view::<NfDeploymentSpec>().provider.unwrap_or_default();
            let message =
                format!("no controller has taken it up; run the one for the provider {provider:?}");
            return Health::new(Status::InProgress, JudgedByReport, message);
        }
    };
    let message = if message.is_empty() { "up to date".into() } else { message };
    Health::new(status, JudgedByReport, message)
}

#[cfg(test)]
mod tests {
    use farside_cluster::health::Status::*;

    use super::*;

    fn deployment(ready: i64) -> Arc<Object> {
        let available = json!([{"type": "Available", "status": "True"}]);
        let status = json!({"replicas": 1, "updatedReplicas": 1, "readyReplicas": ready, "availableReplicas": ready, "conditions": available});
        let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "status": status});
        Object::from_value(deployment).unwrap().into()
    }

    #[test]
    fn each_controller_is_read_for_what_it_means() {
        let starting = "Reconciling=False/MinimumReplicasNotAvailable";
        let stalled = "Reconciling=False/Short Stalled=False/MinimumReplicasNotAvailable";
        for (conditions, observed, ready_pods, expected) in [
            ("", 0, None, InProgress),
            ("", 2, None, Current),
            ("", 0, Some(1), Current),
            ("Ready=True/Up", 2, None, Current),
            ("Ready=True/Up", 1, Some(1), InProgress),
            ("Ready=False/Bad Stalled=True/Bad", 2, Some(1), Failed),
            // free5GC
            (starting, 2, None, InProgress),
            (starting, 7, Some(1), Current),
            ("Available=True/MinimumReplicasAvailable", 2, Some(0), InProgress),
            ("Available=True/MinimumReplicasAvailable", 7, None, Current),
            (stalled, 2, Some(0), Failed),
            (stalled, 2, None, Failed),
            (stalled, 2, Some(1), Current),
            // OAI
            ("resourceCreation=True/resourceCreation", 0, Some(1), Current),
            ("resourceCreation=True/resourceCreation", 0, Some(0), InProgress),
            ("resourceCreation=False/resourceCreation", 0, Some(1), Failed),
            ("invalidProvider=False/invalidProvider", 0, None, Failed),
            ("invalidConfigInfo=False/a resourceCreation=True/b", 0, Some(1), Current),
            ("resourceCreation=True/a invalidConfigInfo=False/b", 0, Some(1), Failed),
        ] {
            let condition = |text: &str| {
                let parts: Vec<_> = text.split(['=', '/']).collect();
                json!({"type": parts[0], "status": parts[1], "reason": parts[2]})
            };
            let listed: Vec<_> = conditions.split_whitespace().map(condition).collect();
            let status = json!({"observedGeneration": observed, "conditions": listed});
            let object = json!({"metadata": {"generation": 2}, "status": status});
            let object = Object::from_value(object).unwrap();
            let workloads: Vec<_> = ready_pods.map(deployment).into_iter().collect();
            let health = local_health(&object, &workloads, Timestamp::UNIX_EPOCH);
            assert_eq!(health.status, expected, "{conditions} {observed} {ready_pods:?}");
        }
    }
}
