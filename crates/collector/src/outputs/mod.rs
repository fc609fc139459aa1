//! A bounded queue for each output, and the one loop that empties it into a [`Sink`].

mod builder;
mod format;
mod gnmi_server;
mod influx;
mod messages;
mod otlp;
mod prometheus;
mod remote_write;
mod series;
mod transformer;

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
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;

pub(crate) use self::builder::escaped_label;
use self::messages::{file, jetstream, kafka, nats, socket};
pub(crate) use self::prometheus::TEXT_FORMAT;
use self::transformer::Transformer;
use crate::config::{ConfigKeys, PluginConfig, unsupported};
use crate::event::{Event, EventMeta};
use crate::losses::LossTracker;
use crate::processors::Loss;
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
    /// Why a script last lost values.
    loss_cause: Mutex<Option<Error>>,
}

impl OutputMetrics {
    pub fn count_lost(&self, values: u64) {
        if values > 0 {
            self.lost.fetch_add(values, Relaxed);
        }
    }

    pub fn record(&self, loss: Option<Loss>) {
        if let Some((values, cause)) = loss {
            *self.loss_cause.lock() = Some(cause);
            self.count_lost(values);
        }
    }

    pub fn is_failing(&self) -> bool {
        self.error.lock().is_some()
    }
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

    /// It is not if its output could not start.
    pub fn is_open(&self) -> bool {
        !self.sender.is_closed()
    }

    pub fn is_half_full(&self) -> bool {
        self.sender.capacity() <= self.sender.max_capacity() / 2
            || self.metrics.bytes.load(Relaxed) > MAX_QUEUED_BYTES / 2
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

/// Making one has no effect outside this process.
trait Sink: 'static {
    fn start(&mut self) -> Result<()> {
        Ok(())
    }
    /// Holds a message for the next flush, and gives how many values that is.
    fn take(&mut self, message: &Message, transformer: &Transformer) -> usize;
    /// After a transient error, it still holds what it could not write.
    async fn flush(&mut self) -> Result<()>;
    /// Forgets what it holds. If it can tell, it gives how many of those values were not written.
    fn clear(&mut self) -> Option<usize> {
        None
    }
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
        let lost = sink.clear().unwrap_or(if error.is_some() { values } else { 0 }).min(values);
        metrics.count_lost(lost as u64);
        metrics.values.fetch_add((values - lost) as u64, Relaxed);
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
            let cause = metrics.loss_cause.lock().as_ref().map(|cause| format!(": {cause}"));
            errors.push(format!("values are being lost{}", cause.unwrap_or_default()));
        } else {
            *metrics.loss_cause.lock() = None;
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
    let (transformer, mut all) = Transformer::read(plugin, metrics)?;
    let keys = &mut all;
    keys.take::<u64>("buffer-size")?;
    let starter = match keys.text("type", "")?.as_str() {
        "prometheus" => starter(prometheus::open(keys)?, transformer),
        "prometheus_write" => starter(remote_write::open(keys)?, transformer),
        "influxdb" => starter(influx::open(keys)?, transformer),
        "otlp" => starter(otlp::open(keys)?, transformer),
        "gnmi" => starter(gnmi_server::open(keys)?, transformer),
        "file" => starter(file::open(keys)?, transformer),
        "tcp" => starter(socket::tcp(keys)?, transformer),
        "udp" => starter(socket::udp(keys)?, transformer),
        "nats" => starter(nats::open(keys)?, transformer),
        "jetstream" => starter(jetstream::open(keys)?, transformer),
        "kafka" => starter(kafka::open(keys)?, transformer),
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
