//! Authorised access to sites: the Kubernetes API of any site, for an unchanged kubectl or helm.
//!
//! A request is routed to a site, its caller is identified and authorised by the hub's cluster,
//! and it goes on under that caller's name, so the site's own RBAC has the last word.

mod access;
mod audit;
mod impersonation;
mod nodes;
mod route;
mod troubleshooting;
mod upload;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::rejection::ExtensionRejection;
use axum::extract::{Extension, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use farside_api::Object;
use farside_api::site::{Mode, SiteSpec};
use farside_artifacts::UploadStore;
use farside_cluster::{ClusterError, Clusters, Observer};
use farside_link::ConnectionTable;
use farside_link::http::{forward_to_cluster, relay, site_unreachable, status};
use farside_link::tls::{Caller, Server};
use tokio::net::TcpListener;

use crate::access::ReviewCache;
use crate::audit::AuditEntry;

/// Longer than clients keep an idle connection, so that they are the ones to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

struct Proxy {
    clusters: Arc<Clusters>,
    connections: Arc<ConnectionTable>,
    uploads: UploadStore,
    review_cache: ReviewCache,
    /// Counts bad tokens, as each costs the hub's cluster a review.
    bad_tokens: farside_link::RateLimiter,
    role_cache: troubleshooting::RoleCache,
    /// Holds the watch of the cluster's client CA between requests.
    client_ca_watch: Observer,
}

/// What a route needs to authenticate its caller.
struct Call {
    proxy: Arc<Proxy>,
    caller: Arc<Caller>,
    headers: HeaderMap,
}

impl FromRequestParts<Arc<Proxy>> for Call {
    type Rejection = ExtensionRejection;

    async fn from_request_parts(
        parts: &mut Parts,
        proxy: &Arc<Proxy>,
    ) -> Result<Self, ExtensionRejection> {
        let Extension(caller) = Extension::from_request_parts(parts, proxy).await?;
        Ok(Self { proxy: proxy.clone(), caller, headers: parts.headers.clone() })
    }
}

type Result<T, E = ProxyError> = std::result::Result<T, E>;

/// Why a request goes no further.
enum ProxyError {
    Unauthenticated(String),
    Forbidden(String),
    NotFound(String),
    Unreachable(anyhow::Error),
}

impl From<ClusterError> for ProxyError {
    fn from(error: ClusterError) -> Self {
        Self::Unreachable(error.into())
    }
}

impl IntoResponse for ProxyError {
    fn into_response(self) -> Response {
        match self {
            Self::Unauthenticated(why) => status(StatusCode::UNAUTHORIZED, "Unauthorized", why),
            Self::Forbidden(why) => status(StatusCode::FORBIDDEN, "Forbidden", why),
            Self::NotFound(why) => status(StatusCode::NOT_FOUND, "NotFound", why),
            Self::Unreachable(why) => site_unreachable(format_args!("{why:#}")),
        }
    }
}

/// Serves until dropped. `others` are routes that check their callers for themselves.
pub async fn run(
    listener: TcpListener,
    server: Server,
    clusters: Arc<Clusters>,
    connections: Arc<ConnectionTable>,
    uploads: UploadStore,
    others: Router,
) {
    let proxy = Arc::new(Proxy {
        clusters,
        connections,
        uploads,
        review_cache: ReviewCache::default(),
        bad_tokens: Default::default(),
        role_cache: Default::default(),
        client_ca_watch: Observer::default(),
    });
    let routes = Router::new()
        .route("/blobs/{digest}", get(upload::check))
        .route("/blobs/{digest}/content", get(upload::send))
        .route("/blobs/{digest}/{size}/{offset}", put(upload::receive))
        .route("/packages/{namespace}/{repository}/{digest}", get(upload::check))
        .route("/packages/{namespace}/{repository}/{digest}/{size}/{offset}", put(upload::receive))
        .route("/packages/{namespace}/{repository}/{digest}/content", get(upload::send))
        .route("/nodes/{namespace}/{site}", get(nodes::reports))
        .route(
            "/nodes/{namespace}/{site}/{node}/{*what}",
            get(nodes::forward_maintenance).put(nodes::forward_maintenance),
        )
        .fallback(handle);
    server.serve(listener, routes.with_state(proxy).merge(others), IDLE_TIMEOUT).await;
}

async fn handle(
    State(proxy): State<Arc<Proxy>>,
    Extension(caller): Extension<Arc<Caller>>,
    request: Request,
) -> Response {
    let mut audit = AuditEntry::new(caller.address, &request);
    let response = proxy.forward(&caller, request, &mut audit).await.into_response();
    audit.status = Some(response.status());
    response
}

impl Proxy {
    async fn forward(
        &self,
        caller: &Caller,
        mut request: Request,
        audit: &mut AuditEntry,
    ) -> Result<Response> {
        let routed = route::site_and_uri(request.uri(), caller.server_name.as_deref());
        let no_site = "the request names no site; `farside site kubeconfig` gives its address";
        let (name, uri) = routed.ok_or_else(|| ProxyError::NotFound(no_site.into()))?;
        audit.site = format!("{}/{}", name.namespace, name.name);
        let observer = Observer::default();
        let principal =
            self.authenticate(&observer, caller, request.headers(), Some(&name)).await?;
        audit.user = principal.name().into();
        audit.is_probe = matches!(principal, access::Principal::SiteCredential)
            && request.method() == Method::GET
            && uri == "/readyz";
        // An exec over WebSocket is a GET too.
        let is_read_only = matches!(*request.method(), Method::GET | Method::HEAD)
            && !request.headers().contains_key(header::UPGRADE);
        let grant = self.authorize(&principal, &name, is_read_only).await?;

        let site = observer.get(self.clusters.hub(), &name).await?;
        let site =
            site.ok_or_else(|| ProxyError::Unreachable(anyhow::anyhow!("{name} does not exist")))?;
        if grant.troubleshoots {
            self.ensure_troubleshooting_role(&site).await.map_err(ProxyError::Unreachable)?;
        }
        *request.uri_mut() = uri;
        impersonation::set_headers(request.headers_mut(), &principal, grant)
            .map_err(|error| ProxyError::Forbidden(error.to_string()))?;
        let response = relay(request, |request| self.send(&site, request)).await;
        let response = response.map_err(ProxyError::Unreachable)?;
        // A client would follow it, and take its credentials for the hub along.
        if response.status().is_redirection() && response.headers().contains_key(header::LOCATION) {
            let message = "the site answered with a redirect, which the proxy does not pass on";
            return Ok(status(StatusCode::BAD_GATEWAY, "Redirect", message));
        }
        Ok(response)
    }

    async fn send(&self, site: &Object, request: Request<Body>) -> anyhow::Result<Response> {
        if site.spec::<SiteSpec>()?.mode == Mode::Imported {
            let cluster = self.clusters.imported(&Observer::default(), &site.object_ref()).await?;
            return forward_to_cluster(&cluster, request).await;
        }
        self.connections.send_to_api_server(site, request).await
    }
}
