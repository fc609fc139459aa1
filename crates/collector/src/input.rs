//! The input `nats`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_nats::connection::State;
use futures::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::task::unconstrained;

use crate::board::Slot;
use crate::engine::Recipe;
use crate::event::{Event, Origin};
use crate::gnmi::{MAX_MESSAGE_BYTES, SubscribeResponse};
use crate::losses::Losses;
use crate::nats::Nats;
use crate::outputs::{Message, Queues};
use crate::processors::Processors;
use crate::settings::lacks;
use crate::worker::Worker;

struct Input {
    nats: Nats,
    subject: String,
    group: String,
    is_proto: bool,
    processors: Processors,
    queues: watch::Receiver<Queues>,
    slot: Slot,
}

pub(crate) async fn start(
    recipe: Recipe,
    queues: watch::Receiver<Queues>,
    slot: Slot,
) -> Result<Worker, String> {
    let prepare = move || {
        let (processors, mut keys) = Processors::of(&recipe)?;
        match keys.text("type", "")?.as_str() {
            "nats" => keys.take::<Vec<String>>("outputs")?,
            other => return Err(lacks(&format!("the type {other:?}"))),
        };
        let is_proto = match keys.text("format", "event")?.to_lowercase().as_str() {
            "event" => false,
            "proto" => true,
            _ => return Err("format: it must be event or proto".into()),
        };
        let input = Input {
            nats: Nats::read(&mut keys)?,
            subject: keys.text("subject", "telemetry")?,
            group: keys.take("queue")?,
            is_proto,
            processors,
            queues,
            slot,
        };
        keys.finish()?;
        let run = async move {
            loop {
                let Err(why) = input.listen().await;
                input.slot.report(Some(why));
                tokio::time::sleep(input.nats.pause).await;
            }
        };
        Ok(run.boxed_local())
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
        let origin = match subject.splitn(3, '.').collect::<Vec<_>>()[..] {
            [_, source, name] => Origin {
                source: source.replace('-', "."),
                subscription: name.into(),
                ..Origin::default()
            },
            _ => Origin::default(),
        };
        Some(origin.events(SubscribeResponse::read(payload)?.update.unwrap_or_default()))
    }

    fn pass_on(&self, mut events: Vec<Event>, lost: u64) {
        self.processors.apply(&mut events);
        let (weight, events) = (events.iter().map(Event::weight).sum(), Arc::new(events));
        for queue in self.queues.borrow().iter() {
            queue.gauge.lost.fetch_add(lost, Relaxed);
            if !events.is_empty() {
                queue.offer(Message::Events(events.clone()), weight);
            }
        }
    }

    async fn listen(&self) -> Result<std::convert::Infallible, String> {
        let (client, subject) = (self.nats.connect().await?, self.subject.clone());
        let messages = if self.group.is_empty() {
            client.subscribe(subject).await
        } else {
            client.queue_subscribe(subject, self.group.clone()).await
        };
        let mut messages = messages.map_err(|error| format!("cannot subscribe: {error}"))?;
        let _ = client.flush().await;
        let (mut look, mut is_unread) = (tokio::time::interval(Duration::from_secs(1)), false);
        let (counts, mut taken, mut gaps) = (client.statistics(), 0, Losses::default());
        loop {
            tokio::select! {
                biased;
                // The client reads on this thread, with no limit of bytes. If all that it has read
                // is dealt with before it reads again, a backlog stays at the server.
                message = unconstrained(messages.next()) => {
                    let message = message.ok_or("NATS ended the subscription")?;
                    let read = self.read(&message.subject, &message.payload);
                    (is_unread, taken) = (read.is_none(), taken + 1);
                    let (events, lost) = read.unwrap_or((Vec::new(), 1));
                    self.pass_on(events, lost);
                }
                _ = look.tick() => {
                    let dropped = counts.in_messages.load(Relaxed).saturating_sub(taken);
                    let reconnections = counts.connects.load(Relaxed).saturating_sub(1);
                    let fault = match client.connection_state() {
                        State::Connected if gaps.are_recent(dropped + reconnections) => {
                            Some("it fell behind or was cut off, and may have missed messages")
                        }
                        State::Connected => {
                            is_unread.then_some("its last message was too large, or not in its format")
                        }
                        _ => Some("the connection to NATS was lost"),
                    };
                    self.slot.report(fault.map(Into::into));
                }
            }
        }
    }
}
