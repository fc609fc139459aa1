//! Keeps the report of this node's health true, whatever stage it is in.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farside_api::Object;
use farside_api::{Kind, ObjectRef, READY};
use farside_cluster::Cluster;
use farside_node::until;

use super::Node;
use super::cluster::node_named;

const KUBELET_HEALTH_PORT: u16 = 10248;
const PROXY_HEALTH_PORT: u16 = 10256;
const LOOK_TIMEOUT: Duration = Duration::from_secs(12);
const WHILE_WELL: Duration = Duration::from_secs(10);
const WHILE_ILL: Duration = Duration::from_millis(500);

pub(super) async fn keep(node: &Node) -> Infallible {
    let mut working = None;
    let mut workloads = WorkloadWatch::default();
    loop {
        // A client keeps the certificate that it was made with, which may since have been renewed.
        let api = match working.take() {
            Some(api) => api,
            None => until(|| async { node.api().await.ok() }).await,
        };
        let answers = api_is_ready(&api).await;
        if answers.is_ok() {
            node.agent.api.send_replace(node.is_control().then(|| api.clone()));
            working = Some(api.clone());
        }
        let serves_api = node.is_control() && answers.is_ok();
        let check = async {
            if answers.is_err() {
                node.interface().await?;
            }
            answers?;
            node_is_ready(node, &api).await
        };
        let checked = check.await;
        let pause = if checked.is_ok() { WHILE_WELL } else { WHILE_ILL };
        node.agent.update_report(|report| {
            report.serves_api = serves_api;
            report.trouble = checked.as_ref().err().map(ToString::to_string);
            report.is_cordoned =
                checked.as_ref().map_or(report.is_cordoned, crate::board::is_cordoned_by_hand);
        });
        if checked.is_ok() {
            let failing = workloads.look(node, &api).await;
            node.agent.update_report(|report| report.failing_workload = failing);
        }
        tokio::time::sleep(pause).await;
    }
}

/// Looks at the workloads of the Release that a control node has finished.
#[derive(Default)]
struct WorkloadWatch {
    /// Read from the Release's files once.
    names: Option<Vec<ObjectRef>>,
    was_failing: bool,
}

impl WorkloadWatch {
    /// A pod that is only being replaced is back by the next look, and is not reported.
    async fn look(&mut self, node: &Node, api: &Cluster) -> Option<String> {
        if self.names.is_none() && node.is_control() {
            self.names = node.finished_workloads();
        }
        let mut failing = None;
        for name in self.names.iter().flatten() {
            failing = failing.or(match api.get(name).await {
                Ok(Some(found)) => {
                    super::workloads::unhealthy(api, &found).await.unwrap_or_default()
                }
                Ok(None) => Some(format!("{name} has gone missing")),
                Err(_) => None,
            });
        }
        let was_failing = std::mem::replace(&mut self.was_failing, failing.is_some());
        failing.filter(|_| was_failing || node.agent.report.borrow().failing_workload.is_some())
    }
}

impl Node {
    /// Why it is not running what its ledger says, in good health. Nothing here is remembered.
    pub(super) async fn trouble(&self) -> Option<String> {
        let check = async {
            self.check_services()?;
            ensure!(
                self.agent.has_network.load(std::sync::atomic::Ordering::Relaxed),
                "its pod network is not set up"
            );
            let api = self.api().await?;
            api_is_ready(&api).await?;
            // What its Node says may date from before the kubelet started.
            let lease = ObjectRef::new(
                Kind::new("coordination.k8s.io/v1", "Lease"),
                "kube-node-lease",
                &self.host.name,
            );
            let renewed = api
                .get(&lease)
                .await?
                .and_then(|lease| lease.text("/spec/renewTime")?.parse::<jiff::Timestamp>().ok());
            let started = crate::supervisor::process("kubelet").map(|kubelet| kubelet.started);
            ensure!(
                renewed.map(Into::into) > started,
                "its kubelet has not reported since it started"
            );
            node_is_ready(self, &api).await?;
            tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, PROXY_HEALTH_PORT))
                .await
                .context("its kube-proxy is not up")?;
            farside_node::os::check().await
        };
        let checked = tokio::time::timeout(LOOK_TIMEOUT, check)
            .await
            .context("its health check does not end");
        checked.flatten().err().map(|error| format!("{error:#}"))
    }
}

pub(super) async fn api_is_ready(api: &Cluster) -> Result<()> {
    api.readiness()
        .await
        .ok()
        .context("its API server is not ready; see kube-apiserver.log and etcd.log")
}

/// A Node stays Ready for a while after its kubelet has gone, so the kubelet is asked too.
pub(super) async fn node_is_ready(node: &Node, api: &Cluster) -> Result<Object> {
    let kubelet = tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, KUBELET_HEALTH_PORT)).await;
    kubelet.context("its kubelet is not running; see kubelet.log")?;
    let own = api.get(&node_named(&node.host.name)).await.context("its Node cannot be read")?;
    let own = own.context("its kubelet has not registered")?;
    match own.conditions().get(READY) {
        Some(ready) if ready.is_true() => Ok(own),
        ready => bail!("its Node is not Ready: {}", ready.map_or("", |ready| &ready.message)),
    }
}
