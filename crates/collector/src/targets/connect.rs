//! gRPC to one target, over one connection.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use axum::http::{self, Uri, uri::Authority, uri::PathAndQuery};
use bytes::Bytes;
use farside_api::gnmic::Span;
use farside_api::gnmic::rest::TargetConfig;
use farside_cluster::root_cause;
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
use crate::gnmi::{Empty, MAX_MESSAGE_BYTES, Raw, SUBSCRIBE, SubscribeRequest};
use crate::settings::lacks;
use crate::tls::{Limits, TlsFiles};

const WINDOW_BYTES: u32 = 1 << 20;
const READ_BYTES: usize = 32 << 10;

enum Proxy {
    Http(HttpProxy),
    Socks(Url),
}

pub(super) struct Dialer {
    pub config: TargetConfig,
    origin: Uri,
    login: http::HeaderMap,
    proxy: Option<Proxy>,
}

pub(super) struct Connection {
    sender: Sender,
    pub has_answered: AtomicBool,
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

fn limits(own: &TargetConfig) -> Limits<'_> {
    Limits { least: &own.tls_min_version, most: &own.tls_max_version, ciphers: &own.cipher_suites }
}

impl Dialer {
    pub fn new(config: TargetConfig) -> Result<Self, String> {
        let address = config
            .address
            .parse::<Authority>()
            .ok()
            .filter(|own| own.port().is_some() && !own.as_str().contains('@'));
        let origin = address.and_then(|own| {
            format!("{}://{own}", if config.insecure { "http" } else { "https" }).parse().ok()
        });
        if !config.insecure {
            TlsFiles { skip_verify: true, ..TlsFiles::default() }.client(limits(&config))?;
        }
        let mut login = http::HeaderMap::new();
        if config.insecure && !config.token.is_empty() {
            tracing::warn!(address = config.address, "its token is not sent, as it has no TLS");
        }
        let token = if config.token.is_empty() || config.insecure {
            String::new()
        } else {
            format!("Bearer {}", config.token)
        };
        for (key, text) in [
            ("username", &config.username),
            ("password", &config.password),
            ("authorization", &token),
        ] {
            if !text.is_empty() {
                let mut value = http::HeaderValue::from_str(text).map_err(|_| {
                    format!("its {key} has a line break, or another control character; remove that")
                })?;
                value.set_sensitive(true);
                login.insert(key, value);
            }
        }
        let proxy = match Url::parse(&config.proxy) {
            _ if config.proxy.is_empty() => None,
            Ok(url) if url.scheme() == "socks5" => Some(Proxy::Socks(url)),
            _ => Some(Proxy::Http(
                config
                    .proxy
                    .clone()
                    .try_into()
                    .map_err(|_| lacks("proxies but for socks5:// and http://"))?,
            )),
        };
        Ok(Self {
            origin: origin.ok_or("address: it must be one HOST:PORT")?,
            login,
            proxy,
            config,
        })
    }

