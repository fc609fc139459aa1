//! How `farside node` tries a new agent, and takes on a proven one's code itself.

use std::os::unix::process::CommandExt;
use std::time::Duration;

use anyhow::{Context, Result};
use farside_node::Supervisor;
use tokio::time::Instant;

use crate::state::{Link, Starts, State, Trial};

/// Passes the running programs from one supervisor to the next.
pub(crate) const HANDOVER: &str = "FARSIDE_HANDOVER";
const TRIAL_TIME: Duration = Duration::from_secs(120);
/// The old agent's own leaving is one of them.
const TRIAL_EXITS: u32 = 4;
/// A supervisor that has lasted this long works.
const STEADY: Duration = Duration::from_secs(15);
const SUPERVISOR_STARTS: u8 = 5;

pub(crate) struct Succession {
    started: Instant,
    /// When the agent's trial began, and how often the agent had exited by then.
    trial: Option<(Instant, u32)>,
    is_steady: bool,
}

impl Succession {
    pub fn new() -> Self {
        Self { started: Instant::now(), trial: None, is_steady: false }
    }

    /// Whether there is something to watch that no signal tells of.
    pub fn is_watchful(&self) -> bool {
        self.trial.is_some() || !self.is_steady
    }

    /// True if it has put the old agent back, which must then be started.
    pub fn judge_agent(&mut self, state: &State, supervisor: &Supervisor) -> Result<bool> {
        let Some(proven) = state
            .link(Link::Proven)
            .filter(|proven| Some(proven) != state.link(Link::Agent).as_ref())
        else {
            self.trial = None;
            return Ok(false);
        };
        let (exits, last_exit) = supervisor.exits("agent");
        let (since, exits_before) = *self.trial.get_or_insert((Instant::now(), exits));
        let has_crashed = exits.saturating_sub(exits_before) >= TRIAL_EXITS;
        if !has_crashed && since.elapsed() < TRIAL_TIME {
            return Ok(false);
        }
        let mut trial: Trial = state.read().ok().flatten().unwrap_or_default();
        trial.crash = has_crashed.then(|| format!("it keeps ending, with {last_exit}"));
        trial.silences = trial.silences.saturating_add(u8::from(!has_crashed));
        tracing::warn!(?trial, "the new agent has failed its trial; restoring the old");
        // Going back must not wait for a disk that is full.
        let noted = state.write(&trial);
        state.set_link(Link::Agent, &proven)?;
        self.trial = None;
        noted.inspect_err(|error| tracing::error!("{error:#}")).or(Ok(())).map(|()| true)
    }

    /// Becomes the proven agent's binary, unless that has kept failing as a supervisor. The process
    /// stays, and so do its programs.
    pub fn renew_self(&mut self, state: &State, supervisor: &Supervisor) -> Result<()> {
        let (own, has_lasted) = (std::env::current_exe()?, self.started.elapsed() > STEADY);
        let proven = state.link(Link::Proven).unwrap_or(own.clone());
        let mut starts = state
            .read::<Starts>()?
            .filter(|starts| starts.program == proven)
            .unwrap_or(Starts { program: proven.clone(), count: 0 });
        let lost = || format!("cannot find the proven agent, {}", proven.display());
        let is_own = proven.canonicalize().with_context(lost)? == own;
        if !is_own && starts.count < SUPERVISOR_STARTS && self.trial.is_none() {
            starts.count += 1;
            state.write(&starts)?;
            tracing::info!(program = %proven.display(), "handing over to the new supervisor");
            let mut next = std::process::Command::new(proven);
            return Err(next
                .args(std::env::args_os().skip(1))
                .env(HANDOVER, supervisor.handover())
                .exec()
                .into());
        }
        if is_own && has_lasted && starts.count > 0 {
            state.write(&Starts { count: 0, ..starts })?;
        }
        self.is_steady = has_lasted;
        Ok(())
    }
}
