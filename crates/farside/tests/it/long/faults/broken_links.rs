//! Releases on a cluster that the hub dials itself, with no tunnel to watch over the link.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use farside_api::{ObjectRef, kinds};
use serde_json::{Value, json};
use socket2::{SockFilter, SockRef, Socket};
use tokio::net::{TcpListener, TcpStream};

use crate::bare::Bare;
use crate::faults::hub_runs_a_program;
use crate::harness::{Case, eventually, until};
use crate::manifests::*;

#[derive(Default)]
struct Link {
    connections: Mutex<Vec<Socket>>,
    refuses_helm: AtomicBool,
}

impl Link {
    /// Lays one to `bare`, and gives the part of a spec that delivers over it.
    async fn to(bare: &Bare, case: &Case) -> (Arc<Self>, Value) {
        let link = Arc::<Self>::default();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut kubeconfig: Value =
            std::fs::read_to_string(bare.folder.join("kubeconfig")).unwrap().parse().unwrap();
        kubeconfig["clusters"][0]["cluster"]["server"] =
            format!("https://{}", listener.local_addr().unwrap()).into();
        let secret = json!({"stringData": {"value": kubeconfig.to_string()}});
        case.apply(object(&kinds::SECRET, case.name, secret)).await;
        let state = link.clone();
        let port = bare.cluster.config().cluster_url.port_u16().unwrap();
        let layout = case.layout;
        tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                if !(state.refuses_helm.load(Ordering::Relaxed) && hub_runs_a_program(layout)) {
                    let mut far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
                    let ends = [&near, &far].map(|end| SockRef::from(end).try_clone().unwrap());
                    state.connections.lock().unwrap().extend(ends);
                    tokio::spawn(async move {
                        tokio::io::copy_bidirectional(&mut near, &mut far).await
                    });
                }
            }
        });
        let spec =
            json!({"kubeConfig": {"secretRef": {"name": case.name}}, "targetNamespace": "default"});
        (link, spec)
    }
}

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn a_hook_is_seen_to_end_though_its_watch_went_silent() {
    let case = Case::alone("silent-link").await;
    let bare = Bare::start("silent-link").await;
    let (link, spec) = Link::to(&bare, &case).await;
    case.publish("1.0.0", &[("templates/hook.yaml", job("first", Some("pre-install"), json!({})))])
        .await;
    let name = case.apply(release(case.name, merged(spec, json!({"timeout": "1h"})))).await;
    let hook = ObjectRef::new(kinds::JOB, "default", "first");
    until(&bare.cluster, &hook, |found| found.is_some()).await;
    eventually("the hook is watched", async || {
        let request = axum::http::Request::get("/metrics").body(Vec::new()).unwrap();
        let metrics = bare.cluster.client().request_text(request).await.unwrap();
        metrics.lines().any(|line| {
            line.starts_with("apiserver_longrunning_requests{")
                && line.contains(r#"resource="jobs""#)
                && !line.ends_with(" 0")
        })
    })
    .await;
    // As a NAT that has forgotten them: no packet of theirs gets through, and new ones work.
    let drop_all = SockFilter::new(0x06, 0, 0, 0);
    for connection in link.connections.lock().unwrap().iter() {
        connection.attach_filter(std::slice::from_ref(&drop_all)).unwrap();
    }
    // If a write is lost with them, the install starts over, with a new hook.
    let finish_each = async {
        loop {
            bare.finish_job(&hook).await;
            until(&bare.cluster, &hook, |job| {
                job.is_some_and(|job| job.at("/status/succeeded").is_none())
            })
            .await;
        }
    };
    tokio::select! {
        _ = case.wait_for_ready(&name, "InstallSucceeded", "") => case.delete(&name).await,
        () = finish_each => {}
    }
}

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn a_rollback_that_cannot_reach_its_cluster_is_an_outage_and_goes_on() {
    let case = Case::alone("cut-rollback").await;
    let bare = Bare::start("cut-rollback").await;
    let (link, spec) = Link::to(&bare, &case).await;
    case.publish("1.0.0", &[("templates/a.yaml", config_map("a", "1"))]).await;
    let upgrade =
        json!({"upgrade": {"timeout": "15s", "remediation": {"remediateLastFailure": true}}});
    let name = case.apply(release(case.name, merged(spec, upgrade))).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    // No controller is there to run it.
    case.publish("2.0.0", &[("templates/web.yaml", deployment("web", json!({})))]).await;
    case.wait_for_ready(&name, "Progressing", "waiting for Deployment").await;
    link.refuses_helm.store(true, Ordering::Relaxed);
    let cut =
        case.wait_for_ready(&name, "ClusterUnreachable", "the hub cannot reach the site: ").await;
    assert_eq!(cut.conditions().get("Remediated"), None);
    link.refuses_helm.store(false, Ordering::Relaxed);
    let undone = case.wait_for_ready(&name, "RollbackSucceeded", "").await;
    assert_eq!(undone.integer("/status/upgradeFailures"), Some(1));
    case.delete(&name).await;
}
