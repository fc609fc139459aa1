//! From a subscription's entry to gNMI's request.

use std::sync::Arc;
use std::time::Duration;

use farside_api::gnmic::rest::SubscriptionConfig;
use farside_api::gnmic::{Encoding, GnmicDuration};
use farside_api::{Result, permanent};
use jiff::Timestamp;
use serde_json::Value;

use super::defaults::normalize;
use crate::config::ConfigKeys;
use crate::gnmi::{
    self, Extension, History, Level, Model, Path, SubscribeRequest, SubscriptionList, TimeRange,
    list_mode, stream_mode,
};

pub(crate) struct Subscription {
    request: Arc<Request>,
    /// Each request names the target that it goes to.
    sets_target: bool,
    pub outputs: Vec<String>,
}

impl Subscription {
    pub fn read(entry: &Value) -> Result<(Self, ConfigKeys)> {
        let mut keys = ConfigKeys::new(entry)?;
        normalize(&mut keys.unread);
        let config: SubscriptionConfig = keys.take_rest()?;
        let request = Request::new(&config)?.into();
        let sets_target = config.set_target && config.target.is_empty();
        Ok((Self { request, sets_target, outputs: config.outputs }, keys))
    }

    pub fn target(&self) -> &str {
        self.request.list.prefix.as_ref().map_or("", |prefix| &prefix.target)
    }

    pub fn request(&self, target: &str) -> Arc<Request> {
        let mut request = self.request.clone();
        if self.sets_target {
            Arc::make_mut(&mut request).list.prefix.get_or_insert_default().target = target.into();
        }
        request
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Request {
    list: SubscriptionList,
    extension: Vec<Extension>,
    encoding: Option<Encoding>,
    pub poll_every: Option<Duration>,
}

/// `prefix` comes before each path.
fn paths(
    config: &SubscriptionConfig,
    is_stream: bool,
    prefix: &Path,
) -> Result<Vec<gnmi::Subscription>> {
    let nanoseconds = |span: Option<GnmicDuration>| {
        span.filter(|_| is_stream).map_or(0, |span| span.0.max(0).unsigned_abs())
    };
    let mode = match config.stream_mode.to_uppercase().replace('-', "_").as_str() {
        "" | "TARGET_DEFINED" => stream_mode::TARGET_DEFINED,
        "ON_CHANGE" => stream_mode::ON_CHANGE,
        "SAMPLE" => stream_mode::SAMPLE,
        _ => return Err(permanent!("stream-mode: it must be target-defined, on-change or sample")),
    };
    let subscription = |text: &String| {
        let mut path: Path = text.parse()?;
        path.elem.splice(..0, prefix.elem.clone());
        if path.origin.is_empty() {
            path.origin.clone_from(&prefix.origin);
        }
        let has_heartbeat = mode != stream_mode::SAMPLE || config.suppress_redundant;
        let is_sampled = mode != stream_mode::ON_CHANGE;
        Ok(gnmi::Subscription {
            path: Some(path),
            mode: if is_stream { mode } else { stream_mode::TARGET_DEFINED },
            sample_interval: nanoseconds(config.sample_interval.filter(|_| is_sampled)),
            suppress_redundant: config.suppress_redundant && is_stream && is_sampled,
            heartbeat_interval: nanoseconds(config.heartbeat_interval.filter(|_| has_heartbeat)),
        })
    };
    config.paths.iter().map(subscription).collect()
}

impl Request {
    pub fn new(config: &SubscriptionConfig) -> Result<Self> {
        let mode = match config.mode.to_uppercase().as_str() {
            "" | "STREAM" => list_mode::STREAM,
            "ONCE" => list_mode::ONCE,
            "POLL" => list_mode::POLL,
            _ => return Err(permanent!("mode: it must be stream, once or poll")),
        };
        let mut subscription = paths(config, mode == list_mode::STREAM, &Path::default())?;
        for inner in &config.stream_subscriptions {
            subscription.extend(paths(inner, mode == list_mode::STREAM, &inner.prefix.parse()?)?);
        }
        if subscription.is_empty() && config.prefix.is_empty() {
            return Err(permanent!("it has no paths"));
        }
        // Some targets insist on a prefix, even an empty one, which `/` gives.
        let prefix = Some(Path { target: config.target.clone(), ..config.prefix.parse()? })
            .filter(|_| !config.prefix.is_empty() || !config.target.is_empty());
        // Go writes a time that is not set as one in the year 1, which is out of range.
        let time = |time: Option<Timestamp>| i64::try_from(time?.as_nanosecond()).ok();
        let given = config.history.clone().unwrap_or_default();
        let history = match (time(given.snapshot), time(given.start), time(given.end)) {
            (_, None, Some(_)) => return Err(permanent!("history: an end needs a start")),
            (None, None, None) => None,
            (None, Some(start), end) => {
                let range = Some(TimeRange { start, end: end.unwrap_or(i64::MAX) });
                Some(History { snapshot_time: None, range })
            }
            (snapshot_time, ..) => Some(History { snapshot_time, range: None }),
        };
        let depth = (config.depth > 0).then_some(Level { value: config.depth });
        let mut extension =
            vec![Extension { history, depth: None }, Extension { history: None, depth }];
        extension.retain(|extension| *extension != Extension::default());
        Ok(Self {
            list: SubscriptionList {
                prefix,
                subscription,
                qos: config.qos.map(|value| Level { value }),
                mode,
                use_models: config.models.iter().map(|name| Model { name: name.clone() }).collect(),
                encoding: 0,
                updates_only: config.updates_only,
            },
            extension,
            encoding: config.encoding,
            poll_every: (mode == list_mode::POLL)
                .then(|| GnmicDuration::or(config.sample_interval, 10)),
        })
    }

    /// Whether the target is meant to end its stream.
    pub fn is_finite(&self) -> bool {
        self.list.mode == list_mode::ONCE
            || self.extension.iter().any(|extension| extension.history.is_some())
    }

    pub fn message(&self, default: Option<Encoding>) -> SubscribeRequest {
        let encoding = self.encoding.or(default).unwrap_or_default() as i32;
        let subscribe = Some(SubscriptionList { encoding, ..self.list.clone() });
        SubscribeRequest { subscribe, poll: None, extension: self.extension.clone() }
    }
}
