//! Go's templates, with gnmic's functions.

use std::collections::HashMap;

use farside_api::{Error, Result, permanent};
use gtmpl_ng::{Context, Func, FuncError, Number, Template, Value};
use serde_json::{Value as Json, json};

use super::Data;
use super::child::Compiled;
use crate::event::{Event, EventValue, host_of, path_base};

/// gnmic has `fromJSON` print JSON and `toJSON` parse it, and likewise for YAML.
const FUNCTIONS: [(&str, Func); 15] = [
    ("fromJSON", print_json),
    ("json", print_json),
    ("toJSON", |all| texts(all).map(|[text]| from_json(text.parse().unwrap_or_default()))),
    ("fromYAML", |all| {
        let yaml = farside_manifest::to_yaml(&to_json(one(all)?));
        yaml.map(Value::from).map_err(|_| FuncError::UnableToConvertFromValue)
    }),
    ("toYAML", |all| {
        let parse = |text: &str| farside_manifest::parse_document(text.as_bytes());
        texts(all).map(|[text]| from_json(parse(text).unwrap_or_default()))
    }),
    ("split", |all| {
        texts(all).map(|[text, at]| Value::Array(text.split(at).map(Value::from).collect()))
    }),
    ("join", |all| match all {
        [Value::Array(items), Value::String(with)] => {
            Ok(Vec::from_iter(items.iter().map(Value::to_string)).join(with).into())
        }
        _ => Err(FuncError::UnableToConvertFromValue),
    }),
    ("replace", |all| texts(all).map(|[text, old, new]| text.replace(old, new).into())),
    ("trimPrefix", |all| {
        texts(all).map(|[text, end]| text.strip_prefix(end).unwrap_or(text).into())
    }),
    ("trimSuffix", |all| {
        texts(all).map(|[text, end]| text.strip_suffix(end).unwrap_or(text).into())
    }),
    ("toTitle", |all| texts(all).map(|[text]| title(text).into())),
    ("toLower", |all| texts(all).map(|[text]| text.to_lowercase().into())),
    ("toUpper", |all| texts(all).map(|[text]| text.to_uppercase().into())),
    ("pathBase", |all| texts(all).map(|[text]| path_base(text).into())),
    ("host", |all| texts(all).map(|[text]| host_of(text).into())),
];

fn one(arguments: &[Value]) -> Result<&Value, FuncError> {
    if let [only] = arguments { Ok(only) } else { Err(FuncError::ExactlyXArgs("it".into(), 1)) }
}

fn texts<const N: usize>(arguments: &[Value]) -> Result<[&str; N], FuncError> {
    let all = arguments.iter().map(|value| match value {
        Value::String(text) => Ok(text.as_str()),
        _ => Err(FuncError::UnableToConvertFromValue),
    });
    let all: Vec<_> = all.collect::<Result<_, _>>()?;
    all.try_into().map_err(|_| FuncError::ExactlyXArgs("it".into(), N))
}

fn title(text: &str) -> String {
    let word = |word: &str| {
        let (head, tail) = word.split_at(word.ceil_char_boundary(1));
        head.to_uppercase() + tail
    };
    text.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_').map(word).collect()
}

fn print_json(arguments: &[Value]) -> Result<Value, FuncError> {
    Ok(to_json(one(arguments)?).to_string().into())
}

/// As in Go, every number in JSON is a float.
fn from_json(json: Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => flag.into(),
        Json::Number(number) => Value::Number(Number::float(number.as_f64().unwrap_or_default())),
        Json::String(text) => text.into(),
        Json::Array(items) => Value::Array(items.into_iter().map(from_json).collect()),
        Json::Object(fields) => {
            Value::Map(fields.into_iter().map(|(key, value)| (key, from_json(value))).collect())
        }
    }
}

fn to_json(value: &Value) -> Json {
    match value {
        Value::Bool(flag) => json!(flag),
        Value::String(text) => json!(text),
        Value::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(whole), _) => json!(whole),
            (_, Some(whole)) => json!(whole),
            _ => json!(number.as_f64().map(EventValue::Float)),
        },
        Value::Array(items) => items.iter().map(to_json).collect(),
        Value::Map(fields) => fields.iter().map(|(key, value)| (key, to_json(value))).collect(),
        // An event, whose fields have other names in JSON.
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, value)| (key.to_lowercase(), to_json(value)));
            fields.filter(|(_, value)| *value != json!({}) && *value != json!([])).collect()
        }
        _ => Json::Null,
    }
}

/// As gnmic's struct, which keeps its integers.
fn from_event(event: Event) -> Value {
    let value = |value| match value {
        EventValue::Int(number) => number.into(),
        EventValue::Uint(number) => number.into(),
        other => from_json(json!(other)),
    };
    let values = event.values.into_iter().map(|(name, found)| (name, value(found))).collect();
    let fields = [
        ("Name", Value::from(&*event.name)),
        ("Timestamp", event.timestamp.into()),
        ("Tags", from_json(json!(event.tags))),
        ("Values", Value::Map(values)),
        ("Deletes", from_json(json!(event.deletes))),
    ];
    Value::Object(HashMap::from(fields.map(|(name, value)| (name.into(), value))))
}

/// Its input is JSON. An event, if it is given one too, becomes the field `Input`.
pub(super) fn compile(source: String) -> Result<Compiled> {
    let mut template = Template::default();
    template.add_funcs(&FUNCTIONS);
    template.parse(source).map_err(|error| permanent!("it is not a valid template: {error}"))?;
    Ok(Box::new(move |mut data| {
        let mut input = from_json(serde_json::from_slice(&data.text).map_err(Error::permanent)?);
        if let (Value::Map(fields), Some(event)) = (&mut input, data.events.pop()) {
            fields.insert("Input".into(), from_event(event));
        }
        let rendered = template.render(&Context::from(input));
        let text = rendered.map_err(|error| permanent!("a template fails: {error}"))?.into();
        Ok(Data { text, ..Data::default() })
    }))
}
