//! One Subscribe call to the simulated router.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use farside_api::gnmic::Encoding;
use futures::future::try_join_all;
use prost::Message;
use serde_json::{Value, json};
use tokio::time::{Instant, MissedTickBehavior};
use tonic::{Request, Result, Status, Streaming};

use super::Router;
use super::model::{Container, Leaf, element};
use crate::gnmi::*;
use crate::grpc::Responses;

/// How often it looks for changes, and the shortest pause between samples.
const TICK: Duration = Duration::from_millis(100);

struct Session<'a> {
    router: &'a Router,
    list: SubscriptionList,
    sender: &'a Responses,
}

/// One path of a session.
struct PathStream<'a> {
    subscription: &'a Subscription,
    path: Vec<PathElem>,
    /// What was last sent, by path, if only changes are.
    sent: BTreeMap<String, Container>,
}

pub(super) async fn run(
    router: Arc<Router>,
    call: Request<Streaming<Bytes>>,
    sender: Responses,
) -> Result<()> {
    let (metadata, _, mut requests) = call.into_parts();
    let serve = async {
        let first = SubscribeRequest::decode(requests.message().await?.unwrap_or_default());
        let first = first.unwrap_or_default();
        if !router.recording.is_empty() {
            router.requests.lock().push((metadata.into_headers(), first));
            for response in &router.recording {
                let _ = sender.send(Ok(response.clone())).await;
                // gnmic takes up messages in any order, unless they come apart.
                tokio::time::sleep(TICK).await;
            }
            return std::future::pending().await;
        }
        let list = first.subscribe;
        let list =
            list.ok_or_else(|| Status::invalid_argument("the first request must subscribe"))?;
        Session { router: &router, list, sender: &sender }.serve(requests).await
    };
    router.streams.fetch_add(1, Relaxed);
    let _open = OpenStream(&router);
    serve.await
}

/// Counts as one of the router's `streams` until dropped.
struct OpenStream<'a>(&'a Router);

impl Drop for OpenStream<'_> {
    fn drop(&mut self) {
        self.0.streams.fetch_sub(1, Relaxed);
    }
}

