//! The variables that a site's bootstrap files are filled in with. A new value can cut a site off,
//! so its nodes keep the old one until a Rollout says otherwise.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::fingerprint;
use crate::rollout::Assignment;

pub type Variables = BTreeMap<String, String>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Bootstrap {
    /// The Release whose files these are.
    pub release: String,
    /// Each variable that those files use, as the nodes have it.
    pub variables: Variables,
    /// Stands for those values in a Rollout's assignment.
    pub digest: String,
    /// What an undo goes back to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<Variables>,
    /// The attempt of the last assignment that it has followed.
    pub assignment: Option<u32>,
    /// The digest of the values in the spec, while they differ.
    pub pending: Option<String>,
    /// The Rollout that carries those.
    pub rollout: Option<String>,
}

fn digest(variables: &Variables) -> String {
    fingerprint(&json!(variables))
}

impl Bootstrap {
    /// Switches to the bootstrap files of another Release. `texts` are their contents.
    pub fn switch_release(&mut self, release: &str, texts: &[String], spec: &Variables) {
        let mut all: Variables = spec.clone().into_iter().chain(self.variables.clone()).collect();
        all.retain(|name, _| texts.iter().any(|text| text.contains(&format!("${{{name}}}"))));
        self.previous.take_if(|previous| !previous.keys().eq(all.keys()));
        self.release = release.into();
        self.variables = all;
    }

    /// Takes the values that a new assignment stands for, and notes whether the spec has others.
    /// Returns the name of a variable that the spec lacks.
    pub fn apply_assignment(
        &mut self,
        spec: &Variables,
        assignment: Option<&Assignment>,
    ) -> Option<String> {
        let missing = self.variables.keys().find(|name| !spec.contains_key(*name)).cloned();
        let value = |name: &String| Some((name.clone(), spec.get(name)?.clone()));
        let desired: Option<Variables> = self.variables.keys().map(value).collect();
        let mut undone_by = None;
        if let Some(assignment) =
            assignment.filter(|assignment| Some(assignment.attempt) != self.assignment)
        {
            let stored = |wanted: &Option<String>| {
                let mut all = [&self.variables].into_iter().chain(&self.previous);
                all.find(|variables| Some(digest(variables)) == *wanted).cloned()
            };
            let next = if assignment.undoes { stored(&assignment.goal) } else { desired.clone() };
            // Values that are rolled back stay with that Rollout, or a new one would try them again.
            let is_taken_back = assignment.undoes && desired.as_ref() == Some(&self.variables);
            undone_by = is_taken_back.then(|| assignment.rollout.clone());
            self.previous = stored(&assignment.previous);
            self.variables = next.unwrap_or_else(|| self.variables.clone());
            self.assignment = Some(assignment.attempt);
        }
        self.digest = digest(&self.variables);
        let pending = desired.as_ref().map(digest).filter(|new| *new != self.digest);
        if pending != self.pending {
            self.rollout = undone_by.filter(|_| pending.is_some());
        }
        self.pending = pending;
        missing
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn spec(mtu: u8) -> Variables {
        [("mtu".into(), mtu.to_string()), ("unused".into(), mtu.to_string())].into()
    }

    fn first() -> Bootstrap {
        let mut bootstrap = Bootstrap::default();
        bootstrap.switch_release("r", &["mtu ${mtu}".into()], &spec(0));
        assert_eq!(bootstrap.apply_assignment(&spec(0), None), None);
        bootstrap
    }

    #[test]
    fn it_holds_only_what_the_files_use_and_outlasts_a_removal_and_an_upgrade() {
        let mut bootstrap = first();
        assert_eq!(bootstrap.apply_assignment(&Variables::new(), None), Some("mtu".into()));
        assert_eq!((json!(bootstrap.variables), &bootstrap.pending), (json!({"mtu": "0"}), &None));
        bootstrap.switch_release("next", &["${mtu} ${unused}".into()], &spec(1));
        assert_eq!(json!(bootstrap.variables), json!({"mtu": "0", "unused": "1"}));
    }

    proptest! {
        /// Each step is a new value in the spec, and whether a Rollout then assigns it.
        #[test]
        fn a_value_changes_only_when_assigned_and_an_undo_brings_back_the_last(steps: Vec<(u8, bool)>) {
            let mut bootstrap = first();
            let mut current = 0;
            let mut last = None::<Assignment>;
            for (mtu, is_assigned) in steps {
                assert_eq!(bootstrap.apply_assignment(&spec(mtu), last.as_ref()), None);
                prop_assert_eq!((&bootstrap.variables["mtu"], bootstrap.pending.is_some()), (&current.to_string(), mtu != current));
                if !is_assigned || mtu == current {
                    continue;
                }
                let attempt = bootstrap.assignment.unwrap_or(0) + 1;
                let previous = Some(bootstrap.digest.clone());
                let assignment = Assignment { rollout: "b".into(), attempt, goal: bootstrap.pending.clone(), previous: previous.clone(), ..Assignment::default() };
                assert_eq!(bootstrap.apply_assignment(&spec(mtu), Some(&assignment)), None);
                prop_assert_eq!((&bootstrap.variables["mtu"], &bootstrap.pending), (&mtu.to_string(), &None));
                let mut undone = bootstrap.clone();
                let undo = Assignment { attempt: attempt + 1, undoes: true, goal: previous, ..assignment.clone() };
                assert_eq!(undone.apply_assignment(&spec(mtu), Some(&undo)), None);
                prop_assert_eq!((&undone.variables["mtu"], undone.rollout.as_deref()), (&current.to_string(), Some("b")));
                (current, last) = (mtu, Some(assignment));
            }
        }
    }
}
