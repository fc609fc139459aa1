//! A decoded Rollout: finding one among others, making the hub's own, and acting on one.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Phase, RolloutSpec, RolloutStatus, Strategy, Track};
use crate::{GoDuration, Object, ObjectRef, READY, Result, kinds, permanent};

/// What a person may ask of a Rollout.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Pause,
    Resume,
    Approve,
    Abort,
    Undo,
}

/// A Rollout with its spec and status decoded.
#[derive(Debug, Clone)]
pub struct DecodedRollout {
    pub namespace: String,
    pub name: String,
    pub born: Timestamp,
    pub spec: RolloutSpec,
    pub status: RolloutStatus,
}

impl DecodedRollout {
    pub fn from_object(rollout: &Object) -> Option<Self> {
        Some(Self {
            namespace: rollout.namespace().into(),
            name: rollout.name().into(),
            born: rollout.origin().born?,
            spec: rollout.spec().ok()?,
            status: rollout.status().unwrap_or_default(),
        })
    }

    /// A `farside rollout` command for this Rollout.
    pub fn command(&self, verb: &str) -> String {
        crate::command_in(&self.namespace, format_args!("rollout {verb} {}", self.name))
    }

    /// The command that lets it go on, if it waits for a person.
    pub fn advice(&self) -> Option<String> {
        match self.status.phase.filter(|_| !self.is_superseded())? {
            Phase::Stopped | Phase::Paused => Some(self.command("resume")),
            Phase::AwaitingApproval => Some(self.command("approve")),
            _ => None,
        }
    }

