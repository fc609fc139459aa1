//! The Accepted, Reconciled and Available conditions of instances and Components, and the kstatus
//! conditions that follow from them.

use farside_api::ConditionStatus::{False, True};
use farside_api::product::{ACCEPTED, AVAILABLE, ProductReason, RECONCILED};
use farside_api::{Condition, Conditions, Error, READY, RECONCILING, STALLED};
use farside_cluster::{ClusterError, Readiness};
use jiff::Timestamp;

/// Why the desired state has not been reached.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum NotReadyCause {
    /// The spec is not accepted.
    Rejected(String),
    Waiting(String),
    Failed(String),
}

impl From<ClusterError> for NotReadyCause {
    fn from(error: ClusterError) -> Self {
        match error {
            ClusterError::Refused { code: 400 | 403 | 413 | 422, message }
            | ClusterError::Invalid(message) => Self::Failed(message),
            other => Self::Waiting(other.to_string()),
        }
    }
}

impl NotReadyCause {
    pub fn rejected(error: Error) -> Self {
        Self::Rejected(error.to_string())
    }

    pub fn failed(error: Error) -> Self {
        Self::Failed(error.to_string())
    }

    pub fn message(&self) -> &str {
        let (Self::Rejected(message) | Self::Waiting(message) | Self::Failed(message)) = self;
        message
    }
}

pub(crate) type StepResult<T = ()> = Result<T, NotReadyCause>;

/// Whether something is available, with a message either way.
pub(crate) type Availability = Result<String, NotReadyCause>;

pub(crate) fn to_condition(type_: &str, availability: &Availability) -> Condition {
    match availability {
        Ok(message) => Condition::new(type_, True, ProductReason::Available, message),
        Err(NotReadyCause::Waiting(what)) => {
            Condition::new(type_, False, ProductReason::Pending, what)
        }
        Err(cause) => Condition::new(type_, False, ProductReason::Failed, cause.message()),
    }
}

/// The reverse of [`to_condition`]. It reads a Ready condition too.
pub(crate) fn from_condition(condition: &Condition) -> Availability {
    use ProductReason::*;
    let message = condition.message.clone();
    match condition.reason() {
        _ if condition.is_true() => Ok(message),
        Some(Failed) => Err(NotReadyCause::Failed(message)),
        Some(Accepted | Reconciled | Available | Pending | Waiting | Progressing) | None => {
            Err(NotReadyCause::Waiting(message))
        }
    }
}

pub(crate) struct StatusReport {
    pub reconciled: StepResult,
    /// Describes what is running, which may be an earlier spec.
    pub available: Availability,
    /// An error if something is still in progress, though it is reconciled and available.
    pub settled: StepResult,
    pub extra: Vec<Condition>,
}

impl StatusReport {
    pub fn new(reconciled: StepResult, available: Availability) -> Self {
        Self { reconciled, available, settled: Ok(()), extra: Vec::new() }
    }

    /// Sets its conditions, and removes all others.
    pub fn write(self, conditions: &mut Conditions, generation: i64) {
        use ProductReason::*;
        let accepted = match &self.reconciled {
            Err(NotReadyCause::Rejected(cause)) => Condition::new(ACCEPTED, False, Failed, cause),
            _ => Condition::new(ACCEPTED, True, Accepted, ""),
        };
        let reconciled = match &self.reconciled {
            Ok(()) => Condition::new(RECONCILED, True, Reconciled, ""),
            Err(NotReadyCause::Waiting(what)) => Condition::new(RECONCILED, False, Waiting, what),
            Err(cause) => Condition::new(RECONCILED, False, Failed, cause.message()),
        };
        let mut desired = vec![accepted, reconciled, to_condition(AVAILABLE, &self.available)];
        desired.extend(self.extra);
        let is_kept = |old: &&Condition| {
            [READY, RECONCILING, STALLED].contains(&old.type_.as_str())
                || desired.iter().any(|new| new.type_ == old.type_)
        };
        *conditions = conditions.iter().filter(is_kept).cloned().collect();
        desired.into_iter().for_each(|new| conditions.set(new, generation, Timestamp::now()));
        let ready = self.reconciled.and(self.available).and_then(|ok| self.settled.and(Ok(ok)));
        let readiness = match ready {
            Ok(message) => Readiness::Ready(Available, message),
            Err(NotReadyCause::Waiting(message)) => Readiness::Pending(message),
            Err(cause) => Readiness::Stalled(Failed, cause.message().into()),
        };
        readiness.write(conditions, generation);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_state_has_its_reasons() {
        let rejected = NotReadyCause::Rejected(String::new());
        let waiting = NotReadyCause::Waiting(String::new());
        let failed = NotReadyCause::Failed(String::new());
        let ok = || Ok(String::new());
        let reasons = |reconciled, available| {
            let mut conditions = Conditions::from_iter([to_condition("GoneAvailable", &ok())]);
            StatusReport::new(reconciled, available).write(&mut conditions, 7);
            let describe = |found: &Condition| format!("{:?}/{}", found.status, found.reason);
            let types = [ACCEPTED, RECONCILED, AVAILABLE, READY, RECONCILING, STALLED];
            let found = types.map(|type_| conditions.get(type_).map_or("-".into(), describe));
            assert!(conditions.iter().all(|condition| condition.observed_generation == Some(7)));
            found.join(" ")
        };
        let expected = "True/Accepted True/Reconciled True/Available True/Available - -";
        assert_eq!(reasons(Ok(()), ok()), expected);
        let expected =
            "True/Accepted True/Reconciled False/Pending False/Progressing True/Progressing -";
        assert_eq!(reasons(Ok(()), Err(waiting.clone())), expected);
        let expected = "True/Accepted True/Reconciled False/Failed False/Failed - True/Failed";
        assert_eq!(reasons(Ok(()), Err(failed.clone())), expected);
        let expected =
            "True/Accepted False/Waiting True/Available False/Progressing True/Progressing -";
        assert_eq!(reasons(Err(waiting), ok()), expected);
        let expected = "True/Accepted False/Failed True/Available False/Failed - True/Failed";
        assert_eq!(reasons(Err(failed), ok()), expected);
        let expected = "False/Failed False/Failed False/Failed False/Failed - True/Failed";
        assert_eq!(reasons(Err(rejected.clone()), Err(rejected)), expected);
    }
}
