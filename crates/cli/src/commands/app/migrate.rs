//! `farside app migrate`: a site's Armada applications become their Flux versions, one at a time.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use farside_api::app::{AppState, PackageFormat};
use farside_api::{GoDuration, kinds};
use farside_apps::migration::{MigrationStep, newest_flux_package, plan_step};
use farside_apps::package::{PackageDefaults, convert};
use farside_apps::{ObservedApp, StoredPackage, names};
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

use super::client::AppClient;
use super::operations::ReuseArgs;
use super::packages::{LoadedPackage, RemoteArgs};
use super::{WaitArgs, diff};
use crate::output::{print, print_sanitized, warn};

/// A change of form loses nothing of the user's.
const KEEP_ALL: ReuseArgs =
    ReuseArgs { reuse_user_overrides: Some(true), reuse_attributes: Some(true) };

#[derive(clap::Args)]
pub(super) struct Args {
    /// Flux packages to move to [default: for each application, the newest on the hub]
    packages: Vec<PathBuf>,
    /// Convert an application that has no Flux package
    #[arg(long)]
    convert: bool,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Once all have moved, refuse Armada packages for the site from then on
    #[arg(long)]
    complete: bool,
    /// When to stop waiting for one application
    #[arg(long, default_value = "3h")]
    timeout: GoDuration,
}

impl Args {
    pub async fn run(self, apps: &AppClient) -> Result<()> {
        let site_name = apps.site.as_deref().unwrap_or("the hub's own cluster");
        let mut given = Vec::new();
        let mut moves = Vec::new();
        let mut owners = None;
        if let Some(name) = &apps.site {
            let site = apps.hub.get(kinds::SITE, name).await?;
            let site = site.with_context(|| format!("there is no Site {name}"))?;
            owners = Some(vec![site.owner_reference()]);
        }
        for path in &self.packages {
            let hints =
                PackageDefaults { form: Some(PackageFormat::Flux), ..PackageDefaults::default() };
            given.push(apps.load_package(path, hints, &RemoteArgs::default()).await?);
        }
        for app in apps.list().await?.into_iter().filter(|app| app.spec.site == apps.site) {
            let form = match app.status.state {
                AppState::UploadFailed => None,
                _ => Some(apps.get_package(app.package()).await?.contents.format),
            };
            if let Some(step) = plan_step(&app, form)? {
                let is_for_app = |source: &LoadedPackage| source.application() == app.application();
                let index = given.iter().position(is_for_app);
                let source = match index {
                    Some(index) => given.remove(index),
                    None => self.flux_package(apps, &app).await?,
                };
                moves.push((app, source, step));
            }
        }
        if let Some(unused) = given.first() {
            let application = unused.application();
            bail!("{site_name} has no Armada application {application}; leave its package out");
        }
        for (app, source, step) in &moves {
            let new = &source.package.contents.version;
            print(&format!("{}: Armada {} to Flux {new}", app.application(), app.version()))?;
            match step {
                MigrationStep::Update if self.dry_run => {
                    print_sanitized(&diff::describe(&apps.diff(app, source, KEEP_ALL).await?))?
                }
                MigrationStep::Update => {
                    let waiting = WaitArgs { wait: true, timeout: self.timeout };
                    apps.report(&apps.update(source, KEEP_ALL).await?, &waiting).await?
                }
                MigrationStep::ReplacePackage if self.dry_run => {}
                MigrationStep::ReplacePackage => {
                    let spec = json!({"package": apps.store_package(source).await?.0.object.name(), "reuseUserOverrides": true, "reuseAttributes": true});
                    apps.patch_and_wait(&app.object.object_ref(), spec).await?;
                }
            }
        }
        match (self.dry_run, self.complete) {
            (true, _) => print(&format!(
                "A dry run, which changed nothing; applications to move at {site_name}: {}",
                moves.len()
            )),
            (_, false) => print(&format!(
                "No Armada application is left at {site_name}. `farside app rollback` can go back until you run this with --complete"
            )),
            (_, true) => {
                let name = names::migration(&apps.hub.namespace, apps.site.as_deref());
                let mut record = ConfigMap { metadata: name.metadata(), ..Default::default() };
                record.metadata.owner_references = owners;
                record.data = Some([("version".into(), "1".into())].into());
                apps.cluster().apply("farside", &record).await?;
                print(&format!(
                    "The migration is complete: {site_name} takes no more Armada packages"
                ))
            }
        }
    }

    async fn flux_package(&self, apps: &AppClient, app: &ObservedApp) -> Result<LoadedPackage> {
        let packages = apps.hub.list(kinds::APP_PACKAGE).await?.into_iter();
        let packages = packages.filter_map(|found| StoredPackage::from_object(found.into()).ok());
        if let Some(newest) = newest_flux_package(app, packages.collect()) {
            return apps.download_package(newest.object.name()).await;
        }
        ensure!(
            self.convert,
            "{} has no Flux version on the hub; name its package, or give --convert",
            app.application()
        );
        let version = Some(app.version().into());
        let hints = PackageDefaults { name: Some(app.application().into()), version, form: None };
        let converted = convert(&apps.download_package(app.package()).await?.files, &hints, None)?;
        converted.notes.iter().for_each(warn);
        LoadedPackage::from_files(converted.files, &PackageDefaults::default())
    }
}
