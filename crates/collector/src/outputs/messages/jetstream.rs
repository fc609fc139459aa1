//! The output `jetstream`. A message is kept until the server has acknowledged it.

use std::time::Duration;

use async_nats::jetstream::context::{
    GetStreamByNameError, GetStreamByNameErrorKind, PublishError, PublishErrorKind,
};
use async_nats::jetstream::{self, stream};
use farside_api::gnmic::GnmicDuration;
use farside_api::{Error, Result, permanent, transient};
use prost::Message as _;
use serde::Deserialize;
use tokio::time::timeout;

use super::nats::route_to;
use super::{Backlog, FlushPolicy, Format, Message, Opened, Route, Transformer, Transport, sink};
use crate::config::ConfigKeys;
use crate::gnmi::{Notification, Path, SubscribeResponse};
use crate::nats::{Nats, SubjectFormat};

/// Messages that are sent before their acknowledgements are read.
const MAX_IN_FLIGHT: usize = 1000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct CreateStream {
    description: Option<String>,
    subjects: Vec<String>,
    storage: String,
    retention_policy: String,
    max_msgs: i64,
    max_bytes: i64,
    max_age: Option<GnmicDuration>,
    max_msg_size: i32,
}

impl CreateStream {
    fn config(self, name: &str) -> Result<stream::Config> {
        Ok(stream::Config {
            name: name.into(),
            description: self.description,
            subjects: if self.subjects.is_empty() {
                vec![format!("{name}.>")]
            } else {
                self.subjects
            },
            storage: match self.storage.to_lowercase().as_str() {
                "" | "memory" => stream::StorageType::Memory,
                "file" => stream::StorageType::File,
                _ => return Err(permanent!("create-stream: storage must be memory or file")),
            },
            retention: match self.retention_policy.to_lowercase().as_str() {
                "" | "limits" => stream::RetentionPolicy::Limits,
                "workqueue" => stream::RetentionPolicy::WorkQueue,
                _ => {
                    return Err(permanent!(
                        "create-stream: retention-policy must be limits or workqueue"
                    ));
                }
            },
            max_messages: self.max_msgs,
            max_bytes: self.max_bytes,
            max_age: GnmicDuration::or(self.max_age, 0),
            max_message_size: self.max_msg_size,
            ..stream::Config::default()
        })
    }
}

pub(in crate::outputs) struct Publisher {
    nats: Nats,
    stream: String,
    subject: String,
    subject_format: SubjectFormat,
    create: Option<stream::Config>,
    time_limit: Duration,
    open: Option<jetstream::Context>,
}

pub(in crate::outputs) fn open(keys: &mut ConfigKeys) -> Opened<Publisher> {
    let nats = Nats::read(keys)?;
    let policy = FlushPolicy { retry_interval: nats.interval, ..FlushPolicy::default() };
    let stream = Nats::read_stream(keys)?;
    let create = keys.take::<Option<CreateStream>>("create-stream")?;
    let publisher = Publisher {
        nats,
        subject: keys.text("subject", "telemetry")?,
        subject_format: keys.take("subject-format")?,
        create: create.map(|create| create.config(&stream)).transpose()?,
        stream,
        time_limit: GnmicDuration::or(keys.take("write-timeout")?, 5),
        open: None,
    };
    sink(publisher, Format::read(keys, "event")?.with_template(keys)?, policy)
}

fn path_tokens(path: &Path, with_keys: bool) -> impl Iterator<Item = String> {
    let elements = path.elem.iter().flat_map(move |element| {
        let key = |(name, value): (_, &String)| {
            format!("{{{name}={}}}", value.replace('.', "^").replace(' ', "~"))
        };
        [element.name.clone()]
            .into_iter()
            .chain(element.key.iter().filter(move |_| with_keys).map(key))
    });
    [path.origin.clone()].into_iter().chain(elements).filter(|token| !token.is_empty())
}

/// One notification for each update and each delete, with that one's path.
fn split(notification: Notification) -> impl Iterator<Item = (Path, Notification)> {
    let Notification { timestamp, prefix, update, delete, .. } = notification;
    let empty = Notification { timestamp, prefix, ..Notification::default() };
    let updates =
        update.into_iter().map(|one| (one.path.clone().unwrap_or_default(), vec![one], vec![]));
    let deletes = delete.into_iter().map(|one| (one.clone(), vec![], vec![one]));
    let part =
        move |(path, update, delete)| (path, Notification { update, delete, ..empty.clone() });
    updates.chain(deletes).map(part)
}

