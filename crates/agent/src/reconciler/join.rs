//! The stages that make this machine part of its cluster.

use anyhow::{Result, ensure};
use farside_api::upgrade::minor;
use farside_node::etcd::Membership;
use farside_node::{PAUSE_IMAGE, Ports, Worker};
use jiff::Timestamp;

use super::{NodeReconciler, health, member_host};
use crate::coordination::node_ref;

impl NodeReconciler {
    pub async fn renew_certificates(&self) -> Result<()> {
        if self.is_control() {
            self.pki.renew(&self.host, Timestamp::now())
        } else {
            self.renew_certificates_from_peers().await
        }
    }

    pub async fn join_etcd(&self) -> Result<()> {
        if !self.is_control() {
            return Ok(());
        }

        match self.pki.has_secrets() {
            true => {}
            false if self.me.founder => self.pki.init()?,
            false => self.pki.store_secrets(&self.call_any_control("secrets", &()).await?)?,
        }
        self.renew_certificates().await?;
        let membership = match self.state.read::<Membership>()? {
            Some(stored) if stored.votes => stored,
            _ if self.me.founder => Membership::initial(&self.host, Ports::STANDARD),
            stored => {
                let joined: Membership = self.call_any_control("etcd", &()).await?;
                // Its flags stay as they first were, as new ones would restart it.
                let mut membership = stored.unwrap_or(joined.clone());
                membership.votes = joined.votes;
                membership
            }
        };
        self.state.write(&membership)?;
        self.ensure_running(&["etcd"])?;
        ensure!(membership.votes, "etcd is catching up as a learner");
        Ok(())
    }

    pub async fn start_kubelet(&self) -> Result<()> {
        self.ensure_running(&["containerd"])?;
        self.renew_certificates().await?;
        // A kubelet that finds no API server waits long before it tries again.
        if self.is_control() {
            self.etcd()?.check_up().await?;
            self.ensure_running(&["kube-apiserver"])?;
        } else {
            // The site may be in the middle of an upgrade.
            for peer in self.observe_peers(false).await {
                let api = peer.status.and_then(|status| minor(&status.versions.control_plane?));
                ensure!(
                    api.is_none() || api >= minor(&self.release.kubernetes.version),
                    "waiting for the API server of {} to be upgraded",
                    peer.name
                );
            }
            self.ensure_running(&["balancer"])?;
        }
        self.load_images(|name| name == PAUSE_IMAGE).await?;
        health::check_api_server(&*self.api().await?).await?;
        self.ensure_running(&["kubelet"])
    }

    /// This runs early, as a dead etcd member may be what blocks the other nodes.
    pub async fn delete_removed_nodes(&self) -> Result<()> {
        let nodes = &self.config.node_config.nodes;
        for removed in nodes.iter().filter(|member| member.removed && self.is_control()) {
            let is_reused =
                nodes.iter().any(|other| !other.removed && other.address == removed.address);
            self.etcd()?.remove_member(&member_host(removed)?, is_reused).await?;
            self.api().await?.delete(&node_ref(&removed.name)).await?;
        }
        Ok(())
    }

    pub async fn start_kubernetes(&self) -> Result<()> {
        let api = self.api().await?;
        self.ensure_all_running()?;
        if self.is_control() {
            let (role, binding) = Worker::dns_rbac();
            api.apply("farside", &role).await?;
            api.apply("farside", &binding).await?;
        }
        health::check_node(self, &api).await.map(drop)
    }
}
