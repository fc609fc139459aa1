//! helm's connections, all of which go through this process, on loopback.
//!
//! A helm outlives the Lease of a hub that is frozen, and must not then write beside the next
//! leader's. So it is given no address but a relay's, and a relay checks the Lease before it
//! passes anything on.

mod cluster;
pub(super) mod database;
mod render;

use std::net::SocketAddr;

pub(super) use cluster::{ClusterRelay, Route};
pub(super) use database::DatabaseRelay;
use farside_api::{Result, transient};
pub(crate) use render::DiscoveryReads;
pub(super) use render::{Read, RenderReads};
use tokio::net::TcpListener;

async fn listen() -> Result<(TcpListener, SocketAddr)> {
    let bound = TcpListener::bind("127.0.0.1:0").await;
    bound
        .and_then(|listener| listener.local_addr().map(|address| (listener, address)))
        .map_err(|error| transient!("cannot listen on loopback: {error}"))
}
