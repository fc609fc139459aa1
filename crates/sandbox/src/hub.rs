//! The hub: a control plane on loopback, and `farside hub`.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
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

use crate::layout::Plan;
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
    server.args(["--audit-log-maxsize=50", "--audit-log-maxbackup=1"]);
    supervisor.keep("kube-apiserver", server)?;
    let cluster = pki.connect(Component::Agent, ports.hub().api).await?;
    until(|| async { cluster.readiness().await.ok() }).await;
    supervisor.keep("kube-controller-manager", control_plane.controller_manager()?)?;

    let authority = Authority::of_cluster(&state)?;
    let kubeconfig =
        |user| authority.kubeconfig("hub", ports.hub().api, Identity::administrator(user));
    write_private(layout.kubeconfig("hub"), kubeconfig("admin")?)?;
    let mut hub = tied_command(executable);
    // The hub fetches users' sources, so it needs their proxy and CA settings.
    hub.envs(std::env::vars_os()).args(["hub", "--trusted-namespace=default"]);
    hub.arg(flag(
        "kubeconfig",
        write_private(state.join("pki/hub.kubeconfig"), kubeconfig("farside-hub")?)?,
    ));
    hub.arg(flag("state-dir", state.join("hub"))).args([
        format!("--sites-listen=127.0.0.1:{}", ports.sites()),
        format!("--sites-address={}", gateway::HUB),
        format!("--proxy-listen=127.0.0.1:{}", ports.proxy()),
    ]);
    // A Lease from an earlier run may still look fresh, so it must be so a whole term from now.
    let later = Timestamp::now() + DURATION;
    supervisor.keep("farside", hub)?;
    until(|| async { (hub_state(&cluster, later).await == Ok(HubState::Running)).then_some(()) })
        .await;
    listens(ports.proxy()).await;
    for kind in [kinds::HELM_RELEASE, kinds::KUSTOMIZATION, kinds::NF_DEPLOYMENT, kinds::SITE] {
        until(|| async { cluster.list(&kind, "default", "").await.ok() }).await;
    }
    Ok(cluster)
}
