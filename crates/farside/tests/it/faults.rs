//! Tests that have a sandbox to themselves.

use farside_api::{Kind, Object, ObjectRef, kinds};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::lab::{Case, eventually, succeeded, until};
use crate::manifests::*;
use crate::releases::revisions;

pub fn hub_process(case: &Case) -> Pid {
    let pid = std::fs::read_to_string(case.layout.logs("hub").join("farside.pid")).unwrap();
    Pid::from_raw(pid.parse().unwrap()).unwrap()
}

pub fn signal_hub(case: &Case, signal: Signal) {
    kill_process(hub_process(case), signal).unwrap();
}

/// Each one's folder in `/proc`.
fn children(parent: impl std::fmt::Display) -> Vec<std::path::PathBuf> {
    let line = format!("\nPPid:\t{parent}\n");
    let processes = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    processes
        .filter(|own| {
            std::fs::read_to_string(own.join("status")).is_ok_and(|state| state.contains(&line))
        })
        .collect()
}

pub fn hub_runs_a_program(layout: &farside_sandbox::Layout) -> bool {
    !children(std::fs::read_to_string(layout.logs("hub").join("farside.pid")).unwrap()).is_empty()
}

pub fn lease() -> ObjectRef {
    ObjectRef::new(Kind::new("coordination.k8s.io/v1", "Lease"), "farside-system", "farside-hub")
}

/// Waits until the hub has renewed its Lease `times` more times.
pub async fn renewals(case: &Case, times: usize) {
    for _ in 0..times {
        let before = case.hub.get(&lease()).await.unwrap().unwrap();
        until(&case.hub, &lease(), |now| now.is_some_and(|now| now.body != before.body)).await;
    }
}

/// What the hub has written, other than its Lease, by the API server's own account.
pub fn writes(case: &Case) -> Vec<String> {
    let log = std::fs::read_to_string(case.layout.logs("hub").join("writes.jsonl")).unwrap();
    let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    events
        .map(|event| event["requestURI"].to_string())
        .filter(|uri| !uri.contains("/leases/"))
        .collect()
}

/// A function of two healthy parts.
pub async fn deliver(case: &Case, spec: Value) -> [ObjectRef; 3] {
    case.commit(&[("a.yaml", deployment("a", json!({})))]).await;
    case.publish("1.0.0", &[("templates/b.yaml", deployment("b", json!({})))]).await;
    let parts = [
        kustomization(case.name, merged(json!({"wait": true}), spec.clone())),
        release(case.name, spec),
    ];
    let [applied, installed] =
        [case.apply(parts[0].clone()).await, case.apply(parts[1].clone()).await];
    let function = case.apply(function(case.name)).await;
    case.says(&function, "Ready", "").await;
    [function, applied, installed]
}

pub async fn withdraw(case: &Case, names: &[ObjectRef]) {
    // A function stays until its parts have gone.
    futures::future::join_all(names.iter().map(|name| case.delete(name))).await;
}

