//! One task for each target: a connection, and a stream on it for each subscription.

mod connect;
mod defaults;
mod request;
mod tls;
mod unary;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farside_api::Result;
use farside_api::gnmic::GnmicDuration;
use farside_api::gnmic::rest::{Phase, State, TargetConfig};
use farside_cluster::Backoff;
use futures::future::{AbortHandle, abortable};
use futures::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub(crate) use self::connect::{Connection, Dialer};
pub(crate) use self::defaults::{DEFAULT_KEYS, TargetDefaults};
pub(crate) use self::request::{Request, Subscription};
pub(crate) use self::unary::UnaryClient;
use crate::event::EventMeta;
use crate::outputs::{Message, Queues};
use crate::state::StateHandle;
use crate::tunnel::Device;

const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// One subscription at one target.
pub(crate) struct TargetSubscription {
    pub request: Arc<Request>,
    pub meta: Arc<EventMeta>,
    pub queues: Queues,
}

type Subscriptions = BTreeMap<String, TargetSubscription>;

pub(crate) struct Target {
    /// With only what a connection depends on.
    config: TargetConfig,
    device: Option<Arc<Device>>,
    desired: watch::Sender<Subscriptions>,
    task: JoinSet<()>,
}

impl Target {
    /// It keeps the `existing` connection, unless the settings that it depends on have changed.
    pub async fn update(
        existing: Option<Self>,
        parsed: Result<(TargetConfig, Subscriptions)>,
        device: Option<Arc<Device>>,
        handle: &StateHandle,
    ) -> Result<Self> {
        let is_same_device = |existing: &Self| {
            existing.device.as_ref().map(Arc::as_ptr) == device.as_ref().map(Arc::as_ptr)
        };
        let parsed = parsed.map(|(mut config, desired)| {
            config.subscriptions.clear();
            config.outputs.clear();
            config.event_tags.clear();
            (config, desired)
        });
        let (config, desired) = match (existing, parsed) {
            (Some(existing), Ok((config, desired)))
                if existing.config == config && is_same_device(&existing) =>
            {
                existing.desired.send_replace(desired);
                return Ok(existing);
            }
            (Some(existing), parsed) => {
                existing.stop().await;
                parsed?
            }
            (None, parsed) => parsed?,
        };
        let mut dialer = Dialer::new(config.clone())?;
        dialer.device = device.clone();
        let (desired, receiver) = watch::channel(desired);
        let mut task = JoinSet::new();
        handle.set(State { connection_state: "CONNECTING".into(), ..State::default() });
        let streams = Mutex::default();
        task.spawn(TargetTask { dialer, desired: receiver, handle: handle.clone(), streams }.run());
        Ok(Self { config, device, desired, task })
    }

    pub fn meta(&self, subscription: &str) -> Option<Arc<EventMeta>> {
        Some(self.desired.borrow().get(subscription)?.meta.clone())
    }

    pub async fn stop(mut self) {
        self.task.shutdown().await;
    }
}

#[derive(Clone, PartialEq)]
enum StreamState {
    /// The target has yet to answer.
    Requested,
    Running,
    /// It was asked once, and has been answered whole.
    Done(Arc<Request>),
    Failed(String),
}

struct TargetTask {
    dialer: Dialer,
    desired: watch::Receiver<Subscriptions>,
    handle: StateHandle,
    streams: Mutex<BTreeMap<String, StreamState>>,
}

impl TargetTask {
    fn backoff(&self) -> Backoff {
        let first = GnmicDuration::or(self.dialer.config.retry_timer, 10);
        Backoff::new(first, first.max(MAX_BACKOFF))
    }

