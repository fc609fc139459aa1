//! After a reboot, the API server shows pods as they were before it, until the kubelet and then the
//! controllers have caught up. A site that reported Ready meanwhile would let its partner go down.

use anyhow::{Result, bail};
use farside_api::{Object, READY};
use farside_cluster::Cluster;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::PodStatus;

use super::NodeReconciler;
use crate::coordination::{has_terminated, pods_on};
use crate::error::Queued;

/// Time for a pod's workload, and the hub, to see that it is ready.
const MIN_READY: SignedDuration = SignedDuration::from_secs(5);
/// A pod that has been unready for this long is not stale. A Rollout's gate assesses it.
const MIN_UNREADY: SignedDuration = SignedDuration::from_mins(1);
const MAX_WAIT: SignedDuration = SignedDuration::from_mins(10);

fn is_settled(pod: &Object, rebooted_at: Timestamp, now: Timestamp) -> bool {
    let status = pod.status::<PodStatus>().unwrap_or_default();
    let ready = status.conditions.iter().flatten().find(|condition| condition.type_ == READY);
    let Some(ready) = ready.filter(|_| !pod.is_deleting() && !has_terminated(&status)) else {
        return true;
    };
    let since = ready.last_transition_time.as_ref();
    let age = since.map_or(SignedDuration::MAX, |since| now.duration_since(since.0));
    let containers = status.container_statuses.into_iter().flatten();
    let mut starts =
        containers.filter_map(|container| Some(container.state?.running?.started_at?.0));
    if ready.status != "True" {
        return age >= MIN_UNREADY;
    }
    let is_fresh = |start| start > rebooted_at && now.duration_since(start) >= MIN_READY;
    age >= MIN_READY && starts.all(is_fresh)
}

impl NodeReconciler {
    pub async fn wait_for_pods_after_reboot(&self, api: &Cluster) -> Result<()> {
        let now = Timestamp::now();
        let is_recent = |time: &Timestamp| now.duration_since(*time).abs() < MAX_WAIT;
        let Some(rebooted_at) = self.upgrade_state()?.rebooted_at.filter(is_recent) else {
            return Ok(());
        };
        let pods = pods_on(api, &self.host.name).await?;
        if let Some(pod) = pods.iter().find(|pod| !is_settled(pod, rebooted_at, now)) {
            let name = pod.object_ref();
            bail!(Queued(format!("waiting for {name} to come back after the reboot")));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_ready_from_before_the_reboot_is_not_believed() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (phase, ready, since, started, expected) in [
            ("Running", "True", 10, 5, false),
            ("Running", "True", 10, 198, false),
            ("Running", "False", 190, 185, false),
            ("Running", "True", 198, 185, false),
            ("Running", "True", 190, 185, true),
            ("Running", "False", 10, 5, true),
            ("Succeeded", "False", 199, 5, true),
        ] {
            let status = json!({
                "phase": phase,
                "conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": at(since)}],
                "containerStatuses": [{"state": {"running": {"startedAt": at(started)}}}],
            });
            let pod = Object::from_value(json!({"metadata": {}, "status": status})).unwrap();
            assert_eq!(is_settled(&pod, at(100), at(200)), expected, "{status}");
        }
    }
}
