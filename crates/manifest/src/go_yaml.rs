//! Where Go's YAML library, which Kubernetes, Helm and Flux use, differs from ours.

use std::borrow::Cow;
use std::sync::LazyLock;

use libyaml_safer::{Emitter, Encoding, Event, MappingStyle, ScalarStyle, SequenceStyle};
use regex::Regex;
use serde_json::Value;
use serde_saphyr::granit_parser as parser;

const BOOLEANS: [&str; 8] = ["y", "n", "yes", "no", "on", "off", "true", "false"];

fn pattern(text: &str) -> Option<Regex> {
    Regex::new(&format!("^(?:{text})$")).ok()
}

static INTEGER: LazyLock<Option<Regex>> =
    LazyLock::new(|| pattern("[-+]?0(?:[xX][0-9a-fA-F]{1,16}|[oO][0-7]{1,21}|[bB][01]{1,64})"));
static DECIMAL: LazyLock<Option<Regex>> =
    LazyLock::new(|| pattern(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?"));
/// Nulls, infinities, numbers in base 60, and dates with or without a time.
static OTHER_TYPES: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let time = r"[0-9]{1,2}:[0-9]{1,2}:[0-9]{1,2}(?:\.[0-9]+)?";
    let alternatives = [
        r"|~|null|Null|NULL|\.(?:nan|NaN|NAN)|[-+]?\.(?:inf|Inf|INF)",
        r"[-+]?[0-9][0-9_]*(?::[0-5]?[0-9])+(?:\.[0-9_]*)?",
        &format!(
            "[0-9]{{4}}-(?:0?[1-9]|1[0-2])-(?:0?[1-9]|[12][0-9]|3[01])(?: {time}|[Tt]{time}(?:Z|[-+][0-9]{{2}}:[0-9]{{2}}))?"
        ),
    ];
    pattern(&alternatives.join("|"))
});

fn matches(pattern: &Option<Regex>, text: &str) -> bool {
    pattern.as_ref().is_some_and(|pattern| pattern.is_match(text))
}

fn is_boolean_in_any_case(word: &str) -> bool {
    BOOLEANS.iter().any(|boolean| boolean.eq_ignore_ascii_case(word))
}

/// Go takes `yes`, `Yes` and `YES`, and no other mix of cases.
fn is_boolean(word: &str) -> bool {
    is_boolean_in_any_case(word)
        && (word.bytes().skip(1).all(|c| c.is_ascii_lowercase())
            || word.bytes().all(|c| c.is_ascii_uppercase()))
}

/// Whether Go reads this, without quotes, as a string.
fn is_plain_string(word: &str) -> bool {
    let digits = word.replace('_', "");
    let is_number = !word.starts_with('_')
        && (matches(&INTEGER, &digits)
            || (matches(&DECIMAL, &digits) && digits.parse().is_ok_and(f64::is_finite)));
    !(is_number || is_boolean(word) || matches(&OTHER_TYPES, word))
}

/// What Go makes of a scalar with no quotes, on its way to JSON. That has no infinities.
pub(crate) fn plain_scalar(word: String) -> Option<Value> {
    if is_boolean(&word) {
        return Some(["y", "yes", "on", "true"].contains(&&*word.to_lowercase()).into());
    }
    if ["", "~", "null", "Null", "NULL"].contains(&&*word) {
        return Some(Value::Null);
    }
    if !word.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return Some(word.into());
    }
    if word.trim_start_matches(['+', '-']).starts_with('.') && matches(&OTHER_TYPES, &word) {
        return None;
    }
    let digits = word.replace('_', "");
    let float = || digits.parse().ok().filter(|_| matches(&DECIMAL, &digits));
    let float = || float().filter(|float: &f64| float.is_finite());
    let whole = |integer: i128| serde_json::Number::from_i128(integer).map(Value::from);
    let shortest =
        |float: f64| float.to_string().parse().ok().and_then(whole).unwrap_or_else(|| float.into());
    let number = integer(&digits).and_then(whole).or_else(|| float().map(shortest));
    Some(number.unwrap_or(word.into()))
}

/// In any of Go's notations.
fn integer(digits: &str) -> Option<i128> {
    let unsigned = digits.strip_prefix(['+', '-']).unwrap_or(digits);
    let (radix, rest) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    let magnitude = u64::from_str_radix(rest, radix).ok().filter(|_| !rest.starts_with('+'))?;
    Some(if digits.starts_with('-') { -i128::from(magnitude) } else { magnitude.into() })
}

/// A string to Go, which our parser would take for a boolean or refuse as too large a float.
fn is_misread(word: &str) -> bool {
    let overflows = || word.parse().is_ok_and(f64::is_infinite);
    (is_boolean_in_any_case(word) && !is_boolean(word))
        || (word.starts_with(|c: char| c.is_ascii_digit()) && overflows())
}

