//! The connections of one site's nodes, and which replica holds each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::body::Body;
use axum::http::{Request, Response};
use farside_api::site::KeyId;
use farside_cluster::{Observer, Signal};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::replica_client::ReplicaClient;
use super::{NodeId, Shared};
use crate::Tunnel;
use crate::protocol::Report;

/// The nodes of one site that the hub knows of.
pub struct SiteConnections {
    site: String,
    // Boxed, as a map takes room for eleven at once, and most sites have one.
    nodes: Mutex<BTreeMap<KeyId, Box<NodeConnection>>>,
    changed: Signal,
    shared: Arc<Shared>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeConnection {
    /// When its tunnel opened, while it has one. Of two tunnels, the later counts.
    pub opened: Option<Timestamp>,
    pub report: Option<Report>,
    pub clock_offset_seconds: i64,
    /// Set when its tunnel ends.
    pub last_heard: Option<Timestamp>,
    #[serde(skip)]
    tunnel: Option<Tunnel>,
    /// The replica that holds the connection, if that is not this one.
    #[serde(skip)]
    replica: Option<Arc<ReplicaClient>>,
}

/// How a request reaches a node.
pub struct NodeRoute(RouteKind);

enum RouteKind {
    Local(Tunnel),
    Remote(Arc<ReplicaClient>, NodeId),
}

impl NodeRoute {
    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>> {
        match &self.0 {
            RouteKind::Local(tunnel) => tunnel.send(request).await,
            RouteKind::Remote(replica, id) => replica.forward(id, request).await,
        }
    }

    pub(super) fn idle_time(&self) -> Duration {
        match &self.0 {
            RouteKind::Local(tunnel) => tunnel.idle_time(),
            RouteKind::Remote(..) => Duration::MAX,
        }
    }
}

impl NodeConnection {
    pub fn closed(last_heard: Option<Timestamp>) -> Self {
        Self { last_heard, ..Self::default() }
    }

    /// The hub has neither had a report from the node nor seen it go.
    pub fn is_new(&self) -> bool {
        self.report.is_none() && self.last_heard.is_none()
    }

    fn is_held_by(&self, replica: &Arc<ReplicaClient>) -> bool {
        self.replica.as_ref().is_some_and(|holder| Arc::ptr_eq(holder, replica))
    }

    pub(super) fn is_live(&self) -> bool {
        self.opened.is_some() || self.report.is_some()
    }
}

impl SiteConnections {
    pub(super) fn new(site: &str, shared: Arc<Shared>) -> Self {
        Self { site: site.into(), nodes: Mutex::default(), changed: Signal::default(), shared }
    }

    /// `observer` is woken when a report changes, or a tunnel ends or takes another's place.
    pub fn read(&self, observer: &Observer) -> BTreeMap<KeyId, NodeConnection> {
        observer.subscribe(&self.changed);
        let nodes = self.nodes.lock();
        nodes
            .iter()
            .map(|(node, connection)| (node.clone(), NodeConnection::clone(connection)))
            .collect()
    }

    /// `change` tells whether it changed anything.
    pub fn update(&self, node: &KeyId, change: impl FnOnce(&mut NodeConnection) -> bool) {
        if change(self.nodes.lock().entry(node.clone()).or_default()) {
            self.changed.notify();
            self.shared.feeds.mark_changed(|| self.node_id(node));
        }
    }

    /// Returns when it opened: later than the node's last tunnel, whatever the clocks say.
    pub fn open(&self, node: &KeyId, tunnel: Tunnel) -> Timestamp {
        let mut nodes = self.nodes.lock();
        let now = Timestamp::now();
        let connection = nodes.entry(node.clone()).or_default();
        let next =
            connection.opened.and_then(|last| last.checked_add(SignedDuration::from_nanos(1)).ok());
        let opened = now.max(next.unwrap_or(now));
        let was_live = connection.is_live();
        self.record_connect(connection);
        connection.opened = Some(opened);
        connection.tunnel = Some(tunnel);
        connection.replica = None;
        drop(nodes);
        // A first tunnel changes nothing for readers until its report, which wakes them.
        if was_live {
            self.changed.notify();
        }
        self.shared.feeds.mark_changed(|| self.node_id(node));
        opened
    }

    pub fn route(&self, node: &KeyId) -> Option<NodeRoute> {
        let nodes = self.nodes.lock();
        let connection = nodes.get(node).filter(|connection| connection.opened.is_some())?;
        let remote = || Some(RouteKind::Remote(connection.replica.clone()?, self.node_id(node)));
        connection.tunnel.clone().map(RouteKind::Local).or_else(remote).map(NodeRoute)
    }

