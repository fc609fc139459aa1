//! A bounded queue for each output, and the one loop that empties it into a [`Sink`].

mod exporter;
mod format;
mod influx;
mod naming;
mod post;
mod remote_write;
mod store;
mod streams;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use farside_api::gnmic::Span;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;

pub(crate) use self::exporter::TEXT_FORMAT;
pub(crate) use self::naming::{base_of, escaped_label};
use crate::board::Slot;
use crate::engine::Recipe;
use crate::event::{Event, Origin};
use crate::gnmi::SubscribeResponse;
use crate::losses::Losses;
use crate::processors::Processors;
use crate::settings::{Keys, lacks};
use crate::worker::Worker;

const MOST_QUEUED: u64 = 100_000;
const MOST_QUEUED_BYTES: u64 = 64 << 20;
/// A batch is counted in values, and one value may be megabytes.
const MOST_HELD_BYTES: u64 = 16 << 20;
/// Messages gather for this long, as waking for each would cost more than writing it.
const GATHER: Duration = Duration::from_millis(5);
const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) enum Message {
    /// A SubscribeResponse.
    Gnmi(Arc<Origin>, Bytes),
    Events(Arc<Vec<Event>>),
}

#[derive(Default)]
pub(crate) struct Gauge {
    pub values: AtomicU64,
    /// Messages that found the queue full.
    pub dropped: AtomicU64,
    /// Values that could not be read, or were given up on.
    pub lost: AtomicU64,
    pub bytes: AtomicU64,
    /// Why the last write failed, if it did.
    fault: Mutex<Option<String>>,
}

pub(crate) struct Queue {
    sender: mpsc::Sender<(Message, u64)>,
    pub gauge: Arc<Gauge>,
}

pub(crate) type Queues = Vec<Arc<Queue>>;
pub(crate) struct Inbox(mpsc::Receiver<(Message, u64)>, Arc<Gauge>);

impl Queue {
    pub fn new(entry: &Value) -> (Arc<Self>, Inbox) {
        let size = entry["buffer-size"]
            .as_u64()
            .filter(|size| *size > 0)
            .unwrap_or(MOST_QUEUED)
            .min(10 * MOST_QUEUED);
        let ((sender, receiver), gauge) = (mpsc::channel(size as usize), Arc::<Gauge>::default());
        (Arc::new(Self { sender, gauge: gauge.clone() }), Inbox(receiver, gauge))
    }

    /// It never waits.
    pub fn offer(&self, message: Message, bytes: usize) {
        let (bytes, gauge) = (bytes as u64, &self.gauge);
        if gauge.bytes.fetch_add(bytes, Relaxed) > MOST_QUEUED_BYTES
            || self.sender.try_send((message, bytes)).is_err()
        {
            gauge.bytes.fetch_sub(bytes, Relaxed);
            gauge.dropped.fetch_add(1, Relaxed);
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum AddTarget {
    #[default]
    #[serde(rename = "")]
    Never,
    IfNotPresent,
    Overwrite,
}

/// What every output does to a message before it writes it.
struct Shaper {
    processors: Processors,
    add_target: AddTarget,
    overrides_time: bool,
    gauge: Arc<Gauge>,
}

fn now() -> i64 {
    jiff::Timestamp::now().as_nanosecond() as i64
}

impl Shaper {
    fn changes_responses(&self) -> bool {
        self.overrides_time || self.add_target != AddTarget::Never
    }

    fn response(&self, origin: &Origin, bytes: &[u8]) -> Option<SubscribeResponse> {
        let Some(mut response) = SubscribeResponse::read(bytes) else {
            self.lose(1);
            return None;
        };
        if let Some(update) = response.update.as_mut().filter(|_| self.changes_responses()) {
            let prefix = update.prefix.get_or_insert_default();
            if self.add_target == AddTarget::Overwrite
                || (self.add_target == AddTarget::IfNotPresent && prefix.target.is_empty())
            {
                prefix.target = origin
                    .source
                    .rsplit_once(':')
                    .map_or(&*origin.source, |(host, _)| host)
                    .trim_matches(['[', ']'])
                    .into();
            }
            if self.overrides_time {
                update.timestamp = now();
            }
        }
        Some(response)
    }

    fn lose(&self, values: u64) {
        self.gauge.lost.fetch_add(values, Relaxed);
    }

    fn events(&self, message: &Message) -> Vec<Event> {
        let mut events = match message {
            Message::Gnmi(origin, bytes) => {
                let notification = self.response(origin, bytes).and_then(|own| own.update);
                let (events, unread) = origin.events(notification.unwrap_or_default());
                self.lose(unread);
                events
            }
            Message::Events(events) if self.overrides_time => {
                events.iter().map(|own| Event { timestamp: now(), ..own.clone() }).collect()
            }
            Message::Events(events) => events.to_vec(),
        };
        self.processors.apply(&mut events);
        events
    }
}

enum Fault {
    /// The sink still holds what it could not write.
    Passing(String),
    /// Trying again would not help.
    Lasting(String),
}

trait Sink: 'static {
    /// Holds a message for the next flush, and gives how many values that is.
    fn take(&mut self, message: &Message, shaper: &Shaper) -> usize;
    async fn flush(&mut self) -> Result<(), Fault>;
    /// Forgets what it holds.
    fn clear(&mut self);
}

/// When a sink is flushed.
struct Pace {
    /// How many values it may hold.
    batch: usize,
    /// How long it may hold them.
    linger: Duration,
    retry_pause: Duration,
    /// By default, for ever.
    retries: Option<u32>,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            batch: 1000,
            linger: Duration::ZERO,
            retry_pause: Duration::from_secs(2),
            retries: None,
        }
    }
}

