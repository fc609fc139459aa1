//! Who may take the hub's Lease and when, and what a hub that has lost it may still do.

use std::path::Path;
use std::process::Command;

use farside_api::{ObjectRef, kinds};
use farside_cluster::lease::{LeaderRole, Leadership};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Child;

use crate::bare::{Bare, signal};
use crate::faults::lease;
use crate::formats::{LATER_CRD, make_a_crd_later};
use crate::harness::{Case, FARSIDE, TIMEOUT, eventually, free_port, logged, until};
use crate::manifests::*;
use crate::telemetry::rig::client;

pub async fn wake(hub: &mut Child, log: &Path) {
    signal(hub, Signal::CONT);
    assert!(!hub.wait().await.unwrap().success());
    logged(log, "lost the Lease").await;
}

/// Freezes a hub past its Lease while an install waits for a hook on the hub's own cluster. Then
/// wakes it. With `hook_ends` there are objects to make; otherwise there is a failure to record.
pub async fn freeze_in_an_install(
    case: &Case,
    more: &[Value],
    extra: Value,
    hook_ends: bool,
) -> Bare {
    let bare = Bare::start(&format!("{}-hub", case.name)).await;
    let repository = format!("charts/{}", case.name);
    let files = [
        ("templates/hook.yaml", job("first", Some("pre-install"), json!({}))),
        ("templates/a.yaml", config_map("a", "1")),
    ];
    case.origin.publish_chart(&repository, &chart("1.0.0", &files)).unwrap();
    let (mut hub, log) = bare.start_hub("--trusted-namespace default");
    logged(&log, "the engine is on").await;
    let source = json!({"spec": {"url": case.origin.url(&repository), "interval": "1h"}});
    let spec = json!({"kubeConfig": null, "targetNamespace": "default", "timeout": "20s"});
    let parts = [
        object(&kinds::HELM_REPOSITORY, case.name, source),
        merged(release(case.name, spec), extra),
    ];
    for manifest in more.iter().cloned().chain(parts) {
        bare.put_in_default(manifest).await;
    }
    let hook = ObjectRef::new(kinds::JOB, "default", "first");
    until(&bare.cluster, &hook, |found| found.is_some()).await;
    signal(&hub, Signal::STOP);
    if hook_ends {
        bare.finish_job(&hook).await;
    }
    Leadership::acquire(&bare.cluster, LeaderRole::Hub, "test").await.unwrap();
    wake(&mut hub, &log).await;
    bare
}

#[tokio::test]
async fn a_lease_that_changed_unseen_is_released_only_by_its_holder() {
    let bare = Bare::start("release").await;
    for (holder, left) in [("first", None), ("second", Some("second"))] {
        let first = Leadership::acquire(&bare.cluster, LeaderRole::Hub, "first").await.unwrap();
        let spec = json!({"holderIdentity": holder, "renewTime": "2020-01-01T00:00:00.000000Z"});
        bare.cluster.merge_patch(&lease(), &json!({"spec": spec})).await.unwrap();
        first.release().await.unwrap();
        let found = bare.cluster.get(&lease()).await.unwrap().unwrap();
        assert_eq!(found.text("/spec/holderIdentity"), left);
    }
}

#[tokio::test]
async fn a_restart_takes_the_lease_at_once_only_under_the_same_kernel() {
    let bare = Bare::start("boot-id").await;
    for _ in 0..2 {
        let (mut hub, log) = bare.start_hub("--engine off");
        assert!(!logged(&log, "holding the Lease").await.contains("waiting for the Lease"));
        hub.kill().await.unwrap();
    }
    // A clone of this machine has its name and its folder, and may run while it does.
    std::fs::write(bare.folder.join("boot-id"), "another").unwrap();
    let script = r#"mount --bind boot-id /proc/sys/kernel/random/boot_id && exec "$0" hub --state-dir hub --engine off --sites-listen 127.0.0.1:0 --proxy-listen 127.0.0.1:0"#;
    let mut clone = Command::new("unshare");
    let log = bare.folder.join("log/clone.log");
    clone.args(["--user", "--map-root-user", "--mount", "sh", "-c", script, FARSIDE]);
    clone.env("KUBECONFIG", "kubeconfig").current_dir(&bare.folder);
    clone.stderr(std::fs::File::create(&log).unwrap());
    let _clone = tokio::process::Command::from(clone).kill_on_drop(true).spawn().unwrap();
    assert!(!logged(&log, " the Lease").await.contains("holding the Lease"));
}

#[tokio::test]
async fn a_standby_does_not_lead_over_a_crd_that_a_later_one_wrote_meanwhile() {
    let bare = Bare::start("standby").await;
    let health = free_port();
    let leader = Leadership::acquire(&bare.cluster, LeaderRole::Hub, "test").await.unwrap();
    let (mut standby, log) = bare.start_hub(&format!(
        "--engine off --store file://{} --peers-listen 127.0.0.1:0 --sites-address 127.0.0.1:1 --proxy-address 127.0.0.1:2 --health-port {health}",
        bare.folder.display()
    ));
    eventually("the standby serves", async || {
        let answer = client().get(format!("http://127.0.0.1:{health}/readyz")).send().await;
        answer.is_ok_and(|answer| answer.status().is_success())
    })
    .await;
    make_a_crd_later(&bare).await;
    leader.release().await.unwrap();
    let ended = tokio::time::timeout(TIMEOUT, standby.wait()).await.unwrap();
    assert_eq!(ended.unwrap().code(), Some(1));
    crate::apps::assert_contains(&logged(&log, "holding the Lease").await, &LATER_CRD);
}
