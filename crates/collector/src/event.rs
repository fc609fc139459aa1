//! gnmic's event format, and how a notification becomes events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::gnmic::Labels;
use prost::Message;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

use crate::gnmi::{Notification, Path, Typed, json_fits, parsed_weight};

const MAX_PATH_BYTES: usize = 4096;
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
    pub values: BTreeMap<String, Datum>,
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
        (all.iter().map(Self::weight).sum::<usize>() <= MAX_EVENTS_BYTES).then_some(all)
    }

    /// About the bytes that it takes, with what an output makes of it.
    pub fn weight(&self) -> usize {
        let repeated = self.name.len() + text_bytes(&self.tags);
        let names = self.values.keys().chain(&self.deletes);
        names.map(|name| weight(1, name.len() + repeated)).sum::<usize>()
            + weight(4 + self.tags.len(), repeated)
            + self.values.values().map(Datum::weight).sum::<usize>()
    }
}

fn weight(entries: usize, text_bytes: usize) -> usize {
    entries * ENTRY_BYTES + text_bytes * COPIES_OF_TEXT
}

fn is_zero(number: &i64) -> bool {
    *number == 0
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub(crate) enum Datum {
    Int(i64),
    Uint(u64),
    Float(f64),
    Bool(bool),
    Text(String),
    Bytes(Vec<u8>),
    Other(Box<Value>),
}

impl From<Value> for Datum {
    /// Every number in JSON is a float to gnmic, and databases hold its fields as such.
    fn from(value: Value) -> Self {
        match value {
            Value::Bool(truth) => Self::Bool(truth),
            Value::Number(number) => Self::Float(number.as_f64().unwrap_or_default()),
            Value::String(text) => Self::Text(text),
            other => Self::Other(other.into()),
        }
    }
}

impl Serialize for Datum {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Int(number) => to.serialize_i64(*number),
            Self::Uint(number) => to.serialize_u64(*number),
            Self::Float(number) if number.fract() == 0.0 && number.abs() < 9e18 => {
                to.serialize_i64(*number as i64)
            }
            Self::Float(number) => to.serialize_f64(*number),
            Self::Bool(truth) => to.serialize_bool(*truth),
            Self::Text(text) => to.serialize_str(text),
            Self::Bytes(bytes) => to.serialize_str(&BASE64_STANDARD.encode(bytes)),
            Self::Other(value) => value.serialize(to),
        }
    }
}

impl Datum {
    /// With JSON left whole. `None` if that does not parse.
    pub fn of(value: Typed) -> Option<Self> {
        Some(match value {
            Typed::Text(text) | Typed::Ascii(text) => Self::Text(text),
            Typed::Int(number) => Self::Int(number),
            Typed::Uint(number) => Self::Uint(number),
            Typed::Bool(truth) => Self::Bool(truth),
            Typed::Bytes(bytes) | Typed::Any(bytes) | Typed::Proto(bytes) => Self::Bytes(bytes),
            Typed::Float(number) => Self::Float(number.into()),
            Typed::Double(number) => Self::Float(number),
            Typed::Decimal(own) => {
                Self::Float(own.digits as f64 / 10f64.powf(own.precision.into()))
            }
            Typed::List(list) => {
                let items: Vec<_> =
                    list.element.into_iter().map(|own| own.value.and_then(Self::of)).collect();
                Self::Other(serde_json::json!(items).into())
            }
            Typed::Json(text) | Typed::JsonIetf(text) => {
                serde_json::from_slice::<Value>(&text).ok()?.into()
            }
        })
    }

    fn weight(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Other(value) => parsed_weight(value),
            Self::Int(_) | Self::Uint(_) | Self::Float(_) | Self::Bool(_) => 0,
        }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// As Prometheus gets it.
    pub fn number(&self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(*number as f64),
            Self::Uint(number) => Some(*number as f64),
            Self::Float(number) => Some(*number),
            Self::Bool(truth) => Some(f64::from(*truth)),
            Self::Text(text) => text.parse().ok(),
            Self::Bytes(_) | Self::Other(_) => None,
        }
    }
}

/// Where some messages come from.
#[derive(Debug, Default)]
pub(crate) struct Origin {
    pub source: String,
    pub subscription: Arc<str>,
    pub tags: Labels,
    pub received: AtomicU64,
}

/// RFC 7951 writes a leaf that is merely present as `[null]`.
fn is_presence(value: &Value) -> bool {
    value.is_null() || matches!(value.as_array().map(Vec::as_slice), Some([Value::Null]))
}

