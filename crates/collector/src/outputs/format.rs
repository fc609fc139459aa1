//! Messages as bytes, in gnmic's formats `json`, `event` and `proto`.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use prost::Message as _;
use serde::Serialize;
use serde_json::json;
use serde_json::ser::{PrettyFormatter, Serializer};

use super::{Message, Shaper};
use crate::event::{Datum, Origin};
use crate::gnmi::{Notification, Update};
use crate::settings::{Keys, lacks};

/// For one message. Indents and escapes can make it a hundred times what was sent.
const MAX_PRINTED_BYTES: usize = 128 << 20;

#[derive(PartialEq)]
enum Form {
    Json,
    Event,
    Proto,
}

pub(super) struct Format {
    form: Form,
    splits: bool,
    pub indent: Option<String>,
}

/// A notification in the format `json`. As a [`serde_json::Value`], it would take several times the memory.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct Printed<'a> {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    deletes: Vec<String>,
    #[serde(skip_serializing_if = "str::is_empty")]
    prefix: String,
    #[serde(skip_serializing_if = "str::is_empty")]
    source: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    subscription_name: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    target: String,
    time: Option<jiff::Timestamp>,
    timestamp: i64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    updates: Vec<PrintedUpdate>,
}

#[derive(Serialize)]
struct PrintedUpdate {
    #[serde(rename = "Path")]
    path: String,
    values: BTreeMap<String, Option<Datum>>,
}

fn notification(origin: &Origin, own: Notification) -> Printed<'_> {
    let update = |Update { path, val }| {
        let path = path.unwrap_or_default();
        let name = path.elem.iter().map(|own| own.name.as_str()).collect::<Vec<_>>().join("/");
        let values = [(name, val.and_then(|own| Datum::of(own.value?)))].into();
        PrintedUpdate { path: path.to_string(), values }
    };
    let prefix = own.prefix.unwrap_or_default();
    Printed {
        deletes: own.delete.iter().map(ToString::to_string).collect(),
        prefix: prefix.to_string(),
        source: &origin.source,
        subscription_name: &origin.subscription,
        target: prefix.target,
        time: jiff::Timestamp::from_nanosecond(own.timestamp.into()).ok(),
        timestamp: own.timestamp,
        updates: own.update.into_iter().map(update).collect(),
    }
}

impl Format {
    pub fn read(keys: &mut Keys, usual: &str) -> Result<Self, String> {
        let form = match keys.text("format", usual)?.as_str() {
            "json" => Form::Json,
            "event" => Form::Event,
            "proto" => Form::Proto,
            other => return Err(lacks(&format!("the format {other:?}"))),
        };
        Ok(Self { form, splits: keys.take("split-events")?, indent: None })
    }

    /// `None` once `room` is spent.
    fn print(&self, value: &impl Serialize, room: &mut usize) -> Option<Bytes> {
        let mut page = Page { bytes: Vec::new(), room };
        let printed = match &self.indent {
            Some(indent) => value.serialize(&mut Serializer::with_formatter(
                &mut page,
                PrettyFormatter::with_indent(indent.as_bytes()),
            )),
            None => serde_json::to_writer(&mut page, value),
        };
        printed.ok().map(|()| page.bytes.into())
    }

    /// With how many values they hold. As in gnmic, processors see only events.
    pub fn frames(&self, message: &Message, shaper: &Shaper) -> (Vec<Bytes>, usize) {
        let room = &mut { MAX_PRINTED_BYTES };
        let (frames, count) = match message {
            Message::Gnmi(origin, bytes) if self.form != Form::Event => {
                let Some(response) = shaper.response(origin, bytes) else { return (Vec::new(), 0) };
                let count =
                    response.update.as_ref().map_or(0, |own| own.update.len() + own.delete.len());
                let frame = match self.form {
                    Form::Proto if shaper.changes_responses() => {
                        Some(response.encode_to_vec().into())
                    }
                    Form::Proto => Some(bytes.clone()),
                    _ if response.sync_response => {
                        self.print(&json!({"sync-response": true}), room)
                    }
                    _ => {
                        response.update.and_then(|own| self.print(&notification(origin, own), room))
                    }
                };
                (frame.map(|own| vec![own]), count)
            }
            _ => {
                let events = shaper.events(message);
                let frames = if self.splits || events.is_empty() {
                    events.iter().map(|own| self.print(own, room)).collect()
                } else {
                    self.print(&events, room).map(|own| vec![own])
                };
                (frames, events.iter().map(|own| own.values.len() + own.deletes.len()).sum())
            }
        };
        frames.map(|all| (all, count)).unwrap_or_else(|| {
            shaper.lose(count as u64);
            (Vec::new(), 0)
        })
    }
}

struct Page<'a> {
    bytes: Vec<u8>,
    room: &'a mut usize,
}

impl io::Write for Page<'_> {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        *self.room = self.room.checked_sub(piece.len()).ok_or(io::ErrorKind::StorageFull)?;
        self.bytes.write(piece)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
