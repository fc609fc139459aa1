//! The `farside` command: parses arguments, wires the parts together, and prints.

mod bench;
mod commands;
mod connection;
mod demo;
mod output;
mod signals;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::commands::{crds, health, hub, nf, programs, sandbox, status, why};

/// Runs network functions on a fleet of edge Kubernetes sites.
#[derive(Parser)]
#[command(name = "farside", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: connection::Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Take the guided tour, on a sandbox
    Demo(demo::Args),
    /// Run a real hub and real sites on this machine
    #[command(subcommand)]
    Sandbox(sandbox::Command),
    /// Show the fleet at a glance
    Status(status::Args),
    /// Follow an object down to the cause of its state
    Why(why::Args),
    /// Work with network functions
    #[command(subcommand)]
    Nf(nf::Command),
    /// Judge the objects in files by kstatus
    Health(health::Args),
    /// Run the hub's controllers against a cluster
    Hub(hub::Args),
    /// Print the CustomResourceDefinitions
    Crds(crds::Args),
    /// Fetch and list the programs that Farside runs
    Programs(programs::Args),
    /// Run the benchmarks, on a sandbox
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let Cli { command, connection } = Cli::parse();
    let outcome = match command {
        Command::Sandbox(sandbox::Command::Process(role)) => {
            output::start_log();
            role.run()
        }
        command => {
            (tokio::runtime::Runtime::new().map_err(anyhow::Error::from)).and_then(|runtime| {
                let outcome = runtime.block_on(run(command, &connection));
                // An interrupted download may still be waiting for a lock.
                runtime.shutdown_timeout(std::time::Duration::from_secs(2));
                outcome
            })
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", output::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command, connection: &connection::Connection) -> Result<()> {
    match command {
        Command::Demo(args) => demo::run(args).await,
        Command::Sandbox(command) => sandbox::run(command).await,
        Command::Status(args) => status::run(args, connection).await,
        Command::Why(args) => why::run(args, connection).await,
        Command::Nf(command) => nf::run(command, connection).await,
        Command::Health(args) => health::run(&args),
        Command::Hub(args) => hub::run(args, connection).await,
        Command::Crds(args) => crds::run(&args),
        Command::Programs(args) => programs::run(args).await,
        Command::Bench(args) => bench::run(args).await,
    }
}
