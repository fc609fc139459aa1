//! gNMI's Capabilities, Get and Subscribe.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::try_join_all;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Semaphore, broadcast};
use tokio::time::MissedTickBehavior;
use tonic::{Result, Status, Streaming};

use super::cache::{Cache, Query, join};
use crate::gnmi::*;
use crate::grpc::{self, Responses};

const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
const DEFAULT_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// In one request.
const MAX_PATHS: usize = 1000;

pub(super) struct Service {
    pub cache: Mutex<Cache>,
    pub changes: broadcast::Sender<Arc<Notification>>,
    pub subscriptions: Arc<Semaphore>,
}

fn query<'a>(
    prefix: Option<&Path>,
    paths: impl Iterator<Item = Option<&'a Path>>,
) -> Result<Query> {
    let paths = Vec::from_iter(paths.take(MAX_PATHS + 1).map(|path| join(prefix, path)));
    if paths.len() > MAX_PATHS {
        return Err(Status::invalid_argument(format!("ask for at most {MAX_PATHS} paths")));
    }
    Ok(Query { target: prefix.map(|prefix| prefix.target.clone()).unwrap_or_default(), paths })
}

async fn send(to: &Responses, update: Option<Notification>) -> Result<()> {
    let response = SubscribeResponse { sync_response: update.is_none(), update };
    to.send(Ok(response.encode_to_vec().into())).await.map_err(|_| Status::cancelled("it hung up"))
}

impl Service {
    pub async fn handle(self: Arc<Self>, request: grpc::Request) -> grpc::Response {
        match request.uri().path() {
            CAPABILITIES => grpc::unary(request, |_| Ok(capabilities())).await,
            GET => grpc::unary(request, move |request| self.get(request)).await,
            SUBSCRIBE => {
                let run = async move |call: tonic::Request<_>, to: Responses| {
                    self.subscribe(call.into_inner(), &to).await
                };
                grpc::streaming(request, run).await
            }
            _ => Status::unimplemented("it has only Capabilities, Get and Subscribe").into_http(),
        }
    }

    fn get(&self, request: Bytes) -> Result<Bytes> {
        let GetRequest { prefix, path } = grpc::decode(request)?;
        let query = query(prefix.as_ref(), path.iter().map(Some))?;
        let cache = self.cache.lock();
        let mut body = Vec::new();
        for target in cache.targets(&query) {
            // Messages that follow each other are merged.
            body.extend(GetResponse { notification: cache.read(&target, &query) }.encode_to_vec());
            if body.len() > MAX_MESSAGE_BYTES {
                return Err(Status::resource_exhausted("the answer is over 16 MiB; use Subscribe"));
            }
        }
        if body.is_empty() {
            return Err(Status::not_found("nothing has been collected at these paths"));
        }
        Ok(body.into())
    }

    /// One target at a time, so that a slow client holds little.
    async fn send_all(&self, query: &Query, to: &Responses) -> Result<()> {
        let targets = self.cache.lock().targets(query);
        for target in targets {
            let notifications = self.cache.lock().read(&target, query);
            for notification in notifications {
                send(to, Some(notification)).await?;
            }
        }
        Ok(())
    }

    async fn subscribe(&self, mut requests: Streaming<Bytes>, to: &Responses) -> Result<()> {
        let _permit = self.subscriptions.try_acquire().map_err(|_| {
            Status::resource_exhausted("it has as many subscribers as max-subscriptions allows")
        })?;
        let first: SubscribeRequest = grpc::decode(requests.message().await?.unwrap_or_default())?;
        let list = first.subscribe.ok_or(Status::invalid_argument("subscribe first"))?;
        let query_for = |wanted: &dyn Fn(&Subscription) -> bool| {
            let selected = list.subscription.iter().filter(|subscription| wanted(subscription));
            query(list.prefix.as_ref(), selected.map(|subscription| subscription.path.as_ref()))
        };
        let all = query_for(&|_| true)?;
        let changes = (list.mode == list_mode::STREAM).then(|| self.changes.subscribe());
        loop {
            if !list.updates_only {
                self.send_all(&all, to).await?;
            }
            send(to, None).await?;
            if list.mode != list_mode::POLL || requests.message().await?.is_none() {
                break;
            }
        }
        let Some(mut changes) = changes else { return Ok(()) };
        let is_sampled = |subscription: &Subscription| subscription.mode == stream_mode::SAMPLE;
        let on_change = query_for(&|subscription| !is_sampled(subscription))?;
        let follow = async {
            loop {
                let change = changes.recv().await;
                let change =
                    change.map_err(|_| Status::data_loss("it fell behind; subscribe again"))?;
                if let Some(part) = on_change.filter(&change) {
                    send(to, Some(part)).await?;
                }
            }
        };
        let repeat = async |subscription: &Subscription| -> Result<()> {
            let interval = match (
                is_sampled(subscription),
                subscription.sample_interval,
                subscription.heartbeat_interval,
            ) {
                (false, _, 0) => return Ok(()),
                (true, 0, _) => DEFAULT_SAMPLE_INTERVAL,
                (true, interval, _) | (false, _, interval) => Duration::from_nanos(interval),
            };
            let own = query(list.prefix.as_ref(), [subscription.path.as_ref()].into_iter())?;
            let mut ticks = tokio::time::interval(interval.max(MIN_SAMPLE_INTERVAL));
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            ticks.tick().await;
            loop {
                ticks.tick().await;
                self.send_all(&own, to).await?;
            }
        };
        let repeats = try_join_all(list.subscription.iter().map(&repeat));
        futures::future::try_join(follow, repeats).await.map(|((), _)| ())
    }
}
