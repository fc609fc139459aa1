//! Changes to events, as gnmic's processors of the same names make them.

mod condition;
mod strings;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use farside_api::gnmic::Labels;
use farside_api::gnmic::rest::PROCESSORS_KEY;
use farside_api::{Result, permanent};
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use self::condition::Condition;
use self::strings::Transform;
use crate::config::{ConfigKeys, PluginConfig, unsupported};
use crate::event::{Event, EventValue};

/// Regular expressions for the parts of an event.
struct Patterns {
    value_names: Vec<Regex>,
    values: Vec<Regex>,
    tag_names: Vec<Regex>,
    tags: Vec<Regex>,
}

fn pattern(text: &str) -> Result<Regex> {
    Regex::new(text).map_err(|_| permanent!("{text:?} is not a regular expression"))
}

fn patterns(keys: &mut ConfigKeys, key: &str) -> Result<Vec<Regex>> {
    let texts: Vec<String> = keys.take(key)?;
    texts.iter().map(|text| pattern(text).map_err(|error| error.context(key))).collect()
}

fn any_match(patterns: &[Regex], text: &str) -> bool {
    patterns.iter().any(|pattern| pattern.is_match(text))
}

impl Patterns {
    fn read(keys: &mut ConfigKeys) -> Result<Self> {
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
            patterns.iter().filter_map(move |pattern| Some((pattern, text?)))
        };
        let values = event.values.iter().flat_map(move |(name, value)| {
            each(&self.value_names, Some(name)).chain(each(&self.values, value.text()))
        });
        values.chain(event.tags.iter().flat_map(move |(name, value)| {
            each(&self.tag_names, Some(name)).chain(each(&self.tags, Some(value)))
        }))
    }

    fn matches(&self, event: &Event) -> bool {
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
fn convert(value: &EventValue, to: Type) -> Option<EventValue> {
    let integer = || match value {
        EventValue::Int(number) => Some(i128::from(*number)),
        EventValue::Uint(number) => Some(i128::from(*number)),
        EventValue::Float(number) => Some(*number as i128),
        EventValue::Text(text) => text.parse().ok(),
        _ => None,
    };
    Some(match (to, value) {
        (Type::Int, _) => EventValue::Int(integer()?.try_into().ok()?),
        (Type::Uint, _) => EventValue::Uint(integer()?.max(0).try_into().ok()?),
        (Type::Float, EventValue::Bytes(bytes)) => {
            let single = bytes[..].try_into().map(|bytes| f32::from_be_bytes(bytes).into());
            EventValue::Float(single.or(bytes[..].try_into().map(f64::from_be_bytes)).ok()?)
        }
        (Type::Float, EventValue::Bool(_)) => return None,
        (Type::Float, _) => EventValue::Float(value.number()?),
        (Type::String, EventValue::Float(number)) => EventValue::Text(number.to_string()),
        (Type::String, EventValue::Bool(flag)) => EventValue::Text(flag.to_string()),
        (Type::String, EventValue::Text(_)) => return None,
        (Type::String, _) => EventValue::Text(integer()?.to_string()),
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
    fn new(entry: &Value) -> Result<Self> {
        let only =
            entry.as_object().filter(|entry| entry.len() == 1).and_then(|map| map.iter().next());
        let (type_, config) =
            only.ok_or(permanent!("it must be a map from one type to its keys"))?;
        let mut all = ConfigKeys::new(config)?;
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
                keys.take::<Option<_>>("type")?.ok_or(permanent!("it needs a type"))?,
            ),
            other => return Err(unsupported(other)),
        };
        all.finish().map(|()| processor)
    }

    /// Whether the event is kept.
    fn apply(&self, event: &mut Event) -> bool {
        match self {
            // A condition fails on a tag that the event lacks. gnmic then drops the event.
            Self::Drop(Some(condition), _) => return condition.evaluate(event) != Some(true),
            Self::Drop(None, patterns) => return !patterns.matches(event),
            Self::AddTag { condition, patterns, deletes, add, overwrite } => {
                let is_match = match condition {
                    Some(condition) => condition.evaluate(event) == Some(true),
                    None if patterns.matches(event) => true,
                    None => event.deletes.iter().any(|path| any_match(deletes, path)),
                };
                if is_match {
                    add_tags(event, add.clone(), *overwrite);
                }
            }
            Self::Strings(patterns, transforms) => strings::apply(patterns, transforms, event),
            Self::ExtractTags { patterns, overwrite } => {
                let mut found = Vec::new();
                for (pattern, text) in patterns.pairs(event) {
                    let Some(groups) = pattern.captures(text) else { continue };
                    found.extend(pattern.capture_names().flatten().map(|name| {
                        (name.into(), groups.name(name).map_or("", |group| group.as_str()).into())
                    }));
                }
                add_tags(event, found, *overwrite);
            }
            Self::Convert(names, to) => {
                for (_, value) in event.values.iter_mut().filter(|(name, _)| any_match(names, name))
                {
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
    pub fn new(plugin: &PluginConfig) -> Result<(Self, ConfigKeys)> {
        let mut keys = ConfigKeys::new(&plugin.entry)?;
        keys.take::<Vec<String>>(PROCESSORS_KEY)?;
        let read = |(name, entry): &(String, Option<Value>)| {
            let entry = entry.as_ref().ok_or(permanent!("it does not exist"));
            let processor = entry.and_then(Processor::new);
            processor.map_err(|error| error.context(format!("the processor {name}")))
        };
        Ok((Self(plugin.processors.iter().map(read).collect::<Result<_, _>>()?), keys))
    }

    pub fn apply(&self, events: &mut Vec<Event>) {
        self.0.iter().for_each(|processor| events.retain_mut(|event| processor.apply(event)));
    }
}
