//! `farside app`.

mod air_gap;
mod client;
mod diff;
mod migrate;
mod offline;
mod operations;
mod overrides;
mod packages;
mod show;
pub mod system;

use std::path::PathBuf;

use anyhow::Result;
use farside_api::GoDuration;
use farside_api::app::Form;
use farside_apps::package::Hints;

use self::client::Apps;
pub use self::diff::describe_fields;
use self::operations::{Change, Placement, Reuse};
use self::packages::Origin;
use crate::connection::Connection;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    place: Place,
}

const SITE_VARIABLE: &str = "FARSIDE_SITE";

#[derive(clap::Args)]
struct Place {
    /// The site [default: the hub's own cluster, or the one site that has the application]
    #[arg(long, global = true, env = SITE_VARIABLE)]
    site: Option<String>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Start a package in a new folder
    Init(offline::Init),
    /// Pack a folder as a tarball, with its charts packed and its checksums
    Build(offline::Build),
    /// Show the releases that a package makes; it needs no cluster
    Plan(offline::Plan),
    /// Write an Armada package out in Flux form
    Convert(offline::Convert),
    /// Store a package on the hub, and make an App of it
    Upload {
        /// A package or a chart: a tarball, a folder, an HTTP or HTTPS address, or oci://HOST/PATH/CHART
        package: PathBuf,
        #[command(flatten)]
        identity: Identity,
        #[command(flatten)]
        origin: Origin,
        /// Store it, and make no App
        #[arg(long, conflicts_with_all = ["Placement", "wait"])]
        package_only: bool,
        #[command(flatten)]
        placement: Placement,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Install an application, or apply it again with the overrides that are stored
    Apply(Target),
    /// Move an application to another version; a failure brings the old one back
    Update {
        /// As for upload, or apppackage/NAME
        package: PathBuf,
        #[command(flatten)]
        origin: Origin,
        #[command(flatten)]
        identity: Identity,
        #[command(flatten)]
        reuse: Reuse,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Go back to an earlier revision, with the overrides that it had
    Rollback {
        #[command(flatten)]
        target: Target,
        /// The revision [default: the last good one before this]
        #[arg(long, value_name = "REVISION")]
        to: Option<u32>,
    },
    /// Uninstall an application, and keep its package and overrides
    Remove {
        #[command(flatten)]
        target: Target,
        /// Go on though that is forbidden, others need it, or a release cannot be uninstalled
        #[arg(long)]
        force: bool,
    },
    /// Delete an App that is not installed, and the packages that only it used
    Delete {
        /// The application's name, its App's, or apppackage/NAME
        name: String,
        /// Go on though its metadata forbids that
        #[arg(long)]
        force: bool,
    },
    /// Stop an apply, an update or a removal
    Abort(Target),
    /// List the applications
    List {
        /// Look in every namespace
        #[arg(short = 'A', long)]
        all_namespaces: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Show one application, with each of its charts
    Show(Shown),
    /// List an application's recent operations
    History(Shown),
    /// Show what an apply, or an update to a package, would change at the site
    Diff(diff::Args),
    /// Work with the values and switches of an application's charts
    #[command(subcommand)]
    Override(overrides::Command),
    /// Write a package and the images that the hub holds for it as one file
    Export {
        /// The application's name, its App's, or apppackage/NAME
        name: String,
        /// The file to write
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Store what `app export` wrote, with no other network
    Import {
        /// That file
        file: PathBuf,
    },
    /// Move a site's Armada applications to their Flux versions
    Migrate(migrate::Args),
}

impl Command {
    /// Why `--site` changes nothing, for the commands that have no site.
    fn siteless(&self) -> Option<&'static str> {
        match self {
            Self::Plan(_) => Some("a plan asks no cluster; give the site's facts with --facts"),
            Self::Init(_) | Self::Build(_) | Self::Convert(_) => Some("this only writes files"),
            Self::Import { .. } | Self::Upload { package_only: true, .. } => {
                Some("this stores a package for every site, and makes no App")
            }
            _ => None,
        }
    }
}

#[derive(clap::Args)]
struct Target {
    /// The application's name, or its App's
    name: String,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(clap::Args)]
struct Shown {
    /// The application's name, or its App's
    name: String,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
struct Waiting {
    /// Show its progress until it ends, and exit 1 if it fails
    #[arg(long)]
    wait: bool,
    /// When to stop waiting
    #[arg(long, default_value = "3h", requires = "wait")]
    timeout: GoDuration,
}

/// What fills the gaps in a package.
#[derive(clap::Args)]
struct Identity {
    /// The application's name, if metadata.yaml has none
    #[arg(long, value_name = "NAME")]
    app_name: Option<String>,
    /// Its version, if metadata.yaml has none
    #[arg(short = 'v', long, value_name = "VERSION")]
    app_version: Option<String>,
    /// The form to read, if the package holds both [default: flux]
    #[arg(long = "format", id = "form", value_name = "flux|armada", value_parser = form)]
    form: Option<Form>,
}

/// The same, where `-n` is the application's name, as it is in StarlingX.
#[derive(clap::Args)]
#[command(mut_arg("app_name", |name| name.short('n')))]
struct ShortIdentity {
    #[command(flatten)]
    identity: Identity,
    /// The namespace on the hub [default: the context's]
    #[arg(long)]
    namespace: Option<String>,
}

fn form(text: &str) -> Result<Form, &'static str> {
    let form = serde_json::from_value(text.into()).ok().filter(|form: &Form| !form.is_plain());
    form.ok_or("it must be flux or armada")
}

impl Identity {
    fn hints(&self) -> Hints {
        Hints { name: self.app_name.clone(), version: self.app_version.clone(), form: self.form }
    }
}

fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| eprintln!("warning: {}", crate::output::printable(warning)));
}

pub async fn run(Args { command, place }: Args, connection: &Connection) -> Result<()> {
    // The variable is set for a whole shell, and not for this command.
    if let Some(why) = command.siteless()
        && place.site != std::env::var(SITE_VARIABLE).ok()
    {
        warn(&[format!("--site has no effect, as {why}")]);
    }
    let open = async || Apps::open(connection, place.site.clone()).await;
    let (change, Target { name, waiting }) = match command {
        Command::Init(args) => return args.run(),
        Command::Build(args) => return args.run(),
        Command::Plan(args) => return args.run().await,
        Command::Convert(args) => return args.run().await,
        Command::List { all_namespaces, output } => {
            let mut apps = open().await?;
            if all_namespaces {
                apps.hub.namespace.clear();
            }
            return show::list(&apps, &output).await;
        }
        Command::Show(args) => return show::one(&open().await?, &args).await,
        Command::History(args) => return show::history(&open().await?, &args).await,
        Command::Diff(args) => return args.run(&open().await?).await,
        Command::Override(command) => return command.run(&open().await?).await,
        Command::Migrate(args) => return args.run(&open().await?).await,
        Command::Delete { name, force } => return open().await?.delete(&name, force).await,
        Command::Export { name, out } => return open().await?.export(&name, &out).await,
        Command::Import { file } => return open().await?.import(&file).await,
        Command::Upload { package, identity, origin, package_only, placement, waiting } => {
            let apps = open().await?;
            let source = apps.source(&package, identity.hints(), &origin).await?;
            if package_only {
                let (package, _) = apps.store(&source).await?;
                return crate::output::print(&format!("{} is stored", package.object.reference()));
            }
            return apps.report(&apps.upload(&source, placement).await?, &waiting).await;
        }
        Command::Update { package, identity, origin, reuse, waiting } => {
            let apps = open().await?;
            let source = apps.source(&package, identity.hints(), &origin).await?;
            return apps.report(&apps.update(&source, reuse).await?, &waiting).await;
        }
        Command::Apply(target) => (Change::Apply, target),
        Command::Abort(target) => (Change::Abort, target),
        Command::Rollback { target, to } => (Change::Rollback(to), target),
        Command::Remove { target, force } => (Change::Remove { force }, target),
    };
    let (apps, aborts) = (open().await?, matches!(change, Change::Abort));
    let app = apps.change(&apps.find(&name).await?, change).await?;
    if aborts && waiting.wait {
        return crate::output::print(&apps.follow(&app, waiting.timeout).await?.summary());
    }
    apps.report(&app, &waiting).await
}
