use farside_api::nephio::NfDeploymentStatus;
use farside_api::{ObjectRef, kinds};
use serde_json::{Value, json};

use crate::harness::{Case, succeeded, until};
use crate::manifests::{NO_IMAGE, *};

/// The status of each revision, as the real helm shows it.
pub fn revisions(case: &Case, namespace: &str) -> Vec<String> {
    let history = succeeded(
        case.run("site-1", &format!("helm history {} -n {namespace} -o json", case.name)),
    );
    let history: Vec<Value> = serde_json::from_str(&history).unwrap();
    history.iter().map(|revision| revision["status"].as_str().unwrap().into()).collect()
}

pub fn shows_values() -> (&'static str, String) {
    let template = "{apiVersion: v1, kind: ConfigMap, metadata: {name: values}, data: {key: {{ toJson .Values | quote }} }}";
    ("templates/values.yaml", template.into())
}

pub async fn values_at_site(case: &Case) -> Value {
    let map = case.site.get(&case.at_site(kinds::CONFIG_MAP, "values")).await.unwrap().unwrap();
    serde_json::from_str(map.text("/data/key").unwrap()).unwrap()
}

#[tokio::test]
async fn installs_upgrades_only_on_change_and_uninstalls() {
    let case = Case::new("ordinary").await;
    case.publish(
        "1.0.0",
        &[shows_values(), ("values.yaml", "{a: chart, b: chart, c: chart, d: chart}".into())],
    )
    .await;
    let holder = |kind: &farside_api::Kind, field: &str, text| {
        object(kind, "ordinary", json!({field: {"values.yaml": text}}))
    };
    case.apply(holder(&kinds::CONFIG_MAP, "data", "{b: map, c: map, d: map}")).await;
    let from = json!([{"kind": "ConfigMap", "name": "ordinary"}, {"kind": "Secret", "name": "ordinary"}, {"kind": "Secret", "name": "none", "optional": true}]);
    let name = case
        .apply(release(case.name, json!({"valuesFrom": from, "values": {"d": "inline", "n": 1}})))
        .await;
    case.wait_for_ready(&name, "ValuesError", "Secret/default/ordinary does not exist").await;
    case.apply(holder(&kinds::SECRET, "stringData", "{c: secret, d: secret}")).await;
    case.wait_for_ready(&name, "InstallSucceeded", "app@1.0.0").await;
    assert_eq!(
        values_at_site(&case).await,
        json!({"a": "chart", "b": "map", "c": "secret", "d": "inline", "n": 1})
    );
    let listed = succeeded(case.run("site-1", "helm list -n default --filter ordinary"));
    assert!(listed.contains("app-1.0.0") && listed.contains("deployed"), "{listed}");

    case.change(&name, json!({"interval": "2h"})).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    succeeded(case.flux("reconcile helmrelease ordinary").await);
    assert_eq!(revisions(&case, "default"), ["deployed"]);

    case.change(&name, json!({"valuesFrom": null, "values": null})).await;
    case.wait_for_ready(&name, "UpgradeSucceeded", ".v2").await;
    assert_eq!(values_at_site(&case).await["d"], "chart");
    case.publish("1.1.0", &[shows_values()]).await;
    case.wait_for_ready(&name, "UpgradeSucceeded", "app@1.1.0").await;
    assert_eq!(revisions(&case, "default"), ["superseded", "superseded", "deployed"]);

    case.delete(&name).await;
    assert!(!case.site_has(kinds::CONFIG_MAP, "values").await);
    assert!(!case.run("site-1", "helm history ordinary -n default").status.success());
}

