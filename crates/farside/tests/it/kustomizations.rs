use farside_api::{Kind, Object, ObjectRef, kinds};
use serde_json::json;

use crate::harness::{Case, succeeded, until};
use crate::manifests::*;

const APPLIED: &str = "ReconciliationSucceeded";

#[tokio::test]
async fn applies_in_order_prunes_and_cleans_up() {
    let case = Case::new("lifecycle").await;
    let widget = Kind::new("example.org/v1", "Widget");
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let names = json!({"kind": "Widget", "plural": "widgets"});
    let crd = json!({"spec": {"group": "example.org", "scope": "Namespaced", "names": names, "versions": [version]}});
    let kept =
        json!({"metadata": {"annotations": {"kustomize.toolkit.fluxcd.io/prune": "disabled"}}});
    let files = [
        ("a/widget.yaml", object(&widget, "w", json!({})).to_string()),
        ("z/crd.yaml", object(&kinds::CRD, "widgets.example.org", crd).to_string()),
        ("z/namespace.yaml", object(&kinds::NAMESPACE, "lifecycle", json!({})).to_string()),
        ("dropped.yaml", config_map("dropped", "1")),
        ("kept.yaml", object(&kinds::CONFIG_MAP, "kept", kept).to_string()),
    ];
    case.site.delete(&ObjectRef::new(kinds::NAMESPACE, "", case.name)).await.unwrap();
    until(&case.site, &ObjectRef::new(kinds::NAMESPACE, "", case.name), |found| found.is_none())
        .await;
    let first = case.commit(&files).await;
    let name = case.apply(kustomization(case.name, json!({}))).await;
    let applied = case.wait_for_ready(&name, APPLIED, &first).await;
    assert_eq!(applied.items("/status/inventory/entries").len(), 5);
    assert!(
        applied
            .items("/status/inventory/entries")
            .contains(&json!({"id": "lifecycle_w_example.org_Widget", "v": "v1"}))
    );

    let second = case.commit(&files[..3]).await;
    assert_eq!(
        case.wait_for_ready(&name, APPLIED, &second).await.items("/status/inventory/entries").len(),
        3
    );
    assert!(!case.site_has(kinds::CONFIG_MAP, "dropped").await);
    assert!(case.site_has(kinds::CONFIG_MAP, "kept").await);

    case.delete(&name).await;
    assert!(!case.site_has(widget, "w").await);
}

#[tokio::test]
async fn drift_is_put_right_unless_suspended() {
    let case = Case::new("drift").await;
    let overlay = json!({"resources": ["../base/a.yaml"], "nameSuffix": "-x"}).to_string();
    case.commit(&[
        ("base/a.yaml", config_map("a", "right")),
        ("overlay/kustomization.yaml", overlay),
    ])
    .await;
    let name =
        case.apply(kustomization(case.name, json!({"path": "./overlay", "interval": "1s"}))).await;
    case.wait_for_ready(&name, APPLIED, "").await;
    let map = case.at_site(kinds::CONFIG_MAP, "a-x");
    let drift = r#"kubectl -n drift patch configmap a-x -p {"data":{"key":"wrong","extra":"1"}}"#;
    let is_right = |found: Option<&Object>| {
        found.is_some_and(|found| found.body["data"] == json!({"key": "right"}))
    };
    succeeded(case.run("site-1", drift));
    until(&case.site, &map, is_right).await;

    succeeded(case.flux("suspend kustomization drift").await);
    // Another Kustomization takes the commit, which proves that the engine has seen it.
    let commit = case
        .commit(&[("overlay/b.yaml", config_map("b", "1")), ("other/c.yaml", config_map("c", "1"))])
        .await;
    let witness = case
        .apply(named("drift-witness", kustomization(case.name, json!({"path": "other"}))))
        .await;
    case.wait_for_ready(&witness, APPLIED, &commit).await;
    assert!(!case.site_has(kinds::CONFIG_MAP, "b").await);
    succeeded(case.flux("resume kustomization drift").await);
    assert!(case.site_has(kinds::CONFIG_MAP, "b").await);
}

#[tokio::test]
async fn health_is_awaited_and_a_late_recovery_is_seen() {
    let case = Case::new("health").await;
    case.commit(&[
        ("web.yaml", deployment("web", gated())),
        ("job.yaml", job("once", None, json!({}))),
    ])
    .await;
    let checks = json!([{"kind": "Deployment", "name": "web"}, {"apiVersion": "batch/v1", "kind": "Job", "name": "once"}]);
    let name = case
        .apply(kustomization(case.name, json!({"healthChecks": checks, "timeout": "10s"})))
        .await;
    case.wait_for_ready(&name, "Progressing", "waiting for Deployment/health/web").await;
    let failed =
        case.wait_for_ready(&name, "HealthCheckFailed", "configmap \"gate\" not found").await;
    assert_eq!(
        (failed.integer("/status/observedGeneration"), failed.at("/status/lastAppliedRevision")),
        (Some(-1), None)
    );
    case.open_gate().await;
    assert!(case.wait_for_ready(&name, APPLIED, "").await.conditions().is_true("Healthy"));
}

