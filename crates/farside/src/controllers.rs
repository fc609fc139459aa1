//! What `farside hub` and `farside operator` share: a state folder, a Lease, and the engine.

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use farside_api::{flux_crds, sha256_hex};
use farside_artifacts::Store;
use farside_cli::signals::ShutdownSignal;
use farside_cli::tools::engine_tools;
use farside_cluster::lease::{LeaderRole, Leadership, ensure_namespace};
use farside_cluster::{Backoff, Cluster, Clusters, Observer, TrustedNamespaces, ensure_crds};
use farside_delivery::{flux_is_deployed, run_alerts, withdraw_artifacts};
use farside_nf::conversion::{Webhook, WebhookAddress};
use tokio::net::{TcpListener, TcpSocket};

/// A whole fleet dials a hub that has just started.
const BACKLOG: u32 = 4096;

#[derive(clap::Args)]
pub struct ControllerArgs {
    /// The folder for fetched sources and stored files [default: ~/.local/state/farside/ROLE]
    #[arg(long, value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
    /// A namespace whose objects act with this program's own rights and may refer to others; may repeat
    #[arg(long = "trusted-namespace", value_name = "NAMESPACE")]
    trusted: Vec<String>,
    /// Whether the embedded engine reconciles Flux's kinds; auto is on unless Flux is deployed
    #[arg(long, value_enum, default_value_t = EngineMode::Auto)]
    pub engine: EngineMode,
    /// A folder whose bin holds helm and kustomize [default: fetch them]
    #[arg(long, value_name = "FOLDER")]
    pub programs: Option<PathBuf>,
    /// Where to listen for the webhooks of Receivers [default: nowhere]
    #[arg(long, value_name = "ADDRESS:PORT")]
    receiver_listen: Option<SocketAddr>,
    /// Answer /healthz, /readyz and /metrics on this port
    #[arg(long, value_name = "PORT")]
    health_port: Option<u16>,
    /// The API server reaches the conversion webhook through the Service farside-system/farside-ROLE
    #[arg(long, conflicts_with = "webhook_address")]
    webhook_service: bool,
    #[arg(skip)]
    is_ready: Arc<AtomicBool>,
    #[arg(skip)]
    receiver_port: OnceLock<u16>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum EngineMode {
    Auto,
    On,
    Off,
}

/// What a role's controllers run with.
pub struct RoleContext {
    pub clusters: Arc<Clusters>,
    pub state: PathBuf,
    is_leader: tokio::sync::watch::Sender<bool>,
}

impl RoleContext {
    /// Ends once this process holds the Lease.
    pub async fn wait_for_leadership(&self) {
        let _ = self.is_leader.subscribe().wait_for(|is_leader| *is_leader).await;
    }
}

/// Each node takes a file descriptor, and the usual soft limit is 1,024.
pub fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// A listener, and the address that it advertises.
pub async fn listen(
    what: &str,
    on: SocketAddr,
    advertised: Option<String>,
) -> Result<(TcpListener, String)> {
    let is_reachable = advertised.is_some() || !on.ip().is_unspecified();
    anyhow::ensure!(is_reachable, "nobody can dial {on}; give --{what}-address too");
    let bind = || {
        let socket = if on.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(on)?;
        socket.listen(BACKLOG)
    };
    let listener =
        bind().with_context(|| format!("cannot listen on {on}; change --{what}-listen"))?;
    let bound = listener.local_addr()?.to_string();
    Ok((listener, advertised.unwrap_or(bound)))
}

fn lock_state_dir(state: &Path) -> Result<(PathBuf, File)> {
    use std::os::unix::fs::DirBuilderExt;
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(state)?;
    let lock = File::create(state.join("lock"))?;
    lock.try_lock().map_err(|_| anyhow!("another process is using it"))?;
    Ok((state.canonicalize()?, lock))
}

/// The lock on `state` proves that an earlier holder of this name is dead, so a restart need not
/// wait. It proves that of one folder under one kernel, whatever their names.
fn identity(state: &Path) -> Result<String> {
    use std::os::unix::fs::MetadataExt;
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let folder = state.metadata()?;
    let fingerprint = format!("{boot} {} {} {}", folder.dev(), folder.ino(), state.display());
    Ok(format!("{machine}-{}", &sha256_hex(fingerprint.as_bytes())[..12]))
}

fn refuse_later_stores(state: &Path) -> Result<()> {
    let namespaces = state.join("packages").read_dir().into_iter().flatten().flatten();
    let packages =
        namespaces.flat_map(|namespace| [namespace.path().join("images"), namespace.path()]);
    let mut stores = packages.chain(["artifacts", "releases"].map(|name| state.join(name)));
    stores.try_for_each(|store| farside_artifacts::check_store_format(&store))
}

impl ControllerArgs {
    pub fn set_ready(&self) {
        self.is_ready.store(true, Ordering::Relaxed);
    }

