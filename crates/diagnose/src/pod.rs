//! Why a pod does not run.

use farside_api::{Object, Truth};
use farside_cluster::health::Status;
use serde_json::Value;

use crate::{Finding, State};

/// What holds a pod back, unless it is only starting.
pub fn trouble(pod: &Object) -> Option<Finding> {
    if pod.is_deleting() {
        return None;
    }
    let statuses = ["/status/initContainerStatuses", "/status/containerStatuses"];
    let mut containers = statuses.iter().flat_map(|pointer| pod.items(pointer));
    let restarts = pod.text("/spec/restartPolicy") != Some("Never");
    let (message, detail) = unscheduled(pod)
        .or_else(|| containers.find_map(|container| container_trouble(container, restarts)))
        .or_else(|| ended(pod))?;
    let finding = Finding::new(pod.reference(), State::Health(Status::Failed), message);
    Some(Finding { detail: Some(detail).filter(|detail| !detail.is_empty()), ..finding })
}

fn unscheduled(pod: &Object) -> Option<(String, String)> {
    let conditions = pod.conditions();
    let refusal = conditions.get("PodScheduled").filter(|c| c.status == Truth::False)?;
    let why = refusal.message.split(" preemption:").next().unwrap_or_default();
    Some((format!("{}: the pod cannot be scheduled: {why}", refusal.reason), String::new()))
}

fn ended(pod: &Object) -> Option<(String, String)> {
    let said = |pointer| pod.text(pointer).unwrap_or_default();
    let reason = pod.text("/status/reason").unwrap_or("Failed");
    (said("/status/phase") == "Failed")
        .then(|| (format!("{reason}: the pod has ended"), said("/status/message").into()))
}

/// The kubelet moves a container through several states for one trouble; each gets one message.
fn container_trouble(container: &Value, restarts: bool) -> Option<(String, String)> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (name, state) = (text(&container["name"]), &container["state"]);
    let (reason, said) = (text(&state["waiting"]["reason"]), text(&state["waiting"]["message"]));
    let crashes = match reason.as_str() {
        "ErrImagePull" | "ImagePullBackOff" => {
            let image = text(&container["image"]);
            let message =
                format!("ImagePullBackOff: container {name} cannot pull the image {image}");
            return Some((message, said));
        }
        "CrashLoopBackOff" | "RunContainerError" => true,
        "" | "ContainerCreating" | "PodInitializing" => {
            let again = container["restartCount"].as_i64() >= Some(2) && container["ready"] != true;
            again || state["terminated"]["exitCode"].as_i64().is_some_and(|code| code != 0)
        }
        _ => {
            return Some((
                format!("{reason}: container {name} cannot start: {said}"),
                String::new(),
            ));
        }
    };
    let exit = state.get("terminated").unwrap_or(&container["lastState"]["terminated"]);
    let how = match exit["exitCode"].as_i64() {
        Some(code) => format!(" with code {code} ({})", text(&exit["reason"])),
        None => String::new(),
    };
    let message = if restarts {
        format!("CrashLoopBackOff: container {name} crashes, exiting{how}")
    } else {
        format!("container {name} exited{how}")
    };
    crashes.then(|| (message, text(&exit["message"])))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn message(status: Value) -> Option<String> {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "status": status});
        trouble(&Object::from_value(pod).unwrap()).map(|finding| finding.message)
    }

    fn of_container(state: Value, restarts: i64) -> Option<String> {
        let last = json!({"terminated": {"exitCode": 3, "reason": "Error"}});
        let container = json!({"name": "web", "image": "web:2", "state": state, "lastState": last, "restartCount": restarts});
        message(json!({"containerStatuses": [container]}))
    }

    #[test]
    fn one_trouble_keeps_one_message() {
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
    fn starting_is_no_trouble() {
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
