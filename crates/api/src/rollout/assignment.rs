//! Tracks, and the assignments that a Rollout leaves on Sites as annotations.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Object;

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

impl<'a> Track<'a> {
    /// The AppSet, if it changes Apps.
    pub fn app_set(self) -> Option<&'a str> {
        match self {
            Self::Release | Self::Pinned | Self::Bootstrap => None,
            Self::AppSet(name) | Self::Values(name) => Some(name),
        }
    }

    /// Starts the keys of assignments, and gives the version of their format.
    pub const ASSIGNMENT_PREFIX: &'static str = "v1.assigned.farside.dev/";
    pub const PREFETCH_PREFIX: &'static str = "v1.ahead.farside.dev/";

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
    pub fn assignment_key(self) -> String {
        self.key(Self::ASSIGNMENT_PREFIX)
    }

    /// The Site's annotation that names the Release or AppPackage to download before its window.
    pub fn prefetch_key(self) -> String {
        self.key(Self::PREFETCH_PREFIX)
    }

    pub fn assignment(self, site: &Object) -> Option<Assignment> {
        serde_json::from_str(site.annotation(&self.assignment_key())?).ok()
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
    /// New with each assignment, so that a status from the last one is not mistaken for this one's.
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
    /// The one that says which Release a site should run: that for its pin, if it has one.
    pub fn for_release(site: &Object) -> Option<Self> {
        let Some(pin) = pinned_release(site) else { return Track::Release.assignment(site) };
        Track::Pinned.assignment(site).filter(|assignment| assignment.pin.as_deref() == Some(pin))
    }

    /// It has no outcome yet.
    pub fn is_open(&self) -> bool {
        self.outcome.is_none()
    }

    /// Parses one that has no outcome yet. Most have one, and those are skipped for speed.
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

/// The Release that a Site's `spec.release` pins it to.
pub fn pinned_release(site: &Object) -> Option<&str> {
    #[derive(Deserialize)]
    struct Spec<'a> {
        release: Option<&'a str>,
    }
    Spec::deserialize(site.body.get("spec")?).ok()?.release
}
