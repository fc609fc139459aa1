//! What an operator whose Lease has lapsed may still do to a collector.

use axum::http::{StatusCode, Uri};
use farside_api::gnmic::{self, rest};
use farside_api::{Kind, ObjectRef, kinds};
use farside_cluster::lease::{Leadership, Seat};
use farside_cluster::{Clusters, Trust, ensure_crds};
use farside_telemetry::Operator;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};

use super::resources;
use crate::bare::Bare;
use crate::lab::{PATIENCE, in_own_process, until};
use crate::manifests::merged;

#[derive(Debug, PartialEq)]
enum Request {
    /// The first of each new contact.
    Greeting,
    Push,
}

/// A collector that refuses each request but for its list, once the sender given with it is dropped.
async fn busy_collector() -> (u16, mpsc::UnboundedReceiver<(Request, oneshot::Sender<()>)>) {
    let (seen, requests) = mpsc::unbounded_channel();
    let answer = async move |uri: Uri| {
        let request = match uri.path() {
            rest::TARGETS => return (StatusCode::OK, "[]"),
            rest::APPLY => Request::Push,
            path if path == format!("{}/targets", rest::EVENTS) => Request::Greeting,
            _ => return (StatusCode::NOT_FOUND, ""),
        };
        let (hold, held) = oneshot::channel();
        let _ = seen.send((request, hold));
        let _ = held.await;
        (StatusCode::SERVICE_UNAVAILABLE, "")
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    (port, requests)
}

/// As the controller manager and a kubelet would, were they here.
async fn start_pod(bare: &Bare, port: u16) {
    let set = ObjectRef::new(kinds::STATEFUL_SET, "default", "gnmic-c");
    let set = until(&bare.cluster, &set, |found| found.is_some()).await;
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "gnmic-c", "uid": set.uid()});
    let container =
        json!({"name": "gnmic", "image": "i", "ports": [{"name": "rest", "containerPort": port}]});
    let pod = ObjectRef::new(kinds::POD, "default", "gnmic-c-0");
    let manifest = merged(
        pod.manifest(json!({"spec": {"containers": [container]}})),
        json!({"metadata": {"labels": set.at("/spec/template/metadata/labels"), "ownerReferences": [owner]}}),
    );
    let account = ObjectRef::new(Kind::new("v1", "ServiceAccount"), "default", "default");
    bare.put(&account.manifest(json!({}))).await;
    bare.cluster.apply("test", &manifest).await.unwrap();
    let status = json!({"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]});
    bare.cluster.merge_status(&pod, &json!({"status": status})).await.unwrap();
}

/// `farside operator` ends when it finds its Lease gone, so its controller runs here instead, as in
/// the moment before that.
#[test]
fn a_refused_push_is_not_tried_again_after_the_lease() {
    in_own_process(async {
        let (bare, (port, mut requests)) = (Bare::start("lapsed").await, busy_collector().await);
        let mut next = async || tokio::time::timeout(PATIENCE, requests.recv()).await.unwrap();
        ensure_crds(&bare.cluster, gnmic::crds()).await.unwrap();
        let mut leader = Leadership::acquire(&bare.cluster, Seat::Operator, "test").await.unwrap();
        leader.fence();
        let clusters = Clusters::new(bare.cluster.clone(), Trust::Everyone);
        let operator = Operator::new(clusters, "cluster.local".into(), None).run(None);
        let first_push = async {
            bare.put(&resources("default", "Cluster c: {image: i}")[0]).await;
            start_pod(&bare, port).await;
            loop {
                if let (Request::Push, unanswered) = next().await.unwrap() {
                    break unanswered;
                }
            }
        };
        tokio::pin!(operator);
        let unanswered = tokio::select! {
            push = first_push => push,
            lost = leader.hold() => panic!("{lost}"),
            () = &mut operator => panic!("the operator ended"),
        };
        // A renewal that was cut off may fail the write, but the term ends before that.
        let _ = leader.release().await;
        drop(unanswered);
        tokio::select! {
            after = next() => assert_eq!(after.unwrap().0, Request::Greeting),
            () = operator => panic!("the operator ended"),
        }
    });
}
