//! The hub's other replicas. Each follows every other's feed, and passes it the requests for its
//! nodes, over TLS in which both sides show that they hold the hub's CA.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::body::Body;
use axum::extract::{Extension, Request, State};
use axum::http::{Response, StatusCode};
use farside_cluster::{Cluster, Observer, replicas};
use futures::TryStreamExt;
use tokio::io::AsyncBufReadExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::io::StreamReader;

use super::feed::{FeedEntry, KEEPALIVE_INTERVAL, feed};
use super::replica_client::{NODE_HEADER, ReplicaClient};
use super::{ConnectionTable, NodeId};
use crate::HubAuthority;
use crate::http::{accepted, relay, site_unreachable, status};
use crate::tls::{Caller, Server};

const FEED_PATH: &str = "/v1/lines";

const FEED_TIMEOUT: Duration = KEEPALIVE_INTERVAL.saturating_mul(4);
const RETRY_DELAY: Duration = Duration::from_secs(1);
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Replicas {
    pub cluster: Arc<Cluster>,
    pub authority: Arc<HubAuthority>,
    pub connections: Arc<ConnectionTable>,
    /// Where the others reach this one.
    pub address: String,
}

async fn read_feed(replica: &Arc<ReplicaClient>, table: &ConnectionTable) -> Result<Infallible> {
    let request = replica.send(Request::get(FEED_PATH).body(Body::empty())?);
    let response = accepted(tokio::time::timeout(FEED_TIMEOUT, request).await??).await?;
    tracing::info!(replica = replica.address, "following its feed");
    let _guard = FeedGuard(replica, table);
    let body = response.into_body().into_data_stream().map_err(std::io::Error::other);
    let mut entries = StreamReader::new(body).lines();
    while let Some(text) = tokio::time::timeout(FEED_TIMEOUT, entries.next_line()).await?? {
        if text.is_empty() {
            continue;
        }
        let FeedEntry { id, connection } = serde_json::from_str(&text)?;
        // The end of a tunnel may arrive after its Site was deleted.
        let connections = match connection.is_live() {
            true => Some(table.get_or_create(&id.site)),
            false => table.get(&id.site),
        };
        connections.inspect(|connections| connections.apply_remote(id.node, connection, replica));
    }
    bail!("its feed has ended")
}

async fn follow(replica: Arc<ReplicaClient>, table: Arc<ConnectionTable>) {
    let mut last_message = String::new();
    loop {
        let Err(error) = read_feed(&replica, &table).await;
        let message = format!("{error:#}");
        if std::mem::replace(&mut last_message, message) != last_message {
            tracing::warn!(replica = replica.address, why = last_message, "cannot follow its feed");
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

struct FeedGuard<'a>(&'a Arc<ReplicaClient>, &'a ConnectionTable);

impl Drop for FeedGuard<'_> {
    fn drop(&mut self) {
        self.1.all().iter().for_each(|connections| connections.remove_replica(self.0));
    }
}

impl Replicas {
    /// Serves the others on `listener`, and follows them, until dropped.
    pub async fn run(self, listener: TcpListener) -> Result<()> {
        let replicas = Arc::new(self);
        let routes = axum::Router::new().fallback(handle).with_state(replicas.clone());
        tokio::select! {
            () = Server::hub(replicas.authority.clone())?.serve(listener, routes, IDLE_TIMEOUT) => Ok(()),
            never = replicas::announce(&replicas.cluster, &replicas.address) => match never {},
            Err(error) = replicas.follow_all() => Err(error),
        }
    }

    async fn follow_all(&self) -> Result<Infallible> {
        let observer = Observer::default();
        let mut followed = BTreeMap::new();
        loop {
            // While the cluster cannot be read, those that are known are kept.
            if let Ok(mut addresses) = replicas::addresses(&observer, &self.cluster).await {
                addresses.remove(&self.address);
                followed.retain(|address, _| addresses.remove(address));
                for address in addresses {
                    let replica = ReplicaClient::new(&address, &self.authority)?;
                    let mut task = JoinSet::new();
                    task.spawn(follow(replica, self.connections.clone()));
                    followed.insert(address, task);
                }
            }
            observer.changed().await;
        }
    }
}

async fn handle(
    State(replicas): State<Arc<Replicas>>,
    Extension(caller): Extension<Arc<Caller>>,
    mut request: Request,
) -> Response<Body> {
    if !caller.peer.as_ref().is_some_and(|peer| replicas.authority.is_replica(peer)) {
        return status(StatusCode::FORBIDDEN, "Forbidden", "this port is for the hub's replicas");
    }
    let Some(id) = request.headers_mut().remove(NODE_HEADER) else {
        return match request.uri().path() {
            FEED_PATH => Response::new(feed(replicas.connections.clone())),
            _ => status(StatusCode::NOT_FOUND, "NotFound", "this replica has no such path"),
        };
    };
    let forward = async {
        let NodeId { site, node } = serde_json::from_slice(id.as_bytes())?;
        let tunnel = replicas.connections.get(&site).and_then(|site| site.local_tunnel(&node));
        let tunnel = tunnel.context("its tunnel has just closed")?;
        relay(request, |request| tunnel.send(request)).await
    };
    forward.await.unwrap_or_else(|error| site_unreachable(format_args!("{error:#}")))
}
