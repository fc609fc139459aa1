//! gRPC with messages as bytes: serving it, and the service that a client calls through.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::http;
use bytes::Bytes;
use farside_api::{Error, Result};
use farside_link::http::Stream;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use hyper::client::conn::http2::SendRequest;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tonic::codec::CompressionEncoding::Gzip;
use tonic::{Status, Streaming};

use crate::gnmi::BytesCodec;
use crate::tls::TlsFiles;

/// For a TLS handshake, and for the answer to a ping.
const TIMEOUT: Duration = Duration::from_secs(20);
/// So that a device which has lost its connection can soon register again.
const PING_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) type Request = http::Request<hyper::body::Incoming>;
pub(crate) type Response = http::Response<tonic::body::Body>;
pub(crate) type Responses = mpsc::Sender<tonic::Result<Bytes>>;

pub(crate) fn acceptor(mut config: ServerConfig) -> TlsAcceptor {
    config.alpn_protocols = vec![b"h2".into()];
    Arc::new(config).into()
}

pub(crate) async fn serve_connection<F: Future<Output = Response> + Send + 'static>(
    stream: impl Stream,
    tls: Option<TlsAcceptor>,
    handler: impl Fn(Request) -> F,
) -> anyhow::Result<()> {
    let stream: Box<dyn Stream> = match tls {
        Some(tls) => Box::new(tokio::time::timeout(TIMEOUT, tls.accept(stream)).await??),
        None => Box::new(stream),
    };
    let service = hyper::service::service_fn(|request| handler(request).map(Ok::<_, Infallible>));
    let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    server.timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL).keep_alive_timeout(TIMEOUT);
    Ok(server.serve_connection(TokioIo::new(stream), service).await?)
}

/// Each connection gets a handler of its own. A renewed certificate is used for new connections.
pub(crate) fn serve<H, F>(
    listener: TcpListener,
    tls: Option<TlsFiles>,
    new_handler: impl Fn() -> H,
) -> Result<impl Future<Output = Infallible>>
where
    H: Fn(Request) -> F + Send + Sync + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    let mut contents = tls.as_ref().map(TlsFiles::contents).unwrap_or_default();
    let first = tls.as_ref().map(TlsFiles::server).transpose().map_err(Error::transient)?;
    Ok(async move {
        let mut current = first.map(acceptor);
        let mut connections = JoinSet::new();
        loop {
            let accept = async {
                loop {
                    while connections.try_join_next().is_some() {}
                    match listener.accept().await {
                        Ok((stream, _)) => {
                            let _ = stream.set_nodelay(true);
                            connections.spawn(serve_connection(
                                stream,
                                current.clone(),
                                new_handler(),
                            ));
                        }
                        // Such as a lack of file descriptors.
                        Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
                    }
                }
            };
            let Some(files) = &tls else { return accept.await };
            let config;
            (contents, config) = tokio::select! {
                never = accept => return never,
                renewed = files.renewed(&contents) => renewed,
            };
            current = Some(acceptor(config));
        }
    })
}

pub(crate) fn decode<T: prost::Message + Default>(message: Bytes) -> tonic::Result<T> {
    T::decode(message).map_err(|error| Status::invalid_argument(error.to_string()))
}

fn server() -> tonic::server::Grpc<BytesCodec> {
    tonic::server::Grpc::new(BytesCodec).accept_compressed(Gzip).send_compressed(Gzip)
}

pub(crate) async fn unary(
    request: Request,
    answer: impl Fn(Bytes) -> tonic::Result<Bytes>,
) -> Response {
    let service = |call: tonic::Request<Bytes>| {
        std::future::ready(answer(call.into_inner()).map(tonic::Response::new))
    };
    server().unary(tower::service_fn(service), request).await
}

/// `run` is dropped when the client hangs up. Its error ends the stream.
pub(crate) async fn streaming<F: Future<Output = tonic::Result<()>> + Send + 'static>(
    request: Request,
    run: impl FnOnce(tonic::Request<Streaming<Bytes>>, Responses) -> F + Send,
) -> Response {
    let mut run = Some(run);
    let service = move |call| {
        let (sender, mut receiver) = mpsc::channel(64);
        if let Some(work) = run.take().map(|run| run(call, sender.clone())) {
            tokio::spawn(async move {
                tokio::select! {
                    outcome = work => if let Err(status) = outcome { drop(sender.send(Err(status)).await) },
                    () = sender.closed() => {}
                }
            });
        }
        let responses = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
        std::future::ready(Ok::<_, Status>(tonic::Response::new(responses.boxed())))
    };
    server().streaming(tower::service_fn(service), request).await
}

/// One HTTP/2 connection, as tonic's client wants it.
#[derive(Clone)]
pub(crate) struct Sender(pub SendRequest<tonic::body::Body>);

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
