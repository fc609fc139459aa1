//! The entry point of each of the sandbox's own processes.

use std::path::PathBuf;

use anyhow::Result;

use crate::layout::NodeId;
use crate::{Layout, daemon, gateway, isolation};

#[derive(Debug, clap::Subcommand)]
pub enum Role {
    Daemon { folder: PathBuf },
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
            Self::Daemon { folder } => daemon::run(&Layout::new(&folder)?),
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
