//! The sandbox's own processes. Each is the `farside` binary, run as `sandbox process <role>`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::layout::NodeId;
use crate::{Layout, gateway, isolation, keeper};

#[derive(Debug, clap::Subcommand)]
pub enum Role {
    Keeper { folder: PathBuf },
    Gateway { folder: PathBuf, site: u16, cgroup: String },
    Launcher { folder: PathBuf, site: u16, node: u16, cgroup: String },
    Init { folder: PathBuf, site: u16, node: u16 },
    MapIds { pid: u32 },
    Probe,
    Wipe { folder: PathBuf },
}

impl Role {
    /// Call this before any thread starts: only a lone thread may enter a user namespace.
    pub fn run(self) -> Result<()> {
        match self {
            Self::Keeper { folder } => keeper::run(&Layout::new(&folder)?),
            Self::Gateway { folder, site, cgroup } => {
                gateway::run(&Layout::new(&folder)?, site, &cgroup)
            }
            Self::Launcher { folder, site, node, cgroup } => {
                isolation::launch(&Layout::new(&folder)?, NodeId { site, node }, &cgroup)
            }
            Self::Init { folder, site, node } => {
                isolation::init(&Layout::new(&folder)?, NodeId { site, node })
            }
            Self::MapIds { pid } => isolation::map_ids(pid),
            Self::Probe => isolation::probe(),
            Self::Wipe { folder } => isolation::wipe(&folder),
        }
    }
}

/// On the calling thread, which children are tied to and which namespaces belong to.
pub(crate) fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

pub(crate) const PREFIX: [&str; 2] = ["sandbox", "process"];

/// A process of `role` that dies with this one.
pub(crate) fn command(executable: &Path, role: &str, arguments: &[&dyn AsRef<OsStr>]) -> Command {
    let mut command = farside_artifacts::tied_command(executable);
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.args(PREFIX).arg(role).args(arguments.iter().map(|argument| argument.as_ref()));
    command
}
