//! The outputs that write whole messages, each through a [`Transport`].

pub(super) mod file;
pub(super) mod jetstream;
pub(super) mod kafka;
pub(super) mod nats;
pub(super) mod socket;

use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use farside_api::{Error, Result};

use super::format::Format;
use super::{FlushPolicy, Message, Sink, Transformer};

/// Where a message goes, within a server.
#[derive(Default)]
pub(super) struct Route {
    /// Or a topic.
    subject: String,
    key: Option<String>,
}

pub(super) struct Frame {
    route: Rc<Route>,
    payload: Bytes,
    values: usize,
}

/// What has yet to be written.
#[derive(Default)]
pub(super) struct Backlog {
    frames: VecDeque<Frame>,
    /// The values of frames that can never be written, and the last cause.
    rejected: Option<(usize, Error)>,
}

impl Backlog {
    fn reject(&mut self, values: usize, cause: Error) {
        let earlier = self.rejected.take().map_or(0, |(count, _)| count);
        self.rejected = Some((earlier + values, cause));
    }

    /// With `end` after each.
    fn joined(&self, end: &str) -> Vec<u8> {
        let parts = self.frames.iter().flat_map(|frame| [&frame.payload[..], end.as_bytes()]);
        parts.collect::<Vec<_>>().concat()
    }
}

pub(super) trait Transport: 'static {
    /// The parts that `message` is written as, each with its route.
    fn route(&self, message: &Message, _: &Transformer) -> Vec<(Route, Message)> {
        vec![(Route::default(), message.clone())]
    }

    /// Takes out each frame that it has written or rejected. An error is transient.
    async fn write(&mut self, backlog: &mut Backlog) -> Result<()>;
}

pub(super) struct MessageSink<T> {
    transport: T,
    format: Format,
    backlog: Backlog,
}

type Opened<T> = Result<(MessageSink<T>, FlushPolicy)>;

fn sink<T>(transport: T, format: Format, policy: FlushPolicy) -> Opened<T> {
    Ok((MessageSink { transport, format, backlog: Backlog::default() }, policy))
}

impl<T: Transport> Sink for MessageSink<T> {
    fn take(&mut self, message: &Message, transformer: &Transformer) -> usize {
        let mut count = 0;
        for (route, part) in self.transport.route(message, transformer) {
            let route = Rc::new(route);
            for (payload, values) in self.format.frames(&part, transformer) {
                self.backlog.frames.push_back(Frame { route: route.clone(), payload, values });
                count += values;
            }
        }
        count
    }

    async fn flush(&mut self) -> Result<()> {
        self.transport.write(&mut self.backlog).await.map_err(Error::transient)?;
        self.backlog.rejected.as_ref().map_or(Ok(()), |(_, cause)| Err(Error::permanent(cause)))
    }

    fn clear(&mut self) -> Option<usize> {
        let rejected = self.backlog.rejected.take().map_or(0, |(count, _)| count);
        Some(rejected + self.backlog.frames.drain(..).map(|frame| frame.values).sum::<usize>())
    }
}