    async fn dial(&self) -> anyhow::Result<TcpStream> {
        let address = self.config.address.as_str();
        let stream = match &self.proxy {
            None => TcpStream::connect(address).await?,
            Some(Proxy::Http(proxy)) => farside_link::dial(address, Some(proxy)).await?,
            Some(Proxy::Socks(url)) => {
                let proxy = format!(
                    "{}:{}",
                    url.host_str().unwrap_or_default(),
                    url.port().unwrap_or(1080)
                );
                let plain = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy();
                match url.password() {
                    Some(password) => {
                        Socks5Stream::connect_with_password(
                            &*proxy,
                            address,
                            &plain(url.username()),
                            &plain(password),
                        )
                        .await?
                    }
                    None => Socks5Stream::connect(&*proxy, address).await?,
                }
                .into_inner()
            }
        };
        stream.set_nodelay(true)?;
        let pause = Span::or(self.config.tcp_keepalive, 15);
        SockRef::from(&stream)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(pause))?;
        Ok(stream)
    }

    /// The files are read each time, as they are renewed.
    async fn secure(&self, stream: impl Stream) -> anyhow::Result<Box<dyn Stream>> {
        let own = &self.config;
        if own.insecure {
            return Ok(Box::new(stream));
        }
        let files = TlsFiles {
            ca_file: own.tls_ca.clone(),
            cert_file: own.tls_cert.clone(),
            key_file: own.tls_key.clone(),
            skip_verify: own.skip_verify == Some(true),
            ..TlsFiles::default()
        };
        let mut tls = files.client(limits(own)).map_err(anyhow::Error::msg)?;
        tls.alpn_protocols = vec![b"h2".into()];
        let name = Some(own.tls_server_name.as_str())
            .filter(|name| !name.is_empty())
            .or(self.origin.host());
        let name =
            ServerName::try_from(name.unwrap_or_default().trim_matches(['[', ']']).to_owned())?;
        Ok(Box::new(TlsConnector::from(std::sync::Arc::new(tls)).connect(name, stream).await?))
    }

    /// With what drives it, which ends by saying why it was lost.
    pub async fn connect(&self) -> Result<(Connection, BoxFuture<'static, String>), String> {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES);
        if let Some(pings) = &self.config.grpc_keepalive {
            builder
                .keep_alive_interval(Span::or(pings.time, 10))
                .keep_alive_timeout(Span::or(pings.timeout, 20))
                .keep_alive_while_idle(pings.permit_without_stream);
        }
        let connect = async {
            let stream =
                self.secure(BufReader::with_capacity(READ_BYTES, self.dial().await?)).await?;
            // hyper does not wait for the server's greeting, and a frozen target still accepts TCP.
            let (heard, has_spoken) = tokio::sync::oneshot::channel();
            let mut heard = Some(heard);
            let stream = tokio_util::io::InspectReader::new(stream, move |read| {
                let _ = heard.take_if(|_| !read.is_empty()).map(|own| own.send(()));
            });
            let (sender, mut driver) = builder.handshake(TokioIo::new(stream)).await?;
            tokio::select! {
                Ok(()) = has_spoken => anyhow::Ok((sender, driver)),
                end = &mut driver => Err(anyhow::anyhow!(end.map_or_else(|error| root_cause(&error), |()| "it hung up".into()))),
            }
        };
        let outcome = tokio::time::timeout(Span::or(self.config.timeout, 10), connect)
            .await
            .unwrap_or_else(|_| Err(anyhow::anyhow!("no answer")));
        let (sender, driver) = outcome
            .map_err(|error| format!("cannot connect to {}: {error:#}", self.config.address))?;
        let lost = driver.map(|end| {
            format!(
                "the connection was lost{}",
                end.err().map(|error| format!(": {}", root_cause(&error))).unwrap_or_default()
            )
        });
        Ok((
            Connection { sender: Sender(sender), has_answered: AtomicBool::new(false) },
            lost.boxed(),
        ))
    }

    /// Hands on each response, until the stream ends.
    pub async fn stream(
        &self,
        connection: &Connection,
        request: &Request,
        mut pass_on: impl FnMut(Bytes),
    ) -> Result<(), String> {
        let mut grpc =
            tonic::client::Grpc::with_origin(connection.sender.clone(), self.origin.clone())
                .max_decoding_message_size(MAX_MESSAGE_BYTES);
        if self.config.gzip {
            grpc = grpc.send_compressed(Gzip).accept_compressed(Gzip);
        }
        // Some targets end a stream whose requests have ended, so these never do.
        let polls = stream::unfold(request.poll_every, |pause| async move {
            match pause {
                Some(pause) => tokio::time::sleep(pause).await,
                None => std::future::pending().await,
            }
            Some((SubscribeRequest { poll: Some(Empty {}), ..SubscribeRequest::default() }, pause))
        });
        let (requests, end) =
            stream::abortable(stream::iter([request.message(self.config.encoding)]).chain(polls));
        let _end = EndOnDrop(end);
        let mut call =
            tonic::Request::new(requests.map(|own| Bytes::from(own.encode_to_vec())).boxed());
        *call.metadata_mut() = MetadataMap::from_headers(self.login.clone());
        let read = async {
            let mut responses =
                grpc.streaming(call, PathAndQuery::from_static(SUBSCRIBE), Raw).await?.into_inner();
            while let Some(response) = responses.message().await? {
                connection.has_answered.store(true, Relaxed);
                pass_on(response);
            }
            Ok(())
        };
        read.await.map_err(|status: tonic::Status| {
            let said =
                std::error::Error::source(&status).map_or(status.message().into(), root_cause);
            // A target may quote what it was given.
            let secrets = [&self.config.password, &self.config.token]
                .into_iter()
                .filter(|own| !own.is_empty());
            let said = secrets.fold(said, |said, secret| said.replace(secret, "***"));
            format!("{:?}: {}", status.code(), &said[..said.floor_char_boundary(300)])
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
