//! Lets helm keep its records in another namespace than the release's.
//!
//! Flux's API allows that, and the helm command does not. So helm talks to this relay on
//! loopback, which passes every request on and moves those for its records. The address holds a
//! random word that only this helm is told.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Request, StatusCode, header, request::Parts};
use axum::response::{IntoResponse, Response};
use farside_api::flux::ReleaseAddress;
use farside_cluster::{Cluster, root_cause};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

const RECORD_PREFIX: &str = "sh.helm.release.v1.";
const MAX_REQUEST_BYTES: usize = 16 << 20;

/// Serves until dropped.
pub(super) struct StorageRelay {
    pub url: String,
    _server: JoinSet<std::io::Result<()>>,
}

struct Route {
    cluster: Arc<Cluster>,
    address: ReleaseAddress,
    prefix: String,
}

impl StorageRelay {
    pub async fn start(cluster: Arc<Cluster>, address: ReleaseAddress) -> std::io::Result<Self> {
        let mut word = [0; 16];
        aws_lc_rs::rand::fill(&mut word).map_err(|_| std::io::Error::other("no randomness"))?;
        let (listener, prefix) =
            (TcpListener::bind("127.0.0.1:0").await?, format!("/{}", hex::encode(word)));
        let url = format!("http://{}{prefix}", listener.local_addr()?);
        let routes =
            axum::Router::new().fallback(pass_on).layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES));
        let listener =
            axum::serve::ListenerExt::tap_io(listener, |stream| drop(stream.set_nodelay(true)));
        let mut server = JoinSet::new();
        server.spawn(
            axum::serve(listener, routes.with_state(Arc::new(Route { cluster, address, prefix })))
                .into_future(),
        );
        Ok(Self { url, _server: server })
    }
}

async fn pass_on(State(route): State<Arc<Route>>, mut head: Parts, body: Bytes) -> Response {
    let asked = head.uri.to_string();
    let Some(Ok(uri)) =
        asked.strip_prefix(&route.prefix).map(|path| moved(path, &body, &route.address).parse())
    else {
        return StatusCode::NOT_FOUND.into_response();
    };
    if let Err(error) = farside_cluster::lease::check_term() {
        return (StatusCode::BAD_GATEWAY, error.to_string()).into_response();
    }
    head.uri = uri;
    head.headers.remove(header::HOST);
    match route.cluster.client().send(Request::from_parts(head, body.into())).await {
        Ok(response) => response.map(Body::new),
        Err(error) => (StatusCode::BAD_GATEWAY, root_cause(&error)).into_response(),
    }
}

/// A request for records names one, selects by Helm's label, or creates one.
fn moved(path: &str, body: &[u8], address: &ReleaseAddress) -> String {
    let secrets = |namespace| format!("/api/v1/namespaces/{namespace}/secrets");
    let holds = |text: &str| body.windows(text.len()).any(|window| window == text.as_bytes());
    let is_for_records = |rest: &&str| match rest.strip_prefix('/') {
        Some(name) => name.starts_with(RECORD_PREFIX),
        None => {
            rest.contains("owner%3Dhelm") || (holds(RECORD_PREFIX) && holds("helm.sh/release.v1"))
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
            assert_eq!(moved(&path("run"), body.as_bytes(), &address), path(namespace));
        }
    }
}
