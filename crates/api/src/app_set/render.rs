//! From one revision of an AppSet and a Site to that site's App.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::blanks::{Blank, Piece, filled, pieces};
use super::{AppSetSpec, Group, Layer, Template};
use crate::app::{AppSpec, Override};
use crate::{LabelSelector, Object, ObjectRef, fingerprint, kinds};

/// The label that names the AppSet to which an App or a revision belongs.
pub const SET: &str = "farside.dev/appset";
/// The annotation that names an App's revision.
pub const REVISION: &str = "farside.dev/revision";
/// It also gives the version of the format.
const KEY: &str = "v1.json";

/// All in an AppSet that a Rollout carries to sites. It is kept in a ConfigMap.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    pub template: Template,
    pub groups: Vec<Group>,
    pub sites: BTreeMap<String, Layer>,
}

impl Revision {
    pub fn of(spec: &AppSetSpec) -> Self {
        Self {
            template: spec.template.clone(),
            groups: spec.groups.clone(),
            sites: spec.sites.clone(),
        }
    }

    /// The name of the revision in an AppSet's spec. A later AppSet of that name shares none.
    pub fn name_in(set: &Object) -> String {
        let parts = ["template", "groups", "sites"].map(|part| &set.body["spec"][part]);
        fingerprint(&json!([set.origin().uid, parts]))
    }

    pub fn place(set: &ObjectRef, name: &str) -> ObjectRef {
        ObjectRef::new(kinds::CONFIG_MAP, &set.namespace, &format!("{}-revision-{name}", set.name))
    }

    pub fn manifest(&self, set: &Object) -> Value {
        Self::place(&set.reference(), &Self::name_in(set)).manifest(json!({
            "metadata": {"labels": {SET: set.name()}, "ownerReferences": set.as_owner()},
            "immutable": true,
            "data": {KEY: json!(self).to_string()},
        }))
    }

    pub fn read(stored: &Object) -> Result<Self, String> {
        serde_json::from_str(stored.body["data"][KEY].as_str().unwrap_or_default()).map_err(|_| {
            format!("{} is damaged, or is from a later Farside; restore it", stored.reference())
        })
    }
}

/// One layer, with the blanks that it needs.
struct Sheet {
    name: String,
    selector: LabelSelector,
    overrides: Vec<Override>,
    blanks: Vec<Blank>,
}

/// A revision whose every blank is well formed.
pub struct Renderer {
    template: Template,
    /// The fleet's layer, then the groups'.
    shared: Vec<Sheet>,
    own: BTreeMap<String, Sheet>,
}

fn each_text(
    value: &mut Value,
    visit: &mut impl FnMut(&str) -> Result<Value, String>,
) -> Result<(), String> {
    match value {
        Value::String(text) => *value = visit(text)?,
        Value::Array(items) => items.iter_mut().try_for_each(|item| each_text(item, visit))?,
        Value::Object(fields) => {
            fields.values_mut().try_for_each(|field| each_text(field, visit))?
        }
        _ => {}
    }
    Ok(())
}

impl Sheet {
    fn new(
        name: String,
        selector: LabelSelector,
        values: Map<String, Value>,
        overrides: Vec<Override>,
    ) -> Result<Self, String> {
        let overrides = Override::after_values(values, overrides);
        let mut sheet = Self { name, selector, overrides, blanks: Vec::new() };
        sheet.selector.check().map_err(|why| format!("{}: {why}", sheet.name))?;
        sheet.note(sheet.overrides.iter().map(|entry| json!(entry.values)).collect())?;
        Ok(sheet)
    }

    fn note(&mut self, mut value: Value) -> Result<(), String> {
        let mut note = |text: &str| {
            for piece in pieces(text)? {
                if let Piece::Blank(blank) = piece
                    && !self.blanks.contains(&blank)
                {
                    self.blanks.push(blank);
                }
            }
            Ok(Value::Null)
        };
        each_text(&mut value, &mut note).map_err(|why| format!("{}: {why}", self.name))
    }
}

impl Renderer {
    pub fn new(Revision { template, groups, sites }: Revision) -> Result<Self, String> {
        if template.package.is_some() == template.source.is_some() {
            return Err("spec.template must have one of package and source".into());
        }
        let (all, own) = (LabelSelector::default, template.clone());
        let mut fleet = Sheet::new("fleet".into(), all(), own.values, own.overrides)?;
        fleet.note(json!([own.overrides_from, own.pull_secret]))?;
        let groups = groups.into_iter().map(|Group { name, selector, values, overrides }| {
            Sheet::new(format!("group {name}"), selector, values, overrides)
        });
        let sites = sites.into_iter().map(|(site, Layer { values, overrides })| {
            Ok((site.clone(), Sheet::new(format!("site {site}"), all(), values, overrides)?))
        });
        Ok(Self {
            template,
            shared: [Ok(fleet)].into_iter().chain(groups).collect::<Result<_, _>>()?,
            own: sites.collect::<Result<_, String>>()?,
        })
    }

    /// The AppPackage.
    pub fn package(&self) -> String {
        let fetched = self.template.source.as_ref().map(|source| source.name());
        fetched.or(self.template.package.clone()).unwrap_or_default()
    }

    fn sheets(&self, site: &Object) -> impl Iterator<Item = &Sheet> {
        let shared = self.shared.iter().filter(|sheet| sheet.selector.matches(site));
        shared.chain(self.own.get(site.name()))
    }

    /// Fails as `app` would, at much less cost.
    pub fn check(&self, site: &Object) -> Result<(), String> {
        let mut blanks = self.sheets(site).flat_map(|sheet| &sheet.blanks);
        blanks.try_for_each(|blank| blank.fill(site).map(drop))
    }

    /// The site's overrides, lowest first, each with the name of its layer.
    pub fn overrides(&self, site: &Object) -> Result<Vec<(&str, Override)>, String> {
        let mut all = Vec::new();
        for sheet in self.sheets(site) {
            for mut entry in sheet.overrides.iter().cloned() {
                let mut values = entry.values.values_mut();
                values.try_for_each(|value| each_text(value, &mut |text| filled(text, site)))?;
                all.push((sheet.name.as_str(), entry));
            }
        }
        Ok(all)
    }

    pub fn app(&self, site: &Object) -> Result<AppSpec, String> {
        let name = |text: &Option<String>| {
            let filled = text.as_deref().map(|text| filled(text, site)).transpose()?;
            Ok::<_, String>(filled.map(|name| name.as_str().map_or(name.to_string(), String::from)))
        };
        let own = &self.template;
        Ok(AppSpec {
            package: self.package(),
            site: Some(site.name().into()),
            state: Some(crate::app::Goal::Applied),
            overrides: self.overrides(site)?.into_iter().map(|(_, entry)| entry).collect(),
            overrides_from: name(&own.overrides_from)?,
            pull_secret: name(&own.pull_secret)?,
            target_namespace: own.target_namespace.clone(),
            release_name: own.release_name.clone(),
            timeout: own.timeout,
            pod_security: own.pod_security,
            ..AppSpec::default()
        })
    }
}
