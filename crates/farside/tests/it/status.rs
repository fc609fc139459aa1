use farside_api::kinds;
use serde_json::{Value, json};

use crate::lab::{Case, succeeded};
use crate::manifests::*;

#[tokio::test]
async fn the_cause_comes_from_the_site_while_a_release_waits() {
    let case = Case::new("causes").await;
    let name = case.apply(function(case.name)).await;
    case.says(&name, "Unknown", "matches no").await;
    let never_ready = json!({"exec": {"command": ["false"]}});
    case.apply(release(case.name, json!({}))).await;
    for (version, template, cause) in [
        (
            "1.0.0",
            deployment("web", unpullable()),
            "cannot pull the image localhost/never-pushed:1",
        ),
        (
            "2.0.0",
            deployment("web", json!({"command": ["false"], "readinessProbe": never_ready})),
            "exiting with code 1",
        ),
        (
            "3.0.0",
            deployment("big", json!({"resources": {"requests": {"cpu": "4000"}}})),
            "Insufficient cpu",
        ),
    ] {
        case.publish(version, &[("templates/a.yaml", template)]).await;
        case.says(&name, "Deploying", cause).await;
        let why = succeeded(case.run("hub", "farside why nfdeployment/causes"));
        assert!(why.contains(cause) && why.contains("Pod/causes/"), "{why}");
    }
}

#[tokio::test]
async fn a_hook_that_cannot_run_is_named_and_does_not_block_deletion() {
    let case = Case::new("stuck-hook").await;
    case.publish(
        "1.0.0",
        &[("templates/job.yaml", job("first", Some("pre-install"), unpullable()))],
    )
    .await;
    let release = case.apply(release(case.name, json!({"timeout": "1h"}))).await;
    case.says(&case.apply(function(case.name)).await, "Deploying", "cannot pull").await;
    case.delete(&release).await;
}

#[tokio::test]
async fn status_gives_the_topology_and_follows_live_health() {
    let case = Case::new("live").await;
    case.publish("1.0.0", &[("templates/a.yaml", deployment("web", gated()))]).await;
    case.open_gate().await;
    case.apply(release(case.name, json!({}))).await;
    let name = case.apply(function(case.name)).await;
    let status = case.says(&name, "Ready", "HelmRelease/default/live").await.body["status"].take();
    let topology = ["nfoNfDeploymentStatus", "deployedCluster", "deployedNamespace"]
        .map(|field| &status[field]);
    assert_eq!(json!(topology), json!(["Ready", "site-1", "live"]));
    let copied = status["gitOpsSpecificStatus"][0]["fluxConditions"].as_array().unwrap();
    assert!(copied.iter().any(|c| c["kind"] == "HelmRelease"
        && c["name"] == "live"
        && c["reason"] == "InstallSucceeded"));
    let shown: Value =
        serde_json::from_str(&succeeded(case.run("hub", "farside nf status live -o json")))
            .unwrap();
    assert_eq!(shown[0]["status"], status);

    case.site.delete(&case.at_site(kinds::CONFIG_MAP, "gate")).await.unwrap();
    succeeded(case.run("site-1", "kubectl -n live delete pods --all"));
    case.says(&name, "NotReady", "configmap \"gate\" not found").await;
    case.open_gate().await;
    case.says(&name, "Ready", "").await;
}
