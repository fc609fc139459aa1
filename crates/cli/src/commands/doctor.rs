//! `farside doctor`.

use anyhow::{Result, ensure};
use farside_api::product::Outcome;
use farside_diagnose::doctor::{Check, check_cluster};

use crate::connection::ClusterArgs;
use crate::output::{OutputArgs, table};

#[derive(clap::Args)]
pub struct Args {
    /// What to check [default: both]
    subject: Option<Subject>,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Subject {
    /// Whether this machine can run the demo and sandboxes
    Machine,
    /// Whether the cluster can run Farside, and the health of what is installed there
    Cluster,
}

pub async fn run(Args { subject, output }: Args, connection: &ClusterArgs) -> Result<()> {
    let mut checks = Vec::new();
    if subject != Some(Subject::Cluster) {
        checks = farside_sandbox::check_machine();
    }
    if subject != Some(Subject::Machine) {
        let severity = if subject.is_some() { Outcome::Fail } else { Outcome::Warn };
        match connection.open().await {
            Ok(hub) => checks.extend(check_cluster(&hub.cluster).await),
            Err(error) => checks.push(Check::new("cluster", severity, Err(error))),
        }
    }
    let row = |check: &Check| [check.name.into(), check.outcome.to_string(), check.message.clone()];
    output.print(&checks, || table(["CHECK", "OUTCOME", "MESSAGE"], checks.iter().map(row)))?;
    ensure!(checks.iter().all(|check| check.outcome != Outcome::Fail), "a check has failed");
    Ok(())
}
