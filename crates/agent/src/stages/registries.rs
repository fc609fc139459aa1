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
use farside_link::protocol::path;
use farside_node::{Mirrors, until};
use tokio::net::TcpListener;

use super::Node;
use crate::download::paced;

const PORT: u16 = 6445;

/// It listens only at a site that pulls from the hub.
pub(super) async fn serve(node: Arc<Node>) -> Infallible {
    if node.orders().pulling.from_hub {
        let listener =
            until(|| async { TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)).await.ok() }).await;
        let _ = axum::serve(
            listener,
            Router::new().route("/v2/{*rest}", get(forward)).with_state(node),
        )
        .await;
    }
    std::future::pending().await
}

/// On any failure containerd goes on to its next mirror.
async fn forward(
    State(node): State<Arc<Node>>,
    Path(rest): Path<String>,
    request: Request,
) -> Result<Response, StatusCode> {
    let (request, _) = request.into_parts();
    let mut query = request.uri.query().unwrap_or_default().split('&');
    let host = query.find_map(|pair| pair.strip_prefix("ns=")).ok_or(StatusCode::NOT_FOUND)?;
    let send = async {
        let mut own = Request::builder()
            .method(&request.method)
            .uri(path(&node.site, &format!("images/{host}/{rest}")));
        if let Some(range) = request.headers.get(header::RANGE) {
            own = own.header(header::RANGE, range);
        }
        let tunnel = node.agent.tunnel.borrow().clone().context("there is no tunnel")?;
        anyhow::Ok(
            tunnel
                .send(own.body(Body::empty())?)
                .await?
                .map(|body| paced(body, node.orders().download_limit)),
        )
    };
    send.await.map_err(|_| StatusCode::NOT_FOUND)
}

impl Node {
    pub(super) fn write_mirrors(&self) -> Result<()> {
        let pulling = &self.orders().pulling;
        let hub = pulling.from_hub.then(|| format!("http://127.0.0.1:{PORT}"));
        let of_host = |host: &str, mirrors: &[String], authority: Option<&String>| Mirrors {
            host: host.into(),
            urls: hub.iter().chain(mirrors).cloned().collect(),
            authority: authority.cloned(),
        };
        let named = pulling
            .registries
            .iter()
            .map(|own| of_host(&own.host, &own.mirrors, own.authority.as_ref()));
        let all: Vec<_> =
            named.chain(hub.is_some().then(|| of_host(Mirrors::ANY_HOST, &[], None))).collect();
        Mirrors::write(self.agent.state.folder(), &all)
    }

    pub(super) async fn pull_ahead(&self) -> Result<()> {
        let programs = self.programs()?;
        for image in &self.orders().pulling.ahead {
            if !self.worker(&programs).image_names().await?.contains(image) {
                self.write_mirrors()?;
                self.worker(&programs).pull_image(image).await?;
            }
        }
        Ok(())
    }
}
