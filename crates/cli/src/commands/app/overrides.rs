//! `farside app override`. What it stores takes effect at the next apply or update.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use farside_apps::ObservedApp;
use farside_apps::overrides::{Setting, StoredChart};
use farside_apps::package::{Package, Release};
use farside_apps::revision::{Revision, stored_overrides};
use farside_cluster::{ClusterError, ClusterReader, Observer};
use farside_manifest::{Integers, SetMode, merge_values, parse_documents, set_values};
use serde_json::{Value, json};

use super::client::AppClient;
use crate::output::{OutputArgs, cells, print, table};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List an application's charts, and which are enabled
    List(super::ShowArgs),
    /// Show each of a chart's values, and the layer that set it
    Show {
        #[command(flatten)]
        chart: ChartArgs,
        /// Do not mask passwords and the like
        #[arg(long)]
        show_secrets: bool,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Add to the values that are stored for a chart
    Set {
        #[command(flatten)]
        chart: ChartArgs,
        #[command(flatten)]
        values: ValuesArgs,
        /// Drop those that are stored first
        #[arg(long)]
        reset_values: bool,
    },
    /// Drop the values that are stored for a chart
    Delete(ChartArgs),
    /// Turn a chart on
    Enable(ChartArgs),
    /// Turn a chart off
    Disable(ChartArgs),
}

#[derive(clap::Args)]
pub(super) struct ChartArgs {
    /// The application
    #[arg(value_name = "APP")]
    pub app: String,
    /// The chart, or its release
    #[arg(value_name = "CHART")]
    pub chart: String,
    /// Its namespace at the site, where the name alone is not enough
    #[arg(value_name = "NAMESPACE")]
    pub chart_namespace: Option<String>,
}

#[derive(clap::Args)]
pub(super) struct ValuesArgs {
    /// A YAML file of values; may repeat, and a later one wins
    #[arg(short = 'f', long = "values", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Values as Helm takes them, such as a.b=1,c={x,y}; may repeat
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The same, with every value a string
    #[arg(long, value_name = "KEY=VALUE")]
    set_string: Vec<String>,
}

impl ValuesArgs {
    /// The edit that lays these over a chart's stored values, or in their place.
    pub fn edit(&self, resets: bool) -> Result<impl Fn(&mut StoredChart) -> Result<()>> {
        let mut layers = Vec::new();
        for file in &self.files {
            let mut read = || {
                let text = if file.as_os_str() == "-" {
                    std::io::read_to_string(std::io::stdin())?.into()
                } else {
                    std::fs::read(file)?
                };
                layers.extend(parse_documents(&text)?);
                ensure!(layers.iter().all(Value::is_object), "it must hold a map of values");
                Ok(())
            };
            read().with_context(|| file.display().to_string())?;
        }
        Ok(move |chart: &mut StoredChart| {
            if resets {
                chart.values = json!({});
            }
            for layer in &layers {
                merge_values(&mut chart.values, layer.clone());
                Integers::all(layer).paths().for_each(|path| _ = chart.integers.remove(path));
            }
            let typed = ("--set", &self.set, SetMode::Typed);
            for (flag, texts, mode) in [typed, ("--set-string", &self.set_string, SetMode::Text)] {
                for (index, text) in texts.iter().enumerate() {
                    let mut alone = json!({});
                    for values in [&mut chart.values, &mut alone] {
                        set_values(values, text, mode)
                            .with_context(|| format!("{flag} number {}", index + 1))?;
                    }
                    chart.integers.extend(Integers::all(&alone).paths().map(String::from));
                }
            }
            Ok(())
        })
    }
}

pub(super) fn set_enabled(is_on: bool) -> impl Fn(&mut StoredChart) -> Result<()> {
    move |chart| {
        chart.enabled = Some(is_on);
        Ok(())
    }
}

pub(super) fn clear_values(chart: &mut StoredChart) -> Result<()> {
    chart.values = json!({});
    Ok(())
}

/// An App's charts, as the next apply would have them.
pub(super) struct AppCharts {
    package: std::sync::Arc<Package>,
    revision: Revision,
}

impl AppCharts {
    pub fn all(&self) -> impl Iterator<Item = (&Release, &Setting)> {
        self.package.releases.iter().zip(&self.revision.settings)
    }

