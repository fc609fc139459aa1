//! After a reboot, the API server tells of pods as they were before it, until the kubelet and then
//! the controllers have caught up. A site that said Ready meanwhile would let its partner go down.

use anyhow::{Result, bail};
use farside_api::{Object, READY};
use farside_cluster::Cluster;
use jiff::{SignedDuration, Timestamp};

use super::{Node, Queued};

/// For a pod's workload, and the hub, to hear that it is ready.
const MIN_READY: SignedDuration = SignedDuration::from_secs(5);
/// A pod that has been unready for this long is known to be, and is for a Rollout to judge.
const KNOWN_UNREADY: SignedDuration = SignedDuration::from_mins(1);
const LONGEST_WAIT: SignedDuration = SignedDuration::from_mins(10);

fn is_settled(pod: &Object, rebooted_at: Timestamp, now: Timestamp) -> bool {
    let time = |value: &serde_json::Value| value.as_str()?.parse::<Timestamp>().ok();
    let ready = pod.items("/status/conditions").iter().find(|own| own["type"] == READY);
    let Some(ready) = ready.filter(|_| {
        !pod.is_deleting() && !matches!(pod.text("/status/phase"), Some("Succeeded" | "Failed"))
    }) else {
        return true;
    };
    let age = time(&ready["lastTransitionTime"])
        .map_or(SignedDuration::MAX, |since| now.duration_since(since));
    let mut starts = pod
        .items("/status/containerStatuses")
        .iter()
        .filter_map(|own| time(&own["state"]["running"]["startedAt"]));
    match ready["status"] == "True" {
        true => {
            age >= MIN_READY
                && starts.all(|start| start > rebooted_at && now.duration_since(start) >= MIN_READY)
        }
        false => age >= KNOWN_UNREADY,
    }
}

impl Node {
    pub(super) async fn await_pods_after_reboot(&self, api: &Cluster) -> Result<()> {
        let now = Timestamp::now();
        let is_recent = |time: &Timestamp| now.duration_since(*time).abs() < LONGEST_WAIT;
        let Some(rebooted_at) = self.ledger()?.rebooted_at.filter(is_recent) else { return Ok(()) };
        let pods = crate::board::pods_on(api, &self.host.name).await?;
        if let Some(pod) = pods.iter().find(|pod| !is_settled(pod, rebooted_at, now)) {
            bail!(Queued(format!("waiting for {} to come back after the reboot", pod.reference())));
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
