//! What a controller whose Lease has lapsed may still do, outside Kubernetes. A hub or an operator
//! ends when it finds its Lease gone, so the controllers run here instead, as in the moment before.

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use farside_api::app::{ChartSource, GitSource, Image};
use farside_api::gnmic::{self, rest};
use farside_api::{Digest, Kind, ObjectRef, farside_crds, flux_crds, kinds};
use farside_apps::{Fetch, Fetched, Library, Login};
use farside_artifacts::{Blobs, Depot};
use farside_cluster::lease::{Leadership, Seat};
use farside_cluster::{Clusters, Trust, ensure_crds};
use farside_telemetry::Operator;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

use crate::bare::Bare;
use crate::lab::{PATIENCE, free_port, in_own_process, until};
use crate::manifests::merged;
use crate::telemetry::resources;

/// A server whose every answer the test gives.
struct StandIn(mpsc::UnboundedReceiver<Request>);

struct Request {
    method: Method,
    uri: Uri,
    answer: oneshot::Sender<(StatusCode, String)>,
}

impl StandIn {
    fn serve(listener: TcpListener) -> Self {
        let (seen, requests) = mpsc::unbounded_channel();
        let pass_on = async move |method, uri| {
            let (answer, answered) = oneshot::channel();
            let _ = seen.send(Request { method, uri, answer });
            answered.await.unwrap_or((StatusCode::NOT_FOUND, String::new()))
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(pass_on)).into_future());
        Self(requests)
    }

    /// The next request that is not for `usual`. Those get `text`.
    async fn next_but(&mut self, usual: &str, text: &str) -> Request {
        loop {
            let request = tokio::time::timeout(PATIENCE, self.0.recv()).await.unwrap().unwrap();
            if !request.uri.to_string().contains(usual) {
                return request;
            }
            let _ = request.answer.send((StatusCode::OK, text.into()));
        }
    }
}

/// Leads until `term` ends, and gives its outcome. From then on this process has no Lease.
async fn lead_during<T>(bare: &Bare, term: impl Future<Output = T>) -> T {
    let mut leader = Leadership::acquire(&bare.cluster, Seat::Hub, "test").await.unwrap();
    leader.fence();
    let outcome = tokio::select! {
        outcome = term => outcome,
        lost = leader.hold() => panic!("{lost}"),
    };
    // A renewal that was cut off may fail this write, but the term ends before it.
    let _ = leader.release().await;
    outcome
}

fn clusters(bare: &Bare) -> Arc<Clusters> {
    Clusters::new(bare.cluster.clone(), Trust::Everyone)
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

#[test]
fn a_push_that_a_collector_refused_is_not_tried_again() {
    in_own_process(&[], async {
        let (bare, listener) =
            (Bare::start("lapsed-push").await, TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (port, mut collector) =
            (listener.local_addr().unwrap().port(), StandIn::serve(listener));
        ensure_crds(&bare.cluster, gnmic::crds()).await.unwrap();
        tokio::spawn(Operator::new(clusters(&bare), "cluster.local".into(), None).run(None));
        let first_push = async {
            bare.put(&resources("default", "Cluster c: {image: i}")[0]).await;
            start_pod(&bare, port).await;
            loop {
                let request = collector.next_but(rest::TARGETS, "[]").await;
                if request.uri == rest::APPLY {
                    break request;
                }
            }
        };
        let push = lead_during(&bare, first_push).await;
        push.answer.send((StatusCode::SERVICE_UNAVAILABLE, String::new())).unwrap();
        // In place of the second try, it starts its contact anew.
        let next = collector.next_but(rest::TARGETS, "[]").await.uri;
        assert!(next.path().starts_with(rest::EVENTS), "{next}");
    });
}

#[test]
fn a_sweep_of_the_store_removes_nothing_more() {
    let endpoint = format!("http://127.0.0.1:{}", free_port());
    let variables = [
        ("AWS_ENDPOINT", endpoint.as_str()),
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_ACCESS_KEY_ID", "user"),
        ("AWS_SECRET_ACCESS_KEY", "password"),
    ];
    in_own_process(&variables, async {
        let endpoint = std::env::var("AWS_ENDPOINT").unwrap();
        let listener = TcpListener::bind(endpoint.trim_start_matches("http://")).await.unwrap();
        let (mut bucket, bare) = (StandIn::serve(listener), Bare::start("lapsed-sweep").await);
        ensure_crds(&bare.cluster, [farside_crds(), flux_crds()].concat()).await.unwrap();
        let (hex, name) = ("ab".repeat(32), ObjectRef::new(kinds::APP_PACKAGE, "default", "old"));
        let package = merged(
            name.manifest(json!({"spec": {"digest": format!("sha256:{hex}")}})),
            json!({"metadata": {"finalizers": ["farside.dev/apps"]}}),
        );
        bare.cluster.delete(&bare.put(&package).await).await.unwrap();

        let (clusters, folder) = (clusters(&bare), bare.folder.clone());
        let hub = async move {
            let depot = Depot::open(&folder, Some("s3://edge")).await.unwrap();
            let info = json!({"sitesAddress": "", "proxyAddress": "", "ca.crt": ""});
            let info = serde_json::from_value(info).unwrap();
            farside_apps::run(Library::new(clusters, depot, info, Box::new(Offline))).await;
        };
        let first_list = async {
            tokio::spawn(hub);
            bucket.next_but("delimiter=", "<ListBucketResult/>").await
        };
        let list = lead_during(&bare, first_list).await;
        assert!(list.uri.query().unwrap().contains("default%2Fv1"), "{}", list.uri);
        let archive = format!(
            "<Key>packages/default/v1/sha256/{hex}</Key><Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
        );
        let listed = format!("<ListBucketResult><Contents>{archive}</Contents></ListBucketResult>");
        list.answer.send((StatusCode::OK, listed)).unwrap();
        // In place of a removal, it goes on to list the images.
        let next = bucket.next_but("delimiter=", "").await;
        assert!(
            next.method == Method::GET && next.uri.query().unwrap().contains("images"),
            "{} {}",
            next.method,
            next.uri
        );
    });
}

struct Offline;

impl Fetch for Offline {
    fn file<'a>(&'a self, _: &'a str, _: Login) -> Fetched<'a, Vec<u8>> {
        unreachable!()
    }

    fn chart<'a>(&'a self, _: &'a ChartSource, _: Login) -> Fetched<'a, Vec<u8>> {
        unreachable!()
    }

    fn folder<'a>(&'a self, _: &'a GitSource, _: Login) -> Fetched<'a, Vec<Value>> {
        unreachable!()
    }

    fn image<'a>(&'a self, _: &'a Image, _: Login, _: &'a Blobs) -> Fetched<'a, Digest> {
        unreachable!()
    }
}
