//! The processors for times and durations.

use farside_api::{Result, permanent};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Deserialize;

use super::pattern::Patterns;
use super::values::Converter;
use super::{Processor, for_each_event};
use crate::config::ConfigKeys;
use crate::event::EventValue;
use crate::go_layout::{Layout, RFC_3339};

/// Each is its length in nanoseconds.
#[derive(Clone, Copy, Default, Deserialize)]
enum Precision {
    #[serde(rename = "s", alias = "sec", alias = "second")]
    Second = 1_000_000_000,
    #[serde(rename = "ms", alias = "millisecond")]
    Millisecond = 1_000_000,
    #[serde(rename = "us", alias = "microsecond")]
    Microsecond = 1000,
    #[default]
    #[serde(rename = "ns", alias = "nanosecond", alias = "")]
    Nanosecond = 1,
}

impl Precision {
    fn count(self, time: Timestamp) -> Option<i64> {
        time.as_nanosecond().div_euclid(self as i128).try_into().ok()
    }

    fn time(self, count: i128) -> Option<Timestamp> {
        Timestamp::from_nanosecond(count.checked_mul(self as i128)?).ok()
    }
}

pub(super) fn override_timestamp(keys: &mut ConfigKeys) -> Result<Processor> {
    let precision: Precision = keys.take("precision")?;
    for_each_event(move |event| event.timestamp = precision.count(Timestamp::now()).unwrap_or(0))
}

pub(super) fn epoch(keys: &mut ConfigKeys) -> Result<Processor> {
    let precision: Precision = keys.take("precision")?;
    let layout = Layout::new(&keys.text("format", RFC_3339)?);
    let count = move |value: &EventValue| precision.count(layout.parse(value.text()?)?);
    Converter::read(keys)?.into_processor(move |value| count(value).map(EventValue::Int))
}

pub(super) fn date_string(keys: &mut ConfigKeys) -> Result<Processor> {
    let precision = keys.take::<Option<Precision>>("precision")?;
    let precision = precision.ok_or(permanent!("it needs a precision: s, ms, us or ns"))?;
    let layout = Layout::new(&keys.text("format", RFC_3339)?);
    let zone = match keys.text("location", "Local")?.as_str() {
        "Local" => TimeZone::system(),
        name => TimeZone::get(name).map_err(|_| {
            permanent!("location: {name:?} is not a zone; write it like Europe/Oslo")
        })?,
    };
    let tag_names = Patterns::read(keys, "tag-names")?;
    let converter = Converter::read(keys)?;
    let print = move |count| {
        layout.format(&precision.time(count)?.to_zoned(zone.clone())).map(EventValue::Text)
    };
    for_each_event(move |event| {
        converter.apply(event, |value| print(value.integer()?));
        // As in gnmic, a tag's date becomes a value.
        let tags = event.tags.iter().filter(|(name, _)| tag_names.is_match(name));
        event.values.extend(
            tags.filter_map(|(name, count)| Some((name.clone(), print(count.parse().ok()?)?))),
        );
    })
}

/// Such as `1w2d3h4m5s`.
fn parse_seconds(text: &str) -> Option<i64> {
    let mut rest = text;
    let mut seconds = 0i64;
    for (unit, length) in [('w', 604_800), ('d', 86_400), ('h', 3600), ('m', 60), ('s', 1)] {
        if let Some((count, after)) = rest.split_once(unit) {
            let count = i64::from(count.parse::<u32>().ok()?);
            seconds = seconds.checked_add(count * length)?;
            rest = after;
        }
    }
    (rest.is_empty() && !text.is_empty()).then_some(seconds)
}

pub(super) fn convert_duration(keys: &mut ConfigKeys) -> Result<Processor> {
    let mut converter = Converter::read(keys)?;
    converter.keep = keys.take("keep")?;
    if converter.keep {
        converter.rename = Some(Box::new(|name| format!("{name}_seconds")));
    }
    converter.into_processor(|value| {
        let whole = value.integer().and_then(|seconds| seconds.try_into().ok());
        whole.or_else(|| parse_seconds(value.text()?)).map(EventValue::Int)
    })
}
