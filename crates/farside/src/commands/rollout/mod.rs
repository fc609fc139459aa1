//! `farside rollout`.

mod start;
mod status;

use anyhow::{Context, Result, anyhow};
use farside_api::app_set::AppSetStatus;
use farside_api::rollout::{Action, Known, Phase};
use farside_api::{GoDuration, Object, ObjectRef, READY, STALLED, kinds};
use serde_json::json;

use crate::connection::{Connection, Hub, PATIENCE};
use crate::output::Output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the waves that a rollout would have, and change nothing
    Plan {
        #[command(flatten)]
        proposal: start::Proposal,
        #[command(flatten)]
        output: Output,
    },
    /// Move an AppSet's present revision and values, or a Release, across the fleet
    Start {
        #[command(flatten)]
        proposal: start::Proposal,
        #[command(flatten)]
        waiting: Waiting,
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
        output: Output,
    },
    /// Start no more sites for now
    Pause(Target),
    /// Go on after a pause, or try again the sites that have failed
    Resume(Urgent),
    /// Let the wave that waits go ahead
    Approve(Target),
    /// Start no more sites, for good; those that are done stay so
    Abort(Target),
    /// Take each site that it has changed back to what that had before
    Undo(Urgent),
}

#[derive(clap::Args)]
pub struct Target {
    /// A Rollout, or appset/NAME for that AppSet's newest that has not completed, or else its newest
    name: String,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(clap::Args)]
pub struct Urgent {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    emergency: Emergency,
}

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Emergency {
    /// In an emergency: start outside maintenance windows
    #[arg(long)]
    pub ignore_windows: bool,
    /// In an emergency: start though a site's partners are down or changing
    #[arg(long)]
    pub ignore_budgets: bool,
}

impl Emergency {
    /// Says what it overrides, and tells whether that is anything.
    pub fn announce(&self) -> bool {
        if self.ignore_windows {
            eprintln!("Overriding maintenance windows: sites may be interrupted at any time.");
        }
        if self.ignore_budgets {
            eprintln!("Overriding budgets: sites that back each other up may be down together.");
        }
        self.ignore_windows || self.ignore_budgets
    }
}

#[derive(clap::Args)]
pub struct Waiting {
    /// Show its progress until it ends, and exit 1 unless it ends as asked
    #[arg(long)]
    wait: bool,
    /// When to stop waiting
    #[arg(long, default_value = "720h", requires = "wait")]
    timeout: GoDuration,
}

fn known(rollout: &Object) -> Result<Known> {
    Known::of(rollout).with_context(|| format!("cannot read {}", rollout.reference()))
}

impl Hub {
    /// An AppSet, once the hub has looked at its present spec and has what that names.
    async fn settled_set(&self, name: &str) -> Result<(std::sync::Arc<Object>, AppSetStatus)> {
        let name = ObjectRef::new(kinds::APP_SET, &self.namespace, name);
        let found = self
            .cluster
            .get(&name)
            .await?
            .with_context(|| format!("{name} does not exist; check the name, and -n"))?;
        let is_settled = |set: &Object| {
            let status: AppSetStatus = set.status().unwrap_or_default();
            let has_acted = status.started == status.revision || set.body["spec"]["manual"] == true;
            status.observed_generation >= found.generation()
                && (has_acted || status.conditions.is_true(STALLED))
        };
        let set = self.until(&name, PATIENCE, is_settled).await?;
        let status: AppSetStatus = set.status()?;
        let fault = status.conditions.get(READY).filter(|ready| ready.reason == "Invalid");
        fault.map_or(Ok(()), |ready| Err(anyhow::anyhow!("{name}: {}", ready.message)))?;
        Ok((set, status))
    }

    async fn rollout(&self, name: &str) -> Result<Object> {
        let name = match name.strip_prefix("appset/") {
            Some(set) => {
                self.settled_set(set).await?;
                let all =
                    Known::all(&self.cluster.list(&kinds::ROLLOUT, &self.namespace, "").await?);
                Known::of_app_set(set, &all)
                    .cloned()
                    .with_context(|| {
                        format!("{name} has no Rollout; `farside rollout start` makes one")
                    })?
                    .name
            }
            None => name.strip_prefix("rollout/").unwrap_or(name).into(),
        };
        let name = ObjectRef::new(kinds::ROLLOUT, &self.namespace, &name);
        let found = self.cluster.get(&name).await?;
        found.with_context(|| {
            format!("{name} does not exist; `farside rollout status` lists those that do")
        })
    }
}

pub async fn run(command: Command, connection: &Connection) -> Result<()> {
    let hub = connection.open().await?;
    let (Target { name, waiting }, action) = match &command {
        Command::Plan { proposal, output } => return proposal.plan(&hub, output).await,
        Command::Start { proposal, waiting } => {
            return status::report(&hub, &proposal.start(&hub).await?, waiting, Phase::Completed)
                .await;
        }
        Command::Status { name: None, all_namespaces, output, .. } => {
            return status::list(&hub, *all_namespaces, output).await;
        }
        Command::Status { name: Some(name), watch, timeout, output, .. } => {
            return status::show(
                &hub,
                &hub.rollout(name).await?,
                watch.then_some(*timeout),
                output,
            )
            .await;
        }
        Command::Pause(target) => (target, Action::Pause),
        Command::Resume(Urgent { target, .. }) => (target, Action::Resume),
        Command::Approve(target) => (target, Action::Approve),
        Command::Abort(target) => (target, Action::Abort),
        Command::Undo(Urgent { target, .. }) => (target, Action::Undo),
    };
    let rollout = hub.rollout(name).await?;
    let emergency = match &command {
        Command::Resume(urgent) | Command::Undo(urgent) => urgent.emergency,
        _ => Emergency::default(),
    };
    let is_urgent = emergency.announce();
    let current = known(&rollout)?;
    let (mut spec, end) = match current.steer(action) {
        // One that only waits has nothing else to resume.
        Err(_) if is_urgent && !current.is_superseded() && !current.spec.aborted => {
            (json!({}), if current.is_undoing() { Phase::Undone } else { Phase::Completed })
        }
        steered => steered.map_err(|why| anyhow!("{}: {why}", rollout.reference()))?,
    };
    for (field, is_set) in
        [("ignoreWindows", emergency.ignore_windows), ("ignoreBudgets", emergency.ignore_budgets)]
    {
        if is_set {
            spec[field] = true.into();
        }
    }
    status::report(
        &hub,
        &hub.cluster.merge(&rollout.reference(), &json!({"spec": spec})).await?,
        waiting,
        end,
    )
    .await
}
