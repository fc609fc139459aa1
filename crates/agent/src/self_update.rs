//! How `farside node` tries a new agent, and then execs that binary itself.

use std::os::unix::process::CommandExt;
use std::time::Duration;

use anyhow::{Context, Result};
use farside_node::Supervisor;
use tokio::time::Instant;

use crate::state::{AgentLink, AgentTrial, StateDir, SupervisorStarts};

/// Passes the running programs from one supervisor to the next.
pub(crate) const HANDOVER_ENV: &str = "FARSIDE_HANDOVER";
const TRIAL_TIMEOUT: Duration = Duration::from_secs(120);
/// The old agent's own exit counts as one.
const MAX_TRIAL_EXITS: u32 = 4;
/// A supervisor that has lasted this long works.
const STABLE_AFTER: Duration = Duration::from_secs(15);
const MAX_SUPERVISOR_STARTS: u8 = 5;

pub(crate) struct SelfUpdate {
    started: Instant,
    trial: Option<TrialStart>,
    is_stable: bool,
}

struct TrialStart {
    time: Instant,
    /// How often the agent had exited by then.
    exits: u32,
}

impl SelfUpdate {
    pub fn new() -> Self {
        Self { started: Instant::now(), trial: None, is_stable: false }
    }

    /// Whether it waits for a timeout, which no signal announces.
    pub fn needs_polling(&self) -> bool {
        self.trial.is_some() || !self.is_stable
    }

    /// True if it has put the old agent back, which must then be started.
    pub fn check_agent_trial(&mut self, state: &StateDir, supervisor: &Supervisor) -> Result<bool> {
        let current = state.link(AgentLink::Current);
        let last_good = state.link(AgentLink::LastGood);
        let Some(last_good) = last_good.filter(|path| Some(path) != current.as_ref()) else {
            self.trial = None;
            return Ok(false);
        };
        let (exits, last_exit) = supervisor.exit_history("agent");
        let start = self.trial.get_or_insert(TrialStart { time: Instant::now(), exits });
        let has_crashed = exits.saturating_sub(start.exits) >= MAX_TRIAL_EXITS;
        if !has_crashed && start.time.elapsed() < TRIAL_TIMEOUT {
            return Ok(false);
        }
        let mut trial: AgentTrial = state.read().ok().flatten().unwrap_or_default();
        trial.crash = has_crashed.then(|| format!("it keeps ending, with {last_exit}"));
        trial.silences = trial.silences.saturating_add(u8::from(!has_crashed));
        tracing::warn!(?trial, "the new agent has failed its trial; restoring the old");
        // Going back must not wait for a disk that is full.
        let written = state.write(&trial);
        state.set_link(AgentLink::Current, &last_good)?;
        self.trial = None;
        if let Err(error) = written {
            tracing::error!("{error:#}");
        }
        Ok(true)
    }

    /// Execs the last good agent's binary, unless that has kept failing as a supervisor. The
    /// process stays, and so do its children.
    pub fn exec_last_good(&mut self, state: &StateDir, supervisor: &Supervisor) -> Result<()> {
        let current_exe = std::env::current_exe()?;
        let is_stable = self.started.elapsed() > STABLE_AFTER;
        let last_good = state.link(AgentLink::LastGood).unwrap_or(current_exe.clone());
        let starts = state.read::<SupervisorStarts>()?.filter(|starts| starts.program == last_good);
        let count = starts.map_or(0, |starts| starts.count);
        let not_found = || format!("cannot find the proven agent, {}", last_good.display());
        let is_current = last_good.canonicalize().with_context(not_found)? == current_exe;
        if !is_current && count < MAX_SUPERVISOR_STARTS && self.trial.is_none() {
            state.write(&SupervisorStarts { program: last_good.clone(), count: count + 1 })?;
            tracing::info!(program = %last_good.display(), "handing over to the new supervisor");
            let mut next = std::process::Command::new(last_good);
            next.args(std::env::args_os().skip(1)).env(HANDOVER_ENV, supervisor.handover());
            return Err(next.exec().into());
        }
        if is_current && is_stable && count > 0 {
            state.write(&SupervisorStarts { program: last_good, count: 0 })?;
        }
        self.is_stable = is_stable;
        Ok(())
    }
}
