//! `farside app diff`. helm renders each chart against the site, with the caller's own rights.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use farside_api::app::AppSpec;
use farside_api::flux::ReleaseState;
use farside_api::{Object, ObjectRef, kinds};
use farside_apps::diff::{Action, Differ, FieldChange, ObjectChange};
use farside_apps::helm_releases;
use farside_apps::revision::Revision;

use farside_cluster::helm_storage::Release;
use farside_cluster::{Live, Objects, Observer};
use farside_delivery::preview;
use serde::Serialize;
use serde_json::{Value, json};

use super::Identity;
use super::client::{App, Apps};
use super::operations::Reuse;
use super::packages::{Origin, Source};
use crate::commands::controllers::tools;
use crate::output::Output;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The application's name, or its App's
    name: String,
    /// The package to update to [default: the one that it has]
    package: Option<PathBuf>,
    #[command(flatten)]
    identity: Identity,
    #[command(flatten)]
    origin: Origin,
    #[command(flatten)]
    reuse: Reuse,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
pub(super) struct ReleaseChange {
    /// Absent for the package's objects that are in no release.
    release: Option<String>,
    action: Action,
    /// The chart before and after.
    chart: [Option<String>; 2],
    values: Vec<FieldChange>,
    objects: Vec<ObjectChange>,
}

impl Args {
    pub async fn run(self, apps: &Apps) -> Result<()> {
        let app = apps.find(&self.name).await?;
        let source = match &self.package {
            Some(path) => apps.source(path, self.identity.hints(), &self.origin).await?,
            None => apps.fetch(app.package()).await?,
        };
        let changes = apps.diff(&app, &source, self.reuse).await?;
        self.output.print(&changes, || describe(&changes))
    }
}

impl Apps {
    pub async fn diff(
        &self,
        app: &App,
        source: &Source,
        reuse: Reuse,
    ) -> Result<Vec<ReleaseChange>> {
        let (name, package) = (source.name(), &source.package.placed(&app.spec)?);
        ensure!(
            package.contents.application == app.application(),
            "that is a package of {}, not of {}",
            package.contents.application,
            app.application()
        );
        let mut spec = AppSpec { restore: None, ..app.spec.clone() };
        if name != app.package() {
            (spec.reuse_user_overrides, spec.reuse_attributes) =
                (reuse.reuse_user_overrides, reuse.reuse_attributes);
        }
        let (clusters, observer) =
            (self.hub.own_clusters(&self.hub.namespace).await, Observer::default());
        let live = Live::hub(&clusters, &observer);
        let site = live.target(&self.hub.namespace, &spec.access()).await?.cluster().clone();
        let revision = Revision::compose(&live, &app.object, &spec, &name, package).await?;
        let wanted = helm_releases(&app.object.reference(), &spec, &revision, package)?;
        let scratch = tempfile::tempdir()?;
        let tools = tools(None, scratch.path().join("helm")).await?;
        let (mut changes, hidden) = (Vec::new(), &revision.confidential);
        for wanted in &wanted {
            let release = Object::from_value(wanted.manifest.clone())?;
            let (before, found) =
                (Release::of(&site, &release).await?, self.cluster().get(&wanted.name).await?);
            // A chart may render otherwise each time, which matters only if it is upgraded.
            if before.as_ref().is_none_or(|before| wanted.upgrades(before, found.as_ref())) {
                let after = preview(
                    &tools,
                    &site,
                    &release,
                    &wanted.chart.archive,
                    &wanted.values,
                    &wanted.integers,
                    before.as_ref(),
                )
                .await;
                let after = after.map_err(|why| {
                    anyhow!(
                        "{}: {}",
                        wanted.release,
                        Differ::hiding([&wanted.values], hidden).redact(&why)
                    )
                })?;
                changes.extend(compare(before, Some(after), hidden)?);
            }
        }
        for own in app
            .status
            .releases
            .iter()
            .filter(|own| !wanted.iter().any(|wanted| wanted.name.name == own.helm_release))
        {
            if let Some(release) =
                self.cluster().get(&self.name(kinds::HELM_RELEASE, &own.helm_release)).await?
            {
                changes.extend(compare(Release::of(&site, &release).await?, None, hidden)?);
            }
        }
        let (new, mut old): (Vec<_>, _) = (package.objects().cloned().collect(), Vec::new());
        let known = app.status.inventory.clone().unwrap_or_default().objects();
        for name in known.into_iter().chain(new.iter().map(ObjectRef::of_manifest)) {
            let shape = new.iter().find(|manifest| ObjectRef::of_manifest(manifest).is(&name));
            let shape = shape.cloned().unwrap_or_else(|| name.manifest(json!({})));
            old.extend(
                site.get(&name).await?.map(|found| name.manifest(shaped(&json!(found), &shape))),
            );
        }
        let objects = Differ::hiding(old.iter().chain(&new), &[]).objects(&old, &new);
        if !objects.is_empty() {
            changes.push(ReleaseChange {
                release: None,
                action: Action::Change,
                chart: [None, None],
                values: Vec::new(),
                objects,
            });
        }
        Ok(changes)
    }
}

