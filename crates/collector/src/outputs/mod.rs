//! A bounded queue for each output, and the one loop that empties it into a [`Sink`].

mod builder;
mod format;
mod influx;
mod prometheus;
mod remote_write;
mod series;
mod streams;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use farside_api::gnmic::GnmicDuration;
use farside_api::{Error, Result};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;

pub(crate) use self::builder::escaped_label;
pub(crate) use self::prometheus::TEXT_FORMAT;
use crate::config::{ConfigKeys, PluginConfig, unsupported};
use crate::event::{Event, EventMeta, SUBSCRIPTION_TARGET};
use crate::gnmi::SubscribeResponse;
use crate::losses::LossTracker;
use crate::processors::Processors;
use crate::state::StateHandle;
use crate::worker::Worker;

const MAX_QUEUED: u64 = 100_000;
const MAX_QUEUED_BYTES: u64 = 64 << 20;
/// A batch is counted in values, and one value may be megabytes.
const MAX_BATCH_BYTES: u64 = 16 << 20;
/// Messages gather for this long, as waking for each would cost more than writing it.
const BATCH_DELAY: Duration = Duration::from_millis(5);
const GRACE_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) enum Message {
    /// A SubscribeResponse.
    Gnmi(Arc<EventMeta>, Bytes),
    Events(Arc<Vec<Event>>),
}

#[derive(Default)]
pub(crate) struct OutputMetrics {
    pub values: AtomicU64,
    /// Messages that found the queue full.
    pub dropped: AtomicU64,
    /// Values that could not be read, or were given up on.
    pub lost: AtomicU64,
    pub bytes: AtomicU64,
    /// Why the last write failed, if it did.
    error: Mutex<Option<Error>>,
}

pub(crate) struct Queue {
    sender: mpsc::Sender<(Message, u64)>,
    pub metrics: Arc<OutputMetrics>,
}

pub(crate) type Queues = Vec<Arc<Queue>>;
pub(crate) struct QueueReceiver(mpsc::Receiver<(Message, u64)>, Arc<OutputMetrics>);

impl Queue {
    pub fn new(entry: &Value) -> (Arc<Self>, QueueReceiver) {
        let size = entry["buffer-size"].as_u64().filter(|size| *size > 0);
        let size = size.unwrap_or(MAX_QUEUED).min(10 * MAX_QUEUED);
        let (sender, receiver) = mpsc::channel(size as usize);
        let metrics = Arc::<OutputMetrics>::default();
        (Arc::new(Self { sender, metrics: metrics.clone() }), QueueReceiver(receiver, metrics))
    }

