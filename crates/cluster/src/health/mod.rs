//! kstatus: one verdict on an object of any kind. These are the rules for all kinds.

mod builtin;

use std::fmt;

use farside_api::{Object, READY, RECONCILING, STALLED};
use jiff::Timestamp;
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Status {
    Current,
    InProgress,
    Failed,
    Terminating,
    Unknown,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Health {
    pub status: Status,
    /// The reason of kstatus's Reconciling or Stalled condition; empty if it has neither.
    pub reason: String,
    pub message: String,
}

impl Health {
    pub fn new(status: Status, reason: &str, message: impl Into<String>) -> Self {
        Self { status, reason: reason.into(), message: message.into() }
    }

    fn current(message: impl Into<String>) -> Self {
        Self::new(Status::Current, "", message)
    }

    fn waiting(reason: &str, message: impl Into<String>) -> Self {
        Self::new(Status::InProgress, reason, message)
    }

    fn failed(reason: &str, message: impl Into<String>) -> Self {
        Self::new(Status::Failed, reason, message)
    }

    pub fn is_current(&self) -> bool {
        self.status == Status::Current
    }
}

/// The verdict of kstatus itself.
pub fn kstatus(object: &Object, now: Timestamp) -> Health {
    general(object).or_else(|| builtin::judge(object, now)).unwrap_or_else(|| {
        match condition(object, READY) {
            Some(ready) if ready.status != "True" => Health::waiting(ready.reason, ready.words()),
            _ => Health::current("up to date"),
        }
    })
}

/// The verdict that delivery waits on: as in Flux, a Job is done only when it is complete.
pub fn delivered(object: &Object, now: Timestamp) -> Health {
    let health = kstatus(object, now);
    let is_job = object.type_of().is(&farside_api::kinds::JOB);
    if is_job && health.is_current() && !holds(object, "Complete") {
        return Health::waiting("JobInProgress", health.message);
    }
    health
}

fn general(object: &Object) -> Option<Health> {
    if object.is_deleting() {
        return Some(Health::new(Status::Terminating, "", "being deleted"));
    }
    if let (Some(generation), Some(observed)) =
        (object.metadata.generation, object.at("/status/observedGeneration"))
    {
        let Some(observed) = observed.as_i64() else {
            return Some(Health::new(
                Status::Unknown,
                "",
                "status.observedGeneration is not an integer",
            ));
        };
        if observed != generation {
            let message =
                format!("generation {generation} is not observed yet (last seen: {observed})");
            return Some(Health::waiting("LatestGenerationNotObserved", message));
        }
    }
    conditions(object).filter(|c| c.status == "True").find_map(|c| match c.type_ {
        RECONCILING => Some(Health::waiting(c.reason, c.words())),
        STALLED => Some(Health::failed(c.reason, c.words())),
        _ => None,
    })
}

/// A condition as any controller may write it, with no demand on its other fields.
#[derive(Clone, Copy)]
struct Stated<'a> {
    type_: &'a str,
    status: &'a str,
    reason: &'a str,
    message: &'a str,
}

impl Stated<'_> {
    fn words(self) -> String {
        let said = [self.message, self.reason].into_iter().find(|text| !text.is_empty());
        said.map_or_else(|| format!("{} is {}", self.type_, self.status), str::to_owned)
    }
}

fn conditions(object: &Object) -> impl Iterator<Item = Stated<'_>> {
    object.items("/status/conditions").iter().map(|item| {
        let text = |field| item[field].as_str().unwrap_or_default();
        // YAML reads an unquoted True or False as a boolean.
        let status =
            item["status"].as_bool().map_or(text("status"), |b| if b { "True" } else { "False" });
        Stated { type_: text("type"), status, reason: text("reason"), message: text("message") }
    })
}

fn condition<'a>(object: &'a Object, type_: &str) -> Option<Stated<'a>> {
    conditions(object).find(|condition| condition.type_ == type_)
}

fn holds(object: &Object, type_: &str) -> bool {
    condition(object, type_).is_some_and(|condition| condition.status == "True")
}

#[cfg(test)]
mod tests;
