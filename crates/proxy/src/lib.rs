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
use axum::extract::{Extension, Request, State};
use axum::http::{Method, StatusCode, header};
use axum::response::Response;
use axum::routing::{get, put};
use farside_api::Object;
use farside_api::site::{Mode, SiteSpec};
use farside_artifacts::Depot;
use farside_cluster::{ClusterError, Clusters, Observer};
use farside_link::Switchboard;
use farside_link::http::{relay, site_unreachable, status, to_cluster};
use farside_link::tls::{Caller, Server};
use tokio::net::TcpListener;

use crate::access::Reviews;
use crate::audit::Audit;

/// Longer than clients keep an idle connection, so that they are the ones to close it.
const IDLE: Duration = Duration::from_secs(120);

struct Proxy {
    clusters: Arc<Clusters>,
    switchboard: Arc<Switchboard>,
    depot: Depot,
    reviews: Reviews,
    /// Counts bad tokens, as each costs the hub's cluster a review.
    guesses: farside_link::Limiter,
    roles: troubleshooting::Roles,
    /// Holds the watch of the cluster's client CA between requests.
    trust: Observer,
}

/// Why a request goes no further.
enum Denial {
    Unauthenticated(String),
    Forbidden(String),
    NotFound(String),
    Unreachable(anyhow::Error),
}

impl From<ClusterError> for Denial {
    fn from(error: ClusterError) -> Self {
        Self::Unreachable(error.into())
    }
}

impl axum::response::IntoResponse for Denial {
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
    switchboard: Arc<Switchboard>,
    depot: Depot,
    others: Router,
) {
    let proxy = Arc::new(Proxy {
        clusters,
        switchboard,
        depot,
        reviews: Reviews::default(),
        guesses: Default::default(),
        roles: Default::default(),
        trust: Observer::default(),
    });
    let routes = Router::new()
        .route("/blobs/{digest}", get(upload::check))
        .route("/blobs/{digest}/content", get(upload::send))
        .route("/blobs/{digest}/{size}/{offset}", put(upload::receive))
        .route("/packages/{namespace}/{shelf}/{digest}", get(upload::check))
        .route("/packages/{namespace}/{shelf}/{digest}/{size}/{offset}", put(upload::receive))
        .route("/packages/{namespace}/{shelf}/{digest}/content", get(upload::send))
        .route("/nodes/{namespace}/{site}", get(nodes::reports))
        .route(
            "/nodes/{namespace}/{site}/{node}/{*what}",
            get(nodes::maintain).put(nodes::maintain),
        )
        .fallback(handle);
    server.serve(listener, routes.with_state(proxy).merge(others), IDLE).await;
}

async fn handle(
    State(proxy): State<Arc<Proxy>>,
    Extension(caller): Extension<Arc<Caller>>,
    request: Request,
) -> Response {
    let mut audit = Audit::of(caller.address, &request);
    let response =
        axum::response::IntoResponse::into_response(proxy.pass(&caller, request, &mut audit).await);
    audit.status = Some(response.status());
    response
}

impl Proxy {
    async fn pass(
        &self,
        caller: &Caller,
        mut request: Request,
        audit: &mut Audit,
    ) -> Result<Response, Denial> {
        let routed = route::of(request.uri(), caller.server_name.as_deref());
        let (name, uri) = routed.ok_or_else(|| {
            Denial::NotFound(
                "the request names no site; `farside site kubeconfig` gives its address".into(),
            )
        })?;
        audit.site = format!("{}/{}", name.namespace, name.name);
        let observer = Observer::default();
        let visitor = self.identify(&observer, caller, request.headers(), Some(&name)).await?;
        audit.user = visitor.name().into();
        audit.is_probe = matches!(visitor, access::Visitor::SiteCredential)
            && request.method() == Method::GET
            && uri == "/readyz";
        // An exec over WebSocket is a GET too.
        let only_reads = matches!(*request.method(), Method::GET | Method::HEAD)
            && !request.headers().contains_key(header::UPGRADE);
        let grant = self.authorise(&visitor, &name, only_reads).await?;

        let site = observer.get(self.clusters.hub(), &name).await?;
        let site =
            site.ok_or_else(|| Denial::Unreachable(anyhow::anyhow!("{name} does not exist")))?;
        if grant.troubleshoots {
            self.ensure_role(&site).await.map_err(Denial::Unreachable)?;
        }
        *request.uri_mut() = uri;
        impersonation::rewrite(request.headers_mut(), &visitor, grant)
            .map_err(Denial::Forbidden)?;
        let response = relay(request, |request| self.send(&site, request))
            .await
            .map_err(Denial::Unreachable)?;
        // A client would follow it, and take its credentials for the hub along.
        if response.status().is_redirection() && response.headers().contains_key(header::LOCATION) {
            return Ok(status(
                StatusCode::BAD_GATEWAY,
                "Redirect",
                "the site answered with a redirect, which the proxy does not pass on",
            ));
        }
        Ok(response)
    }

    async fn send(&self, site: &Object, request: Request<Body>) -> anyhow::Result<Response> {
        if site.spec::<SiteSpec>()?.mode == Mode::Imported {
            let cluster = self.clusters.imported(&Observer::default(), &site.reference()).await?;
            return to_cluster(&cluster, request).await;
        }
        self.switchboard.way_to(site).await?.send(request).await
    }
}
