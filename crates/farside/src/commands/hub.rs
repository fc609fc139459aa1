//! `farside hub`: holds the Lease, and runs the controllers for as long as it does.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use farside_api::{flux_crds, nephio_crds, sha256_hex};
use farside_artifacts::{Program, Programs, Store, Supply};
use farside_cluster::lease::Leadership;
use farside_cluster::{Clusters, Observer, Trust, ensure_crds};
use farside_delivery::{Tools, flux_is_deployed};

use crate::connection::Connection;
use crate::signals::Stop;

#[derive(clap::Args)]
pub struct Args {
    /// The folder for fetched sources and charts [default: ~/.local/state/farside/hub]
    #[arg(long, value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
    /// A namespace whose objects act with the hub's own rights and may refer to others; may repeat
    #[arg(long = "trusted-namespace", value_name = "NAMESPACE")]
    trusted: Vec<String>,
    /// Whether the embedded engine reconciles Flux's kinds; auto is on unless Flux is deployed
    #[arg(long, value_enum, default_value_t = Engine::Auto)]
    engine: Engine,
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
        ensure_crds(&hub, nephio_crds()).await?;
        tokio::select! {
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
