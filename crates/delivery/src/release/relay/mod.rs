//! helm's ways out, all of which lead through this process, on loopback.
//!
//! A helm outlives the Lease of a hub that is frozen, and must not then write beside the next
//! leader's. So it is given no address but a relay's, and a relay checks the Lease before it
//! passes anything on.

mod cluster;
mod database;

use std::net::SocketAddr;

use tokio::net::TcpListener;

pub(super) use cluster::ClusterRelay;
pub(super) use database::{DatabaseRelay, connect as connect_to_database};

async fn listen() -> Result<(TcpListener, SocketAddr), String> {
    let bound = TcpListener::bind("127.0.0.1:0").await;
    bound
        .and_then(|listener| listener.local_addr().map(|address| (listener, address)))
        .map_err(|error| format!("cannot listen on loopback: {error}"))
}
