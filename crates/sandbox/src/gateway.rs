//! A site's network: a bridge in a namespace of its own, a DHCP server, and one forwarded port that
//! leads out to the hub. Nothing leads in, as behind NAT.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use farside_artifacts::Program;
use farside_node::{Supervisor, until, write_private};
use rustix::thread::UnshareFlags;
use tokio::sync::watch;

use crate::isolation::{self, BRIDGE, ip};
use crate::layout::{NodeId, site_name};
use crate::relay::{Link, relay};
use crate::{Layout, Privilege, process};

/// Where the nodes of every site find the hub.
pub(crate) const HUB: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 99, 0, 1), 7443);

pub(crate) fn run(layout: &Layout, site: u16, cgroup: &str) -> Result<()> {
    let config = layout.config()?;
    let name = site_name(site);
    if config.privilege != Some(Privilege::Root) {
        isolation::become_root()?;
    }
    // A network namespace belongs to a thread, so this one stays in the machine's.
    let (send_listener, listener) = std::sync::mpsc::channel();
    let port = config.ports()?.sites();
    let link_file = layout.link_file(&name);
    std::thread::spawn(move || {
        process::runtime()?.block_on(forward(listener.recv()?, port, link_file))
    });
    isolation::unshare(UnshareFlags::NEWNET).context("cannot make the site's network")?;
    for args in [
        format!("link add {BRIDGE} type bridge"),
        format!("address add {}/24 dev {BRIDGE}", HUB.ip()),
        format!("link set {BRIDGE} up"),
        // A fixed address, or the bridge would take one from whichever node is on.
        format!("link set {BRIDGE} address 02:00:00:00:00:fe"),
    ] {
        ip(&config.programs, &args)?;
    }
    send_listener.send(std::net::TcpListener::bind(HUB)?)?;

    process::runtime()?.block_on(async {
        let logs = layout.logs(&name);
        let mut supervisor = Supervisor::new(&logs)?;
        let lease = |node: NodeId| format!("static_lease {} {}\n", node.mac(), node.address());
        let leases: String = config.node_ids(site).map(lease).collect();
        let settings = format!("interface {BRIDGE}\nstart 10.99.0.200\nend 10.99.0.250\nmax_leases 51\nlease_file /dev/null\noption subnet 255.255.255.0\n{leases}");
        let mut dhcp = config.programs.command(Program::Busybox)?;
        dhcp.args(["udhcpd", "-f", "-a", "1"]).arg(write_private(logs.with_file_name("dhcp.conf"), settings)?);
        supervisor.start("dhcp", dhcp)?;
        for node in config.node_ids(site) {
            let off = layout.power_off_marker(node);
            let _ = std::fs::remove_file(&off);
            let mut launcher = process::node_command("launcher", layout, node)?;
            launcher.arg(format!("{cgroup}_{}", node.node));
            supervisor.start_gated(&node.name(), launcher, move || !off.exists())?;
        }
        std::future::pending().await
    })
}

/// `link_file` holds the link's state, and is absent while the link is on.
async fn forward(listener: std::net::TcpListener, port: u16, link_file: PathBuf) -> Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let link = watch::Sender::default();
    let poll_file = until(|| async {
        let text = std::fs::read_to_string(&link_file);
        let state = text.map_or(Link::On, |text| Link::from_str(&text, false).unwrap_or(Link::Off));
        link.send_if_modified(|old| std::mem::replace(old, state) != state);
        None
    });
    tokio::select! {
        () = relay(listener, vec![port], Some(link.subscribe()), async |stream| Ok(stream)) => Ok(()),
        () = poll_file => Ok(()),
    }
}