#[tokio::test]
async fn a_dependent_waits_and_a_cycle_is_named() {
    let case = Case::new("order").await;
    case.commit(&[("a/a.yaml", config_map("a", "1")), ("b/b.yaml", config_map("b", "1"))]).await;
    let link = |name, path, on| {
        named(name, kustomization(case.name, json!({"path": path, "dependsOn": [{"name": on}]})))
    };
    let second = case.apply(link("order-b", "b", "order-a")).await;
    case.wait_for_ready(&second, "DependencyNotReady", "order-a, which does not exist").await;
    let first = case.apply(link("order-a", "a", "order-b")).await;
    case.wait_for_ready(
        &first,
        "DependencyCycle",
        "default/order-a -> default/order-b -> default/order-a",
    )
    .await;
    assert!(!case.site_has(kinds::CONFIG_MAP, "b").await);
    case.change(&first, json!({"dependsOn": null})).await;
    case.wait_for_ready(&second, APPLIED, "").await;
}

#[tokio::test]
async fn bad_input_is_named_and_loses_nothing() {
    let case = Case::new("bad-input").await;
    let level = |n: usize| format!("l{}: &l{} [{}]\n", n + 1, n + 1, format!("*l{n},").repeat(9));
    let bomb = format!("l0: &l0 [x]\n{}", (0..12).map(level).collect::<String>());
    let secret = object(&kinds::SECRET, "s", json!({"stringData": {"pin": 73914}})).to_string();
    case.commit(&[
        ("good/a.yaml", config_map("a", "1")),
        ("malformed/a.yaml", "kind: [".into()),
        ("bomb/a.yaml", bomb),
        ("kind/a.yaml", object(&Kind::new("v1", "ConfigMop"), "a", json!({})).to_string()),
        ("invalid/a.yaml", config_map("a", "2")),
        ("invalid/s.yaml", secret),
    ])
    .await;
    let name = case.apply(kustomization(case.name, json!({"path": "good"}))).await;
    case.wait_for_ready(&name, APPLIED, "").await;
    for (spec, reason, words) in [
        (json!({"path": "malformed"}), "BuildFailed", "malformed/a.yaml: malformed YAML at line 1"),
        (json!({"path": "bomb"}), "BuildFailed", "bomb/a.yaml: too deeply nested, or its aliases"),
        (json!({"path": "kind"}), "ReconciliationFailed", "no kind ConfigMop in v1"),
        (json!({"path": "invalid"}), "ReconciliationFailed", "Secret/bad-input/s: it is invalid"),
        (json!({"path": "nowhere"}), "ArtifactFailed", "has no folder \"nowhere\""),
        (json!({"buildMetadata": ["originAnnotations"]}), "UnsupportedField", "spec.buildMetadata"),
        (
            json!({"buildMetadata": null, "sourceRef": {"kind": "Bucket"}}),
            "UnsupportedField",
            "names a Bucket",
        ),
    ] {
        case.change(&name, spec).await;
        assert!(
            !case.wait_for_ready(&name, reason, words).await.body["status"]
                .to_string()
                .contains("73914")
        );
        let map = case.site.get(&case.at_site(kinds::CONFIG_MAP, "a")).await.unwrap().unwrap();
        assert_eq!(map.text("/data/key"), Some("1"));
    }
}

#[tokio::test]
async fn the_real_flux_reads_and_drives_the_engine() {
    let case = Case::new("flux-cli").await;
    case.commit(&[("a.yaml", config_map("a", "1"))]).await;
    case.publish("1.0.0", &[("templates/b.yaml", config_map("b", "1"))]).await;
    case.wait_for_ready(&case.apply(kustomization(case.name, json!({}))).await, APPLIED, "").await;
    let release = case.apply(release(case.name, json!({}))).await;
    case.wait_for_ready(&release, "InstallSucceeded", "").await;

    let commit = case
        .origin
        .commit("git/flux-cli", "main", &tree(&[("c.yaml", config_map("c", "1"))]))
        .unwrap();
    succeeded(case.flux("reconcile kustomization flux-cli --with-source").await);
    assert!(case.site_has(kinds::CONFIG_MAP, "c").await);
    for (kind, shows) in [
        ("kustomizations", &commit[..8]),
        ("sources git", &commit[..8]),
        ("sources helm", "sha256:"),
        ("helmreleases", "1.0.0"),
    ] {
        let listed = succeeded(case.flux(&format!("get {kind} flux-cli")).await);
        assert!(listed.contains(shows) && listed.contains("True"), "{listed}");
    }
    succeeded(case.flux("reconcile helmrelease flux-cli --force").await);
    case.wait_for_ready(&release, "UpgradeSucceeded", ".v2").await;
}

