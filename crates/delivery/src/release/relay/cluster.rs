//! helm's connection to its cluster. The URL holds a random token that only this helm is told.
//!
//! It also moves the requests for helm's records: Flux's API lets those lie in another namespace
//! than the release's, and the helm command does not.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::request::Parts;
use axum::http::{Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use farside_api::flux::ReleaseAddress;
use farside_api::{Error, Result, transient};
use farside_cluster::lease::check_leadership;
use farside_cluster::{Cluster, SITE_UNREACHABLE_PREFIX, innermost_error, single_context};
use kube::Client;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::RenderReads;
use crate::release::helm::MANAGER;

const RECORD_PREFIX: &str = "sh.helm.release.v1.";
pub(super) const RECORD_SELECTOR: &str = "owner%3Dhelm";
const APPLY_PATCH: &str = "application/apply-patch+yaml";
const MAX_REQUEST_BYTES: usize = 16 << 20;

/// Serves until dropped.
pub struct ClusterRelay<'a> {
    url: String,
    cluster: &'a Cluster,
    _server: JoinSet<std::io::Result<()>>,
}

/// What becomes of helm's requests.
pub enum Route {
    /// They go to the cluster, for this release.
    Forward(ReleaseAddress),
    Render(Arc<RenderReads>),
}

struct RelayState {
    client: Client,
    route: Route,
    prefix: String,
}

impl<'a> ClusterRelay<'a> {
    pub async fn start(cluster: &'a Cluster, route: Route) -> Result<Self> {
        let mut token = [0; 16];
        aws_lc_rs::rand::fill(&mut token)
            .map_err(|_| transient!("the system gives no randomness"))?;
        let (listener, local) = super::listen().await?;
        let prefix = format!("/{}", hex::encode(token));
        let url = format!("http://{local}{prefix}");
        let client = match route {
            Route::Forward(_) => cluster.untimed_client(),
            Route::Render(_) => cluster.client().clone(),
        };
        let state = Arc::new(RelayState { client, route, prefix });
        let routes =
            axum::Router::new().fallback(forward).layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES));
        let listener =
            axum::serve::ListenerExt::tap_io(listener, |stream| drop(stream.set_nodelay(true)));
        let mut server = JoinSet::new();
        server.spawn(axum::serve(listener, routes.with_state(state)).into_future());
        Ok(Self { url, cluster, _server: server })
    }

    pub fn kubeconfig(&self) -> Value {
        let is_plain = self.cluster.config().disable_compression;
        let cluster = json!({"server": self.url, "disable-compression": is_plain});
        single_context("target", &cluster, &json!({}))
    }

    /// helm's error, with the cluster's address for this one.
    pub fn restore_address(&self, message: &str) -> String {
        let server = self.cluster.config().cluster_url.to_string();
        message.replace(&self.url, server.trim_end_matches('/'))
    }
}

async fn forward(
    State(state): State<Arc<RelayState>>,
    mut head: Parts,
    mut body: Bytes,
) -> Response {
    let requested = with_our_field_manager(&head.uri.to_string());
    let Some(path) = requested.strip_prefix(&state.prefix) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let address = match &state.route {
        Route::Forward(address) => address,
        Route::Render(reads) => return reads.answer(&head, path).await.unwrap_or_else(unreachable),
    };
    let Ok(uri) = storage_path(path, &body, address).parse() else {
        return StatusCode::NOT_FOUND.into_response();
    };
    head.uri = uri;
    head.headers.remove(header::HOST);
    let is_apply = head.headers.get(header::CONTENT_TYPE).is_some_and(|value| value == APPLY_PATCH);
    if is_apply && let Ok(manifest) = serde_json::from_slice(&body) {
        let folded = farside_cluster::fold_string_data(&manifest);
        head.headers.remove(header::CONTENT_LENGTH);
        // helm sends JSON, which the API server reads as YAML.
        body = farside_manifest::to_flow_yaml(folded.as_ref().unwrap_or(&manifest)).into();
    }
    let send = async {
        check_leadership().map_err(Error::transient)?;
        let request = Request::from_parts(head, body.into());
        state.client.send(request).await.map_err(|error| Error::Transient(innermost_error(&error)))
    };
    send.await.map_or_else(unreachable, |response| response.map(Body::new))
}

/// helm quotes this, and its prefix marks the failure as an outage.
fn unreachable(error: Error) -> Response {
    (StatusCode::BAD_GATEWAY, format!("{SITE_UNREACHABLE_PREFIX}{error}")).into_response()
}

/// The helm command has no flag for its field manager.
fn with_our_field_manager(uri: &str) -> String {
    let Some((path, query)) = uri.split_once('?') else { return uri.into() };
    let ours = format!("fieldManager={MANAGER}");
    let renamed =
        query.split('&').map(|pair| if pair == "fieldManager=helm" { &ours } else { pair });
    format!("{path}?{}", Vec::from_iter(renamed).join("&"))
}

/// A request for records names one, selects by Helm's label, or creates one.
fn storage_path(path: &str, body: &[u8], address: &ReleaseAddress) -> String {
    let secrets = |namespace| format!("/api/v1/namespaces/{namespace}/secrets");
    let body_contains =
        |text: &str| body.windows(text.len()).any(|window| window == text.as_bytes());
    let is_for_records = |rest: &&str| match rest.strip_prefix('/') {
        Some(name) => name.starts_with(RECORD_PREFIX),
        None => {
            rest.contains(RECORD_SELECTOR)
                || (body_contains(RECORD_PREFIX) && body_contains("helm.sh/release.v1"))
        }
    };
    match path.strip_prefix(&secrets(&address.namespace)).filter(is_for_records) {
        Some(rest) => format!("{}{rest}", secrets(&address.storage_namespace)),
        None => path.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_helms_records_move() {
        let address = ReleaseAddress {
            name: "a".into(),
            namespace: "run".into(),
            storage_namespace: "keep".into(),
        };
        for (rest, body, namespace) in [
            ("secrets/sh.helm.release.v1.a.v1", "", "keep"),
            ("secrets?labelSelector=name%3Da%2Cowner%3Dhelm", "", "keep"),
            ("secrets", "sh.helm.release.v1.a.v1 helm.sh/release.v1", "keep"),
            ("secrets", "password", "run"),
            ("secrets/password", "", "run"),
            ("pods?labelSelector=owner%3Dhelm", "", "run"),
        ] {
            let path = |namespace| format!("/api/v1/namespaces/{namespace}/{rest}");
            assert_eq!(storage_path(&path("run"), body.as_bytes(), &address), path(namespace));
        }
    }
}
