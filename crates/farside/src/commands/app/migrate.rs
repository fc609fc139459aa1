//! `farside app migrate`: a site's Armada applications become their Flux versions, one at a time.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use farside_api::app::{AppState, Form};
use farside_api::{GoDuration, kinds};
use farside_apps::package::{Hints, convert};
use farside_apps::{Shelved, names, versions};
use serde_json::json;

use super::client::{App, Apps};
use super::operations::Reuse;
use super::packages::{Origin, Source};
use super::{Waiting, diff, warn};
use crate::output::{print, printable};

/// A change of form loses nothing of the user's.
const KEEP_ALL: Reuse = Reuse { reuse_user_overrides: Some(true), reuse_attributes: Some(true) };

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
    pub async fn run(self, apps: &Apps) -> Result<()> {
        let (place, mut given, mut moves) =
            (apps.site.as_deref().unwrap_or("the hub's own cluster"), Vec::new(), Vec::new());
        let site = match &apps.site {
            Some(site) => Some(
                apps.cluster()
                    .get(&apps.name(kinds::SITE, site))
                    .await?
                    .with_context(|| format!("there is no Site {site}"))?,
            ),
            None => None,
        };
        for path in &self.packages {
            given.push(
                apps.source(
                    path,
                    Hints { form: Some(Form::Flux), ..Hints::default() },
                    &Origin::default(),
                )
                .await?,
            );
        }
        for app in apps.list().await?.into_iter().filter(|app| app.spec.site == apps.site) {
            let is_at_rest = matches!(app.status.state, AppState::Applied | AppState::Uploaded);
            let is_armada = app.status.state != AppState::UploadFailed
                && apps.shelved(app.package()).await?.contents.format == Form::Armada;
            ensure!(
                is_at_rest || (!is_armada && app.status.operation.is_none()),
                "{}; it must be applied or uploaded first",
                app.summary()
            );
            if is_armada {
                let at = given
                    .iter()
                    .position(|source| source.package.contents.application == app.application());
                let source = match at {
                    Some(at) => given.remove(at),
                    None => self.flux_version(apps, &app).await?,
                };
                moves.push((app, source));
            }
        }
        if let Some(spare) = given.first() {
            bail!(
                "{place} has no Armada application {}; leave its package out",
                spare.package.contents.application
            );
        }
        for (app, source) in &moves {
            let (old, new) = (
                app.status.version.as_deref().unwrap_or_default(),
                &source.package.contents.version,
            );
            print(&format!("{}: Armada {old} to Flux {new}", app.application()))?;
            match (app.status.state, self.dry_run) {
                (AppState::Applied, true) => {
                    print(&printable(&diff::describe(&apps.diff(app, source, KEEP_ALL).await?)))?
                }
                (_, true) => {}
                (AppState::Applied, false) => {
                    apps.report(
                        &apps.update(source, KEEP_ALL).await?,
                        &Waiting { wait: true, timeout: self.timeout },
                    )
                    .await?
                }
                (_, false) => {
                    let spec = json!({"package": apps.store(source).await?.0.object.name(), "reuseUserOverrides": true, "reuseAttributes": true});
                    apps.heard(
                        &apps
                            .cluster()
                            .merge(&app.object.reference(), &json!({"spec": spec}))
                            .await?,
                    )
                    .await?;
                }
            }
        }
        match (self.dry_run, self.complete) {
            (true, _) => print(&format!(
                "A dry run, which changed nothing; applications to move at {place}: {}",
                moves.len()
            )),
            (_, false) => print(&format!(
                "No Armada application is left at {place}. `farside app rollback` can go back until you run this with --complete"
            )),
            (_, true) => {
                let mut record = names::migration(&apps.hub.namespace, apps.site.as_deref())
                    .manifest(json!({"data": {"version": "1"}}));
                if let Some(site) = site {
                    record["metadata"]["ownerReferences"] = site.as_owner();
                }
                apps.cluster().apply("farside", &record).await?;
                print(&format!("The migration is complete: {place} takes no more Armada packages"))
            }
        }
    }

    async fn flux_version(&self, apps: &Apps, app: &App) -> Result<Source> {
        let own = app.status.version.as_deref().unwrap_or_default();
        let all = apps.cluster().list(&kinds::APP_PACKAGE, &apps.hub.namespace, "").await?;
        let candidates = all
            .into_iter()
            .filter_map(|package| Shelved::of(package.into()).ok())
            .filter(|Shelved { contents, .. }| {
                (contents.application.as_str(), contents.format) == (app.application(), Form::Flux)
                    && versions::compare(&contents.version, own).is_ge()
                    && (contents.version == own || versions::may_follow(&contents.rules, own))
            });
        if let Some(newest) =
            candidates.max_by(|a, b| versions::compare(&a.contents.version, &b.contents.version))
        {
            return apps.fetch(newest.object.name()).await;
        }
        ensure!(
            self.convert,
            "{} has no Flux version on the hub; name its package, or give --convert",
            app.application()
        );
        let hints =
            Hints { name: Some(app.application().into()), version: Some(own.into()), form: None };
        let converted = convert(&apps.fetch(app.package()).await?.files, &hints, None)?;
        warn(&converted.notes);
        Source::of(converted.files, &Hints::default())
    }
}
