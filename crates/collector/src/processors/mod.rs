//! Changes to events, as gnmic's processors of the same names make them.

mod condition;
mod strings;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use farside_api::gnmic::Labels;
use farside_api::gnmic::rest::PROCESSORS_KEY;
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use self::condition::Condition;
use self::strings::Transform;
use crate::engine::Recipe;
use crate::event::{Datum, Event};
use crate::settings::{Keys, lacks};

/// Regular expressions for the parts of an event.
struct Patterns {
    value_names: Vec<Regex>,
    values: Vec<Regex>,
    tag_names: Vec<Regex>,
    tags: Vec<Regex>,
}

fn pattern(text: &str) -> Result<Regex, String> {
    Regex::new(text).map_err(|_| format!("{text:?} is not a regular expression"))
}

fn patterns(keys: &mut Keys, key: &str) -> Result<Vec<Regex>, String> {
    keys.take::<Vec<String>>(key)?
        .iter()
        .map(|text| pattern(text).map_err(|why| format!("{key}: {why}")))
        .collect()
}

fn any(patterns: &[Regex], text: &str) -> bool {
    patterns.iter().any(|own| own.is_match(text))
}

impl Patterns {
    fn read(keys: &mut Keys) -> Result<Self, String> {
        Ok(Self {
            value_names: patterns(keys, "value-names")?,
            values: patterns(keys, "values")?,
            tag_names: patterns(keys, "tag-names")?,
            tags: patterns(keys, "tags")?,
        })
    }

