//! The conditions of our own kinds.

use farside_api::CommonReason::{self, Progressing};
use farside_api::{
    Condition, ConditionReason, ConditionStatus, Conditions, READY, RECONCILING, STALLED,
};

/// What an object's conditions say, by kstatus. Each has a message, and most a reason.
#[derive(Debug)]
pub enum Readiness<R> {
    Ready(R, String),
    Progressing(String),
    /// The same, for a kind whose conditions are never Unknown.
    Pending(String),
    Stalled(R, String),
    NotReady(R, String),
    Unknown(String),
}

impl<R: ConditionReason> Readiness<R> {
    pub fn write(&self, conditions: &mut Conditions, generation: i64) {
        use ConditionStatus::{False, True, Unknown};
        let specific =
            |status, reason: &R, message| Condition::new(READY, status, *reason, message);
        let common =
            |status, reason: CommonReason, message| Condition::new(READY, status, reason, message);
        let (ready, abnormal) = match self {
            Self::Ready(reason, message) => (specific(True, reason, message), None),
            Self::Progressing(message) => {
                (common(Unknown, Progressing, message), Some(RECONCILING))
            }
            Self::Pending(message) => (common(False, Progressing, message), Some(RECONCILING)),
            Self::Stalled(reason, message) => (specific(False, reason, message), Some(STALLED)),
            Self::NotReady(reason, message) => (specific(False, reason, message), None),
            Self::Unknown(message) => (common(Unknown, CommonReason::Unknown, message), None),
        };
        conditions.set_ready(ready, abnormal, generation, jiff::Timestamp::now());
    }
}
