//! Clusters that Farside did not build. The sandbox's own stand in for them.

use farside_api::{ObjectRef, kinds};
use serde_json::json;

use crate::harness::{Case, failed, logged, succeeded};
use crate::manifests::*;

#[tokio::test]
async fn an_attached_cluster_is_reached_through_its_agents_pod() {
    let case = Case::new("attached").await;
    let manifests =
        case.farside(&format!("site attach attached --image {}", crate::telemetry::IMAGE));
    std::fs::write(case.file("agent.yaml"), manifests).unwrap();
    let site = case.object_ref(kinds::SITE);
    case.wait_for_ready(&site, "Waiting", "waiting for the agent").await;
    succeeded(case.run("site-1", "kubectl apply -f attached-agent.yaml"));
    case.wait_for_ready(&site, "Ready", "its agent is connected").await;

    case.publish("1.0.0", &[("templates/a.yaml", config_map("a", "1"))]).await;
    let release = case
        .apply(release(
            case.name,
            json!({"kubeConfig": {"secretRef": {"name": "attached-kubeconfig"}}}),
        ))
        .await;
    let function = case.wait_for_ready(&case.apply(function(case.name)).await, "Ready", "").await;
    assert!(
        function.text("/status/deployedCluster") == Some("attached")
            && case.site_has(kinds::CONFIG_MAP, "a").await
    );

    // A new pod is the same node, and needs no token.
    case.farside("site token attached --revoke-all");
    succeeded(case.run("site-1", "kubectl -n farside-agent delete pods --all"));
    succeeded(case.run(
        "site-1",
        "kubectl -n farside-agent wait pods --all --for=condition=Ready --timeout=2m",
    ));
    assert_eq!(case.wait_for_ready(&site, "Ready", "").await.items("/status/nodes").len(), 1);

    assert!(failed(case.run("hub", "farside site delete attached")).contains("still delivers"));
    case.delete(&release).await;
    let _log = case.start(
        "site-1",
        "kubectl -n farside-agent logs -f deploy/farside-agent",
        &case.file("command.log"),
    );
    case.farside("site delete attached");
    logged(&case.file("command.log"), "NoSuchSite").await;
}

#[tokio::test]
async fn an_imported_cluster_is_reached_directly() {
    let case = Case::new("imported").await;
    std::fs::write(case.file("bad"), "users: [{name: a, user: {exec: {command: a}}}]").unwrap();
    assert!(
        failed(case.run("hub", "farside site import imported --from imported-bad"))
            .contains("cannot use imported-bad")
    );
    case.farside("site import imported --from hub.kubeconfig");
    case.wait_for_ready(&case.object_ref(kinds::SITE), "Ready", "answers").await;
    std::fs::write(case.layout.kubeconfig("imported"), case.farside("site kubeconfig imported"))
        .unwrap();
    assert!(succeeded(case.run("imported", "kubectl get sites")).contains("imported"));
    assert!(
        case.farside("site list")
            .lines()
            .any(|line| line.contains("Imported") && line.contains("Ready"))
    );

    let mut borrowing: serde_json::Value =
        serde_json::from_slice(&std::fs::read(case.layout.kubeconfig("hub")).unwrap()).unwrap();
    borrowing["users"][0]["user"]["as"] = "admin".into();
    std::fs::write(case.file("as"), borrowing.to_string()).unwrap();
    case.farside("site import imported --from imported-as");
    case.wait_for_ready(&case.object_ref(kinds::SITE), "Blocked", "as-groups").await;

    // Someone else's Secret is never taken over.
    case.apply(object(
        &kinds::SECRET,
        "taken-kubeconfig",
        json!({"stringData": {"value": "theirs"}}),
    ))
    .await;
    case.farside("site import taken --from hub.kubeconfig");
    case.wait_for_ready(
        &ObjectRef::new(kinds::SITE, "default", "taken"),
        "Blocked",
        "taken-kubeconfig belongs to something else",
    )
    .await;
}
