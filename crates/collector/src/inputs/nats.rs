//! The input `nats`.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_nats::connection::State;
use farside_api::{Result, transient};
use futures::StreamExt;
use tokio::task::unconstrained;

use super::{Forwarder, UNDECODABLE};
use crate::config::ConfigKeys;
use crate::losses::LossTracker;
use crate::nats::Nats;

pub(super) struct Subscriber {
    pub nats: Nats,
    subject: String,
    group: String,
}

/// The second part of a subject, and the rest after that.
pub(super) fn after_prefix(subject: &str) -> Option<(String, String)> {
    let (second, rest) = subject.split_once('.')?.1.split_once('.')?;
    Some((second.into(), rest.into()))
}

impl Subscriber {
    pub fn read(keys: &mut ConfigKeys) -> Result<Self> {
        let subject = keys.text("subject", "telemetry")?;
        Ok(Self { nats: Nats::read(keys)?, subject, group: keys.take("queue")? })
    }

    pub async fn listen(&self, forwarder: &Forwarder<'_>) -> Result<Infallible> {
        let client = self.nats.connect().await?;
        let subject = self.subject.clone();
        let messages = if self.group.is_empty() {
            client.subscribe(subject).await
        } else {
            client.queue_subscribe(subject, self.group.clone()).await
        };
        let mut messages = messages.map_err(|error| transient!("cannot subscribe: {error}"))?;
        let _ = client.flush().await;
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        let mut is_decoded = true;
        let counts = client.statistics();
        let mut received = 0;
        let mut gaps = LossTracker::default();
        loop {
            tokio::select! {
                biased;
                // The client reads on this thread, with no limit of bytes. If all that it has read
                // is dealt with before it reads again, a backlog stays at the server.
                message = unconstrained(messages.next()) => {
                    let message = message.ok_or_else(|| transient!("NATS ended the subscription"))?;
                    // As an output with a subject-prefix names it.
                    let origin = || after_prefix(&message.subject).map(|(source, name)| (source.replace('-', "."), name));
                    is_decoded = forwarder.forward(&message.payload, origin);
                    received += 1;
                }
                _ = ticks.tick() => {
                    let dropped = counts.in_messages.load(Relaxed).saturating_sub(received);
                    let reconnections = counts.connects.load(Relaxed).saturating_sub(1);
                    let error = match client.connection_state() {
                        State::Connected if gaps.are_recent(dropped + reconnections) => {
                            Some("it fell behind or was cut off, and may have missed messages")
                        }
                        State::Connected => (!is_decoded).then_some(UNDECODABLE),
                        _ => Some("the connection to NATS was lost"),
                    };
                    forwarder.handle.report(error.map(Into::into));
                }
            }
        }
    }
}
