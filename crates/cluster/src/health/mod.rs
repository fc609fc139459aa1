//! kstatus: the health of an object of any kind. These are the rules for all kinds.

mod builtin;

use farside_api::{Object, READY, RECONCILING, STALLED};
use jiff::Timestamp;
use serde::Serialize;

const GENERATION_NOT_OBSERVED: &str = "LatestGenerationNotObserved";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
pub enum Status {
    Current,
    InProgress,
    Failed,
    Terminating,
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Health {
    pub status: Status,
    /// The reason of kstatus's Reconciling or Stalled condition; empty if it has neither.
    pub reason: String,
    pub message: String,
}

impl Health {
    pub fn new(status: Status, reason: impl ToString, message: impl Into<String>) -> Self {
        Self { status, reason: reason.to_string(), message: message.into() }
    }

    fn current(message: impl Into<String>) -> Self {
        Self::new(Status::Current, "", message)
    }

    fn in_progress(reason: &str, message: impl Into<String>) -> Self {
        Self::new(Status::InProgress, reason, message)
    }

    fn failed(reason: &str, message: impl Into<String>) -> Self {
        Self::new(Status::Failed, reason, message)
    }

    pub fn is_generation_unobserved(&self) -> bool {
        self.reason == GENERATION_NOT_OBSERVED
    }

    pub fn is_current(&self) -> bool {
        self.status == Status::Current
    }
}

/// The result of kstatus itself.
pub fn kstatus(object: &Object, now: Timestamp) -> Health {
    let by_ready = || match condition(object, READY) {
        Some(ready) if ready.status != "True" => Health::in_progress(ready.reason, ready.summary()),
        _ => Health::current("up to date"),
    };
    generic_rules(object).or_else(|| builtin::health(object, now)).unwrap_or_else(by_ready)
}

/// The health that delivery waits on: as in Flux, a Job is done only when it is complete.
pub fn delivered(object: &Object, now: Timestamp) -> Health {
    let health = kstatus(object, now);
    let is_job = object.gvk().is(&farside_api::kinds::JOB);
    if is_job && health.is_current() && !is_true(object, "Complete") {
        return Health::in_progress("JobInProgress", health.message);
    }
    health
}

fn generic_rules(object: &Object) -> Option<Health> {
    if object.is_deleting() {
        return Some(Health::new(Status::Terminating, "", "being deleted"));
    }
    if let (Some(generation), Some(observed)) =
        (object.metadata.generation, object.at("/status/observedGeneration"))
    {
        let Some(observed) = observed.as_i64() else {
            let message = "status.observedGeneration is not an integer";
            return Some(Health::new(Status::Unknown, "", message));
        };
        if observed != generation {
            let message =
                format!("generation {generation} is not observed yet (last seen: {observed})");
            return Some(Health::in_progress(GENERATION_NOT_OBSERVED, message));
        }
    }
    conditions(object).filter(|c| c.status == "True").find_map(|c| match c.type_ {
        RECONCILING => Some(Health::in_progress(c.reason, c.summary())),
        STALLED => Some(Health::failed(c.reason, c.summary())),
        _ => None,
    })
}

/// A condition as any controller may write it, with no demand on its other fields.
#[derive(Clone, Copy)]
struct RawCondition<'a> {
    type_: &'a str,
    status: &'a str,
    reason: &'a str,
    message: &'a str,
}

impl RawCondition<'_> {
    fn summary(self) -> String {
        let text = [self.message, self.reason].into_iter().find(|text| !text.is_empty());
        text.map_or_else(|| format!("{} is {}", self.type_, self.status), str::to_owned)
    }
}

fn conditions(object: &Object) -> impl Iterator<Item = RawCondition<'_>> {
    object.items("/status/conditions").iter().map(|item| {
        let text = |field| item[field].as_str().unwrap_or_default();
        // YAML reads an unquoted True or False as a boolean.
        let status =
            item["status"].as_bool().map_or(text("status"), |b| if b { "True" } else { "False" });
        let [type_, reason, message] = ["type", "reason", "message"].map(text);
        RawCondition { type_, status, reason, message }
    })
}

fn condition<'a>(object: &'a Object, type_: &str) -> Option<RawCondition<'a>> {
    conditions(object).find(|condition| condition.type_ == type_)
}

fn is_true(object: &Object, type_: &str) -> bool {
    condition(object, type_).is_some_and(|condition| condition.status == "True")
}

#[cfg(test)]
mod tests;
