//! What Kubernetes and Prometheus ask of every role.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use axum::http::{StatusCode, header};
use axum::routing::get;
use farside_cluster::metrics::METRICS;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Answers `/healthz`, `/readyz` and `/metrics` in the background, if there is a port.
pub async fn answer_probes(
    role: &str,
    port: Option<u16>,
    is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static,
) -> Result<()> {
    let Some(port) = port else { return Ok(()) };
    let labels = [("role", role.into()), ("version", env!("CARGO_PKG_VERSION").into())];
    METRICS.info.get_or_create(&labels).set(1);
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {port}; change --health-port"))?;
    let readiness =
        async move || if is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let routes = axum::Router::new()
        .route("/healthz", get(async || ()))
        .route("/readyz", get(readiness))
        .route("/metrics", get(async || ([(header::CONTENT_TYPE, OPEN_METRICS)], METRICS.page())));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
