//! `farside appset diff`: each site's App as it is, against what an AppSet would make of it.

use anyhow::Result;
use farside_api::app_set::SET;
use farside_api::{abbreviated_list, kinds};
use farside_apps::app_set_preview::{AppSetChange, AppSetPreview, SiteAction};

use crate::commands::app::describe_fields;
use crate::connection::Hub;
use crate::input::namespace_or;
use crate::output::{OutputArgs, prefixed};

pub(super) async fn run(hub: &Hub, sets: &[AppSetPreview], output: &OutputArgs) -> Result<()> {
    let mut changes = Vec::new();
    for set in sets {
        let namespace = namespace_or(&set.object, &hub.namespace);
        let selector = format!("{SET}={}", set.object.name());
        let apps = hub.cluster.list(&kinds::APP, namespace, &selector).await?;
        changes.extend(set.diff(&hub.cluster.list(&kinds::SITE, namespace, "").await?, &apps)?);
    }
    output.print(&changes, || match &changes[..] {
        [] => "The selector picks no site".into(),
        changes => changes.iter().map(describe).collect(),
    })
}

fn describe(AppSetChange { app_set, action, sites, note, fields }: &AppSetChange) -> String {
    let (sign, verb) = match action {
        SiteAction::Add => ('+', "is added to"),
        SiteAction::Change => ('~', "changes at"),
        SiteAction::Remove => ('-', "is removed from"),
        SiteAction::Block => ('!', "is blocked at"),
        SiteAction::Keep => ('=', "stays as it is at"),
    };
    let note = prefixed(": ", note);
    let sites = abbreviated_list(sites, sites.len());
    format!("{sign} {app_set} {verb} {sites}{note}\n{}", describe_fields(fields))
}
