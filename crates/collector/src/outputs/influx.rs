//! The output `influxdb`: its line protocol, to the API of version 2.

use std::io::Write;
use std::time::Duration;

use farside_api::gnmic::GnmicDuration;
use farside_api::{Error, Result, permanent};
use serde_json::json;

use super::transformer::now;
use super::{FlushPolicy, Message, Sink, Transformer};
use crate::config::ConfigKeys;
use crate::event::{Event, EventValue};
use crate::http::HttpClient;

pub(super) struct Influx {
    writer: HttpClient,
    is_compressed: bool,
    /// How many nanoseconds a timestamp's unit has.
    unit: i64,
    delete_tag: String,
    lines: String,
}

pub(super) fn open(keys: &mut ConfigKeys) -> Result<(Influx, FlushPolicy)> {
    let mut writer =
        HttpClient::read(keys, "url", "http://localhost:8086", Duration::from_secs(20))?;
    // gnmic's older way to ask for TLS, which checks nothing.
    writer.tls.skip_verify |= keys.take::<bool>("enable-tls")?;
    let org = keys.text("org", "")?;
    let bucket = keys.text("bucket", "")?;
    let precision = keys.text("timestamp-precision", "ns")?;
    let power = ["ns", "us", "ms", "s"].iter().position(|unit| *unit == precision);
    let power = power.ok_or(permanent!("timestamp-precision: it must be s, ms, us or ns"))?;
    let query = [("org", &org), ("bucket", &bucket), ("precision", &precision)];
    for url in &mut writer.urls {
        url.set_path(&format!("{}/api/v2/write", url.path().trim_end_matches('/')));
        url.query_pairs_mut().extend_pairs(query);
    }
    if let Some(token) = keys.take::<Option<String>>("token")? {
        writer.header("authorization", &format!("Token {token}"))?;
    }
    let is_compressed = keys.take("use-gzip")?;
    if is_compressed {
        writer.header("content-encoding", "gzip")?;
    }
    let batch = keys.batch_size("batch-size", 1000)?;
    let linger = GnmicDuration::or(keys.take("flush-timer")?, 10);
    let policy = FlushPolicy { batch, linger, ..FlushPolicy::retrying(keys)? };
    let unit = 1000i64.pow(power as u32);
    let delete_tag = keys.take("delete-tag")?;
    Ok((Influx { writer, is_compressed, unit, delete_tag, lines: String::new() }, policy))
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

/// A name, and its value as it is printed.
type Field<'a> = (&'a String, String);

fn field(value: &EventValue) -> Option<String> {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
    Some(match value {
        EventValue::Int(number) => format!("{number}i"),
        EventValue::Uint(number) => format!("{number}u"),
        EventValue::Float(number) => number.is_finite().then(|| number.to_string())?,
        EventValue::Float32(number) => field(&EventValue::Float((*number).into()))?,
        EventValue::Bool(flag) => flag.to_string(),
        EventValue::Text(text) => quoted(text),
        EventValue::Bytes(bytes) => quoted(&String::from_utf8_lossy(bytes)),
        EventValue::Other(value) => quoted(&json!(value).to_string()),
    })
}

impl Influx {
    fn line(&mut self, event: &Event, delete_tag: Option<&str>, fields: Vec<Field>) -> usize {
        if fields.is_empty() {
            return 0;
        }
        let mut tags = (*event.tags).clone();
        let name = tags.remove("subscription-name").unwrap_or_else(|| event.name.to_string());
        tags.extend(delete_tag.map(|delete_tag| (delete_tag.into(), "true".into())));
        self.lines += &escaped(if name.is_empty() { "default" } else { &name }, ", ");
        for (key, value) in tags.iter().filter(|(key, value)| !key.is_empty() && !value.is_empty())
        {
            self.lines.extend([",", &escaped(key, ", ="), "=", &escaped(value, ", =")]);
        }
        for (index, (name, value)) in fields.iter().enumerate() {
            let separator = if index == 0 { " " } else { "," };
            self.lines.extend([separator, &escaped(name, ", ="), "=", value]);
        }
        let time = if event.timestamp == 0 { now() } else { event.timestamp };
        self.lines += &format!(" {}\n", time / self.unit);
        fields.len()
    }
}

impl Sink for Influx {
    fn take(&mut self, message: &Message, transformer: &Transformer) -> usize {
        let delete_tag = self.delete_tag.clone();
        let mut count = 0;
        for event in transformer.events(message) {
            let values =
                event.values.iter().filter_map(|(name, value)| Some((name, field(value)?)));
            count += self.line(&event, None, values.collect());
            let deletes = event.deletes.iter().filter(|_| !delete_tag.is_empty());
            let deletes = deletes.map(|path| (path, "\"\"".into()));
            count += self.line(&event, Some(&delete_tag), deletes.collect());
        }
        count
    }

    async fn flush(&mut self) -> Result<()> {
        if self.lines.is_empty() {
            return Ok(());
        }
        let mut body = self.lines.clone().into_bytes();
        if self.is_compressed {
            let mut encoder =
                flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(&body).map_err(Error::permanent)?;
            body = encoder.finish().map_err(Error::permanent)?;
        }
        self.writer.post(body).await
    }

    fn clear(&mut self) -> Option<usize> {
        self.lines.clear();
        None
    }
}