    /// It never waits.
    pub fn try_send(&self, message: Message, bytes: usize) {
        let bytes = bytes as u64;
        let metrics = &self.metrics;
        if metrics.bytes.fetch_add(bytes, Relaxed) > MAX_QUEUED_BYTES
            || self.sender.try_send((message, bytes)).is_err()
        {
            metrics.bytes.fetch_sub(bytes, Relaxed);
            metrics.dropped.fetch_add(1, Relaxed);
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
struct Transformer {
    processors: Processors,
    add_target: AddTarget,
    overrides_time: bool,
    metrics: Arc<OutputMetrics>,
}

fn now() -> i64 {
    jiff::Timestamp::now().as_nanosecond() as i64
}

impl Transformer {
    fn changes_responses(&self) -> bool {
        self.overrides_time || self.add_target != AddTarget::Never
    }

    fn response(&self, meta: &EventMeta, bytes: &[u8]) -> Option<SubscribeResponse> {
        let Some(mut response) = SubscribeResponse::read(bytes) else {
            self.count_lost(1);
            return None;
        };
        if let Some(update) = response.update.as_mut().filter(|_| self.changes_responses()) {
            let prefix = update.prefix.get_or_insert_default();
            if self.add_target == AddTarget::Overwrite
                || (self.add_target == AddTarget::IfNotPresent && prefix.target.is_empty())
            {
                let host = meta.source.rsplit_once(':').map_or(&*meta.source, |(host, _)| host);
                let given = meta.tags.get(SUBSCRIPTION_TARGET).map(String::as_str);
                prefix.target = given.unwrap_or(host.trim_matches(['[', ']'])).into();
            }
            if self.overrides_time {
                update.timestamp = now();
            }
        }
        Some(response)
    }

    fn count_lost(&self, values: u64) {
        self.metrics.lost.fetch_add(values, Relaxed);
    }

    fn events(&self, message: &Message) -> Vec<Event> {
        let mut events = match message {
            Message::Gnmi(meta, bytes) => {
                let notification = self.response(meta, bytes).and_then(|response| response.update);
                let (events, lost) = meta.events(notification.unwrap_or_default());
                self.count_lost(lost);
                events
            }
            Message::Events(events) if self.overrides_time => {
                events.iter().map(|event| Event { timestamp: now(), ..event.clone() }).collect()
            }
            Message::Events(events) => events.to_vec(),
        };
        self.count_lost(self.processors.apply(&mut events));
        events
    }
}

/// Making one has no effect outside this process.
trait Sink: 'static {
    fn start(&mut self) -> Result<()> {
        Ok(())
    }
    /// Holds a message for the next flush, and gives how many values that is.
    fn take(&mut self, message: &Message, transformer: &Transformer) -> usize;
    /// After a transient error, it still holds what it could not write.
    async fn flush(&mut self) -> Result<()>;
    /// Forgets what it holds.
    fn clear(&mut self);
}

/// When a sink is flushed.
struct FlushPolicy {
    /// How many values it may hold.
    batch: usize,
    /// How long it may hold them.
    linger: Duration,
    retry_interval: Duration,
    /// By default, for ever.
    retries: Option<u32>,
}

impl Default for FlushPolicy {
    fn default() -> Self {
        let retry_interval = Duration::from_secs(2);
        Self { batch: 1000, linger: Duration::ZERO, retry_interval, retries: None }
    }
}

impl FlushPolicy {
    fn retrying(keys: &mut ConfigKeys) -> Result<Self> {
        let retry_interval = GnmicDuration::or(keys.take("retry-interval")?, 2);
        Ok(Self { retry_interval, retries: keys.take("max-retries")?, ..Self::default() })
    }

    async fn flush(&self, sink: &mut impl Sink, values: usize, metrics: &OutputMetrics) {
        let mut tries = 0..self.retries.unwrap_or(u32::MAX);
        let error = loop {
            match sink.flush().await {
                Ok(()) => break None,
                Err(error) if error.is_permanent() || tries.next().is_none() => break Some(error),
                Err(error) => *metrics.error.lock() = Some(error),
            }
            tokio::time::sleep(self.retry_interval).await;
        };
        sink.clear();
        if error.is_some() { &metrics.lost } else { &metrics.values }
            .fetch_add(values as u64, Relaxed);
        *metrics.error.lock() = error;
    }
}

/// Ends once nothing can fill the queue, and all of it is written.
fn run_sink(
    (mut sink, policy): (impl Sink, FlushPolicy),
    transformer: Transformer,
    QueueReceiver(mut queue, metrics): QueueReceiver,
) -> Result<Work> {
    sink.start()?;
    let work = async move {
        let mut batch = Vec::new();
        let mut buffered = 0;
        let mut buffered_bytes = 0;
        let mut due = None;
        loop {
            let receive = queue.recv_many(&mut batch, 4096);
            let count = match due {
                Some(due) => tokio::time::timeout_at(due, receive).await.ok(),
                None => Some(receive.await),
            };
            for (message, bytes) in batch.drain(..) {
                buffered += sink.take(&message, &transformer);
                metrics.bytes.fetch_sub(bytes, Relaxed);
                buffered_bytes = bytes + if due.is_some() { buffered_bytes } else { 0 };
                due.get_or_insert_with(|| Instant::now() + policy.linger);
                if buffered >= policy.batch || buffered_bytes >= MAX_BATCH_BYTES {
                    policy.flush(&mut sink, std::mem::take(&mut buffered), &metrics).await;
                    due = None;
                }
            }
            if due.take_if(|due| count == Some(0) || *due <= Instant::now()).is_some() {
                policy.flush(&mut sink, std::mem::take(&mut buffered), &metrics).await;
            }
            match count {
                Some(0) => return,
                _ if queue.is_empty() && queue.max_capacity() >= MAX_QUEUED as usize => {
                    tokio::time::sleep(BATCH_DELAY).await
                }
                _ => tokio::task::yield_now().await,
            }
        }
    };
    Ok(work.boxed_local())
}

/// Reports an output's state, even if its thread is stuck.
async fn report_state(metrics: Arc<OutputMetrics>, handle: StateHandle) {
    let mut dropped = LossTracker::default();
    let mut lost = LossTracker::default();
    loop {
        let mut errors = Vec::from_iter(metrics.error.lock().as_ref().map(Error::to_string));
        if dropped.are_recent(metrics.dropped.load(Relaxed)) {
            errors.push("it is too slow, and messages are being dropped".into());
        }
        if lost.are_recent(metrics.lost.load(Relaxed)) {
            errors.push("values are being lost".into());
        }
        handle.report((!errors.is_empty()).then(|| errors.join("; ")));

        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

type Work = LocalBoxFuture<'static, ()>;
/// An output that has been read, and is yet to be started.
type Starter = Box<dyn FnOnce(QueueReceiver) -> Result<Work>>;

fn starter(sink: (impl Sink, FlushPolicy), transformer: Transformer) -> Starter {
    Box::new(move |receiver| run_sink(sink, transformer, receiver))
}

fn read(plugin: &PluginConfig, metrics: Arc<OutputMetrics>) -> Result<(Starter, ConfigKeys)> {
    let (processors, mut all) = Processors::new(plugin)?;
    let keys = &mut all;
    keys.take::<u64>("buffer-size")?;
    keys.refuse(&["target-template"])?;
    // gnmic's cache lets processors see the events of many messages together.
    if keys.unread.remove("cache").is_some() && processors.combines_events() {
        return Err(unsupported("a cache for processors that combine events"));
    }
    let transformer = Transformer {
        processors,
        add_target: keys.take("add-target")?,
        overrides_time: keys.take("override-timestamps")?,
        metrics,
    };
    let starter = match keys.text("type", "")?.as_str() {
        "prometheus" => starter(prometheus::open(keys)?, transformer),
        "prometheus_write" => starter(remote_write::open(keys)?, transformer),
        "influxdb" => starter(influx::open(keys)?, transformer),
        "file" => starter(streams::file(keys)?, transformer),
        "tcp" => starter(streams::tcp(keys)?, transformer),
        "udp" => starter(streams::udp(keys)?, transformer),
        "nats" => starter(streams::nats(keys)?, transformer),
        other => return Err(unsupported(&format!("the type {other:?}"))),
    };
    Ok((starter, all))
}

pub(crate) fn check(plugin: &PluginConfig) -> Result<ConfigKeys> {
    read(plugin, Arc::default()).map(|(_, keys)| keys)
}

/// With the keys that have no effect.
pub(crate) async fn start(
    plugin: PluginConfig,
    receiver: QueueReceiver,
    handle: StateHandle,
) -> Result<(Worker, Vec<String>)> {
    let metrics = receiver.1.clone();
    let prepare = move || {
        let (start, keys) = read(&plugin, receiver.1.clone())?;
        Ok((start(receiver)?, keys.finish()))
    };
    let (worker, ignored) = Worker::start(GRACE_PERIOD, prepare).await?;
    Ok((worker.with_task(report_state(metrics, handle)), ignored))
}
