//! What `farside hub` and `farside operator` share: a state folder, a Lease, and the engine.

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow};
use farside_api::{flux_crds, sha256_hex};
use farside_artifacts::{Program, Programs, Store, Supply};
use farside_cluster::lease::{Leadership, Seat, ensure_namespace};
use farside_cluster::{Cluster, Clusters, Observer, Trust, ensure_crds};
use farside_delivery::{Tools, flux_is_deployed};
use farside_nf::conversion::{Reach, Webhook};
use tokio::net::{TcpListener, TcpSocket};

use crate::signals::Stop;

/// A whole fleet dials a hub that has just started.
const BACKLOG: u32 = 4096;
pub const TOOLS: [Program; 2] = [Program::Helm, Program::Kustomize];

#[derive(clap::Args)]
pub struct Controllers {
    /// The folder for fetched sources and stored files [default: ~/.local/state/farside/ROLE]
    #[arg(long, value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
    /// A namespace whose objects act with this program's own rights and may refer to others; may repeat
    #[arg(long = "trusted-namespace", value_name = "NAMESPACE")]
    trusted: Vec<String>,
    /// Whether the embedded engine reconciles Flux's kinds; auto is on unless Flux is deployed
    #[arg(long, value_enum, default_value_t = Engine::Auto)]
    pub engine: Engine,
    /// A folder whose bin holds helm and kustomize [default: fetch them]
    #[arg(long, value_name = "FOLDER")]
    pub programs: Option<PathBuf>,
    /// Answer /healthz, /readyz and /metrics on this port
    #[arg(long, value_name = "PORT")]
    health_port: Option<u16>,
    /// The API server reaches the conversion webhook through the Service farside-system/farside-ROLE
    #[arg(long, conflicts_with = "webhook_address")]
    webhook_service: bool,
    #[arg(skip)]
    is_ready: Arc<AtomicBool>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Engine {
    Auto,
    On,
    Off,
}

/// What a role works with.
pub struct Post {
    pub clusters: Arc<Clusters>,
    pub state: PathBuf,
    leads: tokio::sync::watch::Sender<bool>,
}

impl Post {
    /// Ends once this process holds the Lease.
    pub async fn turn(&self) {
        let _ = self.leads.subscribe().wait_for(|leads| *leads).await;
    }
}

/// Each node takes a file descriptor, and the usual soft limit is 1,024.
pub fn allow_all_files() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    let is_fit = text
        .parse::<axum::http::uri::Authority>()
        .is_ok_and(|parsed| parsed.port().is_some() && !text.contains('@'));
    is_fit.then(|| text.into()).ok_or("write it as HOST:PORT")
}

/// A listener, and the address that others are told.
pub async fn listen(
    what: &str,
    on: SocketAddr,
    told: Option<String>,
) -> Result<(TcpListener, String)> {
    anyhow::ensure!(
        told.is_some() || !on.ip().is_unspecified(),
        "nobody can dial {on}; give --{what}-address too"
    );
    let bind = || {
        let socket = if on.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(on)?;
        socket.listen(BACKLOG)
    };
    let listener =
        bind().with_context(|| format!("cannot listen on {on}; change --{what}-listen"))?;
    let own = listener.local_addr()?.to_string();
    Ok((listener, told.unwrap_or(own)))
}

/// `installed` is a folder whose bin holds them; with none, they are fetched.
pub async fn tools(installed: Option<&Path>, scratch: PathBuf) -> Result<Tools> {
    let mut programs = Programs::default();
    match installed {
        Some(folder) => programs.add_installed(&std::path::absolute(folder)?, &TOOLS),
        None => programs = Programs::get(&Supply::of_this_machine()?, &TOOLS).await?,
    }
    Ok(Tools::new(programs.path(Program::Helm)?, programs.path(Program::Kustomize)?, scratch)?)
}

fn claim(state: &Path) -> Result<(PathBuf, File)> {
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
    let place = format!("{boot} {} {} {}", folder.dev(), folder.ino(), state.display());
    Ok(format!("{machine}-{}", &sha256_hex(place.as_bytes())[..12]))
}

