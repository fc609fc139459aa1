//! The output `influxdb`: its line protocol, to the API of version 2.

use std::io::Write;
use std::time::Duration;

use farside_api::gnmic::Span;
use serde_json::json;

use super::post::Poster;
use super::{Fault, Message, Pace, Shaper, Sink, now};
use crate::event::{Datum, Event};
use crate::settings::Keys;

pub(super) struct Influx {
    poster: Poster,
    is_compressed: bool,
    /// How many nanoseconds a timestamp's unit has.
    unit: i64,
    delete_tag: String,
    lines: String,
}

pub(super) fn open(keys: &mut Keys) -> Result<(Influx, Pace), String> {
    let mut poster = Poster::read(keys, "http://localhost:8086", Duration::from_secs(20))?;
    let (org, bucket, precision) =
        (keys.text("org", "")?, keys.text("bucket", "")?, keys.text("timestamp-precision", "ns")?);
    let power = ["ns", "us", "ms", "s"]
        .iter()
        .position(|own| *own == precision)
        .ok_or("timestamp-precision: it must be s, ms, us or ns")?;
    for url in &mut poster.urls {
        url.set_path(&format!("{}/api/v2/write", url.path().trim_end_matches('/')));
        url.query_pairs_mut().extend_pairs([
            ("org", &org),
            ("bucket", &bucket),
            ("precision", &precision),
        ]);
    }
    if let Some(token) = keys.take::<Option<String>>("token")? {
        poster.header("authorization", &format!("Token {token}"))?;
    }
    let is_compressed = keys.take("use-gzip")?;
    if is_compressed {
        poster.header("content-encoding", "gzip")?;
    }
    let batch = Some(keys.take("batch-size")?).filter(|own| *own > 0).unwrap_or(1000).min(100_000);
    let pace =
        Pace { batch, linger: Span::or(keys.take("flush-timer")?, 10), ..Pace::retrying(keys)? };
    Ok((
        Influx {
            poster,
            is_compressed,
            unit: 1000i64.pow(power as u32),
            delete_tag: keys.take("delete-tag")?,
            lines: String::new(),
        },
        pace,
    ))
}

/// A name or a tag's value, which must not end its part of the line, nor the line.
fn escaped(text: &str, special: &str) -> String {
    let mut all = String::with_capacity(text.len());
    let mut rest = text.chars().peekable();
    while let Some(c) = rest.next() {
        match c {
            '\n' => all.push_str(r"\n"),
            '\r' => all.push_str(r"\r"),
            // Nothing escapes a backslash, and here it would escape what follows.
            '\\' if rest.peek().is_none_or(|next| special.contains(*next)) => all.push('/'),
            c if special.contains(c) => all.extend(['\\', c]),
            c => all.push(c),
        }
    }
    all
}

fn field(value: &Datum) -> Option<String> {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
    Some(match value {
        Datum::Int(number) => format!("{number}i"),
        Datum::Uint(number) => format!("{number}u"),
        Datum::Float(number) => number.is_finite().then(|| number.to_string())?,
        Datum::Bool(truth) => truth.to_string(),
        Datum::Text(text) => quoted(text),
        Datum::Bytes(bytes) => quoted(&String::from_utf8_lossy(bytes)),
        Datum::Other(value) => quoted(&json!(value).to_string()),
    })
}

impl Influx {
    fn line(&mut self, event: &Event, mark: Option<&str>, fields: Vec<(&String, String)>) -> usize {
        if fields.is_empty() {
            return 0;
        }
        let mut tags = (*event.tags).clone();
        let name = tags.remove("subscription-name").unwrap_or_else(|| event.name.to_string());
        tags.extend(mark.map(|mark| (mark.into(), "true".into())));
        self.lines += &escaped(if name.is_empty() { "default" } else { &name }, ", ");
        for (name, value) in
            tags.iter().filter(|(name, value)| !name.is_empty() && !value.is_empty())
        {
            self.lines.extend([",", &escaped(name, ", ="), "=", &escaped(value, ", =")]);
        }
        for (at, (name, value)) in fields.iter().enumerate() {
            self.lines.extend([if at == 0 { " " } else { "," }, &escaped(name, ", ="), "=", value]);
        }
        let time = if event.timestamp == 0 { now() } else { event.timestamp };
        self.lines += &format!(" {}\n", time / self.unit);
        fields.len()
    }
}

impl Sink for Influx {
    fn take(&mut self, message: &Message, shaper: &Shaper) -> usize {
        let (mark, mut count) = (self.delete_tag.clone(), 0);
        for event in shaper.events(message) {
            count += self.line(
                &event,
                None,
                event
                    .values
                    .iter()
                    .filter_map(|(name, value)| Some((name, field(value)?)))
                    .collect(),
            );
            count += self.line(
                &event,
                Some(&mark),
                event
                    .deletes
                    .iter()
                    .filter(|_| !mark.is_empty())
                    .map(|path| (path, "\"\"".into()))
                    .collect(),
            );
        }
        count
    }

    async fn flush(&mut self) -> Result<(), Fault> {
        if self.lines.is_empty() {
            return Ok(());
        }
        let mut body = self.lines.clone().into_bytes();
        if self.is_compressed {
            let mut encoder =
                flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            body = encoder
                .write_all(&body)
                .and_then(|()| encoder.finish())
                .map_err(|error| Fault::Lasting(error.to_string()))?;
        }
        self.poster.post(body).await
    }

    fn clear(&mut self) {
        self.lines.clear();
    }
}
