//! The stages that make this machine part of its cluster.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use farside_api::{Kind, ObjectRef};
use farside_artifacts::{Program, tied_command};
use farside_cluster::Cluster;
use farside_node::etcd::{Etcd, Membership};
use farside_node::{Component, ControlPlane, PAUSE_IMAGE, Ports, Worker};
use jiff::Timestamp;

use super::{Node, Walk, host_of, monitor};
use crate::peers::Pong;

const PORTS: Ports = Ports::STANDARD;

pub(super) fn node_named(name: &str) -> ObjectRef {
    ObjectRef::new(Kind::new("v1", "Node"), "", name)
}

impl Node {
    fn control_plane<'a>(&'a self, walk: &'a Walk) -> ControlPlane<'a> {
        let (programs, state) = (&walk.programs, self.agent.state.folder());
        ControlPlane {
            programs,
            state,
            host: &self.host,
            ports: PORTS,
            is_shared: self.ordered.orders.high_availability,
        }
    }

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

    pub(super) async fn join_etcd(&self, walk: &mut Walk) -> Result<()> {
        if !self.is_control() {
            return Ok(());
        }
        self.install(walk, "etcd", &self.release.etcd, &[Program::Etcd]).await?;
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
        self.keep_running("etcd", &self.control_plane(walk).etcd(&membership)?)?;
        ensure!(membership.votes, "etcd is catching up as a learner");
        Ok(())
    }

    pub(super) async fn start_kubelet(&self, walk: &mut Walk) -> Result<()> {
        self.keep_running("containerd", &self.worker(walk).containerd()?)?;
        self.install(walk, "kubernetes", &self.release.kubernetes, &Program::KUBERNETES).await?;
        self.renew_certificates().await?;
        // A kubelet that finds no API server waits long before it tries again.
        if self.is_control() {
            Etcd::local(&self.pki, PORTS)?.is_up().await?;
            self.keep_running("kube-apiserver", &self.control_plane(walk).api_server()?)?;
        } else {
            let mut balancer = tied_command(self.agent.state.agent());
            balancer
                .arg("balance")
                .args(self.controls().filter_map(|control| Some(control.address?.to_string())));
            self.keep_running("balancer", &balancer)?;
        }
        self.load_images(walk, |name| name == PAUSE_IMAGE).await?;
        monitor::api_is_ready(&*self.api().await?).await?;
        self.keep_running("kubelet", &self.worker(walk).kubelet()?)
    }

    /// The first control node that answers leads. Two that cannot see each other do no harm, as
    /// both would apply the same objects. Tells whether a senior has delivered the workloads.
    pub(super) async fn elect(&self, walk: &mut Walk) -> bool {
        let mut is_delivered = false;
        walk.leads = self.is_control();
        for senior in self
            .controls()
            .take_while(|control| self.is_control() && control.key_id != self.me.key_id)
        {
            let answer = self.ask::<Pong>(senior, "ping", &()).await;
            walk.leads &= answer.is_err();
            is_delivered |= answer.is_ok_and(|pong| {
                pong.delivered.as_ref() == Some(&self.ordered.orders.release.name)
            });
        }
        is_delivered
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

    pub(super) async fn start_kubernetes(&self, walk: &Walk) -> Result<()> {
        let api = self.api().await?;
        if self.is_control() {
            self.keep_running(
                "kube-controller-manager",
                &self.control_plane(walk).controller_manager()?,
            )?;
            self.keep_running("kube-scheduler", &self.control_plane(walk).scheduler()?)?;
            for manifest in Worker::dns_rights() {
                api.apply("farside", &manifest).await?;
            }
        }
        self.keep_running("kube-proxy", &self.worker(walk).proxy()?)?;
        self.keep_running("coredns", &self.worker(walk).dns()?)?;
        monitor::node_is_ready(self, &api).await
    }

    /// Waits until a pod would be admitted here.
    pub(super) async fn finish(&self) -> Result<()> {
        let api = self.api().await?;
        if self.is_control() {
            let account = ObjectRef::new(Kind::new("v1", "ServiceAccount"), "default", "default");
            api.get(&account).await?.context("the controller manager is not at work yet")?;
        }
        let own = api.get(&node_named(&self.host.name)).await?.unwrap_or_default();
        let is_new = own
            .items("/spec/taints")
            .iter()
            .any(|taint| taint["key"] == "node.kubernetes.io/not-ready");
        ensure!(!is_new, "Kubernetes does not schedule pods here yet");
        monitor::node_is_ready(self, &api).await
    }
}
