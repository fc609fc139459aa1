//! A site's cgroups, under version 1 or 2, and their removal.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farside_artifacts::Mirrors;

/// What the kubelet cannot do without under version 2.
const REQUIRED_CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

/// One mounted tree of cgroups.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Hierarchy {
    /// As in `/proc/self/cgroup`: `cpu,cpuacct`, `name=systemd`, or empty for version 2.
    controllers: String,
    mount: PathBuf,
    /// The cgroup that sites are made in.
    parent: PathBuf,
}

pub(super) fn hierarchies() -> Result<Vec<Hierarchy>> {
    let membership = fs::read_to_string("/proc/self/cgroup")?;
    let mut found = parse_hierarchies(&membership, &fs::read_to_string("/proc/self/mountinfo")?);
    anyhow::ensure!(!found.is_empty(), "no cgroup file system is mounted");
    if let [unified] = found.as_mut_slice()
        && unified.controllers.is_empty()
    {
        // Under version 2 a cgroup with processes cannot delegate controllers, so look above ours.
        let delegates = |cgroup: &&Path| {
            let enabled =
                fs::read_to_string(cgroup.join("cgroup.subtree_control")).unwrap_or_default();
            let is_enabled = |required| enabled.split_whitespace().any(|name| name == required);
            REQUIRED_CONTROLLERS.into_iter().all(is_enabled)
        };
        let within =
            unified.parent.ancestors().take_while(|cgroup| cgroup.starts_with(&unified.mount));
        let parent = within.into_iter().find(delegates).map(Path::to_owned);
        unified.parent = parent.context(
            "no cgroup above this process lists cpu, memory and pids in cgroup.subtree_control",
        )?;
    }
    Ok(found)
}

/// Each hierarchy's controllers, and the process's path in it, from `/proc/self/cgroup`.
fn memberships(membership: &str) -> impl Iterator<Item = (&str, &str)> {
    membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
}

/// The controllers of each version 1 hierarchy; none if version 2 has the memory controller.
pub(super) fn version_1_groups(membership: &str) -> Vec<&str> {
    let groups: Vec<_> =
        memberships(membership).map(|(group, _)| group).filter(|group| !group.is_empty()).collect();
    let has_memory = groups.iter().any(|group| group.split(',').any(|name| name == "memory"));
    if has_memory { groups } else { Vec::new() }
}

/// The cgroups that a process is in, under the version that counts.
fn parse_hierarchies(membership: &str, mountinfo: &str) -> Vec<Hierarchy> {
    let is_v1 = !version_1_groups(membership).is_empty();
    let locate = |(controllers, path): (&str, &str)| {
        mountinfo.lines().find_map(|line| {
            let (left, right) = line.split_once(" - ")?;
            let mut left = left.split(' ');
            let root = left.nth(3)?;
            let mount = PathBuf::from(left.next()?);
            let mut right = right.split(' ');
            let kind = right.next()?;
            let options = right.nth(1)?;
            let has = |name| options.split(',').any(|option| option == name);
            let fits = match is_v1 {
                true => kind == "cgroup" && controllers.split(',').all(has),
                false => kind == "cgroup2",
            };
            let below = Path::new(path).strip_prefix(root).ok().filter(|_| fits)?;
            Some(Hierarchy { controllers: controllers.into(), parent: mount.join(below), mount })
        })
    };
    memberships(membership)
        .filter(|(controllers, _)| controllers.is_empty() != is_v1)
        .filter_map(locate)
        .collect()
}

/// Moves this process to a fresh cgroup `name`, which `unshare` makes the root of its view.
pub(super) fn enter(name: &str, unshare: impl FnOnce() -> std::io::Result<()>) -> Result<()> {
    let hierarchies = hierarchies()?;
    for Hierarchy { controllers, parent, .. } in &hierarchies {
        let cgroup = parent.join(name);
        // The pods' cgroups of an earlier boot would stall the kubelet for seconds each.
        remove_tree(&cgroup)?;
        fs::create_dir(&cgroup).with_context(|| format!("cannot create {}", cgroup.display()))?;
        if controllers.split(',').any(|name| name == "cpuset") {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                fs::write(cgroup.join(file), fs::read(parent.join(file))?)?;
            }
        }
        fs::write(cgroup.join("cgroup.procs"), "0")?;
    }
    unshare().context("cannot make the site's namespaces")?;
    for unified in hierarchies.iter().filter(|hierarchy| hierarchy.controllers.is_empty()) {
        let root = unified.parent.join(name);
        fs::create_dir(root.join("system"))?;
        fs::write(root.join("system/cgroup.procs"), "0")?;
        for controller in fs::read_to_string(root.join("cgroup.controllers"))?.split_whitespace() {
            fs::write(root.join("cgroup.subtree_control"), format!("+{controller}"))?;
        }
    }
    Ok(())
}

