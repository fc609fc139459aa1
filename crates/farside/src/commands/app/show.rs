//! `farside app list`, `show` and `history`.

use std::fmt::Write;

use anyhow::Result;

use super::Shown;
use super::client::{App, Apps};
use crate::output::{Output, table};

impl Apps {
    /// What to say of each App's progress, given whether a hub keeps that true.
    pub async fn progress(&self) -> Result<impl Fn(&App) -> String> {
        let absent = self.hub.absence().await?;
        Ok(move |app: &App| {
            absent.map_or_else(|| app.message(), |hub| format!("unknown, as the hub is {hub}"))
        })
    }
}

pub(super) async fn list(apps: &Apps, output: &Output) -> Result<()> {
    let (found, progress) = (apps.list().await?, apps.progress().await?);
    output.print(&found.iter().map(|app| &app.object).collect::<Vec<_>>(), || {
        let row = |app: &App| {
            let [site, version] =
                [&app.spec.site, &app.status.version].map(|text| text.clone().unwrap_or_default());
            [
                app.object.namespace().into(),
                app.object.name().into(),
                app.application().into(),
                site,
                version,
                app.status.state.to_string(),
                progress(app),
            ]
        };
        table(
            ["NAMESPACE", "APP", "APPLICATION", "SITE", "VERSION", "STATE", "MESSAGE"],
            found.iter().map(row),
        )
    })
}

pub(super) async fn one(apps: &Apps, args: &Shown) -> Result<()> {
    let (app, progress) = (apps.find(&args.name).await?, apps.progress().await?);
    let contents = apps.shelved(app.package()).await.ok().map(|package| package.contents);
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
        for warning in app
            .status
            .warnings
            .iter()
            .chain(contents.iter().flat_map(|contents| &contents.warnings))
        {
            let _ = writeln!(text, "Warning:     {warning}");
        }
        if !app.status.releases.is_empty() {
            let rows = app.status.releases.iter().map(|release| {
                [
                    release.name.clone(),
                    release.state.to_string(),
                    release.helm_release.clone(),
                    release.message.clone().unwrap_or_default(),
                ]
            });
            let _ = write!(text, "\n{}", table(["CHART", "STATE", "HELMRELEASE", "MESSAGE"], rows));
        }
        text
    })
}

pub(super) async fn history(apps: &Apps, args: &Shown) -> Result<()> {
    let app = apps.find(&args.name).await?;
    let log =
        farside_apps::last_failure(apps.cluster(), &app.object.reference(), &app.status).await;
    let history = app.status.history;
    args.output.print(&history, || {
        let rows = history.iter().rev().map(|past| {
            let done = &past.operation;
            let cause = done.failure.clone().unwrap_or_default();
            [
                done.revision.to_string(),
                past.finished_at.to_string(),
                done.kind.to_string(),
                done.version.clone(),
                past.outcome.to_string(),
                cause,
            ]
        });
        table(["REVISION", "FINISHED", "OPERATION", "VERSION", "OUTCOME", "CAUSE"], rows)
            + &log.map(|log| format!("\n\n{log}")).unwrap_or_default()
    })
}
