//! Making a machine out of Linux namespaces.
//!
//! The namespaces have no names and the mounts are private, so both end with the site's PID 1.
//! Only cgroups outlive a SIGKILL, and the next start sweeps those up.

mod cgroup;
mod rights;
mod rootfs;

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, WaitOptions, wait};
use rustix::thread::UnshareFlags;

pub(crate) use cgroup::{CgroupClaim, sweep};
pub use rights::{Privilege, privilege};
pub(crate) use rights::{map_ids, probe, wipe};

use crate::layout::{Plan, site_name};
use crate::{Layout, role};

const MACHINE: UnshareFlags = UnshareFlags::NEWNS
    .union(UnshareFlags::NEWNET)
    .union(UnshareFlags::NEWUTS)
    .union(UnshareFlags::NEWIPC)
    .union(UnshareFlags::NEWPID)
    .union(UnshareFlags::NEWCGROUP);

#[allow(unsafe_code)]
fn unshare(namespaces: UnshareFlags) -> std::io::Result<()> {
    // SAFETY: unshare(2) is unsafe only with CLONE_FILES, which no caller passes.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
}

/// Makes a site's namespaces, and stays as the parent of its PID 1.
pub(crate) fn launch(layout: &Layout, site: u16, cgroup: &str) -> Result<()> {
    let plan = Plan::read(&layout.plan())?;
    let port = plan.ports()?.site(site);
    let way_in = TcpListener::bind(("127.0.0.1", port))
        .with_context(|| format!("cannot listen on port {port}"))?;
    if plan.privilege == Some(Privilege::Root) {
        cgroup::enter(cgroup, || unshare(MACHINE))?;
    } else {
        rights::become_root()?;
        unshare(MACHINE)?;
    }
    let status =
        role::command(&std::env::current_exe()?, "init", &[&layout.root(), &site.to_string()])
            .stdin(OwnedFd::from(way_in))
            .status()?;
    bail!("the site's init ended: {status}")
}

/// PID 1 of a site: builds its file system, starts it, and reaps its orphans.
pub(crate) fn init(layout: &Layout, site: u16) -> Result<()> {
    let name = site_name(site);
    rustix::system::sethostname(name.as_bytes())?;
    let executable = rootfs::enter(layout, &name).context("cannot build the site's file system")?;
    let child =
        role::command(&executable, "site", &[&site.to_string()]).stdin(Stdio::inherit()).spawn()?;
    loop {
        if let Some((pid, status)) = wait(WaitOptions::empty())?
            && pid == Pid::from_child(&child)
        {
            bail!("the site ended: {status:?}");
        }
    }
}
