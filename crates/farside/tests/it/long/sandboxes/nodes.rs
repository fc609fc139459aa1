//! A node's life after its first day.

use std::time::Duration;

use farside_api::site::{RegistrationSpec, RegistrationStatus, Stage};
use farside_api::{ObjectRef, kinds};
use farside_link::NodeKey;
use farside_sandbox::{set_link, set_power};
use jiff::{SignedDuration, Timestamp};
use rustix::process::{Signal, kill_process};
use serde_json::json;

use crate::faults::{deliver, withdraw};
use crate::harness::{Case, eventually, failed, succeeded, until};

pub fn site() -> ObjectRef {
    ObjectRef::new(kinds::SITE, "default", "site-1")
}

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn a_registration_holds_the_facts_and_the_outcome() {
    let case = Case::new("facts").await;
    let registration = case
        .hub
        .list(&kinds::REGISTRATION, "default", "farside.dev/site=site-1")
        .await
        .unwrap()
        .remove(0);
    let registration = case.wait_for_ready(&registration.object_ref(), "Ready", "").await;
    let facts = registration.spec::<RegistrationSpec>().unwrap().facts;
    let status = registration.status::<RegistrationStatus>().unwrap();
    assert_eq!(json!(facts.interfaces), json!([{"name": "eth0", "mac": "02:00:00:00:00:01"}]));
    assert!(
        facts.address == Some([10, 99, 0, 11].into())
            && facts.cpus > 0
            && facts.memory_bytes > 1 << 28
    );
    assert_ne!(
        facts.agent_digest.unwrap(),
        farside_artifacts::digest_of(crate::harness::FARSIDE.as_ref()).unwrap().0
    );
    assert_eq!(
        status.progress.unwrap().stages.iter().map(|passed| passed.stage).collect::<Vec<_>>(),
        Stage::ALL
    );
    assert!(status.clock_offset_seconds.is_some());
    assert!(
        case.site
            .get(&ObjectRef::new(kinds::CONFIG_MAP, "sandbox", "note"))
            .await
            .unwrap()
            .is_some()
    );
    assert!(case.farside("site show site-1").contains("Control   10.99.0.11"));
    assert!(
        failed(case.run("hub", "farside site remove-node site-1 node-1"))
            .contains("only control node")
    );
}

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn a_cut_off_site_is_unknown_survives_a_reboot_and_returns() {
    let case = Case::alone("cut-off").await;
    let names = deliver(&case, json!({})).await;
    set_link(case.layout, "site-1", farside_sandbox::Link::Off).unwrap();
    assert!(
        case.wait_for_ready(&site(), "Unknown", "nothing is known since 20")
            .await
            .at("/status/lastContact")
            .is_some()
    );
    case.wait_for_ready(&names[0], "Unknown", "site-1 has no tunnel to the hub").await;
    assert!(case.farside("site list").contains("s ago)"));

    set_power(case.layout, "site-1", false).await.unwrap();
    set_power(case.layout, "site-1", true).await.unwrap();
    let pods = || {
        let inside = case.layout.inside("site-1", "node-1").ok()?;
        let commands = std::fs::read_dir(inside.join("proc"))
            .ok()?
            .flatten()
            .filter_map(|p| std::fs::read(p.path().join("cmdline")).ok());
        Some(commands.filter(|command| command.starts_with(b"sleep\0")).count())
    };
    // Each of the two pods has a pause container too.
    eventually("its pods run again with no hub", async || pods() >= Some(4)).await;

    set_link(case.layout, "site-1", farside_sandbox::Link::On).unwrap();
    assert_eq!(case.wait_for_ready(&site(), "Ready", "").await.at("/status/lastContact"), None);
    case.wait_for_ready(&names[0], "Ready", "").await;
    withdraw(&case, &names).await;
}

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn what_dies_is_restarted_alone_and_certificates_renew() {
    let case = Case::alone("restarts").await;
    let others = || {
        ["etcd", "kube-apiserver", "containerd", "kubelet", "coredns"]
            .map(|program| case.process("node-1", program).unwrap())
    };
    let restart = async |program| {
        let old = case.process("node-1", program).unwrap();
        kill_process(old, Signal::KILL).unwrap();
        eventually("it is restarted", async || {
            case.process("node-1", program).is_some_and(|new| new != old)
        })
        .await;
    };
    let before = others();
    let state = case.layout.state("site-1/node-1");
    restart("kube-proxy").await;

    let authority = farside_fleet::authority(&case.hub).await.unwrap();
    let key = NodeKey::from_pem(&std::fs::read_to_string(state.join("node.key")).unwrap()).unwrap();
    // One that is nearly spent, then one that ran out while the node was off.
    for age in [9, 11] {
        let old = authority
            .issue(
                &key.public_key(),
                Timestamp::now() - SignedDuration::from_hours(age),
                Duration::from_secs(36_000),
            )
            .unwrap();
        std::fs::write(state.join("node.crt"), &old).unwrap();
        restart("agent").await;
        eventually("it is renewed", async || {
            std::fs::read_to_string(state.join("node.crt")).unwrap() != old
        })
        .await;
        eventually("the site answers", async || case.site.readiness().await.is_ok()).await;
    }
    until(&case.hub, &site(), |found| found.unwrap().conditions().is_true("Ready")).await;
    succeeded(case.run("site-1", "kubectl get nodes"));
    assert_eq!(others(), before);
}