    async fn run(self) {
        let mut backoff = self.backoff();
        loop {
            let failed_reason = match self.dialer.connect().await {
                Ok((connection, lost)) => {
                    let cause = tokio::select! {
                        biased;
                        cause = lost => cause,
                        () = self.subscribe(&connection) => return,
                    };
                    if connection.has_responded.load(Relaxed) {
                        backoff.reset();
                    }
                    cause
                }
                Err(cause) => cause.to_string(),
            };
            self.streams.lock().retain(|_, stream| matches!(stream, StreamState::Done(_)));
            self.handle.set(State {
                state: Phase::Failed,
                failed_reason,
                connection_state: "TRANSIENT_FAILURE".into(),
                ..State::default()
            });
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }

    /// Keeps one stream for each subscription, and starts again only one whose request has changed.
    async fn subscribe(&self, connection: &Connection) {
        let mut desired = self.desired.clone();
        let mut streams = FuturesUnordered::new();
        let mut open = BTreeMap::<String, (Arc<Request>, AbortHandle)>::new();
        loop {
            let request = |(name, subscription): (&String, &TargetSubscription)| {
                (name.clone(), subscription.request.clone())
            };
            let requests: BTreeMap<_, _> =
                desired.borrow_and_update().iter().map(request).collect();
            open.extract_if(.., |name, (request, _)| requests.get(name) != Some(request))
                .for_each(|(_, (_, abort))| abort.abort());
            self.streams.lock().retain(|name, stream| {
                let is_done =
                    |request: &Arc<Request>| *stream == StreamState::Done(request.clone());
                open.contains_key(name) || requests.get(name).is_some_and(is_done)
            });
            for (name, request) in requests {
                if !self.streams.lock().contains_key(&name) {
                    self.streams.lock().insert(name.clone(), StreamState::Requested);
                    let (stream, abort) =
                        abortable(self.run_stream(connection, name.clone(), request.clone()));
                    streams.push(stream);
                    open.insert(name, (request, abort));
                }
            }
            self.report();
            tokio::select! {
                changed = desired.changed() => if changed.is_err() { return },
                Some(_) = streams.next() => {}
            }
        }
    }

    async fn run_stream(&self, connection: &Connection, name: String, request: Arc<Request>) {
        let mut backoff = self.backoff();
        let set_state = |stream| {
            self.streams.lock().insert(name.clone(), stream);
            self.report();
        };
        loop {
            let mut is_first = true;
            let forward = |message: bytes::Bytes| {
                if std::mem::take(&mut is_first) {
                    backoff.reset();
                    set_state(StreamState::Running);
                }
                if let Some(TargetSubscription { meta, queues, .. }) =
                    self.desired.borrow().get(&name)
                {
                    meta.received.fetch_add(1, Relaxed);
                    queues.iter().for_each(|queue| {
                        queue.try_send(Message::Gnmi(meta.clone(), message.clone()), message.len())
                    });
                }
            };
            match self.dialer.stream(connection, &request, forward).await {
                Ok(()) if request.is_finite() => {
                    return set_state(StreamState::Done(request.clone()));
                }
                Ok(()) => set_state(StreamState::Failed("the target ended the stream".into())),
                Err(cause) => set_state(StreamState::Failed(cause.to_string())),
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }

    fn report(&self) {
        let streams = self.streams.lock().clone();
        let is_working = |stream: &_| matches!(stream, StreamState::Running | StreamState::Done(_));
        let failure = streams.iter().find_map(|(name, stream)| match stream {
            StreamState::Failed(cause) => Some(format!("{name}: {cause}")),
            _ => None,
        });
        let state = match failure {
            _ if streams.values().any(is_working) => Phase::Running,
            Some(_) => Phase::Failed,
            None => Phase::Starting,
        };
        let phase =
            |stream| if stream == StreamState::Running { Phase::Running } else { Phase::Stopped };
        let subscriptions =
            streams.into_iter().map(|(name, stream)| (name, phase(stream))).collect();
        self.handle.set(State {
            state,
            failed_reason: failure.unwrap_or_default(),
            connection_state: "READY".into(),
            subscriptions,
            ..State::default()
        });
    }
}
