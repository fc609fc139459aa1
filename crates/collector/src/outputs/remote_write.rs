//! The output `prometheus_write`.

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::gnmic::{GnmicDuration, Labels};
use farside_api::{Error, Result};
use serde::Deserialize;

use super::builder::MetricBuilder;
use super::{FlushPolicy, Message, Sink, Transformer};
use crate::config::ConfigKeys;
use crate::http::HttpClient;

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
#[serde(default)]
struct BasicAuth {
    username: String,
    password: String,
}

#[derive(Deserialize)]
struct Authorization {
    #[serde(rename = "type")]
    scheme: Option<String>,
    credentials: String,
}

pub(super) struct RemoteWrite {
    writer: HttpClient,
    builder: MetricBuilder,
    batch_size: usize,
    buffered: Vec<Vec<u8>>,
}

pub(super) fn open(keys: &mut ConfigKeys) -> Result<(RemoteWrite, FlushPolicy)> {
    let timeout = GnmicDuration::or(keys.take("timeout")?, 10);
    let mut writer = HttpClient::read(keys, "url", "", timeout)?;
    writer.header("content-type", "application/x-protobuf")?;
    writer.header("content-encoding", "snappy")?;
    writer.header("x-prometheus-remote-write-version", "0.1.0")?;
    if let Some(BasicAuth { username, password }) = keys.take("authentication")? {
        let encoded = BASE64_STANDARD.encode(format!("{username}:{password}"));
        writer.header("authorization", &format!("Basic {encoded}"))?;
    }
    if let Some(Authorization { scheme, credentials }) = keys.take("authorization")? {
        let scheme = scheme.as_deref().unwrap_or("Bearer");
        writer.header("authorization", &format!("{scheme} {credentials}"))?;
    }
    for (name, value) in keys.take::<Labels>("headers")? {
        writer.header(&name, &value)?;
    }
    let batch_size = keys.batch_size("max-time-series-per-write", 500)?;
    let linger = GnmicDuration::or(keys.take("interval")?, 10);
    let policy = FlushPolicy { batch: batch_size, linger, ..FlushPolicy::retrying(keys)? };
    let builder = MetricBuilder::read(keys)?;
    Ok((RemoteWrite { writer, builder, batch_size, buffered: Vec::new() }, policy))
}

impl Sink for RemoteWrite {
    fn take(&mut self, message: &Message, transformer: &Transformer) -> usize {
        let before = self.buffered.len();
        for event in transformer.events(message) {
            let shared = self.builder.labels(&event);
            for (name, value) in self.builder.samples(&event) {
                let set = shared.iter().filter(|(_, value)| !value.is_empty());
                let mut labels: Labels =
                    set.map(|(name, value)| (name.clone(), (*value).into())).collect();
                labels.insert("__name__".into(), self.builder.metric(&event.name, name));
                let sample = Some(Sample { value, milliseconds: event.timestamp / 1_000_000 });
                self.buffered.push(prost::Message::encode_to_vec(&Series { labels, sample }));
            }
        }
        self.buffered.len() - before
    }

    async fn flush(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while !self.buffered.is_empty() {
            let count = self.buffered.len().min(self.batch_size);
            let series = self.buffered[..count].to_vec();
            let body = prost::Message::encode_to_vec(&WriteRequest { series });
            let body = snap::raw::Encoder::new().compress_vec(&body).map_err(Error::permanent)?;
            match self.writer.post(body).await {
                Ok(()) => {}
                // One sample that is out of order must not cost the rest.
                Err(error) if error.is_permanent() => outcome = Err(error),
                Err(error) => return Err(error),
            }
            self.buffered.drain(..count);
        }
        outcome
    }

    fn clear(&mut self) -> Option<usize> {
        self.buffered.clear();
        None
    }
}
