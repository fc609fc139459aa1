//! Receivers, Alerts and Providers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aws_lc_rs::hmac;
use axum::http::{HeaderMap, StatusCode};
use farside_api::{ObjectRef, kinds};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::faults::signal_hub;
use crate::harness::{Case, TIMEOUT, eventually, until};
use crate::manifests::*;

fn signature(token: &str, body: &[u8]) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, token.as_bytes());
    format!("sha256={}", hex::encode(hmac::sign(&key, body)))
}

fn secret(name: &str, data: Value) -> Value {
    object(&kinds::SECRET, name, json!({"stringData": data}))
}

async fn has_warning(case: &Case, name: &ObjectRef, words: &str) {
    let about = format!("involvedObject.kind={},involvedObject.name={}", name.kind.name, name.name);
    eventually(words, async || {
        let events = case.hub.list_by_fields(&kinds::EVENT, &name.namespace, &about).await.unwrap();
        assert!(!json!(events).to_string().contains("hunter2"));
        events.iter().any(|event| event.text("/message").unwrap().contains(words))
    })
    .await;
}

#[tokio::test]
async fn a_signed_push_is_fetched_at_once() {
    let case = Case::new("push").await;
    let first = case.commit(&[("a.yaml", config_map("a", "1"))]).await;
    let source = case.object_ref(kinds::GIT_REPOSITORY);
    case.wait_for_ready(&source, "Succeeded", &first).await;
    let resources = json!([{"kind": "GitRepository", "name": case.name}]);
    let spec = json!({"type": "github", "events": ["ping", "push"], "secretRef": {"name": case.name}, "resources": resources});
    let name = case.apply(object(&kinds::RECEIVER, case.name, json!({"spec": spec}))).await;
    case.wait_for_ready(&name, "TokenNotFound", "Secret/default/push").await;
    case.apply(secret(case.name, json!({"token": "right-horse\n"}))).await;
    let receiver = case.wait_for_ready(&name, "Succeeded", "").await;
    let message = receiver.ready_condition().unwrap().message;
    let port = message.split([' ', ',']).find_map(|word| word.parse::<u16>().ok()).unwrap();
    let path = receiver.text("/status/webhookPath").unwrap();
    assert_eq!(path, format!("/hook/{}", farside_api::sha256_hex(b"right-horse\npushdefault")));

    let second =
        case.origin.commit("git/push", "main", &tree(&[("a.yaml", config_map("a", "2"))])).unwrap();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let post = async |path: &str, token: &str, event: &str| {
        let request = client.post(format!("http://127.0.0.1:{port}{path}")).body("{}");
        let request = request.header("x-hub-signature-256", signature(token, b"{}"));
        request.header("x-github-event", event).send().await.unwrap().status().as_u16()
    };
    eventually("the server knows the path", async || post(path, "wrong", "push").await == 400)
        .await;
    assert_eq!(post(path, "right-horse", "star").await, 400);
    assert_eq!(post("/hook/other", "right-horse", "push").await, 404);
    assert_eq!(
        case.hub.get(&source).await.unwrap().unwrap().annotation("reconcile.fluxcd.io/requestedAt"),
        Some(&*first)
    );
    assert_eq!(post(path, "right-horse", "push").await, 200);
    case.wait_for_ready(&source, "Succeeded", &second).await;

    case.change(&name, json!({"suspend": true})).await;
    eventually("it refuses", async || post(path, "right-horse", "push").await == 503).await;
    case.change(&name, json!({"suspend": false, "type": "gcr"})).await;
    case.wait_for_ready(&name, "InvalidSpec", "spec.type").await;
}

/// A server that takes notifications while it is up, and checks their signatures.
struct Webhook {
    url: String,
    is_up: Arc<AtomicBool>,
    received: mpsc::UnboundedReceiver<Value>,
}

