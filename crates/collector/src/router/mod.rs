//! A simulated router, which speaks gNMI's Capabilities and Subscribe over real gRPC.

mod model;
mod session;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use anyhow::Result;
use axum::http;
use bytes::Bytes;
use futures::StreamExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use prost::Message;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tonic::codec::CompressionEncoding::Gzip;
use tonic::{Response, Status, Streaming};

pub use self::model::COUNTERS;
use crate::gnmi::{
    BytesCodec, CAPABILITIES, CapabilityResponse, SUBSCRIBE, SubscribeRequest, SubscribeResponse,
};
use crate::tls::TlsFiles;

pub struct Router {
    interfaces: u32,
    /// Any of them will do. With none, it asks for no login.
    passwords: Vec<String>,
    tls: Option<TlsAcceptor>,
    start: Instant,
    /// Those that have been made, ever.
    pub connections: AtomicU64,
    /// Those that are open.
    pub streams: AtomicU64,
    pub values_sent: AtomicU64,
    /// It takes no more samples.
    pub is_paused: AtomicBool,
    /// If it has one, every subscription gets these responses, whatever it asks for.
    recording: Vec<Bytes>,
    /// With a recording, each Subscribe call's metadata and first request.
    pub requests: Mutex<Vec<(http::HeaderMap, SubscribeRequest)>>,
}

impl Router {
    pub fn new(interfaces: u32, passwords: Vec<String>) -> Self {
        Self {
            interfaces,
            passwords,
            tls: None,
            start: Instant::now(),
            connections: 0.into(),
            streams: 0.into(),
            values_sent: 0.into(),
            is_paused: false.into(),
            recording: Vec::new(),
            requests: Mutex::default(),
        }
    }

    pub fn with_recording(self, responses: &[SubscribeResponse]) -> Self {
        let recording = responses.iter().map(|response| response.encode_to_vec().into()).collect();
        Self { recording, ..self }
    }

    /// From files. With a CA, each client must show a certificate from it.
    pub fn with_tls(
        self,
        cert_file: String,
        key_file: String,
        ca_file: Option<String>,
    ) -> Result<Self> {
        let ca_file = ca_file.unwrap_or_default();
        let mut tls = TlsFiles { cert_file, key_file, ca_file, ..TlsFiles::default() }.server()?;
        tls.alpn_protocols = vec![b"h2".into()];
        Ok(Self { tls: Some(Arc::new(tls).into()), ..self })
    }

    /// Until dropped, which cuts each connection.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> Result<()> {
        let mut connections = JoinSet::new();
        loop {
            let (stream, _) = listener.accept().await?;
            let router = self.clone();
            while connections.try_join_next().is_some() {}
            self.connections.fetch_add(1, Relaxed);
            connections.spawn(async move {
                stream.set_nodelay(true)?;
                let stream: Box<dyn farside_link::http::Stream> = match &router.tls {
                    Some(tls) => Box::new(tls.accept(stream).await?),
                    None => Box::new(stream),
                };
                let service =
                    hyper::service::service_fn(move |request| router.clone().handle(request));
                let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                anyhow::Ok(server.serve_connection(TokioIo::new(stream), service).await?)
            });
        }
    }

    async fn handle(
        self: Arc<Self>,
        request: http::Request<hyper::body::Incoming>,
    ) -> Result<http::Response<tonic::body::Body>, Infallible> {
        let given = |header: &str, before: &str| {
            request
                .headers()
                .get(header)
                .and_then(|value| value.to_str().ok()?.strip_prefix(before))
        };
        let login = given("password", "").or(given("authorization", "Bearer "));
        let is_accepted = self.passwords.iter().any(|password| Some(password.as_str()) == login);
        if !self.passwords.is_empty() && !is_accepted {
            return Ok(Status::unauthenticated("the login is wrong").into_http());
        }
        let mut grpc =
            tonic::server::Grpc::new(BytesCodec).accept_compressed(Gzip).send_compressed(Gzip);
        let capabilities = |_| {
            let supported_encodings = vec![0, 2, 3, 4];
            let all = CapabilityResponse { supported_encodings, version: "0.10.0".into() };
            std::future::ready(Ok::<_, Status>(Response::new(Bytes::from(all.encode_to_vec()))))
        };
        let subscribe = move |request: tonic::Request<Streaming<Bytes>>| {
            let (sender, mut receiver) = mpsc::channel(64);
            tokio::spawn(session::run(self.clone(), request, sender));
            let responses = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
            std::future::ready(Ok::<_, Status>(Response::new(responses.boxed())))
        };
        Ok(match request.uri().path() {
            CAPABILITIES => grpc.unary(tower::service_fn(capabilities), request).await,
            SUBSCRIBE => grpc.streaming(tower::service_fn(subscribe), request).await,
            _ => Status::unimplemented("it has only Capabilities and Subscribe").into_http(),
        })
    }
}
