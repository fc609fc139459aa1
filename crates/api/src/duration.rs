//! Durations as Go writes them, such as `1m30s`.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::permanent;

/// Go's own ceiling, about 292 years. It keeps sums of instants and durations from overflowing.
const MAX_SECONDS: f64 = i64::MAX as f64 / 1e9;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct GoDuration(pub Duration);

impl TryFrom<String> for GoDuration {
    type Error = crate::Error;

    fn try_from(text: String) -> crate::Result<Self> {
        text.parse()
    }
}

impl std::str::FromStr for GoDuration {
    type Err = crate::Error;

    fn from_str(text: &str) -> crate::Result<Self> {
        let invalid = || permanent!("{text:?} is not a duration; write it like 90s or 1h30m");
        let seconds = seconds(text, &UNITS).ok_or_else(invalid)?;
        Ok(Self(Duration::from_millis((seconds * 1000.0).round() as u64)))
    }
}

pub(crate) const UNITS: [(&str, f64); 4] = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];

pub(crate) fn seconds(mut text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let mut seconds = 0.0;
    loop {
        let (number, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let (unit, scale) = units.iter().find(|(unit, _)| rest.starts_with(unit))?;
        seconds += number.parse::<f64>().ok()? * scale;
        text = &rest[unit.len()..];
        if text.is_empty() {
            return (seconds <= MAX_SECONDS).then_some(seconds);
        }
    }
}

impl fmt::Display for GoDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_millis() {
            millis if millis % 1000 != 0 => write!(f, "{millis}ms"),
            millis if millis % 60_000 != 0 || millis == 0 => write!(f, "{}s", millis / 1000),
            millis => write!(f, "{}m", millis / 60_000),
        }
    }
}

impl From<GoDuration> for String {
    fn from(duration: GoDuration) -> Self {
        duration.to_string()
    }
}

impl JsonSchema for GoDuration {
    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": r"^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$"})
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_go_durations() {
        for (text, millis) in [
            ("1m30s", Some(90_000)),
            ("1.5h", Some(5_400_000)),
            ("250ms", Some(250)),
            ("10m0s", Some(600_000)),
            ("", None),
            ("5", None),
            ("-1s", None),
            ("1d", None),
            ("9999999999h", None),
        ] {
            assert_eq!(text.parse::<GoDuration>().ok().map(|d| d.0.as_millis()), millis, "{text}");
        }
    }

    proptest! {
        #[test]
        fn what_is_printed_reads_back(millis in 0..10_000_000_000u64) {
            let duration = GoDuration(Duration::from_millis(millis));
            prop_assert_eq!(duration.to_string().parse(), Ok(duration));
        }
    }
}
