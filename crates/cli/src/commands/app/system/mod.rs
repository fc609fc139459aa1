//! `farside system`: StarlingX's own commands, with its flags and its columns.

mod tables;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail};
use farside_api::app::AppState;
use farside_apps::ObservedApp;
use farside_manifest::to_yaml;
use serde_json::{Value, json};

use self::tables::{Layout, grid, record};
use super::client::AppClient;
use super::operations::{Operation, ReuseArgs};
use super::overrides::{ChartArgs, ValuesArgs, clear_values, set_enabled};
use super::packages::RemoteArgs;
use super::{SiteArgs, StarlingXHints};
use crate::connection::ClusterArgs;
use crate::output::{print, print_sanitized, warn};

#[derive(clap::Args)]
#[command(mut_arg("site", |site| site.help("The site [default: the hub's own cluster]")))]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    site_args: SiteArgs,
    /// Do not wrap long cells, which is how they are always printed
    #[arg(long = "nowrap", global = true)]
    _nowrap: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the applications
    ApplicationList,
    /// Show one application
    ApplicationShow {
        /// The application's name
        name: String,
        /// A property to show; may repeat
        #[arg(long = "column", value_name = "COLUMN")]
        columns: Vec<String>,
        /// How to print it
        #[arg(long, value_enum, default_value_t = Layout::Table)]
        format: Layout,
    },
    /// Upload a package
    ApplicationUpload {
        /// The package
        tarfile: PathBuf,
        #[command(flatten)]
        identity: StarlingXHints,
        /// Only warns: images reach a site in its Release, or from a registry
        #[arg(short, long)]
        images: bool,
    },
    /// Apply an application
    ApplicationApply {
        /// The application's name
        name: String,
        /// Refused: the modes belong to OpenStack's plugin
        #[arg(short, long)]
        mode: Option<String>,
        /// Only warns: it is about kubectl, which is not used
        #[arg(short = 'f', long)]
        client_side: bool,
    },
    /// Update an application to another version
    ApplicationUpdate {
        /// The new version's package
        tarfile: PathBuf,
        #[command(flatten)]
        identity: StarlingXHints,
        #[command(flatten)]
        reuse: ReuseArgs,
    },
    /// Uninstall an application
    ApplicationRemove(ForceArgs),
    /// Delete an application that is not installed
    ApplicationDelete(ForceArgs),
    /// Stop an apply, an update or a removal
    ApplicationAbort {
        /// The application's name
        name: String,
    },
    /// List an application's charts
    HelmOverrideList {
        /// The application's name
        app: String,
        /// Show whether each is enabled
        #[arg(short, long)]
        long: bool,
    },
    /// Show a chart's overrides
    HelmOverrideShow(ChartArgs),
    /// Store a chart's user overrides
    HelmOverrideUpdate {
        #[command(flatten)]
        chart: ChartArgs,
        #[command(flatten)]
        values: ValuesArgs,
        /// Add to those that are stored
        #[arg(long, conflicts_with = "reset_values")]
        reuse_values: bool,
        /// Replace those that are stored, as is the default
        #[arg(long)]
        reset_values: bool,
        /// Apply it, if it declares the trigger on-demand-reapply
        #[arg(long, conflicts_with = "reapply_all")]
        reapply: bool,
        /// Apply every application that declares that trigger
        #[arg(long)]
        reapply_all: bool,
    },
    /// Drop a chart's user overrides
    HelmOverrideDelete(ChartArgs),
    /// Turn a chart on or off
    HelmChartAttributeModify {
        #[command(flatten)]
        chart: ChartArgs,
        /// Whether the chart is installed
        #[arg(long, value_name = "true|false", required = true, action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
        enabled: bool,
    },
}

#[derive(clap::Args)]
struct ForceArgs {
    /// The application's name
    name: String,
    /// Proceed even if its metadata forbids that, or something fails
    #[arg(short, long)]
    force: bool,
}

