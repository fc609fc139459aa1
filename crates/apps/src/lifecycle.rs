//! What an App does next, and what a person may ask of it. Both are pure.

use farside_api::app::{AppState, DesiredState, Operation, OperationKind, Outcome, PastOperation};

const HISTORY_LIMIT: usize = 10;

/// What a command asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Verb {
    Apply,
    Update,
    Rollback,
    Remove,
    Delete,
    Abort,
}

pub fn allowed_verbs(state: AppState) -> &'static [Verb] {
    use AppState::*;
    use Verb::*;
    match state {
        Uploaded => &[Apply, Delete],
        Uploading | UploadFailed => &[Delete],
        Applied => &[Apply, Update, Rollback, Remove],
        ApplyFailed => &[Apply, Rollback, Remove],
        RemoveFailed => &[Remove],
        Applying | Updating | Removing => &[Abort],
        Recovering => &[Remove],
    }
}

/// Why a verb cannot be used now, and what can.
pub fn refusal(state: AppState, verb: Verb) -> Option<String> {
    let others: Vec<_> = allowed_verbs(state).iter().map(Verb::to_string).collect();
    (!allowed_verbs(state).contains(&verb))
        .then(|| format!("it is {state}, which allows only: {}", others.join(", ")))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Delivering,
    Recovering,
    Removing,
}

impl Phase {
    pub fn from_operation(operation: &Operation) -> Self {
        match operation {
            Operation { kind: OperationKind::Remove, .. } => Self::Removing,
            Operation { failure: Some(_), .. } => Self::Recovering,
            _ => Self::Delivering,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct AppSnapshot {
    pub running: Option<Phase>,
    pub goal: DesiredState,
    /// The spec asks for something that has not been acted on.
    pub has_new_spec: bool,
    pub is_installed: bool,
    pub aborts: bool,
    pub is_forced: bool,
    pub is_deleting: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Idle,
    Continue,
    Abort,
    Deliver,
    Remove,
}

/// A newer spec takes over from a delivery, so that a fix need not wait for a timeout. A recovery
/// and a removal run to their end, unless the App is deleted or removed by force.
pub(crate) fn next_step(observed: AppSnapshot) -> Step {
    let removes = observed.is_deleting || observed.goal == DesiredState::Uploaded;
    let aborts = observed.aborts && !observed.is_deleting;
    let interrupts_recovery = observed.is_deleting || (removes && observed.is_forced && !aborts);
    match observed.running {
        Some(Phase::Recovering) if !interrupts_recovery => Step::Continue,
        Some(_) if aborts => Step::Abort,
        Some(Phase::Removing) => Step::Continue,
        Some(_) if !observed.has_new_spec => Step::Continue,
        Some(_) if removes => Step::Remove,
        Some(_) => Step::Deliver,
        None if aborts || !observed.has_new_spec => Step::Idle,
        None if !removes => Step::Deliver,
        None if observed.is_installed => Step::Remove,
        None => Step::Idle,
    }
}

pub(crate) fn operation_state(kind: OperationKind, is_recovering: bool) -> AppState {
    match kind {
        _ if is_recovering => AppState::Recovering,
        OperationKind::Apply => AppState::Applying,
        OperationKind::Update | OperationKind::Rollback => AppState::Updating,
        OperationKind::Remove => AppState::Removing,
    }
}

/// What a failed update is rolled back to: the last successful operation, unless a removal came after it.
pub fn last_good(history: &[PastOperation]) -> Option<&Operation> {
    let mut since_removal =
        history.iter().take_while(|past| past.operation.kind != OperationKind::Remove);
    Some(&since_removal.find(|past| past.has_succeeded())?.operation)
}

/// Trims the history, but keeps the newest successful operation, and any removal that came after it.
pub(crate) fn add_to_history(history: &mut Vec<PastOperation>, newest: PastOperation) {
    history.insert(0, newest);
    let last_success = history.iter().position(PastOperation::has_succeeded);
    let removal = history.iter().position(|past| past.operation.kind == OperationKind::Remove);
    let mut indexes = 0..;
    history.retain(|_| {
        let index = indexes.next();
        index < Some(HISTORY_LIMIT)
            || index == last_success
            || (index == removal && removal < last_success)
    });
}

/// Whether an update to this package has been tried and has failed.
pub(crate) fn has_failed(history: &[PastOperation], package: &str) -> bool {
    let failed =
        |past: &&PastOperation| matches!(past.outcome, Outcome::Failed | Outcome::Recovered);
    history.iter().filter(failed).any(|past| past.operation.package == package)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_observed_state_has_its_step() {
        use DesiredState::*;
        use Phase::*;
        use Step::*;
        // The flags: new, installed, aborts, forced, deleting.
        for (running, goal, flags, step) in [
            (None, Applied, "n", Deliver),
            (None, Applied, "i", Idle),
            (None, Applied, "nia", Idle),
            (None, Uploaded, "n", Idle),
            (None, Uploaded, "ni", Remove),
            (None, Uploaded, "i", Idle),
            (None, Applied, "niad", Remove),
            (Some(Delivering), Applied, "", Continue),
            (Some(Delivering), Applied, "n", Deliver),
            (Some(Delivering), Uploaded, "n", Remove),
            (Some(Delivering), Applied, "na", Abort),
            (Some(Recovering), Uploaded, "nia", Continue),
            (Some(Recovering), Applied, "nid", Remove),
            (Some(Recovering), Uploaded, "nif", Remove),
            (Some(Removing), Applied, "ni", Continue),
            (Some(Removing), Uploaded, "ia", Abort),
            (Some(Removing), Uploaded, "iad", Continue),
        ] {
            let observed = AppSnapshot {
                running,
                goal,
                has_new_spec: flags.contains('n'),
                is_installed: flags.contains('i'),
                aborts: flags.contains('a'),
                is_forced: flags.contains('f'),
                is_deleting: flags.contains('d'),
            };
            assert_eq!(next_step(observed), step, "{observed:?}");
        }
    }

    #[test]
    fn a_refusal_says_what_is_allowed() {
        assert_eq!(refusal(AppState::Uploaded, Verb::Apply), None);
        let refused = refusal(AppState::Uploaded, Verb::Update).unwrap();
        assert_eq!(refused, "it is uploaded, which allows only: apply, delete");
    }

    proptest! {
        #[test]
        fn trimming_the_history_keeps_the_rollback_target(
            steps in prop::collection::vec((prop::bool::weighted(0.1), prop::bool::weighted(0.1)), 0..60)
        ) {
            let mut trimmed = Vec::new();
            let mut full = Vec::new();
            for (revision, (removes, succeeds)) in (1..).zip(steps) {
                let kind = if removes { OperationKind::Remove } else { OperationKind::Update };
                let past = PastOperation {
                    operation: Operation { kind, revision, package: "p".into(), version: "1".into(), attempt: 0, failure: None },
                    outcome: if succeeds { Outcome::Succeeded } else { Outcome::Failed },
                    finished_at: jiff::Timestamp::UNIX_EPOCH,
                };
                full.insert(0, past.clone());
                add_to_history(&mut trimmed, past);
                prop_assert_eq!(last_good(&trimmed), last_good(&full));
                prop_assert!(trimmed.len() <= HISTORY_LIMIT + 2);
            }
        }
    }
}
