//! The key `condition`, which is in jq.

use farside_api::Result;

use super::Processor;
use crate::config::ConfigKeys;
use crate::event::Event;
use crate::script::{Data, Language, Script};

/// With no script it always holds, as that of a Pipeline's labels does.
#[derive(Default)]
pub(super) struct Condition(Option<Script>);

impl Condition {
    pub fn read(keys: &mut ConfigKeys) -> Result<Option<Self>> {
        let script = match keys.text("condition", "")?.trim() {
            "" => return Ok(None),
            "true" => None,
            code => Some(Script::new(Language::JqCondition, code.into())),
        };
        Ok(Some(Self(script.transpose().map_err(|error| error.context("condition"))?)))
    }

    pub fn depends_only_on_series(&self) -> bool {
        self.0.as_ref().is_none_or(|script| script.depends_only_on_series)
    }

    /// For each event. It does not hold if it fails, or gives no boolean.
    pub fn holds(&self, events: &mut Vec<Event>) -> Result<impl Iterator<Item = bool> + use<>> {
        let Some(script) = &self.0 else { return Ok(vec![true; events.len()].into_iter()) };
        let data = Data { events: std::mem::take(events), ..Data::default() };
        let outcome = script.run(&data);
        *events = data.events;
        Ok(outcome?.holds.into_iter())
    }

    /// Takes out the events for which it holds.
    pub fn extract(&self, events: &mut Vec<Event>) -> Result<Vec<Event>> {
        let mut holds = self.holds(events)?;
        Ok(events.extract_if(.., |_| holds.next() == Some(true)).collect())
    }

    /// `keep` is told whether the condition holds for an event, which it may change or drop.
    pub fn into_processor(
        self,
        mut keep: impl FnMut(&mut Event, bool) -> bool + 'static,
    ) -> Processor {
        Processor::fallible(move |events| {
            let mut holds = self.holds(events)?;
            events.retain_mut(|event| keep(event, holds.next() == Some(true)));
            Ok(())
        })
    }
}
