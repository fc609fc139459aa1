//! Inputs: messages from a broker, which become events for outputs.

mod jetstream;
mod kafka;
mod nats;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use farside_api::{Result, permanent};
use futures::FutureExt;
use tokio::sync::watch;

use crate::config::{ConfigKeys, PluginConfig, unsupported};
use crate::event::{Event, EventMeta};
use crate::gnmi::{MAX_MESSAGE_BYTES, SubscribeResponse};
use crate::outputs::{Message, Queues};
use crate::processors::Processors;
use crate::state::StateHandle;
use crate::worker::Worker;

const UNDECODABLE: &str = "its last message was too large, or not in its format";
const ROOM_CHECK_INTERVAL: Duration = Duration::from_millis(20);

enum Broker {
    Nats(nats::Subscriber),
    JetStream(Box<jetstream::Consumer>),
    Kafka(kafka::Consumer),
}

struct Input {
    broker: Broker,
    is_proto: bool,
    processors: Processors,
}

fn read(plugin: &PluginConfig) -> Result<(Input, ConfigKeys)> {
    let (processors, mut all) = Processors::new(plugin)?;
    let keys = &mut all;
    let broker = match keys.text("type", "")?.as_str() {
        "nats" => Broker::Nats(nats::Subscriber::read(keys)?),
        "jetstream" => Broker::JetStream(jetstream::Consumer::read(keys, &plugin.name)?.into()),
        "kafka" => Broker::Kafka(kafka::Consumer::read(keys)?),
        other => return Err(unsupported(&format!("the type {other:?}"))),
    };
    keys.take::<Vec<String>>("outputs")?;
    let is_proto = match keys.text("format", "event")?.to_lowercase().as_str() {
        "event" => false,
        "proto" => true,
        _ => return Err(permanent!("format: it must be event or proto")),
    };
    Ok((Input { broker, is_proto, processors }, all))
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
            let forwarder = Forwarder { input: &input, queues, handle };
            loop {
                let (Err::<Infallible, _>(cause), pause) = match &input.broker {
                    Broker::Nats(from) => (from.listen(&forwarder).await, from.nats.interval),
                    Broker::JetStream(from) => (from.listen(&forwarder).await, from.nats.interval),
                    Broker::Kafka(from) => (from.listen(&forwarder).await, from.interval),
                };
                forwarder.handle.report(Some(cause.to_string()));
                tokio::time::sleep(pause).await;
            }
        };
        Ok((run.boxed_local(), keys.finish()))
    };
    Worker::start(Duration::ZERO, prepare).await
}

/// Where a broker's messages go.
struct Forwarder<'a> {
    input: &'a Input,
    queues: watch::Receiver<Queues>,
    handle: StateHandle,
}

impl Forwarder<'_> {
    /// Tells whether it could be decoded. `origin` gives the source and the subscription, which the
    /// format `proto` lacks.
    fn forward(&self, payload: &[u8], origin: impl FnOnce() -> Option<(String, String)>) -> bool {
        let decoded = match self.input.is_proto {
            _ if payload.len() > MAX_MESSAGE_BYTES => None,
            false => Event::read_all(payload).map(|events| (events, 0)),
            true => SubscribeResponse::read(payload).map(|response| {
                let (source, subscription) = origin().unwrap_or_default();
                let meta = EventMeta::new(source, &subscription, [].into());
                meta.events(response.update.unwrap_or_default())
            }),
        };
        let is_decoded = decoded.is_some();
        let (mut events, left_out) = decoded.unwrap_or((Vec::new(), 1));
        let loss = self.input.processors.apply(&mut events);
        let bytes = events.iter().map(Event::estimated_bytes).sum();
        let events = Arc::new(events);
        for queue in &*self.queues.borrow() {
            queue.metrics.count_lost(left_out);
            queue.metrics.record(loss.clone());
            if !events.is_empty() {
                queue.try_send(Message::Events(events.clone()), bytes);
            }
        }
        is_decoded
    }

    /// An output that fails holds up only others that do. With no output running, there is none.
    fn has_room(&self) -> bool {
        let queues = self.queues.borrow();
        let running = || queues.iter().filter(|queue| queue.is_open());
        let all_fail = running().all(|queue| queue.metrics.is_failing());
        let mut counted = running().filter(|queue| all_fail || !queue.metrics.is_failing());
        running().next().is_some() && !counted.any(|queue| queue.is_half_full())
    }

    /// For a broker that keeps its messages.
    async fn wait_for_room(&self) {
        while !self.has_room() {
            tokio::time::sleep(ROOM_CHECK_INTERVAL).await;
        }
    }
}
