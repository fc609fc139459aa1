//! `farside sandbox`, and a sandbox for the length of one piece of work.

use std::path::PathBuf;

use anyhow::{Context, Result};
use farside_sandbox::{Layout, Link, Options, Role, Sandbox};

use crate::output::{print, shell_quote};
use crate::signals::ShutdownSignal;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a hub and sites, and return when all are Ready
    Up {
        /// The sandbox's folder; one that was used before resumes
        #[arg(long)]
        dir: PathBuf,
        /// How many sites to run; a hub alone needs no root
        #[arg(long, default_value_t = 1)]
        sites: u16,
        /// How many nodes each site has; three or more make it highly available
        #[arg(long, default_value_t = 1)]
        nodes: u16,
        /// How many replicas the hub has
        #[arg(long, default_value_t = 1)]
        hubs: u16,
    },
    /// Stop every process of a sandbox; its files stay
    Down {
        /// The sandbox's folder
        #[arg(long)]
        dir: PathBuf,
    },
    /// Load a container image onto every node
    Load {
        /// The sandbox's folder
        #[arg(long)]
        dir: PathBuf,
        /// An archive from `docker save` or in OCI's form, or else a name to pull, with the login in Docker's config.json
        #[arg(value_name = "FILE_OR_NAME")]
        image: PathBuf,
        /// Speak plain HTTP to the registry
        #[arg(long)]
        insecure: bool,
    },
    /// Power a site, a node or a replica of the hub off or on
    Power {
        /// The sandbox's folder
        #[arg(long)]
        dir: PathBuf,
        /// Such as site-1, site-1/node-2 or hub-1
        name: String,
        /// The new state
        state: PowerState,
    },
    /// Cut, impair or restore a site's link to the hub
    Link {
        /// The sandbox's folder
        #[arg(long)]
        dir: PathBuf,
        /// Such as site-1
        name: String,
        /// The new state
        state: Link,
    },
    #[command(subcommand, hide = true)]
    Process(Role),
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum PowerState {
    On,
    Off,
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Up { dir, sites, nodes, hubs } => {
            let sandbox = SandboxOptions { folder: Some(dir), sites, nodes, hubs, detach: true };
            let show_hint = async |layout: &Layout| print(&usage_hint(layout));
            with_sandbox(sandbox, &mut ShutdownSignal::listen()?, show_hint).await
        }
        Command::Down { dir } => farside_sandbox::down(&Layout::new(&dir)?).await,
        Command::Load { dir, image, insecure } => {
            let scratch = tempfile::tempdir()?;
            let load = async {
                let name = image.to_string_lossy();
                let archive = match image.is_file() {
                    true => image.clone(),
                    false => super::image::pull(&name, insecure, scratch.path()).await?,
                };
                farside_sandbox::load(&Layout::new(&dir)?, &archive).await
            };
            let nodes = load.await.with_context(|| format!("cannot load {}", image.display()))?;
            let nodes = farside_api::abbreviated_list(&nodes, nodes.len());
            print(&format!("{} is on {nodes}", image.display()))
        }
        Command::Power { dir, name, state } => {
            farside_sandbox::set_power(&Layout::new(&dir)?, &name, state == PowerState::On).await
        }
        Command::Link { dir, name, state } => {
            farside_sandbox::set_link(&Layout::new(&dir)?, &name, state)
        }
        Command::Process(role) => role.run(),
    }
}

pub fn shell_exports(layout: &Layout) -> String {
    let [kubeconfig, bin] = [layout.kubeconfig("hub"), layout.bin()].map(shell_quote);
    format!("export KUBECONFIG={kubeconfig} PATH={bin}:\"$PATH\"")
}

pub fn console_hint(layout: &Layout) -> String {
    let address = layout.console().unwrap_or_default();
    format!(
        "Its console, for one browser; hub/log/console.log then has the next address:\n  {address}"
    )
}

pub fn usage_hint(layout: &Layout) -> String {
    format!(
        "To use the sandbox:\n  {}\n{}\nTo stop it:\n  farside sandbox down --dir {}",
        shell_exports(layout),
        console_hint(layout),
        shell_quote(layout.root())
    )
}

pub struct SandboxOptions {
    /// With none, a temporary folder that goes when the sandbox does.
    pub folder: Option<PathBuf>,
    pub sites: u16,
    pub nodes: u16,
    pub hubs: u16,
    /// Leaves the sandbox running if the work succeeds.
    pub detach: bool,
}

/// Runs `work` on a sandbox that is Ready. However that ends, only a detached sandbox is left.
pub async fn with_sandbox<T>(
    SandboxOptions { folder, sites, nodes, hubs, detach }: SandboxOptions,
    stop: &mut ShutdownSignal,
    work: impl AsyncFnOnce(&Layout) -> Result<T>,
) -> Result<T> {
    let executable = std::env::current_exe()?;
    let is_temporary = folder.is_none();
    let folder = match folder {
        Some(folder) => folder,
        None => tempfile::Builder::new().prefix("farside-").tempdir()?.keep(),
    };
    let layout = Layout::new(&folder)?;
    let mut running = None;
    let outcome = stop.or_interrupt(async {
        let options = Options { folder, sites, nodes, hubs, executable: executable.clone() };
        let sandbox = running.insert(Sandbox::launch(options).await?);
        sandbox.ready(|line| eprintln!("{line}")).await?;
        work(&layout).await
    });
    let outcome = outcome.await;
    match running {
        Some(sandbox) if detach && outcome.is_ok() => {
            return sandbox.detach().await.and(outcome);
        }
        Some(sandbox) => sandbox.stop().await?,
        None => {}
    }
    if is_temporary {
        farside_sandbox::remove(&layout, &executable)?;
    }
    outcome
}
