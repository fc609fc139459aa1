//! Who may take the hub's Lease and when, and what a hub that has lost it may still do.

use std::path::Path;
use std::process::Command;

use farside_api::{ObjectRef, kinds};
use farside_cluster::lease::{Leadership, Seat};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Child;

use crate::bare::{Bare, signal};
use crate::faults::lease;
use crate::fleet::site;
use crate::formats::{LATER_CRD, make_a_crd_later};
use crate::lab::{Case, FARSIDE, PATIENCE, eventually, free_port, logged, until};
use crate::manifests::*;
use crate::telemetry::rig::client;

async fn wake(hub: &mut Child, log: &Path) {
    signal(hub, Signal::CONT);
    assert!(!hub.wait().await.unwrap().success());
    logged(log, "lost the Lease").await;
}

/// Freezes a hub past its Lease, and not its helm, which waits for a hook on the hub's own cluster.
/// Then wakes it. `hook_ends` gives helm its objects to make; otherwise it has a failure to record.
pub async fn freeze_in_an_install(
    case: &Case,
    more: &[Value],
    own: Value,
    hook_ends: bool,
) -> Bare {
    let (bare, repository) =
        (Bare::start(&format!("{}-hub", case.name)).await, format!("charts/{}", case.name));
    let files = [
        ("templates/hook.yaml", job("first", Some("pre-install"), json!({}))),
        ("templates/a.yaml", config_map("a", "1")),
    ];
    case.origin.publish_chart(&repository, &chart("1.0.0", &files)).unwrap();
    let (mut hub, log) = bare.start_hub("--trusted-namespace default");
    logged(&log, "the engine is on").await;
    let source = json!({"spec": {"url": case.origin.url(&repository), "interval": "1h"}});
    let spec = json!({"kubeConfig": null, "targetNamespace": "default", "timeout": "20s"});
    let parts =
        [object(&kinds::HELM_REPOSITORY, case.name, source), merged(release(case.name, spec), own)];
    for manifest in more.iter().cloned().chain(parts) {
        bare.put_in_default(manifest).await;
    }
    let hook = ObjectRef::new(kinds::JOB, "default", "first");
    until(&bare.cluster, &hook, |found| found.is_some()).await;
    signal(&hub, Signal::STOP);
    if hook_ends {
        bare.finish_job(&hook).await;
    }
    Leadership::acquire(&bare.cluster, Seat::Hub, "test").await.unwrap();
    wake(&mut hub, &log).await;
    bare
}

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn the_helm_of_a_frozen_leader_writes_nothing_more() {
    for (name, hook_ends) in [("frozen-hook-ends", true), ("frozen-hook-hangs", false)] {
        let bare = freeze_in_an_install(&Case::alone(name).await, &[], json!({}), hook_ends).await;
        let records = bare.cluster.list(&kinds::SECRET, "default", "owner=helm").await.unwrap();
        let states = Vec::from_iter(records.iter().map(|record| record.label("status")));
        assert_eq!(states, [Some("pending-install")], "{name}");
        let made = bare.cluster.get(&ObjectRef::new(kinds::CONFIG_MAP, "default", "a")).await;
        assert_eq!(made.unwrap(), None, "{name}");
    }
}

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn a_leader_that_was_frozen_past_its_lease_writes_nothing_more() {
    let bare = Bare::start("frozen").await;
    let (mut hub, log) = bare.start_hub("--engine off");
    let add = async |name: &str| {
        bare.cluster
            .apply("test", &site(name).manifest(json!({"spec": {}})))
            .await
            .unwrap()
            .reference()
    };
    logged(&log, "the engine is off").await;
    until(&bare.cluster, &add("before").await, |own| {
        own.is_some_and(|own| own.at("/status/state").is_some())
    })
    .await;
    signal(&hub, Signal::STOP);
    let _successor = Leadership::acquire(&bare.cluster, Seat::Hub, "test").await.unwrap();
    for number in 0..50 {
        add(&format!("after-{number}")).await;
    }
    let written = async || {
        let mut all = Vec::new();
        for kind in [kinds::SITE, kinds::SECRET, kinds::WORKLOAD_CLUSTER, kinds::EVENT] {
            let listed = bare.cluster.list(&kind, "default", "").await.unwrap();
            all.extend(listed.iter().map(|own| (own.reference(), own.version())));
        }
        all.into_iter().collect::<std::collections::BTreeMap<ObjectRef, _>>()
    };
    let before = written().await;
    wake(&mut hub, &log).await;
    assert_eq!(written().await, before);
}

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn a_deleted_lease_is_not_taken_while_its_holder_may_still_act() {
    let bare = Bare::start("deleted-lease").await;
    let mut first = Leadership::acquire(&bare.cluster, Seat::Hub, "first").await.unwrap();
    let (_second, log) = bare.start_hub("--engine off");
    logged(&log, "waiting for the Lease").await;
    bare.cluster.delete(&lease()).await.unwrap();
    assert!(first.hold().await.to_string().contains("deleted"));
    assert!(!std::fs::read_to_string(&log).unwrap().contains("holding the Lease"));
    logged(&log, "holding the Lease").await;
}

#[tokio::test]
async fn a_lease_that_changed_unseen_is_released_only_by_its_holder() {
    let bare = Bare::start("release").await;
    for (holder, left) in [("first", None), ("second", Some("second"))] {
        let first = Leadership::acquire(&bare.cluster, Seat::Hub, "first").await.unwrap();
        let spec = json!({"holderIdentity": holder, "renewTime": "2020-01-01T00:00:00.000000Z"});
        bare.cluster.merge(&lease(), &json!({"spec": spec})).await.unwrap();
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
    let (mut clone, log) = (Command::new("unshare"), bare.folder.join("log/clone.log"));
    clone.args(["--user", "--map-root-user", "--mount", "sh", "-c", script, FARSIDE]);
    clone.env("KUBECONFIG", "kubeconfig").current_dir(&bare.folder);
    clone.stderr(std::fs::File::create(&log).unwrap());
    let _clone = tokio::process::Command::from(clone).kill_on_drop(true).spawn().unwrap();
    assert!(!logged(&log, " the Lease").await.contains("holding the Lease"));
}

#[tokio::test]
async fn a_standby_does_not_lead_over_a_crd_that_a_later_one_wrote_meanwhile() {
    let (bare, health) = (Bare::start("standby").await, free_port());
    let leader = Leadership::acquire(&bare.cluster, Seat::Hub, "test").await.unwrap();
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
    let ended = tokio::time::timeout(PATIENCE, standby.wait()).await.unwrap();
    assert_eq!(ended.unwrap().code(), Some(1));
    crate::apps::holds(&logged(&log, "holding the Lease").await, &LATER_CRD);
}