/// Puts quotes around scalars such as `oN`, and the short commit hash `12e4567`.
pub(crate) fn quote_misread_scalars(text: &str) -> Cow<'_, str> {
    if !text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.').any(is_misread) {
        return text.into();
    }
    let mut quoted = String::new();
    let mut copied = 0;
    for (event, span) in parser::Parser::new_from_str(text).map_while(Result::ok) {
        if let parser::Event::Scalar(word, parser::ScalarStyle::Plain, _, None) = event
            && is_misread(&word)
            && let Some(range) = span.byte_range()
            && text.get(range.clone()) == Some(&word)
        {
            quoted += &format!("{}'{word}'", &text[copied..range.start]);
            copied = range.end;
        }
    }
    (quoted + &text[copied..]).into()
}

/// Go's shortest form. Every number of a release's values is a float there.
fn number(float: f64) -> String {
    if float.fract() == 0.0 && (i64::MIN as f64..u64::MAX as f64).contains(&float) {
        return (float as i128).to_string();
    }
    let scientific = format!("{float:e}");
    match scientific.split_once('e').and_then(|(digits, power)| Some((digits, power.parse().ok()?)))
    {
        Some((digits, power @ (..-4i32 | 6..))) => format!("{digits}e{power:+03}"),
        _ => float.to_string(),
    }
}

fn scalar(text: &str, style: ScalarStyle) -> Event {
    Event::scalar(None, None, text, true, true, style)
}

fn string(text: &str) -> Event {
    let style = match text {
        _ if text.contains('\n') => ScalarStyle::Literal,
        _ if is_plain_string(text) => ScalarStyle::Plain,
        _ => ScalarStyle::DoubleQuoted,
    };
    scalar(text, style)
}

fn add_events(value: &Value, events: &mut Vec<Event>) {
    match value {
        Value::String(text) => events.push(string(text)),
        Value::Number(given) => {
            events.push(scalar(&number(given.as_f64().unwrap_or_default()), ScalarStyle::Plain))
        }
        Value::Null | Value::Bool(_) => events.push(scalar(&value.to_string(), ScalarStyle::Plain)),
        Value::Array(items) => {
            events.push(Event::sequence_start(None, None, true, SequenceStyle::Block));
            items.iter().for_each(|item| add_events(item, events));
            events.push(Event::sequence_end());
        }
        Value::Object(fields) => {
            events.push(Event::mapping_start(None, None, true, MappingStyle::Block));
            for (key, field) in std::collections::BTreeMap::from_iter(fields) {
                events.push(string(key));
                add_events(field, events);
            }
            events.push(Event::mapping_end());
        }
    }
}

/// The text that Flux takes the digest of, to tell whether a release's values have changed.
pub fn to_go_yaml(values: &Value) -> Vec<u8> {
    let mut text = Vec::new();
    if values.as_object().is_some_and(|fields| fields.is_empty()) {
        return text;
    }
    let mut events =
        vec![Event::stream_start(Encoding::Utf8), Event::document_start(None, &[], true)];
    add_events(values, &mut events);
    events.push(Event::document_end(true));
    let mut emitter = Emitter::new();
    emitter.set_output_string(&mut text);
    emitter.set_unicode(true);
    emitter.set_width(80);
    // The events are well formed, and a Vec takes any write.
    let _ =
        events.into_iter().try_for_each(|event| emitter.emit(event)).and_then(|()| emitter.flush());
    drop(emitter);
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::parse_document;

    #[test]
    fn what_go_reads_as_a_string_is_one() {
        let text = "{a: 12e4567, oN: yES, b: [On, OFF, 1e3, '1e999'], c: a oN b}\n";
        let expected = json!({"a": "12e4567", "oN": "yES", "b": [true, false, 1000.0, "1e999"], "c": "a oN b"});
        assert_eq!(parse_document(text.as_bytes()).unwrap(), expected);
    }

    #[test]
    fn scalars_are_written_as_go_writes_them() {
        for (value, expected) in [
            (json!(3.0), "3"),
            (json!(1_234_567.5), "1.2345675e+06"),
            (json!(0.000_01), "1e-05"),
            (json!(1e21), "1e+21"),
            (json!("yes"), "\"yes\""),
            (json!("yEs"), "yEs"),
            (json!("1_000"), "\"1_000\""),
            (json!("12:30"), "\"12:30\""),
            (json!("2026-01-31"), "\"2026-01-31\""),
            (json!("1.2.3"), "1.2.3"),
            (json!(""), "\"\""),
            (json!("a: b"), "'a: b'"),
            (json!("a\nb\n"), "|\n  a\n  b"),
            (json!([]), "[]"),
        ] {
            let text = String::from_utf8(to_go_yaml(&json!({"k": value}))).unwrap();
            assert_eq!(text, format!("k: {expected}\n"));
        }
    }

    proptest! {
        #[test]
        fn any_string_is_read_back(text in "[ -~é\n]{0,120}|[0-9eE.oOnN]{1,8}") {
            let values = json!({"k": text});
            prop_assert_eq!(parse_document(&to_go_yaml(&values)).unwrap(), values);
        }
    }
}