    fn node_id(&self, node: &KeyId) -> NodeId {
        NodeId { site: self.site.clone(), node: node.clone() }
    }

    fn record_connect(&self, connection: &NodeConnection) {
        if connection.is_new() {
            self.shared.grace_period.lock().record_connect(Instant::now());
        }
    }

    /// The connection, unless another replica holds it.
    pub(super) fn local_connection(&self, node: &KeyId) -> Option<NodeConnection> {
        let nodes = self.nodes.lock();
        nodes.get(node).map(Box::as_ref).filter(|connection| connection.replica.is_none()).cloned()
    }

    pub(super) fn local_tunnel(&self, node: &KeyId) -> Option<Tunnel> {
        self.nodes.lock().get(node)?.tunnel.clone()
    }

    pub(super) fn live_nodes(&self) -> Vec<NodeId> {
        let nodes = self.nodes.lock();
        let live = nodes.iter().filter(|(_, connection)| connection.is_live());
        live.map(|(node, _)| self.node_id(node)).collect()
    }

    /// Applies another replica's update, unless the node has a later tunnel elsewhere.
    pub(super) fn apply_remote(
        &self,
        node: KeyId,
        remote: NodeConnection,
        from: &Arc<ReplicaClient>,
    ) {
        let mut nodes = self.nodes.lock();
        let connection = nodes.entry(node).or_default();
        if connection.is_held_by(from) || connection.opened <= remote.opened {
            self.record_connect(connection);
            **connection =
                NodeConnection { replica: remote.is_live().then(|| from.clone()), ..remote };
            drop(nodes);
            self.changed.notify();
        }
    }

    /// Nothing is known any more of the nodes that a replica held.
    pub(super) fn remove_replica(&self, replica: &Arc<ReplicaClient>) {
        let mut nodes = self.nodes.lock();
        if nodes.values().any(|connection| connection.is_held_by(replica)) {
            self.shared.grace_period.lock().record_replica_loss(Instant::now());
            nodes.retain(|_, connection| !connection.is_held_by(replica));
            drop(nodes);
            self.changed.notify();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ConnectionTable;

    fn open_at(second: i64) -> NodeConnection {
        NodeConnection { opened: Timestamp::from_second(second).ok(), ..NodeConnection::default() }
    }

    proptest! {
        /// A node opens a tunnel at each replica in turn. Updates are ordered only within a
        /// replica.
        #[test]
        fn the_newest_tunnel_wins_in_any_order_of_updates(
            order in Just(vec![0, 0, 0, 1, 1, 1, 2, 2]).prop_shuffle(),
        ) {
            let site = ConnectionTable::default().get_or_create("site");
            let node = KeyId::from_public_key(b"key");
            let replicas = [(); 3].map(|()| ReplicaClient::example());
            let mut sent = [0; 3];
            for from in order {
                sent[from] += 1;
                let update = match sent[from] {
                    3 => NodeConnection::closed(Some(Timestamp::UNIX_EPOCH)),
                    _ => open_at(from as i64),
                };
                site.apply_remote(node.clone(), update, &replicas[from]);
            }
            let connection = || site.read(&Observer::default()).remove(&node);
            prop_assert!(connection().unwrap().is_held_by(&replicas[2]));
            site.remove_replica(&replicas[0]);
            prop_assert_eq!(connection().unwrap().opened, open_at(2).opened);
            site.remove_replica(&replicas[2]);
            prop_assert!(connection().is_none() && site.route(&node).is_none());
        }
    }

    #[tokio::test]
    async fn a_new_tunnel_outranks_that_of_a_replica_whose_clock_is_ahead() {
        let site = ConnectionTable::default().get_or_create("site");
        let node = KeyId::from_public_key(b"key");
        let replica = ReplicaClient::example();
        let ahead = open_at(Timestamp::now().as_second() + 3600);
        site.apply_remote(node.clone(), ahead.clone(), &replica);
        let (tunnel, _) =
            Tunnel::new(tokio::io::duplex(1).0, crate::Side::Hub, axum::Router::new());
        assert!(Some(site.open(&node, tunnel)) > ahead.opened);
        site.apply_remote(node.clone(), ahead, &replica);
        site.apply_remote(node.clone(), NodeConnection::closed(None), &replica);
        assert!(site.local_tunnel(&node).is_some());
    }
}
