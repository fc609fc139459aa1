//! What a tenant's objects must not reach. The only file aimed at is one that the test writes.

use farside_api::{ObjectRef, kinds};
use serde_json::{Value, json};

use crate::harness::Case;
use crate::manifests::*;

#[tokio::test]
async fn charts_and_overlays_see_nothing_of_the_hub() {
    let case = Case::new("confined").await;
    let private = case.layout.root().join("private.txt");
    std::fs::write(&private, "{}").unwrap();
    let marker = case.layout.root().join("ran");
    let function = json!({"config.kubernetes.io/function": "exec: {path: /bin/touch, args: [".to_owned() + marker.to_str().unwrap() + "]}"});
    let plugin = json!({"apiVersion": "example.org/v1", "kind": "Run", "metadata": {"name": "a", "annotations": function}});
    let builtin = json!({"apiVersion": "builtin", "kind": "ConfigMapGenerator", "metadata": {"name": "a"}, "files": [private]});
    case.commit(&[
        (
            "file/kustomization.yaml",
            json!({"configMapGenerator": [{"name": "a", "files": [private]}]}).to_string(),
        ),
        ("builtin/kustomization.yaml", json!({"generators": ["plugin.yaml"]}).to_string()),
        ("builtin/plugin.yaml", builtin.to_string()),
        ("exec/kustomization.yaml", json!({"generators": ["plugin.yaml"]}).to_string()),
        ("exec/plugin.yaml", plugin.to_string()),
    ])
    .await;
    for (path, words) in [
        ("file", "outside the source"),
        ("builtin", "is not in or below"),
        ("exec", "plugins disabled"),
    ] {
        case.wait_for_ready(
            &case.apply(kustomization(case.name, json!({"path": path}))).await,
            "BuildFailed",
            words,
        )
        .await;
    }
    assert!(!marker.exists());

    case.publish("1.0.0", &[("templates/a.yaml", r#"{{ env "HOME" }}"#.into())]).await;
    let name = case.apply(release(case.name, json!({}))).await;
    case.wait_for_ready(&name, "InstallFailed", "function \"env\" not defined").await;
    case.publish(
        "2.0.0",
        &[(
            "values.schema.json",
            json!({"$ref": format!("file://{}", private.display())}).to_string(),
        )],
    )
    .await;
    case.wait_for_ready(&name, "ArtifactFailed", "points outside the schema").await;
}

#[tokio::test]
async fn a_kubeconfig_must_be_self_contained() {
    let case = Case::new("kubeconfigs").await;
    case.commit(&[("a.yaml", config_map("a", "1"))]).await;
    let name = case
        .apply(kustomization(
            case.name,
            json!({"kubeConfig": {"secretRef": {"name": "kubeconfigs"}}}),
        ))
        .await;
    case.wait_for_ready(&name, "ReconciliationFailed", "Secret/default/kubeconfigs does not exist")
        .await;
    let good: Value =
        farside_manifest::parse_document(&std::fs::read(case.layout.kubeconfig("site-1")).unwrap())
            .unwrap();
    for (field, value) in [
        ("exec", json!({"command": "true"})),
        ("tokenFile", json!("token")),
        ("client-key", json!("key")),
    ] {
        let mut kubeconfig = good.clone();
        kubeconfig["users"][0]["user"][field] = value;
        case.apply(object(
            &kinds::SECRET,
            case.name,
            json!({"stringData": {"value": kubeconfig.to_string()}}),
        ))
        .await;
        case.wait_for_ready(
            &name,
            "ReconciliationFailed",
            &format!("it sets {field}, which is refused"),
        )
        .await;
    }
    case.apply(object(
        &kinds::SECRET,
        case.name,
        json!({"stringData": {"value": good.to_string()}}),
    ))
    .await;
    case.wait_for_ready(&name, "ReconciliationSucceeded", "").await;
}

#[tokio::test]
async fn an_untrusted_namespace_has_only_its_own_rights() {
    let case = Case::new("tenant").await;
    case.commit(&[("a.yaml", config_map("from-git", "1"))]).await;
    case.publish("1.0.0", &[("templates/a.yaml", config_map("from-chart", "1"))]).await;
    case.apply(object(&kinds::NAMESPACE, "tenant", json!({}))).await;
    let in_tenant = |mut manifest: Value| {
        manifest["spec"].as_object_mut().unwrap().remove("kubeConfig");
        merged(manifest, json!({"metadata": {"namespace": "tenant"}}))
    };
    let applied = case
        .apply(in_tenant(kustomization(
            case.name,
            json!({"sourceRef": {"namespace": "default"}, "retryInterval": "1s"}),
        )))
        .await;
    case.wait_for_ready(&applied, "AccessDenied", "--trusted-namespace=tenant").await;

    for kind in [kinds::GIT_REPOSITORY, kinds::HELM_REPOSITORY] {
        let source = case.hub.get(&case.object_ref(kind.clone())).await.unwrap().unwrap();
        case.apply(in_tenant(object(&kind, case.name, json!({"spec": source.body["spec"]})))).await;
    }
    case.change(&applied, json!({"sourceRef": {"namespace": null}})).await;
    let installed = case.apply(in_tenant(release(case.name, json!({"interval": "2s"})))).await;
    case.wait_for_ready(&applied, "ReconciliationFailed", "system:serviceaccount:tenant:default")
        .await;
    case.wait_for_ready(&installed, "StateError", "system:serviceaccount:tenant:default").await;

    crate::harness::succeeded(case.run("hub", "kubectl -n tenant create rolebinding edit --clusterrole=edit --serviceaccount=tenant:default"));
    case.wait_for_ready(&applied, "ReconciliationSucceeded", "").await;
    case.wait_for_ready(&installed, "InstallSucceeded", "").await;
    case.publish(
        "2.0.0",
        &[(
            "templates/a.yaml",
            r#"{{ lookup "v1" "Secret" "default" "site-1-kubeconfig" }}"#.into(),
        )],
    )
    .await;
    case.change(
        &ObjectRef::new(kinds::HELM_REPOSITORY, "tenant", case.name),
        json!({"interval": "2h"}),
    )
    .await;
    case.wait_for_ready(&installed, "UpgradeFailed", "forbidden").await;
}

#[tokio::test]
async fn a_service_account_narrows_a_sites_credential() {
    let case = Case::new("narrowed").await;
    case.commit(&[("a.yaml", config_map("a", "1"))]).await;
    case.publish("1.0.0", &[("templates/b.yaml", config_map("b", "{{ index .Values.pins 1 }}"))])
        .await;
    case.apply(object(&kinds::SECRET, "narrowed", json!({"stringData": {"pin": "001,x"}}))).await;
    let from = json!([{"kind": "Secret", "name": "narrowed", "valuesKey": "pin", "targetPath": "pins[1]", "literal": true}]);
    let as_deployer = json!({"serviceAccountName": "deployer", "interval": "2s"});
    let applied = case.apply(kustomization(case.name, as_deployer.clone())).await;
    let installed = case
        .apply(release(
            case.name,
            merged(as_deployer, json!({"storageNamespace": "narrowed", "valuesFrom": from})),
        ))
        .await;
    case.wait_for_ready(&applied, "ReconciliationFailed", "system:serviceaccount:default:deployer")
        .await;
    case.wait_for_ready(&installed, "StateError", "system:serviceaccount:default:deployer").await;

    crate::harness::succeeded(case.run("site-1", "kubectl -n narrowed create rolebinding edit --clusterrole=edit --serviceaccount=default:deployer"));
    case.wait_for_ready(&applied, "ReconciliationSucceeded", "").await;
    case.wait_for_ready(&installed, "InstallSucceeded", "").await;
    let map = case.site.get(&case.at_site(kinds::CONFIG_MAP, "b")).await.unwrap().unwrap();
    assert_eq!(map.text("/data/key"), Some("001,x"));
    for name in [applied, installed] {
        case.delete(&name).await;
    }
}
