//! Nephio's three scenarios and a distributed engine, each through its whole life, on real pods.

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::{Kind, Object, ObjectRef, kinds};
use farside_cluster::Observer;
use farside_sandbox::BUSYBOX_IMAGE;
use serde_json::{Value, json};

use crate::harness::{Case, eventually, failed, succeeded, until};
use crate::manifests::{NO_IMAGE, *};

fn parsed(manifest: String) -> Value {
    serde_json::from_str(&manifest).unwrap()
}

async fn remove(case: &Case, function: &ObjectRef, part: &ObjectRef) {
    case.hub.delete(function).await.unwrap();
    case.wait_for_ready(function, "Terminating", "nobody is deleting").await;
    case.delete(part).await;
    until(&case.hub, function, |found| found.is_none()).await;
    assert_eq!(case.site.list(&kinds::POD, case.name, "").await.unwrap().len(), 0);
}

/// Closes the gate on a workload's pods, and opens it again.
async fn fall_ill_and_heal(case: &Case, function: &ObjectRef) {
    case.site.delete(&case.at_site(kinds::CONFIG_MAP, "gate")).await.unwrap();
    succeeded(case.run("site-1", &format!("kubectl -n {} delete pods -l app=web", case.name)));
    case.wait_for_ready(function, "NotReady", "configmap \"gate\" not found").await;
    case.open_gate().await;
    case.wait_for_ready(function, "Ready", "").await;
}

