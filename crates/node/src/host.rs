//! Where a node and its control plane can be reached.

#[derive(Debug, Clone)]
pub struct Host {
    pub name: String,
    pub address: std::net::Ipv4Addr,
}

#[derive(Debug, Clone, Copy)]
pub struct Ports {
    pub api: u16,
    pub etcd: u16,
    pub etcd_peer: u16,
}

impl Ports {
    pub const STANDARD: Self = Self { api: 6443, etcd: 2379, etcd_peer: 2380 };
}
