//! What a process whose Lease has lapsed may still do. A hub or an operator ends when it finds its
//! Lease gone, so their parts run here instead, as in the moment before that.

use axum::http::{StatusCode, Uri};
use farside_api::gnmic::{self, rest};
use farside_api::{Digest, Kind, ObjectRef, kinds};
use farside_artifacts::{BlobRepository, UploadStore};
use farside_cluster::lease::{LeaderRole, Leadership};
use farside_cluster::{Clusters, TrustedNamespaces, ensure_crds};
use farside_telemetry::Operator;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

use crate::apps::assert_contains;
use crate::bare::Bare;
use crate::faults::lease;
use crate::harness::{free_port, in_separate_process, until};
use crate::manifests::merged;
use crate::telemetry::resources;

/// A server whose every answer the test gives.
struct StandIn(mpsc::UnboundedReceiver<Request>);

struct Request {
    uri: Uri,
    answer: oneshot::Sender<(StatusCode, String)>,
}

impl StandIn {
    fn serve(listener: TcpListener) -> Self {
        let (seen, requests) = mpsc::unbounded_channel();
        let pass_on = async move |uri| {
            let (answer, answered) = oneshot::channel();
            let _ = seen.send(Request { uri, answer });
            answered.await.unwrap_or((StatusCode::NOT_FOUND, String::new()))
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(pass_on)).into_future());
        Self(requests)
    }

    /// The next request that is not for `usual`. Those get `text`.
    async fn next_but(&mut self, usual: &str, text: &str) -> Request {
        loop {
            let request = self.0.recv().await.unwrap();
            if !request.uri.to_string().contains(usual) {
                return request;
            }
            let _ = request.answer.send((StatusCode::OK, text.into()));
        }
    }
}

/// Leads until `term` ends, and gives its outcome. From then on this process has no Lease.
pub async fn lead_during<T>(bare: &Bare, term: impl Future<Output = T>) -> T {
    let mut leader = Leadership::acquire(&bare.cluster, LeaderRole::Hub, "test").await.unwrap();
    leader.fence();
    let outcome = tokio::select! {
        outcome = term => outcome,
        lost = leader.keep_renewing() => panic!("{lost}"),
    };
    leader.release().await.unwrap();
    outcome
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
    bare.cluster.merge_patch_status(&pod, &json!({"status": status})).await.unwrap();
}

#[test]
fn a_push_that_a_collector_refused_is_not_tried_again() {
    in_separate_process(&[], async {
        let bare = Bare::start("lapsed-push").await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let mut collector = StandIn::serve(listener);
        ensure_crds(&bare.cluster, gnmic::crds()).await.unwrap();
        let clusters = Clusters::new(bare.cluster.clone(), TrustedNamespaces::Everyone);
        tokio::spawn(Operator::new(clusters, "cluster.local".into(), None).run(None));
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

const KEPT: &[u8] = b"kept";
const LAPSED: &str = "Lease has lapsed";

/// A shelf with one blob.
async fn repository(bare: &Bare, store: &str) -> BlobRepository {
    let repository =
        UploadStore::open(&bare.folder, Some(store)).await.unwrap().archives("default");
    repository.local.put(&Digest::sha256(KEPT), KEPT).unwrap();
    repository
}

#[test]
fn the_store_neither_loses_nor_gains_a_blob() {
    in_separate_process(&[], async {
        let bare = Bare::start("lapsed-store").await;
        let shared = tempfile::tempdir().unwrap();
        let repository = repository(&bare, &format!("file://{}", shared.path().display())).await;
        let kept = Digest::sha256(KEPT);
        let late = Digest::sha256(b"late");
        lead_during(&bare, repository.ensure_stored(&kept)).await.unwrap();
        repository.retain(|_, _| false).await.unwrap();
        assert!(repository.local.has(&kept));
        repository.local.put(&late, b"late").unwrap();
        assert_contains(&repository.ensure_stored(&late).await.unwrap_err().to_string(), &[LAPSED]);
        let stored = shared.path().join("packages/default/v1/sha256").read_dir().unwrap();
        assert_eq!(Vec::from_iter(stored.map(|entry| entry.unwrap().file_name())), [kept.hex()]);
    });
}

#[test]
fn a_removal_that_s3_refused_is_not_tried_again() {
    let endpoint = format!("http://127.0.0.1:{}", free_port());
    let variables = [
        ("AWS_ENDPOINT", endpoint.as_str()),
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_ACCESS_KEY_ID", "user"),
        ("AWS_SECRET_ACCESS_KEY", "password"),
    ];
    in_separate_process(&variables, async {
        let endpoint = std::env::var("AWS_ENDPOINT").unwrap();
        let listener = TcpListener::bind(endpoint.trim_start_matches("http://")).await.unwrap();
        let mut bucket = StandIn::serve(listener);
        let bare = Bare::start("lapsed-s3").await;
        let listing = format!(
            "<ListBucketResult><Contents><Key>packages/default/v1/sha256/{}</Key><Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>",
            Digest::sha256(KEPT).hex()
        );
        let sweep = async { repository(&bare, "s3://edge").await.retain(|_, _| false).await };
        let refuse = async {
            let removal = lead_during(&bare, bucket.next_but("list-type", &listing)).await;
            assert_contains(&removal.uri.to_string(), &["delete"]);
            removal.answer.send((StatusCode::SERVICE_UNAVAILABLE, String::new())).unwrap();
            bucket.next_but("list-type", &listing).await
        };
        tokio::select! {
            outcome = sweep => assert_contains(&outcome.unwrap_err().to_string(), &[LAPSED]),
            again = refuse => panic!("it asked for {}", again.uri),
        }
    });
}

#[test]
fn a_lease_among_delivered_objects_is_not_written() {
    in_separate_process(&[], async {
        let bare = Bare::start("lapsed-delivery").await;
        let theirs = ObjectRef { name: "theirs".into(), ..lease() }.manifest(json!({}));
        let made = lead_during(&bare, bare.cluster.apply("test", &theirs)).await.unwrap();
        assert_contains(
            &bare.cluster.delete(&made.object_ref()).await.unwrap_err().to_string(),
            &[LAPSED],
        );
    });
}
