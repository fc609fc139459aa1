use farside_api::nephio::NfState::{self, *};
use farside_cluster::FileReader;
use futures::FutureExt;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

/// An object at generation 2. Conditions are written as `Type=Status/Reason`.
fn object(kind: &Kind, conditions: &str, mut status: Value) -> Value {
    let condition = |text: &str| {
        let parts: Vec<_> = text.split(['=', '/']).collect();
        json!({"type": parts[0], "status": parts[1], "reason": parts[2], "message": "words", "observedGeneration": 2})
    };
    status["conditions"] = conditions.split_whitespace().map(condition).collect();
    json!({
        "apiVersion": kind.api_version, "kind": kind.name,
        "metadata": {"name": "a", "namespace": "ns", "generation": 2},
        "spec": {"sourceRef": {"kind": "GitRepository", "name": "a"}},
        "status": status,
    })
}

fn fresh(conditions: &str) -> Value {
    object(&kinds::KUSTOMIZATION, conditions, json!({"observedGeneration": -1}))
}

fn applied(conditions: &str) -> Value {
    let inventory = json!({"entries": [{"id": "ns_web_apps_Deployment", "v": "v1"}]});
    let status = json!({"observedGeneration": 2, "lastAppliedRevision": "1", "lastAttemptedRevision": "1", "inventory": inventory});
    object(&kinds::KUSTOMIZATION, conditions, status)
}

fn release(conditions: &str) -> Value {
    object(&kinds::HELM_RELEASE, conditions, json!({"observedGeneration": 2}))
}

fn with(mut object: Value, section: &str, field: &str, value: impl Into<Value>) -> Value {
    object[section][field] = value.into();
    object
}

fn short_deployment(progressing: &str) -> Value {
    let status = json!({"replicas": 1, "updatedReplicas": 1});
    let deployment = object(&kinds::DEPLOYMENT, &format!("Progressing=True/{progressing}"), status);
    with(deployment, "metadata", "name", "web")
}

fn verdict(objects: &[Value], earlier: Option<NfState>) -> FluxHealth {
    let objects: Vec<_> = objects.iter().map(|o| Object::from_value(o.clone()).unwrap()).collect();
    let files: FileReader = objects.iter().cloned().collect();
    let earlier = earlier.map(|state| PreviousState { state, was_cause: true });
    let assessing = assess_flux_object(&files, &objects[0], earlier, Timestamp::UNIX_EPOCH);
    assessing.now_or_never().unwrap().unwrap()
}

#[test]
fn conditions_alone_decide_these() {
    let unhealthy = || applied("Ready=False/HealthCheckFailed");
    let changed = || with(applied("Ready=True/Done"), "metadata", "generation", 3);
    let retrying = |conditions| with(release(conditions), "status", "failures", 1);
    let of_earlier = |conditions| with(release(conditions), "status", "lastAttemptedGeneration", 1);
    for (object, expected) in [
        (of_earlier("Ready=True/UpgradeSucceeded"), Deploying),
        (of_earlier("Ready=False/UpgradeFailed Stalled=True/RetriesExceeded"), Deploying),
        (of_earlier("Ready=False/ValuesError"), Failed),
        (
            with(applied("Ready=True/ReconciliationSucceeded"), "status", "observedGeneration", 1),
            Deploying,
        ),
        (fresh(""), Deploying),
        (fresh("Ready=Unknown/Progressing"), Deploying),
        (fresh("Ready=False/DependencyNotReady"), Deploying),
        (fresh("Ready=False/BuildFailed"), Failed),
        (fresh("Ready=False/ArtifactFailed"), Failed),
        (fresh("Ready=False/HealthCheckFailed"), Failed),
        (fresh("Ready=False/AReasonOfALaterFlux"), Failed),
        (fresh("Ready=False/AccessDenied Stalled=True/AccessDenied"), Stalled),
        (with(fresh(""), "spec", "suspend", true), NotReady),
        (applied("Ready=True/ReconciliationSucceeded"), Ready),
        (applied("Ready=Unknown/Progressing"), Ready),
        (applied("Ready=False/DependencyNotReady"), Ready),
        (unhealthy(), NotReady),
        (with(unhealthy(), "status", "lastAttemptedRevision", "2"), Failed),
        (with(unhealthy(), "status", "observedGeneration", 1), Failed),
        (with(unhealthy(), "metadata", "generation", 3), Deploying),
        (changed(), Deploying),
        (with(changed(), "spec", "suspend", true), Ready),
        (release("Ready=True/InstallSucceeded"), Ready),
        (release("Ready=Unknown/Progressing Released=True/InstallSucceeded"), Deploying),
        (release("Ready=False/DependencyNotReady Released=True/InstallSucceeded"), Ready),
        (release("Ready=False/SourceNotReady"), Deploying),
        (release("Ready=False/RollbackSucceeded Remediated=True/RollbackSucceeded"), Failed),
        (release("Ready=False/InstallFailed Stalled=True/RetriesExceeded"), Failed),
        (release("Stalled=True/MissingRollbackTarget"), Failed),
        (retrying("Ready=Unknown/Progressing Released=False/InstallFailed"), Failed),
        (retrying("Ready=False/DependencyNotReady Released=False/UpgradeFailed"), Failed),
    ] {
        assert_eq!(verdict(std::slice::from_ref(&object), None).state, expected, "{object}");
    }
}

