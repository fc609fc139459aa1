//! Programs in jq: conditions, and the processor `event-jq`.

mod rewrite;

use std::rc::Rc;

use farside_api::{Result, permanent};
use jaq_core::data::JustLut;
use jaq_core::load::parse::Def;
use jaq_core::load::{Arena, File, Loader, parse};
use jaq_core::{Compiler, Ctx, Filter, Vars};
use jaq_json::{Num, Val};

use super::Data;
use super::child::Compiled;
use crate::event::{Event, EventValue};

/// These would reach outside the event.
const HIDDEN_FUNCTIONS: [&str; 1] = ["env"];

struct Program {
    filter: Filter<JustLut<Val>>,
    depends_only_on_series: bool,
}

impl Program {
    fn new(code: &str) -> Result<Self> {
        let invalid = || permanent!("it is not valid jq");
        let body = parse(code, |parser| parser.term().map(Some));
        let mut body = body.flatten().ok_or_else(invalid)?;
        let depends_only_on_series = rewrite::depends_only_on_series(&mut body);
        rewrite::rewrite(&mut body);
        let prelude = parse(include_str!("prelude.jq"), |parser| parser.defs());
        let standard = jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs());
        let mut definitions: Vec<Def<&str>> =
            standard.chain(prelude.into_iter().flatten()).collect();
        definitions.push(Def { name: "_main", args: Vec::new(), body });
        let arena = Arena::default();
        let modules = Loader::new(definitions).load(&arena, File { code: "_main", path: () });
        let modules = modules.map_err(|_| invalid())?;
        let functions = jaq_core::funs().chain(jaq_std::funs()).chain(jaq_json::funs());
        let functions = functions.filter(|(name, ..)| !HIDDEN_FUNCTIONS.contains(name));
        let filter =
            Compiler::default().with_funs(functions).compile(modules).map_err(|errors| {
                let names: Vec<_> = errors
                    .iter()
                    .flat_map(|(_, undefined)| undefined)
                    .map(|(name, _)| *name)
                    .collect();
                permanent!("jq has no {}", names.join(", "))
            })?;
        Ok(Self { filter, depends_only_on_series })
    }

    /// `None` stands for an error.
    fn run(&self, input: Val) -> impl Iterator<Item = Option<Val>> {
        let context = Ctx::<JustLut<Val>>::new(&self.filter.lut, Vars::new([]));
        self.filter.id.run((context, input)).map(Result::ok)
    }
}

fn to_jq(value: &impl serde::Serialize) -> Option<Val> {
    jaq_json::read::parse_single(&serde_json::to_vec(value).ok()?).ok()
}

/// With each float a float, though it is whole: a database refuses a field whose type changes.
fn typed_input(event: &Event) -> Option<Val> {
    let key = |name: &str| Val::utf8_str(name.to_owned());
    let Val::Obj(mut fields) = to_jq(event)? else { return None };
    if let Some(Val::Obj(values)) = Rc::make_mut(&mut fields).get_mut(&key("values")) {
        for (name, value) in &event.values {
            if let EventValue::Float(_) | EventValue::Float32(_) = value {
                Rc::make_mut(values).insert(key(name), Val::Num(Num::Float(value.number()?)));
            }
        }
    }
    Some(Val::Obj(fields))
}

/// With whether it reads only an event's name and tags.
pub(super) fn condition(code: &str) -> Result<(Compiled, bool)> {
    let program = Program::new(code)?;
    let depends_only_on_series = program.depends_only_on_series;
    let holds = move |event: &Event| {
        matches!(to_jq(event).and_then(|input| program.run(input).next()?), Some(Val::Bool(true)))
    };
    let run = move |data: Data| {
        Ok(Data { holds: data.events.iter().map(&holds).collect(), ..Data::default() })
    };
    Ok((Box::new(run), depends_only_on_series))
}

/// Unlike a number in a target's JSON, a whole number here stays one.
fn event_value(value: &Val) -> Option<EventValue> {
    if let Val::Num(Num::Float(number)) = value {
        return Some(EventValue::Float(*number));
    }
    let json: serde_json::Value = value.to_string().parse().ok()?;
    Some(match value {
        Val::Num(Num::Int(_) | Num::BigInt(_)) if json.is_i64() => EventValue::Int(json.as_i64()?),
        Val::Num(Num::BigInt(_)) if json.is_u64() => EventValue::Uint(json.as_u64()?),
        _ => json.into(),
    })
}

fn event_from(fields: &Rc<jaq_json::Map>) -> Option<Event> {
    let text = |value: &Val| match value {
        Val::TStr(bytes) => Some(String::from_utf8_lossy(bytes).into_owned()),
        _ => None,
    };
    let mut event = Event::default();
    for (key, value) in fields.iter() {
        match (text(key)?.as_str(), value) {
            ("name", _) => event.name = text(value)?.into(),
            ("timestamp", Val::Num(_)) => {
                event.timestamp = event_value(value)?.integer()?.try_into().ok()?
            }
            ("tags", Val::Obj(tags)) => {
                let tag = |(name, value)| Some((text(name)?, text(value).unwrap_or_default()));
                event.tags = std::sync::Arc::new(tags.iter().map(tag).collect::<Option<_>>()?);
            }
            ("values", Val::Obj(values)) => {
                let value = |(name, value)| Some((text(name)?, event_value(value)?));
                event.values = values.iter().map(value).collect::<Option<_>>()?;
            }
            ("deletes", Val::Arr(paths)) => event.deletes = paths.iter().filter_map(text).collect(),
            ("timestamp" | "tags" | "values" | "deletes", _) => return None,
            _ => {}
        }
    }
    Some(event)
}

/// The expression gets a list of events, and gives events or lists of them.
fn rewrite(expression: &Program, events: &[Event]) -> Option<Vec<Event>> {
    let mut rewritten = Vec::new();
    for output in expression.run(events.iter().map(typed_input).collect::<Option<_>>()?) {
        let output = output?;
        let items =
            if let Val::Arr(items) = &output { &items[..] } else { std::slice::from_ref(&output) };
        for item in items {
            if let Val::Obj(fields) = item {
                rewritten.push(event_from(fields)?);
            }
        }
    }
    Some(rewritten)
}

pub(super) fn expression(code: &str) -> Result<Compiled> {
    let program = Program::new(code.trim())?;
    Ok(Box::new(move |data| {
        let failed = || permanent!("the expression of event-jq fails, or gives what is no event");
        Ok(Data { events: rewrite(&program, &data.events).ok_or_else(failed)?, ..Data::default() })
    }))
}