impl Webhook {
    async fn start(case: &Case) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/hunter2", listener.local_addr().unwrap());
        let is_up = Arc::new(AtomicBool::new(true));
        let (sender, received) = mpsc::unbounded_channel();
        let is_open = is_up.clone();
        let receive = async move |headers: HeaderMap, body: axum::body::Bytes| {
            if !is_open.load(Ordering::SeqCst) {
                return StatusCode::SERVICE_UNAVAILABLE;
            }
            assert_eq!(headers["x-signature"], signature("hunter2", &body));
            assert_eq!(headers["x-team"], "core");
            sender.send(serde_json::from_slice(&body).unwrap()).unwrap();
            StatusCode::OK
        };
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(receive)).into_future());
        let webhook = Self { url, is_up, received };
        case.apply(secret(
            case.name,
            json!({"address": webhook.url, "token": "hunter2", "headers": "X-Team: core"}),
        ))
        .await;
        let spec = json!({"type": "generic-hmac", "secretRef": {"name": case.name}});
        case.apply(object(&kinds::PROVIDER, case.name, json!({"spec": spec}))).await;
        webhook
    }

    async fn next(&mut self) -> Value {
        tokio::time::timeout(TIMEOUT, self.received.recv()).await.unwrap().unwrap()
    }
}

fn alert(case: &Case, spec: Value) -> Value {
    object(
        &kinds::ALERT,
        case.name,
        json!({"spec": merged(json!({"providerRef": {"name": case.name}}), spec)}),
    )
}

#[tokio::test]
async fn a_stopped_rollout_reaches_someone() {
    let case = Case::new("alerted").await;
    let mut webhook = Webhook::start(&case).await;
    let sources = json!([{"kind": "Rollout", "name": "*"}, {"kind": "Bucket", "name": "*"}]);
    let spec = json!({"eventSeverity": "error", "eventSources": sources, "eventMetadata": {"team": "core"}});
    let name = case.apply(alert(&case, spec)).await;
    has_warning(&case, &name, "the kind Bucket is not supported").await;
    let template = json!({"values": {"word": "one", "image": NO_IMAGE}});
    // Other tests add Sites to this hub.
    let labels = json!({"alerted": "yes"});
    case.label("site-1", labels.clone()).await;
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    case.apply(case.app_set(spec)).await;
    case.exceed_progress_deadline(1, "ImagePull").await;
    let notification = loop {
        let notification = webhook.next().await;
        assert_eq!(notification["severity"], "error");
        if notification["involvedObject"]["name"] == "alerted-1" {
            break notification;
        }
    };
    assert_eq!(notification["reason"], "Stopped");
    assert!(
        notification["message"].as_str().unwrap().contains("cannot pull the image"),
        "{notification}"
    );
    assert_eq!(notification["metadata"], json!({"team": "core"}));
    case.delete(&name).await;
    case.delete(&case.object_ref(kinds::APP_SET)).await;
}

#[tokio::test]
async fn notifications_outlast_a_service_that_is_down_and_a_restart() {
    let case = Case::alone("notified").await;
    let mut webhook = Webhook::start(&case).await;
    let sources = json!([{"kind": "GitRepository", "name": case.name}]);
    let name = case
        .apply(alert(&case, json!({"eventSources": sources, "exclusionList": ["absent"]})))
        .await;
    let source = case.object_ref(kinds::GIT_REPOSITORY);
    let commit = async |word| {
        let commit = case.commit(&[("a.yaml", config_map("a", word))]).await;
        case.wait_for_ready(&source, "Succeeded", &commit).await;
        json!(format!("main@sha1:{commit}"))
    };
    let first = commit("1").await;
    assert_eq!(webhook.next().await["metadata"]["revision"], first);
    until(&case.hub, &name, |found| {
        found.unwrap().annotation("farside.dev/notified-until").is_some()
    })
    .await;

    webhook.is_up.store(false, Ordering::SeqCst);
    let missed = [commit("2").await, commit("3").await];
    has_warning(&case, &name, "answered 503").await;
    case.change(&source, json!({"ref": {"branch": "absent"}})).await;
    has_warning(&case, &source, "no branch absent").await;
    signal_hub(&case, Signal::KILL);
    webhook.is_up.store(true, Ordering::SeqCst);
    for revision in missed {
        assert_eq!(webhook.next().await["metadata"]["revision"], revision);
    }
    let last = commit("4").await;
    assert_eq!(webhook.next().await["metadata"]["revision"], last);

    let provider = case.object_ref(kinds::PROVIDER);
    case.change(&provider, json!({"type": "pagerduty"})).await;
    has_warning(&case, &provider, "spec.type").await;
    for name in [name, provider, source] {
        case.delete(&name).await;
    }
}
