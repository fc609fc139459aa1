//! The input `nats`.

use std::sync::Arc;
use std::time::Duration;

use async_nats::connection::State;
use futures::{FutureExt, StreamExt};
use tokio::sync::watch;

use crate::board::Slot;
use crate::engine::Recipe;
use crate::event::{Event, Origin};
use crate::gnmi::SubscribeResponse;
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
    fn read(&self, subject: &str, payload: &[u8]) -> Option<Vec<Event>> {
        if !self.is_proto {
            return serde_json::from_slice(payload)
                .or_else(|_| serde_json::from_slice(payload).map(|one| vec![one]))
                .ok();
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
        Some(origin.events(SubscribeResponse::read(payload)?.update.unwrap_or_default()).0)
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
        loop {
            tokio::select! {
                message = messages.next() => {
                    let message = message.ok_or("NATS ended the subscription")?;
                    let events = self.read(&message.subject, &message.payload);
                    is_unread = events.is_none();
                    let mut events = events.unwrap_or_default();
                    self.processors.apply(&mut events);
                    let events = Arc::new(events);
                    self.queues.borrow().iter().for_each(|queue| queue.offer(Message::Events(events.clone()), 8 * message.payload.len()));
                }
                _ = look.tick() => self.slot.report(match client.connection_state() {
                    State::Connected => is_unread.then(|| "its last message was not in its format".into()),
                    _ => Some("the connection to NATS was lost".into()),
                }),
            }
        }
    }
}
