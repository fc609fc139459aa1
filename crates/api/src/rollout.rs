//! Rollout, and the assignments that it leaves on Sites.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Conditions, GoDuration, LabelSelector, Object};

/// What moves across the fleet, and how.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "farside.dev",
    version = "v1alpha1",
    kind = "Rollout",
    doc = "One revision of an AppSet, or a Release, on its way across the fleet.",
    namespaced,
    status = "RolloutStatus",
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"Succeeded","type":"integer","jsonPath":".status.counts.succeeded"}"#,
    printcolumn = r#"{"name":"Failed","type":"integer","jsonPath":".status.counts.failed"}"#,
    printcolumn = r#"{"name":"Pending","type":"integer","jsonPath":".status.counts.pending"}"#,
    printcolumn = r#"{"name":"Unreachable","type":"integer","jsonPath":".status.counts.unreachable"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutSpec {
    /// The AppSet, in this namespace.
    pub app_set: Option<String>,
    /// Its revision.
    pub revision: Option<String>,
    /// The Release, in place of those two.
    pub release: Option<String>,
    /// The sites that are to run the Release; by default all that are Managed.
    pub selector: Option<LabelSelector>,
    /// The order, the limits, and what a failure does.
    pub strategy: Strategy,
    /// Starts no more sites until this is cleared.
    pub paused: bool,
    /// Starts no more sites, for good.
    pub aborted: bool,
    /// Takes each site that it has changed back to what that had before.
    pub undo: bool,
    /// Lets an undo remove the App from more sites than the AppSet's `removalLimit`.
    pub confirm_removal: bool,
    /// The number of the last wave that a person has approved.
    pub approved: Option<u32>,
    /// The sites that have failed are tried again when this changes.
    pub attempt: u32,
}

/// How a change moves across the fleet.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Strategy {
    /// The sites that go first, as wave 0; by default any one. A count of 0 means none.
    pub canaries: Option<Wave>,
    /// The waves after them, from 1. All the sites that are left make one more.
    #[schemars(length(max = 50))]
    pub waves: Vec<Wave>,
    /// How long a site must stay healthy to have succeeded; 2m by default.
    pub soak: Option<GoDuration>,
    /// How long a site may take to turn healthy; 1h by default.
    pub timeout: Option<GoDuration>,
    /// How many sites may be changing at once; 10 by default.
    #[schemars(range(min = 1))]
    pub max_in_progress: Option<u32>,
    /// Limits on sites that back each other up. They bind every Rollout of the namespace.
    pub budgets: Vec<Budget>,
    /// How many sites, other than canaries, may fail before it stops; none by default.
    pub tolerate: Option<u32>,
    /// The same, as a percentage of its sites. The larger of the two counts.
    #[schemars(range(max = 100))]
    pub tolerate_percent: Option<u32>,
    /// When a failure stops it, it undoes itself.
    pub roll_back: bool,
}

/// Sites that go together.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Wave {
    /// The sites that may be in it; by default any that no earlier wave has.
    pub selector: Option<LabelSelector>,
    /// At most this many.
    pub count: Option<u32>,
    /// At most this percentage of the sites that its selector picks, rounded up.
    #[schemars(range(min = 1, max = 100))]
    pub percent: Option<u32>,
    /// Its own soak time.
    pub soak: Option<GoDuration>,
    /// It waits for `farside rollout approve`.
    pub approval: bool,
}

/// Sites that share the value of a label back each other up.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Budget {
    /// The label.
    pub label: String,
    /// How many of them may be down at once; 1 by default.
    #[schemars(range(min = 1))]
    pub max_down: Option<u32>,
}

impl Strategy {
    /// The canaries, the waves, and the one for the rest.
    pub fn all_waves(&self) -> Vec<Wave> {
        let mut canaries = self.canaries.clone().unwrap_or_default();
        if canaries.selector.is_none() && canaries.percent.is_none() {
            canaries.count.get_or_insert(1);
        }
        [&[canaries], &self.waves[..], &[Wave::default()]].concat()
    }

    pub fn soak_of(&self, wave: Option<usize>) -> Duration {
        let own = match wave {
            Some(0) => self.canaries.as_ref(),
            wave => wave.and_then(|wave| self.waves.get(wave - 1)),
        };
        own.and_then(|own| own.soak).or(self.soak).map_or(Duration::from_secs(120), |soak| soak.0)
    }

