//! The processor `event-strings`.

use std::collections::BTreeMap;
use std::sync::Arc;

use farside_api::{Result, permanent};
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::pattern::{Selector, pattern};
use super::{Processor, for_each_event_by};
use crate::config::{ConfigKeys, unsupported};
use crate::event::{Event, EventValue, path_base};

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum ApplyOn {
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

struct Transform {
    operation: Operation,
    apply_on: ApplyOn,
    keep: bool,
}

impl Transform {
    fn read(name: &str, keys: &mut ConfigKeys) -> Result<Self> {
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
            _ => return Err(unsupported("this transform")),
        };
        let apply_on: Option<ApplyOn> = keys.take("apply-on")?;
        let apply_on = apply_on.ok_or(permanent!("it needs apply-on: name, or value"))?;
        let keep = keys.take("keep")?;
        Ok(Self { operation, apply_on, keep })
    }

    fn change(&self, text: &mut String) {
        *text = match &self.operation {
            Operation::Replace(old, new) => old.replace_all(text, new).into(),
            Operation::TrimPrefix(prefix) => text.strip_prefix(prefix).unwrap_or(text).into(),
            Operation::TrimSuffix(suffix) => text.strip_suffix(suffix).unwrap_or(text).into(),
            Operation::Title => {
                let word = |text: &str| {
                    let (head, tail) = text.split_at(text.chars().next().map_or(0, char::len_utf8));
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
            Operation::PathBase => path_base(text).into(),
        };
    }
}

/// Takes each of `selected` through every transform in turn.
fn rewrite<T: Clone>(
    all: &mut BTreeMap<String, T>,
    selected: Vec<(String, T)>,
    transforms: &[Transform],
    text: fn(&mut T) -> Option<&mut String>,
) {
    for (mut name, mut value) in selected {
        for transform in transforms {
            if !transform.keep {
                all.remove(&name);
            }
            let is_name = transform.apply_on == ApplyOn::Name;
            if let Some(text) = if is_name { Some(&mut name) } else { text(&mut value) } {
                transform.change(text);
            }
            all.insert(name.clone(), value.clone());
        }
    }
}

pub(super) fn processor(keys: &mut ConfigKeys) -> Result<Processor> {
    let selector = Selector::read(keys)?;
    let entries: Vec<BTreeMap<String, Value>> = keys.take("transforms")?;
    let read =
        |(name, entry): (&String, _)| keys.nested(name, entry, |keys| Transform::read(name, keys));
    let transforms = entries.iter().flatten().map(read).collect::<Result<Vec<_>>>()?;
    let changes_values = selector.may_select_values()
        && transforms.iter().any(|transform| transform.apply_on == ApplyOn::Value);
    let is_by_series = !selector.reads_values() && !changes_values;
    for_each_event_by(is_by_series, move |event| apply(&selector, &transforms, event))
}

fn apply(selector: &Selector, transforms: &[Transform], event: &mut Event) {
    let values = event.values.iter().filter(|(name, value)| selector.selects_value(name, value));
    let values = values.map(|(name, value)| (name.clone(), value.clone())).collect();
    rewrite(&mut event.values, values, transforms, |value| {
        if let EventValue::Text(text) = value { Some(text) } else { None }
    });
    let tags = event.tags.iter().filter(|(name, value)| selector.selects_tag(name, value));
    let tags: Vec<_> = tags.map(|(name, value)| (name.clone(), value.clone())).collect();
    if !tags.is_empty() {
        rewrite(Arc::make_mut(&mut event.tags), tags, transforms, |text| Some(text));
    }
}
