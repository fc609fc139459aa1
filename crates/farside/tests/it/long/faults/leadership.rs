//! A leader that has lost its Lease writes nothing.

use farside_api::{ObjectRef, kinds};
use farside_cluster::lease::{LeaderRole, Leadership};
use rustix::process::Signal;
use serde_json::json;

use crate::bare::{Bare, signal};
use crate::faults::lease;
use crate::fleet::site;
use crate::harness::{Case, logged, until};
use crate::leadership::{freeze_in_an_install, wake};

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn the_install_of_a_frozen_leader_writes_nothing_more() {
    // A client-side apply is helm's, which runs on while the hub is frozen.
    for (name, server_side, hook_ends) in [
        ("frozen-engine", true, true),
        ("frozen-hook-ends", false, true),
        ("frozen-hook-hangs", false, false),
    ] {
        let mode = json!({"spec": {"install": {"serverSideApply": server_side}}});
        let bare = freeze_in_an_install(&Case::alone(name).await, &[], mode, hook_ends).await;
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
            .object_ref()
    };
    logged(&log, "the engine is off").await;
    until(&bare.cluster, &add("before").await, |target| {
        target.is_some_and(|target| target.at("/status/state").is_some())
    })
    .await;
    signal(&hub, Signal::STOP);
    let _successor = Leadership::acquire(&bare.cluster, LeaderRole::Hub, "test").await.unwrap();
    for number in 0..50 {
        add(&format!("after-{number}")).await;
    }
    let written = async || {
        let mut all = Vec::new();
        for kind in [kinds::SITE, kinds::SECRET, kinds::WORKLOAD_CLUSTER, kinds::EVENT] {
            let listed = bare.cluster.list(&kind, "default", "").await.unwrap();
            all.extend(
                listed.iter().map(|object| (object.object_ref(), object.resource_version())),
            );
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
    let mut first = Leadership::acquire(&bare.cluster, LeaderRole::Hub, "first").await.unwrap();
    let (_second, log) = bare.start_hub("--engine off");
    logged(&log, "waiting for the Lease").await;
    bare.cluster.delete(&lease()).await.unwrap();
    assert!(first.keep_renewing().await.to_string().contains("deleted"));
    assert!(!std::fs::read_to_string(&log).unwrap().contains("holding the Lease"));
    logged(&log, "holding the Lease").await;
}