fn flatten(name: String, value: Value, event: &mut Event, room: &Room) {
    match value {
        _ if !room.take(1, name.len() + text_bytes(&event.tags)) => {}
        _ if is_presence(&value) => drop(event.values.insert(name, Datum::Bool(true))),
        Value::Object(fields) => fields
            .into_iter()
            .take_while(|_| !room.is_spent())
            .for_each(|(key, own)| flatten([&name, "/", &key].concat(), own, event, room)),
        Value::Array(items) => items
            .into_iter()
            .take_while(|_| !room.is_spent())
            .enumerate()
            .for_each(|(at, own)| flatten(format!("{name}.{at}"), own, event, room)),
        leaf => drop(event.values.insert(name, leaf.into())),
    }
}

fn text_bytes(tags: &Labels) -> usize {
    tags.iter().map(|(key, value)| key.len() + value.len()).sum()
}

/// The bytes that a notification's events may yet take.
struct Room(std::cell::Cell<usize>);

impl Room {
    fn take(&self, entries: usize, text_bytes: usize) -> bool {
        self.0.update(|left| left.saturating_sub(weight(entries, text_bytes)));
        !self.is_spent()
    }

    fn is_spent(&self) -> bool {
        self.0.get() == 0
    }
}

fn is_short(path: &Option<Path>) -> bool {
    path.as_ref().is_none_or(|own| own.encoded_len() <= MAX_PATH_BYTES)
}

/// Writes a path with no keys after `name`, and gives those keys as tags.
fn split(path: Option<Path>, name: &mut String) -> Labels {
    let (Path { origin, elem, target }, mut tags, start) =
        (path.unwrap_or_default(), Labels::new(), name.len());
    if !origin.is_empty() {
        name.extend([&origin, ":"]);
    }
    for element in elem {
        if !element.name.is_empty() {
            // What comes before ends in a slash already.
            name.extend([if start > 0 && name.len() == start { "" } else { "/" }, &element.name]);
        }
        for (key, value) in element.key {
            let owner = element.name.rsplit(':').next().filter(|_| !element.name.is_empty());
            tags.insert(owner.map(|owner| [owner, "_", &key].concat()).unwrap_or(key), value);
        }
    }
    if !target.is_empty() {
        tags.insert("target".into(), target);
    }
    tags
}

impl Origin {
    fn add_tags(&self, mut tags: Labels) -> Arc<Labels> {
        let own = [("source", self.source.as_str()), ("subscription-name", &self.subscription)];
        let own = own
            .into_iter()
            .filter(|(key, value)| !value.is_empty() && !self.tags.contains_key(*key));
        for (key, value) in
            own.chain(self.tags.iter().map(|(key, value)| (key.as_str(), value.as_str())))
        {
            tags.insert(
                if tags.contains_key(key) { format!("meta_{key}") } else { key.into() },
                value.into(),
            );
        }
        tags.into()
    }

