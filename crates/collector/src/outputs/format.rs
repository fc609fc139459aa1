//! Messages as bytes, in gnmic's formats `json`, `event` and `proto`.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use farside_api::{Result, permanent};
use prost::Message as _;
use serde::Serialize;
use serde_json::json;
use serde_json::ser::{PrettyFormatter, Serializer};

use super::transformer::read_template;
use super::{Message, Transformer};
use crate::config::{ConfigKeys, unsupported};
use crate::event::{Event, EventMeta, EventValue};
use crate::gnmi::{Notification, Update};
use crate::script::Script;

/// For one message. Indents and escapes can make it a hundred times what was sent.
const MAX_PRINTED_BYTES: usize = 128 << 20;

#[derive(PartialEq)]
enum FormatKind {
    Json,
    Event,
    Proto,
}

pub(super) struct Format {
    kind: FormatKind,
    split_events: bool,
    pub indent: Option<String>,
    template: Option<Script>,
}

/// A notification in the format `json`. As a [`serde_json::Value`], it would take several times the memory.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct JsonNotification<'a> {
    #[serde(skip_serializing_if = "str::is_empty")]
    source: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    subscription_name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    timestamp: Option<i64>,
    time: Option<jiff::Timestamp>,
    #[serde(skip_serializing_if = "str::is_empty")]
    prefix: String,
    #[serde(skip_serializing_if = "str::is_empty")]
    target: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    updates: Vec<JsonUpdate>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    deletes: Vec<String>,
}

#[derive(Serialize)]
struct JsonUpdate {
    #[serde(rename = "Path")]
    path: String,
    values: BTreeMap<String, Option<EventValue>>,
}

fn notification(meta: &EventMeta, notification: Notification) -> JsonNotification<'_> {
    let update = |Update { path, val }| {
        let path = path.unwrap_or_default();
        let name =
            path.elem.iter().map(|element| element.name.as_str()).collect::<Vec<_>>().join("/");
        let values =
            [(name, val.and_then(|typed| EventValue::from_typed_as_sent(typed.value?)))].into();
        JsonUpdate { path: path.to_string(), values }
    };
    let prefix = notification.prefix.unwrap_or_default();
    JsonNotification {
        deletes: notification.delete.iter().map(ToString::to_string).collect(),
        prefix: prefix.to_string(),
        source: &meta.source,
        subscription_name: &meta.subscription,
        target: prefix.target,
        time: jiff::Timestamp::from_nanosecond(notification.timestamp.into()).ok(),
        timestamp: Some(notification.timestamp).filter(|time| *time != 0),
        updates: notification.update.into_iter().map(update).collect(),
    }
}

impl Format {
    pub fn read(keys: &mut ConfigKeys, default: &str) -> Result<Self> {
        let kind = match keys.text("format", default)?.as_str() {
            "json" => FormatKind::Json,
            "event" => FormatKind::Event,
            "proto" => FormatKind::Proto,
            other => return Err(unsupported(&format!("the format {other:?}"))),
        };
        Ok(Self { kind, split_events: keys.take("split-events")?, indent: None, template: None })
    }

    pub fn with_template(self, keys: &mut ConfigKeys) -> Result<Self> {
        let template = read_template(keys, "msg-template")?;
        if template.is_some() && self.kind == FormatKind::Proto {
            return Err(permanent!("msg-template: it needs the format json or event"));
        }
        Ok(Self { template, ..self })
    }

    /// `None` once `budget` is spent.
    fn print(&self, value: &impl Serialize, budget: &mut usize) -> Option<Bytes> {
        let mut page = LimitedWriter { bytes: Vec::with_capacity(256), budget };
        let printed = match &self.indent {
            Some(indent) => value.serialize(&mut Serializer::with_formatter(
                &mut page,
                PrettyFormatter::with_indent(indent.as_bytes()),
            )),
            None => serde_json::to_writer(&mut page, value),
        };
        printed.ok().map(|()| page.bytes.into())
    }

    /// Each with how many values it holds. As in gnmic, processors see only events.
    pub fn frames(&self, message: &Message, transformer: &Transformer) -> Vec<(Bytes, usize)> {
        let budget = &mut { MAX_PRINTED_BYTES };
        let mut frames = Vec::new();
        let mut add = |printed: Option<Bytes>, count: usize| match (printed, &self.template) {
            (None, _) => transformer.metrics.count_lost(count as u64),
            (Some(printed), None) => frames.push((printed, count)),
            (Some(printed), Some(template)) => match template.render(printed.into()) {
                Ok(rendered) => frames.push((rendered.into(), count)),
                Err(cause) => transformer.metrics.record(Some((count as u64, cause))),
            },
        };
        match message {
            Message::Gnmi(meta, bytes) if self.kind != FormatKind::Event => {
                let Some(response) = transformer.response(meta, bytes) else { return Vec::new() };
                let update = response.update.as_ref();
                let count = update.map_or(0, |update| update.update.len() + update.delete.len());
                let printed = match self.kind {
                    FormatKind::Proto if transformer.changes_responses() => {
                        Some(response.encode_to_vec().into())
                    }
                    FormatKind::Proto => Some(bytes.clone()),
                    _ if response.sync_response => {
                        self.print(&json!({"sync-response": true}), budget)
                    }
                    _ => response
                        .update
                        .and_then(|update| self.print(&notification(meta, update), budget)),
                };
                add(printed, count);
            }
            _ => match &transformer.events(message)[..] {
                [] => {}
                events if self.split_events => {
                    // A message that is too large to print is lost whole.
                    let printed = events.iter().map(|event| self.print(event, budget));
                    let mut printed = printed.collect::<Option<Vec<_>>>().into_iter().flatten();
                    events.chunks(1).for_each(|one| add(printed.next(), Event::count_values(one)));
                }
                events => add(self.print(&events, budget), Event::count_values(events)),
            },
        }
        frames
    }
}

struct LimitedWriter<'a> {
    bytes: Vec<u8>,
    budget: &'a mut usize,
}

impl io::Write for LimitedWriter<'_> {
    fn write(&mut self, chunk: &[u8]) -> io::Result<usize> {
        *self.budget = self.budget.checked_sub(chunk.len()).ok_or(io::ErrorKind::StorageFull)?;
        self.bytes.write(chunk)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
