//! The outputs `tcp` and `udp`.

use std::io;
use std::time::Duration;

use farside_api::gnmic::GnmicDuration;
use farside_api::{Result, permanent, transient};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::{Backlog, FlushPolicy, Format, Opened, Transport, sink};
use crate::config::ConfigKeys;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The most that IPv4 carries.
const DATAGRAM_BYTES: usize = 65_507;

pub(in crate::outputs) struct Socket {
    address: String,
    protocol: Protocol,
    /// The pause after each message.
    rate: Option<Duration>,
}

enum Protocol {
    Tcp { keep_alive: Duration, delimiter: String, open: Option<TcpStream> },
    Udp { open: Option<UdpSocket> },
}

fn open(keys: &mut ConfigKeys, protocol: Protocol) -> Opened<Socket> {
    let has_port = |address: &String| {
        address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
    };
    let address = Some(keys.take("address")?).filter(has_port);
    let address = address.ok_or(permanent!("address: it must be HOST:PORT"))?;
    let rate = keys.take::<Option<GnmicDuration>>("rate")?.and_then(GnmicDuration::positive);
    let format = Format::read(keys, "json")?;
    sink(Socket { address, protocol, rate }, format, FlushPolicy::retrying(keys)?)
}

pub(in crate::outputs) fn tcp(keys: &mut ConfigKeys) -> Opened<Socket> {
    let keep_alive = GnmicDuration::or(keys.take("keep-alive")?, 15);
    let delimiter = keys.take("delimiter")?;
    open(keys, Protocol::Tcp { keep_alive, delimiter, open: None })
}

pub(in crate::outputs) fn udp(keys: &mut ConfigKeys) -> Opened<Socket> {
    open(keys, Protocol::Udp { open: None })
}

async fn connect_udp(address: &str) -> io::Result<UdpSocket> {
    let mut peers = timeout(TIMEOUT, tokio::net::lookup_host(address)).await??;
    let peer = peers.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await?;
    socket.connect(peer).await.map(|()| socket)
}

impl Socket {
    /// Sends the first frame, or over TCP with no `rate`, all of them.
    async fn send(&mut self, backlog: &mut Backlog) -> io::Result<()> {
        let first = &backlog.frames[0];
        match &mut self.protocol {
            Protocol::Tcp { keep_alive, delimiter, open } => {
                let mut stream = match open.take() {
                    Some(stream) => stream,
                    None => timeout(TIMEOUT, TcpStream::connect(&self.address)).await??,
                };
                SockRef::from(&stream)
                    .set_tcp_keepalive(&TcpKeepalive::new().with_time(*keep_alive))?;
                if self.rate.is_some() {
                    stream.write_all(&[&first.payload, delimiter.as_bytes()].concat()).await?;
                } else {
                    stream.write_all(&backlog.joined(delimiter)).await?;
                    backlog.frames.clear();
                }
                *open = Some(stream);
            }
            Protocol::Udp { .. } if first.payload.len() > DATAGRAM_BYTES => {
                let cause = permanent!("a message is too large for UDP; set split-events");
                backlog.reject(first.values, cause);
            }
            Protocol::Udp { open } => {
                let socket = match open.take() {
                    Some(socket) => socket,
                    None => connect_udp(&self.address).await?,
                };
                socket.send(&first.payload).await?;
                *open = Some(socket);
            }
        }
        backlog.frames.pop_front();
        Ok(())
    }
}

impl Transport for Socket {
    async fn write(&mut self, backlog: &mut Backlog) -> Result<()> {
        while !backlog.frames.is_empty() {
            let sent = self.send(backlog).await;
            sent.map_err(|error| transient!("cannot write to {}: {error}", self.address))?;
            if let Some(rate) = self.rate {
                tokio::time::sleep(rate).await;
            }
        }
        Ok(())
    }
}