    /// Each pattern, with each text that it is for.
    fn pairs<'a>(&'a self, event: &'a Event) -> impl Iterator<Item = (&'a Regex, &'a str)> {
        let each = |patterns: &'a [Regex], text: Option<&'a str>| {
            patterns.iter().filter_map(move |own| Some((own, text?)))
        };
        let values = event.values.iter().flat_map(move |(name, value)| {
            each(&self.value_names, Some(name)).chain(each(&self.values, value.text()))
        });
        values.chain(event.tags.iter().flat_map(move |(name, value)| {
            each(&self.tag_names, Some(name)).chain(each(&self.tags, Some(value)))
        }))
    }

    fn find(&self, event: &Event) -> bool {
        self.pairs(event).any(|(pattern, text)| pattern.is_match(text))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Type {
    Int,
    Uint,
    Float,
    String,
}

enum Processor {
    Drop(Option<Condition>, Patterns),
    AddTag {
        condition: Option<Condition>,
        patterns: Patterns,
        deletes: Vec<Regex>,
        add: Labels,
        overwrite: bool,
    },
    Strings(Patterns, Vec<Transform>),
    ExtractTags {
        patterns: Patterns,
        overwrite: bool,
    },
    Convert(Vec<Regex>, Type),
}

/// `None` leaves it as it is.
fn convert(value: &Datum, to: Type) -> Option<Datum> {
    let whole = || match value {
        Datum::Int(number) => Some(i128::from(*number)),
        Datum::Uint(number) => Some(i128::from(*number)),
        Datum::Float(number) => Some(*number as i128),
        Datum::Text(text) => text.parse().ok(),
        _ => None,
    };
    Some(match (to, value) {
        (Type::Int, _) => Datum::Int(whole()?.try_into().ok()?),
        (Type::Uint, _) => Datum::Uint(whole()?.max(0).try_into().ok()?),
        (Type::Float, Datum::Bytes(bytes)) => {
            let single = bytes[..].try_into().map(|own| f32::from_be_bytes(own).into());
            Datum::Float(single.or(bytes[..].try_into().map(f64::from_be_bytes)).ok()?)
        }
        (Type::Float, Datum::Bool(_)) => return None,
        (Type::Float, _) => Datum::Float(value.number()?),
        (Type::String, Datum::Float(number)) => Datum::Text(number.to_string()),
        (Type::String, Datum::Bool(truth)) => Datum::Text(truth.to_string()),
        (Type::String, Datum::Text(_)) => return None,
        (Type::String, _) => Datum::Text(whole()?.to_string()),
    })
}

fn add_tags(event: &mut Event, tags: impl IntoIterator<Item = (String, String)>, overwrite: bool) {
    for (name, value) in tags {
        if overwrite || !event.tags.contains_key(&name) {
            Arc::make_mut(&mut event.tags).insert(name, value);
        }
    }
}

impl Processor {
    fn new(entry: &Value) -> Result<Self, String> {
        let only = entry.as_object().filter(|own| own.len() == 1).and_then(|own| own.iter().next());
        let (type_, config) = only.ok_or("it must be a map from one type to its keys")?;
        let mut all = Keys::of(config)?;
        let keys = &mut all;
        let processor = match type_.as_str() {
            "event-drop" => Self::Drop(Condition::read(keys)?, Patterns::read(keys)?),
            "event-add-tag" => Self::AddTag {
                condition: Condition::read(keys)?,
                patterns: Patterns::read(keys)?,
                deletes: patterns(keys, "deletes")?,
                add: keys.take("add")?,
                overwrite: keys.take("overwrite")?,
            },
            "event-strings" => Self::Strings(Patterns::read(keys)?, Transform::read(keys)?),
            "event-extract-tags" => Self::ExtractTags {
                patterns: Patterns::read(keys)?,
                overwrite: keys.take("overwrite")?,
            },
            "event-convert" => Self::Convert(
                patterns(keys, "value-names")?,
                keys.take::<Option<_>>("type")?.ok_or("it needs a type")?,
            ),
            other => return Err(lacks(other)),
        };
        all.finish().map(|()| processor)
    }

    /// Whether the event is kept.
    fn apply(&self, event: &mut Event) -> bool {
        match self {
            // A condition fails on a tag that the event lacks. gnmic then drops the event.
            Self::Drop(Some(condition), _) => return condition.holds(event) != Some(true),
            Self::Drop(None, patterns) => return !patterns.find(event),
            Self::AddTag { condition, patterns, deletes, add, overwrite } => {
                let by_patterns =
                    || patterns.find(event) || event.deletes.iter().any(|path| any(deletes, path));
                if condition.as_ref().map_or_else(by_patterns, |own| own.holds(event) == Some(true))
                {
                    add_tags(event, add.clone(), *overwrite);
                }
            }
            Self::Strings(patterns, transforms) => strings::apply(patterns, transforms, event),
            Self::ExtractTags { patterns, overwrite } => {
                let mut found = Vec::new();
                for (pattern, groups) in patterns
                    .pairs(event)
                    .filter_map(|(pattern, text)| Some((pattern, pattern.captures(text)?)))
                {
                    found.extend(pattern.capture_names().flatten().map(|name| {
                        (name.into(), groups.name(name).map_or("", |own| own.as_str()).into())
                    }));
                }
                add_tags(event, found, *overwrite);
            }
            Self::Convert(names, to) => {
                for (_, value) in event.values.iter_mut().filter(|(name, _)| any(names, name)) {
                    if let Some(converted) = convert(value, *to) {
                        *value = converted;
                    }
                }
            }
        }
        true
    }
}

pub(crate) struct Processors(Vec<Processor>);

impl Processors {
    /// With the entry's other keys.
    pub fn of(recipe: &Recipe) -> Result<(Self, Keys), String> {
        let mut keys = Keys::of(&recipe.entry)?;
        keys.take::<Vec<String>>(PROCESSORS_KEY)?;
        let read = |(name, entry): &(String, Option<Value>)| {
            entry
                .as_ref()
                .map_or(Err("it does not exist".into()), Processor::new)
                .map_err(|why| format!("the processor {name}: {why}"))
        };
        Ok((Self(recipe.processors.iter().map(read).collect::<Result<_, _>>()?), keys))
    }

    pub fn apply(&self, events: &mut Vec<Event>) {
        self.0.iter().for_each(|processor| events.retain_mut(|event| processor.apply(event)));
    }
}
