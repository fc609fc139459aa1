//! gnmic's event format.

mod flatten;
mod go_text;
mod notification;

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::gnmic::Labels;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

pub(crate) use self::notification::{EventMeta, SUBSCRIPTION_TARGET};
use crate::gnmi::{Decimal, Typed, TypedValue, json_bytes, json_fits};

/// For one notification's events. Each repeats its prefix, so a small message could make gigabytes.
const MAX_EVENTS_BYTES: usize = 256 << 20;
/// About what a value or a tag takes, besides its text.
const ENTRY_BYTES: usize = 128;
/// Outputs escape and copy a name or a tag, and repeat the tags for each value.
const COPIES_OF_TEXT: usize = 4;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Event {
    #[serde(skip_serializing_if = "str::is_empty")]
    pub name: Arc<str>,
    #[serde(skip_serializing_if = "is_zero")]
    pub timestamp: i64,
    /// Neighbours share them.
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub tags: Arc<Labels>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<String, EventValue>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deletes: Vec<String>,
}

impl Event {
    /// A list of them, or one. `None` if this is neither, or would take too much memory.
    pub fn read_all(json: &[u8]) -> Option<Vec<Self>> {
        // Half, as an output works on a copy.
        json_fits(json, MAX_EVENTS_BYTES / 2).then_some(())?;
        let all: Vec<Self> = serde_json::from_slice(json)
            .or_else(|_| serde_json::from_slice(json).map(|one| vec![one]))
            .ok()?;
        (all.iter().map(Self::estimated_bytes).sum::<usize>() <= MAX_EVENTS_BYTES).then_some(all)
    }

    pub fn count_values(events: &[Self]) -> usize {
        events.iter().map(|event| event.values.len() + event.deletes.len()).sum()
    }

    /// About the bytes that it takes, with what an output makes of it.
    pub fn estimated_bytes(&self) -> usize {
        let repeated = self.name.len() + text_bytes(&self.tags);
        let names = self.values.keys().chain(&self.deletes);
        names.map(|name| estimate_bytes(1, name.len() + repeated)).sum::<usize>()
            + estimate_bytes(4 + self.tags.len(), repeated)
            + self.values.values().map(EventValue::estimated_bytes).sum::<usize>()
    }
}

fn estimate_bytes(entries: usize, text_bytes: usize) -> usize {
    entries * ENTRY_BYTES + text_bytes * COPIES_OF_TEXT
}

/// The last element of a path, as Go's `path.Base` gives it.
pub(crate) fn path_base(path: &str) -> &str {
    match path.trim_end_matches('/').rsplit('/').next() {
        _ if path.is_empty() => ".",
        None | Some("") => "/",
        Some(base) => base,
    }
}

/// An address without its port.
pub(crate) fn host_of(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

fn text_bytes(tags: &Labels) -> usize {
    tags.iter().map(|(key, value)| key.len() + value.len()).sum()
}

fn is_zero(number: &i64) -> bool {
    *number == 0
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub(crate) enum EventValue {
    Int(i64),
    Uint(u64),
    Float(f64),
    /// Kept apart, as it is printed with fewer digits.
    Float32(f32),
    Bool(bool),
    Text(String),
    Bytes(Vec<u8>),
    Other(Box<Value>),
}

impl From<Value> for EventValue {
    /// Every number in JSON is a float to gnmic, and databases hold its fields as such.
    fn from(value: Value) -> Self {
        match value {
            Value::Bool(flag) => Self::Bool(flag),
            Value::Number(number) => Self::Float(number.as_f64().unwrap_or_default()),
            Value::String(text) => Self::Text(text),
            other => Self::Other(other.into()),
        }
    }
}

fn is_whole(number: f64) -> bool {
    number.fract() == 0.0 && number.abs() < 9e18
}

/// Go prints a whole float with no point.
struct GoJson<'a>(&'a Value);

impl Serialize for GoJson<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Array(items) => to.collect_seq(items.iter().map(Self)),
            Value::Object(fields) => {
                to.collect_map(fields.iter().map(|(key, value)| (key, Self(value))))
            }
            Value::Number(number) if number.is_f64() => {
                EventValue::from(self.0.clone()).serialize(to)
            }
            other => other.serialize(to),
        }
    }
}

