//! Making a machine out of Linux namespaces.
//!
//! The namespaces have no names and the mounts are private, so both end with the node's PID 1.
//! Only cgroups outlive a SIGKILL, and the next start removes those.

mod cgroup;
mod privilege;
mod rootfs;

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Context, Result, bail, ensure};
pub(crate) use cgroup::{CgroupClaim, remove_stale_cgroups};
use farside_artifacts::{Program, Programs, child_command};
pub use privilege::privilege;
pub(crate) use privilege::{become_root, map_ids, probe, wipe};
use rustix::process::{Pid, WaitOptions, wait};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::layout::{NodeId, SandboxConfig};
use crate::{Layout, Privilege, process};

/// The bridge in a site's network namespace.
pub(crate) const BRIDGE: &str = "br0";

const NODE_NAMESPACES: UnshareFlags = UnshareFlags::NEWNS
    .union(UnshareFlags::NEWUTS)
    .union(UnshareFlags::NEWIPC)
    .union(UnshareFlags::NEWPID)
    .union(UnshareFlags::NEWCGROUP);

#[allow(unsafe_code)]
pub(crate) fn unshare(namespaces: UnshareFlags) -> std::io::Result<()> {
    // SAFETY: unshare(2) is unsafe only with CLONE_FILES, which no caller passes.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
}

/// Runs busybox's `ip`.
pub(crate) fn ip(programs: &Programs, args: &str) -> Result<()> {
    let output = programs.command(Program::Busybox)?.arg("ip").args(args.split(' ')).output()?;
    ensure!(output.status.success(), "ip {args}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// Makes a node's namespaces, and stays as the parent of its PID 1.
pub(crate) fn launch(layout: &Layout, node: NodeId, cgroup: &str) -> Result<()> {
    let config = layout.config()?;
    connect_to_bridge(&config, node)?;
    if config.privilege == Some(Privilege::Root) {
        cgroup::enter(cgroup, || unshare(NODE_NAMESPACES))?;
    } else {
        unshare(NODE_NAMESPACES)?;
    }
    let status = process::node_command("init", layout, node)?.status()?;
    bail!("the node's init ended: {status}")
}

/// Moves to a new network namespace, whose `eth0` is on the gateway's bridge but not yet set up.
fn connect_to_bridge(config: &SandboxConfig, node: NodeId) -> Result<()> {
    let current = || File::open("/proc/self/ns/net");
    let enter = |namespace: &File| {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
    };
    let site_network = current()?;
    let gateway = std::os::unix::process::parent_id();
    // An earlier boot's sockets keep its network alive for minutes. It has this node's addresses,
    // and would reset the connections of the new one.
    let port = format!("port{}", node.node);
    let _ = ip(&config.programs, &format!("link delete {port}"));
    unshare(UnshareFlags::NEWNET)?;
    let node_network = current()?;
    for args in [
        "link set lo up".into(),
        "link add eth0 type veth".into(),
        format!("link set eth0 address {}", node.mac()),
        format!("link set veth0 name {port}"),
        format!("link set {port} netns {gateway}"),
    ] {
        ip(&config.programs, &args)?;
    }
    enter(&site_network)?;
    ip(&config.programs, &format!("link set {port} master {BRIDGE} up"))?;
    Ok(enter(&node_network)?)
}

/// PID 1 of a node: builds its file system, starts `farside node`, and reaps orphans.
pub(crate) fn init(layout: &Layout, node: NodeId) -> Result<()> {
    rustix::system::sethostname(node.name().as_bytes())?;
    rootfs::enter(layout, node).context("cannot build the node's file system")?;
    // The boot loader: a slot's etc/ is laid over the node's, and its init runs first.
    if let Some(slot) = farside_node::os::Slots::at("/var/lib/farside".as_ref()).boot()? {
        let mut boot = child_command(format!("{}/sh", rootfs::TOOLS));
        boot.args(["-ec", "busybox cp -R etc /; [ ! -f init ] || sh init"])
            .env("PATH", rootfs::TOOLS);
        let status = boot.current_dir(&slot).status()?;
        ensure!(status.success(), "{} does not boot", slot.display());
    }
    let mut supervisor = child_command(format!("{}/farside", rootfs::TOOLS));
    let child =
        supervisor.args(["node", "--log-dir=/var/log"]).env("PATH", rootfs::TOOLS).spawn()?;
    loop {
        if let Some((pid, status)) = wait(WaitOptions::empty())?
            && pid == Pid::from_child(&child)
        {
            bail!("`farside node` ended: {status:?}");
        }
    }
}
