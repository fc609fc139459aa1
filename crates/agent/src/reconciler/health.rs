//! Checks this node's health and keeps its report current, whatever stage it is in.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farside_api::{Object, ObjectRef, READY};
use farside_cluster::Cluster;
use farside_node::{network, until};
use k8s_openapi::api::coordination::v1::LeaseSpec;
use tokio::net::TcpStream;

use super::NodeReconciler;
use super::manifests::unhealthy_cause;
use crate::coordination::{is_cordoned_by_user, node_ref};
use crate::error::describe;

const KUBELET_HEALTH_PORT: u16 = 10248;
const PROXY_HEALTH_PORT: u16 = 10256;
const CHECK_TIMEOUT: Duration = Duration::from_secs(12);
const HEALTHY_INTERVAL: Duration = Duration::from_secs(10);
const UNHEALTHY_INTERVAL: Duration = Duration::from_millis(500);

pub(super) async fn run(node: &NodeReconciler) -> Infallible {
    let mut last_client = None;
    let mut workloads = WorkloadMonitor::default();
    loop {
        // A client keeps the certificate that it was made with, which may since have been renewed.
        let api = match last_client.take() {
            Some(api) => api,
            None => until(|| async { node.api().await.ok() }).await,
        };
        let api_check = check_api_server(&api).await;
        if api_check.is_ok() {
            node.agent.api.send_replace(node.is_control().then(|| api.clone()));
            last_client = Some(api.clone());
        }
        let serves_api = node.is_control() && api_check.is_ok();
        let check = async {
            if api_check.is_err() {
                node.check_interface().await?;
            }
            api_check?;
            check_node(node, &api).await
        };
        let checked = check.await;
        let interval = if checked.is_ok() { HEALTHY_INTERVAL } else { UNHEALTHY_INTERVAL };
        node.agent.update_report(|report| {
            report.serves_api = serves_api;
            report.health_error = checked.as_ref().err().map(ToString::to_string);
            report.is_cordoned = checked.as_ref().map_or(report.is_cordoned, is_cordoned_by_user);
        });
        if checked.is_ok() {
            let failing = workloads.check(node, &api).await;
            node.agent.update_report(|report| report.failing_workload = failing);
        }
        tokio::time::sleep(interval).await;
    }
}

/// Checks the workloads of the Release that a control node has finished.
#[derive(Default)]
struct WorkloadMonitor {
    /// Read from the Release's files once.
    names: Option<Vec<ObjectRef>>,
    was_failing: bool,
}

impl WorkloadMonitor {
    /// A pod that is only being replaced is back by the next check, and is not reported.
    async fn check(&mut self, node: &NodeReconciler, api: &Cluster) -> Option<String> {
        if self.names.is_none() && node.is_control() {
            self.names = node.finished_workloads();
        }
        let mut failing = None;
        for name in self.names.iter().flatten() {
            failing = failing.or(match api.get(name).await {
                Ok(Some(found)) => unhealthy_cause(api, &found).await.unwrap_or_default(),
                Ok(None) => Some(format!("{name} has gone missing")),
                Err(_) => None,
            });
        }
        let was_failing = std::mem::replace(&mut self.was_failing, failing.is_some());
        failing.filter(|_| was_failing || node.agent.report.borrow().failing_workload.is_some())
    }
}

impl NodeReconciler {
    /// Why it is not running what its upgrade state says, or is not healthy. Nothing here is cached.
    pub async fn health_error(&self) -> Option<String> {
        let check = async {
            self.check_services()?;
            ensure!(self.agent.has_network.load(Relaxed), "its pod network is not set up");
            let api = self.api().await?;
            check_api_server(&api).await?;
            // What its Node says may date from before the kubelet started.
            let lease =
                ObjectRef::new(farside_api::kinds::LEASE, "kube-node-lease", &self.host.name);
            let lease = api.get(&lease).await?;
            let renewed =
                lease.and_then(|lease| Some(lease.spec::<LeaseSpec>().ok()?.renew_time?.0.into()));
            let started = crate::supervisor::find_process("kubelet").map(|kubelet| kubelet.started);
            ensure!(renewed > started, "its kubelet has not reported since it started");
            check_node(self, &api).await?;
            let proxy = TcpStream::connect((Ipv4Addr::LOCALHOST, PROXY_HEALTH_PORT)).await;
            proxy.context("its kube-proxy is not up")?;
            farside_node::os::check_health().await
        };
        let checked = tokio::time::timeout(CHECK_TIMEOUT, check).await;
        checked.context("its health check timed out").flatten().err().map(describe)
    }

    /// The uplink interface, which must still have the address that the site knows this node by.
    pub async fn check_interface(&self) -> Result<String> {
        let interface = network::uplink_interface(self.agent.options.interface.as_deref())?;
        let addresses = network::addresses(&interface).await.context("cannot read its address")?;
        let address = self.host.address;
        ensure!(
            addresses.contains(&address),
            "{interface} no longer has the address {address}; restore that address, or remove the node and enrol it anew"
        );
        Ok(interface)
    }
}

pub(super) async fn check_api_server(api: &Cluster) -> Result<()> {
    let ready = api.readiness().await.ok();
    ready.context("its API server is not ready; see kube-apiserver.log and etcd.log")
}

/// A Node stays Ready for a while after its kubelet has gone, so the kubelet is asked too.
pub(super) async fn check_node(node: &NodeReconciler, api: &Cluster) -> Result<Object> {
    let kubelet = TcpStream::connect((Ipv4Addr::LOCALHOST, KUBELET_HEALTH_PORT)).await;
    kubelet.context("its kubelet is not running; see kubelet.log")?;
    let object = api.get(&node_ref(&node.host.name)).await.context("its Node cannot be read")?;
    let object = object.context("its kubelet has not registered")?;
    match object.conditions().get(READY) {
        Some(ready) if ready.is_true() => Ok(object),
        ready => bail!("its Node is not Ready: {}", ready.map_or("", |ready| &ready.message)),
    }
}
