//! gRPC to one target, over one connection.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use axum::http::uri::{Authority, PathAndQuery};
use axum::http::{self, Uri};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use farside_api::gnmic::GnmicDuration;
use farside_api::gnmic::rest::TargetConfig;
use farside_api::{Result, permanent, transient};
use farside_cluster::innermost_error;
use farside_link::HttpProxy;
use farside_link::http::Stream;
use futures::future::{BoxFuture, select_ok};
use futures::{FutureExt, StreamExt, stream};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use prost::Message;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::BufReader;
use tokio::net::{TcpStream, UnixStream};
use tokio_socks::tcp::Socks5Stream;
use tonic::codec::CompressionEncoding::Gzip;
use tonic::metadata::MetadataMap;
use url::Url;

use super::Request;
use super::tls::TlsSettings;
use crate::config::unsupported;
use crate::gnmi::{BytesCodec, Empty, MAX_MESSAGE_BYTES, SUBSCRIBE, SubscribeRequest};
use crate::grpc::Sender;
use crate::tunnel::Device;

const UNIX: &str = "unix://";
const WINDOW_BYTES: u32 = 1 << 20;
const READ_BYTES: usize = 32 << 10;

enum Proxy {
    Http(HttpProxy),
    Socks(Url),
}

/// One of a target's addresses.
struct Endpoint {
    address: String,
    origin: Uri,
}

pub(crate) struct Dialer {
    pub(super) config: TargetConfig,
    /// The first that answers is used.
    endpoints: Vec<Endpoint>,
    metadata: http::HeaderMap,
    tls: Option<TlsSettings>,
    proxy: Option<Proxy>,
    /// If it has dialled in, it is reached through that tunnel.
    pub(super) device: Option<Arc<Device>>,
}

#[derive(Clone)]
pub(crate) struct Connection {
    sender: Sender,
    origin: Uri,
    pub(super) has_responded: Arc<AtomicBool>,
}

impl Connection {
    pub fn client(&self) -> tonic::client::Grpc<Sender> {
        tonic::client::Grpc::with_origin(self.sender.clone(), self.origin.clone())
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

/// The headers of each call.
fn metadata(config: &TargetConfig) -> Result<http::HeaderMap> {
    let TargetConfig { username, password, token, auth_scheme, .. } = config;
    let mut authorization = String::new();
    if !auth_scheme.is_empty() {
        if config.insecure {
            return Err(permanent!("auth-scheme needs TLS; remove it, or remove insecure"));
        }
        let login = BASE64_STANDARD.encode(format!("{username}:{password}"));
        authorization = format!("{auth_scheme} {login}");
    } else if !token.is_empty() && config.insecure {
        tracing::warn!(address = config.address, "its token is not sent, as it has no TLS");
    } else if !token.is_empty() {
        authorization = format!("Bearer {token}");
    }
    let login = [("username", username), ("password", password)];
    let login = login.into_iter().filter(|_| auth_scheme.is_empty());
    let own = login.chain([("authorization", &authorization)]).filter(|(_, text)| !text.is_empty());
    let mut headers = http::HeaderMap::new();
    for (key, text) in own.chain(config.metadata.iter().map(|(key, text)| (key.as_str(), text))) {
        let header =
            http::HeaderName::try_from(key).ok().zip(http::HeaderValue::from_str(text).ok());
        let (key, mut value) = header.ok_or_else(|| {
            permanent!("its {key} has a line break, or another character that a header may not; remove that")
        })?;
        value.set_sensitive(true);
        headers.append(key, value);
    }
    Ok(headers)
}

impl Dialer {
    pub fn new(config: TargetConfig) -> Result<Self> {
        let scheme = if config.insecure { "http" } else { "https" };
        let endpoint = |address: &str| {
            let authority = if address.starts_with(UNIX) { "localhost:0" } else { address };
            authority.parse::<Authority>().ok()?.port().filter(|_| !authority.contains('@'))?;
            let origin = format!("{scheme}://{authority}").parse().ok()?;
            Some(Endpoint { address: address.into(), origin })
        };
        let endpoints = config.address.split(',').map(endpoint).collect::<Option<_>>();
        let tls = (!config.insecure).then(|| TlsSettings::new(&config)).transpose()?;
        let metadata = metadata(&config)?;
        let proxy = match Url::parse(&config.proxy) {
            _ if config.proxy.is_empty() => None,
            Ok(url) if url.scheme() == "socks5" => Some(Proxy::Socks(url)),
            _ => match config.proxy.clone().try_into() {
                Ok(proxy) => Some(Proxy::Http(proxy)),
                Err(_) => return Err(unsupported("proxies but for socks5:// and http://")),
            },
        };
        let invalid = permanent!("address: it must be HOST:PORT, or several with commas");
        Ok(Self {
            endpoints: endpoints.ok_or(invalid)?,
            metadata,
            tls,
            proxy,
            device: None,
            config,
        })
    }

    async fn dial(&self, address: &str) -> anyhow::Result<Box<dyn Stream>> {
        if let Some(device) = &self.device {
            return Ok(Box::new(device.dial().await?));
        }
        if let Some(path) = address.strip_prefix(UNIX) {
            return Ok(Box::new(UnixStream::connect(path).await?));
        }
        let stream = match &self.proxy {
            None => TcpStream::connect(address).await?,
            Some(Proxy::Http(proxy)) => farside_link::dial(address, Some(proxy)).await?,
            Some(Proxy::Socks(url)) => {
                let host = url.host_str().unwrap_or_default();
                let proxy = format!("{host}:{}", url.port().unwrap_or(1080));
                let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy();
                let user = decode(url.username());
                match url.password().map(decode) {
                    Some(password) => {
                        Socks5Stream::connect_with_password(&*proxy, address, &user, &password)
                            .await?
                    }
                    None => Socks5Stream::connect(&*proxy, address).await?,
                }
                .into_inner()
            }
        };
        stream.set_nodelay(true)?;
        let interval = GnmicDuration::or(self.config.tcp_keepalive, 15);
        SockRef::from(&stream)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(interval).with_interval(interval))?;
        Ok(Box::new(stream))
    }

    async fn secure(&self, stream: impl Stream, origin: &Uri) -> anyhow::Result<Box<dyn Stream>> {
        let host = origin.host().unwrap_or_default();
        Ok(match &self.tls {
            Some(tls) => Box::new(tls.connect(&self.config, host, stream).await?),
            None => Box::new(stream),
        })
    }

    /// With what drives it, which ends by saying why it was lost.
    pub async fn connect(&self) -> Result<(Connection, BoxFuture<'static, String>)> {
        let attempts = self.endpoints.iter().map(|endpoint| self.connect_to(endpoint).boxed());
        select_ok(attempts).await.map(|(first, _)| first)
    }

    async fn connect_to(
        &self,
        endpoint: &Endpoint,
    ) -> Result<(Connection, BoxFuture<'static, String>)> {
        let Endpoint { address, origin } = endpoint;
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES);
        if let Some(pings) = &self.config.grpc_keepalive {
            builder
                .keep_alive_interval(GnmicDuration::or(pings.time, 10))
                .keep_alive_timeout(GnmicDuration::or(pings.timeout, 20))
                .keep_alive_while_idle(pings.permit_without_stream);
        }
        let connect = async {
            let stream = BufReader::with_capacity(READ_BYTES, self.dial(address).await?);
            let stream = self.secure(stream, origin).await?;
            // hyper does not wait for the server's greeting, and a frozen target still accepts TCP.
            let (on_read, first_read) = tokio::sync::oneshot::channel();
            let mut on_read = Some(on_read);
            let stream = tokio_util::io::InspectReader::new(stream, move |read| {
                let _ = on_read.take_if(|_| !read.is_empty()).map(|sender| sender.send(()));
            });
            let (sender, mut driver) = builder.handshake(TokioIo::new(stream)).await?;
            tokio::select! {
                Ok(()) = first_read => anyhow::Ok((sender, driver)),
                end = &mut driver => Err(anyhow::anyhow!(end.map_or_else(|error| innermost_error(&error), |()| "it hung up".into()))),
            }
        };
        let outcome = tokio::time::timeout(GnmicDuration::or(self.config.timeout, 10), connect)
            .await
            .unwrap_or_else(|_| Err(anyhow::anyhow!("no answer")));
        let (sender, driver) =
            outcome.map_err(|error| transient!("cannot connect to {address}: {error:#}"))?;
        let lost = driver.map(|end| match end {
            Ok(()) => "the connection was lost".into(),
            Err(error) => format!("the connection was lost: {}", innermost_error(&error)),
        });
        let connection = Connection {
            sender: Sender(sender),
            origin: origin.clone(),
            has_responded: Arc::default(),
        };
        Ok((connection, lost.boxed()))
    }