    pub async fn webhook(
        &self,
        cluster: &Arc<Cluster>,
        role: LeaderRole,
        on: SocketAddr,
        advertised: Option<String>,
    ) -> Result<(Webhook, TcpListener)> {
        let advertised = if self.webhook_service { Some(String::new()) } else { advertised };
        let (listener, address) = listen("webhook", on, advertised).await?;
        let reach = if self.webhook_service {
            WebhookAddress::Service(format!("farside-{role}"))
        } else {
            WebhookAddress::Address(address)
        };
        Ok((Webhook::new(cluster.clone(), &reach).await?, listener))
    }
    /// Runs `serve` at once, with the state folder, and tells it when the role's Lease has been won.
    /// It ends if the Lease is lost.
    pub async fn run_with_election(
        &self,
        cluster: Arc<Cluster>,
        role: LeaderRole,
        serve: impl AsyncFnOnce(&RoleContext) -> Result<()>,
    ) -> Result<()> {
        let mut stop = ShutdownSignal::listen()?;
        let is_ready = self.is_ready.clone();
        let is_ready = move || is_ready.load(Ordering::Relaxed);
        farside_link::answer_probes(&role.to_string(), self.health_port, is_ready).await?;
        let default = || Some(std::env::home_dir()?.join(format!(".local/state/farside/{role}")));
        let state = self.state_dir.clone().or_else(default);
        let state = state.context("there is no home folder; give --state-dir")?;
        let (state, _lock) = lock_state_dir(&state)
            .with_context(|| format!("cannot use {}; give another --state-dir", state.display()))?;
        refuse_later_stores(&state)?;
        let identity = identity(&state)?;
        raise_open_file_limit();
        cluster.enable_fair_queuing();
        stop.or_interrupt(async { Ok(ensure_namespace(&cluster).await?) }).await?;
        let trust = TrustedNamespaces::Namespaces(self.trusted.iter().cloned().collect());
        let clusters = Clusters::new(cluster.clone(), trust);
        let context = RoleContext { clusters, state, is_leader: Default::default() };
        let receivers = self.serve_receivers(context.clusters.clone()).await?;
        let mut lease = None;
        let renew = async {
            let leadership = lease.insert(Leadership::acquire(&cluster, role, &identity).await?);
            tracing::info!(identity, "holding the Lease");
            farside_cluster::metrics::METRICS.leader.set(1);
            leadership.fence();
            context.is_leader.send_replace(true);
            Err(anyhow!("lost the Lease: {}", leadership.keep_renewing().await))
        };
        let outcome = tokio::select! {
            outcome = serve(&context) => outcome,
            outcome = receivers => outcome,
            lost = renew => return lost,
            () = stop.received() => Ok(()),
        };
        match lease {
            Some(leadership) => outcome.and(leadership.release().await.map_err(Into::into)),
            None => outcome,
        }
    }

    /// Listens at once, and serves for as long as the result is awaited.
    async fn serve_receivers(
        &self,
        clusters: Arc<Clusters>,
    ) -> Result<impl Future<Output = Result<()>>> {
        let mut listener = None;
        if let Some(on) = self.receiver_listen {
            let (bound, _) = listen("receiver", on, Some(String::new())).await?;
            let _ = self.receiver_port.set(bound.local_addr()?.port());
            listener = Some(bound);
        }
        Ok(async {
            let Some(listener) = listener else { return std::future::pending().await };
            Ok(farside_delivery::serve_webhooks(clusters, listener).await?)
        })
    }

    /// Runs the engine whenever it should, following Flux as it comes and goes.
    pub async fn run_engine(&self, clusters: &Arc<Clusters>, state: &Path) -> Result<()> {
        let until_wanted_is = async |goal: bool| {
            let observer = Observer::default();
            loop {
                let wanted = match self.engine {
                    EngineMode::Auto => {
                        flux_is_deployed(&observer, clusters.hub()).await.map(|flux| !flux)
                    }
                    fixed => Ok(fixed == EngineMode::On),
                };
                match wanted {
                    Ok(wanted) if wanted == goal => return,
                    Ok(false) => {
                        tracing::info!("the engine is off, and leaves Flux's kinds to Flux")
                    }
                    Ok(true) => {}
                    Err(error) => {
                        tracing::warn!(%error, "cannot tell whether Flux is deployed; --engine decides it")
                    }
                }
                observer.changed().await;
            }
        };
        let beside_flux = async || {
            until_wanted_is(false).await;
            let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(60));
            while let Err(error) = withdraw_artifacts(clusters.hub()).await {
                tracing::warn!(%error, "cannot hand the sources over to Flux; retrying");
                tokio::time::sleep(backoff.next_delay()).await;
            }
            // Flux sends no Event of Farside's own kinds.
            run_alerts(clusters.clone(), false).await;
        };
        loop {
            tokio::select! {
                () = until_wanted_is(true) => {}
                () = beside_flux() => {}
            }
            ensure_crds(clusters.hub(), flux_crds()).await?;
            let tools =
                engine_tools(self.programs.as_deref(), state.join("engine-scratch")).await?;
            tracing::info!("the engine is on");
            tokio::select! {
                () = farside_delivery::run(clusters.clone(), Store::open(&state.join("artifacts"))?, tools, self.receiver_port.get().copied()) => {}
                () = run_alerts(clusters.clone(), true) => {}
                () = until_wanted_is(false) => {}
            }
        }
    }
}
