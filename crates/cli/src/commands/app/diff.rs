//! `farside app diff`. helm renders each chart against the site, with the caller's own rights.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use farside_api::app::AppSpec;
use farside_api::{Object, ObjectRef, kinds};
use farside_apps::diff::{Action, Differ, FieldChange};
use farside_apps::release_diff::{ReleaseChange, declared_fields};
use farside_apps::revision::Revision;
use farside_apps::{ObservedApp, helm_releases};
use farside_cluster::helm_storage::Release;
use farside_cluster::{ClusterReader, ObjectReader, Observer};
use farside_delivery::preview;
use serde_json::json;

use super::PackageHints;
use super::client::AppClient;
use super::operations::ReuseArgs;
use super::packages::{LoadedPackage, RemoteArgs};
use crate::output::OutputArgs;
use crate::tools::engine_tools;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The application's name, or its App's
    name: String,
    /// The package to update to [default: the one that it has]
    package: Option<PathBuf>,
    #[command(flatten)]
    identity: PackageHints,
    #[command(flatten)]
    origin: RemoteArgs,
    #[command(flatten)]
    reuse: ReuseArgs,
    #[command(flatten)]
    output: OutputArgs,
}

impl Args {
    pub async fn run(self, apps: &AppClient) -> Result<()> {
        let app = apps.find(&self.name).await?;
        let source = match &self.package {
            Some(path) => apps.load_package(path, self.identity.hints(), &self.origin).await?,
            None => apps.download_package(app.package()).await?,
        };
        let changes = apps.diff(&app, &source, self.reuse).await?;
        self.output.print(&changes, || describe(&changes))
    }
}

impl AppClient {
    pub async fn diff(
        &self,
        app: &ObservedApp,
        source: &LoadedPackage,
        reuse: ReuseArgs,
    ) -> Result<Vec<ReleaseChange>> {
        let name = source.name();
        let package = &source.package.with_placement(&app.spec)?;
        let application = &package.contents.application;
        ensure!(
            application == app.application(),
            "that is a package of {application}, not of {}",
            app.application()
        );
        let mut spec = AppSpec { restore: None, ..app.spec.clone() };
        if name != app.package() {
            (spec.reuse_user_overrides, spec.reuse_attributes) =
                (reuse.reuse_user_overrides, reuse.reuse_attributes);
        }
        let clusters = self.hub.clusters_as_caller(&self.hub.namespace).await;
        let observer = Observer::default();
        let live = ClusterReader::hub(&clusters, &observer);
        let site = live.target(&self.hub.namespace, &spec.access()).await?.cluster().clone();
        let revision = Revision::compose(&live, &app.object, &spec, &name, package).await?;
        let wanted = helm_releases(&app.object.object_ref(), &spec, &revision, package)?;
        let scratch = tempfile::tempdir()?;
        let tools = engine_tools(None, scratch.path().join("helm")).await?;
        let mut changes = Vec::new();
        let secrets = &revision.confidential;
        for wanted in &wanted {
            let release = Object::from_value(wanted.manifest.clone())?;
            let before = Release::for_helm_release(&site, &release).await?;
            let found = self.cluster().get(&wanted.name).await?;
            // A chart may render otherwise each time, which matters only if it is upgraded.
            if before.as_ref().is_none_or(|before| wanted.upgrades(before, found.as_ref())) {
                let archive = &wanted.chart.archive;
                let values = &wanted.values;
                let integers = &wanted.integers;
                let after =
                    preview(&tools, &site, &release, archive, values, integers, before.as_ref());
                let after = after.await.map_err(|why| {
                    let message = Differ::with_redacted([values], secrets).redact(why.message());
                    anyhow!("{}: {message}", wanted.release)
                })?;
                changes.extend(ReleaseChange::between(before, Some(after), secrets)?);
            }
        }
        for installed in &app.status.releases {
            let name = self.hub.object_ref(kinds::HELM_RELEASE, &installed.helm_release);
            if wanted.iter().all(|wanted| wanted.name.name != name.name)
                && let Some(release) = self.cluster().get(&name).await?
            {
                let before = Release::for_helm_release(&site, &release).await?;
                changes.extend(ReleaseChange::between(before, None, secrets)?);
            }
        }
        let new: Vec<_> = package.objects().cloned().collect();
        let mut old = Vec::new();
        let known = app.status.inventory.clone().unwrap_or_default().objects();
        for name in known.into_iter().chain(new.iter().map(ObjectRef::from_manifest)) {
            let shape = new.iter().find(|manifest| ObjectRef::from_manifest(manifest).is(&name));
            let shape = shape.cloned().unwrap_or_else(|| name.manifest(json!({})));
            let found = site.get(&name).await?;
            old.extend(found.map(|found| name.manifest(declared_fields(&json!(found), &shape))));
        }
        changes.extend(ReleaseChange::outside_releases(&old, &new));
        Ok(changes)
    }
}

pub fn describe_fields(fields: &[FieldChange]) -> String {
    let mut text = String::new();
    for FieldChange { path, before, after } in fields {
        text.extend(before.iter().map(|line| format!("      - {path}: {line}\n")));
        text.extend(after.iter().map(|line| format!("      + {path}: {line}\n")));
        if before.is_empty() && after.is_empty() {
            let _ = writeln!(text, "      ~ {path}: its lines or its secret differ");
        }
    }
    text
}

pub(super) fn describe(changes: &[ReleaseChange]) -> String {
    let sign = |action| match action {
        Action::Add => '+',
        Action::Change => '~',
        Action::Remove => '-',
    };
    if changes.is_empty() {
        return "Nothing would change at the site".into();
    }
    let mut text = String::new();
    for change in changes {
        let mut charts: Vec<_> = change.chart.iter().flatten().map(String::as_str).collect();
        charts.dedup();
        let _ = match &change.release {
            Some(name) => {
                writeln!(text, "{} release {name} ({})", sign(change.action), charts.join(" -> "))
            }
            None => writeln!(text, "~ the package's own objects"),
        };
        if !change.values.is_empty() {
            text += "  ~ values\n";
            text += &describe_fields(&change.values);
        }
        for object in &change.objects {
            let _ = writeln!(text, "  {} {}", sign(object.action), object.object);
            text += &describe_fields(&object.fields);
        }
    }
    text
}
