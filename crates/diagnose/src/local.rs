//! A local NFDeployment: one that a controller at the site turns into workloads.
//!
//! Nephio asks such controllers to follow kstatus, and the real ones do not. free5GC's never writes
//! Ready, writes `Stalled=False` on failure and `Available=True` whatever its Deployment says, and
//! reports that Deployment's generation. OAI's says only whether it created its objects. So where
//! there is no kstatus to go by, the workloads decide.

use std::sync::Arc;

use farside_api::flux::KUSTOMIZATION_NAME;
use farside_api::nephio::NfDeploymentSpec;
use farside_api::{
    Condition, Conditions, Object, ObjectRef, READY, RECONCILING, STALLED, Truth, kinds,
};
use farside_cluster::health::{Health, Status, delivered, kstatus};
use farside_cluster::{ClusterError, Objects};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

use crate::Finding;
use crate::workload::{controllers_in, is_owner};

/// The reason of a verdict that rests on workloads.
pub const BY_WORKLOADS: &str = "JudgedByWorkloads";
/// The reason of one that rests on the word of a controller that does not follow kstatus.
pub const BY_REPORT: &str = "JudgedByReport";
const OAI_CREATED: &str = "resourceCreation";
const FREE5GC_SHORT: &str = "MinimumReplicasNotAvailable";

#[derive(Debug, Clone)]
pub struct LocalFunction {
    pub name: ObjectRef,
    pub generation: i64,
    /// Its controller has not yet seen this generation.
    pub is_unseen: bool,
    pub finding: Finding,
    /// Its kstatus conditions, or a Ready of our own where it has none to trust.
    pub conditions: Vec<Condition>,
}

impl LocalFunction {
    pub(crate) fn of(object: &Object, health: &Health, finding: Finding) -> Self {
        let (own, generation) = (conditions(object), object.generation());
        let is_kstatus = |c: &&Condition| [READY, RECONCILING, STALLED].contains(&&*c.type_);
        let conditions = if follows_kstatus(&own) {
            own.iter().filter(is_kstatus).cloned().collect()
        } else {
            let truth = if health.is_current() { Truth::True } else { Truth::False };
            let ready = Condition::new(READY, truth, &health.reason, &health.message);
            vec![Condition { observed_generation: Some(generation), ..ready }]
        };
        let is_unseen = health.reason == "LatestGenerationNotObserved";
        Self { name: object.reference(), generation, is_unseen, finding, conditions }
    }
}

pub(crate) fn is_local(object: &Object) -> bool {
    object.type_of().is(&kinds::NF_DEPLOYMENT)
        && !object.spec::<NfDeploymentSpec>().is_ok_and(|spec| spec.is_delivered_by_flux())
}

fn conditions(object: &Object) -> Conditions {
    let apart = object.items("/status/localNfDeploymentStatus").iter();
    let apart: Conditions = apart.filter_map(|item| Condition::deserialize(item).ok()).collect();
    let own = object.conditions();
    if follows_kstatus(&apart) && !follows_kstatus(&own) { apart } else { own }
}

fn follows_kstatus(conditions: &Conditions) -> bool {
    conditions.get(READY).is_some()
        || conditions.is_true(RECONCILING)
        || conditions.is_true(STALLED)
}

/// OAI's controller leaves no mark on its workloads, so they are those that nothing else claims.
pub(crate) async fn workloads(
    site: &impl Objects,
    object: &Object,
) -> Result<Vec<Arc<Object>>, ClusterError> {
    let all = controllers_in(site, object.namespace()).await?;
    let (owned, mut rest): (Vec<_>, Vec<_>) = all.into_iter().partition(|w| is_owner(object, w));
    if !owned.is_empty() || object.conditions().get(OAI_CREATED).is_none() {
        return Ok(owned);
    }
    rest.retain(|workload| {
        workload.metadata.owner_references.as_ref().is_none_or(Vec::is_empty)
            && workload.label(KUSTOMIZATION_NAME).is_none()
            && workload.annotation("meta.helm.sh/release-name").is_none()
    });
    Ok(rest)
}

pub(crate) fn judge(object: &Object, workloads: &[Arc<Object>], now: Timestamp) -> Health {
    let (conditions, generation) = (conditions(object), object.generation());
    // Go writes 0 for one that was never set.
    let observed = object.integer("/status/observedGeneration").filter(|observed| *observed != 0);
    if object.is_deleting() || follows_kstatus(&conditions) {
        let observed = observed.or_else(|| conditions.get(READY)?.observed_generation);
        let mut object = object.clone();
        object.body["status"] = json!({"observedGeneration": observed, "conditions": conditions});
        return kstatus(&object, now);
    }
    // Neither controller takes a condition back, so only the last that it wrote counts.
    let last = conditions.iter().max_by_key(|condition| condition.last_transition_time);
    let said = last.map(|last| format!("{}: {}", last.type_, last.message)).unwrap_or_default();
    let refuses = |last: &Condition| match &*last.type_ {
        OAI_CREATED => !last.is_true(),
        "Failed" | "Error" => last.is_true(),
        other => other.starts_with("invalid"),
    };
    if last.is_some_and(refuses) {
        return Health::new(Status::Failed, BY_REPORT, said);
    }
    let is_stalled = last.is_some_and(|last| last.type_ == STALLED && last.reason == FREE5GC_SHORT);
    let judged = workloads.iter().map(|workload| (workload, delivered(workload, now)));
    let sick = judged.filter(|(_, health)| !health.is_current());
    if let Some((workload, health)) = sick.min_by_key(|(_, health)| health.status != Status::Failed)
    {
        let status = if is_stalled || health.status == Status::Failed {
            Status::Failed
        } else {
            Status::InProgress
        };
        return Health::new(
            status,
            BY_WORKLOADS,
            format!("{}: {}", workload.reference(), health.message),
        );
    }
    if !workloads.is_empty() {
        return Health::new(Status::Current, BY_WORKLOADS, "its workloads are healthy");
    }
    let status = match last {
        _ if is_stalled => Status::Failed,
        Some(last)
            if last.type_ == OAI_CREATED || (last.type_ == "Available" && last.is_true()) =>
        {
            Status::Current
        }
        Some(last) if last.type_ == "Available" || last.reason == FREE5GC_SHORT => {
            Status::InProgress
        }
        _ if observed == Some(generation) => Status::Current,
        Some(_) => Status::InProgress,
        None => {
            let provider = object.text("/spec/provider").unwrap_or_default();
            let message =
                format!("no controller has taken it up; run the one for the provider {provider:?}");
            return Health::new(Status::InProgress, BY_REPORT, message);
        }
    };
    Health::new(status, BY_REPORT, if said.is_empty() { "up to date".into() } else { said })
}

#[cfg(test)]
mod tests {
    use farside_cluster::health::Status::*;

    use super::*;

    fn deployment(ready: i64) -> Arc<Object> {
        let available = json!([{"type": "Available", "status": "True"}]);
        let status = json!({"replicas": 1, "updatedReplicas": 1, "readyReplicas": ready, "availableReplicas": ready, "conditions": available});
        Object::from_value(json!({"apiVersion": "apps/v1", "kind": "Deployment", "status": status}))
            .unwrap()
            .into()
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
            let object =
                Object::from_value(json!({"metadata": {"generation": 2}, "status": status}))
                    .unwrap();
            let workloads: Vec<_> = ready_pods.map(deployment).into_iter().collect();
            let health = judge(&object, &workloads, Timestamp::UNIX_EPOCH);
            assert_eq!(health.status, expected, "{conditions} {observed} {ready_pods:?}");
        }
    }
}