#[tokio::test]
async fn a_failed_upgrade_is_retried_then_rolled_back() {
    let case = Case::new("rollback").await;
    let version = |container| [("templates/web.yaml", deployment("web", container))];
    case.publish("1.0.0", &version(json!({}))).await;
    let spec = json!({"storageNamespace": "rollback", "upgrade": {"remediation": {"retries": 1}}});
    let name = case.apply(release(case.name, spec)).await;
    let function = case.apply(function(case.name)).await;
    case.wait_for_ready(&function, "Ready", "").await;

    case.publish("2.0.0", &version(unpullable())).await;
    for generation in [2, 4] {
        case.exceed_progress_deadline(generation, "ImagePull").await;
    }
    let stalled =
        until(&case.hub, &name, |found| found.unwrap().conditions().is_true("Stalled")).await;
    assert_eq!(stalled.conditions().get("Stalled").unwrap().reason, "RetriesExceeded");
    assert_eq!(stalled.conditions().get("Ready").unwrap().reason, "RollbackSucceeded");
    assert_eq!(stalled.integer("/status/upgradeFailures"), Some(2));
    assert_eq!(
        revisions(&case, "rollback"),
        ["superseded", "failed", "superseded", "failed", "deployed"]
    );
    // The rollback has removed the pod, and the cause outlasts it.
    let failed = case.wait_for_ready(&function, "Failed", "(Pod/rollback/web-").await;
    let cause = failed.status::<NfDeploymentStatus>().unwrap().root_cause.unwrap();
    assert_eq!(
        cause.message,
        format!("ImagePullBackOff: container main cannot pull the image {NO_IMAGE}")
    );
    assert_eq!(cause.chain, ["Deployment/rollback/web", "HelmRelease/default/rollback"]);
    assert_eq!(cause.advice.unwrap(), "flux reconcile helmrelease rollback -n default --reset");
    let why = case.farside("why nf/rollback");
    assert!(why.starts_with(&cause.message) && why.matches("cannot pull").count() == 1, "{why}");

    case.change(&name, json!({"chart": {"spec": {"version": "1.0.0"}}})).await;
    case.wait_for_ready(&function, "Ready", "").await;
}

#[tokio::test]
async fn the_deadline_that_an_earlier_rollout_passed_does_not_fail_the_next() {
    let case = Case::new("deadline").await;
    let version = |history: u8| {
        let spec = json!({"revisionHistoryLimit": history});
        let web = merged(deployment("web", gated()).parse().unwrap(), json!({"spec": spec}));
        [("templates/web.yaml", web.to_string())]
    };
    case.publish("1.0.0", &version(1)).await;
    let name = case.apply(release(case.name, json!({}))).await;
    case.exceed_progress_deadline(1, "CreateContainerConfigError").await;
    case.wait_for_ready(&name, "InstallFailed", "Deployment/deadline/web").await;

    // No pod changes, so the Deployment keeps its condition.
    case.publish("2.0.0", &version(2)).await;
    until(&case.site, &case.at_site(kinds::DEPLOYMENT, "web"), |found| {
        found.unwrap().observed_generation() == Some(2)
    })
    .await;
    case.open_gate().await;
    case.wait_for_ready(&name, "UpgradeSucceeded", "app@2.0.0").await;
}

#[tokio::test]
async fn a_release_that_was_there_first_is_never_uninstalled_as_a_remedy() {
    let case = Case::new("adopted").await;
    case.publish("1.0.0", &[("templates/web.yaml", deployment("web", gated()))]).await;
    let chart = case.layout.root().join("origin/charts/adopted/app-1.0.0.tgz");
    succeeded(case.run("site-1", &format!("helm install adopted {} -n adopted", chart.display())));
    let install = json!({"remediation": {"remediateLastFailure": true}});
    let name = case
        .apply(release(
            case.name,
            json!({"storageNamespace": "adopted", "timeout": "1s", "install": install}),
        ))
        .await;
    until(&case.hub, &name, |found| found.unwrap().conditions().is_true("Stalled")).await;
    assert!(case.site_has(kinds::DEPLOYMENT, "web").await);

    case.change(&name, json!({"timeout": "1m", "upgrade": {"preserveValues": true}})).await;
    case.wait_for_ready(&name, "UnsupportedField", "spec.upgrade.preserveValues").await;
    case.delete(&name).await;
    assert!(!case.site_has(kinds::DEPLOYMENT, "web").await);
}

#[tokio::test]
async fn a_failed_install_is_retried_then_given_up() {
    let case = Case::new("retries").await;
    case.publish(
        "1.0.0",
        &[("templates/job.yaml", job("fails", Some("pre-install"), json!({"command": ["false"]})))],
    )
    .await;
    let name =
        case.apply(release(case.name, json!({"install": {"remediation": {"retries": 1}}}))).await;
    until(&case.hub, &name, |found| found.unwrap().conditions().is_true("Stalled")).await;
    let failed = case.wait_for_ready(&name, "InstallFailed", "exited with code 1").await;
    assert_eq!(failed.integer("/status/installFailures"), Some(2));
    assert_eq!(revisions(&case, "default"), ["failed"]);
}

