//! Which nodes are connected to the hub, and the last report of each. It is all in memory.
//!
//! With several replicas, each has the whole table: `feed` sends its own nodes to the others, and
//! `replicas` follows their feeds.

mod api_server;
mod feed;
mod grace_period;
mod replica_client;
mod replicas;
mod site;

use std::collections::HashMap;
use std::sync::Arc;

use farside_api::Object;
use farside_api::site::KeyId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use self::feed::Feeds;
use self::grace_period::GracePeriod;
pub use self::replicas::Replicas;
pub use self::site::{NodeConnection, NodeRoute, SiteConnections};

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
}
