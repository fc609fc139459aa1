//! How a gNMI notification becomes events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use farside_api::gnmic::Labels;
use prost::Message;
use serde_json::Value;

use super::flatten::flatten;
use super::{Event, EventValue, MAX_EVENTS_BYTES, estimate_bytes, text_bytes};
use crate::gnmi::{Notification, Path, Typed};

pub(crate) const SUBSCRIPTION_TARGET: &str = "subscription-target";
const MAX_PATH_BYTES: usize = 4096;

/// Where some messages come from.
#[derive(Debug, Default)]
pub(crate) struct EventMeta {
    pub source: String,
    pub subscription: Arc<str>,
    pub tags: Labels,
    pub received: AtomicU64,
}

/// RFC 7951 writes a leaf that is merely present as `[null]`.
fn is_presence(value: &Value) -> bool {
    value.is_null() || matches!(value.as_array().map(Vec::as_slice), Some([Value::Null]))
}

fn mark_presence(value: &mut Value) {
    match value {
        _ if is_presence(value) => *value = true.into(),
        Value::Array(items) => items.iter_mut().for_each(mark_presence),
        Value::Object(fields) => fields.values_mut().for_each(mark_presence),
        _ => {}
    }
}

/// The bytes that a notification's events may yet take.
pub(super) struct MemoryBudget(std::cell::Cell<usize>);

impl MemoryBudget {
    pub fn take(&self, entries: usize, text_bytes: usize) -> bool {
        self.0.update(|left| left.saturating_sub(estimate_bytes(entries, text_bytes)));
        !self.is_exhausted()
    }

    fn is_exhausted(&self) -> bool {
        self.0.get() == 0
    }
}

fn is_within_limit(path: &Option<Path>) -> bool {
    path.as_ref().is_none_or(|path| path.encoded_len() <= MAX_PATH_BYTES)
}

