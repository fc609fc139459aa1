//! Where containerd pulls from: a site's mirrors, and the hub by way of a registry on loopback.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::response::Response;
use axum::routing::get;
use farside_link::protocol::{RegistryAccess, path};
use farside_node::{Mirrors, until};
use tokio::net::TcpListener;

use super::NodeReconciler;
use crate::download::throttle;

const PORT: u16 = 6445;

/// It listens only at a site that pulls from the hub.
pub(super) async fn serve(node: Arc<NodeReconciler>) -> Infallible {
    if node.node_config().image_pull.from_hub {
        let listener =
            until(|| async { TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)).await.ok() }).await;
        let routes = Router::new().route("/v2/{*rest}", get(forward));
        let _ = axum::serve(listener, routes.with_state(node)).await;
    }
    std::future::pending().await
}

/// On any failure containerd goes on to its next mirror.
async fn forward(
    State(node): State<Arc<NodeReconciler>>,
    Path(rest): Path<String>,
    request: Request,
) -> Result<Response, StatusCode> {
    let (request, _) = request.into_parts();
    let mut query = request.uri.query().unwrap_or_default().split('&');
    let host = query.find_map(|pair| pair.strip_prefix("ns=")).ok_or(StatusCode::NOT_FOUND)?;
    let send = async {
        let uri = path(&node.site, &format!("images/{host}/{rest}"));
        let mut upstream = Request::builder().method(&request.method).uri(uri);
        if let Some(range) = request.headers.get(header::RANGE) {
            upstream = upstream.header(header::RANGE, range);
        }
        let tunnel = node.agent.tunnel.borrow().clone().context("there is no tunnel")?;
        let response = tunnel.send(upstream.body(Body::empty())?).await?;
        anyhow::Ok(response.map(|body| throttle(body, node.node_config().download_limit)))
    };
    send.await.map_err(|_| StatusCode::NOT_FOUND)
}

impl NodeReconciler {
    pub fn write_mirrors(&self) -> Result<()> {
        let image_pull = &self.node_config().image_pull;
        let hub = image_pull.from_hub.then(|| format!("http://127.0.0.1:{PORT}"));
        let mut all = Vec::new();
        for RegistryAccess { host, mirrors, authority, .. } in &image_pull.registries {
            let urls = hub.iter().chain(mirrors).cloned().collect();
            all.push(Mirrors { host: host.clone(), urls, authority: authority.clone() });
        }
        if let Some(url) = hub {
            all.push(Mirrors { host: Mirrors::ANY_HOST.into(), urls: vec![url], authority: None });
        }
        Mirrors::write(self.state.folder(), &all)
    }
}
