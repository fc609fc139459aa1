//! A simulated router, which speaks gNMI's Capabilities and Subscribe over real gRPC.

mod model;
mod session;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::http;
use bytes::Bytes;
use farside_api::gnmic::rest::TargetConfig;
use farside_link::http::Stream;
use parking_lot::Mutex;
use prost::Message;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tonic::Status;

pub use self::model::COUNTERS;
use crate::gnmi::{CAPABILITIES, SUBSCRIBE, SubscribeRequest, SubscribeResponse, capabilities};
use crate::targets::Dialer;
use crate::tls::TlsFiles;
use crate::{grpc, tunnel};

const REDIAL_INTERVAL: Duration = Duration::from_millis(500);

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
        let tls = TlsFiles { cert_file, key_file, ca_file, ..TlsFiles::default() }.server()?;
        Ok(Self { tls: Some(grpc::acceptor(tls)), ..self })
    }

    /// Until dropped, which cuts each connection.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> Result<()> {
        let mut connections = JoinSet::new();
        loop {
            let (stream, _) = listener.accept().await?;
            while connections.try_join_next().is_some() {}
            let _ = stream.set_nodelay(true);
            connections.spawn(self.clone().serve_connection(stream));
        }
    }

    /// Dials a gRPC tunnel server as the device `id`, and again whenever the connection is lost.
    pub async fn dial_in(self: Arc<Self>, server: TargetConfig, id: String) -> Result<()> {
        let server = Dialer::new(server)?;
        loop {
            let serve = |stream| self.clone().serve_connection(stream);
            if let Err(error) = tunnel::dial_in(&server, &id, serve).await {
                tracing::warn!(id, %error, "dialling again");
            }
            tokio::time::sleep(REDIAL_INTERVAL).await;
        }
    }

    async fn serve_connection(self: Arc<Self>, stream: impl Stream) -> Result<()> {
        self.connections.fetch_add(1, Relaxed);
        grpc::serve_connection(stream, self.tls.clone(), |request| self.clone().handle(request))
            .await
    }

    async fn handle(self: Arc<Self>, request: grpc::Request) -> grpc::Response {
        let given = |header: &str, before: &str| {
            request
                .headers()
                .get(header)
                .and_then(|value| value.to_str().ok()?.strip_prefix(before))
        };
        let login = given("password", "").or(given("authorization", "Bearer "));
        let is_accepted = self.passwords.iter().any(|password| Some(password.as_str()) == login);
        if !self.passwords.is_empty() && !is_accepted {
            return Status::unauthenticated("the login is wrong").into_http();
        }
        match request.uri().path() {
            CAPABILITIES => grpc::unary(request, |_| Ok(capabilities())).await,
            SUBSCRIBE => grpc::streaming(request, |call, to| session::run(self, call, to)).await,
            _ => Status::unimplemented("it has only Capabilities and Subscribe").into_http(),
        }
    }
}
