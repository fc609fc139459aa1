use farside_api::nephio::{NfDeploymentStatus, NfState};
use farside_api::{Object, READY};
use farside_cluster::FileReader;
use farside_cluster::health::{Status, kstatus};
use futures::FutureExt;
use jiff::Timestamp;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::assess;

fn function(spec: Value) -> Value {
    json!({"apiVersion": "workload.nephio.org/v1alpha2", "kind": "NFDeployment", "metadata": {"name": "upf", "namespace": "ns", "generation": 1}, "spec": spec})
}

fn selecting() -> Value {
    function(json!({"selector": {"matchLabels": {"nf": "upf"}}}))
}

fn member(name: &str, state: NfState) -> Value {
    let (type_, status, reason) = match state {
        NfState::Ready => ("Ready", "True", "ReconciliationSucceeded"),
        NfState::NotReady => ("Ready", "False", "HealthCheckFailed"),
        NfState::Failed => ("Ready", "False", "BuildFailed"),
        NfState::Stalled => ("Stalled", "True", "AccessDenied"),
        _ => ("Ready", "Unknown", "Progressing"),
    };
    json!({
        "apiVersion": "kustomize.toolkit.fluxcd.io/v1", "kind": "Kustomization",
        "metadata": {"name": name, "namespace": "ns", "generation": 1, "labels": {"nf": "upf"}},
        "spec": {"targetNamespace": name, "kubeConfig": {"secretRef": {"name": "edge-kubeconfig"}}},
        "status": {
            "observedGeneration": 1,
            "lastAppliedRevision": "1",
            "lastAttemptedRevision": if state == NfState::Deploying { "2" } else { "1" },
            "conditions": [{"type": type_, "status": status, "reason": reason, "message": "words"}],
        },
    })
}

fn status(function: &Value, others: &[Value], second: i64) -> Option<NfDeploymentStatus> {
    let object = |value: &Value| Object::from_value(value.clone()).unwrap();
    let files: FileReader = others.iter().map(object).collect();
    let now = Timestamp::from_second(second).unwrap();
    let assessment = assess(&files, &object(function), now).now_or_never().unwrap().unwrap();
    assessment.map(|found| found.status)
}

fn verdict(function: &Value, others: &[Value]) -> (NfState, String) {
    let status = status(function, others, 0).unwrap();
    let message = status.conditions.get(READY).unwrap().message.clone();
    (status.nfo_nf_deployment_status.unwrap(), message)
}

fn deleting(mut object: Value) -> Value {
    object["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
    object
}

#[test]
fn the_function_itself_decides_these() {
    use NfState::{Failed, Ready, Stalled, Terminating, Unknown};
    let ready = |name| member(name, Ready);
    let names =
        |name| function(json!({"parametersRefs": [{"kind": "Kustomization", "name": name}]}));
    let going = || deleting(selecting());
    let misspelt = function(json!({"selector": {"nf": "upf"}}));
    for (function, others, expected, says) in [
        (selecting(), vec![], Unknown, "matches no"),
        (going(), vec![ready("a")], Terminating, "nobody is deleting Kustomization/ns/a"),
        (going(), vec![deleting(ready("a"))], Terminating, "the deletion of Kustomization/ns/a"),
        (selecting(), vec![deleting(ready("a"))], Terminating, "Kustomization/ns/a"),
        (selecting(), vec![deleting(ready("a")), ready("b")], Ready, "healthy"),
        (names("a"), vec![ready("a"), member("b", Failed)], Ready, "ns/a"),
        (names("c"), vec![ready("a")], Unknown, "parametersRefs (Kustomization/ns/c)"),
        (misspelt, vec![ready("a")], Stalled, "spec.selector.nf"),
    ] {
        let (state, message) = verdict(&function, &others);
        assert!(state == expected && message.contains(says), "{function}: {state} {message}");
    }
}

#[test]
fn the_root_cause_comes_first_and_once_and_keeps_its_key() {
    let pull = "ImagePullBackOff: container web cannot pull the image web:2";
    let failed = |pod: &str| {
        let message =
            format!("{pull} (Pod/a/{pod}; affects Deployment/a/web); not healthy after 15s");
        let mut member = member("a", NfState::NotReady);
        member["status"]["conditions"][0]["message"] = message.into();
        status(&selecting(), &[member], 0).unwrap()
    };
    let status = failed("web-x1");
    let line = format!("{pull} (Pod/a/web-x1; affects Kustomization/ns/a)");
    assert_eq!(status.conditions.get(READY).unwrap().message, line);
    let cause = status.root_cause.unwrap();
    assert_eq!(cause.chain, ["Deployment/a/web", "Kustomization/ns/a"]);
    assert_eq!(cause.advice.unwrap(), "farside why nfdeployment/upf -n ns");
    assert_eq!(failed("web-y2").root_cause.unwrap().key, cause.key);
}

#[test]
fn a_providers_function_is_left_alone() {
    assert_eq!(status(&function(json!({"provider": "upf.example.org"})), &[], 0), None);
}

#[test]
fn topology_lists_every_place() {
    let cluster = json!({"apiVersion": "infra.nephio.org/v1alpha1", "kind": "WorkloadCluster", "metadata": {"name": "edge-7", "namespace": "ns"}, "spec": {"clusterName": "edge"}});
    let others = [member("b", NfState::Ready), member("a", NfState::Ready), cluster];
    let status = status(&selecting(), &others, 0).unwrap();
    assert_eq!(status.deployed_cluster.unwrap(), "edge-7");
    assert_eq!(status.deployed_namespace.unwrap(), "a,b");
}

#[test]
fn a_routine_reconciliation_changes_nothing() {
    let mut function = selecting();
    let settled = status(&function, &[member("a", NfState::Ready)], 0);
    function["status"] = json!(settled);
    assert_eq!(status(&function, &[member("a", NfState::Unknown)], 60), settled);
}

proptest! {
    #[test]
    fn the_worst_object_decides_and_the_status_settles(
        states in prop::collection::vec(prop::sample::select(vec![
            NfState::Ready, NfState::Deploying, NfState::NotReady, NfState::Failed, NfState::Stalled,
        ]), 1..6),
    ) {
        let members: Vec<_> = states.iter().enumerate().map(|(i, s)| member(&format!("m{i}"), *s)).collect();
        let mut function = selecting();
        let first = status(&function, &members, 0).unwrap();
        let worst = states.iter().copied().max();
        prop_assert_eq!(first.nfo_nf_deployment_status, worst);

        function["status"] = json!(first);
        prop_assert_eq!(status(&function, &members, 60), Some(first));
        let health = kstatus(&Object::from_value(function).unwrap(), Timestamp::UNIX_EPOCH);
        prop_assert_eq!(health.status == Status::Current, worst == Some(NfState::Ready));
    }
}