impl Session<'_> {
    fn has_encoding(&self, encoding: Encoding) -> bool {
        self.list.encoding == encoding as i32
    }

    async fn serve(&self, mut requests: Streaming<Bytes>) -> Result<()> {
        if self.has_encoding(Encoding::Bytes) {
            return Err(Status::unimplemented("it has no such encoding"));
        }
        let mut streams = Vec::new();
        for subscription in &self.list.subscription {
            let parts = [&self.list.prefix, &subscription.path].into_iter().flatten();
            let path: Vec<_> = parts.flat_map(|part| part.elem.clone()).collect();
            if self.router.read(&path).next().is_none()
                && path.iter().all(|element| element.key.is_empty())
            {
                return Err(Status::not_found("it has no such path"));
            }
            streams.push(PathStream { subscription, path, sent: BTreeMap::new() });
        }
        loop {
            for stream in &mut streams {
                self.sample(stream, true, self.list.updates_only).await?;
            }
            self.send(SubscribeResponse { update: None, sync_response: true }).await?;
            match self.list.mode {
                list_mode::STREAM => {
                    let streams = streams.iter_mut().map(|stream| self.stream(stream));
                    return try_join_all(streams).await.map(drop);
                }
                list_mode::POLL if requests.message().await?.is_some() => {}
                _ => return Ok(()),
            }
        }
    }

    async fn stream(&self, stream: &mut PathStream<'_>) -> Result<()> {
        let interval = match (stream.subscription.mode, stream.subscription.sample_interval) {
            (stream_mode::ON_CHANGE, _) => TICK,
            (_, 0) => Duration::from_secs(1),
            (_, given) => Duration::from_nanos(given).max(TICK),
        };
        let mut ticks = tokio::time::interval_at(Instant::now() + interval, interval);
        let mut last_heartbeat = Instant::now();
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let heartbeat = Duration::from_nanos(stream.subscription.heartbeat_interval);
            let resend = !heartbeat.is_zero() && last_heartbeat.elapsed() >= heartbeat;
            if resend {
                last_heartbeat = Instant::now();
            }
            if !self.router.is_paused.load(Relaxed) {
                self.sample(stream, resend, false).await?;
            }
        }
    }

    async fn sample(&self, stream: &mut PathStream<'_>, resend: bool, silent: bool) -> Result<()> {
        let sends_changes_only = stream.subscription.mode == stream_mode::ON_CHANGE
            || stream.subscription.suppress_redundant;
        let mut before = std::mem::take(&mut stream.sent);
        for mut container in self.router.read(&stream.path) {
            if sends_changes_only {
                let key = Path { elem: container.path.clone(), ..Path::default() }.to_string();
                let previous = before.remove(&key).filter(|_| !resend);
                stream.sent.insert(key, container.clone());
                container.leaves.retain(|leaf| {
                    previous.as_ref().is_none_or(|previous| !previous.leaves.contains(leaf))
                });
            }
            if !silent && !container.leaves.is_empty() {
                self.router.values_sent.fetch_add(container.leaves.len() as u64, Relaxed);
                self.notify(self.encoded(container)).await?;
            }
        }
        for gone in before.into_values() {
            let delete = vec![Path { elem: gone.path, ..Path::default() }];
            self.notify(Notification { delete, ..Notification::default() }).await?;
        }
        Ok(())
    }

    /// JSON gives a container as one value. Otherwise it is a prefix, and each leaf an update.
    fn encoded(&self, Container { path, leaves }: Container) -> Notification {
        let update = |elem, value| Update {
            path: Some(Path { elem, ..Path::default() }),
            val: Some(TypedValue { value: Some(value) }),
        };
        let is_ietf = self.has_encoding(Encoding::JsonIetf);
        if is_ietf || self.has_encoding(Encoding::Json) {
            let value = |leaf| match leaf {
                Leaf::Count(count) if is_ietf => json!(count.to_string()),
                Leaf::Count(count) => json!(count),
                Leaf::Text(text) => json!(text),
            };
            let fields: Value =
                leaves.into_iter().map(|(name, leaf)| (name, value(leaf))).collect();
            let text = fields.to_string().into_bytes();
            let value = if is_ietf { Typed::JsonIetf(text) } else { Typed::Json(text) };
            return Notification { update: vec![update(path, value)], ..Notification::default() };
        }
        let value = |leaf| match (leaf, self.has_encoding(Encoding::Ascii)) {
            (Leaf::Count(count), false) => Typed::Uint(count),
            (Leaf::Count(count), true) => Typed::Ascii(count.to_string()),
            (Leaf::Text(text), false) => Typed::Text(text.into()),
            (Leaf::Text(text), true) => Typed::Ascii(text.into()),
        };
        let update = |(name, leaf)| update(vec![element(name)], value(leaf));
        let update = leaves.into_iter().map(update).collect();
        let prefix = Some(Path { elem: path, ..Path::default() });
        Notification { prefix, update, ..Notification::default() }
    }

    async fn notify(&self, mut notification: Notification) -> Result<()> {
        notification.timestamp = jiff::Timestamp::now().as_nanosecond() as i64;
        if let Some(prefix) = self.list.prefix.as_ref().filter(|prefix| !prefix.target.is_empty()) {
            notification.prefix.get_or_insert_default().target.clone_from(&prefix.target);
        }
        self.send(SubscribeResponse { update: Some(notification), sync_response: false }).await
    }

    async fn send(&self, response: SubscribeResponse) -> Result<()> {
        let sent = self.sender.send(Ok(response.encode_to_vec().into())).await;
        sent.map_err(|_| Status::cancelled("the client has gone"))
    }
}
