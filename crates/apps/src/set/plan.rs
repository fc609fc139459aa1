//! Which inputs a site's App is to have, and which change must wait for a Rollout. No I/O.

use farside_api::app_set::{AppliedInputs, Inputs};
use farside_api::rollout::Assignment;

pub(super) struct Observed<'a> {
    /// The revision that the site is to have.
    pub revision: &'a str,
    /// What its App has. `None` where there is no App yet.
    pub applied: Option<&'a AppliedInputs>,
    /// What the Site and the Secret say now, or what they lack.
    pub present: Result<&'a Inputs, &'a str>,
    /// The site's assignments for this AppSet.
    pub assigned: &'a [Assignment],
    /// The last of them is still being watched by its Rollout, and the App is not Ready.
    pub is_changing: bool,
}

/// The error blocks the site, which keeps what it runs.
pub(super) fn plan(seen: &Observed) -> Result<AppliedInputs, String> {
    let last = seen.assigned.iter().max_by_key(|assigned| assigned.attempt);
    let attempt =
        last.map(|last| last.attempt).max(seen.applied.map(|applied| applied.attempt)).unwrap_or(0);
    let stored = || seen.applied.into_iter().flat_map(AppliedInputs::all);
    let standing = seen
        .applied
        .filter(|applied| applied.attempt == attempt && applied.current.revision == seen.revision);
    let undo = last.filter(|last| last.undoes);
    let mut current = match (standing.map(|applied| &applied.current), seen.present) {
        // It is down already, and within its budget, so a fix need not wait for a timeout.
        (Some(_), Ok(present)) if seen.is_changing && undo.is_none() => present,
        // Its App has been waiting for the Secret, or is from before Secrets were copied.
        (Some(current), Ok(present))
            if current.secret.is_none() && current.changes(present) == ["overridesFrom"] =>
        {
            present
        }
        (Some(current), _) => current,
        (None, present) => {
            let wanted = undo.and_then(|undo| undo.previous_inputs.as_ref());
            let earlier = stored().find(|inputs| {
                Some(&inputs.digest()) == wanted && inputs.revision == seen.revision
            });
            earlier.map_or(present, Ok)?
        }
    };
    // A Secret whose metadata has changed is no reason to apply anything.
    current = stored().find(|inputs| inputs.digest() == current.digest()).unwrap_or(current);
    let is_kept = |inputs: &&Inputs| {
        let digest = Some(inputs.digest());
        *inputs != current
            && seen.assigned.iter().any(|assigned| assigned.previous_inputs == digest)
    };
    Ok(AppliedInputs {
        attempt,
        current: current.clone(),
        earlier: stored().filter(is_kept).cloned().collect(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn inputs(vlan: u8) -> Inputs {
        Inputs {
            revision: "r".into(),
            values: [("vlan".into(), vlan.into())].into(),
            ..Inputs::default()
        }
    }

    fn assigned(attempt: u32, undoes: bool, previous: u8) -> Assignment {
        Assignment {
            attempt,
            undoes,
            previous_inputs: Some(inputs(previous).digest()),
            ..Assignment::default()
        }
    }

    #[test]
    fn an_app_changes_only_when_it_is_assigned() {
        let applied = AppliedInputs { attempt: 2, current: inputs(2), earlier: vec![inputs(1)] };
        let present = inputs(3);
        for (assigned, is_changing, present, expected) in [
            (assigned(2, false, 1), false, Ok(&present), Ok((2, vec![1]))),
            (assigned(2, false, 1), false, Err("no vlan"), Ok((2, vec![1]))),
            (assigned(2, false, 1), true, Ok(&present), Ok((3, vec![1]))),
            (assigned(2, true, 2), true, Ok(&present), Ok((2, vec![]))),
            (assigned(3, false, 2), false, Ok(&present), Ok((3, vec![2]))),
            (assigned(3, false, 2), false, Err("no vlan"), Err("no vlan")),
            (assigned(3, true, 1), false, Err("no vlan"), Ok((1, vec![]))),
            (assigned(3, true, 9), false, Ok(&present), Ok((3, vec![]))),
        ] {
            let expected = expected.map_err(String::from).map(|(current, earlier)| AppliedInputs {
                attempt: assigned.attempt,
                current: inputs(current),
                earlier: earlier.into_iter().map(inputs).collect(),
            });
            let assigned = [assigned];
            let seen = Observed {
                revision: "r",
                applied: Some(&applied),
                present,
                assigned: &assigned,
                is_changing,
            };
            assert_eq!(plan(&seen), expected, "{assigned:?}");
        }
    }

    proptest! {
        /// Each step is a new value at the site, and whether a Rollout then assigns it.
        #[test]
        fn an_undo_brings_back_what_ran_before_the_last_assignment(steps: Vec<(u8, bool)>) {
            let mut applied = AppliedInputs { attempt: 0, current: inputs(0), earlier: Vec::new() };
            let (mut runs, mut last) = (0, assigned(0, false, 0));
            let next = |applied: &AppliedInputs, vlan, last: &Assignment| {
                let assigned = std::slice::from_ref(last);
                plan(&Observed { revision: "r", applied: Some(applied), present: Ok(&inputs(vlan)), assigned, is_changing: false }).unwrap()
            };
            for (vlan, is_assigned) in steps {
                if is_assigned {
                    last = assigned(last.attempt + 1, false, std::mem::replace(&mut runs, vlan));
                }
                applied = next(&applied, vlan, &last);
                prop_assert_eq!(&applied.current, &inputs(runs));
                let undo = Assignment { attempt: last.attempt + 1, undoes: true, ..last.clone() };
                prop_assert_eq!(Some(next(&applied, vlan, &undo).current.digest()), undo.previous_inputs);
            }
        }
    }
}
