//! The output `otlp`: OpenTelemetry's metrics, over gRPC or HTTP.

mod messages;

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use axum::http::Method;
use farside_api::gnmic::rest::TargetConfig;
use farside_api::gnmic::{GnmicDuration, Labels};
use farside_api::{Error, Result, permanent};
use prost::Message as _;

use self::messages::*;
use super::{FlushPolicy, Message, Sink, Transformer};
use crate::config::ConfigKeys;
use crate::event::{Event, EventValue};
use crate::http::HttpClient;
use crate::processors::Patterns;
use crate::targets::UnaryClient;
use crate::tls::TlsFiles;

const HTTP_PATH: &str = "/v1/metrics";
/// The first of these tags that an event has says which resource it belongs to.
const RESOURCE_TAGS: [&str; 3] = ["device", "target", "source"];

enum Exporter {
    Grpc(Box<UnaryClient>),
    Http { client: HttpClient, compresses: bool },
}

pub(super) struct Otlp {
    exporter: Exporter,
    prefix: String,
    with_subscription: bool,
    strips_slash: bool,
    strings_as_attributes: bool,
    counters: Patterns,
    resource_tags: Vec<String>,
    resource_attributes: Labels,
    buffered: Vec<Event>,
    /// How many values the receiver said that it rejected.
    rejected: Option<usize>,
}

fn exporter(keys: &mut ConfigKeys) -> Result<Exporter> {
    let endpoint = keys.text("endpoint", "")?;
    let timeout: Option<GnmicDuration> = keys.take("timeout")?;
    let tls: Option<TlsFiles> = keys.take("tls")?;
    let headers: Labels = keys.take("headers")?;
    let protocol = keys.text("protocol", "grpc")?;
    let compresses = match keys
        .text("compression", if protocol == "http" { "gzip" } else { "none" })?
        .as_str()
    {
        "gzip" => true,
        "none" => false,
        _ => return Err(permanent!("compression: it must be gzip or none")),
    };
    let exporter = match protocol.as_str() {
        "grpc" => {
            let insecure = tls.is_none();
            let tls = tls.unwrap_or_default();
            let config = TargetConfig {
                address: endpoint.trim_start_matches("dns:///").into(),
                insecure,
                skip_verify: Some(tls.skip_verify),
                tls_ca: tls.ca_file,
                tls_cert: tls.cert_file,
                tls_key: tls.key_file,
                metadata: headers,
                gzip: compresses,
                timeout,
                ..TargetConfig::default()
            };
            UnaryClient::new(config).map(|client| Exporter::Grpc(client.into()))
        }
        "http" => {
            http_exporter(&endpoint, GnmicDuration::or(timeout, 10), tls, headers, compresses)
        }
        _ => return Err(permanent!("protocol: it must be grpc or http")),
    };
    exporter.map_err(|error| error.context("endpoint"))
}

fn http_exporter(
    endpoint: &str,
    timeout: Duration,
    tls: Option<TlsFiles>,
    headers: Labels,
    compresses: bool,
) -> Result<Exporter> {
    let scheme = if tls.is_some() { "https://" } else { "http://" };
    let scheme = if endpoint.contains("://") { "" } else { scheme };
    let mut client = HttpClient::new(&[scheme, endpoint].concat(), timeout)?;
    client.tls = tls.unwrap_or_default();
    client.urls.iter_mut().filter(|url| url.path() == "/").for_each(|url| url.set_path(HTTP_PATH));
    headers.iter().try_for_each(|(name, value)| client.header(name, value))?;
    client.header("content-type", "application/x-protobuf")?;
    if compresses {
        client.header("content-encoding", "gzip")?;
    }
    Ok(Exporter::Http { client, compresses })
}

pub(super) fn open(keys: &mut ConfigKeys) -> Result<(Otlp, FlushPolicy)> {
    let otlp = Otlp {
        exporter: exporter(keys)?,
        prefix: keys.take("metric-prefix")?,
        with_subscription: keys.take("append-subscription-name")?,
        strips_slash: keys.take("strip-leading-underscore")?,
        strings_as_attributes: keys.take("strings-as-attributes")?,
        counters: Patterns::read(keys, "counter-patterns")?,
        resource_tags: keys.take("resource-tag-keys")?,
        resource_attributes: keys.take("resource-attributes")?,
        buffered: Vec::new(),
        rejected: None,
    };
    let batch = keys.batch_size("batch-size", 1000)?;
    let linger = GnmicDuration::or(keys.take("interval")?, 5);
    Ok((otlp, FlushPolicy { batch, linger, ..FlushPolicy::retrying(keys)? }))
}

