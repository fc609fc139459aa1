//! A Cluster's pods: a connection to each, and how long each has been down.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use farside_api::gnmic::ClusterSpec;
use farside_api::gnmic::rest::LEASE_DURATION;
use farside_api::{Object, READY, Result, transient};
use farside_cluster::Observer;
use tokio::time::Instant;

use super::collector_state::{CollectorState, Connectivity};
use super::connection::{Address, ClientTls, PodConnection};
use super::workload::CONFIG_DIGEST;
use crate::decode::{PodSpecView, PodStatusView};
use crate::handover::{PlannedTarget, PodHealth, PodState};
use crate::names::{API_TLS_DIR, ClusterNames};

/// Long enough for a pod to be made again on its node, and for one that is cut off to have stopped.
const GRACE_PERIOD: Duration = LEASE_DURATION.saturating_mul(2);
const MAX_PEERS: usize = 16;

#[derive(Default)]
pub(super) struct PodTracker {
    pub connections: BTreeMap<usize, PodConnection>,
    down_since: BTreeMap<usize, Instant>,
    /// When the next grace period ends.
    pub due: Option<Instant>,
}

/// One pod, for statuses.
pub(super) struct ObservedPod {
    pub name: String,
    pub collector: CollectorState,
    /// Why nothing is known to be collected by it.
    pub error: Option<String>,
    pub is_ready: bool,
}

/// By the pod's own spec, as it may be older than the Cluster's.
fn address(
    pod: &Object,
    host: String,
    spec: &ClusterSpec,
    tls: Option<&Arc<ClientTls>>,
) -> Result<Address> {
    let status: PodStatusView = pod.status_view();
    let ip = status.pod_ip.parse().map_err(|_| transient!("it is starting"))?;
    let container =
        pod.spec_view::<PodSpecView>().containers.into_iter().next().unwrap_or_default();
    let port = container.ports.iter().find(|port| port.name.as_deref() == Some("rest"));
    let port = port.map_or(spec.rest_port(), |port| port.container_port);
    let has_tls =
        container.volume_mounts.iter().any(|mount| mount.mount_path.starts_with(API_TLS_DIR));
    if has_tls && tls.is_none() {
        return Err(transient!("its certificate cannot be checked yet"));
    }
    let tls = tls.filter(|_| has_tls).cloned();
    Ok(Address { uid: pod.uid().into(), socket: SocketAddr::new(ip, port as u16), host, tls })
}

/// A few other pods. If there are any on other nodes, only those: a node is cut off with all its pods.
fn peers<N: PartialEq>(own: &(N, SocketAddr), all: &[(N, SocketAddr)]) -> Vec<SocketAddr> {
    let has_other_node = all.iter().any(|(node, _)| *node != own.0);
    let is_peer = |other: &&(N, _)| if has_other_node { other.0 != own.0 } else { *other != own };
    all.iter().filter(is_peer).map(|(_, socket)| *socket).take(MAX_PEERS).collect()
}

impl PodTracker {
    /// Every pod that is, or is to be. Until one has said what it holds, it holds what its Targets' statuses name.
    pub fn observe(
        &mut self,
        observer: &Observer,
        names: &ClusterNames,
        spec: &ClusterSpec,
        pods: &BTreeMap<usize, Arc<Object>>,
        tls: Option<&Arc<ClientTls>>,
        targets: &[PlannedTarget],
    ) -> (Vec<PodState>, Vec<ObservedPod>) {
        let count = pods.keys().next_back().map_or(0, |last| last + 1).max(spec.replicas());
        let now = Instant::now();
        let mut connections = std::mem::take(&mut self.connections);
        self.down_since.retain(|ordinal, _| *ordinal < count);
        self.due = None;
        let observe = |ordinal: usize| {
            let pod = pods.get(&ordinal);
            let [.., host] = names.pod_hosts(ordinal);
            let existing = pod.ok_or(transient!("it does not exist yet"));
            let collector = existing.and_then(|pod| address(pod, host, spec, tls)).map(|address| {
                let connection =
                    connections.remove(&ordinal).filter(|connection| connection.address == address);
                let connection = connection.unwrap_or_else(|| PodConnection::new(address));
                self.connections.entry(ordinal).or_insert(connection).observe(observer)
            });
            let diagnosis = || Some(farside_diagnose::pod_failure(pod?)?.summary());
            let error = match &collector {
                Err(error) => diagnosis().or(Some(error.to_string())),
                Ok(CollectorState { connectivity: Connectivity::Lost(cause), .. }) => {
                    diagnosis().or(Some(format!("it does not answer: {cause}")))
                }
                Ok(CollectorState { apply_error: Some(cause), .. }) => {
                    Some(format!("it refuses its configuration: {cause}"))
                }
                Ok(_) => None,
            };
            let collector = collector.unwrap_or_default();
            let is_ready =
                pod.is_some_and(|pod| pod.conditions().is_true(READY) && !pod.is_deleting());
            let is_connected = collector.connectivity == Connectivity::Connected;
            let is_adopted = pod.is_some_and(|pod| pod.annotation(CONFIG_DIGEST).is_none());
            let health = if is_ready && is_connected && error.is_none() {
                self.down_since.remove(&ordinal);
                PodHealth::Up
            } else if is_ready && is_adopted && tls.is_some() {
                // It trusts only gNMIc's operator, and goes on collecting until its turn to restart.
                PodHealth::Down
            } else {
                let end = *self.down_since.entry(ordinal).or_insert(now) + GRACE_PERIOD;
                self.due = self.due.into_iter().chain((end > now).then_some(end)).min();
                if end > now { PodHealth::Down } else { PodHealth::Lost }
            };
            let recorded = || {
                let has_address = self.connections.contains_key(&ordinal);
                let here = targets.iter().filter(|target| target.recorded_pod == Some(ordinal));
                here.filter(|_| has_address).map(|target| target.key.to_owned()).collect()
            };
            let is_terminating = pod.is_some_and(|pod| pod.is_deleting());
            let state = PodState {
                health,
                is_terminating,
                targets: collector.targets().unwrap_or_else(recorded),
            };
            (state, ObservedPod { name: names.with_suffix(ordinal), collector, error, is_ready })
        };
        let observed = (0..count).map(observe).unzip();
        let node = |ordinal: &usize| pods.get(ordinal).and_then(|pod| pod.text("/spec/nodeName"));
        let sockets =
            self.connections.iter().map(|(ordinal, to)| (node(ordinal), to.address.socket));
        let sockets = Vec::from_iter(sockets);
        for (connection, own) in self.connections.values().zip(&sockets) {
            connection.set_peers(peers(own, &sockets));
        }
        observed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_peers_are_on_other_nodes_if_any_are() {
        for (nodes, expected) in [("a", vec![]), ("aaa", vec![1, 2]), ("aabc", vec![2, 3])] {
            let all =
                Vec::from_iter(nodes.chars().zip((0..).map(|port| ([10, 0, 0, 1], port).into())));
            let ports = Vec::from_iter(peers(&all[0], &all).iter().map(SocketAddr::port));
            assert_eq!(ports, expected, "{nodes}");
        }
    }
}
