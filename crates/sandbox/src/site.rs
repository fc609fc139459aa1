//! Inside a site: its network, its Kubernetes, and the relay that is the only way in.

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Result, ensure};
use farside_artifacts::{Program, Programs, busybox_image};
use farside_node::{Confinement, ControlPlane, Ports, SERVICE_RANGE, Supervisor, Worker};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

use crate::layout::{Plan, site_name};
use crate::{BUSYBOX_IMAGE, Privilege};

pub(crate) const PLAN: &str = "/etc/sandbox.json";
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 99, 0, 11);

pub(crate) async fn run(number: u16) -> Result<()> {
    let (plan, name) = (Plan::read(Path::new(PLAN))?, site_name(number));
    let (programs, state) = (&plan.programs, Path::new("/var/lib/farside"));
    make_network(programs)?;

    // Standard input is a socket that listens on the machine's own loopback.
    let outside = std::net::TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    outside.set_nonblocking(true)?;
    tokio::spawn(relay(TcpListener::from_std(outside)?, Ports::STANDARD.api, |stream| async {
        Ok(stream)
    }));

    let confinement = if plan.privilege == Some(Privilege::Root) {
        Confinement::Cgroups
    } else {
        Confinement::Rootless
    };
    let images =
        vec![busybox_image(BUSYBOX_IMAGE, &std::fs::read(programs.path(Program::Busybox)?)?)?];
    let worker = Worker { programs, state, name: &name, address: ADDRESS, confinement, images };
    let control_plane = ControlPlane {
        programs,
        state,
        ports: Ports::STANDARD,
        address: Some(ADDRESS),
        extra_api_flags: Vec::new(),
    };
    let logs = Path::new("/var/log");
    let (mut runtime, mut kubernetes) = (Supervisor::new(logs)?, Supervisor::new(logs)?);
    let ((), cluster) =
        tokio::try_join!(worker.start_runtime(&mut runtime), control_plane.start(&mut kubernetes))?;
    worker.join(&mut kubernetes, &cluster).await?;
    std::future::pending().await
}

/// An interface whose other end leads nowhere, and no default route.
fn make_network(programs: &Programs) -> Result<()> {
    for step in [
        "link set lo up".into(),
        "link add eth0 type veth".into(),
        "link set veth0 up".into(),
        format!("address add {ADDRESS}/24 dev eth0"),
        "link set eth0 up".into(),
        format!("route add {SERVICE_RANGE} dev eth0"),
    ] {
        let output =
            programs.command(Program::Busybox)?.arg("ip").args(step.split(' ')).output()?;
        ensure!(output.status.success(), "ip {step}: {}", String::from_utf8_lossy(&output.stderr));
    }
    Ok(std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?)
}

/// Passes each connection, once `open` has wrapped it, to a port on this process's loopback.
pub(crate) async fn relay<S, F>(listener: TcpListener, port: u16, open: impl Fn(TcpStream) -> F)
where
    S: AsyncRead + AsyncWrite + Unpin + Send,
    F: Future<Output = std::io::Result<S>> + Send + 'static,
{
    loop {
        let Ok((outer, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            continue;
        };
        let _ = outer.set_nodelay(true);
        let outer = open(outer);
        tokio::spawn(async move {
            let mut inner = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
            inner.set_nodelay(true)?;
            tokio::io::copy_bidirectional(&mut outer.await?, &mut inner).await
        });
    }
}
