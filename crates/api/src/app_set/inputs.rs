//! What a site's App was rendered from. The App keeps that in an annotation, so a
//! change to the Site or to a Secret reaches it only when a Rollout says so, and can be undone.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Object, fingerprint};

/// An App's annotations that hold its [`AppliedInputs`], and its [`PendingChange`].
pub const APPLIED_INPUTS: &str = "farside.dev/inputs-v1";
pub const PENDING_CHANGE: &str = "farside.dev/pending-v1";

/// All that one revision reads of one site.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inputs {
    pub revision: String,
    /// The indexes in `spec.groups` of the groups that select the site.
    pub groups: Vec<usize>,
    /// By placeholder, each variable, label or fact that the site has.
    pub values: BTreeMap<String, Value>,
    /// Absent with no `overridesFrom`, and while that Secret does not exist.
    pub secret: Option<SecretCopy>,
}

/// An immutable copy of the Secret that `overridesFrom` names.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SecretCopy {
    pub name: String,
    /// The original's resourceVersion when the App first got this content.
    pub version: Option<String>,
}

impl Inputs {
    pub fn digest(&self) -> String {
        let copy = self.secret.as_ref().map(|copy| &copy.name);
        fingerprint(&json!([self.revision, self.groups, self.values, copy]))
    }

    /// What differs in `other`, by name alone.
    pub fn changes(&self, other: &Self) -> Vec<String> {
        let added = other.values.keys().filter(|name| !self.values.contains_key(*name));
        let names = self.values.keys().chain(added);
        let differing = names.filter(|name| self.values.get(*name) != other.values.get(*name));
        let mut changes: Vec<_> = differing.map(|name| format!("${{{name}}}")).collect();
        changes.extend((self.groups != other.groups).then(|| "groups".into()));
        let copy = |inputs: &Self| inputs.secret.as_ref().map(|copy| copy.name.clone());
        changes.extend((copy(self) != copy(other)).then(|| "overridesFrom".into()));
        changes
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AppliedInputs {
    /// The attempt number of the last assignment that the App was given.
    pub attempt: u32,
    pub current: Inputs,
    /// Earlier inputs that an undo may restore.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Inputs>,
}

impl AppliedInputs {
    pub fn from_app(app: &Object) -> Option<Self> {
        serde_json::from_str(app.annotation(APPLIED_INPUTS)?).ok()
    }

    pub fn all(&self) -> impl Iterator<Item = &Inputs> {
        [&self.current].into_iter().chain(&self.earlier)
    }
}

/// A change that an App has not been given yet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PendingChange {
    /// The digest of the site's current inputs. With none, the App must be removed.
    pub inputs: Option<String>,
    /// The Rollout that carries it. A later Rollout of a revision carries it too.
    pub rollout: String,
}

impl PendingChange {
    pub fn from_app(app: &Object) -> Option<Self> {
        serde_json::from_str(app.annotation(PENDING_CHANGE)?).ok()
    }
}
