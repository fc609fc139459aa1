//! Which nodes are connected to the hub, and the last report of each. It is all in memory.
//!
//! With several replicas, each has the whole table: `feed` sends its own nodes to the others, and
//! `replicas` follows their feeds.

mod feed;
mod grace_period;
mod replica_client;
mod replicas;
mod site;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use axum::body::Body;
use axum::http::Request;
use farside_api::Object;
use farside_api::site::KeyId;
use farside_cluster::Observer;
use futures::FutureExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout, timeout_at};

use self::feed::Feeds;
use self::grace_period::GracePeriod;
pub use self::replicas::Replicas;
pub use self::site::{NodeConnection, NodeRoute, SiteConnections};
use crate::protocol::PING;

/// While nodes are finding the hub, how long a request waits for its site.
const MAX_WAIT_FOR_SITE: Duration = Duration::from_secs(8);
/// A tunnel that was read from this recently is taken to be alive.
const RECENTLY_ACTIVE: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct NodeId {
    /// The Site's uid.
    site: String,
    node: KeyId,
}

pub struct ConnectionTable {
    /// By the Site's uid.
    sites: Mutex<HashMap<String, Arc<SiteConnections>>>,
    shared: Arc<Shared>,
}

/// The state that all sites share.
struct Shared {
    feeds: Feeds,
    grace_period: Mutex<GracePeriod>,
}

impl Default for ConnectionTable {
    fn default() -> Self {
        let grace_period = Mutex::new(GracePeriod::new(Instant::now()));
        let shared = Arc::new(Shared { feeds: Feeds::default(), grace_period });
        Self { sites: Mutex::default(), shared }
    }
}

impl ConnectionTable {
    pub fn site(&self, site: &Object) -> Arc<SiteConnections> {
        self.get_or_create(site.uid())
    }

    fn get_or_create(&self, uid: &str) -> Arc<SiteConnections> {
        let new = || SiteConnections::new(uid, self.shared.clone()).into();
        self.sites.lock().entry(uid.into()).or_insert_with(new).clone()
    }

    fn get(&self, uid: &str) -> Option<Arc<SiteConnections>> {
        self.sites.lock().get(uid).cloned()
    }

    fn all(&self) -> Vec<Arc<SiteConnections>> {
        self.sites.lock().values().cloned().collect()
    }

    pub fn forget(&self, site: &Object) {
        self.sites.lock().remove(site.uid());
    }

    /// The end of the grace period, while nodes may still be finding a hub that has just started,
    /// or leaving one that has died. Until then, a node that has not connected is not reported as
    /// gone.
    pub fn grace_period_end(&self) -> Option<Instant> {
        self.shared.grace_period.lock().end(Instant::now())
    }

    /// A live route to the site's API server.
    pub async fn route_to_api_server(&self, site: &Object) -> Result<NodeRoute> {
        let connections = self.site(site);
        let observer = Observer::default();
        let now = Instant::now();
        let deadline = self.grace_period_end().unwrap_or(now).min(now + MAX_WAIT_FOR_SITE);
        let mut routes = loop {
            let nodes = connections.read(&observer);
            let reports =
                nodes.iter().filter_map(|(node, found)| Some((node, found.report.as_ref()?)));
            let serving = reports.filter(|(_, report)| report.serves_api);
            let routes: Vec<_> = serving.filter_map(|(node, _)| connections.route(node)).collect();
            if !routes.is_empty() {
                break routes;
            }
            if timeout_at(deadline, observer.changed()).await.is_err() {
                let has_tunnel = nodes.values().any(|connection| connection.opened.is_some());
                ensure!(!has_tunnel, "the API server of {} is not ready", site.name());
                bail!("{} has no tunnel to the hub", site.name());
            }
        };
        routes.sort_by_cached_key(NodeRoute::idle_time);
        if routes.len() == 1 || routes[0].idle_time() < RECENTLY_ACTIVE {
            return Ok(routes.swap_remove(0));
        }
        // A node that lost its power looks connected for a while, so the first to answer is taken.
        let ping = |route: NodeRoute| async move {
            let response = route.send(Request::get(PING).body(Body::empty())?).await?;
            ensure!(response.status().is_success());
            Ok(route)
        };
        let first = futures::future::select_ok(routes.into_iter().map(|route| ping(route).boxed()));
        match timeout(PING_TIMEOUT, first).await {
            Ok(Ok((route, _))) => Ok(route),
            _ => bail!("no control node of {} answers", site.name()),
        }
    }
}
