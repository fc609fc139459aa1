//! The stages that make this machine part of its cluster.

use std::sync::Arc;

use anyhow::{Result, ensure};
use farside_api::ObjectRef;
use farside_api::upgrade::minor;
use farside_cluster::Cluster;
use farside_node::etcd::{Etcd, Membership};
use farside_node::{Component, PAUSE_IMAGE, Ports, Worker};
use jiff::Timestamp;

use super::{Node, host_of, monitor};

const PORTS: Ports = Ports::STANDARD;

pub(crate) fn node_named(name: &str) -> ObjectRef {
    ObjectRef::new(farside_api::kinds::NODE, "", name)
}

impl Node {
    /// The site's API server, with a worker's or a control node's rights.
    pub(super) async fn api(&self) -> Result<Arc<Cluster>> {
        self.pki
            .connect(
                if self.is_control() { Component::Agent } else { Component::Kubelet },
                PORTS.api,
            )
            .await
    }

    pub(super) async fn renew_certificates(&self) -> Result<()> {
        if self.is_control() {
            self.pki.renew(&self.host, Timestamp::now())
        } else {
            self.renew_from_peers().await
        }
    }

    pub(super) async fn join_etcd(&self) -> Result<()> {
        if !self.is_control() {
            return Ok(());
        }

        match self.pki.has_secrets() {
            true => {}
            false if self.me.founder => self.pki.found()?,
            false => self.pki.adopt(&self.ask_any("secrets", &()).await?)?,
        }
        self.renew_certificates().await?;
        let membership = match self.agent.state.read::<Membership>()? {
            Some(known) if known.votes => known,
            _ if self.me.founder => Membership::founding(&self.host, PORTS),
            known => {
                let now: Membership = self.ask_any("etcd", &()).await?;
                // Its flags stay as they first were, as new ones would restart it.
                let (mut kept, votes) = (known.unwrap_or(now.clone()), now.votes);
                kept.votes = votes;
                kept
            }
        };
        self.agent.state.write(&membership)?;
        self.keep_running(&["etcd"])?;
        ensure!(membership.votes, "etcd is catching up as a learner");
        Ok(())
    }

    pub(super) async fn start_kubelet(&self) -> Result<()> {
        self.keep_running(&["containerd"])?;
        self.renew_certificates().await?;
        // A kubelet that finds no API server waits long before it tries again.
        if self.is_control() {
            Etcd::local(&self.pki, PORTS)?.is_up().await?;
            self.keep_running(&["kube-apiserver"])?;
        } else {
            // The site may be in the middle of an upgrade.
            for peer in self.ask_all(false).await {
                let api = peer.answer.and_then(|answer| minor(&answer.versions.control_plane?));
                ensure!(
                    api.is_none() || api >= minor(&self.release.kubernetes.version),
                    "waiting for the API server of {} to be upgraded",
                    peer.name
                );
            }
            self.keep_running(&["balancer"])?;
        }
        self.load_images(|name| name == PAUSE_IMAGE).await?;
        monitor::api_is_ready(&*self.api().await?).await?;
        self.keep_running(&["kubelet"])
    }

    /// It comes early, as a dead member may be what holds the other nodes up.
    pub(super) async fn forget_removed(&self) -> Result<()> {
        let nodes = &self.ordered.orders.nodes;
        for removed in nodes.iter().filter(|member| member.removed && self.is_control()) {
            let is_reused =
                nodes.iter().any(|other| !other.removed && other.address == removed.address);
            Etcd::local(&self.pki, PORTS)?.expel(&host_of(removed)?, is_reused).await?;
            self.api().await?.delete(&node_named(&removed.name)).await?;
        }
        Ok(())
    }

    pub(super) async fn start_kubernetes(&self) -> Result<()> {
        let api = self.api().await?;
        self.run_services()?;
        for manifest in Worker::dns_rights().iter().filter(|_| self.is_control()) {
            api.apply("farside", manifest).await?;
        }
        monitor::node_is_ready(self, &api).await.map(drop)
    }
}