impl Otlp {
    fn number(&self, value: &EventValue) -> Option<Number> {
        match value {
            EventValue::Text(_) => self.strings_as_attributes.then_some(Number::Double(1.0)),
            EventValue::Int(number) => Some(Number::Int(*number)),
            EventValue::Uint(number) if *number <= i64::MAX as u64 => {
                Some(Number::Int(*number as i64))
            }
            EventValue::Bool(flag) => Some(Number::Int((*flag).into())),
            other => other.number().map(Number::Double),
        }
    }

    fn metric(
        &self,
        event: &Event,
        name: &str,
        value: &EventValue,
        on_resource: &BTreeMap<&String, &String>,
    ) -> Metric {
        let tags = event.tags.iter().filter(|(key, _)| !on_resource.contains_key(key));
        let text = value.text().map(|text| KeyValue::new(("value", text)));
        let attributes = tags.map(KeyValue::new).chain(text).collect();
        let point =
            Some(DataPoint { time: event.timestamp as u64, value: self.number(value), attributes });
        let path =
            name.strip_prefix('/').filter(|_| self.strips_slash).unwrap_or(name).replace('/', "_");
        let prefix = Some(&*self.prefix).filter(|prefix| !prefix.is_empty());
        let parts = [prefix, self.with_subscription.then_some(&*event.name), Some(&*path)];
        let metric_name = Vec::from_iter(parts.into_iter().flatten()).join("_").replace('-', "_");
        let (gauge, sum) = match value.text().is_none() && self.counters.matches_name(name) {
            true => (None, Some(Points { point, temporality: CUMULATIVE, is_monotonic: true })),
            false => (Some(Points { point, ..Points::default() }), None),
        };
        Metric { name: metric_name, gauge, sum }
    }

    fn resource(&self, events: &[&Event]) -> ResourceMetrics {
        // A tag on which the events differ stays on each point.
        let shared = self.resource_tags.iter().filter_map(|key| {
            let mut values = events.iter().filter_map(|event| event.tags.get(key));
            let first = values.next()?;
            values.all(|value| value == first).then_some((key, first))
        });
        let shared = BTreeMap::from_iter(shared);
        let mut metrics = Vec::new();
        for event in events {
            metrics.extend(
                event.values.iter().map(|(name, value)| self.metric(event, name, value, &shared)),
            );
        }
        let attributes =
            shared.into_iter().chain(&self.resource_attributes).map(KeyValue::new).collect();
        // Queries that select by the scope go on working.
        let scope = Some(Text { text: Some("gNMIc".into()) });
        ResourceMetrics {
            resource: Some(Resource { attributes }),
            scope: Some(ScopeMetrics { scope, metrics }),
        }
    }

    fn request(&self) -> ExportRequest {
        let mut by_resource = BTreeMap::<_, Vec<_>>::new();
        for event in &self.buffered {
            let mut names = RESOURCE_TAGS.iter().filter_map(|tag| event.tags.get(*tag));
            by_resource.entry(names.find(|name| !name.is_empty())).or_default().push(event);
        }
        ExportRequest {
            resources: by_resource.values().map(|events| self.resource(events)).collect(),
        }
    }
}

impl Sink for Otlp {
    fn take(&mut self, message: &Message, transformer: &Transformer) -> usize {
        let mut events = transformer.events(message);
        events.retain_mut(|event| {
            event.values.retain(|_, value| self.number(value).is_some());
            !event.values.is_empty()
        });
        let count = events.iter().map(|event| event.values.len()).sum();
        self.buffered.extend(events);
        count
    }

    async fn flush(&mut self) -> Result<()> {
        if self.buffered.is_empty() {
            return Ok(());
        }
        let mut body = self.request().encode_to_vec();
        let response = match &mut self.exporter {
            Exporter::Grpc(client) => client.call(EXPORT, body.into()).await?,
            Exporter::Http { client, compresses } => {
                if *compresses {
                    let mut encoder =
                        flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                    body = encoder
                        .write_all(&body)
                        .and_then(|()| encoder.finish())
                        .map_err(Error::permanent)?;
                }
                client.request(Method::POST, body, 1 << 20).await?.into()
            }
        };
        let partial =
            ExportResponse::decode(response).ok().and_then(|response| response.partial_success);
        self.rejected =
            partial.and_then(|partial| partial.rejected.try_into().ok()).filter(|count| *count > 0);
        self.rejected
            .map_or(Ok(()), |_| Err(permanent!("the receiver rejects some values; see its log")))
    }

    fn clear(&mut self) -> Option<usize> {
        self.buffered.clear();
        self.rejected.take()
    }
}
