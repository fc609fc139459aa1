//! One task for each target: a connection, and a stream on it for each subscription.

mod connect;
mod request;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farside_api::gnmic::Span;
use farside_api::gnmic::rest::{Phase, State, TargetConfig};
use farside_cluster::Backoff;
use futures::future::{AbortHandle, abortable};
use futures::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::connect::{Connection, Dialer};
pub(crate) use self::request::Request;
use crate::board::Slot;
use crate::event::Origin;
use crate::outputs::{Message, Queues};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// One subscription at one target.
pub(crate) struct Wish {
    pub request: Arc<Request>,
    pub origin: Arc<Origin>,
    pub queues: Queues,
}

type Wishes = BTreeMap<String, Wish>;

pub(crate) struct Target {
    /// With only what a connection depends on.
    config: TargetConfig,
    wishes: watch::Sender<Wishes>,
    task: JoinSet<()>,
}

impl Target {
    /// It keeps `known`'s connection, unless that was made otherwise.
    pub async fn update(
        known: Option<Self>,
        name: &str,
        read: Result<(TargetConfig, Wishes), String>,
        slot: &Slot,
    ) -> Result<Self, String> {
        let read = read.map(|(own, wishes)| {
            let address = if own.address.is_empty() { name.into() } else { own.address };
            (
                TargetConfig {
                    address,
                    subscriptions: Vec::new(),
                    outputs: Vec::new(),
                    event_tags: BTreeMap::new(),
                    ..own
                },
                wishes,
            )
        });
        let (config, wishes) = match (known, read) {
            (Some(known), Ok((config, wishes))) if known.config == config => {
                known.wishes.send_replace(wishes);
                return Ok(known);
            }
            (Some(known), read) => {
                known.stop().await;
                read?
            }
            (None, read) => read?,
        };
        let (dialer, (wishes, receiver), mut task) =
            (Dialer::new(config.clone())?, watch::channel(wishes), JoinSet::new());
        slot.set(State { connection_state: "CONNECTING".into(), ..State::default() });
        task.spawn(
            Task { dialer, wishes: receiver, slot: slot.clone(), streams: Mutex::default() }.run(),
        );
        Ok(Self { config, wishes, task })
    }

    pub fn origin(&self, subscription: &str) -> Option<Arc<Origin>> {
        Some(self.wishes.borrow().get(subscription)?.origin.clone())
    }

    pub async fn stop(mut self) {
        self.task.shutdown().await;
    }
}

#[derive(Clone, PartialEq)]
enum Flow {
    /// The target has yet to answer.
    Asked,
    Running,
    /// It was asked once, and has been answered whole.
    Done(Arc<Request>),
    Failed(String),
}

struct Task {
    dialer: Dialer,
    wishes: watch::Receiver<Wishes>,
    slot: Slot,
    streams: Mutex<BTreeMap<String, Flow>>,
}

impl Task {
    fn backoff(&self) -> Backoff {
        let first = Span::or(self.dialer.config.retry_timer, 10);
        Backoff::new(first, first.max(LONGEST_PAUSE))
    }

    fn works(&self) -> bool {
        self.streams.lock().values().any(|flow| matches!(flow, Flow::Running | Flow::Done(_)))
    }

    async fn run(self) {
        let mut backoff = self.backoff();
        loop {
            let failed_reason = match self.dialer.connect().await {
                Ok((connection, lost)) => {
                    let why = tokio::select! {
                        biased;
                        why = lost => why,
                        () = self.subscribe(&connection) => return,
                    };
                    if connection.has_answered.load(Relaxed) {
                        backoff.reset();
                    }
                    why
                }
                Err(why) => why,
            };
            self.streams.lock().retain(|_, flow| matches!(flow, Flow::Done(_)));
            self.slot.set(State {
                state: Phase::Failed,
                failed_reason,
                connection_state: "TRANSIENT_FAILURE".into(),
                ..State::default()
            });
            tokio::time::sleep(backoff.step()).await;
        }
    }

    /// Keeps one stream for each wish, and starts again only one whose request has changed.
    async fn subscribe(&self, connection: &Connection) {
        let (mut wishes, mut streams) = (self.wishes.clone(), FuturesUnordered::new());
        let mut open = BTreeMap::<String, (Arc<Request>, AbortHandle)>::new();
        loop {
            let wanted: BTreeMap<_, _> = wishes
                .borrow_and_update()
                .iter()
                .map(|(name, wish)| (name.clone(), wish.request.clone()))
                .collect();
            open.extract_if(.., |name, (request, _)| wanted.get(name) != Some(request))
                .for_each(|(_, (_, handle))| handle.abort());
            self.streams.lock().retain(|name, flow| {
                open.contains_key(name)
                    || wanted.get(name).is_some_and(|own| *flow == Flow::Done(own.clone()))
            });
            for (name, request) in wanted {
                if !self.streams.lock().contains_key(&name) {
                    self.streams.lock().insert(name.clone(), Flow::Asked);
                    let (stream, handle) =
                        abortable(self.keep(connection, name.clone(), request.clone()));
                    streams.push(stream);
                    open.insert(name, (request, handle));
                }
            }
            self.report();
            tokio::select! {
                changed = wishes.changed() => if changed.is_err() { return },
                Some(_) = streams.next() => {}
            }
        }
    }

    async fn keep(&self, connection: &Connection, name: String, request: Arc<Request>) {
        let mut backoff = self.backoff();
        let tell = |flow| {
            self.streams.lock().insert(name.clone(), flow);
            self.report();
        };
        loop {
            let mut is_first = true;
            let pass_on = |message: bytes::Bytes| {
                if std::mem::take(&mut is_first) {
                    backoff.reset();
                    tell(Flow::Running);
                }
                if let Some(Wish { origin, queues, .. }) = self.wishes.borrow().get(&name) {
                    origin.received.fetch_add(1, Relaxed);
                    queues.iter().for_each(|queue| {
                        queue.offer(Message::Gnmi(origin.clone(), message.clone()), message.len())
                    });
                }
            };
            match self.dialer.stream(connection, &request, pass_on).await {
                Ok(()) if request.ends() => return tell(Flow::Done(request.clone())),
                Ok(()) => tell(Flow::Failed("the target ended the stream".into())),
                Err(why) => tell(Flow::Failed(why)),
            }
            tokio::time::sleep(backoff.step()).await;
        }
    }

    fn report(&self) {
        let (works, streams) = (self.works(), self.streams.lock().clone());
        let failure = streams.iter().find_map(|(name, flow)| {
            if let Flow::Failed(why) = flow { Some(format!("{name}: {why}")) } else { None }
        });
        let state = match failure {
            _ if works => Phase::Running,
            Some(_) => Phase::Failed,
            None => Phase::Starting,
        };
        let subscriptions = streams
            .into_iter()
            .map(|(name, flow)| {
                (name, if flow == Flow::Running { Phase::Running } else { Phase::Stopped })
            })
            .collect();
        self.slot.set(State {
            state,
            failed_reason: failure.unwrap_or_default(),
            connection_state: "READY".into(),
            subscriptions,
            ..State::default()
        });
    }
}
