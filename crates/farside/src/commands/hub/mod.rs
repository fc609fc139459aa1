//! `farside hub`: serves nodes and people, and runs the controllers for as long as it holds the Lease.

mod backup;
mod restore;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farside_api::{GoDuration, farside_crds};
use farside_apps::Library;
use farside_artifacts::Depot;
use farside_cluster::ensure_crds;
use farside_cluster::lease::Seat;
use farside_fleet::Fleet;
use farside_link::tls::Server;
use farside_link::{HubInfo, Replicas, Switchboard};

use crate::commands::controllers::{Controllers, Post, host_and_port, listen};
use crate::commands::fetcher::Lent;
use crate::connection::Connection;

#[derive(clap::Subcommand)]
enum Command {
    /// Write the hub's objects, keys and stores to one file
    Backup(backup::Args),
    /// Put that on a new cluster; start its hub only once this says so
    Restore(restore::Args),
}

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    controllers: Controllers,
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

fn lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = text.parse::<GoDuration>()?.0;
    if lifetime < Duration::from_secs(60) {
        Err("it must be a minute or more".into())
    } else {
        Ok(lifetime)
    }
}

pub async fn run(args: Args, connection: &Connection) -> Result<()> {
    let hub = connection.open().await?;
    match &args.command {
        Some(Command::Backup(own)) => return backup::run(own, &hub).await,
        Some(Command::Restore(own)) => return restore::run(own, &hub).await,
        None => crate::output::start_log(),
    }
    args.controllers.stand(hub.cluster, Seat::Hub, async |post| args.serve(post).await).await
}

impl Args {
    /// Where it listens, and where the API server reaches that.
    fn webhook_addresses(&self) -> (SocketAddr, Option<String>) {
        let port = if self.proxy_listen.port() == 0 {
            0
        } else {
            self.proxy_listen.port().wrapping_add(1)
        };
        let on = self.webhook_listen.unwrap_or(SocketAddr::new(self.proxy_listen.ip(), port));
        let proxy_host =
            self.proxy_address.as_ref().and_then(|address| Some(address.rsplit_once(':')?.0));
        let beside_proxy =
            proxy_host.filter(|_| on.port() != 0).map(|host| format!("{host}:{}", on.port()));
        (on, self.webhook_address.clone().or(beside_proxy))
    }

    async fn serve(&self, post: &Post) -> Result<()> {
        let (Post { clusters, state, .. }, hub) = (post, post.clusters.hub());
        // A hub that knows no replicas would take nodes that the one which leads cannot see.
        let is_alone = self.peers_listen.is_none();
        if is_alone {
            post.turn().await;
        }
        let depot = Depot::open(state, self.store.as_deref()).await?;
        ensure_crds(hub, farside_crds()).await?;
        let (on, told) = self.webhook_addresses();
        let (webhook, for_api_server) = self.controllers.webhook(hub, Seat::Hub, on, told).await?;
        let authority = Arc::new(farside_fleet::authority(hub).await?);
        let (for_nodes, sites_address) =
            listen("sites", self.sites_listen, self.sites_address.clone()).await?;
        let (for_people, proxy_address) =
            listen("proxy", self.proxy_listen, self.proxy_address.clone()).await?;
        let info =
            HubInfo { sites_address, proxy_address, authority: authority.certificate().into() };
        let switchboard = Arc::new(Switchboard::default());
        let fetcher = Lent::new(self.controllers.programs.clone(), state.join("package-scratch"));
        let library =
            Library::new(clusters.clone(), depot.clone(), info.clone(), Box::new(fetcher));
        let proxy = farside_proxy::run(
            for_people,
            Server::hub_at(authority.clone(), &info.proxy_address)?,
            clusters.clone(),
            switchboard.clone(),
            depot.clone(),
            library.routes(),
        );
        let fleet = Arc::new(Fleet {
            clusters: clusters.clone(),
            authority: authority.clone(),
            info,
            switchboard: switchboard.clone(),
            depot,
            certificate_lifetime: self.node_certificate_lifetime,
            releases: Default::default(),
        });
        let replicas = async {
            let Some(on) = self.peers_listen else { return std::future::pending().await };
            let (listener, address) = listen("peers", on, self.peers_address.clone()).await?;
            self.controllers.set_ready();
            let (cluster, switchboard) = (hub.clone(), switchboard.clone());
            Replicas { cluster, authority, switchboard, address }.run(listener).await
        };
        let lead = async {
            post.turn().await;
            if !is_alone {
                // A later replica may have started while this one waited.
                ensure_crds(hub, farside_crds()).await?;
            }
            webhook.install().await?;
            farside_fleet::publish(hub, &fleet.info).await?;
            self.controllers.set_ready();
            tokio::select! {
                () = fleet.keep() => Ok(()),
                () = farside_apps::run(library) => Ok(()),
                () = farside_rollout::run(hub.clone(), switchboard.clone()) => Ok(()),
                () = webhook.keep() => Ok(()),
                () = farside_nf::run(clusters.clone()) => Ok(()),
                outcome = self.controllers.deliver(clusters, state) => outcome,
            }
        };
        tokio::select! {
            biased;
            outcome = fleet.serve(for_nodes) => outcome,
            () = proxy => Ok(()),
            () = webhook.serve(for_api_server) => Ok(()),
            outcome = replicas => outcome,
            never = give_back_memory() => match never {},
            outcome = Box::pin(lead) => outcome,
        }
    }
}

/// A fleet that enrols or reconnects all at once leaves holes all over the heap.
async fn give_back_memory() -> std::convert::Infallible {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(30)).await;
        let _ = tokio::task::spawn_blocking(farside_node::trim_heap).await;
    }
}
