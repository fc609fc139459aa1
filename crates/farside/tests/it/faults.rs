//! Tests that have a sandbox to themselves.

use farside_api::{Kind, Object, ObjectRef, kinds};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{Case, eventually, until};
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
        .filter(|process| {
            std::fs::read_to_string(process.join("status")).is_ok_and(|state| state.contains(&line))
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
    case.wait_for_ready(&function, "Ready", "").await;
    [function, applied, installed]
}

pub async fn withdraw(case: &Case, names: &[ObjectRef]) {
    // A function stays until its parts have gone.
    futures::future::join_all(names.iter().map(|name| case.delete(name))).await;
}

#[tokio::test]
async fn a_killed_hub_finishes_an_install_an_upgrade_and_an_uninstall() {
    let case = Case::alone("killed").await;
    let files = [
        ("templates/hook.yaml", job("first", Some("pre-install"), gated())),
        ("templates/web.yaml", deployment("web", json!({}))),
    ];
    case.publish("1.0.0", &files).await;
    let name = case.apply(release(case.name, json!({}))).await;
    let hook = until(&case.site, &case.at_site(kinds::JOB, "first"), |found| found.is_some()).await;
    assert_eq!(revisions(&case, "default"), ["pending-install"]);

    signal_hub(&case, Signal::KILL);
    until(&case.site, &hook.object_ref(), |found| {
        found.is_some_and(|found| found.uid() != hook.uid())
    })
    .await;
    case.open_gate().await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    assert_eq!(revisions(&case, "default").last().unwrap(), "deployed");

    // Killed again, with the objects applied and the engine waiting for health.
    case.site.delete(&case.at_site(kinds::CONFIG_MAP, "gate")).await.unwrap();
    let files = [
        ("templates/hook.yaml", job("last", Some("pre-delete"), gated())),
        ("templates/web.yaml", deployment("web", gated())),
    ];
    case.publish("2.0.0", &files).await;
    case.wait_for_ready(&name, "Progressing", "waiting for Deployment/killed/web").await;
    let made = revisions(&case, "default").len();
    signal_hub(&case, Signal::KILL);
    renewals(&case, 2).await;
    case.wait_for_ready(&name, "Progressing", "waiting for").await;
    case.open_gate().await;
    case.wait_for_ready(&name, "UpgradeSucceeded", "app@2.0.0").await;
    assert_eq!(revisions(&case, "default").len(), made);

    // And a third time, while helm waits for a hook of the uninstall.
    case.site.delete(&case.at_site(kinds::CONFIG_MAP, "gate")).await.unwrap();
    case.hub.delete(&name).await.unwrap();
    until(&case.site, &case.at_site(kinds::JOB, "last"), |found| found.is_some()).await;
    let orphans = children(hub_process(&case).as_raw_pid());
    assert!(!orphans.is_empty(), "helm runs");
    signal_hub(&case, Signal::KILL);
    eventually("no zombie is left", async || orphans.iter().all(|process| !process.exists())).await;
    case.open_gate().await;
    until(&case.hub, &name, |found| found.is_none()).await;
    assert!(!case.site_has(kinds::DEPLOYMENT, "web").await);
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
    case.wait_for_ready(&function, "Deploying", "not fetched yet (GitRepository/").await;
    renewals(&case, 1).await;
    let untouched = case.hub.get(&case.object_ref(kinds::GIT_REPOSITORY)).await.unwrap();
    assert_eq!(untouched.as_ref().map(Object::conditions).unwrap().iter().len(), 0);

    case.delete(&flux).await;
    case.wait_for_ready(&function, "Ready", "").await;
    withdraw(&case, &[function, applied]).await;
}

#[tokio::test]
async fn a_wait_for_health_holds_no_helm() {
    let case = Case::alone("no-helm").await;
    case.publish("1.0.0", &[("templates/web.yaml", deployment("web", gated()))]).await;
    let name = case.apply(release(case.name, json!({}))).await;
    case.wait_for_ready(&name, "Progressing", "waiting for Deployment/no-helm/web").await;
    assert!(!hub_runs_a_program(case.layout));
    case.delete(&name).await;
}