impl Publisher {
    async fn connect(&self) -> Result<jetstream::Context> {
        let mut context = jetstream::new(self.nats.connect().await?);
        context.set_timeout(self.time_limit);
        if let Some(config) = &self.create {
            let created = context.get_or_create_stream(config.clone()).await;
            created
                .map_err(|error| transient!("cannot create the stream {}: {error}", self.stream))?;
        }
        Ok(context)
    }

    async fn publish(&self, context: &jetstream::Context, backlog: &mut Backlog) -> Result<()> {
        let mut acknowledgements = Vec::new();
        for frame in backlog.frames.iter().take(MAX_IN_FLIGHT) {
            let publish = context.publish(frame.route.subject.clone(), frame.payload.clone());
            let sent = timeout(self.time_limit, publish).await;
            acknowledgements.push(sent.map_err(|_| transient!("NATS does not answer"))?);
        }
        // Every answer is read, so that what the server has stored is not sent again.
        let mut unsent = Vec::new();
        let mut outcome = Ok(());
        for sent in acknowledgements {
            let answer = match sent {
                Ok(sent) if outcome.is_ok() => Some(sent.await),
                Ok(sent) => timeout(Duration::ZERO, sent.into_future()).await.ok(),
                Err(error) => Some(Err(error)),
            };
            let Some(frame) = backlog.frames.pop_front() else { break };
            match answer {
                Some(Ok(_)) => {}
                Some(Err(error)) if outcome.is_ok() => {
                    match self.refusal(context, &frame.route.subject, &error).await {
                        Some(cause) => backlog.reject(frame.values, cause),
                        None => {
                            outcome = Err(transient!(
                                "cannot write to the stream {}: {error}",
                                self.stream
                            ));
                            unsent.push(frame);
                        }
                    }
                }
                _ => unsent.push(frame),
            }
        }
        unsent.into_iter().rev().for_each(|frame| backlog.frames.push_front(frame));
        outcome
    }

    /// Why this message can never be stored, if that is so.
    async fn refusal(
        &self,
        context: &jetstream::Context,
        subject: &str,
        error: &PublishError,
    ) -> Option<Error> {
        let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref());
        if error.kind() == PublishErrorKind::MaxPayloadExceeded
            || cause.map(jetstream::Error::error_code)
                == Some(jetstream::ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM)
        {
            return Some(permanent!("a message is too large for the stream; set split-events"));
        }
        let is_not_found =
            |error: GetStreamByNameError| error.kind() == GetStreamByNameErrorKind::NotFound;
        let is_outside = error.kind() == PublishErrorKind::StreamNotFound
            && context.get_stream(&self.stream).await.is_ok()
            && context.stream_by_subject(subject).await.is_err_and(is_not_found);
        is_outside.then(|| {
            permanent!("the stream {} lacks a message's subject; add it to the stream", self.stream)
        })
    }
}

impl Transport for Publisher {
    fn route(&self, message: &Message, transformer: &Transformer) -> Vec<(Route, Message)> {
        let stream = &self.stream;
        let whole = |rest: &str| vec![(route_to(&format!("{stream}.{rest}")), message.clone())];
        let (meta, bytes) = match message {
            Message::Gnmi(meta, bytes) if self.subject_format != SubjectFormat::Static => {
                (meta, bytes)
            }
            _ => return whole(&self.subject),
        };
        let target = transformer.target_name(meta);
        let subscription = &meta.subscription;
        let with_keys = match self.subject_format {
            SubjectFormat::TargetSubscription => return whole(&format!("{target}.{subscription}")),
            SubjectFormat::Path => false,
            SubjectFormat::PathWithKeys => true,
            _ => return whole(&format!("{subscription}.{target}")),
        };
        let notification = transformer.response(meta, bytes).and_then(|response| response.update);
        let part = |(path, part): (Path, Notification)| {
            let tokens =
                part.prefix.iter().chain([&path]).flat_map(|path| path_tokens(path, with_keys));
            let start = format!("{stream}.{subscription}.{target}");
            let subject = tokens.fold(start, |subject, token| subject + "." + &token);
            let response = SubscribeResponse { update: Some(part), sync_response: false };
            (route_to(&subject), Message::Gnmi(meta.clone(), response.encode_to_vec().into()))
        };
        notification.into_iter().flat_map(split).map(part).collect()
    }

    /// After a failure it connects again, as a server that restarts loses its streams in memory.
    async fn write(&mut self, backlog: &mut Backlog) -> Result<()> {
        let context = match self.open.take() {
            Some(context) => context,
            None => self.connect().await?,
        };
        while !backlog.frames.is_empty() {
            self.publish(&context, backlog).await?;
        }
        self.open = Some(context);
        Ok(())
    }
}
