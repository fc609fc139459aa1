//! `farside hub`: holds the Lease, and runs the controllers for as long as it does.

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use farside_api::{GoDuration, farside_crds, flux_crds, nephio_crds, sha256_hex};
use farside_artifacts::{Blobs, Program, Programs, Store, Supply};
use farside_cluster::lease::Leadership;
use farside_cluster::{Clusters, Observer, Trust, ensure_crds};
use farside_delivery::{Tools, flux_is_deployed};
use farside_fleet::Fleet;
use farside_link::{HubInfo, Switchboard};
use tokio::net::TcpListener;

use crate::connection::Connection;
use crate::signals::Stop;

#[derive(clap::Args)]
pub struct Args {
    /// The folder for Releases' files, and for fetched sources [default: ~/.local/state/farside/hub]
    #[arg(long, value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
    /// A namespace whose objects act with the hub's own rights and may refer to others; may repeat
    #[arg(long = "trusted-namespace", value_name = "NAMESPACE")]
    trusted: Vec<String>,
    /// Whether the embedded engine reconciles Flux's kinds; auto is on unless Flux is deployed
    #[arg(long, value_enum, default_value_t = Engine::Auto)]
    engine: Engine,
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
    /// How long a node's certificate lasts; it is renewed half way
    #[arg(long, value_name = "DURATION", default_value = "720h", value_parser = lifetime)]
    node_certificate_lifetime: Duration,
}

pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    let is_fit = text
        .parse::<axum::http::uri::Authority>()
        .is_ok_and(|parsed| parsed.port().is_some() && !text.contains('@'));
    is_fit.then(|| text.into()).ok_or("write it as HOST:PORT")
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = GoDuration::try_from(text.to_owned())?.0;
    if lifetime < Duration::from_secs(60) {
        Err("it must be a minute or more".into())
    } else {
        Ok(lifetime)
    }
}

/// A listener, and the address that others are told.
async fn listen(what: &str, on: SocketAddr, told: Option<String>) -> Result<(TcpListener, String)> {
    anyhow::ensure!(
        told.is_some() || !on.ip().is_unspecified(),
        "nobody can dial {on}; give --{what}-address too"
    );
    let listener = TcpListener::bind(on)
        .await
        .with_context(|| format!("cannot listen on {on}; change --{what}-listen"))?;
    let own = listener.local_addr()?.to_string();
    Ok((listener, told.unwrap_or(own)))
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Engine {
    Auto,
    On,
    Off,
}

pub async fn run(args: Args, connection: &Connection) -> Result<()> {
    crate::output::start_log();
    let mut stop = Stop::listen()?;
    let hub = connection.open().await?.cluster;
    let state =
        (args.state_dir.or_else(|| Some(std::env::home_dir()?.join(".local/state/farside/hub"))))
            .context("there is no home folder; give --state-dir")?;
    let (state, _lock) = claim(&state)
        .with_context(|| format!("cannot use {}; give another --state-dir", state.display()))?;
    // The lock proves that an earlier hub of this name is dead, so a restart need not wait.
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let identity = format!("{machine}-{}", &sha256_hex(state.as_os_str().as_encoded_bytes())[..12]);
    let mut leadership = tokio::select! {
        leadership = Leadership::acquire(&hub, &identity) => leadership?,
        () = stop.asked() => return Ok(()),
    };
    tracing::info!(identity, "holding the Lease");

    let clusters =
        Clusters::new(hub.clone(), Trust::Namespaces(args.trusted.into_iter().collect()));
    let serve = async {
        ensure_crds(&hub, [farside_crds(), nephio_crds()].concat()).await?;
        let authority = Arc::new(farside_fleet::authority(&hub).await?);
        let (for_nodes, sites_address) =
            listen("sites", args.sites_listen, args.sites_address).await?;
        let (for_people, proxy_address) =
            listen("proxy", args.proxy_listen, args.proxy_address).await?;
        let info =
            HubInfo { sites_address, proxy_address, authority: authority.certificate().into() };
        farside_fleet::publish(&hub, &info).await?;
        let (switchboard, blobs) =
            (Arc::new(Switchboard::default()), Blobs::at(&state.join("releases")));
        let proxy = farside_proxy::run(
            for_people,
            clusters.clone(),
            switchboard.clone(),
            authority.clone(),
            blobs.clone(),
        );
        let certificate_lifetime = args.node_certificate_lifetime;
        let fleet = Fleet {
            clusters: clusters.clone(),
            authority,
            info,
            switchboard,
            blobs,
            certificate_lifetime,
        };
        tokio::select! {
            outcome = fleet.run(for_nodes) => outcome,
            outcome = proxy => outcome,
            () = farside_nf::run(clusters.clone()) => Ok(()),
            outcome = deliver(&clusters, args.engine, &state) => outcome,
        }
    };
    let outcome = tokio::select! {
        outcome = serve => outcome,
        lost = leadership.hold() => return Err(anyhow!("lost the Lease: {lost}")),
        () = stop.asked() => Ok(()),
    };
    outcome.and(leadership.release().await.map_err(Into::into))
}

fn claim(state: &Path) -> Result<(PathBuf, File)> {
    use std::os::unix::fs::DirBuilderExt;
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(state)?;
    let lock = File::create(state.join("lock"))?;
    lock.try_lock().map_err(|_| anyhow!("another hub is using it"))?;
    Ok((state.canonicalize()?, lock))
}

/// Runs the engine whenever it should, following Flux as it comes and goes.
async fn deliver(clusters: &Arc<Clusters>, choice: Engine, state: &Path) -> Result<()> {
    let observer = Observer::default();
    let until_wanted_is = async |goal: bool| loop {
        let wanted = match choice {
            Engine::Auto => flux_is_deployed(&observer, clusters.hub()).await.map(|flux| !flux),
            fixed => Ok(fixed == Engine::On),
        };
        match wanted {
            Ok(wanted) if wanted == goal => return,
            Ok(false) => tracing::info!("the engine is off, and leaves Flux's kinds to Flux"),
            Ok(true) => {}
            Err(error) => {
                tracing::warn!(%error, "cannot tell whether Flux is deployed; --engine decides it")
            }
        }
        observer.changed().await;
    };
    loop {
        until_wanted_is(true).await;
        ensure_crds(clusters.hub(), flux_crds()).await?;
        let programs =
            Programs::get(&Supply::of_this_machine()?, &[Program::Helm, Program::Kustomize])
                .await?;
        let tools = Tools::new(
            programs.path(Program::Helm)?,
            programs.path(Program::Kustomize)?,
            state.join("engine-scratch"),
        )?;
        tracing::info!("the engine is on");
        tokio::select! {
            () = farside_delivery::run(clusters.clone(), Store::open(&state.join("artifacts"))?, tools) => {}
            () = until_wanted_is(false) => {}
        }
    }
}
