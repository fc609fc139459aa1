//! The processors `event-jq` and `event-starlark`.

use farside_api::{Result, permanent, transient};

use super::{Condition, Losses, Processor};
use crate::config::ConfigKeys;
use crate::script::{Data, Language, Script};

pub(super) fn jq(keys: &mut ConfigKeys, losses: Losses) -> Result<Processor> {
    let condition = Condition::read(keys)?.unwrap_or_default();
    let expression = Script::new(Language::JqExpression, keys.text("expression", ".")?);
    let expression = expression.map_err(|error| error.context("expression"))?;
    Ok(Processor::fallible(move |events| {
        let selected = Data { events: condition.extract(events)?, ..Data::default() };
        match expression.run(&selected) {
            Ok(rewritten) => events.extend(rewritten.events),
            // Passed on unchanged, they might hold what the expression was to remove.
            Err(error) => losses.add(&selected.events, error),
        }
        Ok(())
    }))
}

pub(super) fn starlark(keys: &mut ConfigKeys) -> Result<Processor> {
    let source = match (keys.take::<String>("source")?, keys.take::<String>("script")?) {
        (source, file) if source.is_empty() == file.is_empty() => {
            return Err(permanent!("it needs either a source or a script"));
        }
        (source, file) if file.is_empty() => source,
        (_, file) => std::fs::read_to_string(&file)
            .map_err(|error| transient!("script: cannot read {file}: {error}"))?,
    };
    let script = Script::new(Language::Starlark, source)?;
    let mut has_warned = false;
    Ok(Processor::fallible(move |events| {
        let given = Data { events: std::mem::take(events), ..Data::default() };
        let outcome = script.run(&given);
        *events = given.events;
        let Data { events: returned, text: failure, .. } = outcome?;
        if !failure.is_empty() && !std::mem::replace(&mut has_warned, true) {
            let cause = String::from_utf8_lossy(&failure);
            tracing::warn!(?cause, "event-starlark fails, and passes its events on as they are");
        }
        *events = returned;
        Ok(())
    }))
}
