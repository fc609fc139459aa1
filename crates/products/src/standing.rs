//! Accepted, Reconciled and Available, which instances and Components share, and what kstatus makes
//! of them.

use farside_api::product::{ACCEPTED, AVAILABLE, RECONCILED};
use farside_api::{Condition, Conditions, READY, RECONCILING, STALLED, Truth};
use farside_cluster::{ClusterError, Report};
use jiff::Timestamp;

/// Why something has not come about.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Short {
    /// The spec cannot be acted on.
    Refused(String),
    Waiting(String),
    Failed(String),
}

impl From<ClusterError> for Short {
    fn from(error: ClusterError) -> Self {
        match error {
            ClusterError::Refused { code: 400 | 403 | 413 | 422, message }
            | ClusterError::Invalid(message) => Self::Failed(message),
            other => Self::Waiting(other.to_string()),
        }
    }
}

impl Short {
    pub fn message(&self) -> &str {
        let (Self::Refused(message) | Self::Waiting(message) | Self::Failed(message)) = self;
        message
    }
}

/// With a message either way.
pub(crate) type Availability = Result<String, Short>;

pub(crate) fn available(type_: &str, state: &Availability) -> Condition {
    match state {
        Ok(message) => Condition::new(type_, Truth::True, AVAILABLE, message),
        Err(Short::Waiting(message)) => Condition::new(type_, Truth::False, "Pending", message),
        Err(short) => Condition::new(type_, Truth::False, "Failed", short.message()),
    }
}

/// The reverse of [`available`], which reads Ready too.
pub(crate) fn availability(condition: &Condition) -> Availability {
    let message = condition.message.clone();
    match condition.reason.as_str() {
        _ if condition.is_true() => Ok(message),
        "Failed" => Err(Short::Failed(message)),
        _ => Err(Short::Waiting(message)),
    }
}

pub(crate) struct Standing {
    pub reconciled: Result<(), Short>,
    /// Of what runs, which may be an earlier spec.
    pub available: Availability,
    /// What is still under way, though it is reconciled and available.
    pub rest: Result<(), Short>,
    pub more: Vec<Condition>,
}

impl Standing {
    /// Drops every condition that is not its own.
    pub fn write(self, conditions: &mut Conditions, generation: i64) {
        let not = |type_, reason, why: &str| Condition::new(type_, Truth::False, reason, why);
        let accepted = match &self.reconciled {
            Err(Short::Refused(why)) => not(ACCEPTED, "Failed", why),
            _ => Condition::new(ACCEPTED, Truth::True, ACCEPTED, ""),
        };
        let reconciled = match &self.reconciled {
            Ok(()) => Condition::new(RECONCILED, Truth::True, RECONCILED, ""),
            Err(Short::Waiting(what)) => not(RECONCILED, "Waiting", what),
            Err(short) => not(RECONCILED, "Failed", short.message()),
        };
        let all =
            [vec![accepted, reconciled, available(AVAILABLE, &self.available)], self.more].concat();
        let is_kept = |old: &&Condition| {
            [READY, RECONCILING, STALLED].contains(&old.type_.as_str())
                || all.iter().any(|new| new.type_ == old.type_)
        };
        *conditions = conditions.iter().filter(is_kept).cloned().collect();
        all.into_iter()
            .for_each(|condition| conditions.set(condition, generation, Timestamp::now()));
        let report =
            match self.reconciled.and(self.available).and_then(|said| self.rest.map(|()| said)) {
                Ok(message) => Report::Ready(AVAILABLE, message),
                Err(Short::Waiting(message)) => Report::Pending(message),
                Err(Short::Refused(message) | Short::Failed(message)) => {
                    Report::Stalled("Failed", message)
                }
            };
        report.write(conditions, generation);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_state_has_its_reasons() {
        let [refused, waiting, failed] =
            [Short::Refused, Short::Waiting, Short::Failed].map(|short| short(String::new()));
        let fine = || Ok(String::new());
        for (reconciled, available, expected) in [
            (Ok(()), fine(), "True/Accepted True/Reconciled True/Available True/Available - -"),
            (
                Ok(()),
                Err(waiting.clone()),
                "True/Accepted True/Reconciled False/Pending False/Progressing True/Progressing -",
            ),
            (
                Ok(()),
                Err(failed.clone()),
                "True/Accepted True/Reconciled False/Failed False/Failed - True/Failed",
            ),
            (
                Err(waiting),
                fine(),
                "True/Accepted False/Waiting True/Available False/Progressing True/Progressing -",
            ),
            (
                Err(failed),
                fine(),
                "True/Accepted False/Failed True/Available False/Failed - True/Failed",
            ),
            (
                Err(refused.clone()),
                Err(refused),
                "False/Failed False/Failed False/Failed False/Failed - True/Failed",
            ),
        ] {
            let mut conditions: Conditions =
                [super::available("GoneAvailable", &fine())].into_iter().collect();
            Standing { reconciled, available, rest: Ok(()), more: Vec::new() }
                .write(&mut conditions, 7);
            let word = |type_| {
                conditions
                    .get(type_)
                    .map_or("-".into(), |own| format!("{:?}/{}", own.status, own.reason))
            };
            assert_eq!(
                [ACCEPTED, RECONCILED, AVAILABLE, READY, RECONCILING, STALLED].map(word).join(" "),
                expected
            );
            assert!(conditions.iter().all(|own| own.observed_generation == Some(7)));
        }
    }
}
