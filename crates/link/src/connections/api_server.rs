//! Sends a request to a site's API server, through one of its control nodes.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::body::{Body, HttpBody, to_bytes};
use axum::http::{Method, Request, Response, header};
use farside_api::Object;
use farside_cluster::Observer;
use futures::FutureExt;
use tokio::time::{Instant, timeout, timeout_at};

use super::{ConnectionTable, NodeRoute};
use crate::http::MAX_API_REQUEST_BYTES;
use crate::protocol::PING;

/// While nodes are finding the hub, how long a request waits for its site.
const MAX_WAIT_FOR_SITE: Duration = Duration::from_secs(8);
/// A tunnel that was read from this recently is taken to be alive.
const RECENTLY_ACTIVE: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(8);
const IDEMPOTENT_PATCHES: [&str; 4] = [
    "application/apply-patch+yaml",
    "application/apply-patch+cbor",
    "application/merge-patch+json",
    "application/strategic-merge-patch+json",
];

impl ConnectionTable {
    /// An agent that restarts drops its open requests, so those that are safe to repeat go on
    /// through another node.
    pub async fn send_to_api_server(
        &self,
        site: &Object,
        request: Request<Body>,
    ) -> Result<Response<Body>> {
        let mut candidates = self.routes_to_api_server(site).await?;
        let mut route = take_live_route(site, &mut candidates).await?;
        if candidates.is_empty() || !can_repeat(&request) {
            return route.send(request).await;
        }
        let (head, body) = request.into_parts();
        let body = to_bytes(body, MAX_API_REQUEST_BYTES).await;
        let body = body.ok().context("the request is cut short")?;
        loop {
            match route.send(Request::from_parts(head.clone(), body.clone().into())).await {
                Err(_) if !candidates.is_empty() => {
                    route = take_live_route(site, &mut candidates).await?;
                }
                outcome => return outcome,
            }
        }
    }

    /// At least one.
    async fn routes_to_api_server(&self, site: &Object) -> Result<Vec<NodeRoute>> {
        let connections = self.site(site);
        let observer = Observer::default();
        let now = Instant::now();
        let deadline = self.grace_period_end().unwrap_or(now).min(now + MAX_WAIT_FOR_SITE);
        loop {
            let nodes = connections.read(&observer);
            let reports =
                nodes.iter().filter_map(|(node, found)| Some((node, found.report.as_ref()?)));
            let serving = reports.filter(|(_, report)| report.serves_api);
            let routes: Vec<_> = serving.filter_map(|(node, _)| connections.route(node)).collect();
            if !routes.is_empty() {
                return Ok(routes);
            }
            if timeout_at(deadline, observer.changed()).await.is_err() {
                let has_tunnel = nodes.values().any(|connection| connection.opened.is_some());
                ensure!(!has_tunnel, "the API server of {} is not ready", site.name());
                bail!("{} has no tunnel to the hub", site.name());
            }
        }
    }
}

async fn take_live_route(site: &Object, candidates: &mut Vec<NodeRoute>) -> Result<NodeRoute> {
    candidates.sort_by_cached_key(NodeRoute::idle_time);
    if candidates.len() == 1 || candidates[0].idle_time() < RECENTLY_ACTIVE {
        return Ok(candidates.swap_remove(0));
    }
    // A node that lost its power looks connected for a while, so the first to answer is taken.
    let pings = candidates.iter().enumerate().map(|(index, route)| {
        let ping = async move {
            let response = route.send(Request::get(PING).body(Body::empty())?).await?;
            ensure!(response.status().is_success());
            Ok(index)
        };
        ping.boxed()
    });
    let first = timeout(PING_TIMEOUT, futures::future::select_ok(pings)).await;
    let index = first.ok().and_then(Result::ok).map(|(index, _)| index);
    let index = index.with_context(|| format!("no control node of {} answers", site.name()))?;
    Ok(candidates.swap_remove(index))
}

