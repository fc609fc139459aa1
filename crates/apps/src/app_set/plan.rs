//! Which inputs a site's App should have, and which change must wait for a Rollout. No I/O.

use farside_api::app_set::{AppliedInputs, Inputs};
use farside_api::rollout::Assignment;
use farside_api::{Error, Result};

pub(super) struct Observed<'a> {
    /// The revision that the site should have.
    pub revision: &'a str,
    /// What its App has. `None` where there is no App yet.
    pub applied: Option<&'a AppliedInputs>,
    /// What the Site and the Secret say now, or what they lack.
    pub latest: Result<&'a Inputs, &'a Error>,
    /// The site's assignments for this AppSet.
    pub assigned: &'a [Assignment],
    /// The last of them is still being assessed by its Rollout, and the App is not Ready.
    pub is_changing: bool,
}

/// The error blocks the site, which keeps what it runs.
pub(super) fn plan(observed: &Observed) -> Result<AppliedInputs> {
    let last = observed.assigned.iter().max_by_key(|assigned| assigned.attempt);
    let applied_attempt = observed.applied.map_or(0, |applied| applied.attempt);
    let attempt = last.map_or(0, |last| last.attempt).max(applied_attempt);
    let stored = || observed.applied.into_iter().flat_map(AppliedInputs::all);
    let up_to_date = observed.applied.filter(|applied| {
        applied.attempt == attempt && applied.current.revision == observed.revision
    });
    let undo = last.filter(|last| last.undoes);
    let mut current = match (up_to_date.map(|applied| &applied.current), observed.latest) {
        // It is down already, and within its budget, so a fix need not wait for a timeout.
        (Some(_), Ok(latest)) if observed.is_changing && undo.is_none() => latest,
        // Its App has been waiting for the Secret, or is from before Secrets were copied.
        (Some(current), Ok(latest))
            if current.secret.is_none() && current.changes(latest) == ["overridesFrom"] =>
        {
            latest
        }
        (Some(current), _) => current,
        (None, latest) => {
            let undo_digest = undo.and_then(|undo| undo.previous_inputs.as_ref());
            let earlier = stored().find(|inputs| {
                Some(&inputs.digest()) == undo_digest && inputs.revision == observed.revision
            });
            earlier.map_or(latest, Ok).map_err(Error::clone)?
        }
    };
    // A Secret whose metadata has changed is no reason to apply anything.
    current = stored().find(|inputs| inputs.digest() == current.digest()).unwrap_or(current);
    let is_kept = |inputs: &&Inputs| {
        let digest = Some(inputs.digest());
        *inputs != current
            && observed.assigned.iter().any(|assigned| assigned.previous_inputs == digest)
    };
    let earlier = stored().filter(is_kept).cloned().collect();
    Ok(AppliedInputs { attempt, current: current.clone(), earlier })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn inputs(vlan: u8) -> Inputs {
        let values = [("vlan".into(), vlan.into())].into();
        Inputs { revision: "r".into(), values, ..Inputs::default() }
    }

    fn assignment(attempt: u32, undoes: bool, previous: u8) -> Assignment {
        let previous_inputs = Some(inputs(previous).digest());
        Assignment { attempt, undoes, previous_inputs, ..Assignment::default() }
    }

    #[test]
    fn an_app_changes_only_when_it_is_assigned() {
        let applied = AppliedInputs { attempt: 2, current: inputs(2), earlier: vec![inputs(1)] };
        let latest = inputs(3);
        let no_vlan = Error::permanent("no vlan");
        for (assigned, is_changing, latest, expected) in [
            (assignment(2, false, 1), false, Ok(&latest), Ok((2, vec![1]))),
            (assignment(2, false, 1), false, Err(&no_vlan), Ok((2, vec![1]))),
            (assignment(2, false, 1), true, Ok(&latest), Ok((3, vec![1]))),
            (assignment(2, true, 2), true, Ok(&latest), Ok((2, vec![]))),
            (assignment(3, false, 2), false, Ok(&latest), Ok((3, vec![2]))),
            (assignment(3, false, 2), false, Err(&no_vlan), Err(&no_vlan)),
            (assignment(3, true, 1), false, Err(&no_vlan), Ok((1, vec![]))),
            (assignment(3, true, 9), false, Ok(&latest), Ok((3, vec![]))),
        ] {
            let expected = expected.map_err(Error::clone).map(|(current, earlier)| AppliedInputs {
                attempt: assigned.attempt,
                current: inputs(current),
                earlier: earlier.into_iter().map(inputs).collect(),
            });
            let assigned = &[assigned];
            let applied = Some(&applied);
            let observed = Observed { revision: "r", applied, latest, assigned, is_changing };
            assert_eq!(plan(&observed), expected, "{assigned:?}");
        }
    }

    proptest! {
        /// Each step is a new value at the site, and whether a Rollout then assigns it.
        #[test]
        fn an_undo_brings_back_what_ran_before_the_last_assignment(steps: Vec<(u8, bool)>) {
            let mut applied = AppliedInputs { attempt: 0, current: inputs(0), earlier: Vec::new() };
            let mut running_vlan = 0;
            let mut last = assignment(0, false, 0);
            let next = |applied: &AppliedInputs, vlan, last: &Assignment| {
                let assigned = std::slice::from_ref(last);
                plan(&Observed { revision: "r", applied: Some(applied), latest: Ok(&inputs(vlan)), assigned, is_changing: false }).unwrap()
            };
            for (vlan, is_assigned) in steps {
                if is_assigned {
                    last = assignment(last.attempt + 1, false, std::mem::replace(&mut running_vlan, vlan));
                }
                applied = next(&applied, vlan, &last);
                prop_assert_eq!(&applied.current, &inputs(running_vlan));
                let undo = Assignment { attempt: last.attempt + 1, undoes: true, ..last.clone() };
                prop_assert_eq!(Some(next(&applied, vlan, &undo).current.digest()), undo.previous_inputs);
            }
        }
    }
}
