//! The processor `event-trigger`.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farside_api::gnmic::GnmicDuration;
use farside_api::gnmic::rest::Entries;
use farside_api::{Error, Result, permanent, transient};
use serde_json::{Map, Value};
use tokio::sync::Semaphore;

use super::actions::{Action, run_actions};
use super::{Condition, Processor};
use crate::config::{ConfigKeys, decode};

/// Triggers whose actions run, or wait to.
const MAX_PENDING: usize = 100;

/// Decides which of the events that meet the condition start the actions.
pub(super) struct Occurrences {
    pub least: usize,
    pub most: usize,
    pub window: Duration,
    pub times: VecDeque<Instant>,
    pub last_trigger: Option<Instant>,
}

impl Occurrences {
    pub fn triggers(&mut self, now: Instant) -> bool {
        self.times.retain(|time| now - *time < self.window);
        self.times.push_back(now);
        if self.times.len() - 1 > self.most {
            self.times.pop_front();
        }
        let count = self.times.len();
        let is_due = self.last_trigger.is_none_or(|last| now - last > self.window);
        let triggers = count >= self.least && (count <= self.most || is_due);
        self.last_trigger = triggers.then_some(now).or(self.last_trigger);
        triggers
    }
}

fn read_vars(keys: &mut ConfigKeys) -> Result<Map<String, Value>> {
    let mut vars = match keys.text("vars-file", "")?.as_str() {
        "" => Map::new(),
        file => {
            let text = std::fs::read(file)
                .map_err(|error| transient!("vars-file: cannot read {file}: {error}"))?;
            let document = farside_manifest::parse_document(&text).map_err(Error::permanent);
            document.and_then(|document| decode(&document)).map_err(|error| error.context(file))?
        }
    };
    vars.extend(keys.take::<Map<_, _>>("vars")?);
    Ok(vars)
}

/// Events never wait for actions.
pub(super) fn processor(keys: &mut ConfigKeys, entries: &Entries) -> Result<Processor> {
    let condition = Condition::read(keys)?.unwrap_or_default();
    let mut occurrences = Occurrences {
        least: keys.take::<usize>("min-occurrences")?.max(1),
        most: keys.take::<usize>("max-occurrences")?.max(1),
        window: GnmicDuration::or(keys.take("window")?, 60),
        times: VecDeque::new(),
        last_trigger: None,
    };
    if occurrences.most < occurrences.least {
        return Err(permanent!("max-occurrences: it must be at least min-occurrences"));
    }
    let mut actions = Vec::new();
    for name in keys.take::<Vec<String>>("actions")? {
        let missing =
            || permanent!("the action {name} is not in the collector's file; add it there");
        let entry = entries.get(&name.to_lowercase()).ok_or_else(missing)?;
        actions.push(
            keys.nested(&format!("the action {name}"), entry, |keys| Action::read(&name, keys))?,
        );
    }
    let running = Semaphore::new(if keys.take("async")? { MAX_PENDING } else { 1 });
    let shared = Rc::new((actions, read_vars(keys)?, running));
    let pending = Arc::new(Semaphore::new(MAX_PENDING));
    Ok(condition.into_processor(move |event, holds| {
        if holds && occurrences.triggers(Instant::now()) {
            let Ok(permit) = pending.clone().try_acquire_owned() else {
                tracing::warn!("event-trigger skips its actions, as {MAX_PENDING} have yet to end");
                return true;
            };
            let shared = shared.clone();
            let event = event.clone();
            tokio::task::spawn_local(async move {
                let (actions, vars, running) = &*shared;
                let _permits = (permit, running.acquire().await);
                if let Err(cause) = run_actions(actions, event, vars).await {
                    tracing::warn!(?cause, "an action of event-trigger failed");
                }
            });
        }
        true
    }))
}
