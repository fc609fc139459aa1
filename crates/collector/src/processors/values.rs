//! The processors that convert values.

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::{Result, permanent};
use serde::Deserialize;

use super::pattern::{Patterns, pattern};
use super::{Condition, Processor, for_each_event};
use crate::config::ConfigKeys;
use crate::event::{Event, EventValue};

type Rename = Box<dyn Fn(&str) -> String>;

/// Changes the values under `value-names`. One that does not convert stays as it is.
pub(super) struct Converter {
    names: Patterns,
    /// The name for a converted value, if that is another.
    pub rename: Option<Rename>,
    /// The value stays under its old name too.
    pub keep: bool,
}

impl Converter {
    pub fn read(keys: &mut ConfigKeys) -> Result<Self> {
        Ok(Self { names: Patterns::read(keys, "value-names")?, rename: None, keep: false })
    }

    pub fn apply(&self, event: &mut Event, convert: impl Fn(&EventValue) -> Option<EventValue>) {
        let mut renamed = Vec::new();
        event.values.retain(|name, value| {
            let Some(new) = self.names.matches_name(name).then(|| convert(value)).flatten() else {
                return true;
            };
            match &self.rename {
                Some(rename) => renamed.push((rename(name), new)),
                None => *value = new,
            }
            self.keep || self.rename.is_none()
        });
        event.values.extend(renamed);
    }

    pub fn into_processor(
        self,
        convert: impl Fn(&EventValue) -> Option<EventValue> + 'static,
    ) -> Result<Processor> {
        for_each_event(move |event| self.apply(event, &convert))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Type {
    Int,
    Uint,
    Float,
    String,
}

pub(super) fn to_type(value: &EventValue, to: Type) -> Option<EventValue> {
    Some(match (to, value) {
        (Type::Int, _) => EventValue::Int(value.integer()?.try_into().ok()?),
        (Type::Uint, _) => EventValue::Uint(value.integer()?.max(0).try_into().ok()?),
        (Type::Float, EventValue::Bytes(bytes)) => {
            let single = bytes[..].try_into().map(|bytes| f32::from_be_bytes(bytes).into());
            EventValue::Float(single.or(bytes[..].try_into().map(f64::from_be_bytes)).ok()?)
        }
        (Type::Float, EventValue::Bool(_) | EventValue::Float32(_)) => return None,
        (Type::Float, _) => EventValue::Float(value.number()?),
        (Type::String, EventValue::Float(number)) => EventValue::Text(number.to_string()),
        (Type::String, EventValue::Bool(flag)) => EventValue::Text(flag.to_string()),
        (Type::String, EventValue::Text(_) | EventValue::Float32(_)) => return None,
        (Type::String, _) => EventValue::Text(value.integer()?.to_string()),
    })
}

pub(super) fn convert(keys: &mut ConfigKeys) -> Result<Processor> {
    let to = keys.take::<Option<Type>>("type")?.ok_or(permanent!("it needs a type"))?;
    Converter::read(keys)?.into_processor(move |value| to_type(value, to))
}

/// How many bits a unit has. As in gnmic, a KB is 1,024 bytes, and a kb is 1,000 bits.
fn bits_in(unit: &str) -> Option<f64> {
    let (prefix, base, bits) = match unit {
        _ if unit.ends_with('B') => {
            (unit.strip_suffix("iB").or(unit.strip_suffix('B'))?.to_owned(), 1024f64, 8.0)
        }
        _ => (unit.strip_suffix('b')?.to_uppercase(), 1000.0, 1.0),
    };
    let power =
        ["", "K", "M", "G", "T", "P", "E", "Z", "Y"].iter().position(|known| *known == prefix)?;
    Some(bits * base.powi(power as i32))
}

pub(super) fn convert_data(keys: &mut ConfigKeys) -> Result<Processor> {
    let mut unit = |key| {
        let name = keys.text(key, "B")?;
        let unknown = || permanent!("{key}: it must be a unit such as b, kb, B, KB or KiB");
        bits_in(&name).map(|bits| (name, bits)).ok_or_else(unknown)
    };
    let (_, from) = unit("from")?;
    let (suffix, to) = unit("to")?;
    let mut converter = Converter { keep: keys.take("keep")?, ..Converter::read(keys)? };
    let old = keys.text("old", "")?;
    let new = keys.text("new", "")?;
    if !old.is_empty() {
        let old = pattern(&old).map_err(|error| error.context("old"))?;
        converter.rename = Some(Box::new(move |name| old.replace_all(name, &new).into()));
    } else if converter.keep {
        converter.rename = Some(Box::new(move |name| format!("{name}_{suffix}")));
    }
    converter.into_processor(move |value| {
        let bits = match value {
            EventValue::Bool(_) => return None,
            EventValue::Text(text) if text.ends_with(['b', 'B']) => {
                let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
                number.trim_end().parse::<f64>().ok()? * bits_in(unit)?
            }
            _ => value.number()? * from,
        };
        Some(EventValue::Float(bits / to))
    })
}

/// Four bytes, or those in base64, as OpenConfig's type `ieeefloat32` comes.
pub(super) fn ieee_float32(keys: &mut ConfigKeys) -> Result<Processor> {
    let condition = Condition::read(keys)?;
    let converter = Converter::read(keys)?;
    let decode = |value: &EventValue| {
        let bytes = match value {
            EventValue::Bytes(bytes) => bytes.clone(),
            _ => BASE64_STANDARD.decode(value.text()?).ok()?,
        };
        Some(EventValue::Float32(f32::from_be_bytes(*bytes.first_chunk()?)))
    };
    Ok(condition.unwrap_or_default().into_processor(move |event, holds| {
        if holds {
            converter.apply(event, decode);
        }
        true
    }))
}