    /// One for each update and each delete. Also gives how many were left out, as too large or not JSON.
    pub fn events(
        &self,
        Notification { timestamp, prefix, update, delete, .. }: Notification,
    ) -> (Vec<Event>, u64) {
        let (count, room) = (update.len() + delete.len(), Room(MAX_EVENTS_BYTES.into()));
        if !is_short(&prefix) {
            return (Vec::new(), count as u64);
        }
        let mut stem = String::with_capacity(64);
        let shared = split(prefix, &mut stem);
        stem.truncate(stem.trim_end_matches('/').len());
        stem.push('/');
        let mut last: Option<(Labels, Arc<Labels>)> = None;
        let mut start = |path: Option<Path>| {
            if !is_short(&path) || room.is_spent() {
                return None;
            }
            let mut name = String::with_capacity(stem.len() + 48);
            name.push_str(&stem);
            let own = split(path, &mut name);
            let tags = match &last {
                Some((known, tags)) if *known == own => tags.clone(),
                _ => {
                    let (mut all, mut is_named) = (shared.clone(), false);
                    for (key, value) in &own {
                        let clashes = shared.get(key).is_some_and(|other| other != value);
                        all.insert(
                            if clashes { format!("{name}_{key}") } else { key.clone() },
                            value.clone(),
                        );
                        is_named |= clashes;
                    }
                    let tags = self.add_tags(all);
                    room.take(tags.len(), 0);
                    last = (!is_named).then(|| (own, tags.clone()));
                    tags
                }
            };
            room.take(4, name.len() + text_bytes(&tags)).then_some(())?;
            Some((
                name,
                Event {
                    name: self.subscription.clone(),
                    timestamp,
                    tags,
                    values: BTreeMap::new(),
                    deletes: Vec::new(),
                },
            ))
        };
        let mut events = Vec::with_capacity(count.min(4096));
        for update in update {
            let Some((name, mut event)) = start(update.path) else { continue };
            let is_empty = |value: &Typed| matches!(value, Typed::Json(text) | Typed::JsonIetf(text) if text.trim_ascii().is_empty());
            match update
                .val
                .and_then(|own| own.value)
                .filter(|value| !is_empty(value))
                .map(Datum::of)
            {
                None => {}
                Some(None) => continue,
                Some(Some(Datum::Other(value))) if value.is_object() || is_presence(&value) => {
                    flatten(name, *value, &mut event, &room)
                }
                Some(Some(datum)) => drop(event.values.insert(name, datum)),
            }
            events.extend((!room.is_spent()).then_some(event));
        }
        for (name, event) in delete.into_iter().filter_map(|path| start(Some(path))) {
            events.push(Event { deletes: vec![name], ..event });
        }
        let unread = (count - events.len()) as u64;
        (events, unread)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gnmi::{Decimal, LeafList, TypedValue, Update};
    use serde_json::json;

    fn events(prefix: &str, path: &str, value: Typed) -> Value {
        let origin =
            Origin { source: "r1".into(), subscription: "sub".into(), ..Origin::default() };
        let update =
            vec![Update { path: path.parse().ok(), val: Some(TypedValue { value: Some(value) }) }];
        json!(
            origin
                .events(Notification {
                    timestamp: 7,
                    prefix: prefix.parse().ok(),
                    update,
                    ..Notification::default()
                })
                .0
        )
    }

    #[test]
    fn a_small_message_makes_no_endless_events() {
        let long = |bytes| format!("/{}", "a".repeat(bytes));
        assert_eq!(events(&long(5000), "/b", Typed::Uint(1)), json!([]));
        assert_eq!(events("/b", &long(5000), Typed::Uint(1)), json!([]));
        let wide = json!({long(1 << 20): vec![0; 100_000]}).to_string();
        assert_eq!(events("", "/b", Typed::Json(wide.into())), json!([]));
        let tagged = format!("/a[k={}]", long(4000));
        let values = json!({"a": vec![0; 100_000]}).to_string();
        assert_eq!(events(&tagged, "/b", Typed::Json(values.into())), json!([]));
        for prefix in [long(4000), tagged] {
            let many = Notification {
                prefix: prefix.parse().ok(),
                delete: vec![Path::default(); 100_000],
                ..Notification::default()
            };
            let (kept, lost) = Origin::default().events(many);
            assert!(lost > 0 && kept.len() as u64 + lost == 100_000);
        }
    }

    #[test]
    fn events_in_json_are_read_unless_they_would_swell() {
        let tags = json!({"source": "r1", "subscription-name": "sub", "interface_name": "e1"});
        let usual = json!({"name": "sub", "timestamp": 7, "tags": tags, "values": {"/a/b": 1}});
        let values = Value::from_iter((0..1000).map(|at| (at.to_string(), 1)));
        let long = "a".repeat(100_000);
        for (message, count) in [
            (usual.clone(), Some(1)),
            (json!(vec![usual; 40_000]), Some(40_000)),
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

    #[test]
    fn paths_become_names_and_tags() {
        let own = json!({"source": "r1", "subscription-name": "sub"});
        for (prefix, path, name, mut tags) in [
            ("", "/a/b", "/a/b", json!({})),
            ("/m:if[name=e1]", "state/up", "/m:if/state/up", json!({"if_name": "e1"})),
            ("oc:/a", "b[x=1][y=2]", "oc:/a/b", json!({"b_x": "1", "b_y": "2"})),
            ("", "oc:/a", "/oc:/a", json!({})),
            ("/a[k=1]", "a[k=2]/v", "/a/a/v", json!({"a_k": "1", "/a/a/v_a_k": "2"})),
            ("/a", "", "/a/", json!({})),
        ] {
            tags.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
            let expected =
                json!([{"name": "sub", "timestamp": 7, "tags": tags, "values": {name: 1}}]);
            assert_eq!(events(prefix, path, Typed::Uint(1)), expected);
        }
    }

    #[test]
    fn every_type_of_value_is_read() {
        let list = LeafList { element: vec![TypedValue { value: Some(Typed::Int(-1)) }] };
        for (value, expected) in [
            (Typed::Uint(u64::MAX), json!({"/v": u64::MAX})),
            (Typed::Decimal(Decimal { digits: 1234, precision: 2 }), json!({"/v": 12.34})),
            (Typed::Bytes(vec![1, 2]), json!({"/v": "AQI="})),
            (Typed::List(list), json!({"/v": [-1]})),
            (Typed::Json(b"5".into()), json!({"/v": 5})),
            (Typed::JsonIetf(b"[null]".into()), json!({"/v": true})),
            (
                Typed::JsonIetf(br#"{"m:a": {"b": "9"}, "l": [{"k": 1.5}], "e": [null]}"#.into()),
                json!({"/v/m:a/b": "9", "/v/l.0/k": 1.5, "/v/e": true}),
            ),
            (Typed::Json(b"{".into()), Value::Null),
        ] {
            assert_eq!(events("", "v", value)[0]["values"], expected);
        }
        let empty = events("", "v[k=1]", Typed::JsonIetf(Default::default()));
        assert_eq!((&empty[0]["tags"]["v_k"], &empty[0]["values"]), (&json!("1"), &Value::Null));
    }
}
