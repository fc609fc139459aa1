//! `farside sandbox`, and a sandbox for the length of one piece of work.

use std::path::PathBuf;

use anyhow::{Context, Result};
use farside_sandbox::{Layout, Link, Options, Role, Sandbox};

use crate::output::print;
use crate::signals::Stop;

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
    /// Give every node an image of your own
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
    /// Cut the power of a site, a node or a replica of the hub, or give it back
    Power(Switch),
    /// Cut or impair a site's link to the hub, or give it back
    Link {
        /// The sandbox's folder
        #[arg(long)]
        dir: PathBuf,
        /// Such as site-1
        name: String,
        /// What it is to be
        state: Link,
    },
    #[command(subcommand, hide = true)]
    Process(Role),
}

#[derive(clap::Args)]
pub struct Switch {
    /// The sandbox's folder
    #[arg(long)]
    dir: PathBuf,
    /// Such as site-1, site-1/node-2 or hub-1
    name: String,
    /// What it is to be
    state: Position,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Position {
    On,
    Off,
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Up { dir, sites, nodes, hubs } => {
            let place = Place { folder: Some(dir), sites, nodes, hubs, stays: true };
            with_sandbox(place, &mut Stop::listen()?, async |layout| print(&how_to_use(layout)))
                .await
        }
        Command::Down { dir } => farside_sandbox::down(&Layout::new(&dir)?).await,
        Command::Load { dir, image, insecure } => {
            let scratch = tempfile::tempdir()?;
            let load = async {
                let archive = match image.is_file() {
                    true => image.clone(),
                    false => {
                        super::image::pull(&image.to_string_lossy(), insecure, scratch.path())
                            .await?
                    }
                };
                farside_sandbox::load(&Layout::new(&dir)?, &archive).await
            };
            let nodes = load.await.with_context(|| format!("cannot load {}", image.display()))?;
            print(&format!(
                "{} is on {}",
                image.display(),
                farside_api::some_of(&nodes, nodes.len())
            ))
        }
        Command::Power(Switch { dir, name, state }) => {
            farside_sandbox::set_power(&Layout::new(&dir)?, &name, state == Position::On).await
        }
        Command::Link { dir, name, state } => {
            farside_sandbox::set_link(&Layout::new(&dir)?, &name, state)
        }
        Command::Process(role) => role.run(),
    }
}

/// A path as a shell must be given it.
pub fn quoted(path: &std::path::Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

pub fn exports(layout: &Layout) -> String {
    format!(
        "export KUBECONFIG={} PATH={}:\"$PATH\"",
        quoted(&layout.kubeconfig("hub")),
        quoted(&layout.bin())
    )
}

pub fn way_to_console(layout: &Layout) -> String {
    format!(
        "Its console, for one browser; hub/log/console.log then has the next address:\n  {}",
        layout.console().unwrap_or_default()
    )
}

pub fn how_to_use(layout: &Layout) -> String {
    format!(
        "To use the sandbox:\n  {}\n{}\nTo stop it:\n  farside sandbox down --dir {}",
        exports(layout),
        way_to_console(layout),
        quoted(layout.root())
    )
}

pub struct Place {
    /// With none, a temporary folder that goes when the sandbox does.
    pub folder: Option<PathBuf>,
    pub sites: u16,
    pub nodes: u16,
    pub hubs: u16,
    /// Leaves the sandbox running if the work succeeds.
    pub stays: bool,
}

/// Runs `work` on a sandbox that is Ready. However that ends, only a sandbox that stays is left.
pub async fn with_sandbox<T>(
    place: Place,
    stop: &mut Stop,
    work: impl AsyncFnOnce(&Layout) -> Result<T>,
) -> Result<T> {
    let executable = std::env::current_exe()?;
    let folder = match &place.folder {
        Some(folder) => folder.clone(),
        None => tempfile::Builder::new().prefix("farside-").tempdir()?.keep(),
    };
    let (layout, mut running) = (Layout::new(&folder)?, None);
    let outcome = stop.unless_asked(async {
        let options = Options {
            folder,
            sites: place.sites,
            nodes: place.nodes,
            hubs: place.hubs,
            executable: executable.clone(),
        };
        running.insert(Sandbox::launch(options).await?).ready(|line| eprintln!("{line}")).await?;
        work(&layout).await
    });
    let outcome = outcome.await;
    match running {
        Some(sandbox) if place.stays && outcome.is_ok() => {
            return sandbox.detach().await.and(outcome);
        }
        Some(sandbox) => sandbox.stop().await?,
        None => {}
    }
    if place.folder.is_none() {
        farside_sandbox::remove(&layout, &executable)?;
    }
    outcome
}
