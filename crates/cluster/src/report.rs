//! The conditions of our own kinds.

use farside_api::{Condition, Conditions, READY, RECONCILING, STALLED, Truth};

/// What an object's conditions say, by kstatus. Each has a message, and most a reason.
#[derive(Debug)]
pub enum Report {
    Ready(&'static str, String),
    Working(String),
    /// The same, for a kind whose conditions are never Unknown.
    Pending(String),
    Stalled(&'static str, String),
    Unhealthy(&'static str, String),
    Unknown(String),
}

impl Report {
    pub fn write(&self, conditions: &mut Conditions, generation: i64) {
        let (truth, reason, message, also) = match self {
            Self::Ready(reason, message) => (Truth::True, *reason, message, None),
            Self::Working(message) => (Truth::Unknown, "Progressing", message, Some(RECONCILING)),
            Self::Pending(message) => (Truth::False, "Progressing", message, Some(RECONCILING)),
            Self::Stalled(reason, message) => (Truth::False, *reason, message, Some(STALLED)),
            Self::Unhealthy(reason, message) => (Truth::False, *reason, message, None),
            Self::Unknown(message) => (Truth::Unknown, "Unknown", message, None),
        };
        let now = jiff::Timestamp::now();
        conditions.set(Condition::new(READY, truth, reason, message), generation, now);
        for type_ in [RECONCILING, STALLED] {
            if also == Some(type_) {
                conditions.set(
                    Condition::new(type_, Truth::True, reason, message),
                    generation,
                    now,
                );
            } else {
                conditions.remove(type_);
            }
        }
    }
}
