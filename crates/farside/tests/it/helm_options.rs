//! The rest of what a HelmRelease can ask for, and charts that do not come from an index.

use farside_api::{Kind, ObjectRef, kinds};
use serde_json::{Value, json};

use crate::harness::{Case, eventually, until};
use crate::manifests::*;
use crate::releases::{revisions, shows_values, values_at_site};

#[tokio::test]
async fn crds_follow_their_policy_and_their_subcharts() {
    let case = Case::new("crd-policy").await;
    let publish = async |version: &str| {
        let metadata = json!({"apiVersion": "v2", "name": "app", "version": version, "dependencies": [{"name": "extra", "version": "1.0.0", "condition": "extra.enabled"}]});
        let crd = merged(
            serde_json::from_str(&definition("policy.example", "Own")).unwrap(),
            json!({"metadata": {"labels": {"chart": version}}}),
        );
        let files = [
            ("Chart.yaml", metadata.to_string()),
            ("values.yaml", "extra: {enabled: false}".into()),
            ("crds/own.yaml", crd.to_string()),
            (
                "templates/own.yaml",
                object(&Kind::new("policy.example/v1", "Own"), "a", json!({})).to_string(),
            ),
            ("charts/extra/Chart.yaml", "{apiVersion: v2, name: extra, version: 1.0.0}".into()),
            ("charts/extra/crds/extra.yaml", definition("policy.example", "Extra")),
        ];
        case.publish(version, &files).await;
    };
    let installed = async |plural: &str| {
        let found = case
            .site
            .get(&ObjectRef::new(kinds::CRD, "", &format!("{plural}.policy.example")))
            .await
            .unwrap();
        found.map(|crd| crd.label("chart").unwrap_or_default().to_owned())
    };
    publish("1.0.0").await;
    let name = case.apply(release(case.name, json!({"install": {"crds": "Skip"}}))).await;
    case.wait_for_ready(&name, "InstallFailed", "no matches for kind").await;
    case.change(&name, json!({"install": null})).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    publish("2.0.0").await;
    case.wait_for_ready(&name, "UpgradeSucceeded", "app@2.0.0").await;
    assert_eq!(
        (installed("owns").await.unwrap(), installed("extras").await),
        ("1.0.0".into(), None)
    );
    for (policy, version) in [("Create", "1.0.0"), ("CreateReplace", "2.0.0")] {
        case.change(&name, json!({"upgrade": {"crds": policy}, "values": {"extra": {"enabled": true}, "policy": policy}})).await;
        case.wait_for_ready(&name, "UpgradeSucceeded", "").await;
        assert_eq!(
            (installed("owns").await.unwrap(), installed("extras").await.is_some()),
            (version.into(), true)
        );
    }
}

#[tokio::test]
async fn post_renderers_run_in_order_and_a_change_to_them_is_an_upgrade() {
    let case = Case::new("post-render").await;
    let idle = merged(
        serde_json::from_str(&deployment("web", unpullable())).unwrap(),
        json!({"spec": {"replicas": 0}}),
    );
    case.publish(
        "1.0.0",
        &[("templates/a.yaml", config_map("a", "chart")), ("templates/b.yaml", idle.to_string())],
    )
    .await;
    let first = json!({"patches": [{"patch": config_map("a", "first")}], "images": [{"name": "localhost/never-pushed", "newTag": "2"}]});
    let copy = json!([{"op": "copy", "from": "/data/key", "path": "/data/seen"}]);
    let second = json!({"patchesJson6902": [{"patch": copy, "target": {"kind": "ConfigMap"}}]});
    let name = case
        .apply(release(
            case.name,
            json!({"postRenderers": [{"kustomize": first}, {"kustomize": second}]}),
        ))
        .await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    assert_eq!(
        case.fetch(kinds::CONFIG_MAP, "a").await.body["data"],
        json!({"key": "first", "seen": "first"})
    );
    assert_eq!(
        case.fetch(kinds::DEPLOYMENT, "web").await.text("/spec/template/spec/containers/0/image"),
        Some("localhost/never-pushed:2")
    );
    case.reconcile(&name).await;
    assert_eq!(revisions(&case, "default"), ["deployed"]);

    case.change(&name, json!({"postRenderers": [{"kustomize": {"patches": [{"patch": config_map("nowhere", "1")}]}}]})).await;
    case.wait_for_ready(&name, "UpgradeFailed", "nowhere").await;
    case.change(&name, json!({"postRenderers": null})).await;
    case.wait_for_ready(&name, "UpgradeSucceeded", ".v2").await;
    assert_eq!(case.fetch(kinds::CONFIG_MAP, "a").await.body["data"], json!({"key": "chart"}));
}

