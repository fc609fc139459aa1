//! gRPC to one target, over one connection.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use axum::http::uri::{Authority, PathAndQuery};
use axum::http::{self, Uri};
use bytes::Bytes;
use farside_api::gnmic::GnmicDuration;
use farside_api::gnmic::rest::TargetConfig;
use farside_api::{Result, permanent, transient};
use farside_cluster::innermost_error;
use farside_link::HttpProxy;
use farside_link::http::Stream;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use prost::Message;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_socks::tcp::Socks5Stream;
use tonic::codec::CompressionEncoding::Gzip;
use tonic::metadata::MetadataMap;
use url::Url;

use super::Request;
use crate::config::unsupported;
use crate::gnmi::{BytesCodec, Empty, MAX_MESSAGE_BYTES, SUBSCRIBE, SubscribeRequest};
use crate::tls::{TlsFiles, TlsLimits};

const WINDOW_BYTES: u32 = 1 << 20;
const READ_BYTES: usize = 32 << 10;

enum Proxy {
    Http(HttpProxy),
    Socks(Url),
}

pub(super) struct Dialer {
    pub config: TargetConfig,
    origin: Uri,
    metadata: http::HeaderMap,
    proxy: Option<Proxy>,
}

pub(super) struct Connection {
    sender: Sender,
    pub has_responded: AtomicBool,
}

#[derive(Clone)]
struct Sender(http2::SendRequest<tonic::body::Body>);

impl tower::Service<http::Request<tonic::body::Body>> for Sender {
    type Response = http::Response<hyper::body::Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> Self::Future {
        self.0.send_request(request).boxed()
    }
}

fn limits(config: &TargetConfig) -> TlsLimits<'_> {
    TlsLimits {
        min_version: &config.tls_min_version,
        max_version: &config.tls_max_version,
        ciphers: &config.cipher_suites,
    }
}

impl Dialer {
    pub fn new(config: TargetConfig) -> Result<Self> {
        let address = config.address.parse::<Authority>().ok();
        let address =
            address.filter(|address| address.port().is_some() && !address.as_str().contains('@'));
        let scheme = if config.insecure { "http" } else { "https" };
        let origin = address.and_then(|address| format!("{scheme}://{address}").parse().ok());
        if !config.insecure {
            TlsFiles { skip_verify: true, ..TlsFiles::default() }.client(limits(&config))?;
        }
        let mut metadata = http::HeaderMap::new();
        if config.insecure && !config.token.is_empty() {
            tracing::warn!(address = config.address, "its token is not sent, as it has no TLS");
        }
        let sends_token = !config.token.is_empty() && !config.insecure;
        let token = if sends_token { format!("Bearer {}", config.token) } else { String::new() };
        let TargetConfig { username, password, .. } = &config;
        let headers = [("username", username), ("password", password), ("authorization", &token)];
        for (key, text) in headers.into_iter().filter(|(_, text)| !text.is_empty()) {
            let mut value = http::HeaderValue::from_str(text).map_err(|_| {
                permanent!("its {key} has a line break, or another control character; remove that")
            })?;
            value.set_sensitive(true);
            metadata.insert(key, value);
        }
        let proxy = match Url::parse(&config.proxy) {
            _ if config.proxy.is_empty() => None,
            Ok(url) if url.scheme() == "socks5" => Some(Proxy::Socks(url)),
            _ => match config.proxy.clone().try_into() {
                Ok(proxy) => Some(Proxy::Http(proxy)),
                Err(_) => return Err(unsupported("proxies but for socks5:// and http://")),
            },
        };
        let origin = origin.ok_or(permanent!("address: it must be one HOST:PORT"))?;
        Ok(Self { origin, metadata, proxy, config })
    }

    async fn dial(&self) -> anyhow::Result<TcpStream> {
        let address = self.config.address.as_str();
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
        Ok(stream)
    }

    /// The files are read each time, as they are renewed.
    async fn secure(&self, stream: impl Stream) -> anyhow::Result<Box<dyn Stream>> {
        let config = &self.config;
        if config.insecure {
            return Ok(Box::new(stream));
        }
        let files = TlsFiles {
            ca_file: config.tls_ca.clone(),
            cert_file: config.tls_cert.clone(),
            key_file: config.tls_key.clone(),
            skip_verify: config.skip_verify == Some(true),
            ..TlsFiles::default()
        };
        let mut tls = files.client(limits(config))?;
        tls.alpn_protocols = vec![b"h2".into()];
        let name = Some(config.tls_server_name.as_str()).filter(|name| !name.is_empty());
        let name = name.or(self.origin.host()).unwrap_or_default().trim_matches(['[', ']']);
        let name = ServerName::try_from(name.to_owned())?;
        Ok(Box::new(TlsConnector::from(std::sync::Arc::new(tls)).connect(name, stream).await?))
    }

    /// With what drives it, which ends by saying why it was lost.
    pub async fn connect(&self) -> Result<(Connection, BoxFuture<'static, String>)> {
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
            let stream =
                self.secure(BufReader::with_capacity(READ_BYTES, self.dial().await?)).await?;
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
        let (sender, driver) = outcome
            .map_err(|error| transient!("cannot connect to {}: {error:#}", self.config.address))?;
        let lost = driver.map(|end| match end {
            Ok(()) => "the connection was lost".into(),
            Err(error) => format!("the connection was lost: {}", innermost_error(&error)),
        });
        let connection = Connection { sender: Sender(sender), has_responded: false.into() };
        Ok((connection, lost.boxed()))
    }

    /// Hands on each response, until the stream ends.
    pub async fn stream(
        &self,
        connection: &Connection,
        request: &Request,
        mut forward: impl FnMut(Bytes),
    ) -> Result<()> {
        let mut grpc =
            tonic::client::Grpc::with_origin(connection.sender.clone(), self.origin.clone())
                .max_decoding_message_size(MAX_MESSAGE_BYTES);
        if self.config.gzip {
            grpc = grpc.send_compressed(Gzip).accept_compressed(Gzip);
        }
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
        let mut call = tonic::Request::new(encoded.boxed());
        *call.metadata_mut() = MetadataMap::from_headers(self.metadata.clone());
        let read = async {
            let path = PathAndQuery::from_static(SUBSCRIBE);
            let mut responses = grpc.streaming(call, path, BytesCodec).await?.into_inner();
            while let Some(response) = responses.message().await? {
                connection.has_responded.store(true, Relaxed);
                forward(response);
            }
            Ok(())
        };
        read.await.map_err(|status: tonic::Status| {
            let message =
                std::error::Error::source(&status).map_or(status.message().into(), innermost_error);
            // A target may quote what it was given.
            let TargetConfig { password, token, .. } = &self.config;
            let secrets = [password, token].into_iter().filter(|text| !text.is_empty());
            let message = secrets.fold(message, |message, secret| message.replace(secret, "***"));
            transient!("{:?}: {}", status.code(), &message[..message.floor_char_boundary(300)])
        })
    }
}

/// hyper sends requests from a task of its own, which would keep the stream open.
struct EndOnDrop(stream::AbortHandle);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
