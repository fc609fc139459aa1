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
    /// Goes on to the files of another Release, whose texts these are.
    pub fn use_files(&mut self, release: &str, texts: &[String], spec: &Variables) {
        let mut all: Variables = spec.clone().into_iter().chain(self.variables.clone()).collect();
        all.retain(|name, _| texts.iter().any(|text| text.contains(&format!("${{{name}}}"))));
        self.previous.take_if(|previous| !previous.keys().eq(all.keys()));
        (self.release, self.variables) = (release.into(), all);
    }

    /// Takes the values that a new assignment stands for, and notes whether the spec has others. The
    /// error names a variable that the spec lacks.
    pub fn follow(
        &mut self,
        spec: &Variables,
        assigned: Option<&Assignment>,
    ) -> Result<(), String> {
        let value = |name: &String| Ok((name.clone(), spec.get(name).ok_or(name)?.clone()));
        let present: Result<Variables, String> = self.variables.keys().map(value).collect();
        let mut undone_by = None;
        if let Some(assigned) = assigned.filter(|own| Some(own.attempt) != self.assignment) {
            let stored = |wanted: &Option<String>| {
                let mut all = [&self.variables].into_iter().chain(&self.previous);
                all.find(|own| Some(digest(own)) == *wanted).cloned()
            };
            let next = if assigned.undoes { stored(&assigned.goal) } else { present.clone().ok() };
            // Values that are taken back stay with that Rollout, or a new one would try them again.
            let is_taken_back = assigned.undoes && present.as_ref() == Ok(&self.variables);
            undone_by = is_taken_back.then(|| assigned.rollout.clone());
            self.previous = stored(&assigned.previous);
            self.variables = next.unwrap_or_else(|| self.variables.clone());
            self.assignment = Some(assigned.attempt);
        }
        self.digest = digest(&self.variables);
        let pending = present.as_ref().ok().map(digest).filter(|own| *own != self.digest);
        if pending != self.pending {
            self.rollout = undone_by.filter(|_| pending.is_some());
        }
        self.pending = pending;
        present.map(drop)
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
        let mut own = Bootstrap::default();
        own.use_files("r", &["mtu ${mtu}".into()], &spec(0));
        own.follow(&spec(0), None).unwrap();
        own
    }

    #[test]
    fn it_holds_only_what_the_files_use_and_outlasts_a_removal_and_an_upgrade() {
        let mut own = first();
        assert_eq!(own.follow(&Variables::new(), None), Err("mtu".into()));
        assert_eq!((json!(own.variables), &own.pending), (json!({"mtu": "0"}), &None));
        own.use_files("next", &["${mtu} ${unused}".into()], &spec(1));
        assert_eq!(json!(own.variables), json!({"mtu": "0", "unused": "1"}));
    }

    proptest! {
        /// Each step is a new value in the spec, and whether a Rollout then assigns it.
        #[test]
        fn a_value_changes_only_when_assigned_and_an_undo_brings_back_the_last(steps: Vec<(u8, bool)>) {
            let (mut own, mut runs, mut last) = (first(), 0, None::<Assignment>);
            for (mtu, is_assigned) in steps {
                own.follow(&spec(mtu), last.as_ref()).unwrap();
                prop_assert_eq!((&own.variables["mtu"], own.pending.is_some()), (&runs.to_string(), mtu != runs));
                if !is_assigned || mtu == runs {
                    continue;
                }
                let (attempt, previous) = (own.assignment.unwrap_or(0) + 1, Some(own.digest.clone()));
                let assigned = Assignment { rollout: "b".into(), attempt, goal: own.pending.clone(), previous: previous.clone(), ..Assignment::default() };
                own.follow(&spec(mtu), Some(&assigned)).unwrap();
                prop_assert_eq!((&own.variables["mtu"], &own.pending), (&mtu.to_string(), &None));
                let (mut undone, undo) = (own.clone(), Assignment { attempt: attempt + 1, undoes: true, goal: previous, ..assigned.clone() });
                undone.follow(&spec(mtu), Some(&undo)).unwrap();
                prop_assert_eq!((&undone.variables["mtu"], undone.rollout.as_deref()), (&runs.to_string(), Some("b")));
                (runs, last) = (mtu, Some(assigned));
            }
        }
    }
}
