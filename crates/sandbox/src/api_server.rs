//! An API server that Farside has never seen, with no nodes and no controllers.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use farside_artifacts::{Mirrors, Program, Programs};
use farside_cluster::Cluster;
use farside_node::etcd::Membership;
use farside_node::{
    Authority, Component, ControlPlane, Host, Identity, Pki, Ports, Supervisor, until,
    write_private,
};

/// A port of loopback that nothing listened on a moment ago. It is below the sandboxes' and those
/// that the kernel hands out, and is reused only after all the others, so it stays free.
pub fn free_port() -> std::io::Result<u16> {
    const PORTS: Range<u16> = 12_000..20_000;
    // Processes that run at once should start far apart.
    static NEXT: LazyLock<AtomicUsize> =
        LazyLock::new(|| (std::process::id() as usize * 617).into());
    let next = |_| PORTS.start + (NEXT.fetch_add(1, Ordering::Relaxed) % PORTS.len()) as u16;
    let is_free = |port: &u16| std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok();
    PORTS.map(next).find(is_free).ok_or(std::io::ErrorKind::AddrInUse.into())
}

/// It stops when dropped.
pub struct ApiServer {
    pub cluster: Arc<Cluster>,
    _supervisor: Supervisor,
}

impl ApiServer {
    /// Writes an administrator's `kubeconfig` in the folder.
    pub async fn start(folder: &Path) -> Result<Self> {
        let wanted = [Program::Etcd, Program::ApiServer];
        let programs = &Programs::get(&Mirrors::from_env()?, &wanted).await?;
        let pki = Pki::at(folder);
        let host = Host { name: "bare".into(), address: Ipv4Addr::LOCALHOST };
        pki.init()?;
        pki.renew(&host, jiff::Timestamp::now())?;
        let ports = Ports { api: free_port()?, etcd: free_port()?, etcd_peer: free_port()? };
        let plane = ControlPlane { programs, state: folder, host: &host, ports, is_shared: false };
        let mut supervisor = Supervisor::new(&folder.join("log"))?;
        supervisor.start("etcd", plane.etcd(&Membership::initial(&host, ports))?)?;
        supervisor.start("kube-apiserver", plane.api_server()?)?;
        let cluster = pki.connect(Component::Agent, ports.api).await?;
        let ready = until(|| async { cluster.readiness().await.ok() });
        let ready = tokio::time::timeout(std::time::Duration::from_secs(120), ready).await;
        ready.with_context(|| {
            format!("the API server did not start; see {}/log", folder.display())
        })?;
        let admin = Identity::administrator("admin");
        let kubeconfig = Authority::from_state_dir(folder)?.kubeconfig("bare", ports.api, admin)?;
        write_private(folder.join("kubeconfig"), kubeconfig)?;
        Ok(Self { cluster, _supervisor: supervisor })
    }
}
