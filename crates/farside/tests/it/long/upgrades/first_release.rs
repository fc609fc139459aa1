//! A site that the first release built, and this build takes over.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use farside_api::{ObjectRef, kinds};
use serde_json::json;

use crate::harness::{Case, DedicatedSandbox, FARSIDE, eventually, succeeded};
use crate::manifests::object;

const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];
/// One that the first release does not give etcd.
const FLAG: &str = "--snapshot-count";

/// Whether each node's etcd has the flag. One that does not run is left out.
fn etcds(case: &Case) -> Vec<bool> {
    let has_flag = |node: &&str| {
        let pid = case.process(node, "etcd")?.as_raw_pid();
        Some(std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?.contains(FLAG))
    };
    NODES.iter().filter_map(has_flag).collect()
}

/// Writes to the site's API all through a command, and gives how many writes there were, and each failure.
async fn write_through(case: &Case, line: &str) -> (usize, Vec<String>) {
    let mut writes = 0;
    let mut failures = Vec::new();
    let write = async {
        loop {
            let map = case
                .at_site(kinds::CONFIG_MAP, "written")
                .manifest(json!({"data": {"key": writes.to_string()}}));
            failures
                .extend(case.site.apply("test", &map).await.err().map(|error| error.to_string()));
            writes += 1;
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    let watch = async {
        loop {
            assert!(etcds(case).len() >= 2, "two members of etcd are down");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let line = format!("farside site {line} --wait --timeout 15m");
    tokio::select! {
        output = case.run_async("hub", &line) => drop(succeeded(output)),
        _ = async { tokio::join!(write, watch) } => {}
    }
    (writes, failures)
}

async fn pods(case: &Case) -> BTreeMap<String, Option<i64>> {
    let all = case.site.list(&kinds::POD, case.name, "").await.unwrap();
    all.iter()
        .map(|pod| (pod.uid().into(), pod.integer("/status/containerStatuses/0/restartCount")))
        .collect()
}

#[tokio::test]
#[ignore = "long; .ci/upgrades runs it"]
async fn three_nodes_take_a_new_etcd_flag_one_at_a_time() {
    let released = std::env::var_os("FARSIDE_RELEASED")
        .expect("FARSIDE_RELEASED must name the binary of the first release");
    let sandbox = DedicatedSandbox::folder("released").await;
    // The sandbox starts its hub again from this path.
    let binary = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("released-farside");
    let _ = std::fs::remove_file(&binary);
    std::fs::copy(released, &binary).unwrap();
    succeeded(
        Command::new(&binary)
            .args(["sandbox", "up", "--sites=1", "--nodes=3", "--dir"])
            .arg(sandbox.layout.root())
            .output()
            .unwrap(),
    );
    let case = Case::on(sandbox.layout, "released", None).await;
    case.change(&crate::fleet::site("site-1"), json!({"variables": {"word": "one"}})).await;
    case.apply(object(
        &kinds::SECRET,
        case.name,
        json!({"stringData": {"overrides.yaml": "- values: {a: 1}"}}),
    ))
    .await;
    let template = json!({"values": {"word": "${word}"}, "overridesFrom": case.name});
    let set = case.apply(case.app_set(json!({"selector": {}, "template": template}))).await;
    case.wait_for_ready(&set, "RolledOut", "1 of 1").await;
    let before = pods(&case).await;
    assert_eq!((etcds(&case), before.len()), (vec![false; 3], 1));

    std::fs::remove_file(&binary).unwrap();
    std::fs::copy(FARSIDE, &binary).unwrap();
    crate::faults::signal_hub(&case, rustix::process::Signal::TERM);
    let app = ObjectRef::new(kinds::APP, "default", "released.site-1");
    let adopted = |app: Option<&farside_api::Object>| {
        app.unwrap().annotation(farside_api::app_set::APPLIED_INPUTS).is_some()
    };
    crate::harness::until(&case.hub, &app, adopted).await;
    eventually("the site answers", async || case.site.readiness().await.is_ok()).await;

    case.write("next-agent", std::fs::read(FARSIDE).unwrap());
    case.push("next", "--agent next-agent");
    let (writes, failures) = write_through(&case, "upgrade site-1 --to next").await;
    eprintln!("{} of {writes} writes failed", failures.len());
    assert!(writes > 20 && failures.is_empty(), "{failures:?}");
    assert_eq!(etcds(&case), [true; 3]);

    // The old agent kills what it configures otherwise, so only the quorum can be kept.
    write_through(&case, "rollback site-1").await;
    assert_eq!(etcds(&case), [false; 3]);
    assert_eq!(pods(&case).await, before);
    assert_eq!(case.wait_for_ready(&app, "Applied", "").await.integer("/status/revision"), Some(1));
    assert_eq!(
        case.hub
            .list(&kinds::ROLLOUT, "default", "")
            .await
            .unwrap()
            .iter()
            .filter(|rollout| rollout.at("/spec/appSet").is_some())
            .count(),
        1
    );
}