#[tokio::test]
async fn a_failed_test_fails_its_revision_unless_told_otherwise() {
    let case = Case::new("helm-tests").await;
    let check = job("check", Some("test"), json!({"command": ["{{ .Values.outcome }}"]}));
    case.publish(
        "1.0.0",
        &[
            ("templates/a.yaml", config_map("a", "{{ .Values.outcome }}")),
            ("templates/check.yaml", check),
        ],
    )
    .await;
    let upgrade = json!({"remediation": {"remediateLastFailure": true}});
    let name = case
        .apply(release(case.name, json!({"values": {"outcome": "true"}, "upgrade": upgrade})))
        .await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    assert!(!case.site_has(kinds::JOB, "check").await);
    case.change(&name, json!({"test": {"enable": true}})).await;
    case.wait_for_ready(&name, "TestSucceeded", ".v1").await;

    case.change(&name, json!({"values": {"outcome": "false"}})).await;
    let undone = case.wait_for_ready(&name, "RollbackSucceeded", "").await.conditions();
    assert_eq!(undone.get("Released").unwrap().reason, "TestFailed");
    assert_eq!(case.fetch(kinds::CONFIG_MAP, "a").await.text("/data/key"), Some("true"));
    case.change(&name, json!({"test": {"ignoreFailures": true}})).await;
    assert!(
        !case
            .wait_for_ready(&name, "UpgradeSucceeded", "")
            .await
            .conditions()
            .is_true("TestSuccess")
    );
    case.change(
        &name,
        json!({"values": {"again": 1}, "test": {"filters": [{"name": "check", "exclude": true}]}}),
    )
    .await;
    case.wait_for_ready(&name, "TestSucceeded", "").await;
}

#[tokio::test]
async fn drift_is_reported_or_put_right() {
    let case = Case::new("helm-drift").await;
    let map = object(&kinds::CONFIG_MAP, "a", json!({"data": {"key": "chart", "free": "chart"}}))
        .to_string();
    case.publish("1.0.0", &[("templates/a.yaml", map), ("templates/b.yaml", config_map("b", "1"))])
        .await;
    let ignore = json!([{"paths": ["/data/free"], "target": {"kind": "ConfigMap"}}]);
    let name = case
        .apply(release(case.name, json!({"driftDetection": {"mode": "warn", "ignore": ignore}})))
        .await;
    assert_eq!(
        case.wait_for_ready(&name, "InstallSucceeded", "")
            .await
            .conditions()
            .get("Drifted")
            .unwrap()
            .reason,
        "NoDriftDetected"
    );
    let meddled = json!({"key": "hand", "free": "hand"});
    case.site
        .merge_patch(&case.at_site(kinds::CONFIG_MAP, "a"), &json!({"data": meddled}))
        .await
        .unwrap();
    case.site.delete(&case.at_site(kinds::CONFIG_MAP, "b")).await.unwrap();
    let output = case.reconcile(&name).await.conditions().get("Drifted").unwrap().message.clone();
    assert_eq!(
        output,
        "ConfigMap/helm-drift/a differs at /data/key; ConfigMap/helm-drift/b was deleted"
    );
    assert_eq!(case.fetch(kinds::CONFIG_MAP, "a").await.body["data"], meddled);

    case.change(&name, json!({"driftDetection": {"mode": "enabled"}})).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    assert_eq!(
        case.fetch(kinds::CONFIG_MAP, "a").await.body["data"],
        json!({"key": "chart", "free": "hand"})
    );
    assert!(
        case.site_has(kinds::CONFIG_MAP, "b").await
            && !case.reconcile(&name).await.conditions().is_true("Drifted")
    );
}