#[tokio::test]
async fn a_local_controller_reports_through_the_hub() {
    let case = Case::new("scenario-1").await;
    let ship = async |version: &str, workload: Value| {
        let serves = json!({"image": BUSYBOX_IMAGE, "command": ["httpd", "-f", "-p", "8080", "-h", "/etc/nf"], "port": 8080, "graceSeconds": 0});
        let workload = json!({"apiVersion": "farside.dev/v1alpha1", "kind": "Workload", "spec": merged(serves, workload)});
        let spec = json!({"provider": "workload.farside.dev", "capacity": {"maxSessions": 7}, "parametersRefs": [{"kind": "NFConfig", "name": version}]});
        let objects = [
            (
                "config.yaml",
                object(&kinds::NF_CONFIG, version, json!({"spec": {"configRefs": [workload]}}))
                    .to_string(),
            ),
            (
                "local.yaml",
                object(&kinds::NF_DEPLOYMENT_V1ALPHA1, "upf", json!({"spec": spec})).to_string(),
            ),
        ];
        case.commit(&objects).await
    };
    ship("one", json!({})).await;
    let part = case.apply(kustomization(case.name, json!({}))).await;
    let name = case.apply(function(case.name)).await;
    let status = case.wait_for_ready(&name, "Ready", "").await.body["status"].take();
    let [copy] = status["localNfDeploymentStatus"].as_array().unwrap().as_slice() else {
        panic!("{status}")
    };
    assert_eq!(
        json!([copy["type"], copy["status"], copy["name"], copy["cluster"]]),
        json!(["Ready", "True", "upf", "site-1"])
    );
    let local = case.fetch(kinds::NF_DEPLOYMENT, "upf").await;
    assert!(
        local.conditions().is_true("Serving")
            && local.text("/status/localNfDeploymentStatus/0/type") == Some("Ready")
    );
    assert_eq!(
        (local.at("/status/nfoNfDeploymentStatus"), local.at("/status/gitOpsSpecificStatus")),
        (None, None)
    );
    let parameters = succeeded(
        case.run("site-1", "kubectl -n scenario-1 exec deploy/upf -- cat /etc/nf/parameters.json"),
    );
    assert!(parameters.contains(r#""maxSessions":7"#), "{parameters}");

    ship("two", json!({"image": NO_IMAGE})).await;
    case.wait_for_ready(&name, "Deploying", "cannot pull the image").await;
    let why = case.farside("why nf/scenario-1");
    assert!(
        why.contains("NFDeployment/scenario-1/upf") && why.contains("Pod/scenario-1/upf-"),
        "{why}"
    );
    ship("three", json!({"image": NO_IMAGE, "deadlineSeconds": 1})).await;
    case.wait_for_ready(&name, "Failed", "affects NFDeployment/scenario-1/upf").await;
    assert!(failed(case.run("hub", "farside nf wait scenario-1")).contains("is Failed"));
    ship("four", json!({"colour": "red"})).await;
    case.wait_for_ready(&name, "Failed", "unknown field `colour`").await;
    ship("five", json!({"command": ["sh", "-c", "while true; do test -e /tmp/ill && sleep 1 || nc -l -p 8080; done"]})).await;
    case.wait_for_ready(&name, "Ready", "").await;

    until(&case.site, &case.at_site(kinds::DEPLOYMENT, "upf"), |found| {
        found.unwrap().integer("/status/replicas") == Some(1)
    })
    .await;
    let in_pod =
        |line: &str| {
            succeeded(case.run(
                "site-1",
                &format!("kubectl -n scenario-1 exec deploy/upf -- {line} /tmp/ill"),
            ))
        };
    in_pod("touch");
    case.wait_for_ready(&name, "NotReady", "NFDeployment/scenario-1/upf").await;
    in_pod("rm");
    case.wait_for_ready(&name, "Ready", "").await;
    remove(&case, &name, &part).await;
}

/// The test writes what each operator's source shows that it writes.
#[tokio::test]
async fn operators_that_do_not_follow_kstatus_are_judged_by_their_workloads() {
    for (operator, owns, observed, type_, status, reason) in [
        ("free5gc", true, 7, "Available", "True", "MinimumReplicasAvailable"),
        ("oai", false, 0, "resourceCreation", "True", "resourceCreation"),
    ] {
        let case = Case::new(operator).await;
        case.commit(&[(
            "a.yaml",
            object(&kinds::NF_DEPLOYMENT_V1ALPHA1, "nf", json!({"spec": {"provider": operator}}))
                .to_string(),
        )])
        .await;
        case.apply(kustomization(case.name, json!({"wait": true}))).await;
        let name = case.apply(function(case.name)).await;
        let local = case.at_site(kinds::NF_DEPLOYMENT_V1ALPHA1, "nf");
        case.wait_for_ready(&name, "Deploying", "no controller has taken it up").await;

        let owners = owns.then_some(case.fetch(local.kind.clone(), "nf").await.owner_references());
        let workload = merged(
            parsed(deployment("web", gated())),
            json!({"metadata": {"namespace": case.name, "ownerReferences": owners.unwrap_or(json!([]))}}),
        );
        let workload = case.site.apply("operator", &workload).await.unwrap().object_ref();
        until(&case.site, &workload, |found| {
            found.is_some_and(|found| found.integer("/status/replicas") == Some(1))
        })
        .await;
        let conditions =
            json!([{"type": type_, "status": status, "reason": reason, "message": "all is well"}]);
        case.site
            .merge_patch_status(
                &local,
                &json!({"status": {"observedGeneration": observed, "conditions": conditions}}),
            )
            .await
            .unwrap();
        case.wait_for_ready(&name, "Deploying", "configmap \"gate\" not found").await;
        case.open_gate().await;
        let ready = case.wait_for_ready(&name, "Ready", "").await;
        assert_eq!(
            ready.text("/status/localNfDeploymentStatus/0/reason"),
            Some("JudgedByWorkloads")
        );
        case.site.delete(&workload).await.unwrap();
        case.wait_for_ready(&name, "NotReady", "its workloads are gone").await;
    }
}

#[tokio::test]
async fn plain_workloads_pass_through_every_state_but_for_a_lost_site() {
    let case = Case::new("scenario-2").await;
    let name = case.apply(function(case.name)).await;
    case.wait_for_ready(&name, "Unknown", "matches no").await;
    case.publish("1.0.0", &[("templates/a.yaml", deployment("web", gated()))]).await;
    let part = case.apply(release(case.name, json!({"suspend": true}))).await;
    case.wait_for_ready(&name, "NotReady", "suspended and never applied").await;
    let rules = json!([{"apiVersion": "a.example/v1", "current": "status =="}]);
    case.change(&part, json!({"suspend": false, "healthCheckExprs": rules})).await;
    case.wait_for_ready(&name, "Stalled", "InvalidCELExpression: spec.healthCheckExprs[0].current")
        .await;
    case.change(&part, json!({"healthCheckExprs": null})).await;
    case.wait_for_ready(&name, "Deploying", "configmap \"gate\" not found").await;
    case.open_gate().await;
    case.wait_for_ready(&name, "Ready", "").await;

    case.change(&part, json!({"upgrade": {"timeout": "2s"}})).await;
    case.publish("2.0.0", &[("templates/a.yaml", deployment("web", unpullable()))]).await;
    case.wait_for_ready(&name, "Failed", "cannot pull the image").await;
    case.publish("3.0.0", &[("templates/a.yaml", deployment("web", gated()))]).await;
    case.change(&part, json!({"upgrade": null})).await;
    case.wait_for_ready(&part, "UpgradeSucceeded", "app@3.0.0").await;
    case.wait_for_ready(&name, "Ready", "").await;
    fall_ill_and_heal(&case, &name).await;

    remove(&case, &name, &part).await;
}

#[tokio::test]
async fn one_set_of_watches_serves_every_function_of_a_site() {
    let case = Case::alone("watches").await;
    let watches = || {
        let metrics = succeeded(case.run("site-1", "kubectl get --raw /metrics"));
        let is_watch = |line: &&str| {
            line.starts_with("apiserver_longrunning_requests")
                && line.contains(r#"resource="statefulsets""#)
        };
        metrics
            .lines()
            .filter(is_watch)
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap())
            .sum::<u32>()
    };
    let idle = merged(
        parsed(deployment("web", json!({}))),
        json!({"kind": "StatefulSet", "spec": {"replicas": 0}}),
    );
    case.publish("1.0.0", &[("templates/a.yaml", idle.to_string())]).await;
    // The site may have just started, and its own controller has a watch too.
    case.put(&merged(idle, json!({"metadata": {"namespace": case.name}}))).await;
    eventually("that controller runs", async || {
        case.fetch(kinds::STATEFUL_SET, "web").await.at("/status/observedGeneration").is_some()
    })
    .await;
    let before = watches();
    let mut names = Vec::new();
    for name in ["watches-a", "watches-b", "watches-c"] {
        let spec = json!({"releaseName": name, "targetNamespace": name, "install": {"createNamespace": true}});
        names.push(
            case.apply(merged(
                named(name, release(case.name, spec)),
                json!({"metadata": {"labels": {"case": name}}}),
            ))
            .await,
        );
        names.push(case.apply(function(name)).await);
        case.wait_for_ready(&names[names.len() - 1], "Ready", "").await;
    }
    assert_eq!(watches(), before + 1);
    crate::faults::withdraw(&case, &names).await;
}

/// A vendor's operator: it runs each Upf's container, and says how that goes in words of its own.
async fn vendors_operator(case: &Case, kind: &Kind) {
    let observer = Observer::default();
    loop {
        for upf in observer.list(&case.site, kind, case.name, "").await.unwrap_or_default() {
            let owned = json!({"metadata": {"namespace": case.name, "ownerReferences": upf.owner_references()}, "spec": {"progressDeadlineSeconds": upf.at("/spec/deadline").unwrap_or(&json!(600))}});
            // Before the apply, so that any change after its answer wakes this loop.
            observer.get(&case.site, &case.at_site(kinds::DEPLOYMENT, "web")).await.unwrap();
            let running = case
                .site
                .apply(
                    "vendor",
                    &merged(
                        parsed(deployment("web", upf.body["spec"]["container"].clone())),
                        owned,
                    ),
                )
                .await
                .unwrap();
            let phase = format!(
                "{}",
                farside_cluster::health::kstatus(&running, jiff::Timestamp::now()).status
            );
            let _ = case
                .site
                .merge_patch_status(
                    &upf.object_ref(),
                    &json!({"status": {"phase": phase, "observedGeneration": upf.generation()}}),
                )
                .await;
        }
        observer.changed().await;
    }
}

#[tokio::test]
async fn a_vendors_resource_is_judged_by_expressions_or_kstatus() {
    let case = Case::new("scenario-3").await;
    let kind = Kind::new("vendor.example/v1", "Upf");
    let ship = async |spec: Value| {
        let files = [
            ("crd.yaml", definition("vendor.example", "Upf")),
            ("upf.yaml", object(&kind, "upf", json!({"spec": spec})).to_string()),
        ];
        case.commit(&files).await
    };
    let life = async {
        ship(json!({"container": gated()})).await;
        let rules = json!([{"apiVersion": "vendor.example/v1", "kind": "Upf", "current": "status.phase == 'Current'", "failed": "status.phase == 'Failed'"}]);
        let part = case
            .apply(kustomization(case.name, json!({"wait": true, "healthCheckExprs": rules})))
            .await;
        let name = case.apply(function(case.name)).await;
        case.wait_for_ready(&name, "Deploying", "configmap \"gate\" not found").await;
        case.open_gate().await;
        case.wait_for_ready(&name, "Ready", "").await;
        ship(json!({"container": unpullable(), "deadline": 2})).await;
        case.wait_for_ready(&name, "Failed", "").await;
        let why = case.farside(&format!("why nf/{}", case.name));
        assert!(why.contains("its failed expression is true"), "{why}");
        ship(json!({"container": merged(gated(), json!({"workingDir": "/tmp"}))})).await;
        case.wait_for_ready(&name, "Ready", "").await;
        fall_ill_and_heal(&case, &name).await;

        case.change(&part, json!({"healthCheckExprs": null})).await;
        case.wait_for_ready(&part, "ReconciliationSucceeded", "").await;
        case.wait_for_ready(&name, "Ready", "").await;
        for (conditions, state) in [
            (json!([{"type": "Ready", "status": "False", "message": "no peer"}]), "NotReady"),
            (json!([]), "Ready"),
        ] {
            case.site
                .merge_patch_status(
                    &case.at_site(kind.clone(), "upf"),
                    &json!({"status": {"conditions": conditions}}),
                )
                .await
                .unwrap();
            case.wait_for_ready(&name, state, "").await;
        }
        (name, part)
    };
    let (name, part) = tokio::select! {
        biased;
        names = life => names,
        () = async { until(&case.site, &ObjectRef::new(kinds::CRD, "", "upfs.vendor.example"), |found| found.is_some()).await; vendors_operator(&case, &kind).await } => unreachable!(),
    };
    remove(&case, &name, &part).await;
}

/// The site has no route out, so a pod there serves the chart.
#[tokio::test]
async fn a_sites_own_engine_gives_the_same_status() {
    let case = Case::new("distributed").await;
    let at_site = async |manifest: Value| -> Object {
        case.site
            .apply("test", &merged(manifest, json!({"metadata": {"namespace": "default"}})))
            .await
            .unwrap()
    };
    case.origin
        .publish_chart(
            "charts/distributed",
            &chart("1.0.0", &[("templates/a.yaml", deployment("web", gated()))]),
        )
        .unwrap();
    let files = ["index.yaml", "app-1.0.0.tgz"].map(|file| {
        (
            file.to_owned(),
            BASE64_STANDARD
                .encode(
                    std::fs::read(case.layout.root().join("origin/charts/distributed").join(file))
                        .unwrap(),
                )
                .into(),
        )
    });
    at_site(object(
        &kinds::CONFIG_MAP,
        "charts",
        json!({"binaryData": serde_json::Map::from_iter(files)}),
    ))
    .await;
    let server = json!({"command": ["httpd", "-f", "-p", "8080", "-h", "/charts"], "volumeMounts": [{"name": "charts", "mountPath": "/charts"}]});
    let volumes = json!({"spec": {"template": {"spec": {"volumes": [{"name": "charts", "configMap": {"name": "charts"}}]}}}});
    at_site(merged(parsed(deployment("charts", server)), volumes)).await;
    at_site(object(
        &kinds::SERVICE,
        "charts",
        json!({"spec": {"selector": {"app": "charts"}, "ports": [{"port": 8080}]}}),
    ))
    .await;
    at_site(object(
        &kinds::HELM_REPOSITORY,
        case.name,
        json!({"spec": {"url": "http://charts.default:8080", "interval": "2s", "timeout": "2s"}}),
    ))
    .await;
    // A post-renderer runs this very program, in its image.
    let mut part = release(case.name, json!({"commonMetadata": {"labels": {"by": "site"}}}));
    part["spec"].as_object_mut().unwrap().remove("kubeConfig");
    let part = at_site(part).await.object_ref();

    let annotate = async |sites: &str| {
        case.apply(merged(
            function(case.name),
            json!({"metadata": {"annotations": {"farside.dev/engine-site": sites}}}),
        ))
        .await
    };
    let name = annotate("site-1").await;
    case.wait_for_ready(&name, "Deploying", "configmap \"gate\" not found").await;
    case.open_gate().await;
    assert!(case.farside("nf wait distributed").contains("is Ready"));
    let ready = case.wait_for_ready(&name, "Ready", "HelmRelease/default/distributed").await;
    let fields =
        ["deployedCluster", "deployedNamespace", "gitOpsSpecificStatus/0/fluxConditions/0/kind"];
    assert_eq!(
        fields.map(|field| ready.text(&format!("/status/{field}")).unwrap()),
        ["site-1", "distributed", "HelmRelease"]
    );
    assert_eq!(case.fetch(kinds::DEPLOYMENT, "web").await.label("by"), Some("site"));
    fall_ill_and_heal(&case, &name).await;

    annotate("site-9, site-1/default").await;
    let partly = case.wait_for_ready(&name, "Unknown", "site-9-kubeconfig does not exist").await;
    assert_eq!(partly.text("/status/deployedCluster"), Some("site-1,site-9"));
    annotate("site 1").await;
    case.wait_for_ready(&name, "Stalled", "write it as SITE").await;
    annotate("site-1").await;
    case.wait_for_ready(&name, "Ready", "").await;

    case.hub.delete(&name).await.unwrap();
    case.wait_for_ready(&name, "Terminating", "nobody is deleting HelmRelease/default/distributed")
        .await;
    case.site.delete(&part).await.unwrap();
    until(&case.hub, &name, |found| found.is_none()).await;
    eventually("its workload is gone", async || !case.site_has(kinds::DEPLOYMENT, "web").await)
        .await;
}
