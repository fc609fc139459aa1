//! `farside nf wait`, for pipelines.

use anyhow::{Result, anyhow, ensure};
use farside_api::nephio::NfState;
use farside_api::{GoDuration, kinds};
use farside_cluster::Observer;

use super::Function;
use crate::connection::Hub;
use crate::output::{print, printable};

#[derive(clap::Args)]
pub struct Args {
    /// The function
    name: String,
    /// What to wait for
    #[arg(long = "for", value_enum, default_value_t = DesiredState::Ready)]
    goal: DesiredState,
    /// When to give up
    #[arg(long, default_value = "10m")]
    timeout: GoDuration,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum DesiredState {
    /// Fails as soon as it is Failed or Stalled
    Ready,
    Deleted,
}

pub(super) async fn run(hub: &Hub, args: Args) -> Result<()> {
    let name = hub.object_ref(kinds::NF_DEPLOYMENT, &args.name);
    let observer = Observer::default();
    let clusters = hub.clusters_as_caller(&hub.namespace).await;
    let mut last = String::new();
    let watch = async {
        loop {
            let Some(object) = observer.get(&hub.cluster, &name).await? else {
                let is_wanted = args.goal == DesiredState::Deleted;
                ensure!(is_wanted, "{name} does not exist; check the name, and -n");
                return print(&format!("{name} is gone"));
            };
            let function = Function::from_hub((*object).clone(), hub.state().await?);
            let state = function.status.nfo_nf_deployment_status;
            let row = function.row();
            let summary = format!("{}: {}", row.state, row.message);
            if let Some(state) = state
                && args.goal == DesiredState::Ready
                && function.status.observed_generation == object.generation()
                && farside_nf::is_final_state(&clusters, &observer, &object, state).await?
            {
                ensure!(state == NfState::Ready, "{name} is {summary}");
                return print(&format!("{name} is Ready"));
            }
            if summary != last && state.is_some() {
                eprintln!("{}", printable(&summary));
                last = summary;
            }
            observer.changed().await;
        }
    };
    let outcome = tokio::time::timeout(args.timeout.0, watch).await;
    outcome.map_err(|_| anyhow!("after {}, {name} is still {last}", args.timeout))?
}
