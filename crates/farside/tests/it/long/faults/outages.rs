//! A site or the hub goes down, and comes back.

use farside_api::{ObjectRef, kinds};
use rustix::process::Signal;
use serde_json::json;

use crate::faults::{deliver, lease, renewals, signal_hub, withdraw, writes};
use crate::harness::{Case, eventually, succeeded};
use crate::manifests::*;
use crate::releases::revisions;

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn a_settled_hub_writes_only_its_lease_even_across_a_restart() {
    let case = Case::alone("settled").await;
    let names = deliver(&case, json!({"interval": "1s", "timeout": "2m"})).await;
    for kind in [kinds::GIT_REPOSITORY, kinds::HELM_REPOSITORY] {
        case.change(&case.object_ref(kind.clone()), json!({"interval": "1s"})).await;
        case.wait_for_ready(&case.object_ref(kind), "Succeeded", "").await;
    }
    renewals(&case, 1).await;
    let before = writes(&case);
    let record = case.site.get(&case.at_site(kinds::DEPLOYMENT, "a")).await.unwrap();
    assert!(before.iter().any(|uri| uri.contains("nfdeployments/settled/status")));
    renewals(&case, 1).await;
    signal_hub(&case, Signal::KILL);
    renewals(&case, 2).await;
    assert_eq!(writes(&case)[before.len()..], [""; 0]);
    assert_eq!(case.site.get(&case.at_site(kinds::DEPLOYMENT, "a")).await.unwrap(), record);
    assert_eq!(revisions(&case, "default"), ["deployed"]);
    withdraw(&case, &names).await;
    withdraw(
        &case,
        &[case.object_ref(kinds::GIT_REPOSITORY), case.object_ref(kinds::HELM_REPOSITORY)],
    )
    .await;
}

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn a_site_that_is_down_is_unknown_and_recovers() {
    let case = Case::alone("outage").await;
    let names = deliver(&case, json!({})).await;
    let [function, applied, installed] = &names;
    farside_sandbox::set_power(case.layout, "site-1", false).await.unwrap();
    case.wait_for_ready(function, "Unknown", "nothing is known since 20").await;
    case.wait_for_ready(&ObjectRef::new(kinds::SITE, "default", "site-1"), "Unknown", "").await;
    let status = case.farside("status");
    assert!(status.contains("site-1   Unknown") && status.contains("unreachable"), "{status}");
    case.commit(&[("c.yaml", config_map("c", "1"))]).await;
    case.publish("2.0.0", &[("templates/d.yaml", config_map("d", "1"))]).await;
    for name in [applied, installed] {
        case.wait_for_ready(name, "ClusterUnreachable", "site-1-kubeconfig is unreachable").await;
    }

    farside_sandbox::set_power(case.layout, "site-1", true).await.unwrap();
    case.wait_for_ready(installed, "UpgradeSucceeded", "app@2.0.0").await;
    case.wait_for_ready(function, "Ready", "").await;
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
    case.hub.merge_patch(&lease(), &long_ago).await.unwrap();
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
