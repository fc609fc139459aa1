//! `farside node` and `farside agent`.

use std::path::PathBuf;

use anyhow::Result;
use farside_agent::Options;
use farside_cli::connection::{ClusterArgs, Hub};
use farside_cli::signals::ShutdownSignal;

#[derive(clap::Args)]
struct MachineArgs {
    /// The node's state folder
    #[arg(long, value_name = "FOLDER", default_value = farside_cli::flags::NODE_STATE_DIR)]
    state_dir: PathBuf,
    /// The outside interface [default: the physical one with the lowest name]
    #[arg(long)]
    interface: Option<String>,
    /// The file that holds the token [default: /etc/vpm/user_data, cloud-init's, or guestinfo]
    #[arg(long, value_name = "FILE")]
    user_data: Option<PathBuf>,
}

impl MachineArgs {
    fn options(self) -> Result<Options> {
        let Self { state_dir, interface, user_data } = self;
        Ok(Options { state: std::path::absolute(state_dir)?, interface, user_data })
    }
}

#[derive(clap::Args)]
pub struct NodeArgs {
    #[command(flatten)]
    machine: MachineArgs,
    /// The folder for each program's log
    #[arg(long, value_name = "FOLDER", default_value = "/var/log/farside")]
    log_dir: PathBuf,
    /// Answer /healthz, /readyz and /metrics on this port; the agent takes its own from FARSIDE_AGENT_HEALTH_PORT
    #[arg(long, value_name = "PORT", env = "FARSIDE_NODE_HEALTH_PORT")]
    health_port: Option<u16>,
}

#[derive(clap::Args)]
pub struct AgentArgs {
    #[command(flatten)]
    machine: MachineArgs,
    /// Serve an existing cluster, and install nothing
    #[arg(long, conflicts_with = "interface")]
    attached: bool,
    /// Answer /healthz, /readyz and /metrics on this port
    #[arg(long, value_name = "PORT", env = "FARSIDE_AGENT_HEALTH_PORT")]
    health_port: Option<u16>,
}

async fn until_stopped(role: impl Future<Output = Result<()>>) -> Result<()> {
    farside_cli::output::init_logging();
    let mut stop = ShutdownSignal::listen()?;
    tokio::select! {
        outcome = role => outcome,
        () = stop.received() => Ok(()),
    }
}

pub async fn run_node(args: NodeArgs) -> Result<()> {
    farside_link::answer_probes("node", args.health_port, || true).await?;
    until_stopped(farside_agent::supervise(args.machine.options()?, &args.log_dir)).await
}

pub async fn run_agent(args: AgentArgs, connection: &ClusterArgs) -> Result<()> {
    let options = args.machine.options()?;
    if !args.attached {
        return until_stopped(farside_agent::run(options, args.health_port)).await;
    }
    let Hub { cluster, namespace, .. } = connection.open().await?;
    until_stopped(farside_agent::run_attached(options, cluster, &namespace, args.health_port)).await
}
