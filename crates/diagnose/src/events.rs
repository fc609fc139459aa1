//! Causes that Kubernetes tells only in Events.

use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::health::Status;
use farside_cluster::{Cluster, ObjectReader};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PersistentVolumeClaimVolumeSource;

use crate::Finding;

/// A pod's own status says these, in words that change less.
const IN_STATUS: [&str; 3] = ["BackOff", "Failed", "FailedScheduling"];
/// A claim that waits for its pod is no cause of that pod's failure.
const WAITS_FOR_POD: [&str; 2] = ["WaitForFirstConsumer", "WaitForPodScheduled"];
const JOB_FAILURES: [&str; 4] =
    ["BackoffLimitExceeded", "DeadlineExceeded", "PodFailurePolicy", "MaxFailedIndexesExceeded"];

farside_api::views! {
    pub(crate) struct Event {
        pub reason: String,
        pub message: String,
        #[serde(rename = "type")]
        type_: String,
        involved_object: InvolvedObject,
        last_timestamp: Option<Timestamp>,
        event_time: Option<Timestamp>,
        resource_version: Option<u128>,
    }
    struct InvolvedObject { kind: String, name: String, uid: String }
    struct PodSpec { volumes: Vec<Volume> }
    struct Volume { persistent_volume_claim: Option<PersistentVolumeClaimVolumeSource> }
    struct ClaimStatus { phase: String }
}

impl From<&Object> for Event {
    fn from(object: &Object) -> Self {
        Self { resource_version: object.resource_version(), ..object.view() }
    }
}

impl Event {
    pub fn time(&self) -> Option<Timestamp> {
        self.last_timestamp.or(self.event_time)
    }

    fn is_warning(&self) -> bool {
        self.type_ == "Warning"
    }

    /// Its message, less what differs at each try or could hold a secret.
    fn stable_message(&self) -> String {
        let mut message = self.message.trim_start_matches("(combined from similar events): ");
        if self.reason == "Unhealthy" {
            // A probe's own output follows.
            message = message.split(':').next().unwrap_or(message);
        }
        let is_id = |word: &&str| word.chars().filter(char::is_ascii_hexdigit).count() >= 64;
        let words: Vec<_> = message.split_whitespace().filter(|word| !is_id(word)).collect();
        format!("{}: {}", self.reason, words.join(" "))
    }
}

/// The Event about `object` that most likely names its cause.
fn likeliest_cause(events: impl Iterator<Item = Event>, object: &Object) -> Option<Event> {
    let is_about = |Event { involved_object: about, .. }: &Event| {
        about.kind == object.kind && about.name == object.name() && about.uid == object.uid()
    };
    let is_cause = |Event { reason, .. }: &Event| {
        !IN_STATUS.contains(&reason.as_str()) && !WAITS_FOR_POD.contains(&reason.as_str())
    };
    events.filter(is_about).filter(is_cause).max_by_key(|event| {
        let is_vague = event.stable_message().contains("timed out waiting");
        (event.is_warning(), !is_vague, event.time(), event.resource_version)
    })
}

/// Why an object is not ready, by its Events. `None` also for a reader who may not list those.
pub(crate) async fn cause(cluster: &impl ObjectReader, object: &Object) -> Option<Finding> {
    // That no StorageClass will ever bind a claim is no Warning.
    let is_claim = object.gvk().is(&kinds::VOLUME_CLAIM);
    let fields =
        if is_claim { "involvedObject.kind=PersistentVolumeClaim" } else { "type=Warning" };
    let events = cluster.list(&kinds::EVENT, object.namespace(), fields).await.ok()?;
    let events = events.iter().map(|event| Event::from(&**event));
    let event = likeliest_cause(events.filter(|event| is_claim || event.is_warning()), object)?;
    Some(Finding::health(object, Status::InProgress, event.stable_message()))
}

/// The cause at the first of a pod's claims that is not bound.
pub(crate) async fn unbound_claim(cluster: &impl ObjectReader, pod: &Object) -> Option<Finding> {
    let volumes = pod.spec_view::<PodSpec>().volumes.into_iter();
    for source in volumes.filter_map(|volume| volume.persistent_volume_claim) {
        let name = ObjectRef::new(kinds::VOLUME_CLAIM, pod.namespace(), &source.claim_name);
        if let Ok(Some(claim)) = cluster.get(&name).await
            && claim.status_view::<ClaimStatus>().phase != "Bound"
            && let Some(cause) = cause(cluster, &claim).await
        {
            return Some(cause);
        }
    }
    None
}

/// Why a Job that no longer exists failed, if its last Event is a failure.
pub async fn job_failure(cluster: &Cluster, job: &ObjectRef) -> Option<String> {
    let fields = format!("involvedObject.kind=Job,involvedObject.name={}", job.name);
    let events = cluster.list_by_fields(&kinds::EVENT, &job.namespace, &fields).await.ok()?;
    let events = events.iter().map(Event::from);
    let last = events.max_by_key(|event| (event.time(), event.resource_version))?;
    JOB_FAILURES.contains(&last.reason.as_str()).then(|| last.stable_message())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_latest_specific_warning_is_told_in_words_that_last() {
        let pod = json!({"kind": "Pod", "metadata": {"name": "p", "uid": "1"}});
        let pod = Object::from_value(pod).unwrap();
        let sandbox = format!("cannot set up \"{}\": no IP", "ab".repeat(32));
        let mount = |message| ("1", "FailedMount", message);
        for (events_given, expected) in [
            (vec![mount("no map a"), mount("no map b")], Some("FailedMount: no map b")),
            (vec![mount("no map a"), mount("timed out waiting")], Some("FailedMount: no map a")),
            (
                vec![("1", "FailedCreatePodSandBox", &sandbox)],
                Some("FailedCreatePodSandBox: cannot set up no IP"),
            ),
            (
                vec![("1", "Unhealthy", "Readiness probe failed: hunter2")],
                Some("Unhealthy: Readiness probe failed"),
            ),
            (vec![("0", "FailedMount", "of an earlier pod"), ("1", "BackOff", "")], None),
        ] {
            let event = |(second, (uid, reason, message)): (i64, (&str, &str, &str))| {
                let about = json!({"kind": "Pod", "name": "p", "uid": uid});
                let time = Timestamp::from_second(second).unwrap();
                Object::from_value(json!({"involvedObject": about, "reason": reason, "message": message, "lastTimestamp": time})).unwrap()
            };
            let events: Vec<_> = (0..).zip(events_given).map(event).collect();
            let cause = likeliest_cause(events.iter().map(Event::from), &pod);
            assert_eq!(cause.map(|event| event.stable_message()).as_deref(), expected);
        }
    }
}
