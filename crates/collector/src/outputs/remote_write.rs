//! The output `prometheus_write`.

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::gnmic::{Labels, Span};
use serde::Deserialize;

use super::naming::Naming;
use super::post::Poster;
use super::{Fault, Message, Pace, Shaper, Sink};
use crate::settings::Keys;

#[derive(Clone, PartialEq, prost::Message)]
struct WriteRequest {
    /// Each is a [`Series`], which is far smaller once encoded.
    #[prost(bytes = "vec", repeated, tag = "1")]
    series: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Series {
    /// Prometheus wants them in order. A map's entries look on the wire as its labels do.
    #[prost(btree_map = "string, string", tag = "1")]
    labels: Labels,
    #[prost(message, optional, tag = "2")]
    sample: Option<Sample>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Sample {
    #[prost(double, tag = "1")]
    value: f64,
    #[prost(int64, tag = "2")]
    milliseconds: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Basic {
    username: String,
    password: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Token {
    #[serde(rename = "type")]
    scheme: Option<String>,
    credentials: String,
}

pub(super) struct RemoteWrite {
    poster: Poster,
    naming: Naming,
    most: usize,
    held: Vec<Vec<u8>>,
}

pub(super) fn open(keys: &mut Keys) -> Result<(RemoteWrite, Pace), String> {
    let timeout = Span::or(keys.take("timeout")?, 10);
    let mut poster = Poster::read(keys, "", timeout)?;
    for (name, value) in [
        ("content-type", "application/x-protobuf"),
        ("content-encoding", "snappy"),
        ("x-prometheus-remote-write-version", "0.1.0"),
    ] {
        poster.header(name, value)?;
    }
    if let Some(Basic { username, password }) = keys.take("authentication")? {
        poster.header(
            "authorization",
            &format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}"))),
        )?;
    }
    if let Some(Token { scheme, credentials }) = keys.take("authorization")? {
        poster.header(
            "authorization",
            &format!("{} {credentials}", scheme.as_deref().unwrap_or("Bearer")),
        )?;
    }
    keys.take::<Labels>("headers")?
        .iter()
        .try_for_each(|(name, value)| poster.header(name, value))?;
    let most = Some(keys.take("max-time-series-per-write")?)
        .filter(|own| *own > 0)
        .unwrap_or(500)
        .min(100_000);
    let pace =
        Pace { batch: most, linger: Span::or(keys.take("interval")?, 10), ..Pace::retrying(keys)? };
    Ok((RemoteWrite { poster, naming: Naming::read(keys)?, most, held: Vec::new() }, pace))
}

impl Sink for RemoteWrite {
    fn take(&mut self, message: &Message, shaper: &Shaper) -> usize {
        let before = self.held.len();
        for event in shaper.events(message) {
            let shared = self.naming.labels(&event);
            for (name, value) in event
                .values
                .iter()
                .filter_map(|(name, value)| Some((name, self.naming.sample(value)?)))
            {
                let mut labels: Labels = shared
                    .iter()
                    .filter(|(_, own)| !own.is_empty())
                    .map(|(name, own)| (name.clone(), (*own).into()))
                    .collect();
                labels.insert("__name__".into(), self.naming.metric(&event.name, name));
                let sample = Some(Sample { value, milliseconds: event.timestamp / 1_000_000 });
                self.held.push(prost::Message::encode_to_vec(&Series { labels, sample }));
            }
        }
        self.held.len() - before
    }

    async fn flush(&mut self) -> Result<(), Fault> {
        let mut outcome = Ok(());
        while !self.held.is_empty() {
            let count = self.held.len().min(self.most);
            let body = prost::Message::encode_to_vec(&WriteRequest {
                series: self.held[..count].to_vec(),
            });
            let body = snap::raw::Encoder::new()
                .compress_vec(&body)
                .map_err(|error| Fault::Lasting(error.to_string()))?;
            match self.poster.post(body).await {
                Ok(()) => {}
                // One sample that is out of order must not cost the rest.
                refused @ Err(Fault::Lasting(_)) => outcome = refused,
                passing => return passing,
            }
            self.held.drain(..count);
        }
        outcome
    }

    fn clear(&mut self) {
        self.held.clear();
    }
}
