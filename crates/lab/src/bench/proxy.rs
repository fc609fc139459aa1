//! A large read through the proxy, a tunnel and an agent, against the same read made directly. The
//! hub's own cluster is attached as the site, as only that one can be reached both ways.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use axum::body::Body;
use axum::http::Request;
use farside_api::{ObjectRef, kinds};
use farside_cluster::Cluster;
use farside_node::{Supervisor, output_of, until, write_private};
use farside_sandbox::Layout;
use futures::StreamExt;
use serde_json::json;

use super::{Measurement, sandbox_command};

const TARGET: f64 = 0.7;
const OBJECTS: usize = 32;
const OBJECT_BYTES: usize = 1_000_000;
const ROUNDS: usize = 41;

pub(super) async fn run(layout: &Layout) -> Result<Measurement> {
    let farside = |line: &str| sandbox_command(layout, "hub", &format!("farside {line}"));
    let attach = format!("site attach bench --hub-address {}", layout.sites_endpoint()?);
    let manifest = output_of(farside(&attach)).await?;
    write_private(layout.root().join("agent.yaml"), manifest)?;
    let mut supervisor = Supervisor::new(&layout.logs("bench"))?;
    supervisor
        .start("agent", farside("agent --attached --user-data agent.yaml --state-dir bench"))?;
    write_private(layout.kubeconfig("bench"), output_of(farside("site kubeconfig bench")).await?)?;
    let direct = layout.connect("hub").await?;
    let proxied = layout.connect("bench").await?;
    for number in 0..OBJECTS {
        let map = ObjectRef::new(kinds::CONFIG_MAP, "default", &format!("large-{number}"));
        let body = json!({"data": {"text": farside_link::random_hex(OBJECT_BYTES / 2)}});
        direct.apply("farside-bench", &map.manifest(body)).await?;
    }
    let connected = until(|| async { proxied.readiness().await.ok() });
    let connected = tokio::time::timeout(Duration::from_secs(60), connected).await;
    connected.context("the agent did not connect")?;

    let mut straight = Vec::new();
    let mut around = Vec::new();
    for _ in 0..ROUNDS {
        straight.push(read_all(&direct).await?);
        around.push(read_all(&proxied).await?);
    }
    let [straight, around] = [straight, around].map(super::median);
    eprintln!("A read takes {straight:.0?} directly, and {around:.0?} through the proxy");
    Ok(Measurement::at_least("proxy", straight.div_duration_f64(around), "of direct", TARGET))
}

async fn read_all(cluster: &Cluster) -> Result<Duration> {
    let started = Instant::now();
    let mut bytes = 0;
    let request = Request::get("/api/v1/namespaces/default/configmaps").body(Body::empty())?;
    let response = farside_link::http::forward_to_cluster(cluster, request).await?;
    let mut chunks = response.into_body().into_data_stream();
    while let Some(chunk) = chunks.next().await {
        bytes += chunk?.len();
    }
    ensure!(bytes > OBJECTS * OBJECT_BYTES, "{} gave only {bytes} bytes", cluster.name());
    Ok(started.elapsed())
}
