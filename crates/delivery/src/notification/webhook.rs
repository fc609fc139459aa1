//! The HTTP server of all Receivers. A webhook only asks for a reconcile, so any replica may take it.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use farside_api::flux::{REQUESTED_AT, ReceiverSpec};
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_cluster::{ClusterError, Clusters, Observer};
use serde_json::json;
use tokio::net::TcpListener;

use super::receiver::{TOKEN, webhook_path};
use super::signature::{event_name, is_authentic};
use super::{FLUX_KINDS, resolve, secret_text};

const MAX_BODY_BYTES: usize = 3 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

type Refusal = (StatusCode, &'static str);
const NOT_FOUND: Refusal = (StatusCode::NOT_FOUND, "no Receiver has this path\n");

struct Server {
    clusters: Arc<Clusters>,
    observer: Observer,
}

pub async fn serve_webhooks(clusters: Arc<Clusters>, listener: TcpListener) -> std::io::Result<()> {
    let server = Arc::new(Server { clusters, observer: Observer::default() });
    axum::serve(listener, axum::Router::new().fallback(receive).with_state(server)).await
}

fn unavailable(error: ClusterError) -> Refusal {
    tracing::warn!(%error, "cannot act on a webhook");
    (StatusCode::SERVICE_UNAVAILABLE, "the cluster's API failed; send it again\n")
}

async fn receive(State(server): State<Arc<Server>>, request: Request) -> Result<(), Refusal> {
    let (head, body) = request.into_parts();
    let path = Some(head.uri.path());
    let hub = server.clusters.hub();
    let receivers =
        server.observer.list(hub, &kinds::RECEIVER, "", "").await.map_err(unavailable)?;
    for receiver in receivers.iter().filter(|receiver| receiver.text("/status/webhookPath") == path)
    {
        let Ok(spec) = receiver.spec::<ReceiverSpec>() else { continue };
        let name = ObjectRef::new(kinds::SECRET, receiver.namespace(), &spec.secret_ref.name);
        // A status alone does not make a path its own.
        let secret = hub.get(&name).await.map_err(unavailable)?;
        let Some(secret) =
            secret.filter(|secret| webhook_path(receiver, secret).as_deref() == path)
        else {
            continue;
        };
        if spec.suspend || !receiver.conditions().is_true(READY) {
            return Err((
                StatusCode::SERVICE_UNAVAILABLE,
                "the Receiver is suspended or not Ready\n",
            ));
        }
        let body =
            tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, MAX_BODY_BYTES)).await;
        let too_large =
            (StatusCode::PAYLOAD_TOO_LARGE, "the body must be at most 3 MiB, and arrive in 30s\n");
        let body = body.ok().and_then(Result::ok).ok_or(too_large)?;
        check(&spec, &secret, &head.headers, &body)?;
        return server.request_reconciles(receiver, &spec).await;
    }
    Err(NOT_FOUND)
}

fn check(
    spec: &ReceiverSpec,
    secret: &Object,
    headers: &HeaderMap,
    body: &[u8],
) -> Result<(), Refusal> {
    if !secret_text(secret, TOKEN)
        .is_some_and(|token| is_authentic(spec.type_, &token, headers, body))
    {
        return Err((StatusCode::BAD_REQUEST, "the signature or token is not the Receiver's\n"));
    }
    let event = event_name(spec.type_, headers).unwrap_or_default();
    if !spec.events.is_empty()
        && !spec.events.iter().any(|allowed| allowed.eq_ignore_ascii_case(event))
    {
        return Err((
            StatusCode::BAD_REQUEST,
            "the Receiver's spec.events does not list this event\n",
        ));
    }
    Ok(())
}

impl Server {
    /// One object that is missing keeps no other from being reconciled.
    async fn request_reconciles(
        &self,
        receiver: &Object,
        spec: &ReceiverSpec,
    ) -> Result<(), Refusal> {
        let hub = self.clusters.hub();
        let patch = json!({"metadata": {"annotations": {REQUESTED_AT: jiff::Timestamp::now()}}});
        let missing = (
            StatusCode::INTERNAL_SERVER_ERROR,
            "an object in the Receiver's spec.resources does not exist\n",
        );
        let mut outcome = Ok(());
        for selector in &spec.resources {
            let name =
                resolve(&self.clusters, receiver, selector, &FLUX_KINDS).map_err(|_| missing)?;
            let mut selected =
                self.observer.list(hub, &name.kind, "", "").await.map_err(unavailable)?;
            selected.retain(|object| {
                object.namespace() == name.namespace && selector.matches_name(object.name())
            });
            if selected.is_empty() && selector.name != "*" {
                outcome = Err(missing);
            }
            for object in selected.iter().filter(|object| selector.matches_labels(object)) {
                let patched = hub.merge_patch(&object.object_ref(), &patch).await;
                outcome = outcome.and(patched.map(drop).map_err(unavailable));
            }
        }
        outcome
    }
}
