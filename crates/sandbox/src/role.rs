//! The sandbox's own processes. Each is the `farside` binary, run as `sandbox process <role>`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::{Layout, isolation, keeper, site};

#[derive(Debug, clap::Subcommand)]
pub enum Role {
    Keeper { folder: PathBuf },
    Launcher { folder: PathBuf, site: u16, cgroup: String },
    Init { folder: PathBuf, site: u16 },
    Site { site: u16 },
    MapIds { pid: u32 },
    Probe,
    Wipe { folder: PathBuf },
}

impl Role {
    /// Call this before any thread starts: only a lone thread may enter a user namespace.
    pub fn run(self) -> Result<()> {
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
        match self {
            Self::Keeper { folder } => keeper::run(&Layout::new(&folder)?),
            Self::Launcher { folder, site, cgroup } => {
                isolation::launch(&Layout::new(&folder)?, site, &cgroup)
            }
            Self::Init { folder, site } => isolation::init(&Layout::new(&folder)?, site),
            Self::Site { site } => runtime()?.block_on(site::run(site)),
            Self::MapIds { pid } => isolation::map_ids(pid),
            Self::Probe => isolation::probe(),
            Self::Wipe { folder } => isolation::wipe(&folder),
        }
    }
}

pub(crate) const PREFIX: [&str; 2] = ["sandbox", "process"];

/// A process of `role` that dies with this one.
pub(crate) fn command(executable: &Path, role: &str, arguments: &[&dyn AsRef<OsStr>]) -> Command {
    let mut command = farside_artifacts::tied_command(executable);
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.args(PREFIX).arg(role).args(arguments.iter().map(|argument| argument.as_ref()));
    command
}