/// As Python prints it.
fn python_bool(holds: bool) -> &'static str {
    if holds { "True" } else { "False" }
}

fn yaml_or_none(values: &Value) -> Result<String> {
    Ok(if *values == json!({}) { "None".into() } else { to_yaml(values)? })
}

async fn properties(apps: &AppClient, app: &ObservedApp) -> Result<Vec<(&'static str, String)>> {
    let contents = apps.get_package(app.package()).await.ok().map(|package| package.contents);
    let (name, file) = contents.map(|found| (found.manifest_name, found.manifest_file)).unzip();
    let created = app.object.metadata.creation_timestamp.as_ref().map(|time| time.0);
    let updated = app.status.history.first().map(|past| past.finished_at);
    let time =
        |time: Option<jiff::Timestamp>| time.map(|time| time.strftime("%FT%T+00:00").to_string());
    let is_active = app.status.state.is_installed() && app.status.revision.is_some();
    let found = [
        ("active", Some(python_bool(is_active).into())),
        ("app_version", app.status.version.clone()),
        ("created_at", time(created)),
        ("manifest_file", file),
        ("manifest_name", name),
        ("name", Some(app.application().into())),
        ("progress", Some(apps.progress().await?(app))),
        ("status", Some(app.status.state.to_string())),
        ("updated_at", time(updated)),
    ];
    Ok(found.map(|(key, value)| (key, value.unwrap_or_else(|| "None".into()))).into())
}

