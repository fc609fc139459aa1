//! What the collector and its process for scripts send each other. JSON would lose the values' types.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use farside_api::{Error, Result};
use prost::{Enumeration, Message};

use crate::event::{Event, EventValue};
use crate::gnmi::{Typed, TypedValue};

const MAX_BYTES: usize = 128 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
pub(crate) enum Language {
    JqCondition = 0,
    JqExpression = 1,
    Starlark = 2,
    Template = 3,
}

/// A script's input or output.
#[derive(Default)]
pub(crate) struct Data {
    pub events: Vec<Event>,
    /// From a condition, for each event.
    pub holds: Vec<bool>,
    /// A template's input or output, or what a Starlark script failed with.
    pub text: Vec<u8>,
}

#[derive(Clone, Message)]
pub(super) struct Request {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(enumeration = "Language", tag = "2")]
    pub language: i32,
    /// To compile. Otherwise it has `data`, to run on.
    #[prost(string, optional, tag = "3")]
    pub source: Option<String>,
    #[prost(message, optional, tag = "4")]
    pub data: Option<EncodedData>,
}

#[derive(Message)]
pub(super) struct Response {
    #[prost(string, optional, tag = "1")]
    pub error: Option<String>,
    #[prost(message, optional, tag = "2")]
    pub data: Option<EncodedData>,
    /// This process has not compiled the script.
    #[prost(bool, tag = "3")]
    pub is_unknown: bool,
    #[prost(bool, tag = "4")]
    pub depends_only_on_series: bool,
}

impl Response {
    pub fn into_data(self) -> Result<Data> {
        let data = self.data.unwrap_or_default();
        self.error.map_or_else(|| Ok(data.into()), |error| Err(Error::Permanent(error)))
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct EncodedData {
    #[prost(message, repeated, tag = "1")]
    events: Vec<EncodedEvent>,
    #[prost(bool, repeated, tag = "2")]
    holds: Vec<bool>,
    #[prost(bytes = "vec", tag = "3")]
    text: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct EncodedEvent {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int64, tag = "2")]
    timestamp: i64,
    /// Absent if they are those of the event before.
    #[prost(message, optional, tag = "3")]
    tags: Option<Tags>,
    #[prost(btree_map = "string, message", tag = "4")]
    values: BTreeMap<String, TypedValue>,
    #[prost(string, repeated, tag = "5")]
    deletes: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
struct Tags {
    #[prost(btree_map = "string, string", tag = "1")]
    tags: BTreeMap<String, String>,
}

impl From<&Data> for EncodedData {
    fn from(data: &Data) -> Self {
        let mut last_tags = None;
        let encode = |event: &'_ Event| {
            let is_new =
                last_tags.replace(event.tags.clone()).is_none_or(|last| last != event.tags);
            let value = |(name, value): (&String, &EventValue)| (name.clone(), value.to_typed());
            EncodedEvent {
                name: event.name.to_string(),
                timestamp: event.timestamp,
                tags: is_new.then(|| Tags { tags: (*event.tags).clone() }),
                values: event.values.iter().map(value).collect(),
                deletes: event.deletes.clone(),
            }
        };
        let events = data.events.iter().map(encode).collect();
        Self { events, holds: data.holds.clone(), text: data.text.clone() }
    }
}

impl From<EncodedData> for Data {
    fn from(EncodedData { events, holds, text }: EncodedData) -> Self {
        let mut last_tags = std::sync::Arc::default();
        let decode = |EncodedEvent { name, timestamp, tags, values, deletes }| {
            if let Some(Tags { tags }) = tags {
                last_tags = tags.into();
            }
            let value = |(name, typed): (_, TypedValue)| {
                Some((name, EventValue::from_typed(typed.value?)?))
            };
            let values = values.into_iter().filter_map(value).collect();
            Event { name: name.into(), timestamp, tags: last_tags.clone(), values, deletes }
        };
        Self { events: events.into_iter().map(decode).collect(), holds, text }
    }
}

impl EventValue {
    fn to_typed(&self) -> TypedValue {
        let value = match self {
            Self::Int(number) => Typed::Int(*number),
            Self::Uint(number) => Typed::Uint(*number),
            Self::Float(number) => Typed::Double(*number),
            Self::Float32(number) => Typed::Float(*number),
            Self::Bool(flag) => Typed::Bool(*flag),
            Self::Text(text) => Typed::Text(text.clone()),
            Self::Bytes(bytes) => Typed::Bytes(bytes.clone()),
            Self::Other(json) => Typed::Json(json.to_string().into()),
        };
        TypedValue { value: Some(value) }
    }
}

pub(super) fn write(to: &mut impl Write, message: &impl Message) -> io::Result<()> {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(8 + length);
    bytes.extend((length as u64).to_le_bytes());
    message.encode(&mut bytes)?;
    to.write_all(&bytes)
}

pub(super) fn read<T: Message + Default>(from: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 8];
    from.read_exact(&mut length)?;
    let length = Some(u64::from_le_bytes(length) as usize).filter(|length| *length <= MAX_BYTES);
    let mut bytes = vec![0; length.ok_or(io::ErrorKind::OutOfMemory)?];
    from.read_exact(&mut bytes)?;
    Ok(T::decode(&bytes[..])?)
}
