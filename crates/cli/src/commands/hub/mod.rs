//! The subcommands of `farside hub`.

mod backup;
mod restore;

use crate::connection::Hub;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write the hub's objects, keys and stores to one file
    Backup(backup::Args),
    /// Restore a backup on a new cluster; start its hub only when this command says so
    Restore(restore::Args),
}

pub async fn run(command: &Command, hub: &Hub) -> anyhow::Result<()> {
    match command {
        Command::Backup(args) => backup::run(args, hub).await,
        Command::Restore(args) => restore::run(args, hub).await,
    }
}
