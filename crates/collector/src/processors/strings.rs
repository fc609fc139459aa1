//! The processor `event-strings`.

use std::collections::BTreeMap;
use std::sync::Arc;

use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::{Patterns, any, pattern};
use crate::event::{Datum, Event};
use crate::outputs::base_of;
use crate::settings::{Keys, lacks};

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Side {
    Name,
    Value,
}

enum Operation {
    Replace(Regex, String),
    TrimPrefix(String),
    TrimSuffix(String),
    Title,
    Lower,
    Upper,
    Split { on: String, with: String, first: usize, last: usize },
    PathBase,
}

pub(super) struct Transform {
    operation: Operation,
    side: Side,
    keep: bool,
}

impl Transform {
    pub fn read(keys: &mut Keys) -> Result<Vec<Self>, String> {
        let all: Vec<BTreeMap<String, Value>> = keys.take("transforms")?;
        all.iter()
            .flatten()
            .map(|(name, own)| Self::new(name, own).map_err(|why| format!("{name}: {why}")))
            .collect()
    }

    fn new(name: &str, entry: &Value) -> Result<Self, String> {
        let mut keys = Keys::of(entry)?;
        let operation = match name {
            "replace" => Operation::Replace(pattern(&keys.text("old", "")?)?, keys.take("new")?),
            "trim-prefix" => Operation::TrimPrefix(keys.take("prefix")?),
            "trim-suffix" => Operation::TrimSuffix(keys.take("suffix")?),
            "title" => Operation::Title,
            "to-lower" => Operation::Lower,
            "to-upper" => Operation::Upper,
            "split" => Operation::Split {
                on: keys.take("split-on")?,
                with: keys.take("join-with")?,
                first: keys.take("ignore-first")?,
                last: keys.take("ignore-last")?,
            },
            "path-base" => Operation::PathBase,
            _ => return Err(lacks("this transform")),
        };
        let side =
            keys.take::<Option<_>>("apply-on")?.ok_or("it needs apply-on: name, or value")?;
        let keep = keys.take("keep")?;
        keys.finish().map(|()| Self { operation, side, keep })
    }

    fn change(&self, text: &mut String) {
        *text = match &self.operation {
            Operation::Replace(old, new) => old.replace_all(text, new).into(),
            Operation::TrimPrefix(prefix) => text.strip_prefix(prefix).unwrap_or(text).into(),
            Operation::TrimSuffix(suffix) => text.strip_suffix(suffix).unwrap_or(text).into(),
            Operation::Title => {
                let word = |own: &str| {
                    let (head, tail) = own.split_at(own.chars().next().map_or(0, char::len_utf8));
                    head.to_uppercase() + &tail.to_lowercase()
                };
                text.split_inclusive(|c: char| !c.is_alphanumeric() && !"_'.".contains(c))
                    .map(word)
                    .collect()
            }
            Operation::Lower => text.to_lowercase(),
            Operation::Upper => text.to_uppercase(),
            Operation::Split { on, with, first, last } => {
                let parts: Vec<_> =
                    text.split(on).filter(|part| !on.is_empty() || !part.is_empty()).collect();
                parts.get(*first..parts.len().saturating_sub(*last)).unwrap_or_default().join(with)
            }
            Operation::PathBase => base_of(text).into(),
        };
    }
}

/// Takes each of `picked` through every transform in turn.
fn rewrite<T: Clone>(
    all: &mut BTreeMap<String, T>,
    picked: Vec<(String, T)>,
    transforms: &[Transform],
    text: fn(&mut T) -> Option<&mut String>,
) {
    for (mut name, mut value) in picked {
        for transform in transforms {
            if !transform.keep {
                all.remove(&name);
            }
            if let Some(text) =
                if transform.side == Side::Name { Some(&mut name) } else { text(&mut value) }
            {
                transform.change(text);
            }
            all.insert(name.clone(), value.clone());
        }
    }
}

pub(super) fn apply(patterns: &Patterns, transforms: &[Transform], event: &mut Event) {
    let mut values = event.values.clone();
    values.retain(|name, value| {
        any(&patterns.value_names, name)
            || value.text().is_some_and(|text| any(&patterns.values, text))
    });
    rewrite(&mut event.values, Vec::from_iter(values), transforms, |value| {
        if let Datum::Text(text) = value { Some(text) } else { None }
    });
    let tags = event
        .tags
        .iter()
        .filter(|(name, value)| any(&patterns.tag_names, name) || any(&patterns.tags, value));
    let tags: Vec<_> = tags.map(|(name, value)| (name.clone(), value.clone())).collect();
    if !tags.is_empty() {
        rewrite(Arc::make_mut(&mut event.tags), tags, transforms, |text| Some(text));
    }
}