#[tokio::test]
async fn each_action_obeys_its_switches() {
    let case = Case::new("switches").await;
    let hook = job("hook", Some("pre-install,pre-upgrade,pre-delete"), unpullable());
    let idle = merged(
        serde_json::from_str(&deployment("web", json!({}))).unwrap(),
        json!({"spec": {"replicas": 0}}),
    );
    let files = [
        ("templates/hook.yaml", hook),
        ("templates/job.yaml", job("slow", None, unpullable())),
        ("templates/web.yaml", idle.to_string()),
        ("templates/a.yaml", config_map("a", "chart")),
    ];
    case.publish("1.0.0", &files).await;
    let there_first = merged(
        serde_json::from_str(&config_map("a", "hand")).unwrap(),
        json!({"metadata": {"namespace": case.name}}),
    );
    case.site.apply("test", &there_first).await.unwrap();
    let install = json!({"disableHooks": true, "disableWaitForJobs": true, "serverSideApply": false, "disableTakeOwnership": true});
    let uninstall =
        json!({"disableHooks": true, "keepHistory": true, "deletionPropagation": "orphan"});
    let name =
        case.apply(release(case.name, json!({"install": install, "uninstall": uninstall}))).await;
    case.wait_for_ready(&name, "InstallFailed", "cannot be imported").await;
    case.change(&name, json!({"install": {"disableTakeOwnership": null}})).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    let managers = json!(case.fetch(kinds::DEPLOYMENT, "web").await.metadata.managed_fields);
    assert!(
        managers.as_array().unwrap().iter().all(|entry| entry["operation"] == "Update"),
        "{managers}"
    );

    eventually("it has a ReplicaSet", async || {
        !case.site.list(&kinds::REPLICA_SET, case.name, "").await.unwrap().is_empty()
    })
    .await;
    case.delete(&name).await;
    assert_eq!(revisions(&case, "default"), ["uninstalled"]);
    assert!(
        !case.site_has(kinds::DEPLOYMENT, "web").await && !case.site_has(kinds::JOB, "hook").await
    );
    assert_eq!(
        case.site.list(&kinds::REPLICA_SET, case.name, "").await.unwrap()[0]
            .metadata
            .owner_references,
        None
    );
}

#[tokio::test]
async fn a_chart_in_git_gets_its_dependencies_and_values_files() {
    let case = Case::new("git-chart").await;
    let remote = tree(&[
        ("Chart.yaml", "{apiVersion: v2, name: remote, version: 1.4.0}".into()),
        ("templates/a.yaml", config_map("remote", "{{ .Chart.Version }}")),
    ]);
    case.origin.publish_chart("charts/git-chart", &remote).unwrap();
    case.origin.protect("charts/git-chart", "Bearer open").unwrap();
    let url = case.origin.url("charts/git-chart");
    case.apply(object(&kinds::SECRET, case.name, json!({"stringData": {"bearerToken": "open"}})))
        .await;
    case.apply(object(
        &kinds::HELM_REPOSITORY,
        case.name,
        json!({"spec": {"url": url, "secretRef": {"name": case.name}}}),
    ))
    .await;
    let commit = async |local: &str| {
        let dependencies = json!([{"name": "remote", "version": "1.x", "repository": url}, {"name": "local", "version": "0.1.0", "repository": "file://../local"}]);
        let files = [
            ("charts/app/Chart.yaml", "{apiVersion: v1, name: app, version: 1.0.0}".into()),
            ("charts/app/requirements.yaml", json!({"dependencies": dependencies}).to_string()),
            ("charts/app/values.yaml", "{a: chart, b: chart}".into()),
            ("charts/app/.helmignore", "*.bak".into()),
            ("charts/app/templates/old.yaml.bak", "{{ broken".into()),
            ("charts/app/templates/values.yaml", shows_values().1),
            ("charts/local/Chart.yaml", "{apiVersion: v2, name: local, version: 0.1.0}".into()),
            ("charts/local/templates/a.yaml", config_map("local", local)),
            ("edge.yaml", "{b: edge}".into()),
        ];
        case.commit(&files).await
    };
    let key = async |name| case.fetch(kinds::CONFIG_MAP, name).await.body["data"]["key"].take();
    commit("one").await;
    let chart = json!({"chart": "./charts/app", "sourceRef": {"kind": "GitRepository"}, "valuesFiles": ["charts/app/values.yaml", "./edge.yaml", "absent.yaml"]});
    let name = case.apply(release(case.name, json!({"chart": {"spec": chart}}))).await;
    case.wait_for_ready(&name, "ArtifactFailed", "no values file absent.yaml").await;
    case.change(&name, json!({"chart": {"spec": {"ignoreMissingValuesFiles": true}}})).await;
    case.wait_for_ready(&name, "InstallSucceeded", "app@1.0.0+").await;
    let values = values_at_site(&case).await;
    assert_eq!(
        json!([values["a"], values["b"], key("remote").await, key("local").await]),
        json!(["chart", "edge", "1.4.0", "one"])
    );

    let second = commit("two").await;
    case.wait_for_ready(&case.object_ref(kinds::GIT_REPOSITORY), "Succeeded", &second).await;
    case.reconcile(&name).await;
    assert_eq!(key("local").await, "one");
    case.change(&name, json!({"chart": {"spec": {"reconcileStrategy": "Revision"}}})).await;
    case.wait_for_ready(&name, "UpgradeSucceeded", &format!("app@1.0.0+{}", &second[..12])).await;
    assert_eq!(key("local").await, "two");
}