    pub fn timeout(&self) -> GoDuration {
        self.timeout.unwrap_or(GoDuration(Duration::from_secs(3600)))
    }

    pub fn check(&self) -> Result<(), String> {
        let mut selectors = self.all_waves().into_iter().filter_map(|wave| wave.selector);
        selectors.try_for_each(|selector| selector.check())
    }
}

/// The observed state of a Rollout. It names only a few sites; each Site has its own assignment.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// Where it stands.
    pub phase: Option<Phase>,
    /// The last wave that it has reached; 0 is the canaries.
    pub wave: u32,
    /// Its sites, by how far each is.
    pub counts: Counts,
    /// The commonest causes of failure.
    pub failures: Vec<Cause>,
    /// The commonest reasons why a site is not started or not done.
    pub waits: Vec<Cause>,
    /// The failure that it stopped for.
    pub cause: Option<String>,
    /// It stays stopped while the spec has this `attempt`.
    pub stopped_attempt: Option<u32>,
    /// When it first reached every site that it could.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub completed_at: Option<Timestamp>,
    /// It is going back, or has.
    pub undoing: bool,
    /// Ready, with Reconciling or Stalled where they apply.
    pub conditions: Conditions,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    Running,
    AwaitingApproval,
    Paused,
    Stopped,
    Aborted,
    Completed,
    Undoing,
    Undone,
    Superseded,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

/// Each site is in one of these.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Counts {
    /// Healthy through the soak.
    pub succeeded: u32,
    /// Failed.
    pub failed: u32,
    /// Changing or soaking.
    pub in_progress: u32,
    /// Not started.
    pub pending: u32,
    /// Not done, and out of reach.
    pub unreachable: u32,
    /// Left out, as it is pinned, is ahead, or lacks a variable.
    pub skipped: u32,
}

/// Something that several sites may share.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cause {
    /// What it is.
    pub message: String,
    /// How many sites have it.
    pub count: u32,
    /// The first of them.
    pub sites: Vec<String>,
}

/// What a Rollout moves. A Site has one assignment for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Track<'a> {
    Release,
    AppSet(&'a str),
}

impl RolloutSpec {
    pub fn track(&self) -> Track<'_> {
        self.app_set.as_deref().map_or(Track::Release, Track::AppSet)
    }

    /// The Release, or the AppSet's revision.
    pub fn goal(&self) -> &str {
        self.revision.as_deref().or(self.release.as_deref()).unwrap_or_default()
    }
}

impl Track<'_> {
    /// Starts the keys of assignments, and gives the version of their format.
    pub const ASSIGNED: &'static str = "v1.assigned.farside.dev/";
    pub const AHEAD: &'static str = "v1.ahead.farside.dev/";

    fn key(self, prefix: &str) -> String {
        match self {
            Self::Release => format!("{prefix}release"),
            Self::AppSet(name) => format!("{prefix}appset.{name}"),
        }
    }

    /// The Site's annotation that holds its [`Assignment`].
    pub fn assigned(self) -> String {
        self.key(Self::ASSIGNED)
    }

    /// The Site's annotation that names the Release or AppPackage to download before its window.
    pub fn ahead(self) -> String {
        self.key(Self::AHEAD)
    }

    pub fn assignment(self, site: &Object) -> Option<Assignment> {
        serde_json::from_str(site.annotation(&self.assigned())?).ok()
    }
}

/// What a Rollout has told one site, and how that ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Assignment {
    pub rollout: String,
    /// When that Rollout was made. An older one leaves the site alone, even once this one is deleted.
    pub born: Timestamp,
    /// The Rollout's `attempt`.
    pub round: u32,
    pub wave: usize,
    /// New with each assignment, so that what is said of the last one is not taken for this one.
    pub attempt: u32,
    /// The Release, or the AppSet's revision. With none, the App is removed.
    pub goal: Option<String>,
    /// What an undo goes back to.
    pub previous: Option<String>,
    pub undoes: bool,
    pub at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
}

impl Assignment {
    /// One that has no outcome yet. Most have, and those are not read.
    pub fn open(text: &str) -> Option<Self> {
        (!text.contains("\"outcome\":")).then(|| serde_json::from_str(text).ok())?
    }
}