impl Pace {
    fn retrying(keys: &mut Keys) -> Result<Self, String> {
        Ok(Self {
            retry_pause: Span::or(keys.take("retry-interval")?, 2),
            retries: keys.take("max-retries")?,
            ..Self::default()
        })
    }

    async fn deliver(&self, sink: &mut impl Sink, values: usize, gauge: &Gauge) {
        let mut tries = 0..self.retries.unwrap_or(u32::MAX);
        let fault = loop {
            match sink.flush().await {
                Ok(()) => break None,
                Err(Fault::Passing(why)) if tries.next().is_some() => {
                    *gauge.fault.lock() = Some(why)
                }
                Err(Fault::Passing(why) | Fault::Lasting(why)) => break Some(why),
            }
            tokio::time::sleep(self.retry_pause).await;
        };
        sink.clear();
        if fault.is_some() { &gauge.lost } else { &gauge.values }.fetch_add(values as u64, Relaxed);
        *gauge.fault.lock() = fault;
    }
}

/// Ends once nothing can fill the queue, and all of it is written.
fn drain(
    (mut sink, pace): (impl Sink, Pace),
    shaper: Shaper,
    Inbox(mut queue, gauge): Inbox,
) -> LocalBoxFuture<'static, ()> {
    let work = async move {
        let (mut batch, mut held, mut held_bytes, mut due) = (Vec::new(), 0, 0, None);
        loop {
            let receive = queue.recv_many(&mut batch, 4096);
            let count = match due {
                Some(due) => tokio::time::timeout_at(due, receive).await.ok(),
                None => Some(receive.await),
            };
            for (message, bytes) in batch.drain(..) {
                held += sink.take(&message, &shaper);
                gauge.bytes.fetch_sub(bytes, Relaxed);
                held_bytes = bytes + if due.is_some() { held_bytes } else { 0 };
                due.get_or_insert_with(|| Instant::now() + pace.linger);
                if held >= pace.batch || held_bytes >= MOST_HELD_BYTES {
                    pace.deliver(&mut sink, std::mem::take(&mut held), &gauge).await;
                    due = None;
                }
            }
            if due.take_if(|due| count == Some(0) || *due <= Instant::now()).is_some() {
                pace.deliver(&mut sink, std::mem::take(&mut held), &gauge).await;
            }
            match count {
                Some(0) => return,
                _ if queue.is_empty() && queue.max_capacity() >= MOST_QUEUED as usize => {
                    tokio::time::sleep(GATHER).await
                }
                _ => tokio::task::yield_now().await,
            }
        }
    };
    work.boxed_local()
}

/// Reports an output's state, even if its thread is stuck.
async fn watch(gauge: Arc<Gauge>, slot: Slot) {
    let mut kinds = [
        (&gauge.dropped, Losses::default(), "it is too slow, and messages are being dropped"),
        (&gauge.lost, Losses::default(), "values are being lost"),
    ];
    loop {
        let mut troubles = Vec::from_iter(gauge.fault.lock().clone());
        for (count, losses, words) in &mut kinds {
            troubles.extend(losses.are_recent(count.load(Relaxed)).then(|| words.to_string()));
        }
        slot.report((!troubles.is_empty()).then(|| troubles.join("; ")));

        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub(crate) async fn start(recipe: Recipe, inbox: Inbox, slot: Slot) -> Result<Worker, String> {
    let gauge = inbox.1.clone();
    let prepare = move || {
        let (processors, mut all) = Processors::of(&recipe)?;
        let keys = &mut all;
        keys.take::<u64>("buffer-size")?;
        let shaper = Shaper {
            processors,
            add_target: keys.take("add-target")?,
            overrides_time: keys.take("override-timestamps")?,
            gauge: inbox.1.clone(),
        };
        let work = match keys.text("type", "")?.as_str() {
            "prometheus" => drain(exporter::open(keys)?, shaper, inbox),
            "prometheus_write" => drain(remote_write::open(keys)?, shaper, inbox),
            "influxdb" => drain(influx::open(keys)?, shaper, inbox),
            "file" => drain(streams::file(keys)?, shaper, inbox),
            "tcp" => drain(streams::tcp(keys)?, shaper, inbox),
            "udp" => drain(streams::udp(keys)?, shaper, inbox),
            "nats" => drain(streams::nats(keys)?, shaper, inbox),
            other => return Err(lacks(&format!("the type {other:?}"))),
        };
        all.finish().map(|()| work)
    };
    Ok(Worker::start(GRACE, prepare).await?.beside(watch(gauge, slot)))
}
