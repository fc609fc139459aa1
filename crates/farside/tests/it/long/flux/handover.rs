//! From the engine to Flux and back, with a function running.

use farside_api::{ObjectRef, kinds};
use serde_json::{Value, json};

use super::controllers;
use super::pair::records;
use super::releases::{odd_values, templates};
use crate::harness::{Case, has};
use crate::manifests::*;

/// What a handover must not change: every pod and ConfigMap, and Helm's revisions.
async fn running(case: &Case) -> Value {
    let mut uids = json!({});
    for kind in [kinds::POD, kinds::CONFIG_MAP] {
        for found in case.site.list(&kind, case.name, "").await.unwrap() {
            uids[found.object_ref().to_string()] = found.uid().into();
        }
    }
    json!({"uids": uids, "records": records(case).await})
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn a_handover_restarts_upgrades_and_prunes_nothing() {
    let case = Case::alone("handover").await;
    // Any upgrade replaces this pod.
    let web =
        deployment("web", json!({"env": [{"name": "SALT", "value": "s{{ randAlphaNum 8 }}"}]}));
    case.publish("1.0.0", &[&templates()[..], &[("templates/web.yaml", web)]].concat()).await;
    let files =
        [("db.yaml", deployment("db", json!({}))), (".hidden/a.yaml", config_map("a", "1"))];
    case.commit(&files).await;
    let patch = json!({"patch": config_map("b", "<patched>"), "target": {"name": "b", "kind": "ConfigMap"}});
    let spec = json!({
        "values": merged(odd_values(), json!({"maps": ["b"], "key": "engine"})),
        "postRenderers": [{"kustomize": {"patches": [patch], "images": [{"newTag": "1", "name": "absent"}]}}],
        "commonMetadata": {"labels": {"tier": "front"}},
    });
    let release = case.apply(release(case.name, spec)).await;
    let manifests = case.apply(kustomization(case.name, json!({"wait": true}))).await;
    let function = case.apply(function(case.name)).await;
    case.wait_for_ready(&function, "Ready", "").await;

    let sources = [kinds::GIT_REPOSITORY, kinds::HELM_REPOSITORY].map(|kind| case.object_ref(kind));
    // A new generation makes Flux compare the post-renderers too.
    let check_taken_over = async |interval: &str, before: Value, reason: &str| {
        for name in sources.iter().chain([&manifests, &release]) {
            case.change(name, json!({"interval": interval})).await;
            case.reconcile(name).await;
        }
        has(&case.hub, &release, &format!("Ready=True/{reason}"), "").await;
        has(&case.hub, &manifests, "Ready=True/ReconciliationSucceeded", "").await;
        case.wait_for_ready(&function, "Ready", "").await;
        assert_eq!(running(&case).await, before);
    };
    // What the one before applied is the next one's to remove.
    let change_key = async |release: &ObjectRef, key: &str| {
        case.change(release, json!({"values": {"key": key}})).await;
        has(&case.hub, release, "Ready=True/UpgradeSucceeded", "").await;
        let data = case.fetch(kinds::CONFIG_MAP, "values").await.body["data"].take();
        let keys = data
            .as_object()
            .unwrap()
            .keys()
            .filter(|key| !["all", "release"].contains(&key.as_str()));
        assert_eq!(Vec::from_iter(keys), [key]);
        let has_two_pods =
            async || case.site.list(&kinds::POD, case.name, "").await.unwrap().len() == 2;
        crate::harness::eventually("the old pod is gone", has_two_pods).await;
    };

    let before = running(&case).await;
    let flux = controllers::install(case.layout).await;
    check_taken_over("2h", before, "InstallSucceeded").await;
    change_key(&release, "flux").await;

    let before = running(&case).await;
    drop(flux);
    case.hub.delete(&farside_sandbox::Flux::marker()).await.unwrap();
    check_taken_over("3h", before, "UpgradeSucceeded").await;
    change_key(&release, "back").await;
}
