//! Whether this machine can run the demo and sandboxes.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use farside_api::product::Outcome::{Fail, Warn};
use farside_artifacts::Mirrors;
use farside_diagnose::doctor::Check;
use rustix::fs::{Access, access, statvfs};

/// A hub and two sites, and the programs.
const DEMO_GIB: u64 = 6;

pub fn check_machine() -> Vec<Check> {
    let cache = Mirrors::from_env();
    vec![
        Check::new("architecture", Fail, architecture()),
        Check::new("pods", Warn, privileges()),
        Check::new("cache", Fail, cache.and_then(|supply| space(supply.cache(), "FARSIDE_CACHE"))),
        Check::new("scratch", Warn, space(&std::env::temp_dir(), "TMPDIR")),
        Check::new("watches", Warn, inotify_instances()),
    ]
}

fn architecture() -> Result<String> {
    let arch = std::env::consts::ARCH;
    ensure!(
        arch == "x86_64",
        "on {arch} only the commands for a hub elsewhere work; use an x86-64 machine for the rest"
    );
    Ok(arch.into())
}

fn privileges() -> Result<String> {
    let privilege = crate::privilege(&std::env::current_exe()?);
    Ok(format!("sites can run ({:?})", privilege.context("a sandbox here is a hub alone")?))
}

/// `variable` is the one that chooses another folder.
fn space(folder: &Path, variable: &str) -> Result<String> {
    let nearest = folder.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(folder);
    let folder = folder.display();
    let is_writable = access(nearest, Access::WRITE_OK).is_ok() && nearest.is_dir();
    ensure!(is_writable, "{folder} cannot be written; set {variable}");
    let free = statvfs(nearest).map(|disk| (disk.f_bavail * disk.f_frsize) >> 30)?;
    ensure!(
        free >= DEMO_GIB,
        "{folder} has {free} GiB free, and the demo needs {DEMO_GIB}; free some, or set {variable}"
    );
    Ok(format!("{folder} has {free} GiB free"))
}

fn inotify_instances() -> Result<String> {
    let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_instances")?;
    let limit: u32 = limit.trim().parse()?;
    ensure!(
        limit >= 128,
        "{limit} inotify instances are too few for kubelets; raise fs.inotify.max_user_instances to 128"
    );
    Ok(format!("{limit} inotify instances"))
}
