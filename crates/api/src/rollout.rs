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
    /// Its revision.
    pub revision: Option<String>,
    /// What has changed at some of its sites, in place of a revision. With no AppSet, it is the variables
    /// of their bootstrap files. The hub makes such a Rollout, and marks the Apps or Sites that it is for.
    pub changes: Option<String>,
    /// The Release, in place of those two.
    pub release: Option<String>,
    /// The sites that are to run the Release; by default all that are Managed.
    pub selector: Option<LabelSelector>,
    /// It is for the sites whose `spec.release` names that Release. The hub makes such a Rollout.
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
    /// The newer Rollout that has taken its sites, or its own name once its change is withdrawn. The
    /// rest of this status then stays as it was.
    pub superseded_by: Option<String>,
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
    /// Taken back by an undo.
    pub undone: u32,
    /// Failed; during an undo, failed to go back.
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
    /// The Release in a Site's `spec.release`.
    Pinned,
    /// The variables in a Release's bootstrap files.
    Bootstrap,
    /// The revisions of an AppSet.
    AppSet(&'a str),
    /// What an AppSet reads of its sites and Secrets.
    Values(&'a str),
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
}

impl<'a> Track<'a> {
    /// The AppSet, if it changes Apps.
    pub fn app_set(self) -> Option<&'a str> {
        match self {
            Self::Release | Self::Pinned | Self::Bootstrap => None,
            Self::AppSet(name) | Self::Values(name) => Some(name),
        }
    }

    /// Starts the keys of assignments, and gives the version of their format.
    pub const ASSIGNED: &'static str = "v1.assigned.farside.dev/";
    pub const AHEAD: &'static str = "v1.ahead.farside.dev/";

    fn key(self, prefix: &str) -> String {
        match self {
            Self::Release => format!("{prefix}release"),
            Self::Pinned => format!("{prefix}pinned"),
            Self::Bootstrap => format!("{prefix}bootstrap"),
            Self::AppSet(name) => format!("{prefix}appset.{name}"),
            Self::Values(name) => format!("{prefix}values.{name}"),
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
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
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
    /// The digest of the App's inputs that go with `previous`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous_inputs: Option<String>,
    /// The `spec.release` that it stands for, at a pinned site.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pin: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ignores_window: bool,
    /// A pinned site's `spec.attempt` when it failed. A new one is watched as the same upgrade.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_attempt: Option<u32>,
    pub undoes: bool,
    pub at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
}

impl Assignment {
    /// The one that says which Release a site is to run: that for its pin, if it has one.
    pub fn of_release(site: &Object) -> Option<Self> {
        match site.text("/spec/release") {
            Some(pin) => {
                Track::Pinned.assignment(site).filter(|own| own.pin.as_deref() == Some(pin))
            }
            None => Track::Release.assignment(site),
        }
    }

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
        self.status
            .conditions
            .get(crate::READY)
            .map_or("the hub has not looked at it yet", |ready| &ready.message)
    }

    /// The one that `appset/NAME` stands for: the newest that has not completed, or else the newest.
    pub fn of_app_set<'a>(set: &str, all: &'a [Self]) -> Option<&'a Self> {
        let mut own = all.iter().filter(|rollout| rollout.spec.app_set.as_deref() == Some(set));
        let is_open = |rollout: &&Self| {
            !rollout.is_superseded() && rollout.status.phase != Some(Phase::Completed)
        };
        let is_live = |rollout: &&Self| !rollout.is_superseded();
        own.clone()
            .rfind(is_open)
            .or_else(|| own.clone().rfind(is_live))
            .or_else(|| own.next_back())
    }

    /// The one that moves the sites which are pinned to `release`.
    pub fn of_pin<'a>(release: &str, all: &'a [Self]) -> Option<&'a Self> {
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
    fn strictest(site: &Object, all: &[Self]) -> Strategy {
        let has_reached = |other: &&Self| {
            let track = other.spec.track();
            !other.is_superseded()
                && !matches!(track, Track::Pinned | Track::Bootstrap)
                && track.assignment(site).is_some()
        };
        let strategies = || all.iter().filter(has_reached).map(|other| &other.spec.strategy);
        Strategy {
            soak: strategies().map(|strategy| strategy.soak_of(None)).max().map(GoDuration),
            roll_back: strategies().any(|strategy| strategy.roll_back),
            ..Strategy::default()
        }
    }

    /// A Rollout for the sites whose bootstrap files are to get other variables.
    pub fn for_bootstrap(site: &Object, all: &[Self]) -> serde_json::Value {
        let Strategy { soak, roll_back, .. } = Self::strictest(site, all);
        let mut strategy = serde_json::json!({"rollBack": roll_back});
        if let Some(soak) = soak {
            strategy["soak"] = serde_json::json!(soak);
        }
        let spec = serde_json::json!({"changes": "the variables of bootstrap files", "strategy": strategy});
        crate::ObjectRef::new(
            crate::kinds::ROLLOUT,
            site.namespace(),
            &Self::next_name("bootstrap-files", all),
        )
        .manifest(serde_json::json!({"spec": spec}))
    }

    /// A Rollout for the sites that are pinned to `release`. An upgrade checks health by itself, so by
    /// default it has no soak.
    pub fn for_pin(release: &str, site: &Object, all: &[Self]) -> serde_json::Value {
        let Strategy { soak, roll_back, .. } = Self::strictest(site, all);
        let strategy = serde_json::json!({"soak": soak.unwrap_or(GoDuration(Duration::ZERO)), "rollBack": roll_back});
        let name = Self::release_name("pinned", release, all);
        let spec = serde_json::json!({"release": release, "pinned": true, "strategy": strategy});
        crate::ObjectRef::new(crate::kinds::ROLLOUT, site.namespace(), &name)
            .manifest(serde_json::json!({"spec": spec}))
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
            _ if self.is_superseded() => Err("a newer Rollout has taken over; use that".into()),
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