#[tokio::test]
async fn post_hooks_and_dependents_follow_health() {
    let case = Case::new("hooks").await;
    let files = [
        ("templates/web.yaml", deployment("web", gated())),
        ("templates/job.yaml", job("after", Some("post-install"), json!({}))),
    ];
    case.publish("1.0.0", &files).await;
    case.publish("2.0.0", &[("templates/web.yaml", deployment("never", unpullable()))]).await;
    let first =
        case.apply(release(case.name, json!({"chart": {"spec": {"version": "1.x"}}}))).await;
    let spec = json!({
        "dependsOn": [{"name": "hooks"}], "releaseName": "", "targetNamespace": "hooks-made",
        "install": {"createNamespace": true, "disableWait": true},
    });
    let second = case.apply(named("next", release(case.name, spec))).await;
    case.wait_for_ready(
        &case.apply(function(case.name)).await,
        "Deploying",
        "configmap \"gate\" not found",
    )
    .await;
    case.wait_for_ready(&second, "DependencyNotReady", "").await;
    assert!(!case.site_has(kinds::JOB, "after").await);

    case.open_gate().await;
    case.wait_for_ready(&first, "InstallSucceeded", "").await;
    assert!(case.site_has(kinds::JOB, "after").await);
    case.wait_for_ready(&second, "InstallSucceeded", "hooks-made/hooks-made-next.v1").await;

    case.change(&second, json!({"targetNamespace": "hooks"})).await;
    case.wait_for_ready(&second, "InstallSucceeded", "hooks/hooks-next.v1").await;
    assert_eq!(
        case.site.get(&ObjectRef::new(kinds::DEPLOYMENT, "hooks-made", "never")).await,
        Ok(None)
    );
}

#[tokio::test]
async fn bad_input_is_named_and_stops_no_other_release() {
    let case = Case::new("bad-chart").await;
    case.publish("1.0.0", &[("templates/a.yaml", "{{ fail .Values.password }}".into())]).await;
    case.publish("2.0.0", &[shows_values()]).await;
    let deep = (0..200).fold(json!(1), |inner, _| json!({"a": inner}));
    let undecodable =
        case.apply(named("too-deep", release(case.name, json!({"values": deep})))).await;
    case.wait_for_ready(&undecodable, "InvalidSpec", "nested more than").await;
    let odd = json!({"values": {"$serde_json::private::RawValue": 1}, "suspend": true});
    case.apply(named("odd-key", release(case.name, odd))).await;

    case.apply(object(
        &kinds::SECRET,
        "bad-chart",
        json!({"stringData": {"values.yaml": "password: right-horse"}}),
    ))
    .await;
    let name = case
        .apply(release(
            case.name,
            json!({"valuesFrom": [{"kind": "Secret", "name": "bad-chart"}], "suspend": true}),
        ))
        .await;
    let chart = |spec: Value| json!({"chart": {"spec": spec}});
    for (spec, reason, words) in [
        (
            merged(chart(json!({"chart": "apq"})), json!({"suspend": false})),
            "ArtifactFailed",
            "has no chart \"apq\"",
        ),
        (chart(json!({"chart": "app", "version": "3.x"})), "ArtifactFailed", "it has 1.0.0, 2.0.0"),
        (chart(json!({"version": "1.0.0"})), "InstallFailed", "templates/a.yaml:1:3): ***"),
        (json!({"releaseName": "--help"}), "InvalidSpec", "spec.releaseName"),
        (
            merged(chart(json!({"version": null})), json!({"releaseName": "bad-chart"})),
            "InstallSucceeded",
            "app@2.0.0",
        ),
    ] {
        case.change(&name, spec).await;
        let found = case.wait_for_ready(&name, reason, words).await;
        assert!(!found.body["status"].to_string().contains("horse"));
    }
    case.delete(&undecodable).await;
}
