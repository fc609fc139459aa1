//! `farside hub`: serves nodes and people, and runs the controllers for as long as it holds the Lease.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farside_api::{GoDuration, farside_crds};
use farside_apps::PackageStore;
use farside_artifacts::UploadStore;
use farside_cli::commands::hub::Command;
use farside_cli::connection::ClusterArgs;
use farside_cli::flags::host_and_port;
use farside_cluster::ensure_crds;
use farside_cluster::lease::LeaderRole;
use farside_fleet::Fleet;
use farside_link::tls::Server;
use farside_link::{ConnectionTable, HubInfo, Replicas};

use crate::controllers::{ControllerArgs, RoleContext, listen};
use crate::kustomize::LazyKustomize;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    controllers: ControllerArgs,
    /// Where to listen for nodes
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7443")]
    sites_listen: SocketAddr,
    /// Where nodes reach that, as tokens will say [default: the same]
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    sites_address: Option<String>,
    /// Where the proxy to sites listens
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7444")]
    proxy_listen: SocketAddr,
    /// Where people, Flux and this hub reach the proxy [default: the same]
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    proxy_address: Option<String>,
    /// Where the conversion webhook listens [default: the port after the proxy's]
    #[arg(long, value_name = "ADDRESS:PORT")]
    webhook_listen: Option<SocketAddr>,
    /// Where the API server reaches that [default: that port, at the proxy's host]
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    webhook_address: Option<String>,
    /// Keep Releases' files and packages in s3://BUCKET[/PREFIX], or in a shared file:///FOLDER [default: the state folder]
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// Run as one of several replicas, and listen here for the others
    #[arg(long, value_name = "ADDRESS:PORT", requires_all = ["store", "sites_address", "proxy_address"])]
    peers_listen: Option<SocketAddr>,
    /// Where the other replicas reach that [default: the same]
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port, requires = "peers_listen")]
    peers_address: Option<String>,
    /// How long a node's certificate lasts; it is renewed half way
    #[arg(long, value_name = "DURATION", default_value = "720h", value_parser = lifetime)]
    node_certificate_lifetime: Duration,
}

fn lifetime(text: &str) -> Result<Duration> {
    let lifetime = text.parse::<GoDuration>().map_err(anyhow::Error::msg)?.0;
    anyhow::ensure!(lifetime >= Duration::from_secs(60), "it must be a minute or more");
    Ok(lifetime)
}

pub async fn run(args: Args, connection: &ClusterArgs) -> Result<()> {
    let hub = connection.open().await?;
    if let Some(command) = &args.command {
        return farside_cli::commands::hub::run(command, &hub).await;
    }
    farside_cli::output::init_logging();
    let serve = async |context: &RoleContext| args.serve(context).await;
    args.controllers.run_with_election(hub.cluster, LeaderRole::Hub, serve).await
}

impl Args {
    /// Where it listens, and where the API server reaches that.
    fn webhook_addresses(&self) -> (SocketAddr, Option<String>) {
        let proxy = self.proxy_listen;
        let port = if proxy.port() == 0 { 0 } else { proxy.port().wrapping_add(1) };
        let on = self.webhook_listen.unwrap_or(SocketAddr::new(proxy.ip(), port));
        let proxy_host =
            self.proxy_address.as_ref().and_then(|address| Some(address.rsplit_once(':')?.0));
        let beside_proxy =
            proxy_host.filter(|_| on.port() != 0).map(|host| format!("{host}:{}", on.port()));
        (on, self.webhook_address.clone().or(beside_proxy))
    }

    async fn serve(&self, context: &RoleContext) -> Result<()> {
        let RoleContext { clusters, state, .. } = context;
        let hub = context.clusters.hub();
        // A hub that knows no replicas would take nodes that the one which leads cannot see.
        let is_alone = self.peers_listen.is_none();
        if is_alone {
            context.wait_for_leadership().await;
        }
        let uploads = UploadStore::open(state, self.store.as_deref()).await?;
        ensure_crds(hub, farside_crds()).await?;
        let (on, advertised) = self.webhook_addresses();
        let (webhook, webhook_listener) =
            self.controllers.webhook(hub, LeaderRole::Hub, on, advertised).await?;
        let authority = Arc::new(farside_fleet::authority(hub).await?);
        let (sites_listener, sites_address) =
            listen("sites", self.sites_listen, self.sites_address.clone()).await?;
        let (proxy_listener, proxy_address) =
            listen("proxy", self.proxy_listen, self.proxy_address.clone()).await?;
        let info =
            HubInfo { sites_address, proxy_address, authority: authority.certificate().into() };
        let connections = Arc::new(ConnectionTable::default());
        let scratch = state.join("package-scratch");
        let _ = std::fs::remove_dir_all(&scratch);
        std::fs::create_dir_all(&scratch)?;
        let programs = self.controllers.programs.clone();
        let kustomize = Box::new(LazyKustomize::new(programs, scratch.join("kustomize")));
        let package_store =
            PackageStore::new(clusters.clone(), uploads.clone(), info.clone(), kustomize, scratch);
        let proxy = farside_proxy::run(
            proxy_listener,
            Server::for_hub_address(authority.clone(), &info.proxy_address)?,
            clusters.clone(),
            connections.clone(),
            uploads.clone(),
            package_store.routes(),
        );
        let fleet = Arc::new(Fleet {
            clusters: clusters.clone(),
            authority: authority.clone(),
            info,
            connections: connections.clone(),
            uploads,
            certificate_lifetime: self.node_certificate_lifetime,
            releases: Default::default(),
        });
        let replicas = async {
            let Some(on) = self.peers_listen else { return std::future::pending().await };
            let (listener, address) = listen("peers", on, self.peers_address.clone()).await?;
            self.controllers.set_ready();
            let cluster = hub.clone();
            let connections = connections.clone();
            Replicas { cluster, authority, connections, address }.run(listener).await
        };
        let lead = async {
            context.wait_for_leadership().await;
            if !is_alone {
                // A later replica may have started while this one waited.
                ensure_crds(hub, farside_crds()).await?;
            }
            webhook.install().await?;
            farside_fleet::publish(hub, &fleet.info).await?;
            self.controllers.set_ready();
            tokio::select! {
                () = fleet.run() => Ok(()),
                () = farside_apps::run(package_store) => Ok(()),
                () = farside_rollout::run(hub.clone(), connections.clone()) => Ok(()),
                () = webhook.run() => Ok(()),
                () = farside_nf::run(clusters.clone()) => Ok(()),
                outcome = self.controllers.run_engine(clusters, state) => outcome,
            }
        };
        tokio::select! {
            biased;
            outcome = fleet.serve(sites_listener) => outcome,
            () = proxy => Ok(()),
            () = webhook.serve(webhook_listener) => Ok(()),
            outcome = replicas => outcome,
            never = farside_node::keep_heap_trimmed() => match never {},
            outcome = Box::pin(lead) => outcome,
        }
    }
}
