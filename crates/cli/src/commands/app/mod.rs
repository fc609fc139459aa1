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
use farside_api::app::PackageFormat;
use farside_apps::package::PackageDefaults;

use self::client::AppClient;
pub use self::diff::describe_fields;
use self::operations::{Operation, Placement, ReuseArgs};
use self::packages::RemoteArgs;
use crate::connection::ClusterArgs;
use crate::output::{OutputArgs, print, print_sanitized, warn};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    site_args: SiteArgs,
}

const SITE_VARIABLE: &str = "FARSIDE_SITE";

#[derive(clap::Args)]
struct SiteArgs {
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
        identity: PackageHints,
        #[command(flatten)]
        origin: RemoteArgs,
        /// Store it, and make no App
        #[arg(long, conflicts_with_all = ["Placement", "wait"])]
        package_only: bool,
        #[command(flatten)]
        placement: Placement,
        #[command(flatten)]
        waiting: WaitArgs,
    },
    /// Install an application, or apply it again with the overrides that are stored
    Apply(OperationArgs),
    /// Move an application to another version; a failure brings the old one back
    Update {
        /// As for upload, or apppackage/NAME
        package: PathBuf,
        #[command(flatten)]
        origin: RemoteArgs,
        #[command(flatten)]
        identity: PackageHints,
        #[command(flatten)]
        reuse: ReuseArgs,
        #[command(flatten)]
        waiting: WaitArgs,
    },
    /// Go back to an earlier revision, with the overrides that it had
    Rollback {
        #[command(flatten)]
        target: OperationArgs,
        /// The revision [default: the last good one before this]
        #[arg(long, value_name = "REVISION")]
        to: Option<u32>,
    },
    /// Uninstall an application, and keep its package and overrides
    Remove {
        #[command(flatten)]
        target: OperationArgs,
        /// Proceed even if that is forbidden, others need it, or a release cannot be uninstalled
        #[arg(long)]
        force: bool,
    },
    /// Delete an App that is not installed, and the packages that only it used
    Delete {
        /// The application's name, its App's, or apppackage/NAME
        name: String,
        /// Proceed even if its metadata forbids that
        #[arg(long)]
        force: bool,
    },
    /// Stop an apply, an update or a removal
    Abort(OperationArgs),
    /// List the applications
    List {
        /// Look in every namespace
        #[arg(short = 'A', long)]
        all_namespaces: bool,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Show one application, with each of its charts
    Show(ShowArgs),
    /// List an application's recent operations
    History(ShowArgs),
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
    fn why_site_is_ignored(&self) -> Option<&'static str> {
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
struct OperationArgs {
    /// The application's name, or its App's
    name: String,
    #[command(flatten)]
    waiting: WaitArgs,
}

#[derive(clap::Args)]
struct ShowArgs {
    /// The application's name, or its App's
    name: String,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(clap::Args)]
struct WaitArgs {
    /// Show its progress until it ends, and exit 1 if it fails
    #[arg(long)]
    wait: bool,
    /// When to stop waiting
    #[arg(long, default_value = "3h", requires = "wait")]
    timeout: GoDuration,
}

/// What a package's metadata may lack.
#[derive(clap::Args)]
struct PackageHints {
    /// The application's name, if metadata.yaml has none
    #[arg(long, value_name = "NAME")]
    app_name: Option<String>,
    /// Its version, if metadata.yaml has none
    #[arg(short = 'v', long, value_name = "VERSION")]
    app_version: Option<String>,
    /// The form to read, if the package holds both [default: flux]
    #[arg(long = "format", id = "form", value_name = "flux|armada", value_parser = form)]
    form: Option<PackageFormat>,
}

/// The same, where `-n` is the application's name, as it is in StarlingX.
#[derive(clap::Args)]
#[command(mut_arg("app_name", |name| name.short('n')))]
struct StarlingXHints {
    #[command(flatten)]
    identity: PackageHints,
    /// The namespace on the hub [default: the context's]
    #[arg(long)]
    namespace: Option<String>,
}

fn form(text: &str) -> Result<PackageFormat, &'static str> {
    let form = serde_json::from_value::<PackageFormat>(text.into()).ok();
    form.filter(|form| !form.is_plain()).ok_or("it must be flux or armada")
}

impl PackageHints {
    fn hints(&self) -> PackageDefaults {
        let Self { app_name, app_version, form } = self;
        PackageDefaults { name: app_name.clone(), version: app_version.clone(), form: *form }
    }
}

pub async fn run(Args { command, site_args }: Args, connection: &ClusterArgs) -> Result<()> {
    // The variable is set for a whole shell, and not for this command.
    if let Some(why) = command.why_site_is_ignored()
        && site_args.site != std::env::var(SITE_VARIABLE).ok()
    {
        warn(format!("--site has no effect, as {why}"));
    }
    let open = async || AppClient::open(connection, site_args.site.clone()).await;
    let (change, OperationArgs { name, waiting }) = match command {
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
            let source = apps.load_package(&package, identity.hints(), &origin).await?;
            if package_only {
                let (package, _) = apps.store_package(&source).await?;
                return print(&format!("{} is stored", package.object.object_ref()));
            }
            return apps.report(&apps.upload(&source, placement).await?, &waiting).await;
        }
        Command::Update { package, identity, origin, reuse, waiting } => {
            let apps = open().await?;
            let source = apps.load_package(&package, identity.hints(), &origin).await?;
            return apps.report(&apps.update(&source, reuse).await?, &waiting).await;
        }
        Command::Apply(target) => (Operation::Apply, target),
        Command::Abort(target) => (Operation::Abort, target),
        Command::Rollback { target, to } => (Operation::Rollback(to), target),
        Command::Remove { target, force } => (Operation::Remove { force }, target),
    };
    let apps = open().await?;
    let aborts = matches!(change, Operation::Abort);
    let app = apps.start(&name, change).await?;
    if aborts && waiting.wait {
        return print_sanitized(&apps.follow(&app, waiting.timeout).await?.summary());
    }
    apps.report(&app, &waiting).await
}
