//! Why a pod does not run.

use farside_api::{ConditionStatus, Object};
use farside_cluster::health::Status;
use k8s_openapi::api::core::v1::ContainerStatus;

use crate::Finding;

farside_api::views! {
    struct PodSpec { restart_policy: String }
    pub(crate) struct PodStatus {
        phase: String,
        reason: Option<String>,
        message: String,
        init_container_statuses: Vec<ContainerStatus>,
        container_statuses: Vec<ContainerStatus>,
    }
}

impl PodStatus {
    pub fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.init_container_statuses.iter().chain(&self.container_statuses)
    }
}

/// Why a pod does not run, unless it is only starting.
pub fn pod_failure(pod: &Object) -> Option<Finding> {
    if pod.is_deleting() {
        return None;
    }
    let status: PodStatus = pod.status_view();
    let restarts = pod.spec_view::<PodSpec>().restart_policy != "Never";
    let in_container = || status.containers().find_map(|found| container_failure(found, restarts));
    let reason = status.reason.as_deref().unwrap_or("Failed");
    let ended = || (format!("{reason}: the pod has ended"), Some(status.message.clone()));
    let (message, detail) = unschedulable(pod)
        .or_else(in_container)
        .or_else(|| (status.phase == "Failed").then(ended))?;
    let finding = Finding::health(pod, Status::Failed, message);
    Some(Finding { detail: detail.filter(|detail| !detail.is_empty()), ..finding })
}

/// A finding's message and its detail.
type Failure = (String, Option<String>);

fn unschedulable(pod: &Object) -> Option<Failure> {
    let conditions = pod.conditions();
    let scheduled =
        conditions.get("PodScheduled").filter(|c| c.status == ConditionStatus::False)?;
    let why = scheduled.message.split(" preemption:").next().unwrap_or_default();
    Some((format!("{}: the pod cannot be scheduled: {why}", scheduled.reason), None))
}

/// The kubelet moves a container through several states for one failure, which gets one message.
fn container_failure(container: &ContainerStatus, restarts: bool) -> Option<Failure> {
    let ContainerStatus { name, image, .. } = container;
    let state = container.state.clone().unwrap_or_default();
    let waiting = state.waiting.unwrap_or_default();
    let crashes = match waiting.reason.as_deref().unwrap_or_default() {
        "ErrImagePull" | "ImagePullBackOff" => {
            let message =
                format!("ImagePullBackOff: container {name} cannot pull the image {image}");
            return Some((message, waiting.message));
        }
        "CrashLoopBackOff" | "RunContainerError" => true,
        "" | "ContainerCreating" | "PodInitializing" => {
            (container.restart_count >= 2 && !container.ready)
                || state.terminated.as_ref().is_some_and(|exit| exit.exit_code != 0)
        }
        reason => {
            let why = waiting.message.unwrap_or_default();
            return Some((format!("{reason}: container {name} cannot start: {why}"), None));
        }
    };
    let exit = state.terminated.or_else(|| container.last_state.clone()?.terminated);
    let how = exit.as_ref().map_or(String::new(), |exit| {
        format!(" with code {} ({})", exit.exit_code, exit.reason.as_deref().unwrap_or_default())
    });
    let message = if restarts {
        format!("CrashLoopBackOff: container {name} crashes, exiting{how}")
    } else {
        format!("container {name} exited{how}")
    };
    crashes.then(|| (message, exit.and_then(|exit| exit.message)))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn message(status: Value) -> Option<String> {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "status": status});
        pod_failure(&Object::from_value(pod).unwrap()).map(|finding| finding.message)
    }

    fn of_container(state: Value, restarts: i64) -> Option<String> {
        let last = json!({"terminated": {"exitCode": 3, "reason": "Error"}});
        let container = json!({"name": "web", "image": "web:2", "state": state, "lastState": last, "restartCount": restarts});
        message(json!({"containerStatuses": [container]}))
    }

    #[test]
    fn one_failure_keeps_one_message() {
        let waiting = |reason: &str| json!({"waiting": {"reason": reason, "message": reason}});
        for reason in ["ErrImagePull", "ImagePullBackOff"] {
            let expected = "ImagePullBackOff: container web cannot pull the image web:2";
            assert_eq!(of_container(waiting(reason), 0).unwrap(), expected);
        }
        let exited = json!({"terminated": {"exitCode": 3, "reason": "Error"}});
        for state in [waiting("CrashLoopBackOff"), exited, json!({"running": {}})] {
            let expected = "CrashLoopBackOff: container web crashes, exiting with code 3 (Error)";
            assert_eq!(of_container(state, 2).unwrap(), expected);
        }
    }

    #[test]
    fn starting_is_no_failure() {
        assert_eq!(of_container(json!({"waiting": {"reason": "ContainerCreating"}}), 0), None);
        assert_eq!(of_container(json!({"running": {}}), 1), None);
        assert_eq!(message(json!({"phase": "Pending"})), None);
    }

    #[test]
    fn the_scheduler_and_the_kubelet_are_quoted() {
        let refusal = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Insufficient cpu. preemption: no"});
        let expected = "Unschedulable: the pod cannot be scheduled: Insufficient cpu.";
        assert_eq!(message(json!({"conditions": [refusal]})).unwrap(), expected);
        let waiting =
            json!({"waiting": {"reason": "CreateContainerConfigError", "message": "no secret x"}});
        assert!(of_container(waiting, 0).unwrap().ends_with("cannot start: no secret x"));
    }
}