impl Serialize for EventValue {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Int(number) => to.serialize_i64(*number),
            Self::Uint(number) => to.serialize_u64(*number),
            Self::Float(number) if is_whole(*number) => to.serialize_i64(*number as i64),
            Self::Float(number) => to.serialize_f64(*number),
            Self::Float32(number) if number.fract() == 0.0 => {
                Self::Float(number.to_string().parse().unwrap_or_default()).serialize(to)
            }
            Self::Float32(number) => to.serialize_f32(*number),
            Self::Bool(flag) => to.serialize_bool(*flag),
            Self::Text(text) => to.serialize_str(text),
            Self::Bytes(bytes) => to.serialize_str(&BASE64_STANDARD.encode(bytes)),
            Self::Other(value) => GoJson(value).serialize(to),
        }
    }
}

impl EventValue {
    /// With JSON left whole. `None` if that does not parse.
    pub fn from_typed(value: Typed) -> Option<Self> {
        Some(match value {
            Typed::Text(text) | Typed::Ascii(text) => Self::Text(text),
            Typed::Int(number) => Self::Int(number),
            Typed::Uint(number) => Self::Uint(number),
            Typed::Bool(flag) => Self::Bool(flag),
            Typed::Bytes(bytes) | Typed::Any(bytes) | Typed::Proto(bytes) => Self::Bytes(bytes),
            Typed::Float(number) => Self::Float32(number),
            Typed::Double(number) => Self::Float(number),
            Typed::Decimal(decimal) => {
                Self::Float(decimal.digits as f64 / 10f64.powf(decimal.precision.into()))
            }
            Typed::List(list) => {
                let values = list.element.into_iter().map(|element| element.value);
                let items: Vec<_> = values.map(|value| Self::from_typed_as_sent(value?)).collect();
                Self::Other(json!(items).into())
            }
            Typed::Json(text) | Typed::JsonIetf(text) => {
                serde_json::from_slice::<Value>(&text).ok()?.into()
            }
        })
    }

    /// As in the format `json`, where a decimal and a list keep the shapes of Go's types for them.
    pub fn from_typed_as_sent(value: Typed) -> Option<Self> {
        let shape = match value {
            Typed::Decimal(Decimal { digits, precision }) => {
                let fields = [("digits", digits), ("precision", precision.into())];
                fields.into_iter().filter(|(_, number)| *number != 0).collect()
            }
            Typed::List(list) if list.element.is_empty() => json!({}),
            Typed::List(list) => {
                let element = |element: TypedValue| {
                    let field =
                        |value: Typed| json!({value.go_field(): Self::from_typed_as_sent(value)});
                    json!({"Value": element.value.map(field)})
                };
                json!({"element": Vec::from_iter(list.element.into_iter().map(element))})
            }
            other => return Self::from_typed(other),
        };
        Some(Self::Other(shape.into()))
    }

    fn estimated_bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Other(value) => json_bytes(value),
            Self::Int(_) | Self::Uint(_) | Self::Float(_) | Self::Float32(_) | Self::Bool(_) => 0,
        }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn integer(&self) -> Option<i128> {
        match self {
            Self::Int(number) => Some(i128::from(*number)),
            Self::Uint(number) => Some(i128::from(*number)),
            Self::Float(_) | Self::Float32(_) => {
                self.number().filter(|number| number.is_finite()).map(|number| number as i128)
            }
            Self::Text(text) => text.parse().ok(),
            _ => None,
        }
    }

    /// As Prometheus gets it.
    pub fn number(&self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(*number as f64),
            Self::Uint(number) => Some(*number as f64),
            Self::Float(number) => Some(*number),
            Self::Float32(number) => Some((*number).into()),
            Self::Bool(flag) => Some(f64::from(*flag)),
            Self::Text(text) => go_text::parse_float(text),
            Self::Bytes(_) | Self::Other(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_events_are_read_unless_they_take_too_much_memory() {
        let tags = json!({"source": "r1", "subscription-name": "sub", "interface_name": "e1"});
        let typical = json!({"name": "sub", "timestamp": 7, "tags": tags, "values": {"/a/b": 1}});
        let values = Value::from_iter((0..1000).map(|index| (index.to_string(), 1)));
        let long = "a".repeat(100_000);
        for (message, count) in [
            (typical.clone(), Some(1)),
            (json!(vec![typical; 40_000]), Some(40_000)),
            (json!(vec![json!({}); 200_000]), None),
            (json!({"tags": {"a": long}, "values": values}), None),
            (json!({"tags": {"a": long}, "deletes": vec![""; 1000]}), None),
            (json!({"name": long, "values": values}), None),
            (json!("text"), None),
        ] {
            let read = Event::read_all(message.to_string().as_bytes());
            assert_eq!(read.map(|all| all.len()), count);
        }
    }
}
