//! Durations as gNMIc takes them.

use std::borrow::Cow;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::duration::{UNITS, seconds};

/// Read from Go's text or from nanoseconds, and written as nanoseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct GnmicDuration(pub i64);

impl GnmicDuration {
    pub const fn seconds(count: i64) -> Self {
        Self(count * 1_000_000_000)
    }

    pub fn positive(self) -> Option<Duration> {
        (self.0 > 0).then(|| Duration::from_nanos(self.0.unsigned_abs()))
    }

    /// Zero stands for the default, as it does in Go.
    pub fn or(given: Option<Self>, seconds: u64) -> Duration {
        given.and_then(Self::positive).unwrap_or(Duration::from_secs(seconds))
    }
}

impl TryFrom<Value> for GnmicDuration {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let parse = |text: &str| {
            let (sign, text) = text.strip_prefix('-').map_or((1.0, text), |rest| (-1.0, rest));
            let units = [&[("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6)][..], &UNITS].concat();
            let total =
                if text == "0" { 0.0 } else { seconds(text.trim_start_matches('+'), &units)? };
            Some((sign * total * 1e9).round() as i64)
        };
        let nanoseconds = value.as_str().map_or(value.as_i64(), parse);
        nanoseconds.map(Self).ok_or("it is not a duration; write it like 90s or 1h30m")
    }
}

impl JsonSchema for GnmicDuration {
    fn schema_name() -> Cow<'static, str> {
        "Span".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string"})
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn reads_text_and_nanoseconds() {
        for (given, expected) in [
            (json!("1m0.5s"), Some(60_500_000_000)),
            (json!("500us"), Some(500_000)),
            (json!("-1s"), Some(-1_000_000_000)),
            (json!("0"), Some(0)),
            (json!(7), Some(7)),
            (json!("7"), None),
            (json!(""), None),
            (json!(1.5), None),
        ] {
            let parsed = GnmicDuration::try_from(given.clone()).ok();
            assert_eq!(parsed, expected.map(GnmicDuration), "{given}");
        }
    }
}
