//! `farside operator`: what a site does for itself, with no hub.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use axum::http::StatusCode;
use axum::routing::get;
use farside_cluster::lease::Seat;
use farside_cluster::{Clusters, Observer, ensure_crds};
use farside_link::HubInfo;
use farside_nf::conversion::{Reach, Webhook};
use farside_products::Operator;

use super::controllers::{Controllers, host_and_port, listen};
use crate::connection::Connection;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    controllers: Controllers,
    /// Where the conversion webhook listens
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7446")]
    webhook_listen: SocketAddr,
    /// Where the API server reaches that [default: the same]
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    webhook_address: Option<String>,
    /// The API server reaches it through the Service farside-system/farside-operator
    #[arg(long, conflicts_with = "webhook_address")]
    webhook_service: bool,
    /// An image of this program, for products' Jobs [default: the one that Farside runs on the cluster]
    #[arg(long)]
    image: Option<String>,
    #[command(flatten)]
    telemetry: super::telemetry::OperatorArgs,
    /// Answer /healthz and /readyz on this port
    #[arg(long, value_name = "PORT")]
    health_port: Option<u16>,
}

pub async fn run(args: Args, connection: &Connection) -> Result<()> {
    crate::output::start_log();
    let is_ready = Arc::new(AtomicBool::new(false));
    if let Some(port) = args.health_port {
        let (listener, is_ready) =
            (tokio::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await, is_ready.clone());
        let readiness = async move || {
            if is_ready.load(Ordering::Relaxed) {
                StatusCode::OK
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        let routes = axum::Router::new()
            .route("/healthz", get(async || ()))
            .route("/readyz", get(readiness));
        tokio::spawn(
            axum::serve(
                listener
                    .with_context(|| format!("cannot listen on {port}; change --health-port"))?,
                routes,
            )
            .into_future(),
        );
    }
    let own = connection.open().await?.cluster;
    args.controllers
        .lead(own, Seat::Operator, async |clusters, state| {
            args.serve(clusters, state, &is_ready).await
        })
        .await
}

impl Args {
    async fn serve(
        &self,
        clusters: Arc<Clusters>,
        state: &Path,
        is_ready: &AtomicBool,
    ) -> Result<()> {
        ensure_crds(
            clusters.hub(),
            [farside_api::product_crds(), farside_api::gnmic::crds()].concat(),
        )
        .await?;
        let products = Operator {
            clusters: clusters.clone(),
            fetch: super::product::fetch(),
            image: self.image.clone(),
        };
        let observer = Observer::default();
        let has_hub = async || {
            observer.get(clusters.hub(), &HubInfo::name()).await.map(|found| found.is_some())
        };
        let beside_hub = async {
            if !has_hub().await? {
                let hub_arrives = async {
                    while has_hub().await != Ok(true) {
                        observer.changed().await;
                    }
                };
                tokio::select! {
                    outcome = self.stand_in_for_hub(&clusters, state, is_ready) => return outcome,
                    () = hub_arrives => {}
                }
            }
            tracing::info!("this cluster has a hub, which serves conversion and runs the engine");
            is_ready.store(true, Ordering::Relaxed);
            std::future::pending().await
        };
        tokio::select! {
            outcome = beside_hub => outcome,
            () = products.run() => Ok(()),
            outcome = self.telemetry.run(clusters.clone()) => outcome,
            () = farside_nf::provide(clusters.clone()) => Ok(()),
        }
    }

    async fn stand_in_for_hub(
        &self,
        clusters: &Arc<Clusters>,
        state: &Path,
        is_ready: &AtomicBool,
    ) -> Result<()> {
        let told =
            if self.webhook_service { Some(String::new()) } else { self.webhook_address.clone() };
        let (listener, address) = listen("webhook", self.webhook_listen, told).await?;
        let reach = if self.webhook_service { Reach::Service } else { Reach::Address(address) };
        let webhook = Webhook::install(clusters.hub().clone(), &reach).await?;
        is_ready.store(true, Ordering::Relaxed);
        tokio::select! {
            () = webhook.serve(listener) => Ok(()),
            outcome = self.controllers.deliver(clusters, state) => outcome,
        }
    }
}