#[tokio::test]
async fn a_hub_killed_during_an_install_finishes_it() {
    let case = Case::alone("killed").await;
    let files = [
        ("templates/hook.yaml", job("first", Some("pre-install"), gated())),
        ("templates/web.yaml", deployment("web", json!({}))),
    ];
    case.publish("1.0.0", &files).await;
    let name = case.apply(release(case.name, json!({}))).await;
    let hook = until(&case.site, &case.at_site(kinds::JOB, "first"), |found| found.is_some()).await;
    assert_eq!(revisions(&case, "default"), ["pending-install"]);

    let orphans = children(hub_process(&case).as_raw_pid());
    assert!(!orphans.is_empty(), "helm runs");
    signal_hub(&case, Signal::KILL);
    eventually("no zombie is left", async || orphans.iter().all(|process| !process.exists())).await;
    until(&case.site, &hook.reference(), |found| {
        found.is_some_and(|found| found.uid() != hook.uid())
    })
    .await;
    case.open_gate().await;
    case.says(&name, "InstallSucceeded", "").await;
    assert_eq!(revisions(&case, "default").last().unwrap(), "deployed");

    // Killed again, with helm done and the engine waiting for health.
    case.site.delete(&case.at_site(kinds::CONFIG_MAP, "gate")).await.unwrap();
    case.publish("2.0.0", &[("templates/web.yaml", deployment("web", gated()))]).await;
    case.says(&name, "Progressing", "waiting for Deployment/killed/web").await;
    let made = revisions(&case, "default").len();
    signal_hub(&case, Signal::KILL);
    renewals(&case, 2).await;
    case.says(&name, "Progressing", "waiting for").await;
    case.open_gate().await;
    case.says(&name, "UpgradeSucceeded", "app@2.0.0").await;
    assert_eq!(revisions(&case, "default").len(), made);
    case.delete(&name).await;
}

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn a_settled_hub_writes_only_its_lease_even_across_a_restart() {
    let case = Case::alone("settled").await;
    let names = deliver(&case, json!({"interval": "1s", "timeout": "2m"})).await;
    for kind in [kinds::GIT_REPOSITORY, kinds::HELM_REPOSITORY] {
        case.change(&case.own(kind.clone()), json!({"interval": "1s"})).await;
        case.says(&case.own(kind), "Succeeded", "").await;
    }
    renewals(&case, 1).await;
    let (before, record) =
        (writes(&case), case.site.get(&case.at_site(kinds::DEPLOYMENT, "a")).await.unwrap());
    assert!(before.iter().any(|uri| uri.contains("nfdeployments/settled/status")));
    renewals(&case, 1).await;
    signal_hub(&case, Signal::KILL);
    renewals(&case, 2).await;
    assert_eq!(writes(&case)[before.len()..], [""; 0]);
    assert_eq!(case.site.get(&case.at_site(kinds::DEPLOYMENT, "a")).await.unwrap(), record);
    assert_eq!(revisions(&case, "default"), ["deployed"]);
    withdraw(&case, &names).await;
    withdraw(&case, &[case.own(kinds::GIT_REPOSITORY), case.own(kinds::HELM_REPOSITORY)]).await;
}

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn a_site_that_is_down_is_unknown_and_recovers() {
    let case = Case::alone("outage").await;
    let names = deliver(&case, json!({})).await;
    let [function, applied, installed] = &names;
    farside_sandbox::set_power(case.layout, "site-1", false).await.unwrap();
    case.says(function, "Unknown", "nothing is known since 20").await;
    case.says(&ObjectRef::new(kinds::SITE, "default", "site-1"), "Unknown", "").await;
    let status = case.farside("status");
    assert!(status.contains("site-1   Unknown") && status.contains("unreachable"), "{status}");
    case.commit(&[("c.yaml", config_map("c", "1"))]).await;
    case.publish("2.0.0", &[("templates/d.yaml", config_map("d", "1"))]).await;
    for name in [applied, installed] {
        case.says(name, "ClusterUnreachable", "site-1-kubeconfig is unreachable").await;
    }

    farside_sandbox::set_power(case.layout, "site-1", true).await.unwrap();
    case.says(function, "Ready", "").await;
    assert!(
        case.site_has(kinds::CONFIG_MAP, "c").await && case.site_has(kinds::CONFIG_MAP, "d").await
    );
    withdraw(&case, &names).await;
}

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn readers_say_unknown_once_the_lease_has_lapsed() {
    let case = Case::alone("lapsed").await;
    let names = deliver(&case, json!({})).await;
    let shown = || succeeded(case.run("hub", "farside nf status lapsed"));
    signal_hub(&case, Signal::STOP);
    let long_ago = json!({"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}});
    case.hub.merge(&lease(), &long_ago).await.unwrap();
    let while_stopped = shown();
    signal_hub(&case, Signal::CONT);
    assert!(
        while_stopped.contains("Unknown")
            && while_stopped.contains("2020-01-01T00:00:00Z); it last said Ready"),
        "{while_stopped}"
    );
    eventually("the hub renews its Lease", async || shown().contains("applied and healthy")).await;
    withdraw(&case, &names).await;
}

#[tokio::test]
async fn the_engine_gives_way_to_flux() {
    let case = Case::alone("gives-way").await;
    let flux = case.apply(flux_controller()).await;
    let log = || std::fs::read_to_string(case.layout.logs("hub").join("farside.log")).unwrap();
    eventually("the engine goes off", async || log().contains("the engine is off")).await;
    case.commit(&[("a.yaml", config_map("a", "1"))]).await;
    let applied = case.apply(kustomization(case.name, json!({}))).await;
    let function = case.apply(function(case.name)).await;
    case.says(&function, "Deploying", "not picked up").await;
    renewals(&case, 1).await;
    let untouched = case.hub.get(&case.own(kinds::GIT_REPOSITORY)).await.unwrap();
    assert_eq!(untouched.as_ref().map(Object::conditions).unwrap().iter().len(), 0);

    case.delete(&flux).await;
    case.says(&function, "Ready", "").await;
    withdraw(&case, &[function, applied]).await;
}

#[tokio::test]
async fn a_wait_for_health_holds_no_helm() {
    let case = Case::alone("no-helm").await;
    case.publish("1.0.0", &[("templates/web.yaml", deployment("web", gated()))]).await;
    let name = case.apply(release(case.name, json!({}))).await;
    case.says(&name, "Progressing", "waiting for Deployment/no-helm/web").await;
    assert!(!hub_runs_a_program(case.layout));
    case.delete(&name).await;
}
