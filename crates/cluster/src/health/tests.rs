use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

fn object(api_version: &str, kind: &str, spec: Value, status: Value) -> Object {
    let metadata = json!({"generation": 1});
    let value = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec, "status": status});
    Object::from_value(value).unwrap()
}

fn stating(type_: &str, status: &str, reason: &str) -> Value {
    json!({"conditions": [{"type": type_, "status": status, "reason": reason}]})
}

#[test]
fn each_rule_gives_its_verdict() {
    let partition = json!({"replicas": 3, "updateStrategy": {"rollingUpdate": {"partition": 1}}});
    let updated = |count: i64| json!({"replicas": 3, "readyReplicas": 3, "updatedReplicas": count});
    let none = || json!({});
    for (api_version, kind, spec, status, expected) in [
        ("x.io/v1", "Thing", none(), none(), Status::Current),
        ("x.io/v1", "Thing", none(), stating("Ready", "Unknown", ""), Status::InProgress),
        ("x.io/v1", "Thing", none(), stating("Stalled", "True", ""), Status::Failed),
        ("x.io/v1", "Thing", none(), json!({"observedGeneration": "1"}), Status::Unknown),
        ("x.io/v1", "Deployment", none(), none(), Status::Current),
        ("v1", "ConfigMap", none(), stating("Ready", "False", ""), Status::Current),
        ("v1", "Pod", none(), json!({"phase": "Lost"}), Status::Unknown),
        (
            "apps/v1",
            "Deployment",
            none(),
            stating("Progressing", "False", "ProgressDeadlineExceeded"),
            Status::Failed,
        ),
        ("apps/v1", "StatefulSet", partition.clone(), updated(1), Status::InProgress),
        ("apps/v1", "StatefulSet", partition, updated(2), Status::Current),
    ] {
        let object = object(api_version, kind, spec, status);
        assert_eq!(kstatus(&object, Timestamp::UNIX_EPOCH).status, expected, "{object:?}");
    }
}

#[test]
fn delivery_waits_for_a_running_job() {
    let now = Timestamp::UNIX_EPOCH;
    let running =
        object("batch/v1", "Job", json!({}), json!({"startTime": "2026-01-01T00:00:00Z"}));
    assert_eq!(kstatus(&running, now).status, Status::Current);
    assert_eq!(delivered(&running, now).status, Status::InProgress);
    let complete = object("batch/v1", "Job", json!({}), stating("Complete", "True", ""));
    assert_eq!(delivered(&complete, now).status, Status::Current);
}

proptest! {
    #[test]
    fn a_workload_short_of_ready_pods_is_never_current(
        kind in "(Deployment|StatefulSet|ReplicaSet)",
        (desired, others) in any::<(i64, i64)>(),
        missing in 1..5i64,
    ) {
        prop_assume!(desired > i64::MIN + 5);
        let mut status = stating("Available", "True", "");
        for field in ["replicas", "updatedReplicas", "availableReplicas", "currentReplicas"] {
            status[field] = others.into();
        }
        status["readyReplicas"] = (desired - missing).into();
        let workload = object("apps/v1", &kind, json!({"replicas": desired}), status);
        prop_assert!(!kstatus(&workload, Timestamp::UNIX_EPOCH).is_current());
    }
}

#[test]
#[ignore = "needs FARSIDE_CORPUS, a folder that holds nephio/kstatus.jsonl"]
fn corpus_agrees_with_the_cases_of_kstatus() {
    let corpus =
        std::path::PathBuf::from(std::env::var_os("FARSIDE_CORPUS").expect("FARSIDE_CORPUS"));
    let lines = std::fs::read_to_string(corpus.join("nephio/kstatus.jsonl")).unwrap();
    assert_eq!(lines.lines().count(), 57);
    for line in lines.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let now = case["now"].as_str().unwrap().parse().unwrap();
        let health = kstatus(&Object::from_value(case["object"].clone()).unwrap(), now);
        assert_eq!(json!(health.status), case["expectedStatus"], "{}", case["name"]);
        if let Some(reason) = case["expectedConditions"][0]["reason"].as_str() {
            assert_eq!(health.reason, reason, "{}", case["name"]);
        }
    }
}
