//! What is built on the engine, with Flux in its place.

use std::process::Command;

use farside_api::app::AppState;
use farside_api::rollout::RolloutStatus;
use farside_api::{ObjectRef, kinds};
use farside_sandbox::{Flux, FluxController};
use serde_json::json;

use super::controllers;
use crate::apps::{assert_contains, values};
use crate::harness::{Case, DedicatedSandbox, FARSIDE, eventually, failed, succeeded};
use crate::manifests::*;

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn the_demo_runs_its_tour() {
    let sandbox = DedicatedSandbox::folder("flux-demo").await;
    let farside = |line: &str| {
        let mut command = Command::new(FARSIDE);
        succeeded(
            command.args(line.split(' ')).arg("--dir").arg(sandbox.layout.root()).output().unwrap(),
        )
    };
    farside("sandbox up --sites 0");
    drop(controllers::install(sandbox.layout).await);
    farside("sandbox down");
    let flux = controllers::start(sandbox.layout);
    assert_contains(&farside("demo --exit"), &["That is the tour"]);
    drop(flux);
    let log = std::fs::read_to_string(sandbox.layout.root().join("flux/log/helm-controller.log"));
    assert_contains(&log.unwrap(), &["gateway-site-2", "pager", "siren"]);
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn an_app_is_updated_and_recovers() {
    let case = Case::on_flux("flux-app").await;
    let keeps = "maintain_user_overrides: true";
    let good = [("web", values(json!({"pod": true}))), ("old", json!({}))];
    case.farside(&format!(
        "app upload {} --site site-1 --wait",
        case.armada("1.0-1", keeps, &good)
    ));
    case.farside("app override set flux-app web --set word=first");
    case.farside("app apply flux-app --wait");
    let pods = case.pods("web").await;

    let broken = [good[0].clone(), ("once", values(json!({"job": "false"})))];
    let refusal =
        case.refusal(&format!("app update {} --wait", case.fluxed("2.0-1", keeps, &broken)));
    assert_contains(&refusal, &["the update to 2.0-1 failed, and 1.0-1 is back", "p-once"]);
    case.farside(&format!("app update {} --wait", case.fluxed("2.0-2", keeps, &good[..1])));
    case.reaches(&case.app(), AppState::Applied, "2.0-2").await;
    assert_eq!((case.pods("web").await, case.word("old").await), (pods, None));

    case.farside("app override set flux-app web --set word=second");
    case.farside("app apply flux-app --wait");
    assert_eq!(case.word("web").await.unwrap(), "second");
    case.farside("app remove flux-app --wait");
    assert_eq!(case.word("web").await, None);
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn a_rollout_rolls_back_and_an_undo_says_what_it_waits_for() {
    let case = Case::on_flux("flux-set").await;
    let template = json!({"timeout": "40s", "values": {"word": "one"}});
    case.apply(
        case.app_set(json!({"selector": {}, "template": template, "rollout": {"rollBack": true}})),
    )
    .await;
    succeeded(case.watch());

    case.set_values(json!({"word": "two", "image": NO_IMAGE})).await;
    assert_contains(&failed(case.watch()), &["cannot pull the image"]);
    case.until_rollout("flux-set-2", |status| status.counts.undone == 1).await;
    assert_eq!(case.word_at("site-1").await.unwrap(), "one");

    // Flux does not interrupt its wait for this one.
    case.set_values(json!({"word": "three"})).await;
    let function = ObjectRef::new(kinds::NF_DEPLOYMENT, "default", "flux-set.site-1");
    eventually("it is applied", async || case.word_at("site-1").await.unwrap() == "three").await;
    case.wait_for_ready(&function, "Deploying", "cannot pull the image").await;
    succeeded(case.rollout("undo", ""));
    let waiting = "waits until Flux has finished with the one before";
    case.wait_for_ready(&function, "Deploying", waiting).await;
    // The failure of the version that it leaves is not the undo's.
    let has_ended = |status: &RolloutStatus| status.counts.undone + status.counts.failed > 0;
    assert_eq!(case.until_rollout("flux-set-3", has_ended).await.counts.undone, 1);
    assert_eq!(case.word_at("site-1").await.unwrap(), "one");
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn a_product_is_installed_upgraded_and_removed() {
    let sandbox = DedicatedSandbox::folder("flux-product").await;
    let mut up = Command::new(FARSIDE);
    succeeded(
        up.args(["sandbox", "up", "--sites=1", "--dir"])
            .arg(sandbox.layout.root())
            .output()
            .unwrap(),
    );
    let case = Case::on(sandbox.layout, "beacon", None).await;
    let (product, instance) = case.example(|_| Vec::new()).await;
    Flux::install(&case.site).await.unwrap();
    eventually("the operator's engine is off", async || {
        let log = case.run("site-1", "kubectl -n farside-system logs deployment/farside-operator");
        String::from_utf8_lossy(&log.stdout).contains("the engine is off")
    })
    .await;

    // Flux runs on this machine, and reaches the chart's Service through this proxy.
    let charts = case.layout.root().join("origin/charts/beacon");
    let serve =
        async move |uri: axum::http::Uri| std::fs::read(charts.join(&uri.path()[1..])).unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(serve)).into_future());
    let _flux = Flux::start(case.layout, "site-1", &FluxController::ALL, |_, command| {
        command.env("HTTP_PROXY", &proxy);
    });

    case.label_clock("node-1", Some("ptp")).await;
    case.put(&product).await;
    let name = case.put(&instance).await;
    case.is_ready(&name).await;
    let releases = async || case.site.list(&kinds::HELM_RELEASE, "", "").await.unwrap();
    let installed = releases().await;
    assert!(!installed.is_empty());
    assert!(installed.iter().all(|release| release.text("/status/helmChart").is_some()));

    let next = crate::products::version(&product, "9.0.0");
    case.put(&next).await;
    case.edit(&name, json!({"version": "9.0.0"})).await;
    case.is_ready(&name).await;
    case.site.delete(&name).await.unwrap();
    case.wait_for_deletion(&name).await;
    assert!(releases().await.is_empty());
}
