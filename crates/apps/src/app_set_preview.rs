//! What an AppSet that is not yet applied would give each site, and what that would change.

use std::collections::HashMap;

use anyhow::{Result, anyhow, ensure};
use farside_api::Object;
use farside_api::app::{AppSpec, Override};
use farside_api::app_set::{AppSetSpec, Renderer, Revision};
use farside_manifest::{leaves, merge_values};
use serde::Serialize;
use serde_json::{Value, json};

use crate::diff::{Differ, FieldChange};
use crate::views::app_spec;

/// An AppSet from a file, which has passed the hub's checks.
pub struct AppSetPreview {
    pub object: Object,
    spec: AppSetSpec,
    renderer: Renderer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SiteAction {
    Add,
    Change,
    Remove,
    Block,
    Keep,
}

/// One change, and all the sites that get exactly that.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AppSetChange {
    pub app_set: String,
    pub action: SiteAction,
    pub sites: Vec<String>,
    pub note: Option<String>,
    pub fields: Vec<FieldChange>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SiteValues {
    pub app_set: String,
    pub site: String,
    /// Why it gets no App.
    pub blocked: Option<String>,
    pub values: Vec<LayeredValue>,
}

/// A value, and the layer that set it.
#[derive(Serialize)]
pub struct LayeredValue {
    pub path: String,
    pub value: Value,
    pub layer: String,
}

impl AppSetPreview {
    pub fn from_object(object: Object) -> Result<Self> {
        let is_named = farside_api::is_dns_label(object.name());
        ensure!(is_named, "metadata.name is missing, or is not a valid name");
        let (spec, unknown) = object.spec_and_unknown_fields::<AppSetSpec>()?;
        ensure!(unknown.is_empty(), "an AppSet has no {}", unknown.join(", "));
        spec.selector.check().and(spec.rollout.check()).map_err(|why| anyhow!(why))?;
        let renderer = Renderer::new(Revision::from_spec(&spec)).map_err(|why| anyhow!(why))?;
        Ok(Self { object, spec, renderer })
    }

    /// An object in a file may name no namespace, and then matches any.
    pub fn selects(&self, site: &Object) -> bool {
        let namespaces = [site.namespace(), self.object.namespace()];
        (namespaces[0] == namespaces[1] || namespaces.contains(&""))
            && self.spec.selector.matches(site)
    }

    pub fn render(&self, site: &Object, show_secrets: bool) -> SiteValues {
        let layers = self.renderer.check(site).and_then(|()| self.renderer.overrides(site));
        let blocked = layers.as_ref().err().map(ToString::to_string);
        let layers = layers.unwrap_or_default();
        let documents =
            Vec::from_iter(layers.iter().map(|(name, entry)| (*name, as_document(entry))));
        let paths = Vec::from_iter(documents.iter().map(|(name, values)| (*name, leaves(values))));
        let merged = merge_overrides(layers.iter().map(|(_, entry)| entry));
        let values = leaves(&merged).into_iter().map(|(path, leaf)| {
            let layer = paths.iter().rfind(|(_, paths)| paths.contains_key(&path));
            let value =
                if leaf.is_secret && !show_secrets { "***".into() } else { leaf.value.clone() };
            LayeredValue { layer: layer.map_or("", |(name, _)| name).into(), value, path }
        });
        let app_set = self.object.name().into();
        SiteValues { app_set, site: site.name().into(), blocked, values: values.collect() }
    }

    /// `apps` are those that the AppSet has now.
    pub fn diff(&self, sites: &[Object], apps: &[Object]) -> Result<Vec<AppSetChange>> {
        let by_site = apps.iter().filter_map(|app| Some((app_spec(app).site?, app)));
        let apps: HashMap<_, _> = by_site.collect();
        let mut changes = Vec::new();
        let mut indexes = HashMap::new();
        for site in sites {
            if let Some(change) = self.diff_site(site, apps.get(site.name()).copied())? {
                let index = *indexes.entry(json!(change).to_string()).or_insert(changes.len());
                changes.extend((index == changes.len()).then_some(change));
                changes[index].sites.push(site.name().into());
            }
        }
        for change in changes.iter_mut().filter(|change| change.action == SiteAction::Remove) {
            if change.sites.len() > self.spec.removal_limit() as usize {
                change.note = Some("it would wait for `farside appset confirm`".into());
            }
        }
        Ok(changes)
    }

    fn diff_site(&self, site: &Object, app: Option<&Object>) -> Result<Option<AppSetChange>> {
        let mut note = None;
        let mut fields = Vec::new();
        let desired = self.spec.selector.matches(site).then(|| self.renderer.app(site));
        let action = match (desired, app) {
            (None, None) => return Ok(None),
            (None, Some(_)) => SiteAction::Remove,
            (Some(Err(why)), _) => {
                note = Some(why.to_string());
                SiteAction::Block
            }
            (Some(Ok(_)), None) => SiteAction::Add,
            (Some(Ok(desired)), Some(app)) => {
                let [old, new] = [&AppSpec::from_app(app)?, &desired].map(compared_fields);
                fields = Differ::with_redacted([&old, &new], &[]).fields(&old, &new);
                if fields.is_empty() { SiteAction::Keep } else { SiteAction::Change }
            }
        };
        let app_set = self.object.name().into();
        Ok(Some(AppSetChange { app_set, action, sites: Vec::new(), note, fields }))
    }
}

fn compared_fields(spec: &AppSpec) -> Value {
    let mut fields = json!({
        "package": spec.package,
        "timeout": spec.timeout,
        "podSecurity": spec.pod_security,
        "pullSecret": spec.pull_secret,
        "overridesFrom": spec.overrides_from,
    });
    farside_cluster::drop_nulls(&mut fields);
    fields["values"] = merge_overrides(&spec.overrides);
    fields
}

/// An override as part of one document: under its chart's name, if it has one.
fn as_document(Override { chart, namespace, enabled, values }: &Override) -> Value {
    let mut document = json!(values);
    if let Some(enabled) = enabled {
        document["(enabled)"] = json!(enabled);
    }
    match (chart.as_str(), namespace) {
        ("", _) => document,
        (_, None) => json!({format!("({chart})"): document}),
        (_, Some(namespace)) => json!({format!("({namespace}/{chart})"): document}),
    }
}

fn merge_overrides<'a>(overrides: impl IntoIterator<Item = &'a Override>) -> Value {
    let mut merged = json!({});
    overrides.into_iter().for_each(|entry| merge_values(&mut merged, as_document(entry)));
    merged
}
