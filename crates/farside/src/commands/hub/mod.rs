//! `farside hub`: holds the Lease, and runs the controllers for as long as it does.

mod backup;
mod restore;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farside_api::{GoDuration, farside_crds};
use farside_apps::Library;
use farside_artifacts::Blobs;
use farside_cluster::lease::Seat;
use farside_cluster::{Clusters, ensure_crds};
use farside_fleet::Fleet;
use farside_link::tls::Server;
use farside_link::{HubInfo, Switchboard};
use farside_proxy::Stores;

use crate::commands::controllers::{Controllers, host_and_port, listen};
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
    args.controllers
        .lead(hub.cluster, Seat::Hub, async |clusters, state| args.serve(clusters, state).await)
        .await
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

    async fn serve(&self, clusters: Arc<Clusters>, state: &Path) -> Result<()> {
        let hub = clusters.hub();
        ensure_crds(hub, farside_crds()).await?;
        let (on, told) = self.webhook_addresses();
        let webhook = self.controllers.webhook(hub, Seat::Hub, on, told).await?;
        let authority = Arc::new(farside_fleet::authority(hub).await?);
        let (for_nodes, sites_address) =
            listen("sites", self.sites_listen, self.sites_address.clone()).await?;
        let (for_people, proxy_address) =
            listen("proxy", self.proxy_listen, self.proxy_address.clone()).await?;
        let info =
            HubInfo { sites_address, proxy_address, authority: authority.certificate().into() };
        farside_fleet::publish(hub, &info).await?;
        let (switchboard, blobs) =
            (Arc::new(Switchboard::default()), Blobs::at(&state.join("releases")));
        let stores = Stores { releases: blobs.clone(), packages: state.join("packages") };
        let (packages, rollouts) =
            (stores.packages.clone(), farside_rollout::run(hub.clone(), switchboard.clone()));
        let fetcher = Lent::new(self.controllers.programs.clone(), state.join("package-scratch"));
        let library =
            Library::new(clusters.clone(), packages.clone(), info.clone(), Box::new(fetcher));
        let server = Server::hub_at(authority.clone(), &info.proxy_address)?;
        let proxy = farside_proxy::run(
            for_people,
            server,
            clusters.clone(),
            switchboard.clone(),
            stores,
            library.routes(),
        );
        let certificate_lifetime = self.node_certificate_lifetime;
        let fleet = Fleet {
            clusters: clusters.clone(),
            authority,
            info,
            switchboard,
            blobs,
            packages,
            certificate_lifetime,
        };
        self.controllers.set_ready();
        tokio::select! {
            outcome = fleet.run(for_nodes) => outcome,
            () = proxy => Ok(()),
            () = farside_apps::run(library) => Ok(()),
            () = rollouts => Ok(()),
            () = webhook => Ok(()),
            () = farside_nf::run(clusters.clone()) => Ok(()),
            outcome = self.controllers.deliver(&clusters, state) => outcome,
        }
    }
}