/// Of a live object, the fields that a manifest has too. The rest is the API server's.
fn shaped(live: &Value, manifest: &Value) -> Value {
    match (live, manifest) {
        (Value::Object(live), Value::Object(fields)) => fields
            .iter()
            .filter_map(|(key, field)| Some((key.clone(), shaped(live.get(key)?, field))))
            .collect(),
        (Value::Array(live), Value::Array(items)) if live.len() == items.len() => {
            live.iter().zip(items).map(|(live, item)| shaped(live, item)).collect()
        }
        _ => live.clone(),
    }
}

fn compare(
    before: Option<Release>,
    after: Option<Release>,
    hidden: &[Value],
) -> Result<Option<ReleaseChange>> {
    let release = after
        .as_ref()
        .or(before.as_ref())
        .map(Release::snapshot)
        .map(|own| format!("{}/{}", own.namespace, own.name));
    let sides = [before.filter(|before| before.state() != ReleaseState::Uninstalled), after];
    let action = match &sides {
        [None, None] => return Ok(None),
        [None, _] => Action::Add,
        [_, None] => Action::Remove,
        _ => Action::Change,
    };
    let chart = sides.each_ref().map(|side| {
        side.as_ref()
            .map(Release::snapshot)
            .map(|own| format!("{} {}", own.chart_name, own.chart_version))
    });
    let values = sides.each_ref().map(|side| side.as_ref().map_or(Value::Null, Release::values));
    let [old, new] =
        sides.each_ref().map(|side| side.as_ref().map_or(Ok(Vec::new()), Release::manifests));
    let (old, new) = (old?, new?);
    let differ = Differ::hiding(old.iter().chain(&new).chain(&values), hidden);
    let values =
        if action == Action::Change { differ.fields(&values[0], &values[1]) } else { Vec::new() };
    Ok(Some(ReleaseChange { release, action, values, objects: differ.objects(&old, &new), chart }))
}

pub fn describe_fields(text: &mut String, fields: &[FieldChange]) {
    for FieldChange { path, before, after } in fields {
        for (sign, line) in
            before.iter().map(|line| ('-', line)).chain(after.iter().map(|line| ('+', line)))
        {
            let _ = writeln!(text, "      {sign} {path}: {line}");
        }
        if before.is_empty() && after.is_empty() {
            let _ = writeln!(text, "      ~ {path}: its lines or its secret differ");
        }
    }
}

pub(super) fn describe(changes: &[ReleaseChange]) -> String {
    let sign = |action| match action {
        Action::Add => '+',
        Action::Change => '~',
        Action::Remove => '-',
    };
    let mut text =
        String::from(if changes.is_empty() { "Nothing would change at the site" } else { "" });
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
            describe_fields(&mut text, &change.values);
        }
        for object in &change.objects {
            let _ = writeln!(text, "  {} {}", sign(object.action), object.object);
            describe_fields(&mut text, &object.fields);
        }
    }
    text
}
