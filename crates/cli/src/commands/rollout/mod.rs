//! `farside rollout`.

mod plan;
mod status;

use std::sync::Arc;

use anyhow::{Context, Result};
use farside_api::app_set::{AppSetReason, AppSetSpec, AppSetStatus};
use farside_api::rollout::{Action, DecodedRollout, Phase};
use farside_api::{GoDuration, Object, READY, STALLED, kinds};

use crate::connection::{ClusterArgs, Hub, RECONCILE_TIMEOUT};
use crate::flags::EmergencyArgs;
use crate::output::OutputArgs;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the waves that a rollout would have, and change nothing
    Plan {
        #[command(flatten)]
        proposal: plan::RolloutArgs,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Move an AppSet's present revision and values, or a Release, across the fleet
    Start {
        #[command(flatten)]
        proposal: plan::RolloutArgs,
        #[command(flatten)]
        waiting: WaitArgs,
    },
    /// Show one rollout, or list them all
    Status {
        /// A Rollout, or appset/NAME for that AppSet's newest that has not completed, or else its newest
        name: Option<String>,
        /// List those of every namespace
        #[arg(short = 'A', long, conflicts_with = "name")]
        all_namespaces: bool,
        /// Show its progress until it ends, and exit 1 unless it completes
        #[arg(short = 'w', long, requires = "name")]
        watch: bool,
        /// When to stop watching
        #[arg(long, default_value = "720h", requires = "watch")]
        timeout: GoDuration,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Pause a rollout, so that it starts no more sites
    Pause(Target),
    /// Resume after a pause, or retry the sites that have failed
    Resume(EmergencyTarget),
    /// Approve the wave that waits for approval
    Approve(Target),
    /// End a rollout; the sites that it has changed stay as they are
    Abort(Target),
    /// Roll back each site that it has changed
    Undo(EmergencyTarget),
}

#[derive(clap::Args)]
pub struct Target {
    /// A Rollout, or appset/NAME for that AppSet's newest that has not completed, or else its newest
    name: String,
    #[command(flatten)]
    waiting: WaitArgs,
}

#[derive(clap::Args)]
pub struct EmergencyTarget {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    emergency: EmergencyArgs,
}

#[derive(clap::Args)]
pub struct WaitArgs {
    /// Show its progress until it ends, and exit 1 unless it ends as asked
    #[arg(long)]
    wait: bool,
    /// When to stop waiting
    #[arg(long, default_value = "720h", requires = "wait")]
    timeout: GoDuration,
}

fn decode_rollout(rollout: &Object) -> Result<DecodedRollout> {
    DecodedRollout::from_object(rollout)
        .with_context(|| format!("cannot read {}", rollout.object_ref()))
}

impl Hub {
    /// An AppSet, once the hub has looked at its present spec and has what that names.
    async fn reconciled_app_set(&self, name: &str) -> Result<(Arc<Object>, AppSetStatus)> {
        let name = self.object_ref(kinds::APP_SET, name);
        let found = self.get_existing(&name).await?;
        let is_settled = |set: &Object| {
            let status: AppSetStatus = set.status().unwrap_or_default();
            let is_manual = set.spec::<AppSetSpec>().is_ok_and(|spec| spec.manual);
            let has_acted = status.started == status.revision || is_manual;
            status.observed_generation >= found.generation()
                && (has_acted || status.conditions.is_true(STALLED))
        };
        let set = self.wait_for(&name, RECONCILE_TIMEOUT, is_settled).await?;
        let status: AppSetStatus = set.status()?;
        let invalid = status
            .conditions
            .get(READY)
            .filter(|ready| ready.reason == AppSetReason::Invalid.to_string());
        invalid.map_or(Ok(()), |ready| Err(anyhow::anyhow!("{name}: {}", ready.message)))?;
        Ok((set, status))
    }

    pub(super) async fn rollouts(&self) -> Result<Vec<DecodedRollout>> {
        Ok(DecodedRollout::all(&self.list(kinds::ROLLOUT).await?))
    }

    async fn rollout(&self, name: &str) -> Result<Object> {
        let name = match name.strip_prefix("appset/") {
            Some(set) => {
                self.reconciled_app_set(set).await?;
                let all = self.rollouts().await?;
                let start = self.command(format_args!("rollout start {name}"));
                let found = DecodedRollout::find_for_app_set(set, &all);
                found
                    .with_context(|| format!("{name} has no Rollout; {start} makes one"))?
                    .name
                    .clone()
            }
            None => name.strip_prefix("rollout/").unwrap_or(name).into(),
        };
        let name = self.object_ref(kinds::ROLLOUT, &name);
        let found = self.cluster.get(&name).await?;
        found.with_context(|| {
            format!("{name} does not exist; {} lists those that do", self.command("rollout status"))
        })
    }
}

pub async fn run(command: Command, connection: &ClusterArgs) -> Result<()> {
    let hub = connection.open().await?;
    let (Target { name, waiting }, action) = match &command {
        Command::Plan { proposal, output } => return proposal.plan(&hub, output).await,
        Command::Start { proposal, waiting } => {
            let started = proposal.start(&hub).await?;
            return status::report(&hub, &started, waiting, Phase::Completed).await;
        }
        Command::Status { name: None, all_namespaces, output, .. } => {
            return status::list(&hub, *all_namespaces, output).await;
        }
        Command::Status { name: Some(name), watch, timeout, output, .. } => {
            let rollout = hub.rollout(name).await?;
            return status::show(&hub, &rollout, watch.then_some(*timeout), output).await;
        }
        Command::Pause(target) => (target, Action::Pause),
        Command::Resume(EmergencyTarget { target, .. }) => (target, Action::Resume),
        Command::Approve(target) => (target, Action::Approve),
        Command::Abort(target) => (target, Action::Abort),
        Command::Undo(EmergencyTarget { target, .. }) => (target, Action::Undo),
    };
    let rollout = hub.rollout(name).await?;
    let emergency = match &command {
        Command::Resume(urgent) | Command::Undo(urgent) => urgent.emergency,
        _ => EmergencyArgs::default(),
    };
    emergency.announce();
    let EmergencyArgs { ignore_windows, ignore_budgets } = emergency;
    let name = rollout.object_ref();
    let decoded = decode_rollout(&rollout)?;
    let planned = farside_rollout::action_patch(&decoded, action, ignore_windows, ignore_budgets);
    let (patch, goal) = planned.with_context(|| name.to_string())?;
    status::report(&hub, &hub.patch_spec(&name, patch).await?, waiting, goal).await
}