    pub fn one(&self, chart: &ChartArgs) -> Result<(&Release, &Setting)> {
        let at = self.package.release(&chart.chart, chart.chart_namespace.as_deref())?;
        Ok((&self.package.releases[at], &self.revision.settings[at]))
    }
}

impl AppClient {
    pub async fn charts(&self, name: &str) -> Result<AppCharts> {
        let app = self.find(name).await?;
        let package =
            self.download_package(app.package()).await?.package.with_placement(&app.spec)?;
        let clusters = self.hub.clusters_as_caller(&self.hub.namespace).await;
        let observer = Observer::default();
        let spec = farside_api::app::AppSpec { restore: None, ..app.spec.clone() };
        let live = ClusterReader::hub(&clusters, &observer);
        let revision =
            Revision::compose(&live, &app.object, &spec, app.package(), &package).await?;
        Ok(AppCharts { package, revision })
    }

    /// Returns the App, its release, and what is now stored for that.
    pub async fn edit(
        &self,
        chart: &ChartArgs,
        change: impl Fn(&mut StoredChart) -> Result<()>,
    ) -> Result<(ObservedApp, StoredChart)> {
        let app = self.find(&chart.app).await?;
        // They would be stored for the version that is on its way out.
        let operation = app.status.operation.as_ref();
        let is_progressing = operation.is_some_and(|operation| operation.package != app.package());
        ensure!(!is_progressing, "{}; wait for that to end", app.summary());
        let package =
            self.download_package(app.package()).await?.package.with_placement(&app.spec)?;
        let release =
            &package.releases[package.release(&chart.chart, chart.chart_namespace.as_deref())?];
        loop {
            let (mut stored, secret) =
                stored_overrides(self.cluster(), &app.object, &app.spec, app.package(), &package)
                    .await?;
            let changed = stored.change(release, &change)?;
            match stored.save(self.cluster(), &app.object, secret.as_ref()).await {
                Err(error) if error.downcast_ref().is_some_and(ClusterError::is_conflict) => {}
                saved => return saved.map(|()| (app, changed)),
            }
        }
    }
}

impl Command {
    pub async fn run(self, apps: &AppClient) -> Result<()> {
        let (app, _) = match self {
            Self::List(args) => {
                let charts = apps.charts(&args.name).await?;
                let has_values = |setting: &Setting| setting.user != json!({});
                let data = charts.all().map(|(release, setting)| {
                    json!({"name": release.name, "namespace": release.namespace, "enabled": setting.enabled, "overridden": has_values(setting)})
                });
                let rows = charts.all().map(|(release, setting)| {
                    cells([
                        &release.name,
                        &release.namespace,
                        &setting.enabled,
                        &has_values(setting),
                    ])
                });
                let header = ["CHART", "NAMESPACE", "ENABLED", "OVERRIDDEN"];
                return args.output.print(&data.collect::<Value>(), || table(header, rows));
            }
            Self::Show { chart, show_secrets, output } => {
                let charts = apps.charts(&chart.app).await?;
                let (release, setting) = charts.one(&chart)?;
                let masked = (!show_secrets).then_some(&charts.revision.confidential[..]);
                let origins = setting.origins(release, masked)?;
                let rows = origins.iter().map(|origin| {
                    cells([
                        &format!("{:?}", origin.layer).to_lowercase(),
                        &origin.path,
                        &origin.value,
                    ])
                });
                return output.print(&origins, || table(["LAYER", "PATH", "VALUE"], rows));
            }
            Self::Set { chart, values, reset_values } => {
                let is_empty = values.files.is_empty()
                    && values.set.is_empty()
                    && values.set_string.is_empty();
                ensure!(!is_empty, "give --set, --set-string or --values");
                apps.edit(&chart, values.edit(reset_values)?).await?
            }
            Self::Delete(chart) => apps.edit(&chart, clear_values).await?,
            Self::Enable(chart) => apps.edit(&chart, set_enabled(true)).await?,
            Self::Disable(chart) => apps.edit(&chart, set_enabled(false)).await?,
        };
        let apply = apps.hub.command(format_args!("app apply {}", app.object.name()));
        print(&format!("Stored. {apply} puts it into effect"))
    }
}
