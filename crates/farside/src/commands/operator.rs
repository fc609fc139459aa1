//! `farside operator`: what a site does for itself, with no hub.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use farside_cluster::lease::Seat;
use farside_cluster::{Clusters, Observer, ensure_crds};
use farside_link::HubInfo;
use farside_products::Operator;

use super::controllers::{Controllers, host_and_port};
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

    /// An image of this program, for products' Jobs [default: the one that Farside runs on the cluster]
    #[arg(long)]
    image: Option<String>,
    #[command(flatten)]
    telemetry: super::telemetry::OperatorArgs,
}

pub async fn run(args: Args, connection: &Connection) -> Result<()> {
    crate::output::start_log();
    let own = connection.open().await?.cluster;
    args.controllers
        .lead(own, Seat::Operator, async |clusters, state| args.serve(clusters, state).await)
        .await
}

impl Args {
    async fn serve(&self, clusters: Arc<Clusters>, state: &Path) -> Result<()> {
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
        let until_hub_is = async |there: bool| {
            while observer.get(clusters.hub(), &HubInfo::name()).await.map(|found| found.is_some())
                != Ok(there)
            {
                observer.changed().await;
            }
        };
        let beside_hub = async {
            loop {
                if observer.get(clusters.hub(), &HubInfo::name()).await?.is_none() {
                    tokio::select! {
                        outcome = self.stand_in_for_hub(&clusters, state) => return outcome,
                        () = until_hub_is(true) => {}
                    }
                }
                tracing::info!(
                    "this cluster has a hub, which serves conversion and runs the engine"
                );
                self.controllers.set_ready();
                until_hub_is(false).await;
            }
        };
        tokio::select! {
            outcome = beside_hub => outcome,
            () = products.run() => Ok(()),
            outcome = self.telemetry.run(clusters.clone()) => outcome,
            () = farside_nf::provide(clusters.clone()) => Ok(()),
        }
    }

    async fn stand_in_for_hub(&self, clusters: &Arc<Clusters>, state: &Path) -> Result<()> {
        let (on, told) = (self.webhook_listen, self.webhook_address.clone());
        let (webhook, listener) =
            self.controllers.webhook(clusters.hub(), Seat::Operator, on, told).await?;
        webhook.install().await?;
        self.controllers.set_ready();
        tokio::select! {
            () = webhook.serve(listener) => Ok(()),
            () = webhook.keep() => Ok(()),
            outcome = self.controllers.deliver(clusters, state) => outcome,
        }
    }
}
