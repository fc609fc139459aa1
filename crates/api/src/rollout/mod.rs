//! The Rollout resource.

mod assignment;
mod decoded;

use std::time::Duration;

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::assignment::*;
pub use self::decoded::*;
use crate::{CauseGroup, Conditions, Error, GoDuration, LabelSelector, Result};

/// What moves across the fleet, and how.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "farside.dev",
    version = "v1alpha1",
    kind = "Rollout",
    doc = "A change to an AppSet or to its sites' values, or a Release, on its way across the fleet.",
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
    /// The AppSet's revision to roll out.
    pub revision: Option<String>,
    /// What has changed at some of its sites, in place of a revision. With no AppSet, it is the variables
    /// of their bootstrap files. The hub makes such a Rollout, and marks the Apps or Sites that it is for.
    pub changes: Option<String>,
    /// The Release to roll out, in place of `appSet` and `revision`.
    pub release: Option<String>,
    /// The sites that should run the Release; by default all that are Managed.
    pub selector: Option<LabelSelector>,
    /// Limits it to the sites whose `spec.release` names that Release. The hub makes such a Rollout.
    pub pinned: bool,
    /// For an emergency: starts sites outside their maintenance windows.
    pub ignore_windows: bool,
    /// For an emergency: starts sites though their partners are down or changing.
    pub ignore_budgets: bool,
    /// The order, the limits, and what a failure does.
    pub strategy: Strategy,
    /// Starts no more sites until this is cleared.
    pub paused: bool,
    /// Starts no more sites, for good.
    pub aborted: bool,
    /// Returns each site that it has changed to what the site had before.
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
    /// Like `tolerate`, as a percentage of its sites. The larger of the two applies.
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
    /// The soak time for this wave, in place of the strategy's.
    pub soak: Option<GoDuration>,
    /// It waits for `farside rollout approve`.
    pub approval: bool,
}

/// Sites that share the value of a label back each other up.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Budget {
    /// The key of the label.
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

    pub fn soak_for(&self, wave: Option<usize>) -> Duration {
        let configured = match wave {
            Some(0) => self.canaries.as_ref(),
            wave => wave.and_then(|wave| self.waves.get(wave - 1)),
        };
        let soak = configured.and_then(|wave| wave.soak).or(self.soak);
        soak.map_or(Duration::from_secs(120), |soak| soak.0)
    }

    pub fn timeout(&self) -> GoDuration {
        self.timeout.unwrap_or(GoDuration(Duration::from_secs(3600)))
    }

    pub fn check(&self) -> Result<()> {
        let mut selectors = self.all_waves().into_iter().filter_map(|wave| wave.selector);
        selectors.try_for_each(|selector| selector.check()).map_err(Error::permanent)
    }
}

/// The observed state of a Rollout. It names only a few sites; each Site has its own assignment.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// The Rollout's phase.
    pub phase: Option<Phase>,
    /// The last wave that it has reached; 0 is the canaries.
    pub wave: u32,
    /// The number of its sites in each state.
    pub counts: Counts,
    /// The commonest causes of failure.
    pub failures: Vec<CauseGroup>,
    /// The commonest reasons why a site is not started or not done.
    pub waits: Vec<CauseGroup>,
    /// The failure that stopped it.
    pub cause: Option<String>,
    /// It stays stopped while the spec has this `attempt`.
    pub stopped_attempt: Option<u32>,
    /// When it first reached every site that it could.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub completed_at: Option<Timestamp>,
    /// The newer Rollout that has taken its sites, or its own name once its change is withdrawn. The
    /// rest of this status then stays as it was.
    pub superseded_by: Option<String>,
    /// It is being undone, or has been.
    pub undoing: bool,
    /// Ready, with Reconciling or Stalled where they apply.
    pub conditions: Conditions,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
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

/// The reasons of a Rollout's Ready condition, once it has ended or needs a person.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum RolloutReason {
    Completed,
    Stopped,
    Aborted,
    Undone,
    Superseded,
    ConfirmationNeeded,
    Invalid,
}

/// The number of sites in each state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Counts {
    /// Healthy through the soak.
    pub succeeded: u32,
    /// Rolled back by an undo.
    pub undone: u32,
    /// Failed; during an undo, failed to go back.
    pub failed: u32,
    /// Changing or soaking.
    pub in_progress: u32,
    /// Not started.
    pub pending: u32,
    /// Not done, and unreachable.
    pub unreachable: u32,
    /// Left out, as it is pinned, is ahead, or lacks a variable.
    pub skipped: u32,
}

impl RolloutSpec {
    pub fn track(&self) -> Track<'_> {
        match &self.app_set {
            Some(set) if self.changes.is_some() => Track::Values(set),
            Some(set) => Track::AppSet(set),
            None if self.pinned => Track::Pinned,
            None if self.changes.is_some() => Track::Bootstrap,
            None => Track::Release,
        }
    }

    /// What an emergency overrides, in words.
    pub fn overrides(&self) -> Option<&'static str> {
        match (self.ignore_windows, self.ignore_budgets) {
            (true, true) => Some("maintenance windows and budgets"),
            (true, false) => Some("maintenance windows"),
            (false, true) => Some("budgets"),
            (false, false) => None,
        }
    }

    /// The Release, or the AppSet's revision.
    pub fn goal(&self) -> &str {
        self.revision.as_deref().or(self.release.as_deref()).unwrap_or_default()
    }

    /// What it moves, in words.
    pub fn describe_payload(&self) -> String {
        match self.track() {
            Track::AppSet(set) => format!("appset/{set} {}", self.goal()),
            Track::Values(set) => {
                format!("appset/{set} ({})", self.changes.as_deref().unwrap_or_default())
            }
            Track::Release => format!("release/{}", self.goal()),
            Track::Pinned => format!("release/{} (pinned)", self.goal()),
            Track::Bootstrap => self.changes.clone().unwrap_or_default(),
        }
    }
}