/// Whether sending it twice has the effect of sending it once, and its body can be kept for that.
fn can_repeat(request: &Request<Body>) -> bool {
    let headers = request.headers();
    let is_idempotent_patch = request.method() == Method::PATCH
        && headers.get(header::CONTENT_TYPE).is_some_and(|content_type| {
            IDEMPOTENT_PATCHES.iter().any(|patch| content_type == patch)
        });
    let size = request.body().size_hint().upper();
    (request.method().is_idempotent() || is_idempotent_patch)
        // An exec over WebSocket is a GET too.
        && !headers.contains_key(header::UPGRADE)
        && size.is_some_and(|size| size <= MAX_API_REQUEST_BYTES as u64)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use axum::Router;
    use farside_api::site::KeyId;
    use parking_lot::Mutex;
    use tokio::sync::Notify;

    use super::*;
    use crate::protocol::Report;
    use crate::{Side, Tunnel};

    /// Sends through a site of three nodes, of which the first `restarts` to get the request close
    /// their tunnels. Gives whether it succeeded, and each body that arrived.
    async fn send(request: Request<Body>, restarts: usize) -> (bool, Vec<String>) {
        let table = ConnectionTable::default();
        let site = Object::default();
        let arrived = Arc::new(Mutex::new(Vec::new()));
        for key in 0..3 {
            let restart = Arc::new(Notify::new());
            let restarted = restart.clone().notified_owned();
            let arrived = arrived.clone();
            let api = move |body: String| async move {
                arrived.lock().push(body);
                if arrived.lock().len() <= restarts {
                    restart.notify_one();
                    std::future::pending().await
                }
            };
            let routes = Router::new().route(PING, axum::routing::get(())).fallback(api);
            let (near, far) = tokio::io::duplex(1 << 16);
            let (tunnel, hub_end) = Tunnel::new(near, Side::Hub, Router::new());
            let (_, node_end) = Tunnel::new(far, Side::Node, routes);
            tokio::spawn(hub_end);
            tokio::spawn(futures::future::select(node_end.boxed(), restarted.boxed()).map(drop));
            let node = KeyId::from_public_key(&[key]);
            table.site(&site).open(&node, tunnel);
            table.site(&site).update(&node, |connection| {
                connection.report = Some(Report { serves_api: true, ..Report::default() });
                true
            });
        }
        let is_ok = table.send_to_api_server(&site, request).await.is_ok();
        (is_ok, arrived.lock().clone())
    }

    #[tokio::test]
    async fn only_what_is_safe_to_repeat_outlives_a_restart_of_the_agent() {
        let apply = (header::CONTENT_TYPE, "application/apply-patch+yaml");
        let json = (header::CONTENT_TYPE, "application/json");
        for (method, header, restarts, is_ok, times_sent) in [
            ("PATCH", &apply, 0, true, 1),
            ("PATCH", &apply, 1, true, 2),
            ("PATCH", &apply, 2, true, 3),
            ("PATCH", &apply, 3, false, 3),
            ("PATCH", &(header::CONTENT_TYPE, "application/merge-patch+json"), 1, true, 2),
            ("PATCH", &(header::CONTENT_TYPE, "application/json-patch+json"), 1, false, 1),
            ("GET", &json, 1, true, 2),
            ("GET", &(header::UPGRADE, "websocket"), 1, false, 1),
            ("PUT", &json, 1, true, 2),
            ("DELETE", &json, 1, true, 2),
            ("POST", &json, 0, true, 1),
            ("POST", &json, 1, false, 1),
        ] {
            let request = Request::builder().method(method).uri("/api").header(&header.0, header.1);
            let outcome = send(request.body("text".into()).unwrap(), restarts).await;
            let expected = (is_ok, vec!["text".to_owned(); times_sent]);
            assert_eq!(outcome, expected, "{method} with {header:?}, and {restarts} restarts");
        }
    }
}
