//! Starts the sandbox's own processes. Each is the `farside` binary, run as `sandbox process <role>`.

use std::path::Path;
use std::process::Command;

use crate::layout::{Layout, NodeId};

pub(crate) const PREFIX: [&str; 2] = ["sandbox", "process"];

/// Runs on the calling thread, which children are tied to and which namespaces belong to.
pub(crate) fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// A process of `role` that dies with this one.
pub(crate) fn command(executable: &Path, role: &str) -> Command {
    let mut command = farside_artifacts::child_command(executable);
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path))).args(PREFIX).arg(role);
    command
}

/// The same, for a role that belongs to one node.
pub(crate) fn node_command(role: &str, layout: &Layout, node: NodeId) -> std::io::Result<Command> {
    let mut command = command(&std::env::current_exe()?, role);
    command.arg(layout.root()).args([node.site.to_string(), node.node.to_string()]);
    Ok(command)
}
