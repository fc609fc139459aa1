//! Making a machine out of Linux namespaces.
//!
//! The namespaces have no names and the mounts are private, so both end with the node's PID 1.
//! Only cgroups outlive a SIGKILL, and the next start sweeps those up.

mod cgroup;
mod rights;
mod rootfs;

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, WaitOptions, wait};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

pub(crate) use cgroup::{CgroupClaim, sweep};
pub use rights::{Privilege, privilege};
pub(crate) use rights::{become_root, map_ids, probe, wipe};

use crate::gateway::{BRIDGE, ip};
use crate::layout::{NodeId, Plan};
use crate::{Layout, role};

const MACHINE: UnshareFlags = UnshareFlags::NEWNS
    .union(UnshareFlags::NEWUTS)
    .union(UnshareFlags::NEWIPC)
    .union(UnshareFlags::NEWPID)
    .union(UnshareFlags::NEWCGROUP);

#[allow(unsafe_code)]
pub(crate) fn unshare(namespaces: UnshareFlags) -> std::io::Result<()> {
    // SAFETY: unshare(2) is unsafe only with CLONE_FILES, which no caller passes.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
}

/// Makes a node's namespaces, and stays as the parent of its PID 1.
pub(crate) fn launch(layout: &Layout, node: NodeId, cgroup: &str) -> Result<()> {
    let plan = Plan::read(&layout.plan())?;
    plug_in(&plan, node)?;
    if plan.privilege == Some(Privilege::Root) {
        cgroup::enter(cgroup, || unshare(MACHINE))?;
    } else {
        unshare(MACHINE)?;
    }
    let numbers = [node.site, node.node].map(|number| number.to_string());
    let status = role::command(
        &std::env::current_exe()?,
        "init",
        &[&layout.root(), &numbers[0], &numbers[1]],
    )
    .status()?;
    bail!("the node's init ended: {status}")
}

/// Moves to a new network namespace, whose `eth0` is on the gateway's bridge but not yet set up.
fn plug_in(plan: &Plan, node: NodeId) -> Result<()> {
    let here = || File::open("/proc/self/ns/net");
    let enter = |namespace: &File| {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
    };
    let (site, gateway) = (here()?, std::os::unix::process::parent_id());
    // An earlier boot's sockets keep its network alive for minutes. It has this node's addresses,
    // and would reset the connections of the new one.
    let port = format!("port{}", node.node);
    let _ = ip(&plan.programs, &format!("link delete {port}"));
    unshare(UnshareFlags::NEWNET)?;
    let own = here()?;
    for step in [
        "link set lo up".into(),
        "link add eth0 type veth".into(),
        format!("link set eth0 address {}", node.mac()),
        format!("link set veth0 name {port}"),
        format!("link set {port} netns {gateway}"),
    ] {
        ip(&plan.programs, &step)?;
    }
    enter(&site)?;
    ip(&plan.programs, &format!("link set {port} master {BRIDGE} up"))?;
    Ok(enter(&own)?)
}

/// PID 1 of a node: builds its file system, starts `farside node`, and reaps orphans.
pub(crate) fn init(layout: &Layout, node: NodeId) -> Result<()> {
    rustix::system::sethostname(node.name().as_bytes())?;
    rootfs::enter(layout, node).context("cannot build the node's file system")?;
    // The boot loader: a slot's etc/ is laid over the node's, and its init runs first.
    if let Some(slot) = farside_node::os::Slots::at("/var/lib/farside".as_ref()).boot()? {
        let mut boot = farside_artifacts::tied_command(format!("{}/sh", rootfs::TOOLS));
        boot.args(["-ec", "busybox cp -R etc /; [ ! -f init ] || sh init"])
            .env("PATH", rootfs::TOOLS);
        anyhow::ensure!(
            boot.current_dir(&slot).status()?.success(),
            "{} does not boot",
            slot.display()
        );
    }
    let mut supervisor = farside_artifacts::tied_command(format!("{}/farside", rootfs::TOOLS));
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
