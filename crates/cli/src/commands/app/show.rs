//! `farside app list`, `show` and `history`.

use std::fmt::Write;

use anyhow::Result;
use farside_apps::ObservedApp;

use super::ShowArgs;
use super::client::AppClient;
use crate::output::{OutputArgs, cells, or_empty, prefixed, table};

impl AppClient {
    /// What to say of each App's progress, given whether a hub keeps that true.
    pub async fn progress(&self) -> Result<impl Fn(&ObservedApp) -> String> {
        let absent = Some(self.hub.state().await?).filter(|state| state.is_absent());
        Ok(move |app: &ObservedApp| {
            absent.map_or_else(|| app.message(), |hub| format!("unknown, as the hub is {hub}"))
        })
    }
}

pub(super) async fn list(apps: &AppClient, output: &OutputArgs) -> Result<()> {
    let found = apps.list().await?;
    let progress = apps.progress().await?;
    let row = |app: &ObservedApp| {
        let ObservedApp { object, spec, status, .. } = app;
        let [site, version] = [&spec.site, &status.version].map(or_empty);
        let namespace = object.namespace();
        let name = object.name();
        cells([
            &namespace,
            &name,
            &app.application(),
            &site,
            &version,
            &status.state,
            &progress(app),
        ])
    };
    let header = ["NAMESPACE", "APP", "APPLICATION", "SITE", "VERSION", "STATE", "MESSAGE"];
    let objects = Vec::from_iter(found.iter().map(|app| &app.object));
    output.print(&objects, || table(header, found.iter().map(row)))
}

pub(super) async fn one(apps: &AppClient, args: &ShowArgs) -> Result<()> {
    let app = apps.find(&args.name).await?;
    let progress = apps.progress().await?;
    let contents = apps.get_package(app.package()).await.ok().map(|package| package.contents);
    args.output.print(&app.object, || {
        let mut text = String::new();
        for (label, value) in [
            ("Application", Some(app.application().to_owned())),
            ("App", Some(app.object.name().into())),
            ("Site", app.spec.site.clone()),
            ("Version", app.status.version.clone()),
            ("Package", Some(app.package().into())),
            ("Format", contents.as_ref().map(|contents| contents.format.to_string())),
            ("State", Some(app.status.state.to_string())),
            ("Progress", Some(progress(&app))),
        ] {
            let _ = writeln!(text, "{:13}{}", format!("{label}:"), value.as_deref().unwrap_or("-"));
        }
        let of_package = contents.iter().flat_map(|contents| &contents.warnings);
        for warning in app.status.warnings.iter().chain(of_package) {
            let _ = writeln!(text, "Warning:     {warning}");
        }
        if !app.status.releases.is_empty() {
            let rows = app.status.releases.iter().map(|release| {
                let message = or_empty(&release.message);
                cells([&release.name, &release.state, &release.helm_release, &message])
            });
            let _ = write!(text, "\n{}", table(["CHART", "STATE", "HELMRELEASE", "MESSAGE"], rows));
        }
        text
    })
}

pub(super) async fn history(apps: &AppClient, args: &ShowArgs) -> Result<()> {
    let app = apps.find(&args.name).await?;
    let log =
        farside_apps::last_failure(apps.cluster(), &app.object.object_ref(), &app.status).await;
    let history = app.status.history;
    args.output.print(&history, || {
        let rows = history.iter().rev().map(|past| {
            let done = &past.operation;
            let cause = or_empty(&done.failure);
            cells([
                &done.revision,
                &past.finished_at,
                &done.kind,
                &done.version,
                &past.outcome,
                &cause,
            ])
        });
        table(["REVISION", "FINISHED", "OPERATION", "VERSION", "OUTCOME", "CAUSE"], rows)
            + &prefixed("\n\n", &log)
    })
}
