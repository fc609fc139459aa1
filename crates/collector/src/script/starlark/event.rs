//! An event as a script sees it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;

use allocative::Allocative;
use farside_api::{Result, permanent};
use serde_json::Value as Json;
use starlark::any::ProvidesStaticType;
use starlark::environment::GlobalsBuilder;
use starlark::starlark_module;
use starlark::values::dict::{AllocDict, DictRef};
use starlark::values::float::StarlarkFloat;
use starlark::values::list::{AllocList, ListRef};
use starlark::values::{
    Heap, NoSerialize, StarlarkValue, Trace, UnpackValue, Value, ValueError, ValueLike,
    starlark_value,
};

use crate::event::{Event, EventValue};

const FIELDS: [&str; 5] = ["name", "timestamp", "tags", "values", "deletes"];

#[derive(Debug, Trace, ProvidesStaticType, NoSerialize, Allocative)]
pub(super) struct StarlarkEvent<'v> {
    /// In the order of `FIELDS`.
    #[allocative(skip)]
    fields: RefCell<Vec<Value<'v>>>,
    /// Each value as it was given, so that one which the script leaves alone keeps its type.
    #[allocative(skip)]
    given: Vec<Value<'v>>,
    #[allocative(skip)]
    #[trace(static)]
    original: Vec<(String, EventValue)>,
}

impl fmt::Display for StarlarkEvent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_event() {
            Ok(event) => write!(f, "{}", serde_json::json!(event)),
            Err(_) => f.write_str("Event"),
        }
    }
}

#[starlark_value(type = "Event")]
impl<'v> StarlarkValue<'v> for StarlarkEvent<'v> {
    fn get_attr(&self, name: &str, _: &'v Heap) -> Option<Value<'v>> {
        FIELDS.iter().position(|field| *field == name).map(|index| self.fields.borrow()[index])
    }

    fn dir_attr(&self) -> Vec<String> {
        FIELDS.map(String::from).into()
    }

    fn set_attr(&self, name: &str, value: Value<'v>) -> starlark::Result<()> {
        let Some(index) = FIELDS.iter().position(|field| *field == name) else {
            return ValueError::unsupported(self, &format!(".{name}="));
        };
        self.fields.borrow_mut()[index] = value;
        Ok(())
    }
}

fn alloc_json<'v>(json: &Json, heap: &'v Heap) -> Value<'v> {
    match json {
        Json::Array(items) => {
            heap.alloc(AllocList(items.iter().map(|item| alloc_json(item, heap))))
        }
        Json::Object(fields) => {
            heap.alloc(AllocDict(fields.iter().map(|(key, item)| (&**key, alloc_json(item, heap)))))
        }
        Json::Null => Value::new_none(),
        scalar => alloc_value(&scalar.clone().into(), heap),
    }
}

fn alloc_value<'v>(value: &EventValue, heap: &'v Heap) -> Value<'v> {
    match value {
        EventValue::Int(number) => heap.alloc(*number),
        EventValue::Uint(number) => heap.alloc(*number),
        EventValue::Float(number) => heap.alloc(*number),
        EventValue::Float32(number) => heap.alloc(f64::from(*number)),
        EventValue::Bool(flag) => Value::new_bool(*flag),
        EventValue::Text(text) => heap.alloc(text.as_str()),
        EventValue::Bytes(bytes) => {
            heap.alloc(AllocList(bytes.iter().map(|byte| i32::from(*byte))))
        }
        EventValue::Other(json) => alloc_json(json, heap),
    }
}

fn read_value(value: Value) -> Option<EventValue> {
    let float = value.downcast_ref::<StarlarkFloat>().map(|float| EventValue::Float(float.0));
    float
        .or_else(|| value.unpack_bool().map(EventValue::Bool))
        .or_else(|| value.unpack_str().map(|text| EventValue::Text(text.into())))
        .or_else(|| i64::unpack_value(value).ok()?.map(EventValue::Int))
        .or_else(|| u64::unpack_value(value).ok()?.map(EventValue::Uint))
        .or_else(|| Some(value.to_json_value().ok().filter(|json| !json.is_null())?.into()))
}

