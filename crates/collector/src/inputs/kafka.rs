//! The input `kafka`. The pods of a Cluster share its consumer group.

use std::convert::Infallible;
use std::time::Duration;

use farside_api::gnmic::GnmicDuration;
use farside_api::{Result, transient};
use rdkafka::Message;
use rdkafka::consumer::{Consumer as _, ConsumerContext, StreamConsumer};

use super::{Forwarder, UNDECODABLE};
use crate::config::ConfigKeys;
use crate::kafka::{Context, KEY_SEPARATOR, Kafka};

/// The library reports a failure at each try, but never its end.
const ERROR_LIFETIME: Duration = Duration::from_secs(30);

impl ConsumerContext for Context {}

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
                Err(_) => consumer.context().error.lock().take().and(None),
            };
        }
    }
}