#[tokio::test]
async fn the_spec_shapes_what_is_built() {
    let case = Case::new("shaped").await;
    let component = json!({"apiVersion": "kustomize.config.k8s.io/v1alpha1", "kind": "Component", "resources": ["extra.yaml"]});
    let verbatim = json!({"metadata": {"annotations": {"kustomize.toolkit.fluxcd.io/substitute": "disabled"}}, "data": {"key": "${a.b}"}});
    case.commit(&[
        ("app/web.yaml", deployment("web", unpullable())),
        ("app/script.yaml", object(&kinds::CONFIG_MAP, "script", verbatim).to_string()),
        ("parts/kustomization.yaml", component.to_string()),
        ("parts/extra.yaml", config_map("extra", "${region:=none}-${pin}")),
    ])
    .await;
    let pin = |pin: &str| {
        object(&kinds::SECRET, "shaped", json!({"stringData": {"pin": pin, "count": "9"}}))
    };
    let spec = json!({
        "path": "app", "components": ["../parts"], "namePrefix": "x-", "commonMetadata": {"labels": {"owner": "core"}},
        "images": [{"name": "localhost/never-pushed", "newTag": "2"}],
        "patches": [{"target": {"kind": "Deployment"}, "patch": "- {op: add, path: /spec/replicas, value: '${count}'}"}],
        "postBuild": {"substitute": {"count": "0"}, "substituteFrom": [{"kind": "Secret", "name": "shaped"}]},
    });
    let name = case.apply(kustomization(case.name, spec)).await;
    case.wait_for_ready(&name, "BuildFailed", "Secret/default/shaped does not exist").await;
    for value in ["right-horse", "other-horse"] {
        case.apply(pin(value)).await;
        let expected = json!({"key": format!("none-{value}")});
        until(&case.site, &case.at_site(kinds::CONFIG_MAP, "x-extra"), |found| {
            found.is_some_and(|found| found.body["data"] == expected)
        })
        .await;
    }
    case.wait_for_ready(&name, APPLIED, "").await;
    let web = case.site.get(&case.at_site(kinds::DEPLOYMENT, "x-web")).await.unwrap().unwrap();
    assert_eq!((web.integer("/spec/replicas"), web.label("owner")), (Some(0), Some("core")));
    assert_eq!(
        web.text("/spec/template/spec/containers/0/image"),
        Some("localhost/never-pushed:2")
    );

    case.change(&name, json!({"patches": [{"target": {"kind": "Deployment"}, "patch": "- {op: add, path: /spec/strategy, value: {type: '${pin}'}}"}]})).await;
    assert!(
        !case.wait_for_ready(&name, "ReconciliationFailed", "***").await.body["status"]
            .to_string()
            .contains("horse")
    );
    case.change(&name, json!({"components": ["../../.."]})).await;
    case.wait_for_ready(&name, "BuildFailed", "outside the source").await;
}

#[tokio::test]
async fn force_and_the_deletion_policy_decide_what_is_deleted() {
    let case = Case::new("forced").await;
    let fixed = |value: &str| {
        [(
            "a.yaml",
            object(&kinds::CONFIG_MAP, "a", json!({"immutable": true, "data": {"key": value}}))
                .to_string(),
        )]
    };
    let map = case.at_site(kinds::CONFIG_MAP, "a");
    case.commit(&fixed("1")).await;
    let name = case.apply(kustomization(case.name, json!({"deletionPolicy": "Orphan"}))).await;
    case.wait_for_ready(&name, APPLIED, "").await;
    case.commit(&fixed("2")).await;
    case.wait_for_ready(&name, "ReconciliationFailed", "immutable").await;
    case.change(&name, json!({"force": true})).await;
    case.wait_for_ready(&name, APPLIED, "").await;
    case.delete(&name).await;
    assert_eq!(case.site.get(&map).await.unwrap().unwrap().text("/data/key"), Some("2"));

    case.apply(kustomization(
        case.name,
        json!({"deletionPolicy": "WaitForTermination", "prune": false}),
    ))
    .await;
    case.wait_for_ready(&name, APPLIED, "").await;
    case.site
        .merge_patch(&map, &json!({"metadata": {"finalizers": ["example.org/hold"]}}))
        .await
        .unwrap();
    case.hub.delete(&name).await.unwrap();
    case.wait_for_ready(&name, "Progressing", "waiting for the deletion of ConfigMap/forced/a")
        .await;
    case.site.merge_patch(&map, &json!({"metadata": {"finalizers": null}})).await.unwrap();
    until(&case.hub, &name, |found| found.is_none()).await;
}
