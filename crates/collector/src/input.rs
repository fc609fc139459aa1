//! The input `nats`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_nats::connection::State;
use farside_api::{Result, permanent, transient};
use futures::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::task::unconstrained;

use crate::config::{ConfigKeys, PluginConfig, unsupported};
use crate::event::{Event, EventMeta};
use crate::gnmi::{MAX_MESSAGE_BYTES, SubscribeResponse};
use crate::losses::LossTracker;
use crate::nats::Nats;
use crate::outputs::{Message, Queues};
use crate::processors::Processors;
use crate::state::StateHandle;
use crate::worker::Worker;

struct Input {
    nats: Nats,
    subject: String,
    group: String,
    is_proto: bool,
    processors: Processors,
}

fn read(plugin: &PluginConfig) -> Result<(Input, ConfigKeys)> {
    let (processors, mut keys) = Processors::new(plugin)?;
    match keys.text("type", "")?.as_str() {
        "nats" => keys.take::<Vec<String>>("outputs")?,
        other => return Err(unsupported(&format!("the type {other:?}"))),
    };
    let is_proto = match keys.text("format", "event")?.to_lowercase().as_str() {
        "event" => false,
        "proto" => true,
        _ => return Err(permanent!("format: it must be event or proto")),
    };
    let nats = Nats::read(&mut keys)?;
    let subject = keys.text("subject", "telemetry")?;
    Ok((Input { nats, subject, group: keys.take("queue")?, is_proto, processors }, keys))
}

pub(crate) fn check(plugin: &PluginConfig) -> Result<ConfigKeys> {
    read(plugin).map(|(_, keys)| keys)
}

/// With the keys that have no effect.
pub(crate) async fn start(
    plugin: PluginConfig,
    queues: watch::Receiver<Queues>,
    handle: StateHandle,
) -> Result<(Worker, Vec<String>)> {
    let prepare = move || {
        let (input, keys) = read(&plugin)?;
        let run = async move {
            loop {
                let Err(cause) = input.listen(&queues, &handle).await;
                handle.report(Some(cause.to_string()));
                tokio::time::sleep(input.nats.interval).await;
            }
        };
        Ok((run.boxed_local(), keys.finish()))
    };
    Worker::start(Duration::ZERO, prepare).await
}

impl Input {
    /// With how many values were left out.
    fn read(&self, subject: &str, payload: &[u8]) -> Option<(Vec<Event>, u64)> {
        if payload.len() > MAX_MESSAGE_BYTES {
            return None;
        }
        if !self.is_proto {
            return Some((Event::read_all(payload)?, 0));
        }
        // As an output with a subject-prefix names it.
        let meta = match subject.splitn(3, '.').collect::<Vec<_>>()[..] {
            [_, source, name] => EventMeta::new(source.replace('-', "."), name, [].into()),
            _ => EventMeta::default(),
        };
        Some(meta.events(SubscribeResponse::read(payload)?.update.unwrap_or_default()))
    }

    fn forward(&self, mut events: Vec<Event>, lost: u64, queues: &Queues) {
        let lost = lost + self.processors.apply(&mut events);
        let bytes = events.iter().map(Event::estimated_bytes).sum();
        let events = Arc::new(events);
        for queue in queues {
            queue.metrics.lost.fetch_add(lost, Relaxed);
            if !events.is_empty() {
                queue.try_send(Message::Events(events.clone()), bytes);
            }
        }
    }

    async fn listen(
        &self,
        queues: &watch::Receiver<Queues>,
        handle: &StateHandle,
    ) -> Result<std::convert::Infallible> {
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
        let mut is_undecodable = false;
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
                    let read = self.read(&message.subject, &message.payload);
                    is_undecodable = read.is_none();
                    received += 1;
                    let (events, lost) = read.unwrap_or((Vec::new(), 1));
                    self.forward(events, lost, &queues.borrow());
                }
                _ = ticks.tick() => {
                    let dropped = counts.in_messages.load(Relaxed).saturating_sub(received);
                    let reconnections = counts.connects.load(Relaxed).saturating_sub(1);
                    let error = match client.connection_state() {
                        State::Connected if gaps.are_recent(dropped + reconnections) => {
                            Some("it fell behind or was cut off, and may have missed messages")
                        }
                        State::Connected => {
                            is_undecodable.then_some("its last message was too large, or not in its format")
                        }
                        _ => Some("the connection to NATS was lost"),
                    };
                    handle.report(error.map(Into::into));
                }
            }
        }
    }
}
