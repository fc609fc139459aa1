//! The input `kafka`. The pods of a Cluster share its consumer group.

use std::convert::Infallible;
use std::time::Duration;

use farside_api::gnmic::GnmicDuration;
use farside_api::{Result, transient};
use rdkafka::consumer::{
    BaseConsumer, CommitMode, Consumer as _, ConsumerContext, Rebalance, StreamConsumer,
};
use rdkafka::error::KafkaResult;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::{Forwarder, UNDECODABLE};
use crate::config::ConfigKeys;
use crate::kafka::{Context, KEY_SEPARATOR, Kafka};

/// The library reports a failure at each try, but never its end.
const ERROR_LIFETIME: Duration = Duration::from_secs(30);

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

impl ConsumerContext for Context {
    /// A partition for which the group has stored no offset is read from the time at which the
    /// input started. From its end, as in gnmic, what came during an early outage would be lost.
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Assign(assigned) = rebalance else { return };
        let store_starts = || {
            let mut starts = TopicPartitionList::new();
            let committed = consumer.committed_offsets((*assigned).clone(), LOOKUP_TIMEOUT)?;
            for part in committed.elements().iter().filter(|part| part.offset() == Offset::Invalid)
            {
                let start = self.first_offset(consumer, part.topic(), part.partition())?;
                starts.add_partition_offset(part.topic(), part.partition(), start)?;
                assigned
                    .find_partition(part.topic(), part.partition())
                    .map(|mut part| part.set_offset(start))
                    .transpose()?;
            }
            // So that the next pod goes on from there, though no message has come.
            if starts.count() == 0 { Ok(()) } else { consumer.commit(&starts, CommitMode::Async) }
        };
        // It then reads from the beginning, which loses nothing.
        if let Err(error) = store_starts() {
            tracing::warn!(%error, "cannot find where a new group of Kafka's starts");
        }
    }
}

impl Context {
    fn first_offset(
        &self,
        consumer: &BaseConsumer<Self>,
        topic: &str,
        partition: i32,
    ) -> KafkaResult<Offset> {
        let (_, end) = consumer.fetch_watermarks(topic, partition, LOOKUP_TIMEOUT)?;
        let mut times = TopicPartitionList::new();
        times.add_partition_offset(
            topic,
            partition,
            Offset::Offset(self.started.as_millisecond()),
        )?;
        let found = consumer.offsets_for_times(times, LOOKUP_TIMEOUT)?;
        let found = found.find_partition(topic, partition).map(|part| part.offset());
        Ok(found.filter(|offset| *offset != Offset::End).unwrap_or(Offset::Offset(end)))
    }
}

pub(super) struct Consumer {
    kafka: Kafka,
    topics: String,
    /// Between tries.
    pub interval: Duration,
}

fn origin(key: Option<&[u8]>) -> Option<(String, String)> {
    let (source, subscription) = str::from_utf8(key?).ok()?.split_once(KEY_SEPARATOR)?;
    Some((source.into(), subscription.into()))
}

impl Consumer {
    pub fn read(keys: &mut ConfigKeys) -> Result<Self> {
        let mut kafka = Kafka::read(keys)?;
        let interval = GnmicDuration::or(keys.take("recovery-wait-time")?, 2);
        kafka
            .set("group.id", keys.text("group-id", "gnmic-consumers")?)
            .set(
                "session.timeout.ms",
                GnmicDuration::or(keys.take("session-timeout")?, 10).as_millis(),
            )
            .set(
                "heartbeat.interval.ms",
                GnmicDuration::or(keys.take("heartbeat-interval")?, 3).as_millis(),
            )
            .set("reconnect.backoff.max.ms", interval.as_millis().max(100))
            .set("auto.offset.reset", "earliest")
            .set("allow.auto.create.topics", true)
            .set("queued.max.messages.kbytes", 16 << 10)
            .check()?;
        Ok(Self { kafka, topics: keys.text("topics", "telemetry")?, interval })
    }

    pub async fn listen(&self, forwarder: &Forwarder<'_>) -> Result<Infallible> {
        let consumer: StreamConsumer<Context> = self.kafka.client()?;
        let topics = Vec::from_iter(self.topics.split(',').map(str::trim));
        consumer.subscribe(&topics).map_err(|error| transient!("cannot subscribe: {error}"))?;
        let mut error = None;
        loop {
            forwarder.handle.report(error.take());
            forwarder.wait_for_room().await;
            error = match tokio::time::timeout(ERROR_LIFETIME, consumer.recv()).await {
                Ok(Ok(message)) => {
                    let payload = message.payload().filter(|payload| !payload.is_empty());
                    let forward = |payload| forwarder.forward(payload, || origin(message.key()));
                    (!payload.is_none_or(forward)).then(|| UNDECODABLE.into())
                }
                Ok(Err(cause)) if consumer.client().fatal_error().is_some() => {
                    return Err(transient!("cannot read from Kafka: {cause}"));
                }
                Ok(Err(cause)) => {
                    let reason = consumer.context().error.lock().clone();
                    Some(format!("cannot read from Kafka: {}", reason.unwrap_or(cause.to_string())))
                }
                Err(_) => None,
            };
        }
    }
}