fn read_map<'v, T>(
    map: Value<'v>,
    read: impl Fn(&str, Value<'v>) -> Option<T>,
) -> Option<BTreeMap<String, T>> {
    let entry = |(key, value): (Value, Value<'v>)| {
        let key = key.unpack_str()?;
        Some((key.into(), read(key, value)?))
    };
    DictRef::from_value(map)?.iter().map(entry).collect()
}

impl<'v> StarlarkEvent<'v> {
    pub fn alloc(event: &Event, heap: &'v Heap) -> Value<'v> {
        let given = Vec::from_iter(event.values.values().map(|value| alloc_value(value, heap)));
        let fields = vec![
            heap.alloc(&*event.name),
            heap.alloc(event.timestamp),
            heap.alloc(AllocDict(event.tags.iter().map(|(key, value)| (&**key, &**value)))),
            heap.alloc(AllocDict(event.values.keys().map(String::as_str).zip(given.clone()))),
            heap.alloc(AllocList(event.deletes.iter().map(String::as_str))),
        ];
        let original = Vec::from_iter(event.values.clone());
        heap.alloc_complex_no_freeze(Self { fields: fields.into(), given, original })
    }

    /// `None` if it is not an event.
    pub fn read(value: Value<'v>) -> Option<Result<Event>> {
        value.downcast_ref::<Self>().map(Self::to_event)
    }

    fn to_event(&self) -> Result<Event> {
        let fields = self.fields.borrow();
        let invalid =
            |field: usize, what| permanent!("an event's {} must be {what}", FIELDS[field]);
        let text = |value: Value| value.unpack_str().map(String::from);
        let value = |name: &str, value: Value<'v>| match self
            .original
            .binary_search_by(|(found, _)| found.as_str().cmp(name))
        {
            Ok(index) if self.given[index].ptr_eq(value) => Some(self.original[index].1.clone()),
            _ => read_value(value),
        };
        let timestamp = i64::unpack_value(fields[1]).ok().flatten();
        let tags = read_map(fields[2], |_, value| text(value));
        let deletes = ListRef::from_value(fields[4]).and_then(|all| all.iter().map(text).collect());
        Ok(Event {
            name: text(fields[0]).ok_or_else(|| invalid(0, "a string"))?.into(),
            timestamp: timestamp.ok_or_else(|| invalid(1, "an int"))?,
            tags: tags.ok_or_else(|| invalid(2, "a dict of strings"))?.into(),
            values: read_map(fields[3], value).ok_or_else(|| invalid(3, "a dict with no None"))?,
            deletes: deletes.ok_or_else(|| invalid(4, "a list of strings"))?,
        })
    }
}

#[starlark_module]
pub(super) fn functions(builder: &mut GlobalsBuilder) {
    #[allow(non_snake_case)]
    fn Event<'v>(
        name: Value<'v>,
        timestamp: Option<Value<'v>>,
        tags: Option<Value<'v>>,
        values: Option<Value<'v>>,
        deletes: Option<Value<'v>>,
        heap: &'v Heap,
    ) -> anyhow::Result<Value<'v>> {
        let empty = || heap.alloc(AllocDict::EMPTY);
        let fields = vec![
            name,
            timestamp.unwrap_or(heap.alloc(0)),
            tags.unwrap_or_else(empty),
            values.unwrap_or_else(empty),
            deletes.unwrap_or(heap.alloc(AllocList::EMPTY)),
        ];
        // It gets copies of the dicts.
        let given =
            StarlarkEvent { fields: fields.into(), given: Vec::new(), original: Vec::new() };
        Ok(StarlarkEvent::alloc(&given.to_event()?, heap))
    }

    /// As in gnmic, the copy has no deletes.
    fn copy_event<'v>(event: Value<'v>, heap: &'v Heap) -> anyhow::Result<Value<'v>> {
        let mut copy =
            StarlarkEvent::read(event).ok_or(permanent!("copy_event needs an event"))??;
        copy.deletes.clear();
        Ok(StarlarkEvent::alloc(&copy, heap))
    }
}