    /// Oldest first. Within one second, `web-9` comes before `web-10`.
    pub fn all<'a>(rollouts: impl IntoIterator<Item = &'a Object>) -> Vec<Self> {
        let mut all: Vec<_> = rollouts.into_iter().filter_map(Self::from_object).collect();
        all.sort_by(|a, b| a.age().cmp(&b.age()));
        all
    }

    /// What `all` sorts by.
    pub fn age(&self) -> impl Ord {
        (self.born, self.name.len(), &self.name)
    }

    /// It will never change a site again.
    pub fn is_superseded(&self) -> bool {
        self.status.superseded_by.is_some() || self.status.phase == Some(Phase::Superseded)
    }

    /// It has ended short of its goal.
    pub fn is_stopped(&self) -> bool {
        matches!(self.status.phase, Some(Phase::Stopped | Phase::Aborted | Phase::Undone))
    }

    pub fn message(&self) -> &str {
        let ready = self.status.conditions.get(READY);
        ready.map_or("the hub has not reconciled it yet", |ready| &ready.message)
    }

    /// The one that `appset/NAME` stands for: the newest that has not completed, or else the newest.
    pub fn find_for_app_set<'a>(set: &str, all: &'a [Self]) -> Option<&'a Self> {
        let mut rollouts =
            all.iter().filter(|rollout| rollout.spec.app_set.as_deref() == Some(set));
        let mut live = rollouts.clone().filter(|rollout| !rollout.is_superseded());
        let open = live.clone().rfind(|rollout| rollout.status.phase != Some(Phase::Completed));
        open.or_else(|| live.next_back()).or_else(|| rollouts.next_back())
    }

    /// The one that moves the sites which are pinned to `release`.
    pub fn find_for_pin<'a>(release: &str, all: &'a [Self]) -> Option<&'a Self> {
        all.iter().rfind(|rollout| {
            rollout.spec.pinned && rollout.spec.goal() == release && !rollout.is_superseded()
        })
    }

    /// A name for the next Rollout of a Release, which starts with `prefix`.
    pub fn release_name(prefix: &str, release: &str, all: &[Self]) -> String {
        let release: String = release.chars().take(40).collect();
        Self::next_name(&format!("{prefix}-{}", release.trim_end_matches(['-', '.'])), all)
    }

    /// For a Rollout that the hub makes. It soaks and rolls back as the strictest of those that have
    /// reached `site`, and like every Rollout it keeps to all of their budgets.
    fn strictest_strategy(site: &Object, all: &[Self]) -> Strategy {
        let has_reached = |other: &&Self| {
            let track = other.spec.track();
            !other.is_superseded()
                && !matches!(track, Track::Pinned | Track::Bootstrap)
                && track.assignment(site).is_some()
        };
        let strategies = || all.iter().filter(has_reached).map(|other| &other.spec.strategy);
        Strategy {
            soak: strategies().map(|strategy| strategy.soak_for(None)).max().map(GoDuration),
            roll_back: strategies().any(|strategy| strategy.roll_back),
            ..Strategy::default()
        }
    }

    /// A Rollout for the sites whose bootstrap files are to get other variables.
    pub fn for_bootstrap(site: &Object, all: &[Self]) -> Value {
        let Strategy { soak, roll_back, .. } = Self::strictest_strategy(site, all);
        let mut strategy = json!({"rollBack": roll_back});
        if let Some(soak) = soak {
            strategy["soak"] = json!(soak);
        }
        let spec = json!({"changes": "the variables of bootstrap files", "strategy": strategy});
        let name = Self::next_name("bootstrap-files", all);
        ObjectRef::new(kinds::ROLLOUT, site.namespace(), &name).manifest(json!({"spec": spec}))
    }

    /// A Rollout for the sites that are pinned to `release`. An upgrade checks health by itself, so by
    /// default it has no soak.
    pub fn for_pin(release: &str, site: &Object, all: &[Self]) -> Value {
        let Strategy { soak, roll_back, .. } = Self::strictest_strategy(site, all);
        let strategy =
            json!({"soak": soak.unwrap_or(GoDuration(Duration::ZERO)), "rollBack": roll_back});
        let name = Self::release_name("pinned", release, all);
        let spec = json!({"release": release, "pinned": true, "strategy": strategy});
        ObjectRef::new(kinds::ROLLOUT, site.namespace(), &name).manifest(json!({"spec": spec}))
    }

    pub fn is_undoing(&self) -> bool {
        self.spec.undo || self.status.undoing
    }

    /// Whether it completed, so that its revision is safe for a new site.
    pub fn is_completed(&self) -> bool {
        self.status.completed_at.is_some() && !self.is_undoing()
    }

    /// `<stem>-<n>`, past every such name in `all`.
    pub fn next_name(stem: &str, all: &[Self]) -> String {
        let suffixes = all.iter().filter_map(|rollout| rollout.name.strip_prefix(stem));
        let numbers = suffixes.filter_map(|suffix| suffix.strip_prefix('-')?.parse::<u64>().ok());
        format!("{stem}-{}", numbers.max().unwrap_or(0).saturating_add(1))
    }

    /// Whether it is starting sites, or will once a wave is approved.
    pub fn is_progressing(&self) -> bool {
        use Phase::{AwaitingApproval, Running, Undoing};
        !self.spec.paused
            && matches!(self.status.phase, None | Some(Running | AwaitingApproval | Undoing))
    }

    /// The change to the spec, and the phase that it leads to.
    pub fn action_patch(&self, action: Action) -> Result<(Value, Phase)> {
        let Self { spec, status, .. } = self;
        let undoes = self.is_undoing();
        let phase = status.phase.unwrap_or(Phase::Running);
        match action {
            _ if self.is_superseded() => {
                Err(permanent!("a newer Rollout has taken over; use that"))
            }
            Action::Undo => Ok((json!({"undo": true, "paused": false}), Phase::Undone)),
            _ if spec.aborted && !undoes => {
                Err(permanent!("it is aborted; undo it, or start another"))
            }
            Action::Pause => Ok((json!({"paused": true}), Phase::Paused)),
            Action::Abort if undoes => {
                Err(permanent!("it is being undone; pause it, or start another"))
            }
            Action::Abort => Ok((json!({"aborted": true}), Phase::Aborted)),
            Action::Approve if phase != Phase::AwaitingApproval => {
                Err(permanent!("it is {phase}, and no wave waits for approval"))
            }
            Action::Approve if undoes => Ok((json!({"confirmRemoval": true}), Phase::Undone)),
            Action::Approve => {
                let waves = spec.strategy.all_waves();
                let waits =
                    |wave: &u32| waves[*wave as usize].approval && Some(*wave) > spec.approved;
                let next = (status.wave..waves.len() as u32).find(waits);
                Ok((json!({"approved": next}), Phase::Completed))
            }
            Action::Resume
                if !spec.paused && status.counts.failed == 0 && phase != Phase::Stopped =>
            {
                Err(permanent!("it is {phase}, and is neither paused nor has a failed site"))
            }
            Action::Resume => {
                let retries = !spec.paused || phase == Phase::Stopped;
                let end = if undoes { Phase::Undone } else { Phase::Completed };
                let attempt = spec.attempt.wrapping_add(retries.into());
                Ok((json!({"paused": false, "attempt": attempt}), end))
            }
        }
    }
}