    /// Hands on each response, until the stream ends.
    pub(super) async fn stream(
        &self,
        connection: &Connection,
        request: &Request,
        mut forward: impl FnMut(Bytes),
    ) -> Result<()> {
        let mut grpc = self.client(connection);
        // Some targets end a stream whose requests have ended, so these never do.
        let polls = stream::unfold(request.poll_every, |interval| async move {
            match interval {
                Some(interval) => tokio::time::sleep(interval).await,
                None => std::future::pending().await,
            }
            Some((SubscribeRequest { poll: Some(Empty {}), ..Default::default() }, interval))
        });
        let (requests, end) =
            stream::abortable(stream::iter([request.message(self.config.encoding)]).chain(polls));
        let _end = EndOnDrop(end);
        let encoded = requests.map(|request| Bytes::from(request.encode_to_vec()));
        let call = self.request(encoded.boxed());
        let read = async {
            let path = PathAndQuery::from_static(SUBSCRIBE);
            let mut responses = grpc.streaming(call, path, BytesCodec).await?.into_inner();
            while let Some(response) = responses.message().await? {
                connection.has_responded.store(true, Relaxed);
                forward(response);
            }
            Ok(())
        };
        read.await.map_err(|status| self.describe(&status))
    }

    pub(super) fn client(&self, connection: &Connection) -> tonic::client::Grpc<Sender> {
        let client = connection.client();
        if self.config.gzip { client.send_compressed(Gzip).accept_compressed(Gzip) } else { client }
    }

    pub(super) fn request<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        *request.metadata_mut() = MetadataMap::from_headers(self.metadata.clone());
        request
    }

    pub(super) fn describe(&self, status: &tonic::Status) -> farside_api::Error {
        let message =
            std::error::Error::source(status).map_or(status.message().into(), innermost_error);
        // A target may quote what it was given.
        let TargetConfig { username, password, token, metadata, .. } = &self.config;
        let login = BASE64_STANDARD.encode(format!("{username}:{password}"));
        let secrets = [&login, password, token].into_iter().chain(metadata.values());
        let secrets = secrets.filter(|text| !text.is_empty());
        let message = secrets.fold(message, |message, secret| message.replace(secret, "***"));
        transient!("{:?}: {}", status.code(), &message[..message.floor_char_boundary(300)])
    }
}

/// hyper sends requests from a task of its own, which would keep the stream open.
struct EndOnDrop(stream::AbortHandle);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
