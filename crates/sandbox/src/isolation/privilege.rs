//! Whether this user can run pods: as root, or as root of a user namespace with a range of ids.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use farside_artifacts::find_on_path;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{geteuid, getgid};
use rustix::thread::UnshareFlags;

use super::{NODE_NAMESPACES, unshare};
use crate::{Layout, Privilege, process};

/// With a single id, no pod can mount its /dev/pts.
const ID_COUNT: u32 = 65_536;

/// How this user can run sites. The error says what is missing, and how to get it.
pub fn privilege(executable: &Path) -> Result<Privilege> {
    let privilege = if geteuid().is_root() { Privilege::Root } else { Privilege::IdRange };
    if privilege == Privilege::IdRange {
        let missing: Vec<_> = ID_MAPS.iter().flat_map(IdMap::missing).collect();
        ensure!(
            missing.is_empty(),
            "sites need root or a range of ids, and this user lacks {}. Run as root; or install the \
             package uidmap (elsewhere shadow-utils) and run \
             `sudo usermod --add-subuids 200000-265535 --add-subgids 200000-265535 $USER`",
            missing.join(", ")
        );
    }
    let output = process::command(executable, "probe").output()?;
    ensure!(
        output.status.success(),
        "sites need Linux namespaces, which this machine refuses ({}). Run as root on the machine \
         itself, or in a privileged container",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(privilege)
}

pub(crate) fn probe() -> Result<()> {
    if geteuid().is_root() {
        super::cgroup::hierarchies()?;
    } else {
        become_root()?;
    }
    unshare(NODE_NAMESPACES | UnshareFlags::NEWNET).context("unshare")?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).context("mount")
}

struct IdMap {
    helper: &'static str,
    ranges: &'static str,
}

const ID_MAPS: [IdMap; 2] = [
    IdMap { helper: "newuidmap", ranges: "/etc/subuid" },
    IdMap { helper: "newgidmap", ranges: "/etc/subgid" },
];

impl IdMap {
    fn helper(&self) -> Option<PathBuf> {
        find_on_path(self.helper)
    }

    fn first_id(&self) -> Option<u32> {
        let read = |file| std::fs::read_to_string(file).unwrap_or_default();
        first_id(&read(self.ranges), &read("/etc/passwd"), geteuid().as_raw())
    }

    fn missing(&self) -> impl Iterator<Item = String> {
        let helper = self.helper().is_none().then(|| format!("the program {}", self.helper));
        let ids = self.first_id().is_none().then(|| format!("{ID_COUNT} ids in {}", self.ranges));
        helper.into_iter().chain(ids)
    }
}

/// The start of a range that is large enough, listed under the user's name or number.
fn first_id(ranges: &str, passwd: &str, uid: u32) -> Option<u32> {
    let uid = uid.to_string();
    let entry = passwd.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    let name = entry.and_then(|line| line.split(':').next());
    ranges.lines().find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
        [owner, first, count]
            if (owner == uid || Some(owner) == name) && count.parse::<u32>().ok()? >= ID_COUNT =>
        {
            first.parse().ok()
        }
        _ => None,
    })
}

/// Enters a new user namespace as its root. Only a process outside it may write its maps.
pub(crate) fn become_root() -> Result<()> {
    let mut mapper = process::command(&std::env::current_exe()?, "map-ids");
    let mut mapper = mapper.arg(std::process::id().to_string()).stdin(Stdio::piped()).spawn()?;
    unshare(UnshareFlags::NEWUSER).context("cannot make a user namespace")?;
    mapper.stdin.take().context("no pipe")?.write_all(b"1")?;
    ensure!(mapper.wait()?.success(), "cannot map the range of ids");
    Ok(())
}

pub(crate) fn map_ids(pid: u32) -> Result<()> {
    std::io::stdin().read_exact(&mut [0])?;
    for (map, id) in ID_MAPS.iter().zip([geteuid().as_raw(), getgid().as_raw()]) {
        let (Some(helper), Some(first)) = (map.helper(), map.first_id()) else {
            bail!("{} is missing", map.missing().collect::<Vec<_>>().join(", "));
        };
        let arguments = [pid, 0, id, 1, 1, first, ID_COUNT].map(|number| number.to_string());
        ensure!(Command::new(helper).args(arguments).status()?.success(), "{} failed", map.helper);
    }
    Ok(())
}

pub(crate) fn wipe(folder: &Path) -> Result<()> {
    Layout::new(folder)?.config()?;
    become_root()?;
    Ok(std::fs::remove_dir_all(folder)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_must_be_this_users_and_large_enough() {
        let passwd = "root:x:0:0::/:/bin/sh\nops:x:1000:1000::/:/bin/sh";
        for (ranges, expected) in [
            ("ops:100000:65536", Some(100_000)),
            ("other:100000:65536\n1000:200000:70000", Some(200_000)),
            ("ops:100000:1000", None),
            ("root:100000:65536", None),
            ("ops:nonsense", None),
        ] {
            assert_eq!(first_id(ranges, passwd, 1000), expected, "{ranges}");
        }
    }
}