/// A locked file in the cache that lists where one sandbox makes cgroups. Once it is unlocked, by
/// an exit or a SIGKILL, any process may remove them.
pub(crate) struct CgroupClaim {
    prefix: String,
    is_v2: bool,
    _lock: File,
}

fn claims_folder() -> Result<PathBuf> {
    Ok(Mirrors::from_env()?.cache().join("sandboxes/v1"))
}

impl CgroupClaim {
    pub fn new() -> Result<Self> {
        let hierarchies = hierarchies()?;
        let folder = claims_folder()?;
        fs::create_dir_all(&folder)?;
        // Written and locked under a hidden name, which `remove_stale_cgroups` skips.
        let mut file = tempfile::Builder::new().prefix(".farside-").tempfile_in(&folder)?;
        file.as_file().lock()?;
        for hierarchy in &hierarchies {
            writeln!(file, "{}", hierarchy.parent.display())?;
        }
        let prefix = file.path().file_name().unwrap_or_default().to_string_lossy().replace('.', "");
        let is_v2 = hierarchies.iter().all(|hierarchy| hierarchy.controllers.is_empty());
        Ok(Self { _lock: file.persist(folder.join(&prefix))?, prefix, is_v2 })
    }

    pub fn name_for(&self, site: &str) -> String {
        format!("{}-{site}", self.prefix)
    }

    pub fn version(&self) -> &'static str {
        if self.is_v2 { "cgroup v2" } else { "cgroup v1" }
    }
}

/// Removes the cgroups of every sandbox that is no longer running.
pub(crate) fn remove_stale_cgroups() -> Result<()> {
    for claim in fs::read_dir(claims_folder()?).into_iter().flatten().flatten() {
        let prefix = format!("{}-", claim.file_name().display());
        let Ok(lock) = File::open(claim.path()) else { continue };
        // Shared, so that two callers both do the work and neither returns early.
        if !prefix.starts_with("farside-") || lock.try_lock_shared().is_err() {
            continue;
        }
        for parent in std::io::read_to_string(&lock)?.lines() {
            for cgroup in fs::read_dir(parent).into_iter().flatten().flatten() {
                if cgroup.file_name().to_string_lossy().starts_with(&prefix) {
                    remove_tree(&cgroup.path())?;
                }
            }
        }
        let _ = fs::remove_file(claim.path());
    }
    Ok(())
}

/// Deepest first, waiting for processes that are still dying.
fn remove_tree(cgroup: &Path) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
        for child in entries.filter(|child| child.path().is_dir()) {
            remove_tree(&child.path())?;
        }
        match fs::remove_dir(cgroup) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(20));
            }
            Err(error) if cgroup.exists() => {
                return Err(error)
                    .with_context(|| format!("cannot remove the cgroup {}", cgroup.display()));
            }
            _ => return Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_our_cgroups_under_either_version() {
        let v1 = "1 0 0:1 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                  2 0 0:2 /pod /cg/memory rw shared:1 - cgroup cgroup rw,memory\n\
                  3 0 0:3 / /cg/unified rw - cgroup2 cgroup2 rw";
        let v2 = "1 0 0:1 / /cg rw - cgroup2 cgroup2 rw,nsdelegate";
        for (membership, mounts, expected) in [
            (
                "3:memory:/pod/me\n2:cpu,cpuacct:/a\n1:rdma:/\n0::/",
                v1,
                vec!["/cg/memory/me", "/cg/cpu,cpuacct/a"],
            ),
            ("1:name=systemd:/\n0::/user.slice/a.scope", v2, vec!["/cg/user.slice/a.scope"]),
            ("0::/", "", vec![]),
        ] {
            let parents =
                parse_hierarchies(membership, mounts).into_iter().map(|found| found.parent);
            assert_eq!(Vec::from_iter(parents), Vec::from_iter(expected.iter().map(Path::new)));
        }
    }
}
