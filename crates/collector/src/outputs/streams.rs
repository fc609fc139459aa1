//! The outputs that write whole messages: `file`, `tcp`, `udp` and `nats`.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::Duration;

use async_nats::connection::State;
use bytes::Bytes;
use farside_api::gnmic::GnmicDuration;
use farside_api::{Error, Result, permanent, transient};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::format::Format;
use super::{FlushPolicy, Message, Sink, Transformer};
use crate::config::ConfigKeys;
use crate::nats::Nats;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The most that IPv4 carries.
const DATAGRAM_BYTES: usize = 65_507;

enum Transport {
    /// With no name, it is the standard output or error.
    File {
        name: String,
        open: Option<Box<dyn Write>>,
    },
    Tcp {
        address: String,
        keep_alive: Duration,
        open: Option<TcpStream>,
    },
    Udp {
        address: String,
        open: Option<UdpSocket>,
    },
    Nats {
        nats: Box<Nats>,
        subject: String,
        prefix: String,
        time_limit: Duration,
        open: Option<async_nats::Client>,
    },
}

pub(super) struct MessageSink {
    transport: Transport,
    format: Format,
    /// What follows each.
    end: String,
    /// Each with its subject.
    buffered: VecDeque<(String, Bytes)>,
    /// The pause after each.
    rate: Option<Duration>,
}

type Opened = Result<(MessageSink, FlushPolicy)>;

fn sink(transport: Transport, format: Format, end: String, policy: FlushPolicy) -> Opened {
    Ok((MessageSink { transport, format, end, buffered: VecDeque::new(), rate: None }, policy))
}

fn with_rate((sink, policy): (MessageSink, FlushPolicy), keys: &mut ConfigKeys) -> Opened {
    let rate = keys.take::<Option<GnmicDuration>>("rate")?.and_then(GnmicDuration::positive);
    Ok((MessageSink { rate, ..sink }, policy))
}

fn address(keys: &mut ConfigKeys) -> Result<String> {
    let has_port = |address: &String| {
        address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
    };
    Some(keys.take("address")?).filter(has_port).ok_or(permanent!("address: it must be HOST:PORT"))
}

pub(super) fn file(keys: &mut ConfigKeys) -> Opened {
    keys.refuse(&["msg-template", "rotation", "calculate-latency"])?;
    let name = keys.text("filename", "")?;
    let mut format = Format::read(keys, "json")?;
    let open: Option<Box<dyn Write>> = match (keys.text("file-type", "")?.as_str(), name.is_empty())
    {
        ("stderr", _) => Some(Box::new(io::stderr())),
        ("stdout", _) | ("", true) => Some(Box::new(io::stdout())),
        (_, false) => None,
        _ => return Err(permanent!("give a filename, or a file-type of stdout or stderr")),
    };
    let indent = keys.text("indent", "  ")?;
    format.indent = (keys.take("multiline")? || open.is_some()).then_some(indent);
    let separator = keys.text("separator", "\n")?;
    sink(Transport::File { name, open }, format, separator, FlushPolicy::default())
}

pub(super) fn tcp(keys: &mut ConfigKeys) -> Opened {
    let address = address(keys)?;
    let keep_alive = GnmicDuration::or(keys.take("keep-alive")?, 15);
    let transport = Transport::Tcp { address, keep_alive, open: None };
    let format = Format::read(keys, "json")?;
    with_rate(sink(transport, format, keys.take("delimiter")?, FlushPolicy::retrying(keys)?)?, keys)
}

pub(super) fn udp(keys: &mut ConfigKeys) -> Opened {
    let transport = Transport::Udp { address: address(keys)?, open: None };
    let format = Format::read(keys, "json")?;
    with_rate(sink(transport, format, String::new(), FlushPolicy::retrying(keys)?)?, keys)
}

pub(super) fn nats(keys: &mut ConfigKeys) -> Opened {
    keys.refuse(&["msg-template"])?;
    let nats = Box::new(Nats::read(keys)?);
    let policy = FlushPolicy { retry_interval: nats.interval, ..FlushPolicy::default() };
    let subject = keys.text("subject", "telemetry")?;
    let prefix = keys.take("subject-prefix")?;
    let time_limit = GnmicDuration::or(keys.take("write-timeout")?, 5);
    let transport = Transport::Nats { nats, subject, prefix, time_limit, open: None };
    sink(transport, Format::read(keys, "event")?, String::new(), policy)
}