impl fmt::Display for Assignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde_json::json!(self).fmt(f)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Succeeded,
    Failed(String),
}

/// A Rollout that decodes.
#[derive(Debug, Clone)]
pub struct Known {
    pub name: String,
    pub born: Timestamp,
    pub spec: RolloutSpec,
    pub status: RolloutStatus,
}

impl Known {
    pub fn of(rollout: &Object) -> Option<Self> {
        Some(Self {
            name: rollout.name().into(),
            born: rollout.origin().born?,
            spec: rollout.spec().ok()?,
            status: rollout.status().unwrap_or_default(),
        })
    }

    /// Oldest first. Within one second, `web-9` comes before `web-10`.
    pub fn all<'a>(rollouts: impl IntoIterator<Item = &'a Object>) -> Vec<Self> {
        let mut all: Vec<_> = rollouts.into_iter().filter_map(Self::of).collect();
        all.sort_by_key(|own| (own.born, own.name.len(), own.name.clone()));
        all
    }

    pub fn is_undoing(&self) -> bool {
        self.spec.undo || self.status.undoing
    }

    /// Whether what it carried is fit for a site that has nothing yet.
    pub fn is_proven(&self) -> bool {
        self.status.completed_at.is_some() && !self.is_undoing()
    }

    /// `<stem>-<n>`, past every such name in `all`.
    pub fn next_name(stem: &str, all: &[Self]) -> String {
        let number =
            |own: &Self| own.name.strip_prefix(stem)?.strip_prefix('-')?.parse::<u64>().ok();
        format!("{stem}-{}", all.iter().filter_map(number).max().unwrap_or(0).saturating_add(1))
    }
}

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

impl RolloutSpec {
    /// What it moves, in words.
    pub fn carried(&self) -> String {
        match &self.app_set {
            Some(set) => format!("appset/{set} {}", self.goal()),
            None => format!("release/{}", self.goal()),
        }
    }
}

impl Known {
    /// Whether it is starting sites, or will once a wave is approved.
    pub fn is_moving(&self) -> bool {
        !self.spec.paused
            && matches!(
                self.status.phase,
                None | Some(Phase::Running | Phase::AwaitingApproval | Phase::Undoing)
            )
    }

    /// The change to the spec, and the phase that it leads to.
    pub fn steer(&self, action: Action) -> Result<(serde_json::Value, Phase), String> {
        use serde_json::json;
        let (Self { spec, status, .. }, undoes) = (self, self.is_undoing());
        let phase = status.phase.unwrap_or(Phase::Running);
        match action {
            _ if phase == Phase::Superseded => {
                Err("a newer Rollout has taken over; use that".into())
            }
            Action::Undo => Ok((json!({"undo": true, "paused": false}), Phase::Undone)),
            _ if spec.aborted && !undoes => Err("it is aborted; undo it, or start another".into()),
            Action::Pause => Ok((json!({"paused": true}), Phase::Paused)),
            Action::Abort if undoes => Err("it is being undone; pause it, or start another".into()),
            Action::Abort => Ok((json!({"aborted": true}), Phase::Aborted)),
            Action::Approve if phase != Phase::AwaitingApproval => {
                Err(format!("it is {phase}, and no wave waits for approval"))
            }
            Action::Approve if undoes => Ok((json!({"confirmRemoval": true}), Phase::Undone)),
            Action::Approve => {
                let waves = spec.strategy.all_waves();
                let waits =
                    |wave: &u32| waves[*wave as usize].approval && Some(*wave) > spec.approved;
                Ok((
                    json!({"approved": (status.wave..waves.len() as u32).find(waits)}),
                    Phase::Completed,
                ))
            }
            Action::Resume
                if !spec.paused && status.counts.failed == 0 && phase != Phase::Stopped =>
            {
                Err(format!("it is {phase}, and is neither paused nor has a failed site"))
            }
            Action::Resume => {
                let retries = !spec.paused || phase == Phase::Stopped;
                let end = if undoes { Phase::Undone } else { Phase::Completed };
                Ok((
                    json!({"paused": false, "attempt": spec.attempt.wrapping_add(retries.into())}),
                    end,
                ))
            }
        }
    }
}
