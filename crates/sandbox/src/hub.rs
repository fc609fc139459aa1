//! The hub: a control plane on loopback, and `farside hub`.

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use farside_api::kinds;
use farside_artifacts::child_command;
use farside_cluster::Cluster;
use farside_cluster::lease::{DURATION, HubState, hub_state};
use farside_node::etcd::Membership;
use farside_node::{
    Authority, Component, ControlPlane, Host, Identity, Pki, Supervisor, flag, until, write_private,
};
use jiff::Timestamp;
use serde_json::json;

use crate::layout::{ReplicaPorts, SandboxConfig, replica_suffix};
use crate::relay::{relay, wait_for_port};
use crate::{Layout, gateway};

async fn start_load_balancer(port: u16, backends: Vec<u16>) -> Result<()> {
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    for backend in &backends {
        wait_for_port(*backend).await;
    }
    tokio::spawn(relay(listener, backends, None, async |stream| Ok(stream)));
    Ok(())
}

/// Its old log goes, as that holds the URL of an earlier run.
pub(crate) fn console(layout: &Layout, executable: &Path) -> Command {
    let _ = std::fs::remove_file(layout.console_log());
    let mut console = child_command(executable);
    console.arg("console").arg(flag("kubeconfig", layout.kubeconfig("hub")));
    console
}

pub(crate) async fn start(
    config: &SandboxConfig,
    executable: &Path,
    supervisor: &mut Supervisor,
) -> Result<Arc<Cluster>> {
    let SandboxConfig { layout, programs, .. } = config;
    let state = layout.state("hub");
    let ports = config.ports()?;
    let pki = Pki::at(&state);
    let host = Host { name: "hub".into(), address: Ipv4Addr::LOCALHOST };
    pki.init()?;
    pki.renew(&host, Timestamp::now())?;
    let control_plane =
        ControlPlane { programs, state: &state, host: &host, ports: ports.hub(), is_shared: false };
    supervisor.start("etcd", control_plane.etcd(&Membership::initial(&host, ports.hub()))?)?;
    // An API server that finds etcd closed waits whole seconds before it tries again.
    wait_for_port(ports.hub().etcd).await;

    // Writes are the scarce resource, so the sandbox keeps a record of each one that the hub makes.
    let reviews = json!({"level": "None", "resources": [{"group": "authentication.k8s.io"}, {"group": "authorization.k8s.io"}]});
    let writes = json!({"level": "Metadata", "users": ["farside-hub"], "verbs": ["create", "update", "patch", "delete"]});
    let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [reviews, writes]});
    let mut server = control_plane.api_server()?;
    let policy = write_private(state.join("audit.json"), policy.to_string())?;
    server.arg(flag("audit-policy-file", policy));
    server.arg(flag("audit-log-path", layout.logs("hub").join("writes.jsonl")));
    server.args(["--audit-log-maxsize=50", "--audit-log-maxbackup=3"]);
    supervisor.start("kube-apiserver", server)?;
    let cluster = pki.connect(Component::Agent, ports.hub().api).await?;
    until(|| async { cluster.readiness().await.ok() }).await;
    let mut manager = control_plane.controller_manager()?;
    // At its default rate it would set the pace of any benchmark.
    manager.args(["--kube-api-qps=1000", "--kube-api-burst=1000"]);
    supervisor.start("kube-controller-manager", manager)?;

    let authority = Authority::from_state_dir(&state)?;
    let kubeconfig =
        |user| authority.kubeconfig("hub", ports.hub().api, Identity::administrator(user));
    write_private(layout.kubeconfig("hub"), kubeconfig("admin")?)?;
    let credentials = write_private(state.join("pki/hub.kubeconfig"), kubeconfig("farside-hub")?)?;
    // A Lease from an earlier run may still look fresh, so it must still be valid one duration from now.
    let later = Timestamp::now() + DURATION;
    let count = if config.hubs > 1 { config.hubs } else { 0 };
    let replicas = Vec::from_iter((0..count).map(|index| ports.replica(index)));
    let front = ReplicaPorts { sites: ports.sites(), proxy: ports.proxy(), peers: 0 };
    for index in 0..replicas.len().max(1) {
        let suffix = replica_suffix(index + 1);
        let off = layout.hub_power_off_marker(index + 1);
        let _ = std::fs::remove_file(&off);
        let mut hub = child_command(executable);
        // The hub fetches users' sources, so it needs their proxy and CA settings.
        hub.envs(std::env::vars_os()).args(["hub", "--trusted-namespace=default"]);
        hub.arg(flag("kubeconfig", &credentials))
            .arg(flag("state-dir", state.join(format!("hub{suffix}"))));
        hub.arg(format!("--sites-address={}", gateway::HUB));
        let ReplicaPorts { sites, proxy, peers } = replicas.get(index).copied().unwrap_or(front);
        hub.arg(format!("--sites-listen=127.0.0.1:{sites}"));
        hub.arg(format!("--proxy-listen=127.0.0.1:{proxy}")).arg("--receiver-listen=127.0.0.1:0");
        if !replicas.is_empty() {
            std::fs::create_dir_all(state.join("store"))?;
            let store =
                reqwest::Url::from_file_path(state.join("store")).ok().context("no path")?;
            hub.arg(format!("--store={store}")).arg(format!("--peers-listen=127.0.0.1:{peers}"));
            hub.arg(format!("--proxy-address=127.0.0.1:{}", front.proxy));
        }
        supervisor.start_gated(&format!("farside{suffix}"), hub, move || !off.exists())?;
    }
    if !replicas.is_empty() {
        start_load_balancer(front.sites, replicas.iter().map(|ports| ports.sites).collect())
            .await?;
        start_load_balancer(front.proxy, replicas.iter().map(|ports| ports.proxy).collect())
            .await?;
    }
    until(|| async { (hub_state(&cluster, later).await == Ok(HubState::Running)).then_some(()) })
        .await;
    wait_for_port(ports.proxy()).await;
    for kind in [kinds::HELM_RELEASE, kinds::KUSTOMIZATION, kinds::NF_DEPLOYMENT, kinds::SITE] {
        until(|| async { cluster.list(&kind, "default", "").await.ok() }).await;
    }
    Ok(cluster)
}