async fn connect_udp(address: &str) -> io::Result<UdpSocket> {
    let mut peers = timeout(TIMEOUT, tokio::net::lookup_host(address)).await??;
    let peer = peers.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await?;
    socket.connect(peer).await.map(|()| socket)
}

impl Sink for MessageSink {
    fn take(&mut self, message: &Message, transformer: &Transformer) -> usize {
        let subject = match (&self.transport, message) {
            (Transport::Nats { prefix, .. }, Message::Gnmi(meta, _)) if !prefix.is_empty() => {
                format!("{prefix}.{}.{}", meta.source.replace('.', "-"), meta.subscription)
            }
            (Transport::Nats { subject, prefix, .. }, _) => {
                if prefix.is_empty() { subject } else { prefix }.clone()
            }
            _ => String::new(),
        };
        let (frames, count) = self.format.frames(message, transformer);
        let with_subject = |frame| (subject.replace(char::is_whitespace, "_"), frame);
        self.buffered.extend(frames.into_iter().map(with_subject));
        count
    }

    async fn flush(&mut self) -> Result<()> {
        let Some(rate) = self.rate else { return self.write_buffered().await };
        let mut waiting = std::mem::take(&mut self.buffered);
        let mut outcome = Ok(());
        while let Some(next) = waiting.pop_front() {
            self.buffered.push_back(next);
            match self.write_buffered().await {
                Err(error) if !error.is_permanent() => {
                    self.buffered.append(&mut waiting);
                    return Err(error);
                }
                written => outcome = outcome.and(written),
            }
            self.buffered.clear();
            tokio::time::sleep(rate).await;
        }
        outcome
    }

    fn clear(&mut self) {
        self.buffered.clear();
    }
}

impl MessageSink {
    async fn write_buffered(&mut self) -> Result<()> {
        let joined = || {
            let parts =
                self.buffered.iter().flat_map(|(_, frame)| [&frame[..], self.end.as_bytes()]);
            parts.collect::<Vec<_>>().concat()
        };
        let failed = |to: &str, error: io::Error| transient!("cannot write to {to}: {error}");
        let mut too_large = Ok(());
        match &mut self.transport {
            Transport::File { name, open } => {
                let file = match open {
                    Some(file) => file,
                    None => {
                        let file = std::fs::File::options().create(true).append(true).open(&*name);
                        open.insert(Box::new(file.map_err(|error| failed(name, error))?))
                    }
                };
                let written = file.write_all(&joined()).and_then(|()| file.flush());
                written.map_err(|error| failed(name, error))?;
            }
            Transport::Tcp { address, keep_alive, open } => {
                let write = async {
                    let mut stream = match open.take() {
                        Some(stream) => stream,
                        None => timeout(TIMEOUT, TcpStream::connect(&*address)).await??,
                    };
                    SockRef::from(&stream)
                        .set_tcp_keepalive(&TcpKeepalive::new().with_time(*keep_alive))?;
                    stream.write_all(&joined()).await.map(|()| stream)
                };
                *open = Some(write.await.map_err(|error| failed(address, error))?);
            }
            Transport::Udp { address, open } => {
                let socket = match open.take() {
                    Some(socket) => socket,
                    None => connect_udp(address).await.map_err(|error| failed(address, error))?,
                };
                while let Some((_, frame)) = self.buffered.front() {
                    if frame.len() > DATAGRAM_BYTES {
                        too_large =
                            Err(permanent!("a message is too large for UDP; set split-events"));
                    } else {
                        socket.send(frame).await.map_err(|error| failed(address, error))?;
                    }
                    self.buffered.pop_front();
                }
                *open = Some(socket);
            }
            Transport::Nats { nats, time_limit, open, .. } => {
                let client = match open {
                    Some(client) => client,
                    None => open.insert(nats.connect().await.map_err(Error::transient)?),
                };
                let lost = || transient!("the connection to NATS was lost");
                if client.connection_state() != State::Connected {
                    return Err(lost());
                }
                while let Some((subject, frame)) = self.buffered.front().cloned() {
                    let published = timeout(*time_limit, client.publish(subject, frame)).await;
                    if let Err(error) = published.map_err(|_| lost())? {
                        too_large = Err(permanent!("NATS refuses a message: {}", error.kind()));
                    }
                    self.buffered.pop_front();
                }
                let flushed = timeout(*time_limit, client.flush()).await;
                flushed.ok().and_then(Result::ok).ok_or_else(lost)?;
            }
        }
        too_large
    }
}