fn refuse_later_stores(state: &Path) -> Result<()> {
    let namespaces = state.join("packages").read_dir().into_iter().flatten().flatten();
    let packages = namespaces.flat_map(|own| [own.path().join("images"), own.path()]);
    let mut stores = packages.chain(["artifacts", "releases"].map(|own| state.join(own)));
    stores.try_for_each(|own| farside_artifacts::refuse_later_store(&own))
}

impl Controllers {
    pub fn set_ready(&self) {
        self.is_ready.store(true, Ordering::Relaxed);
    }

    pub async fn webhook(
        &self,
        cluster: &Arc<Cluster>,
        seat: Seat,
        on: SocketAddr,
        told: Option<String>,
    ) -> Result<(Webhook, TcpListener)> {
        let told = if self.webhook_service { Some(String::new()) } else { told };
        let (listener, address) = listen("webhook", on, told).await?;
        let reach = if self.webhook_service {
            Reach::Service(format!("farside-{seat}"))
        } else {
            Reach::Address(address)
        };
        Ok((Webhook::new(cluster.clone(), &reach).await?, listener))
    }
    /// Runs `serve`, with the state folder, for as long as this process holds the seat's Lease.
    pub async fn lead(
        &self,
        cluster: Arc<Cluster>,
        seat: Seat,
        serve: impl AsyncFnOnce(Arc<Clusters>, &Path) -> Result<()>,
    ) -> Result<()> {
        let serve = async |post: &Post| {
            post.turn().await;
            serve(post.clusters.clone(), &post.state).await
        };
        self.stand(cluster, seat, serve).await
    }

    /// The same, but `serve` starts at once, and is told when the Lease has been won.
    pub async fn stand(
        &self,
        cluster: Arc<Cluster>,
        seat: Seat,
        serve: impl AsyncFnOnce(&Post) -> Result<()>,
    ) -> Result<()> {
        let (mut stop, is_ready) = (Stop::listen()?, self.is_ready.clone());
        farside_link::answer_probes(&seat.to_string(), self.health_port, move || {
            is_ready.load(Ordering::Relaxed)
        })
        .await?;
        let usual = || Some(std::env::home_dir()?.join(format!(".local/state/farside/{seat}")));
        let state = self
            .state_dir
            .clone()
            .or_else(usual)
            .context("there is no home folder; give --state-dir")?;
        let (state, _lock) = claim(&state)
            .with_context(|| format!("cannot use {}; give another --state-dir", state.display()))?;
        refuse_later_stores(&state)?;
        let identity = identity(&state)?;
        allow_all_files();
        cluster.take_turns();
        stop.unless_asked(async { Ok(ensure_namespace(&cluster).await?) }).await?;
        let trust = Trust::Namespaces(self.trusted.iter().cloned().collect());
        let post = Post {
            clusters: Clusters::new(cluster.clone(), trust),
            state,
            leads: Default::default(),
        };
        let mut held = None;
        let hold = async {
            let leadership = held.insert(Leadership::acquire(&cluster, seat, &identity).await?);
            tracing::info!(identity, "holding the Lease");
            farside_cluster::metrics::METRICS.leader.set(1);
            leadership.fence();
            post.leads.send_replace(true);
            Err(anyhow!("lost the Lease: {}", leadership.hold().await))
        };
        let outcome = tokio::select! {
            outcome = serve(&post) => outcome,
            lost = hold => return lost,
            () = stop.asked() => Ok(()),
        };
        match held {
            Some(leadership) => outcome.and(leadership.release().await.map_err(Into::into)),
            None => outcome,
        }
    }

    /// Runs the engine whenever it should, following Flux as it comes and goes.
    pub async fn deliver(&self, clusters: &Arc<Clusters>, state: &Path) -> Result<()> {
        let observer = Observer::default();
        let until_wanted_is = async |goal: bool| loop {
            let wanted = match self.engine {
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
            let tools = tools(self.programs.as_deref(), state.join("engine-scratch")).await?;
            tracing::info!("the engine is on");
            tokio::select! {
                () = farside_delivery::run(clusters.clone(), Store::open(&state.join("artifacts"))?, tools) => {}
                () = until_wanted_is(false) => {}
            }
        }
    }
}
