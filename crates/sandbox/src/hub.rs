//! The hub: a control plane on loopback, and `farside hub`.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use farside_api::kinds;
use farside_artifacts::tied_command;
use farside_cluster::Cluster;
use farside_cluster::lease::{DURATION, HubState, hub_state};
use farside_node::etcd::Membership;
use farside_node::{
    Authority, Component, ControlPlane, Host, Identity, Pki, Supervisor, flag, until, write_private,
};
use jiff::Timestamp;
use serde_json::json;

use crate::layout::{Plan, replica_suffix};
use crate::relay::relay;
use crate::{Layout, gateway};

async fn listens(port: u16) {
    until(|| async { tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.ok() })
        .await;
}

pub(crate) async fn start_console(
    layout: &Layout,
    executable: &Path,
    supervisor: &mut Supervisor,
) -> Result<()> {
    let _ = std::fs::remove_file(layout.console_log());
    let mut console = tied_command(executable);
    console.arg("console").arg(flag("kubeconfig", layout.kubeconfig("hub")));
    supervisor.keep("console", console)?;
    until(|| async { layout.console() }).await;
    Ok(())
}

pub(crate) async fn start(
    layout: &Layout,
    plan: &Plan,
    executable: &Path,
    supervisor: &mut Supervisor,
) -> Result<Arc<Cluster>> {
    let (state, ports) = (layout.state("hub"), plan.ports()?);
    let (pki, host) = (Pki::at(&state), Host { name: "hub".into(), address: Ipv4Addr::LOCALHOST });
    pki.found()?;
    pki.renew(&host, Timestamp::now())?;
    let control_plane = ControlPlane {
        programs: &plan.programs,
        state: &state,
        host: &host,
        ports: ports.hub(),
        is_shared: false,
    };
    supervisor.keep("etcd", control_plane.etcd(&Membership::founding(&host, ports.hub()))?)?;
    // An API server that finds etcd closed waits whole seconds before it tries again.
    listens(ports.hub().etcd).await;

    // Writes are the scarce resource, so the sandbox keeps a record of each one that the hub makes.
    let reviews = json!({"level": "None", "resources": [{"group": "authentication.k8s.io"}, {"group": "authorization.k8s.io"}]});
    let writes = json!({"level": "Metadata", "users": ["farside-hub"], "verbs": ["create", "update", "patch", "delete"]});
    let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [reviews, writes]});
    let mut server = control_plane.api_server()?;
    server.arg(flag(
        "audit-policy-file",
        write_private(state.join("audit.json"), policy.to_string())?,
    ));
    server.arg(flag("audit-log-path", layout.logs("hub").join("writes.jsonl")));
    server.args(["--audit-log-maxsize=50", "--audit-log-maxbackup=3"]);
    supervisor.keep("kube-apiserver", server)?;
    let cluster = pki.connect(Component::Agent, ports.hub().api).await?;
    until(|| async { cluster.readiness().await.ok() }).await;
    supervisor.keep("kube-controller-manager", control_plane.controller_manager()?)?;

    let authority = Authority::of_cluster(&state)?;
    let kubeconfig =
        |user| authority.kubeconfig("hub", ports.hub().api, Identity::administrator(user));
    write_private(layout.kubeconfig("hub"), kubeconfig("admin")?)?;
    let credentials = write_private(state.join("pki/hub.kubeconfig"), kubeconfig("farside-hub")?)?;
    // A Lease from an earlier run may still look fresh, so it must be so a whole term from now.
    let later = Timestamp::now() + DURATION;
    let replicas =
        Vec::from_iter((0..plan.hubs).filter(|_| plan.hubs > 1).map(|own| ports.of_replica(own)));
    for index in 0..replicas.len().max(1) {
        let (suffix, off) = (replica_suffix(index + 1), layout.hub_off_switch(index + 1));
        let _ = std::fs::remove_file(&off);
        let mut hub = tied_command(executable);
        // The hub fetches users' sources, so it needs their proxy and CA settings.
        hub.envs(std::env::vars_os()).args(["hub", "--trusted-namespace=default"]);
        hub.arg(flag("kubeconfig", &credentials))
            .arg(flag("state-dir", state.join(format!("hub{suffix}"))));
        hub.arg(format!("--sites-address={}", gateway::HUB));
        let [sites, proxy, peers] =
            replicas.get(index).copied().unwrap_or([ports.sites(), ports.proxy(), 0]);
        hub.args([
            format!("--sites-listen=127.0.0.1:{sites}"),
            format!("--proxy-listen=127.0.0.1:{proxy}"),
        ]);
        if !replicas.is_empty() {
            std::fs::create_dir_all(state.join("store"))?;
            let store =
                reqwest::Url::from_file_path(state.join("store")).ok().context("no path")?;
            hub.args([
                format!("--store={store}"),
                format!("--peers-listen=127.0.0.1:{peers}"),
                format!("--proxy-address=127.0.0.1:{}", ports.proxy()),
            ]);
        }
        supervisor.keep_while(&format!("farside{suffix}"), hub, move || !off.exists())?;
    }
    // A load balancer stands before replicas.
    for (at, port) in
        [ports.sites(), ports.proxy()].into_iter().enumerate().filter(|_| plan.hubs > 1)
    {
        let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        let behind = Vec::from_iter(replicas.iter().map(|own| own[at]));
        for port in &behind {
            listens(*port).await;
        }
        tokio::spawn(relay(listener, behind, None, async |stream| Ok(stream)));
    }
    until(|| async { (hub_state(&cluster, later).await == Ok(HubState::Running)).then_some(()) })
        .await;
    listens(ports.proxy()).await;
    for kind in [kinds::HELM_RELEASE, kinds::KUSTOMIZATION, kinds::NF_DEPLOYMENT, kinds::SITE] {
        until(|| async { cluster.list(&kind, "default", "").await.ok() }).await;
    }
    Ok(cluster)
}