pub async fn run(args: Args, connection: &ClusterArgs) -> Result<()> {
    let apps = &AppClient {
        hub_only_by_default: true,
        ..AppClient::open(connection, args.site_args.site).await?
    };
    let load = async |tarfile: PathBuf, hints: StarlingXHints| {
        apps.load_package(&tarfile, hints.identity.hints(), &RemoteArgs::default()).await
    };
    let app = match args.command {
        Command::ApplicationList => {
            let keys =
                ["name", "app_version", "manifest_name", "manifest_file", "status", "progress"];
            let header =
                ["application", "version", "manifest name", "manifest file", "status", "progress"];
            let mut rows = Vec::new();
            for app in apps.list().await? {
                let found = BTreeMap::from_iter(properties(apps, &app).await?);
                rows.push(keys.map(|key| found[key].clone()).into());
            }
            return print(&grid(&header, &rows));
        }
        Command::ApplicationShow { name, columns, format } => {
            let mut found = properties(apps, &apps.find(&name).await?).await?;
            let keys = Vec::from_iter(found.iter().map(|(key, _)| *key));
            if let Some(unknown) = columns.iter().find(|column| !keys.contains(&column.as_str())) {
                bail!("there is no column {unknown}; there are {}", keys.join(", "));
            }
            found.retain(|(key, _)| columns.is_empty() || columns.contains(&key.to_string()));
            return print(&record(&found, format)?);
        }
        Command::ApplicationUpload { tarfile, identity, images } => {
            if images {
                warn("--images stores nothing; put images in the site's Release, or in a registry");
            }
            apps.upload(&load(tarfile, identity).await?, Default::default()).await?
        }
        Command::ApplicationApply { mode: Some(mode), .. } => {
            bail!(
                "--mode {mode} belongs to OpenStack's plugin, which is not run; turn charts on and off with helm-chart-attribute-modify"
            )
        }
        Command::ApplicationApply { name, client_side, .. } => {
            if client_side {
                warn("--client-side changes nothing, as kubectl is not used");
            }
            apps.start(&name, Operation::Apply).await?
        }
        Command::ApplicationUpdate { tarfile, identity, reuse } => {
            apps.update(&load(tarfile, identity).await?, reuse).await?
        }
        Command::ApplicationRemove(ForceArgs { name, force }) => {
            apps.start(&name, Operation::Remove { force }).await?
        }
        Command::ApplicationDelete(ForceArgs { name, force }) => {
            return apps.delete(&name, force).await;
        }
        Command::ApplicationAbort { name } => {
            return print_sanitized(&apps.start(&name, Operation::Abort).await?.summary());
        }
        Command::HelmOverrideList { app, long } => return list_charts(apps, &app, long).await,
        Command::HelmOverrideShow(chart) => {
            let charts = apps.charts(&chart.app).await?;
            let (release, setting) = charts.one(&chart)?;
            let found = [
                ("attributes", format!("enabled: {}", setting.enabled)),
                ("combined_overrides", yaml_or_none(&setting.combined())?),
                ("name", release.name.clone()),
                ("namespace", release.namespace.clone()),
                ("system_overrides", yaml_or_none(&setting.system)?),
                ("user_overrides", yaml_or_none(&setting.user)?),
            ];
            return print(&record(&found, Layout::Table)?);
        }
        Command::HelmOverrideUpdate {
            chart, values, reuse_values, reapply, reapply_all, ..
        } => {
            let (app, stored) = apps.edit(&chart, values.edit(!reuse_values)?).await?;
            let found = [
                ("name", stored.name),
                ("namespace", stored.namespace),
                ("user_overrides", yaml_or_none(&stored.values)?),
            ];
            print(&record(&found, Layout::Table)?)?;
            return match (reapply, reapply_all) {
                (true, _) => apply_on_demand(apps, vec![app]).await,
                (_, true) => apply_on_demand(apps, apps.list().await?).await,
                _ => Ok(()),
            };
        }
        Command::HelmOverrideDelete(chart) => {
            let (_, stored) = apps.edit(&chart, clear_values).await?;
            let overrides = format!("{}:{}", stored.name, stored.namespace);
            return print(&format!(
                "Deleted chart overrides {overrides} for application {}",
                chart.app
            ));
        }
        Command::HelmChartAttributeModify { chart, enabled } => {
            let (_, stored) = apps.edit(&chart, set_enabled(enabled)).await?;
            let found = [
                ("attributes", format!("{{'enabled': {}}}", python_bool(enabled))),
                ("name", stored.name),
                ("namespace", stored.namespace),
            ];
            return print(&record(&found, Layout::Table)?);
        }
    };
    print(&record(&properties(apps, &app).await?, Layout::Table)?)?;
    print(&format!(
        "'system application-list' and 'system application-show {}' show its progress.",
        app.application()
    ))
}

async fn list_charts(apps: &AppClient, app: &str, long: bool) -> Result<()> {
    let charts = apps.charts(app).await?;
    let mut by_name = BTreeMap::<_, [Vec<String>; 2]>::new();
    for (release, setting) in charts.all() {
        let [namespaces, switches] = by_name.entry(release.name.clone()).or_default();
        namespaces.push(format!("'{}'", release.namespace));
        switches.push(python_bool(setting.enabled).into());
    }
    let width = if long { 3 } else { 2 };
    let row = |(name, lists): (String, [Vec<String>; 2])| {
        let lists = lists.map(|list| format!("[{}]", list.join(", ")));
        [name].into_iter().chain(lists).take(width).collect()
    };
    let header = ["chart name", "overrides namespaces", "chart enabled"];
    print(&grid(&header[..width], &Vec::from_iter(by_name.into_iter().map(row))))
}

async fn apply_on_demand(apps: &AppClient, candidates: Vec<ObservedApp>) -> Result<()> {
    for app in candidates {
        if app.status.state == AppState::Applied
            && apps.get_package(app.package()).await?.contents.rules.reapplies_on_demand
        {
            print_sanitized(&apps.start_on(&app, Operation::Apply).await?.summary())?;
        } else {
            let name = app.application();
            warn(format!(
                "{name} is not applied again: it must be applied, and declare the trigger on-demand-reapply"
            ));
        }
    }
    Ok(())
}
