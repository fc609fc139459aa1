//! `farside appset diff`: each site's App as it is, against what an AppSet would make of it.

use std::collections::HashMap;
use std::fmt::Write;

use anyhow::Result;
use farside_api::app::AppSpec;
use farside_api::app_set::SET;
use farside_api::{Object, kinds, some_of};
use farside_apps::diff::{Differ, FieldChange};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Given, merged};
use crate::connection::Hub;
use crate::output::Output;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Add,
    Change,
    Remove,
    Block,
    Keep,
}

/// The sites to which the very same happens.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Touch {
    app_set: String,
    action: Action,
    sites: Vec<String>,
    note: Option<String>,
    fields: Vec<FieldChange>,
}

fn shown(spec: &AppSpec) -> Value {
    let mut shown = json!({
        "package": spec.package,
        "timeout": spec.timeout,
        "podSecurity": spec.pod_security,
        "pullSecret": spec.pull_secret,
        "overridesFrom": spec.overrides_from,
    });
    farside_cluster::drop_nulls(&mut shown);
    shown["values"] = merged(&spec.overrides);
    shown
}

fn touch(set: &Given, site: &Object, app: Option<&Object>) -> Result<Option<Touch>> {
    let (mut note, mut fields) = (None, Vec::new());
    let action = match (set.spec.selector.matches(site).then(|| set.renderer.app(site)), app) {
        (None, None) => return Ok(None),
        (None, Some(_)) => Action::Remove,
        (Some(Err(why)), _) => {
            note = Some(why);
            Action::Block
        }
        (Some(Ok(_)), None) => Action::Add,
        (Some(Ok(new)), Some(app)) => {
            let (old, new) = (shown(&AppSpec::of(app)?), shown(&new));
            fields = Differ::hiding([&old, &new], &[]).fields(&old, &new);
            if fields.is_empty() { Action::Keep } else { Action::Change }
        }
    };
    Ok(Some(Touch { app_set: set.object.name().into(), action, sites: Vec::new(), note, fields }))
}

pub(super) async fn run(hub: &Hub, sets: &[Given], output: &Output) -> Result<()> {
    let mut all = Vec::<Touch>::new();
    for set in sets {
        let namespace =
            Some(set.object.namespace()).filter(|own| !own.is_empty()).unwrap_or(&hub.namespace);
        let apps = hub
            .cluster
            .list(&kinds::APP, namespace, &format!("{SET}={}", set.object.name()))
            .await?;
        let apps: HashMap<_, _> =
            apps.iter().map(|app| (app.text("/spec/site").unwrap_or_default(), app)).collect();
        let (first, mut places) = (all.len(), HashMap::new());
        for site in hub.cluster.list(&kinds::SITE, namespace, "").await? {
            let Some(touch) = touch(set, &site, apps.get(site.name()).copied())? else { continue };
            let at = *places.entry(json!(touch).to_string()).or_insert(all.len());
            all.extend((at == all.len()).then_some(touch));
            all[at].sites.push(site.name().into());
        }
        let limit = set.spec.removal_limit() as usize;
        for touch in all[first..]
            .iter_mut()
            .filter(|own| own.action == Action::Remove && own.sites.len() > limit)
        {
            touch.note = Some("it would wait for `farside appset confirm`".into());
        }
    }
    output.print(&all, || {
        let mut text = String::from(if all.is_empty() { "The selector picks no site" } else { "" });
        for Touch { app_set, action, sites, note, fields } in &all {
            let verb = match action {
                Action::Add => "+ is added to",
                Action::Change => "~ changes at",
                Action::Remove => "- is removed from",
                Action::Block => "! is blocked at",
                Action::Keep => "= stays as it is at",
            };
            let note = note.as_ref().map(|note| format!(": {note}")).unwrap_or_default();
            let _ = writeln!(
                text,
                "{} {app_set}{} {}{note}",
                &verb[..1],
                &verb[1..],
                some_of(sites, sites.len())
            );
            crate::commands::app::describe_fields(&mut text, fields);
        }
        text
    })
}
