use farside_api::kinds;
use serde_json::{Value, json};

use crate::faults::writes;
use crate::harness::{Case, eventually, failed, succeeded};
use crate::manifests::*;

#[tokio::test]
async fn the_cause_comes_from_the_site_while_a_release_waits() {
    let case = Case::new("causes").await;
    let name = case.apply(function(case.name)).await;
    case.wait_for_ready(&name, "Unknown", "matches no").await;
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
        case.wait_for_ready(&name, "Deploying", cause).await;
        let why = succeeded(case.run("hub", "farside why nfdeployment/causes"));
        assert!(why.contains(cause) && why.contains("Pod/causes/"), "{why}");
    }
}

#[tokio::test]
async fn quick_stages_share_a_write_and_the_last_is_stored() {
    let case = Case::new("stages").await;
    case.publish("1.0.0", &[("templates/a.yaml", config_map("a", "b"))]).await;
    let after = |stage: u32| json!({"dependsOn": [{"name": format!("stage-{stage}")}]});
    let part = case.apply(release(case.name, after(0))).await;
    let name = case.apply(function(case.name)).await;
    case.wait_for_ready(&name, "Deploying", "stage-0,").await;
    let stored =
        || writes(&case).iter().filter(|uri| uri.contains("nfdeployments/stages/")).count();

    let started = std::time::Instant::now();
    let before = stored();
    for stage in 1..=40 {
        case.change(&part, after(stage)).await;
        case.wait_for_ready(&part, "DependencyNotReady", &format!("stage-{stage},")).await;
    }
    case.wait_for_ready(&name, "Deploying", "stage-40,").await;
    // A slow machine only raises this. The audit log may show the first write late.
    let written = stored().saturating_sub(before);
    let most = started.elapsed().as_millis() / 250 + 2;
    assert!(written as u128 <= most, "{written} writes, where {most} would do");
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
    case.wait_for_ready(&case.apply(function(case.name)).await, "Deploying", "cannot pull").await;
    case.delete(&release).await;
}

#[tokio::test]
async fn status_gives_the_topology_and_follows_live_health() {
    let case = Case::new("live").await;
    case.publish("1.0.0", &[("templates/a.yaml", deployment("web", gated()))]).await;
    case.open_gate().await;
    case.apply(release(case.name, json!({}))).await;
    let name = case.apply(function(case.name)).await;
    let status =
        case.wait_for_ready(&name, "Ready", "HelmRelease/default/live").await.body["status"].take();
    let topology = ["nfoNfDeploymentStatus", "deployedCluster", "deployedNamespace"]
        .map(|field| &status[field]);
    assert_eq!(json!(topology), json!(["Ready", "site-1", "live"]));
    let copied = status["gitOpsSpecificStatus"][0]["fluxConditions"].as_array().unwrap();
    assert!(copied.iter().any(|c| c["kind"] == "HelmRelease"
        && c["name"] == "live"
        && c["reason"] == "InstallSucceeded"));
    eventually("the command shows the stored status", async || {
        let shown: Value = case.farside("nf status live -o json").parse().unwrap();
        shown[0]["status"] == case.wait_for_ready(&name, "Ready", "").await.body["status"]
    })
    .await;

    case.site.delete(&case.at_site(kinds::CONFIG_MAP, "gate")).await.unwrap();
    succeeded(case.run("site-1", "kubectl -n live delete pods --all"));
    case.wait_for_ready(&name, "NotReady", "configmap \"gate\" not found").await;
    case.open_gate().await;
    case.wait_for_ready(&name, "Ready", "").await;
}