/// Writes a path with no keys after `name`, and gives those keys as tags.
fn path_to_tags(path: Option<Path>, name: &mut String) -> Labels {
    let Path { origin, elem, target } = path.unwrap_or_default();
    let mut tags = Labels::new();
    let start = name.len();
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

impl EventMeta {
    pub fn new(source: String, subscription: &str, tags: Labels) -> Self {
        Self { source, subscription: subscription.into(), tags, received: 0.into() }
    }

    fn add_tags(&self, mut tags: Labels) -> Arc<Labels> {
        let builtin = [("source", self.source.as_str()), ("subscription-name", &self.subscription)];
        let builtin = builtin
            .into_iter()
            .filter(|(key, value)| !value.is_empty() && !self.tags.contains_key(*key));
        for (key, value) in builtin.chain(self.tags.iter().map(|(key, value)| (&**key, &**value))) {
            let key = if tags.contains_key(key) { format!("meta_{key}") } else { key.into() };
            tags.insert(key, value.into());
        }
        tags.into()
    }

    /// One for each update and each delete. Also gives how many were left out, as too large or not JSON.
    pub fn events(&self, notification: Notification) -> (Vec<Event>, u64) {
        let Notification { timestamp, prefix, update, delete, .. } = notification;
        let count = update.len() + delete.len();
        let budget = MemoryBudget(MAX_EVENTS_BYTES.into());
        if !is_within_limit(&prefix) {
            return (Vec::new(), count as u64);
        }
        let mut prefix_path = String::with_capacity(64);
        let shared = path_to_tags(prefix, &mut prefix_path);
        prefix_path.truncate(prefix_path.trim_end_matches('/').len());
        prefix_path.push('/');
        let mut last: Option<(Labels, Arc<Labels>)> = None;
        let mut start = |path: Option<Path>| {
            if !is_within_limit(&path) || budget.is_exhausted() {
                return None;
            }
            let mut name = String::with_capacity(prefix_path.len() + 48);
            name.push_str(&prefix_path);
            let keys = path_to_tags(path, &mut name);
            let tags = match &last {
                Some((last_keys, tags)) if *last_keys == keys => tags.clone(),
                _ => {
                    let mut all = shared.clone();
                    let mut is_named = false;
                    for (key, value) in &keys {
                        let clashes = shared.get(key).is_some_and(|other| other != value);
                        let key = if clashes { format!("{name}_{key}") } else { key.clone() };
                        all.insert(key, value.clone());
                        is_named |= clashes;
                    }
                    let tags = self.add_tags(all);
                    budget.take(tags.len(), 0);
                    last = (!is_named).then(|| (keys, tags.clone()));
                    tags
                }
            };
            budget.take(4, name.len() + text_bytes(&tags)).then_some(())?;
            let subscription = self.subscription.clone();
            let values = BTreeMap::new();
            Some((name, Event { name: subscription, timestamp, tags, values, deletes: Vec::new() }))
        };
        let mut events = Vec::with_capacity(count.min(4096));
        for update in update {
            let Some((name, mut event)) = start(update.path) else { continue };
            let is_empty = |value: &Typed| matches!(value, Typed::Json(text) | Typed::JsonIetf(text) if text.trim_ascii().is_empty());
            let value = update.val.and_then(|typed| typed.value).filter(|value| !is_empty(value));
            if let Some(Typed::Json(text) | Typed::JsonIetf(text)) = &value
                && text.trim_ascii_start().starts_with(b"{")
            {
                let values = flatten(name, text, text_bytes(&event.tags), &budget);
                events.extend(values.map(|values| Event { values, ..event }));
                continue;
            }
            match value.map(EventValue::from_typed) {
                None => {}
                Some(None) => continue,
                Some(Some(EventValue::Other(json))) if is_presence(&json) => {
                    event.values.insert(name, EventValue::Bool(true));
                }
                Some(Some(EventValue::Other(mut list))) => {
                    mark_presence(&mut list);
                    event.values.insert(name, EventValue::Other(list));
                }
                Some(Some(value)) => drop(event.values.insert(name, value)),
            }
            events.extend((!budget.is_exhausted()).then_some(event));
        }
        for (name, event) in delete.into_iter().filter_map(|path| start(Some(path))) {
            events.push(Event { deletes: vec![name], ..event });
        }
        let lost = (count - events.len()) as u64;
        (events, lost)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::gnmi::{Decimal, LeafList, TypedValue, Update};

    fn events(prefix: &str, path: &str, value: Typed) -> Value {
        let meta = EventMeta::new("r1".into(), "sub", Labels::new());
        let update =
            vec![Update { path: path.parse().ok(), val: Some(TypedValue { value: Some(value) }) }];
        let prefix = prefix.parse().ok();
        json!(meta.events(Notification { timestamp: 7, prefix, update, ..Default::default() }).0)
    }

    #[test]
    fn a_small_message_cannot_expand_without_limit() {
        let long = |bytes| format!("/{}", "a".repeat(bytes));
        assert_eq!(events(&long(5000), "/b", Typed::Uint(1)), json!([]));
        assert_eq!(events("/b", &long(5000), Typed::Uint(1)), json!([]));
        let wide = json!({long(1 << 20): vec![0; 100_000]}).to_string();
        assert_eq!(events("", "/b", Typed::Json(wide.into())), json!([]));
        let tagged = format!("/a[k={}]", long(4000));
        let values = json!({"a": vec![0; 100_000]}).to_string();
        assert_eq!(events(&tagged, "/b", Typed::Json(values.into())), json!([]));
        for prefix in [long(4000), tagged] {
            let delete = vec![Path::default(); 100_000];
            let many = Notification { prefix: prefix.parse().ok(), delete, ..Default::default() };
            let (kept, lost) = EventMeta::default().events(many);
            assert!(lost > 0 && kept.len() as u64 + lost == 100_000);
        }
    }

    #[test]
    fn paths_become_names_and_tags() {
        let meta_tags = json!({"source": "r1", "subscription-name": "sub"});
        for (prefix, path, name, mut tags) in [
            ("", "/a/b", "/a/b", json!({})),
            ("/m:if[name=e1]", "state/up", "/m:if/state/up", json!({"if_name": "e1"})),
            ("oc:/a", "b[x=1][y=2]", "oc:/a/b", json!({"b_x": "1", "b_y": "2"})),
            ("", "oc:/a", "/oc:/a", json!({})),
            ("/a[k=1]", "a[k=2]/v", "/a/a/v", json!({"a_k": "1", "/a/a/v_a_k": "2"})),
            ("/a", "", "/a/", json!({})),
        ] {
            tags.as_object_mut().unwrap().extend(meta_tags.as_object().unwrap().clone());
            let expected =
                json!([{"name": "sub", "timestamp": 7, "tags": tags, "values": {name: 1}}]);
            assert_eq!(events(prefix, path, Typed::Uint(1)), expected);
        }
    }

    #[test]
    fn every_type_of_value_is_read() {
        let list = LeafList { element: vec![TypedValue { value: Some(Typed::Int(-1)) }] };
        let nested =
            Typed::JsonIetf(br#"{"m:a": {"b": "9"}, "l": [{"k": 1.5}], "e": [null]}"#.into());
        for (value, expected) in [
            (Typed::Uint(u64::MAX), json!({"/v": u64::MAX})),
            (Typed::Decimal(Decimal { digits: 1234, precision: 2 }), json!({"/v": 12.34})),
            (Typed::Bytes(vec![1, 2]), json!({"/v": "AQI="})),
            (Typed::List(list), json!({"/v": [-1]})),
            (Typed::Json(b"5".into()), json!({"/v": 5})),
            (Typed::JsonIetf(b"[null]".into()), json!({"/v": true})),
            (nested, json!({"/v/m:a/b": "9", "/v/l.0/k": 1.5, "/v/e": true})),
            (Typed::Json(b"{".into()), Value::Null),
        ] {
            assert_eq!(events("", "v", value)[0]["values"], expected);
        }
        let empty = events("", "v[k=1]", Typed::JsonIetf(Default::default()));
        assert_eq!((&empty[0]["tags"]["v_k"], &empty[0]["values"]), (&json!("1"), &Value::Null));
    }
}
