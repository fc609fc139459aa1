//! The input `jetstream`. Its consumer is durable, and the pods of a Cluster share it.

use std::convert::Infallible;
use std::time::Duration;

use async_nats::connection::State;
use async_nats::jetstream::AckKind;
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, pull};
use farside_api::{Error, Result, permanent, transient};
use futures::StreamExt;

use super::nats::after_prefix;
use super::{Forwarder, UNDECODABLE};
use crate::config::ConfigKeys;
use crate::nats::{Nats, SubjectFormat};

/// How long one request for messages lasts.
const PULL_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Consumer {
    pub nats: Nats,
    stream: String,
    config: pull::Config,
    subject_format: SubjectFormat,
    batch_size: usize,
}

impl Consumer {
    pub fn read(keys: &mut ConfigKeys, entry_name: &str) -> Result<Self> {
        let is_invalid = |c: char| !c.is_ascii_alphanumeric() && c != '-';
        let name = keys.text("name", entry_name)?.replace(is_invalid, "_");
        let mut subjects: Vec<String> = keys.take("subjects")?;
        let config = pull::Config {
            durable_name: Some(format!("farside-{name}")),
            ack_policy: AckPolicy::Explicit,
            deliver_policy: match keys.text("deliver-policy", "all")?.as_str() {
                "all" => DeliverPolicy::All,
                "last" => DeliverPolicy::Last,
                "new" => DeliverPolicy::New,
                "last-per-subject" => DeliverPolicy::LastPerSubject,
                _ => {
                    return Err(permanent!(
                        "deliver-policy: it must be all, last, new or last-per-subject"
                    ));
                }
            },
            max_ack_pending: keys.take::<Option<i64>>("max-ack-pending")?.unwrap_or(1000),
            // Servers before 2.10 know only this field.
            filter_subject: if subjects.len() == 1 { subjects.remove(0) } else { String::new() },
            filter_subjects: subjects,
            ..pull::Config::default()
        };
        Ok(Self {
            nats: Nats::read(keys)?,
            stream: Nats::read_stream(keys)?,
            config,
            subject_format: keys.take("subject-format")?,
            batch_size: keys.batch_size("fetch-batch-size", 500)?,
        })
    }

    fn origin(&self, subject: &str) -> Option<(String, String)> {
        let (second, rest) = after_prefix(subject)?;
        match self.subject_format {
            // A target's name may have dots.
            SubjectFormat::TargetSubscription => {
                let (target, subscription) = subject.split_once('.')?.1.rsplit_once('.')?;
                Some((target.into(), subscription.into()))
            }
            SubjectFormat::SubscriptionTarget => Some((rest, second)),
            _ => None,
        }
    }

    fn failed(&self, error: impl std::fmt::Display) -> Error {
        transient!("cannot read the stream {}: {error}", self.stream)
    }

    pub async fn listen(&self, forwarder: &Forwarder<'_>) -> Result<Infallible> {
        let client = self.nats.connect().await?;
        let context = async_nats::jetstream::new(client.clone());
        let stream = context.get_stream(&self.stream).await.map_err(|error| self.failed(error))?;
        let consumer = stream.create_consumer(self.config.clone()).await;
        let mut consumer = consumer.map_err(|error| self.failed(error))?;
        if consumer.cached_info().config.filter_subjects != self.config.filter_subjects {
            return Err(self.failed("several subjects need NATS 2.10; upgrade it, or give one"));
        }
        let mut is_decoded = true;
        while client.connection_state() == State::Connected {
            forwarder.handle.report((!is_decoded).then(|| UNDECODABLE.into()));
            // Between batches, as a message that waits unacknowledged is sent again.
            forwarder.wait_for_room().await;
            let batch = consumer.batch().max_messages(self.batch_size).expires(PULL_TIMEOUT);
            let mut messages = batch.messages().await.map_err(|error| self.failed(error))?;
            let mut is_empty = true;
            let mut has_room = true;
            while let Some(message) = messages.next().await {
                let message = message.map_err(|error| self.failed(error))?;
                has_room &= forwarder.has_room();
                if has_room {
                    is_decoded =
                        forwarder.forward(&message.payload, || self.origin(&message.subject));
                }
                let answer = if has_room { AckKind::Ack } else { AckKind::Nak(None) };
                message.ack_with(answer).await.map_err(|error| self.failed(error))?;
                is_empty = false;
            }
            // A server that has lost the consumer does not say so.
            if is_empty {
                consumer.info().await.map_err(|error| self.failed(error))?;
            }
        }
        Err(transient!("the connection to NATS was lost"))
    }
}