#[tokio::test]
async fn a_deleted_function_stays_until_its_pods_are_gone() {
    let case = Case::new("ending").await;
    let held = json!({"spec": {"template": {"metadata": {"finalizers": ["example.org/hold"]}}}});
    case.commit(&[(
        "a.yaml",
        merged(serde_json::from_str(&deployment("web", json!({}))).unwrap(), held).to_string(),
    )])
    .await;
    let part = case.apply(kustomization(case.name, json!({"wait": true}))).await;
    let name = case.apply(function(case.name)).await;
    assert!(case.farside("nf wait ending").contains("is Ready"));
    assert!(case.farside("nf show ending").contains("Kustomization/ending   Ready=True"));
    let listed = case.farside("nf list");
    let is_its_row =
        |line: &str| line.split_whitespace().take(4).eq(["default", "ending", "Ready", "site-1"]);
    assert!(listed.lines().any(is_its_row), "{listed}");
    // The stored status still says Ready for a moment, and must not be believed.
    case.change(&part, json!({"path": "nowhere"})).await;
    assert!(failed(case.run("hub", "farside nf wait ending")).contains("is Failed"));

    case.hub.delete(&name).await.unwrap();
    case.wait_for_ready(
        &name,
        "Terminating",
        "nobody is deleting Kustomization/default/ending; delete them, or let",
    )
    .await;
    assert!(case.site_has(kinds::DEPLOYMENT, "web").await);
    case.delete(&part).await;
    case.wait_for_ready(&name, "Terminating", "the deletion of Pod/ending/web-").await;
    assert!(
        failed(case.run("hub", "farside nf wait ending --for deleted --timeout 1s"))
            .contains("after 1s")
    );
    for pod in case.site.list(&kinds::POD, case.name, "").await.unwrap() {
        case.site
            .merge_patch(&pod.object_ref(), &json!({"metadata": {"finalizers": null}}))
            .await
            .unwrap();
    }
    assert!(case.farside("nf wait ending --for deleted").contains("is gone"));
}

#[tokio::test]
async fn why_gives_events_and_logs_with_the_callers_own_rights() {
    let case = Case::new("testimony").await;
    let probe = json!({"exec": {"command": ["false"]}, "periodSeconds": 1});
    let container = json!({"command": ["sh", "-c", "echo no route to the AMF; sleep 9999"], "readinessProbe": probe});
    case.publish("1.0.0", &[("templates/a.yaml", deployment("web", container))]).await;
    case.apply(release(case.name, json!({}))).await;
    case.apply(function(case.name)).await;

    let hub = |line: &str| succeeded(case.run("hub", &format!("kubectl {line}")));
    hub("create serviceaccount night-shift");
    hub(
        "create role night-shift --verb get,list,watch --resource nfdeployments,helmreleases,kustomizations,helmrepositories,workloadclusters",
    );
    hub("create rolebinding night-shift --role night-shift --serviceaccount default:night-shift");
    let admin: Value =
        serde_json::from_slice(&std::fs::read(case.layout.kubeconfig("hub")).unwrap()).unwrap();
    let users = json!({"users": [{"name": "hub", "user": {"token": hub("create token night-shift").trim()}}]});
    std::fs::write(case.layout.kubeconfig("night-shift"), merged(admin, users).to_string())
        .unwrap();
    let tells = |who| {
        let why = succeeded(case.run(who, "farside why nf/testimony"));
        why.contains("event Unhealthy: Readiness probe failed")
            && why.contains("log main: no route to the AMF")
    };
    eventually("why has the event and the log", async || tells("hub")).await;
    assert!(!tells("night-shift"));
    hub(
        "create rolebinding night-shift-reads --clusterrole farside-site-troubleshooter --serviceaccount default:night-shift",
    );
    eventually("a troubleshooter sees the same", async || tells("night-shift")).await;
}

#[tokio::test]
async fn a_cause_that_only_events_tell_reaches_the_function() {
    let case = Case::new("by-events").await;
    let mounting = |volume: serde_json::Value| {
        let web = crate::manifests::deployment(
            "web",
            json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}),
        );
        let volume = crate::manifests::merged(json!({"name": "v"}), volume);
        crate::manifests::merged(
            web.parse().unwrap(),
            json!({"spec": {"template": {"spec": {"volumes": [volume]}}}}),
        )
        .to_string()
    };
    case.commit(&[("web.yaml", mounting(json!({"configMap": {"name": "never-made"}})))]).await;
    case.apply(crate::manifests::kustomization(case.name, json!({"wait": true}))).await;
    let function = case.apply(crate::manifests::function(case.name)).await;
    case.wait_for_ready(&function, "Deploying", "configmap \"never-made\" not found").await;

    let claim = json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}});
    let claim = crate::manifests::object(&kinds::VOLUME_CLAIM, "data", claim).to_string();
    case.commit(&[
        ("web.yaml", mounting(json!({"persistentVolumeClaim": {"claimName": "data"}}))),
        ("claim.yaml", claim),
    ])
    .await;
    case.wait_for_ready(&function, "Deploying", "no storage class is set").await;
}
