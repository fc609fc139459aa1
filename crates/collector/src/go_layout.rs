//! Go's layouts for times, which spell out 2 January 2006 at 15:04:05.

use jiff::fmt::strtime::{self, BrokenDownTime};
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};

pub(crate) const RFC_3339: &str = "2006-01-02T15:04:05Z07:00";

/// Each element, and the same for `strftime`. One that starts another comes after it.
const ELEMENTS: [(&str, &str); 29] = [
    ("January", "%B"),
    ("Jan", "%b"),
    ("Monday", "%A"),
    ("Mon", "%a"),
    ("MST", "%Z"),
    ("2006", "%Y"),
    ("_2006", "_%Y"),
    ("002", "%j"),
    ("01", "%m"),
    ("02", "%d"),
    ("03", "%I"),
    ("04", "%M"),
    ("05", "%S"),
    ("06", "%y"),
    ("15", "%H"),
    ("_2", "%e"),
    ("1", "%-m"),
    ("2", "%-d"),
    ("3", "%-I"),
    ("4", "%-M"),
    ("5", "%-S"),
    ("PM", "%p"),
    ("pm", "%P"),
    ("-07:00", "%:z"),
    ("-0700", "%z"),
    ("-07", "%:::z"),
    ("Z07:00", "%:z"),
    ("Z0700", "%z"),
    ("Z07", "%:::z"),
];

#[derive(Default)]
pub(crate) struct Layout {
    /// For a time with an offset, and then for one in UTC.
    printed: [String; 2],
    parsed: [String; 2],
}

/// Such as `.000` or `.999`, with its length.
fn fraction(rest: &str) -> Option<(usize, String)> {
    let digits = rest.strip_prefix('.')?;
    let digit = digits.chars().next().filter(|digit| matches!(digit, '0' | '9'))?;
    let after = digits.trim_start_matches(digit);
    let count = digits.len() - after.len();
    let format = if digit == '0' { format!("%.{}f", count.min(9)) } else { "%.f".into() };
    (!after.starts_with(|c: char| c.is_ascii_digit())).then_some((count + 1, format))
}

impl Layout {
    pub fn new(text: &str) -> Self {
        let mut layout = Self::default();
        let mut rest = text;
        while let Some(first) = rest.chars().next() {
            let element = ELEMENTS.iter().find(|(element, _)| rest.starts_with(element));
            let element = element.map(|(element, format)| (element.len(), format.to_string()));
            let literal = || (first.len_utf8(), first.to_string().replace('%', "%%"));
            let (length, format) = element.or_else(|| fraction(rest)).unwrap_or_else(literal);
            let in_utc = if first == 'Z' { "Z" } else { &format };
            for (index, format) in [&format, in_utc].into_iter().enumerate() {
                layout.printed[index] += format;
                layout.parsed[index] += match format {
                    // Go reads a fraction after the seconds, whatever the layout says.
                    "%S" | "%-S" => "%S%.f",
                    _ if format.starts_with("%.") => "",
                    "%Z" => ["GMT", "UTC"][index],
                    _ => format,
                };
            }
            rest = &rest[length..];
        }
        layout
    }

    pub fn format(&self, time: &Zoned) -> Option<String> {
        strtime::format(&self.printed[usize::from(time.offset().is_zero())], time).ok()
    }

    /// A time with no offset is in UTC.
    pub fn parse(&self, text: &str) -> Option<Timestamp> {
        self.parse_in(text, TimeZone::UTC).map(|time| time.timestamp())
    }

    /// A time with no offset is in `zone`.
    pub fn parse_in(&self, text: &str, zone: TimeZone) -> Option<Zoned> {
        let parts =
            self.parsed.iter().find_map(|format| BrokenDownTime::parse(format, text).ok())?;
        parts.to_datetime().ok()?.to_zoned(parts.offset().map_or(zone, TimeZone::fixed)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_printed_and_read_as_in_go() {
        let time: Timestamp = "2024-03-05T07:08:09.25Z".parse().unwrap();
        for (layout, hours, text, lost_milliseconds) in [
            (RFC_3339, 0, "2024-03-05T07:08:09Z", 250),
            (RFC_3339, 2, "2024-03-05T09:08:09+02:00", 250),
            ("2006-01-02 15:04:05.000 -0700", 0, "2024-03-05 07:08:09.250 +0000", 0),
            ("20060102T150405.999999999Z07", -3, "20240305T040809.25-03", 0),
            ("Mon Jan _2 3:4:5PM MST 2006", 0, "Tue Mar  5 7:8:9AM UTC 2024", 250),
            ("Monday, 2 January 06 % 15h04", 0, "Tuesday, 5 March 24 % 07h08", 9250),
        ] {
            let layout = Layout::new(layout);
            let zone = TimeZone::fixed(jiff::tz::offset(hours));
            assert_eq!(layout.format(&time.to_zoned(zone)).as_deref(), Some(text));
            let read = layout.parse(text).map(Timestamp::as_millisecond);
            assert_eq!(read, Some(time.as_millisecond() - lost_milliseconds), "{text}");
        }
        assert_eq!(Layout::new(RFC_3339).parse("2024-03-05T07:08:09.25Z"), Some(time));
        assert_eq!(Layout::new(RFC_3339).parse("yesterday"), None);
    }
}
