//! The `farside` binary: its table of commands, and the wiring of the long-running roles.

mod collector;
mod controllers;
mod help;
mod hub;
mod kustomize;
mod node;
mod operator;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use farside_cli::commands::{
    app, app_set, console, crds, doctor, health, image, install, nf, product, programs, release,
    rollout, sandbox, site, status, telemetry, why,
};
use farside_cli::{connection, output};
use farside_lab::{bench, demo};

/// Runs network functions on a fleet of edge Kubernetes sites.
#[derive(Parser)]
#[command(name = "farside", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: connection::ClusterArgs,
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
    /// Show the root cause of an object's state
    Why(why::Args),
    /// Serve web pages of the fleet on loopback, with your own rights
    Console(console::Args),
    /// Check this machine or a cluster, and say what to fix
    Doctor(doctor::Args),
    /// Work with sites and their nodes
    #[command(subcommand)]
    Site(site::Command),
    /// Build, sign and push what nodes run
    #[command(subcommand)]
    Release(release::Command),
    /// Move a change across the fleet, in waves
    #[command(subcommand)]
    Rollout(rollout::Command),
    /// Work with one application on many sites
    #[command(subcommand, name = "appset")]
    AppSet(app_set::Command),
    /// Work with applications: StarlingX packages, charts and kustomize folders
    App(app::Args),
    /// The same, with StarlingX's own commands; a link called `system` runs them too
    System(app::system::Args),
    /// Work with products that have many parts
    #[command(subcommand)]
    Product(product::Command),
    /// Work with gNMI telemetry
    #[command(subcommand)]
    Telemetry(telemetry::Command),
    /// Work with network functions
    #[command(subcommand)]
    Nf(nf::Command),
    /// Compute the kstatus health of the objects in files
    Health(health::Args),
    /// Run the hub's controllers against a cluster
    Hub(hub::Args),
    /// Run a site's own controllers: products, telemetry, the engine, conversion, and local NFDeployments
    Operator(operator::Args),
    /// Collect gNMI telemetry, as `gnmic collector` does
    #[command(alias = "collect")]
    Collector(collector::Args),
    /// Install the hub or the operator on a cluster, or upgrade it
    Install(install::Args),
    /// Uninstall the hub or the operator from a cluster, and leave what it made running
    Uninstall(install::uninstall::Args),
    #[command(hide = true)]
    PostRender,
    #[command(hide = true)]
    RunScripts,
    /// Make this machine a node: set up its network, and keep its programs running
    Node(node::NodeArgs),
    /// Connect a node or an attached cluster to the hub; `farside node` starts it
    Agent(node::AgentArgs),
    #[command(hide = true)]
    Balance { controls: Vec<std::net::Ipv4Addr> },
    #[command(hide = true)]
    LoadFleet { folder: std::path::PathBuf, agent: String },
    /// Make the container image of this program, with no container engine
    Image(image::Args),
    /// Print the OpenAPI description of what nodes ask of the hub
    Openapi,
    /// Print the CustomResourceDefinitions
    Crds(crds::Args),
    /// Print the reference of all commands, in Markdown
    Reference,
    /// Print a shell's completions
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Fetch and list the programs that Farside runs
    Programs(programs::Args),
    /// Run the benchmarks, on a sandbox
    Bench(bench::Args),
}

fn command() -> clap::Command {
    help::with_examples(Cli::command())
}

fn main() -> ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if arguments.first().is_some_and(|program| std::path::Path::new(program).ends_with("system")) {
        arguments.insert(0, "farside".into());
        arguments[1] = "system".into();
    }
    let parsed = Cli::from_arg_matches(&command().get_matches_from(arguments));
    let Cli { command, connection } = parsed.unwrap_or_else(|error| error.exit());
    let outcome = match command {
        Command::Sandbox(sandbox::Command::Process(role)) => {
            output::init_logging();
            role.run()
        }
        command => {
            runtime_for(&command).and_then(|runtime| {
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

/// glibc gives freed memory back to the kernel at once, so a stream of buffers costs a page fault
/// for every 4 KiB. Once a block of some size has been freed, it keeps twice that much at hand.
fn keep_freed_memory(bytes: usize) {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(bytes)));
}

/// What runs on a node keeps to one thread, as its memory is the network functions'.
fn runtime_for(command: &Command) -> Result<tokio::runtime::Runtime> {
    let is_on_node = matches!(
        command,
        Command::Node(_)
            | Command::Agent(_)
            | Command::Balance { .. }
            | Command::LoadFleet { .. }
            | Command::RunScripts
    );
    keep_freed_memory(if is_on_node { 1 << 19 } else { 1 << 23 });
    let mut builder = if is_on_node {
        tokio::runtime::Builder::new_current_thread()
    } else {
        tokio::runtime::Builder::new_multi_thread()
    };
    Ok(builder.enable_all().build()?)
}

async fn run(command: Command, connection: &connection::ClusterArgs) -> Result<()> {
    match command {
        Command::Demo(args) => demo::run(args).await,
        Command::Sandbox(command) => sandbox::run(command).await,
        Command::Status(args) => status::run(args, connection).await,
        Command::Why(args) => why::run(args, connection).await,
        Command::App(args) => app::run(args, connection).await,
        Command::AppSet(command) => app_set::run(command, connection).await,
        Command::Rollout(command) => rollout::run(command, connection).await,
        Command::System(args) => app::system::run(args, connection).await,
        Command::Product(command) => product::run(command, connection).await,
        Command::Telemetry(command) => telemetry::run(command, connection).await,
        Command::Collector(args) => collector::run(args).await,
        Command::Nf(command) => nf::run(command, connection).await,
        Command::Health(args) => health::run(&args),
        Command::Hub(args) => hub::run(args, connection).await,
        Command::Operator(args) => operator::run(args, connection).await,
        Command::Install(args) => install::run(args, connection).await,
        Command::PostRender => Ok(farside_delivery::post_render()?),
        Command::RunScripts => Ok(farside_collector::run_scripts()?),
        Command::Site(command) => site::run(command, connection).await,
        Command::Release(command) => release::run(command, connection).await,
        Command::Node(args) => node::run_node(args).await,
        Command::Agent(args) => node::run_agent(args, connection).await,
        Command::Balance { controls } => farside_agent::balance(controls).await,
        Command::LoadFleet { folder, agent } => {
            output::init_logging();
            controllers::raise_open_file_limit();
            farside_agent::simulate(&folder, agent.try_into().map_err(anyhow::Error::msg)?).await
        }
        Command::Image(args) => image::run(args).await,
        Command::Console(args) => console::run(args, connection).await,
        Command::Doctor(args) => doctor::run(args, connection).await,
        Command::Uninstall(args) => install::uninstall::run(args, connection).await,
        Command::Reference => output::print(&help::reference(self::command())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut self::command(), "farside", &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
        Command::Openapi => output::print(&format!("{:#}", farside_fleet::openapi())),
        Command::Crds(args) => crds::run(&args),
        Command::Programs(args) => programs::run(args).await,
        Command::Bench(args) => bench::run(args).await,
    }
}
