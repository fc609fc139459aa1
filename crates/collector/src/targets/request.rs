//! From a subscription's entry to gNMI's request.

use std::time::Duration;

use farside_api::gnmic::rest::SubscriptionConfig;
use farside_api::gnmic::{Encoding, Span};
use jiff::Timestamp;

use crate::gnmi::{
    Extension, History, Level, Path, SubscribeRequest, Subscription, SubscriptionList, TimeRange,
    list_mode, stream_mode,
};

#[derive(Debug, PartialEq)]
pub(crate) struct Request {
    list: SubscriptionList,
    extension: Vec<Extension>,
    encoding: Option<Encoding>,
    pub poll_every: Option<Duration>,
}

/// `stem` comes before each path.
fn paths(
    own: &SubscriptionConfig,
    is_stream: bool,
    stem: &Path,
) -> Result<Vec<Subscription>, String> {
    let nanoseconds = |span: Option<Span>| {
        span.filter(|_| is_stream).map_or(0, |own| own.0.max(0).unsigned_abs())
    };
    let mode = match own.stream_mode.to_uppercase().replace('-', "_").as_str() {
        "" | "TARGET_DEFINED" => stream_mode::TARGET_DEFINED,
        "ON_CHANGE" => stream_mode::ON_CHANGE,
        "SAMPLE" => stream_mode::SAMPLE,
        _ => return Err("stream-mode: it must be target-defined, on-change or sample".into()),
    };
    let subscription = |text: &String| {
        let mut path: Path = text.parse()?;
        path.elem.splice(..0, stem.elem.clone());
        if path.origin.is_empty() {
            path.origin.clone_from(&stem.origin);
        }
        Ok(Subscription {
            path: Some(path),
            mode: if is_stream { mode } else { stream_mode::TARGET_DEFINED },
            sample_interval: nanoseconds(
                own.sample_interval.filter(|_| mode != stream_mode::ON_CHANGE),
            ),
            suppress_redundant: own.suppress_redundant
                && is_stream
                && mode != stream_mode::ON_CHANGE,
            heartbeat_interval: nanoseconds(own.heartbeat_interval),
        })
    };
    own.paths.iter().map(subscription).collect()
}

impl Request {
    pub fn new(own: &SubscriptionConfig) -> Result<Self, String> {
        let mode = match own.mode.to_uppercase().as_str() {
            "" | "STREAM" => list_mode::STREAM,
            "ONCE" => list_mode::ONCE,
            "POLL" => list_mode::POLL,
            _ => return Err("mode: it must be stream, once or poll".into()),
        };
        let mut subscription = paths(own, mode == list_mode::STREAM, &Path::default())?;
        for inner in &own.stream_subscriptions {
            subscription.extend(paths(inner, mode == list_mode::STREAM, &inner.prefix.parse()?)?);
        }
        if subscription.is_empty() {
            return Err("it has no paths".into());
        }
        let prefix = Some(Path { target: own.target.clone(), ..own.prefix.parse()? })
            .filter(|own| *own != Path::default());
        // Go writes a time that is not set as one in the year 1, which is out of range.
        let time = |own: Option<Timestamp>| i64::try_from(own?.as_nanosecond()).ok();
        if own
            .history
            .as_ref()
            .is_some_and(|own| time(own.end).is_some() && time(own.start).is_none())
        {
            return Err("history: an end needs a start".into());
        }
        let history =
            own.history.as_ref().and_then(|own| match (time(own.snapshot), time(own.start)) {
                (None, None) => None,
                (None, Some(start)) => Some(History {
                    snapshot_time: None,
                    range: Some(TimeRange { start, end: time(own.end).unwrap_or(i64::MAX) }),
                }),
                (snapshot_time, _) => Some(History { snapshot_time, range: None }),
            });
        let depth = (own.depth > 0).then_some(Level { value: own.depth });
        let extension = [Extension { history, depth: None }, Extension { history: None, depth }];
        Ok(Self {
            list: SubscriptionList {
                prefix,
                subscription,
                qos: own.qos.map(|value| Level { value }),
                mode,
                encoding: 0,
                updates_only: own.updates_only,
            },
            extension: extension.into_iter().filter(|own| *own != Extension::default()).collect(),
            encoding: own.encoding,
            poll_every: (mode == list_mode::POLL).then(|| Span::or(own.sample_interval, 10)),
        })
    }

    /// Whether the target is meant to end its stream.
    pub fn ends(&self) -> bool {
        self.list.mode == list_mode::ONCE || self.extension.iter().any(|own| own.history.is_some())
    }

    pub fn message(&self, usual: Option<Encoding>) -> SubscribeRequest {
        let encoding = self.encoding.or(usual).unwrap_or_default() as i32;
        SubscribeRequest {
            subscribe: Some(SubscriptionList { encoding, ..self.list.clone() }),
            poll: None,
            extension: self.extension.clone(),
        }
    }
}