#[test]
fn a_source_counts_when_it_has_or_owes_something_new() {
    let source = |conditions, observed: i64, revision: &str| {
        let status = json!({"observedGeneration": observed, "artifact": {"revision": revision}});
        object(&kinds::GIT_REPOSITORY, conditions, status)
    };
    for (source, expected) in [
        (source("Ready=True/Succeeded", 2, "1"), Ready),
        (source("Ready=True/Succeeded", 2, "2"), Deploying),
        (source("Ready=False/GitOperationFailed", 2, "1"), Ready),
        (source("Ready=False/GitOperationFailed", 1, "1"), Failed),
        (source("Stalled=True/URLInvalid", 2, "1"), Stalled),
    ] {
        let objects = [applied("Ready=True/Done"), source.clone()];
        assert_eq!(verdict(&objects, None).state, expected, "{source}");
    }
}

#[test]
fn a_chart_that_flux_cannot_find_is_a_failure() {
    let chart = json!({"spec": {"sourceRef": {"kind": "HelmRepository", "name": "a"}}});
    let invalid = "Ready=False/InvalidChartReference Stalled=True/InvalidChartReference";
    let waiting = with(release("Ready=False/SourceNotReady"), "spec", "chart", chart);
    let objects = [
        with(waiting, "status", "helmChart", "ns/a"),
        object(&kinds::HELM_REPOSITORY, "Ready=True/Succeeded", json!({})),
        object(&kinds::HELM_CHART, invalid, json!({})),
    ];
    assert_eq!(verdict(&objects, None).state, Failed);
}

#[test]
fn an_unhealthy_workload_is_not_ready_only_if_it_was_healthy_once() {
    for (conditions, progressing, earlier, expected) in [
        ("Ready=True/Done Healthy=True/Succeeded", "NewReplicaSetAvailable", Some(Ready), NotReady),
        ("Ready=True/Done Healthy=True/Succeeded", "ReplicaSetUpdated", None, NotReady),
        ("Ready=Unknown/Progressing", "NewReplicaSetAvailable", None, NotReady),
        ("Ready=True/Done", "ReplicaSetUpdated", None, Deploying),
        ("Ready=True/Done", "ProgressDeadlineExceeded", Some(Deploying), Failed),
    ] {
        let objects = [applied(conditions), short_deployment(progressing)];
        assert_eq!(verdict(&objects, earlier).state, expected, "{conditions} {progressing}");
    }
}

#[test]
fn the_cause_is_followed_through_a_dependency_to_a_pod() {
    let waiting =
        with(fresh("Ready=False/DependencyNotReady"), "spec", "dependsOn", json!([{"name": "b"}]));
    let first = with(applied("Ready=Unknown/Progressing"), "status", "lastAttemptedRevision", "2");
    let selector = json!({"matchLabels": {"app": "web"}});
    let deployment = with(short_deployment("ReplicaSetUpdated"), "spec", "selector", selector);
    let container =
        json!({"name": "c", "image": "gone:1", "state": {"waiting": {"reason": "ErrImagePull"}}});
    let pod = object(&kinds::POD, "", json!({"containerStatuses": [container]}));
    let pod = with(pod, "metadata", "labels", json!({"app": "web"}));
    let first = with(first, "metadata", "name", "b");
    let verdict = verdict(&[waiting, first, deployment.clone(), pod.clone()], None);
    assert_eq!(verdict.state, Deploying);
    let cause = verdict.finding.root_cause();
    assert!(cause.message.ends_with("cannot pull the image gone:1"), "{verdict:?}");
    assert_eq!(cause.chain.len(), 3);

    // Pods that were failing before explain a timeout, but not a new revision that does not build.
    for (conditions, root) in
        [("Ready=False/HealthCheckFailed", "Pod/"), ("Ready=False/BuildFailed", "Kustomization/")]
    {
        let failed = self::verdict(&[applied(conditions), deployment.clone(), pod.clone()], None);
        assert!(failed.finding.root_cause().object.starts_with(root), "{failed:?}");
    }
}

proptest! {
    #[test]
    fn a_routine_reconciliation_changes_no_state(
        earlier in prop::sample::select(vec![Ready, Deploying, NotReady, Failed, Stalled]),
        conditions in "Ready=(Unknown/Progressing|False/DependencyNotReady)",
    ) {
        prop_assert_eq!(verdict(&[applied(&conditions)], Some(earlier)).state, earlier);
    }

    #[test]
    fn nothing_is_ready_while_a_workload_is_short(
        conditions in "(Ready=(True|False|Unknown)/(Progressing|DependencyNotReady|Done) )?(Healthy=True/Succeeded)?",
        progressing in "(NewReplicaSetAvailable|ReplicaSetUpdated)",
        earlier in prop::option::of(prop::sample::select(vec![Ready, Deploying, NotReady, Unknown])),
        suspended: bool,
    ) {
        let objects = [with(applied(&conditions), "spec", "suspend", suspended), short_deployment(&progressing)];
        prop_assert_ne!(verdict(&objects, earlier).state, Ready);
    }
}
