//! `farside telemetry router`.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use farside_api::gnmic::rest::TargetConfig;
use farside_collector::router::Router;
use futures::FutureExt;
use tokio::net::TcpListener;

use crate::signals::ShutdownSignal;

#[derive(clap::Args)]
pub struct Args {
    /// Where the first one listens
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:57400")]
    listen: SocketAddr,
    /// How many there are, on one port after another
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    count: u16,
    /// How many interfaces each has
    #[arg(long, default_value_t = 4)]
    interfaces: u32,
    /// A password or a token that it takes, from any user; may repeat [default: it asks for none]
    #[arg(long = "password", value_name = "PASSWORD")]
    passwords: Vec<String>,
    /// Serve TLS, with this certificate
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<String>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<String>,
    /// Ask each client for a certificate from this CA
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_ca: Option<String>,
    /// Also dial in to this gRPC tunnel server, without TLS, as router-1, router-2 and so on
    #[arg(long, value_name = "HOST:PORT")]
    dial_in: Option<String>,
}

impl Args {
    pub(super) async fn run(self) -> Result<()> {
        let mut stop = ShutdownSignal::listen()?;
        let mut routers = Vec::new();
        for at in 0..self.count {
            let port =
                self.listen.port().checked_add(at).context("--count goes past the last port")?;
            let address = SocketAddr::new(self.listen.ip(), port);
            let listener = TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot listen on {address}; change --listen"))?;
            let mut router = Router::new(self.interfaces, self.passwords.clone());
            if let Some((certificate, key)) = self.tls_cert.clone().zip(self.tls_key.clone()) {
                router = router.with_tls(certificate, key, self.tls_ca.clone())?;
            }
            crate::output::print(&format!("A router listens on {}", listener.local_addr()?))?;
            let router = Arc::new(router);
            if let Some(address) = self.dial_in.clone() {
                let server = TargetConfig { address, insecure: true, ..TargetConfig::default() };
                routers.push(router.clone().dial_in(server, format!("router-{}", at + 1)).boxed());
            }
            routers.push(router.serve(listener).boxed());
        }
        tokio::select! {
            outcome = futures::future::try_join_all(routers) => outcome.map(drop),
            () = stop.received() => Ok(()),
        }
    }
}
