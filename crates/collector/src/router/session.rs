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
use tokio::sync::mpsc::Sender;
use tokio::time::{Instant, MissedTickBehavior};
use tonic::{Status, Streaming};

use super::Router;
use super::model::{Container, Leaf};
use crate::gnmi::*;

/// How often it looks for changes, and the shortest pause between samples.
const TICK: Duration = Duration::from_millis(100);

struct Session<'a> {
    router: &'a Router,
    list: SubscriptionList,
    sender: &'a Sender<Result<Bytes, Status>>,
}

/// One path of a session.
struct Feed<'a> {
    own: &'a Subscription,
    path: Vec<PathElem>,
    /// What was last sent, by path, if only changes are.
    sent: BTreeMap<String, Container>,
}

pub(super) async fn run(
    router: Arc<Router>,
    mut requests: Streaming<Bytes>,
    sender: Sender<Result<Bytes, Status>>,
) {
    let serve = async {
        let first = SubscribeRequest::decode(requests.message().await?.unwrap_or_default())
            .ok()
            .and_then(|own| own.subscribe);
        let list =
            first.ok_or_else(|| Status::invalid_argument("the first request must subscribe"))?;
        Session { router: &router, list, sender: &sender }.serve(requests).await
    };
    router.streams.fetch_add(1, Relaxed);
    tokio::select! {
        outcome = serve => if let Err(status) = outcome { drop(sender.send(Err(status)).await) },
        () = sender.closed() => {}
    }
    router.streams.fetch_sub(1, Relaxed);
}

impl Session<'_> {
    fn is(&self, encoding: Encoding) -> bool {
        self.list.encoding == encoding as i32
    }

    async fn serve(&self, mut requests: Streaming<Bytes>) -> Result<(), Status> {
        if self.is(Encoding::Bytes) {
            return Err(Status::unimplemented("it has no such encoding"));
        }
        let mut feeds = Vec::new();
        for own in &self.list.subscription {
            let path: Vec<_> = [&self.list.prefix, &own.path]
                .into_iter()
                .flatten()
                .flat_map(|own| own.elem.clone())
                .collect();
            if self.router.read(&path).next().is_none() && path.iter().all(|own| own.key.is_empty())
            {
                return Err(Status::not_found("it has no such path"));
            }
            feeds.push(Feed { own, path, sent: BTreeMap::new() });
        }
        loop {
            for feed in &mut feeds {
                self.sample(feed, true, self.list.updates_only).await?;
            }
            self.send(SubscribeResponse { update: None, sync_response: true }).await?;
            match self.list.mode {
                list_mode::STREAM => {
                    return try_join_all(feeds.iter_mut().map(|feed| self.stream(feed)))
                        .await
                        .map(drop);
                }
                list_mode::POLL if requests.message().await?.is_some() => {}
                _ => return Ok(()),
            }
        }
    }

    async fn stream(&self, feed: &mut Feed<'_>) -> Result<(), Status> {
        let pause = match (feed.own.mode, feed.own.sample_interval) {
            (stream_mode::ON_CHANGE, _) => TICK,
            (_, 0) => Duration::from_secs(1),
            (_, given) => Duration::from_nanos(given).max(TICK),
        };
        let (mut ticks, mut beat) =
            (tokio::time::interval_at(Instant::now() + pause, pause), Instant::now());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let is_whole = feed.own.heartbeat_interval > 0
                && beat.elapsed() >= Duration::from_nanos(feed.own.heartbeat_interval);
            if is_whole {
                beat = Instant::now();
            }
            if !self.router.is_paused.load(Relaxed) {
                self.sample(feed, is_whole, false).await?;
            }
        }
    }

    async fn sample(
        &self,
        feed: &mut Feed<'_>,
        is_whole: bool,
        is_silent: bool,
    ) -> Result<(), Status> {
        let remembers = feed.own.mode == stream_mode::ON_CHANGE || feed.own.suppress_redundant;
        let mut before = std::mem::take(&mut feed.sent);
        for mut container in self.router.read(&feed.path) {
            if remembers {
                let key = Path { elem: container.path.clone(), ..Path::default() }.to_string();
                let known = before.remove(&key).filter(|_| !is_whole);
                feed.sent.insert(key, container.clone());
                container
                    .leaves
                    .retain(|leaf| known.as_ref().is_none_or(|known| !known.leaves.contains(leaf)));
            }
            if !is_silent && !container.leaves.is_empty() {
                self.router.values_sent.fetch_add(container.leaves.len() as u64, Relaxed);
                self.notify(self.encoded(container)).await?;
            }
        }
        for gone in before.into_values() {
            self.notify(Notification {
                delete: vec![Path { elem: gone.path, ..Path::default() }],
                ..Notification::default()
            })
            .await?;
        }
        Ok(())
    }

    /// JSON gives a container as one value. Otherwise it is a prefix, and each leaf an update.
    fn encoded(&self, Container { path, leaves }: Container) -> Notification {
        let update = |elem, value| Update {
            path: Some(Path { elem, ..Path::default() }),
            val: Some(TypedValue { value: Some(value) }),
        };
        let is_ietf = self.is(Encoding::JsonIetf);
        if is_ietf || self.is(Encoding::Json) {
            let value = |leaf| match leaf {
                Leaf::Count(count) if is_ietf => json!(count.to_string()),
                Leaf::Count(count) => json!(count),
                Leaf::Word(word) => json!(word),
            };
            let text = leaves
                .into_iter()
                .map(|(name, leaf)| (name, value(leaf)))
                .collect::<Value>()
                .to_string()
                .into_bytes();
            return Notification {
                update: vec![update(
                    path,
                    if is_ietf { Typed::JsonIetf(text) } else { Typed::Json(text) },
                )],
                ..Notification::default()
            };
        }
        let value = |leaf| match (leaf, self.is(Encoding::Ascii)) {
            (Leaf::Count(count), false) => Typed::Uint(count),
            (Leaf::Count(count), true) => Typed::Ascii(count.to_string()),
            (Leaf::Word(word), false) => Typed::Text(word.into()),
            (Leaf::Word(word), true) => Typed::Ascii(word.into()),
        };
        let update = leaves
            .into_iter()
            .map(|(name, leaf)| {
                update(vec![PathElem { name: name.into(), ..PathElem::default() }], value(leaf))
            })
            .collect();
        Notification {
            prefix: Some(Path { elem: path, ..Path::default() }),
            update,
            ..Notification::default()
        }
    }

    async fn notify(&self, mut own: Notification) -> Result<(), Status> {
        own.timestamp = jiff::Timestamp::now().as_nanosecond() as i64;
        if let Some(asked) = self.list.prefix.as_ref().filter(|asked| !asked.target.is_empty()) {
            own.prefix.get_or_insert_default().target.clone_from(&asked.target);
        }
        self.send(SubscribeResponse { update: Some(own), sync_response: false }).await
    }

    async fn send(&self, response: SubscribeResponse) -> Result<(), Status> {
        self.sender
            .send(Ok(response.encode_to_vec().into()))
            .await
            .map_err(|_| Status::cancelled("the client has gone"))
    }
}
