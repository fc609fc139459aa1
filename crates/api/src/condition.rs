//! Standard conditions.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const READY: &str = "Ready";
pub const RECONCILING: &str = "Reconciling";
pub const STALLED: &str = "Stalled";

/// Flux's CRDs allow 32 KiB; nobody reads that much.
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Truth {
    True,
    False,
    Unknown,
}

/// One aspect of an object's state.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The aspect, in CamelCase.
    #[serde(rename = "type")]
    pub type_: String,
    /// Whether it holds.
    pub status: Truth,
    /// Why, as a word for programs.
    #[serde(default)]
    pub reason: String,
    /// Why, for people.
    #[serde(default)]
    pub message: String,
    /// The generation that this condition describes.
    pub observed_generation: Option<i64>,
    /// When the status last changed.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub last_transition_time: Option<Timestamp>,
}

impl Condition {
    pub fn new(type_: &str, status: Truth, reason: impl ToString, message: impl ToString) -> Self {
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
        self.status == Truth::True
    }

    /// A condition that names no generation counts for any.
    pub fn describes(&self, generation: i64) -> bool {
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
        for (second, status, expected) in
            [(1, Truth::False, 1), (2, Truth::False, 1), (3, Truth::True, 3)]
        {
            conditions.set(Condition::new(READY, status, second, ""), 1, at(second));
            assert_eq!(conditions.get(READY).unwrap().last_transition_time, Some(at(expected)));
        }
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let condition = Condition::new(READY, Truth::False, "Long", "€".repeat(5000));
        assert_eq!(condition.message.len(), 4095);
    }
}
