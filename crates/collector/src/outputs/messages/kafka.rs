//! The output `kafka`. The library keeps a message until a broker has it, however long that takes.

use std::time::Duration;

use farside_api::gnmic::GnmicDuration;
use farside_api::{Error, Result, permanent, transient};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};

use super::{Backlog, FlushPolicy, Format, Message, Opened, Route, Transformer, Transport, sink};
use crate::config::ConfigKeys;
use crate::kafka::{Context, KEY_SEPARATOR, Kafka};

/// Each batch waits for its acknowledgements, so it is large enough for a distant broker.
const BATCH_VALUES: usize = 20_000;
const LINGER: Duration = Duration::from_millis(50);

pub(in crate::outputs) struct Publisher {
    kafka: Kafka,
    topic: String,
    prefix: String,
    has_key: bool,
    /// After this long with no acknowledgement, the output's state says why.
    timeout: Duration,
    open: Option<ThreadedProducer<Context>>,
}

pub(in crate::outputs) fn open(keys: &mut ConfigKeys) -> Opened<Publisher> {
    let mut kafka = Kafka::read(keys)?;
    match keys.text("required-acks", "wait-for-local")?.as_str() {
        // As in gnmic, both wait for the leader. A retry must not overtake.
        "no-response" | "wait-for-local" => kafka.set("acks", 1).set("max.in.flight", 1),
        "wait-for-all" => kafka.set("enable.idempotence", true),
        _ => {
            return Err(permanent!(
                "required-acks: it must be no-response, wait-for-local or wait-for-all"
            ));
        }
    };
    let codec = keys.text("compression-codec", "none")?;
    if !["none", "gzip", "snappy", "zstd", "lz4"].contains(&codec.as_str()) {
        return Err(permanent!("compression-codec: it must be gzip, snappy, zstd or lz4"));
    }
    if let retries @ 1.. = keys.take::<u32>("max-retry")? {
        kafka.set("retries", retries);
    }
    let timeout = GnmicDuration::or(keys.take("timeout")?, 5);
    let recovery = GnmicDuration::or(keys.take("recovery-wait-time")?, 10);
    kafka.set("compression.codec", codec).set("request.timeout.ms", timeout.as_millis());
    kafka.set("reconnect.backoff.max.ms", recovery.as_millis().max(100));
    // A key goes to the partition that gnmic would choose.
    kafka.set("partitioner", "fnv1a_random").set("message.timeout.ms", 0).check()?;
    // Every batch waits for its acknowledgements.
    keys.take::<bool>("sync-producer")?;
    let linger = keys.take::<Option<GnmicDuration>>("flush-frequency")?;
    let linger = linger.and_then(GnmicDuration::positive).unwrap_or(LINGER);
    let publisher = Publisher {
        kafka,
        topic: keys.text("topic", "telemetry")?,
        prefix: keys.take("topic-prefix")?,
        has_key: keys.take("insert-key")?,
        timeout,
        open: None,
    };
    let retry_interval = Duration::from_millis(200);
    let policy = FlushPolicy { batch: BATCH_VALUES, linger, retry_interval, retries: None };
    sink(publisher, Format::read(keys, "event")?.with_template(keys)?, policy)
}

impl ProducerContext for Context {
    /// How many values a message has.
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, values: usize) {
        let mut deliveries = self.deliveries.lock();
        deliveries.refused.extend(result.as_ref().err().map(|(error, _)| (values, error.clone())));
        deliveries.in_flight -= 1;
        if deliveries.in_flight == 0 {
            self.delivered.notify_one();
        }
    }
}

fn refused(error: KafkaError) -> Error {
    permanent!("Kafka refuses a message: {error}")
}

/// Gives the library as many frames as it has room for.
fn enqueue(producer: &ThreadedProducer<Context>, backlog: &mut Backlog) {
    while let Some(frame) = backlog.frames.front() {
        let Route { subject, key } = &*frame.route;
        let mut record =
            BaseRecord::with_opaque_to(subject, frame.values).payload(&frame.payload[..]);
        record.key = key.as_deref();
        producer.context().deliveries.lock().in_flight += 1;
        if let Err((error, _)) = producer.send(record) {
            producer.context().deliveries.lock().in_flight -= 1;
            if error.rdkafka_error_code() == Some(RDKafkaErrorCode::QueueFull) {
                return;
            }
            backlog.reject(frame.values, refused(error));
        }
        backlog.frames.pop_front();
    }
}

impl Transport for Publisher {
    fn route(&self, message: &Message, _: &Transformer) -> Vec<(Route, Message)> {
        let (source, subscription) = match message {
            Message::Gnmi(meta, _) => (&*meta.source, &*meta.subscription),
            Message::Events(events) => events.first().map_or(("", ""), |event| {
                (event.tags.get("source").map_or("", String::as_str), &event.name)
            }),
        };
        let is_invalid = |c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c);
        let subject = match self.prefix.as_str() {
            "" => self.topic.clone(),
            prefix => [prefix, subscription, source].join("_").replace(is_invalid, "_"),
        };
        let key = self.has_key.then(|| [source, KEY_SEPARATOR, subscription].concat());
        vec![(Route { subject, key }, message.clone())]
    }

    async fn write(&mut self, backlog: &mut Backlog) -> Result<()> {
        let producer = match &mut self.open {
            Some(producer) => producer,
            none => none.insert(self.kafka.client()?),
        };
        let context = producer.context();
        loop {
            enqueue(producer, backlog);
            let delivered = async {
                while context.deliveries.lock().in_flight > 0 {
                    context.delivered.notified().await;
                }
            };
            tokio::time::timeout(self.timeout, delivered).await.map_err(|_| {
                let cause = context.error.lock().clone().unwrap_or("no broker answers".into());
                transient!("cannot write to Kafka: {cause}")
            })?;
            *context.error.lock() = None;
            for (values, error) in context.deliveries.lock().refused.drain(..) {
                backlog.reject(values, refused(error));
            }
            if backlog.frames.is_empty() {
                // After a fatal error it would refuse every message.
                self.open.take_if(|producer| producer.client().fatal_error().is_some());
                return Ok(());
            }
        }
    }
}
