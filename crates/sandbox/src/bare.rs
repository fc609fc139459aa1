//! An API server that Farside has never seen, with no nodes and no controllers.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use farside_artifacts::{Program, Programs, Supply};
use farside_cluster::Cluster;
use farside_node::etcd::Membership;
use farside_node::{
    Authority, Component, ControlPlane, Host, Identity, Pki, Ports, Supervisor, until,
    write_private,
};

/// A port of loopback that nothing listened on a moment ago. It lies below the sandboxes' and those
/// that the kernel hands out, and comes round only after all the others, so it stays free.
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
        let programs =
            Programs::get(&Supply::of_this_machine()?, &[Program::Etcd, Program::ApiServer])
                .await?;
        let (pki, host) =
            (Pki::at(folder), Host { name: "bare".into(), address: Ipv4Addr::LOCALHOST });
        pki.found()?;
        pki.renew(&host, jiff::Timestamp::now())?;
        let ports = Ports { api: free_port()?, etcd: free_port()?, etcd_peer: free_port()? };
        let plane = ControlPlane {
            programs: &programs,
            state: folder,
            host: &host,
            ports,
            is_shared: false,
        };
        let mut supervisor = Supervisor::new(&folder.join("log"))?;
        supervisor.keep("etcd", plane.etcd(&Membership::founding(&host, ports))?)?;
        supervisor.keep("kube-apiserver", plane.api_server()?)?;
        let cluster = pki.connect(Component::Agent, ports.api).await?;
        let ready = until(|| async { cluster.readiness().await.ok() });
        let ready = tokio::time::timeout(std::time::Duration::from_secs(120), ready).await;
        ready.with_context(|| {
            format!("the API server did not start; see {}/log", folder.display())
        })?;
        let kubeconfig = Authority::of_cluster(folder)?.kubeconfig(
            "bare",
            ports.api,
            Identity::administrator("admin"),
        )?;
        write_private(folder.join("kubeconfig"), kubeconfig)?;
        Ok(Self { cluster, _supervisor: supervisor })
    }
}
