//! Standard conditions.

use std::fmt::Display;
use std::str::FromStr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const READY: &str = "Ready";
pub const RECONCILING: &str = "Reconciling";
pub const STALLED: &str = "Stalled";

/// Flux's CRDs allow 32 KiB; nobody reads that much.
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

impl From<bool> for ConditionStatus {
    fn from(is_true: bool) -> Self {
        if is_true { Self::True } else { Self::False }
    }
}

/// One aspect of an object's state.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The type of the condition, in CamelCase.
    #[serde(rename = "type")]
    pub type_: String,
    /// True, False or Unknown.
    pub status: ConditionStatus,
    /// The reason for the status, in CamelCase.
    #[serde(default)]
    pub reason: String,
    /// The reason for the status, in words.
    #[serde(default)]
    pub message: String,
    /// The generation that this condition describes.
    pub observed_generation: Option<i64>,
    /// When the status last changed.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub last_transition_time: Option<Timestamp>,
}

/// An enum of this crate, so that whoever matches on a reason breaks the build when one is added.
pub trait ConditionReason: Display + Copy {}

/// The reasons that all our kinds share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum CommonReason {
    Progressing,
    Unknown,
}

impl Condition {
    pub fn new(
        type_: &str,
        status: ConditionStatus,
        reason: impl ConditionReason,
        message: impl ToString,
    ) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self {
            type_: type_.into(),
            status,
            reason: reason.to_string(),
            message,
            observed_generation: None,
            last_transition_time: None,
        }
    }

    pub fn is_true(&self) -> bool {
        self.status == ConditionStatus::True
    }

    /// `None` for a reason that is not one of `R`, as one that a later version added.
    pub fn reason<R: FromStr>(&self) -> Option<R> {
        self.reason.parse().ok()
    }

    /// A condition that names no generation counts for any.
    pub fn is_for_generation(&self, generation: i64) -> bool {
        self.observed_generation.is_none_or(|observed| observed == generation)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    pub fn get(&self, type_: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.type_ == type_)
    }

    pub fn is_true(&self, type_: &str) -> bool {
        self.get(type_).is_some_and(Condition::is_true)
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Condition> {
        self.0.iter()
    }

    /// Adds or replaces a condition. Its transition time moves only when its status flips.
    pub fn set(&mut self, mut condition: Condition, generation: i64, now: Timestamp) {
        let same = self.get(&condition.type_).filter(|old| old.status == condition.status);
        let whole_seconds = Timestamp::from_second(now.as_second()).unwrap_or(now);
        condition.last_transition_time =
            same.and_then(|old| old.last_transition_time).or(Some(whole_seconds));
        condition.observed_generation = Some(generation);
        match self.0.iter_mut().find(|old| old.type_ == condition.type_) {
            Some(old) => *old = condition,
            None => self.0.push(condition),
        }
    }

    /// Sets Ready, and with the same reason the one of Reconciling and Stalled that `abnormal` names.
    /// kstatus wants those two absent unless they are true.
    pub fn set_ready(
        &mut self,
        ready: Condition,
        abnormal: Option<&str>,
        generation: i64,
        now: Timestamp,
    ) {
        self.set(ready.clone(), generation, now);
        for type_ in [RECONCILING, STALLED] {
            if abnormal == Some(type_) {
                let mut condition = Condition { type_: type_.into(), ..ready.clone() };
                condition.status = ConditionStatus::True;
                self.set(condition, generation, now);
            } else {
                self.remove(type_);
            }
        }
    }

    pub fn remove(&mut self, type_: &str) {
        self.0.retain(|condition| condition.type_ != type_);
    }
}

impl FromIterator<Condition> for Conditions {
    fn from_iter<I: IntoIterator<Item = Condition>>(conditions: I) -> Self {
        Self(conditions.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transition_time_moves_only_on_a_flip() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut conditions = Conditions::default();
        for (second, status, expected) in [
            (1, ConditionStatus::False, 1),
            (2, ConditionStatus::False, 1),
            (3, ConditionStatus::True, 3),
        ] {
            let ready = Condition::new(READY, status, CommonReason::Unknown, second);
            conditions.set(ready, 1, at(second));
            assert_eq!(conditions.get(READY).unwrap().last_transition_time, Some(at(expected)));
        }
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let condition =
            Condition::new(READY, ConditionStatus::False, CommonReason::Unknown, "€".repeat(5000));
        assert_eq!(condition.message.len(), 4095);
    }
}