#[tokio::test]
async fn objects_of_older_versions_work_with_their_older_fields() {
    let case = Case::new("older").await;
    let older = |version: &str, manifest: Value| {
        let group = ObjectRef::from_manifest(&manifest).kind.group().to_owned();
        merged(manifest, json!({"apiVersion": format!("{group}/{version}")}))
    };
    case.origin
        .publish_chart(
            "charts/older",
            &chart("1.0.0", &[("templates/b.yaml", config_map("b", "1"))]),
        )
        .unwrap();
    case.origin
        .commit(
            "git/older",
            "main",
            &tree(&[("a.yaml", config_map("a", "1")), ("draft/broken.yaml", "[".into())]),
        )
        .unwrap();
    let git = json!({"url": case.origin.url("git/older"), "ref": {"name": "refs/heads/main"}, "interval": "1h", "gitImplementation": "go-git", "ignore": "draft/"});
    case.apply(older("v1beta2", object(&kinds::GIT_REPOSITORY, case.name, json!({"spec": git}))))
        .await;
    case.apply(older(
        "v1beta1",
        object(
            &kinds::HELM_REPOSITORY,
            case.name,
            json!({"spec": {"url": case.origin.url("charts/older")}}),
        ),
    ))
    .await;
    let patch: Value = serde_json::from_str(&config_map("a", "${unset:=patched}")).unwrap();
    let spec = json!({"validation": "client", "patchesStrategicMerge": [patch], "components": ["absent"], "ignoreMissingComponents": true, "postBuild": {"substituteStrategy": "Always"}});
    let first = case.apply(older("v1beta2", kustomization(case.name, spec))).await;
    let spec = json!({"test": {"enable": false}, "install": {"disableHooks": false}, "upgrade": {"disableHooks": false, "force": true}});
    case.wait_for_ready(
        &case.apply(older("v2beta1", release(case.name, spec))).await,
        "InstallSucceeded",
        "",
    )
    .await;
    case.wait_for_ready(&first, "ReconciliationSucceeded", "refs/heads/main@sha1:").await;
    assert_eq!(case.fetch(kinds::CONFIG_MAP, "a").await.text("/data/key"), Some("patched"));

    let depends =
        json!([{"name": case.name, "readyExpr": "dep.metadata.labels.wave == self.spec.path"}]);
    let second = case
        .apply(named(
            "older-second",
            kustomization(case.name, json!({"dependsOn": depends, "path": "x"})),
        ))
        .await;
    case.wait_for_ready(&second, "DependencyNotReady", "does not meet its readyExpr").await;
    case.hub.merge_patch(&first, &json!({"metadata": {"labels": {"wave": "x"}}})).await.unwrap();
    until(&case.hub, &second, |found| found.unwrap().at("/status/lastAttemptedRevision").is_some())
        .await;
}
