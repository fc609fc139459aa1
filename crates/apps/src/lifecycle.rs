//! What an App does next, and what a person may ask of it. Both are pure.

use farside_api::app::{AppState, Goal, Operation, OperationKind, Outcome, PastOperation};

const HISTORY_KEPT: usize = 10;

/// What a command asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Apply,
    Update,
    Rollback,
    Remove,
    Delete,
    Abort,
}

impl std::fmt::Display for Verb {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub fn allowed(state: AppState) -> &'static [Verb] {
    use {AppState::*, Verb::*};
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
    let others: Vec<_> = allowed(state).iter().map(Verb::to_string).collect();
    (!allowed(state).contains(&verb))
        .then(|| format!("it is {state}, which allows only: {}", others.join(", ")))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Delivering,
    Recovering,
    Removing,
}

impl Phase {
    pub fn of(operation: &Operation) -> Self {
        match operation {
            Operation { kind: OperationKind::Remove, .. } => Self::Removing,
            Operation { failure: Some(_), .. } => Self::Recovering,
            _ => Self::Delivering,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Situation {
    pub running: Option<Phase>,
    pub goal: Goal,
    /// The spec asks for something that has not been acted on.
    pub is_new: bool,
    pub is_installed: bool,
    pub aborts: bool,
    pub is_forced: bool,
    pub is_deleting: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Rest,
    Continue,
    Abort,
    Deliver,
    Remove,
}

/// A newer spec takes over from a delivery, so that a fix need not wait for a timeout. A recovery
/// and a removal run to their end, unless the App is deleted or removed by force.
pub(crate) fn next(now: Situation) -> Step {
    let removes = now.is_deleting || now.goal == Goal::Uploaded;
    let aborts = now.aborts && !now.is_deleting;
    match now.running {
        Some(Phase::Recovering) if !(now.is_deleting || (removes && now.is_forced && !aborts)) => {
            Step::Continue
        }
        Some(_) if aborts => Step::Abort,
        Some(Phase::Removing) => Step::Continue,
        Some(_) if !now.is_new => Step::Continue,
        Some(_) if removes => Step::Remove,
        Some(_) => Step::Deliver,
        None if aborts || !now.is_new => Step::Rest,
        None if !removes => Step::Deliver,
        None if now.is_installed => Step::Remove,
        None => Step::Rest,
    }
}

pub(crate) fn shown(kind: OperationKind, is_recovering: bool) -> AppState {
    match kind {
        _ if is_recovering => AppState::Recovering,
        OperationKind::Apply => AppState::Applying,
        OperationKind::Update | OperationKind::Rollback => AppState::Updating,
        OperationKind::Remove => AppState::Removing,
    }
}

/// What a failed update goes back to: the last good operation, unless a removal came after it.
pub fn last_good(history: &[PastOperation]) -> Option<&Operation> {
    let since_removal =
        history.iter().take_while(|past| past.operation.kind != OperationKind::Remove);
    since_removal.into_iter().find(|past| past.is_good()).map(|past| &past.operation)
}

/// The newest good operation is never dropped, nor what says whether it was removed.
pub(crate) fn record(history: &mut Vec<PastOperation>, newest: PastOperation) {
    history.insert(0, newest);
    let good = history.iter().position(PastOperation::is_good);
    let removal = history.iter().position(|past| past.operation.kind == OperationKind::Remove);
    let mut places = 0..;
    history.retain(|_| {
        let place = places.next();
        place < Some(HISTORY_KEPT) || place == good || (place == removal && removal < good)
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
    fn each_situation_has_its_step() {
        use {Goal::*, Phase::*, Step::*};
        // The flags: new, installed, aborts, forced, deleting.
        for (running, goal, flags, step) in [
            (None, Applied, "n", Deliver),
            (None, Applied, "i", Rest),
            (None, Applied, "nia", Rest),
            (None, Uploaded, "n", Rest),
            (None, Uploaded, "ni", Remove),
            (None, Uploaded, "i", Rest),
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
            let [is_new, is_installed, aborts, is_forced, is_deleting] =
                ['n', 'i', 'a', 'f', 'd'].map(|flag| flags.contains(flag));
            let now =
                Situation { running, goal, is_new, is_installed, aborts, is_forced, is_deleting };
            assert_eq!(next(now), step, "{now:?}");
        }
    }

    #[test]
    fn a_refusal_says_what_is_allowed() {
        assert_eq!(refusal(AppState::Uploaded, Verb::Apply), None);
        assert_eq!(
            refusal(AppState::Uploaded, Verb::Update).unwrap(),
            "it is uploaded, which allows only: apply, delete"
        );
    }

    proptest! {
        #[test]
        fn a_short_history_goes_back_to_where_a_whole_one_would(
            steps in prop::collection::vec((prop::bool::weighted(0.1), prop::bool::weighted(0.1)), 0..60)
        ) {
            let (mut short, mut whole) = (Vec::new(), Vec::new());
            for (revision, (removes, succeeds)) in (1..).zip(steps) {
                let kind = if removes { OperationKind::Remove } else { OperationKind::Update };
                let past = PastOperation {
                    operation: Operation { kind, revision, package: "p".into(), version: "1".into(), attempt: 0, failure: None },
                    outcome: if succeeds { Outcome::Succeeded } else { Outcome::Failed },
                    finished_at: jiff::Timestamp::UNIX_EPOCH,
                };
                whole.insert(0, past.clone());
                record(&mut short, past);
                prop_assert_eq!(last_good(&short), last_good(&whole));
                prop_assert!(short.len() <= HISTORY_KEPT + 2);
            }
        }
    }
}
