//! `farside operator`: what a site does for itself, with no hub.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use farside_api::{gnmic, product_crds};
use farside_cli::connection::ClusterArgs;
use farside_cli::flags::host_and_port;
use farside_cluster::lease::LeaderRole;
use farside_cluster::{Clusters, Observer, ensure_crds};
use farside_link::HubInfo;
use farside_products::Operator;
use farside_telemetry::{Identity, cluster_domain};

use crate::controllers::{ControllerArgs, RoleContext};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    controllers: ControllerArgs,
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
    telemetry: TelemetryArgs,
}

pub async fn run(args: Args, connection: &ClusterArgs) -> Result<()> {
    farside_cli::output::init_logging();
    let cluster = connection.open().await?.cluster;
    let serve = async |context: &RoleContext| {
        context.wait_for_leadership().await;
        args.serve(context.clusters.clone(), &context.state).await
    };
    args.controllers.run_with_election(cluster, LeaderRole::Operator, serve).await
}

impl Args {
    async fn serve(&self, clusters: Arc<Clusters>, state: &Path) -> Result<()> {
        ensure_crds(clusters.hub(), [product_crds(), gnmic::crds()].concat()).await?;
        let image = self.image.clone();
        let products = Operator { clusters: clusters.clone(), fetcher: Default::default(), image };
        let observer = Observer::default();
        let has_hub = async || {
            observer.get(clusters.hub(), &HubInfo::name()).await.map(|found| found.is_some())
        };
        let until_hub_is = async |there: bool| {
            while has_hub().await != Ok(there) {
                observer.changed().await;
            }
        };
        let beside_hub = async {
            loop {
                if !has_hub().await? {
                    tokio::select! {
                        outcome = self.serve_without_hub(&clusters, state) => return outcome,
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
            () = farside_nf::run_provider(clusters.clone()) => Ok(()),
        }
    }

    async fn serve_without_hub(&self, clusters: &Arc<Clusters>, state: &Path) -> Result<()> {
        let on = self.webhook_listen;
        let advertised = self.webhook_address.clone();
        let (webhook, listener) =
            self.controllers.webhook(clusters.hub(), LeaderRole::Operator, on, advertised).await?;
        webhook.install().await?;
        self.controllers.set_ready();
        tokio::select! {
            () = webhook.serve(listener) => Ok(()),
            () = webhook.run() => Ok(()),
            outcome = self.controllers.run_engine(clusters, state) => outcome,
        }
    }
}

#[derive(clap::Args)]
struct TelemetryArgs {
    /// Where inventories push to TargetSources [default: nowhere]
    #[arg(long, value_name = "ADDRESS:PORT")]
    push_listen: Option<SocketAddr>,
    /// The certificate that collectors are shown [default: one that it makes]
    #[arg(long, env = "GNMIC_TLS_CERT", value_name = "FILE", requires_all = ["gnmic_tls_key", "gnmic_tls_ca"])]
    gnmic_tls_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, env = "GNMIC_TLS_KEY", value_name = "FILE", requires = "gnmic_tls_cert")]
    gnmic_tls_key: Option<PathBuf>,
    /// The CA that they check it against
    #[arg(long, env = "GNMIC_TLS_CA", value_name = "FILE", requires = "gnmic_tls_cert")]
    gnmic_tls_ca: Option<PathBuf>,
}

impl TelemetryArgs {
    async fn run(&self, clusters: Arc<Clusters>) -> Result<()> {
        let read = |file: &PathBuf| {
            std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
        };
        let identity = match (&self.gnmic_tls_cert, &self.gnmic_tls_key, &self.gnmic_tls_ca) {
            (Some(certificate), Some(key), Some(authority)) => Some(Identity {
                certificate: read(certificate)?,
                key: read(key)?,
                authority: read(authority)?,
            }),
            _ => None,
        };
        let mut pushes = None;
        if let Some(address) = self.push_listen {
            let bound = tokio::net::TcpListener::bind(address).await;
            let advice = || format!("cannot listen on {address}; change --push-listen");
            pushes = Some(bound.with_context(advice)?);
        }
        farside_telemetry::Operator::new(clusters, cluster_domain(), identity).run(pushes).await;
        Ok(())
    }
}
