//! A site's network: a bridge in a namespace of its own, a DHCP server, and one forwarded port that
//! leads out to the hub. Nothing leads in, as behind NAT.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use farside_artifacts::{Program, Programs};
use farside_node::{Supervisor, until, write_private};
use rustix::thread::UnshareFlags;
use tokio::sync::watch;

use crate::layout::{NodeId, Plan, site_name};
use crate::relay::{Link, relay};
use crate::{Layout, Privilege, isolation, role};

/// Where the nodes of every site find the hub.
pub(crate) const HUB: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 99, 0, 1), 7443);
pub(crate) const BRIDGE: &str = "br0";

pub(crate) fn ip(programs: &Programs, words: &str) -> Result<()> {
    let output = programs.command(Program::Busybox)?.arg("ip").args(words.split(' ')).output()?;
    ensure!(output.status.success(), "ip {words}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

pub(crate) fn run(layout: &Layout, site: u16, cgroup: &str) -> Result<()> {
    let (plan, name) = (Plan::read(&layout.plan())?, site_name(site));
    if plan.privilege != Some(Privilege::Root) {
        isolation::become_root()?;
    }
    // A network namespace belongs to a thread, so this one stays in the machine's.
    let (hand_over, listener) = std::sync::mpsc::channel();
    let (port, cut) = (plan.ports()?.sites(), layout.cut_switch(&name));
    std::thread::spawn(move || {
        crate::role::runtime()?.block_on(forward(listener.recv()?, port, cut))
    });
    isolation::unshare(UnshareFlags::NEWNET).context("cannot make the site's network")?;
    for step in [
        format!("link add {BRIDGE} type bridge"),
        format!("address add {}/24 dev {BRIDGE}", HUB.ip()),
        format!("link set {BRIDGE} up"),
    ] {
        ip(&plan.programs, &step)?;
    }
    // A fixed address, or the bridge would take one from whichever node is on.
    ip(&plan.programs, &format!("link set {BRIDGE} address 02:00:00:00:00:fe"))?;
    hand_over.send(std::net::TcpListener::bind(HUB)?)?;

    crate::role::runtime()?.block_on(async {
        let (logs, nodes) = (layout.logs(&name), || (1..=plan.nodes).map(|node| NodeId { site, node }));
        let mut supervisor = Supervisor::new(&logs)?;
        let leases: String = nodes().map(|node| format!("static_lease {} {}\n", node.mac(), node.address())).collect();
        let settings = format!("interface {BRIDGE}\nstart 10.99.0.200\nend 10.99.0.250\nmax_leases 51\nlease_file /dev/null\noption subnet 255.255.255.0\n{leases}");
        let mut dhcp = plan.programs.command(Program::Busybox)?;
        dhcp.args(["udhcpd", "-f", "-a", "1"]).arg(write_private(logs.with_file_name("dhcp.conf"), settings)?);
        supervisor.keep("dhcp", dhcp)?;
        for node in nodes() {
            let (off, numbers) = (layout.off_switch(node), [site, node.node].map(|number| number.to_string()));
            let _ = std::fs::remove_file(&off);
            let cgroup = format!("{cgroup}_{}", node.node);
            let launcher = role::command(&std::env::current_exe()?, "launcher", &[&layout.root(), &numbers[0], &numbers[1], &cgroup]);
            supervisor.keep_while(&node.name(), launcher, move || !off.exists())?;
        }
        std::future::pending().await
    })
}

/// The file `switch` says how the link is, and is absent while it is sound.
async fn forward(listener: std::net::TcpListener, port: u16, switch: PathBuf) -> Result<()> {
    listener.set_nonblocking(true)?;
    let (listener, link) = (tokio::net::TcpListener::from_std(listener)?, watch::Sender::default());
    let follow = until(|| async {
        let word = std::fs::read_to_string(&switch);
        let now = word.map_or(Link::On, |word| Link::from_str(&word, false).unwrap_or(Link::Off));
        link.send_if_modified(|was| std::mem::replace(was, now) != now);
        None
    });
    tokio::select! {
        () = relay(listener, vec![port], Some(link.subscribe()), async |stream| Ok(stream)) => Ok(()),
        () = follow => Ok(()),
    }
}
