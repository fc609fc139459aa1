//! Helm's `--set`: `a.b[0].c=1,d={x,y}`. A backslash makes the next character plain.

use std::iter::Peekable;
use std::str::Chars;

use serde_json::{Map, Value};

pub(crate) const MAX_DEPTH: usize = 30;
pub(crate) const MAX_INDEX: usize = 65_536;
/// Places of lists that one text passes over, each of which becomes a null.
const MAX_SKIPPED: usize = 4 * MAX_INDEX;

/// It never quotes the text, which may be a Secret's.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum SetError {
    #[error("a key is empty or has no value; write \\, for a comma that belongs to a value")]
    NoValue,
    #[error("a list index must be a number up to 65536, in square brackets")]
    Index,
    #[error("a list that starts with {{ must end with }}")]
    OpenList,
    #[error("its keys are nested more than 30 deep")]
    TooDeep,
    #[error("its indexes leave more than 262,144 places empty; number each list from 0")]
    TooSparse,
}

/// How the text after `=` is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SetMode {
    /// As `--set`: true, false, null and whole numbers get their types.
    Typed,
    /// As `--set-string`.
    Text,
    /// As `--set-literal`: all the rest is one string.
    Literal,
}

type Input<'a> = Peekable<Chars<'a>>;

/// The text up to one of `stops`, and which that was.
fn until(input: &mut Input, stops: &str) -> (String, Option<char>) {
    let mut text = String::new();
    while let Some(next) = input.next() {
        match next {
            '\\' => text.extend(input.next()),
            stop if stops.contains(stop) => return (text, Some(stop)),
            plain => text.push(plain),
        }
    }
    (text, None)
}

pub fn set_values(values: &mut Value, assignments: &str, mode: SetMode) -> Result<(), SetError> {
    let input = &mut assignments.chars().peekable();
    let skipped = &mut 0;
    while input.peek().is_some() {
        let slot = slot_at(values, input, skipped)?;
        *slot = match mode {
            SetMode::Literal => input.collect::<String>().into(),
            _ if input.next_if_eq(&'{').is_some() => list(input, mode)?,
            _ => scalar(until(input, ",").0, mode),
        };
    }
    Ok(())
}

/// `path` is written as the left side of `--set`.
pub fn set_value(values: &mut Value, path: &str, value: Value) -> Result<(), SetError> {
    *slot_at(values, &mut format!("{path}=").chars().peekable(), &mut 0)? = value;
    Ok(())
}

/// Reads a path and its `=`, making whatever lies along it.
fn slot_at<'a>(
    mut at: &'a mut Value,
    input: &mut Input,
    skipped: &mut usize,
) -> Result<&'a mut Value, SetError> {
    let mut stop = Some('.');
    for _ in 0..=MAX_DEPTH {
        match stop {
            Some('=') => return Ok(at),
            Some('.') => {
                let key;
                (key, stop) = until(input, ".[=,");
                if key.is_empty() {
                    return Err(SetError::NoValue);
                }
                if !at.is_object() {
                    *at = Map::new().into();
                }
                at = &mut at[key];
            }
            Some('[') => {
                let index = until(input, "]").0.parse::<usize>().ok();
                let index = index.filter(|index| *index <= MAX_INDEX).ok_or(SetError::Index)?;
                *skipped += index.saturating_sub(at.as_array().map_or(0, Vec::len));
                if *skipped > MAX_SKIPPED {
                    return Err(SetError::TooSparse);
                }
                let mut items =
                    if let Value::Array(items) = at.take() { items } else { Vec::new() };
                items.resize(items.len().max(index + 1), Value::Null);
                *at = items.into();
                (at, stop) = (&mut at[index], input.next());
            }
            _ => return Err(SetError::NoValue),
        }
    }
    Err(SetError::TooDeep)
}

fn list(input: &mut Input, mode: SetMode) -> Result<Value, SetError> {
    let mut items = Vec::new();
    loop {
        let (text, stop) = until(input, ",}");
        items.push(scalar(text, mode));
        if stop.ok_or(SetError::OpenList)? == '}' {
            input.next_if_eq(&',');
            return Ok(items.into());
        }
    }
}

fn scalar(text: String, mode: SetMode) -> Value {
    match text.to_ascii_lowercase().as_str() {
        _ if mode != SetMode::Typed => text.into(),
        "true" => true.into(),
        "false" => false.into(),
        "null" => Value::Null,
        // A leading zero keeps a code such as an MNC whole.
        digits if digits == "0" || !digits.starts_with('0') => {
            digits.parse::<i64>().map_or(text.into(), Value::from)
        }
        _ => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::SetMode::*;
    use super::*;

    fn set(text: &str, mode: SetMode) -> Result<Value, SetError> {
        let mut values = json!({"kept": 1});
        set_values(&mut values, text, mode)?;
        assert_eq!(values.as_object_mut().unwrap().remove("kept"), Some(json!(1)));
        Ok(values)
    }

    #[test]
    fn it_reads_as_helm_does() {
        for (text, mode, expected) in [
            (
                "a.b=1,c=True,d=null,e=01,f=1.5",
                Typed,
                Ok(json!({"a": {"b": 1}, "c": true, "d": null, "e": "01", "f": "1.5"})),
            ),
            ("a[1].b={x,2},c=", Typed, Ok(json!({"a": [null, {"b": ["x", 2]}], "c": ""}))),
            (r"a\.b=x\,y", Typed, Ok(json!({"a.b": "x,y"}))),
            ("a=1", Text, Ok(json!({"a": "1"}))),
            (r"a.b={x,\y", Literal, Ok(json!({"a": {"b": r"{x,\y"}}))),
            ("a=x,y", Typed, Err(SetError::NoValue)),
            ("a[99999]=1", Typed, Err(SetError::Index)),
            ("a={x", Typed, Err(SetError::OpenList)),
            ("a[60000]=,b[60000]=,c[60000]=,d[60000][60000]=", Typed, Err(SetError::TooSparse)),
        ] {
            assert_eq!(set(text, mode), expected, "{text}");
        }
    }

    proptest! {
        #[test]
        fn any_text_arrives_whole_once_escaped(key in "[a-j.,=\\[]{1,5}", text in ".*") {
            let escape = |text: &str| text.chars().flat_map(|c| ['\\', c]).collect::<String>();
            prop_assert_eq!(set(&format!("{}={}", escape(&key), escape(&text)), Text), Ok(json!({key: text})));
        }
    }
}
