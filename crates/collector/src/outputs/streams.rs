//! The outputs that write whole messages: `file`, `tcp`, `udp` and `nats`.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::Duration;

use async_nats::connection::State;
use bytes::Bytes;
use farside_api::gnmic::Span;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::format::Format;
use super::{Fault, Message, Pace, Shaper, Sink};
use crate::nats::Nats;
use crate::settings::Keys;

const PATIENCE: Duration = Duration::from_secs(10);
/// The most that IPv4 carries.
const DATAGRAM_BYTES: usize = 65_507;

enum Wire {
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
        patience: Duration,
        open: Option<async_nats::Client>,
    },
}

pub(super) struct Frames {
    wire: Wire,
    format: Format,
    /// What follows each.
    end: String,
    /// Each with its subject.
    held: VecDeque<(String, Bytes)>,
}

type Opened = Result<(Frames, Pace), String>;

fn frames(wire: Wire, format: Format, end: String, pace: Pace) -> Opened {
    Ok((Frames { wire, format, end, held: VecDeque::new() }, pace))
}

fn address(keys: &mut Keys) -> Result<String, String> {
    let has_port =
        |own: &String| own.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    Some(keys.take("address")?).filter(has_port).ok_or("address: it must be HOST:PORT".into())
}

pub(super) fn file(keys: &mut Keys) -> Opened {
    let (name, mut format) = (keys.text("filename", "")?, Format::read(keys, "json")?);
    let open: Option<Box<dyn Write>> = match (keys.text("file-type", "")?.as_str(), name.is_empty())
    {
        ("stderr", true) => Some(Box::new(io::stderr())),
        ("stdout" | "", true) => Some(Box::new(io::stdout())),
        ("" | "file", false) => None,
        _ => return Err("give a filename, or a file-type of stdout or stderr".into()),
    };
    let indent = keys.text("indent", "  ")?;
    format.indent = (keys.take("multiline")? || open.is_some()).then_some(indent);
    frames(Wire::File { name, open }, format, keys.text("separator", "\n")?, Pace::default())
}

pub(super) fn tcp(keys: &mut Keys) -> Opened {
    let wire = Wire::Tcp {
        address: address(keys)?,
        keep_alive: Span::or(keys.take("keep-alive")?, 15),
        open: None,
    };
    frames(wire, Format::read(keys, "json")?, keys.take("delimiter")?, Pace::retrying(keys)?)
}

pub(super) fn udp(keys: &mut Keys) -> Opened {
    frames(
        Wire::Udp { address: address(keys)?, open: None },
        Format::read(keys, "json")?,
        String::new(),
        Pace::retrying(keys)?,
    )
}

pub(super) fn nats(keys: &mut Keys) -> Opened {
    let nats = Box::new(Nats::read(keys)?);
    let pace = Pace { retry_pause: nats.pause, ..Pace::default() };
    let (subject, prefix) = (keys.text("subject", "telemetry")?, keys.take("subject-prefix")?);
    let wire = Wire::Nats {
        nats,
        subject,
        prefix,
        patience: Span::or(keys.take("write-timeout")?, 5),
        open: None,
    };
    frames(wire, Format::read(keys, "event")?, String::new(), pace)
}

async fn within<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(PATIENCE, work).await?
}

async fn datagrams(address: &str) -> io::Result<UdpSocket> {
    let peer =
        tokio::net::lookup_host(address).await?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await?;
    socket.connect(peer).await.map(|()| socket)
}

impl Sink for Frames {
    fn take(&mut self, message: &Message, shaper: &Shaper) -> usize {
        let subject = match (&self.wire, message) {
            (Wire::Nats { prefix, .. }, Message::Gnmi(origin, _)) if !prefix.is_empty() => {
                format!("{prefix}.{}.{}", origin.source.replace('.', "-"), origin.subscription)
            }
            (Wire::Nats { subject, prefix, .. }, _) => {
                if prefix.is_empty() { subject } else { prefix }.clone()
            }
            _ => String::new(),
        };
        let (frames, count) = self.format.frames(message, shaper);
        self.held.extend(
            frames.into_iter().map(|frame| (subject.replace(char::is_whitespace, "_"), frame)),
        );
        count
    }

    async fn flush(&mut self) -> Result<(), Fault> {
        let joined = || {
            self.held
                .iter()
                .flat_map(|(_, frame)| [&frame[..], self.end.as_bytes()])
                .collect::<Vec<_>>()
                .concat()
        };
        let failed = |place: &str, error: io::Error| {
            Fault::Passing(format!("cannot write to {place}: {error}"))
        };
        let mut too_large = Ok(());
        match &mut self.wire {
            Wire::File { name, open } => {
                let file = match open {
                    Some(file) => file,
                    None => open.insert(Box::new(
                        std::fs::File::options()
                            .create(true)
                            .append(true)
                            .open(&*name)
                            .map_err(|error| failed(name, error))?,
                    )),
                };
                file.write_all(&joined())
                    .and_then(|()| file.flush())
                    .map_err(|error| failed(name, error))?;
            }
            Wire::Tcp { address, keep_alive, open } => {
                let write = async {
                    let mut stream = match open.take() {
                        Some(stream) => stream,
                        None => within(TcpStream::connect(&*address)).await?,
                    };
                    SockRef::from(&stream)
                        .set_tcp_keepalive(&TcpKeepalive::new().with_time(*keep_alive))?;
                    stream.write_all(&joined()).await.map(|()| stream)
                };
                *open = Some(write.await.map_err(|error| failed(address, error))?);
            }
            Wire::Udp { address, open } => {
                let socket = match open.take() {
                    Some(socket) => socket,
                    None => {
                        within(datagrams(address)).await.map_err(|error| failed(address, error))?
                    }
                };
                while let Some((_, frame)) = self.held.front() {
                    if frame.len() > DATAGRAM_BYTES {
                        too_large = Err(Fault::Lasting(
                            "a message is too large for UDP; set split-events".into(),
                        ));
                    } else {
                        socket.send(frame).await.map_err(|error| failed(address, error))?;
                    }
                    self.held.pop_front();
                }
                *open = Some(socket);
            }
            Wire::Nats { nats, patience, open, .. } => {
                let client = match open {
                    Some(client) => client,
                    None => open.insert(nats.connect().await.map_err(Fault::Passing)?),
                };
                let lost = || Fault::Passing("the connection to NATS was lost".into());
                if client.connection_state() != State::Connected {
                    return Err(lost());
                }
                while let Some((subject, frame)) = self.held.front().cloned() {
                    if let Err(error) = timeout(*patience, client.publish(subject, frame))
                        .await
                        .map_err(|_| lost())?
                    {
                        too_large = Err(Fault::Lasting(format!(
                            "NATS refuses a message: {}",
                            error.kind()
                        )));
                    }
                    self.held.pop_front();
                }
                timeout(*patience, client.flush())
                    .await
                    .ok()
                    .and_then(Result::ok)
                    .ok_or_else(lost)?;
            }
        }
        too_large
    }

    fn clear(&mut self) {
        self.held.clear();
    }
}
