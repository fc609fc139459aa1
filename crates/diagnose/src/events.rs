//! Causes that Kubernetes tells only in Events.

use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::health::Status;
use farside_cluster::{Cluster, Objects};
use jiff::Timestamp;

use crate::{Finding, State};

/// A pod's own status says these, in words that change less.
const IN_STATUS: [&str; 3] = ["BackOff", "Failed", "FailedScheduling"];
/// A claim that waits for its pod is no cause of that pod's trouble.
const WAITS_FOR_POD: [&str; 2] = ["WaitForFirstConsumer", "WaitForPodScheduled"];
const JOB_FAILURES: [&str; 4] =
    ["BackoffLimitExceeded", "DeadlineExceeded", "PodFailurePolicy", "MaxFailedIndexesExceeded"];

pub(crate) fn time(event: &Object) -> Option<Timestamp> {
    event.text("/lastTimestamp").or(event.text("/eventTime"))?.parse().ok()
}

fn reason(event: &Object) -> &str {
    event.text("/reason").unwrap_or_default()
}

/// An Event's words, less what differs at each try or could hold a secret.
fn message(event: &Object) -> String {
    let said = event.text("/message").unwrap_or_default();
    let said = said.trim_start_matches("(combined from similar events): ");
    // A probe's own output follows.
    let said =
        if reason(event) == "Unhealthy" { said.split(':').next().unwrap_or(said) } else { said };
    let is_id = |word: &&str| word.chars().filter(char::is_ascii_hexdigit).count() >= 64;
    let words: Vec<_> = said.split_whitespace().filter(|word| !is_id(word)).collect();
    format!("{}: {}", reason(event), words.join(" "))
}

/// The most telling of the Events about `object`.
fn choose<'a>(events: impl Iterator<Item = &'a Object>, object: &Object) -> Option<&'a Object> {
    let is_about = |event: &&Object| {
        let says =
            |field, own| event.body["involvedObject"][field].as_str().unwrap_or_default() == own;
        says("kind", &*object.kind) && says("name", object.name()) && says("uid", object.uid())
    };
    let is_cause = |event: &&Object| {
        !IN_STATUS.contains(&reason(event)) && !WAITS_FOR_POD.contains(&reason(event))
    };
    let rank = |event: &&Object| {
        let is_vague = message(event).contains("timed out waiting");
        (event.text("/type") == Some("Warning"), !is_vague, time(event), event.version())
    };
    events.filter(is_about).filter(is_cause).max_by_key(rank)
}

/// What an object's Events say holds it back. Whoever may not read Events goes without.
pub(crate) async fn cause(cluster: &impl Objects, object: &Object) -> Option<Finding> {
    // That no StorageClass will ever bind a claim is no Warning.
    let is_claim = object.type_of().is(&kinds::VOLUME_CLAIM);
    let fields =
        if is_claim { "involvedObject.kind=PersistentVolumeClaim" } else { "type=Warning" };
    let events = cluster.list(&kinds::EVENT, object.namespace(), fields).await.ok()?;
    let events = events.iter().map(AsRef::as_ref);
    let event = choose(
        events.filter(|event: &&Object| is_claim || event.text("/type") == Some("Warning")),
        object,
    )?;
    Some(Finding::new(object.reference(), State::Health(Status::InProgress), message(event)))
}

/// The cause at the first of a pod's claims that is not bound.
pub(crate) async fn of_claims(cluster: &impl Objects, pod: &Object) -> Option<Finding> {
    for volume in pod.items("/spec/volumes") {
        let Some(name) = volume["persistentVolumeClaim"]["claimName"].as_str() else { continue };
        let name = ObjectRef::new(kinds::VOLUME_CLAIM, pod.namespace(), name);
        if let Ok(Some(claim)) = cluster.get(&name).await
            && claim.text("/status/phase") != Some("Bound")
            && let Some(cause) = cause(cluster, &claim).await
        {
            return Some(cause);
        }
    }
    None
}

/// Why a Job that no longer exists failed, if the last that was heard of it is a failure.
pub async fn job_failure(cluster: &Cluster, job: &ObjectRef) -> Option<String> {
    let fields = format!("involvedObject.kind=Job,involvedObject.name={}", job.name);
    let events = cluster.list_where(&kinds::EVENT, &job.namespace, &fields).await.ok()?;
    let last = events.iter().max_by_key(|event| (time(event), event.version()))?;
    JOB_FAILURES.contains(&reason(last)).then(|| message(last))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_latest_specific_warning_is_told_in_words_that_last() {
        let pod = Object::from_value(json!({"kind": "Pod", "metadata": {"name": "p", "uid": "1"}}))
            .unwrap();
        let sandbox = format!("cannot set up \"{}\": no IP", "ab".repeat(32));
        for (said, expected) in [
            (
                vec![("1", "FailedMount", "no map a"), ("1", "FailedMount", "no map b")],
                Some("FailedMount: no map b"),
            ),
            (
                vec![("1", "FailedMount", "no map a"), ("1", "FailedMount", "timed out waiting")],
                Some("FailedMount: no map a"),
            ),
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
            let events: Vec<_> = (0..).zip(said).map(event).collect();
            assert_eq!(choose(events.iter(), &pod).map(message).as_deref(), expected);
        }
    }
}
