//! How a hub and a node know and reach each other: tokens, certificates, the protocol, the tunnel.
//!
//! A node dials out with TLS, proving its key and checking the hub against the CA hash in its
//! token. It registers over plain HTTP on that connection. Once enrolled, it upgrades one
//! connection to a tunnel, in which either side opens streams, each carrying one HTTP exchange.

pub mod blobs;
mod coalescing_writer;
mod connections;
mod dial;
pub mod http;
mod hub_info;
mod identity;
mod log_throttle;
mod pooled_reader;
mod probes;
pub mod protocol;
mod rate_limit;
#[cfg(test)]
mod tests;
pub mod tls;
pub mod token;
mod tunnel;

pub use connections::{ConnectionTable, NodeConnection, NodeRoute, Replicas, SiteConnections};
pub use dial::{HttpProxy, dial, dial_from};
pub use hub_info::{HubInfo, node_reports};
pub use identity::{HubAuthority, NodeKey, Peer};
pub use probes::answer_probes;
pub use rate_limit::RateLimiter;
pub use tunnel::{HEARTBEAT, Side, Tunnel};

/// How the token in a `<site>-kubeconfig` starts.
pub const SITE_CREDENTIAL: &str = "farside-site.";

/// Unguessable text, `bytes` bytes long before it is written in hex.
pub fn random_hex(bytes: usize) -> String {
    let mut random = vec![0; bytes];
    // aws-lc aborts the process rather than report that it has no randomness.
    let _ = aws_lc_rs::rand::fill(&mut random);
    hex::encode(random)
}
