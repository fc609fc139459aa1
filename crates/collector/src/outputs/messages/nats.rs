//! The output `nats`.

use std::time::Duration;

use async_nats::connection::State;
use farside_api::gnmic::GnmicDuration;
use farside_api::{Result, permanent, transient};
use tokio::time::timeout;

use super::{Backlog, FlushPolicy, Format, Message, Opened, Route, Transformer, Transport, sink};
use crate::config::ConfigKeys;
use crate::nats::Nats;

pub(in crate::outputs) struct Publisher {
    nats: Nats,
    subject: String,
    prefix: String,
    time_limit: Duration,
    open: Option<async_nats::Client>,
}

pub(in crate::outputs) fn open(keys: &mut ConfigKeys) -> Opened<Publisher> {
    let nats = Nats::read(keys)?;
    let policy = FlushPolicy { retry_interval: nats.interval, ..FlushPolicy::default() };
    let subject = keys.text("subject", "telemetry")?;
    let prefix = keys.take("subject-prefix")?;
    let time_limit = GnmicDuration::or(keys.take("write-timeout")?, 5);
    let format = Format::read(keys, "event")?.with_template(keys)?;
    sink(Publisher { nats, subject, prefix, time_limit, open: None }, format, policy)
}

pub(super) fn route_to(subject: &str) -> Route {
    Route { subject: subject.replace(char::is_whitespace, "_"), key: None }
}

impl Transport for Publisher {
    fn route(&self, message: &Message, _: &Transformer) -> Vec<(Route, Message)> {
        let Self { subject, prefix, .. } = self;
        let route = match message {
            _ if prefix.is_empty() => route_to(subject),
            Message::Gnmi(meta, _) => route_to(&format!(
                "{prefix}.{}.{}",
                meta.source.replace('.', "-"),
                meta.subscription
            )),
            Message::Events(_) => route_to(prefix),
        };
        vec![(route, message.clone())]
    }

    async fn write(&mut self, backlog: &mut Backlog) -> Result<()> {
        let client = match &mut self.open {
            Some(client) => client,
            none => none.insert(self.nats.connect().await?),
        };
        let lost = || transient!("the connection to NATS was lost");
        if client.connection_state() != State::Connected {
            return Err(lost());
        }
        while let Some(frame) = backlog.frames.front() {
            let publish = client.publish(frame.route.subject.clone(), frame.payload.clone());
            if let Err(error) = timeout(self.time_limit, publish).await.map_err(|_| lost())? {
                backlog
                    .reject(frame.values, permanent!("NATS refuses a message: {}", error.kind()));
            }
            backlog.frames.pop_front();
        }
        let flushed = timeout(self.time_limit, client.flush()).await;
        flushed.ok().and_then(Result::ok).ok_or_else(lost)
    }
}
