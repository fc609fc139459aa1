//! From one revision of an AppSet and a Site to that site's App.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Inputs;
use super::blanks::{Blank, Piece, filled, pieces};
use super::{AppSetSpec, Group, Layer, Template};
use crate::app::{AppSpec, Override};
use crate::app::{MAX_SECRET_BYTES, MAX_VALUES_BYTES};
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
    /// Of its overrides, as JSON.
    bytes: usize,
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

fn too_large(bytes: usize) -> String {
    format!(
        "its values are {} KiB, and a site's may be {} KiB; put bulk data in the chart",
        bytes >> 10,
        MAX_VALUES_BYTES >> 10
    )
}

fn refuse_blanks(what: &str, value: Value) -> Result<(), String> {
    match value.to_string().contains("${") {
        true => Err(format!("{what} is the same at every site, and may have no ${{…}}")),
        false => Ok(()),
    }
}

impl Sheet {
    fn new(
        name: String,
        selector: LabelSelector,
        values: Map<String, Value>,
        overrides: Vec<Override>,
    ) -> Result<Self, String> {
        let overrides = Override::after_values(values, overrides);
        let bytes = json!(overrides).to_string().len();
        if bytes > MAX_VALUES_BYTES {
            return Err(format!("{name}: {}", too_large(bytes)));
        }
        refuse_blanks(
            &format!("{name}: an override's chart or namespace"),
            overrides.iter().map(|entry| json!([entry.chart, entry.namespace])).collect(),
        )?;
        let mut sheet = Self { name, selector, overrides, blanks: Vec::new(), bytes };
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
    pub fn new(revision: Revision) -> Result<Self, String> {
        let bytes = json!(revision).to_string().len();
        if bytes > MAX_SECRET_BYTES {
            return Err(format!(
                "its template, groups and sites are {} KiB, and may be 1,024 KiB; put bulk data in the chart, or in each Site's variables",
                bytes >> 10
            ));
        }
        let Revision { template, groups, sites } = revision;
        refuse_blanks(
            "spec.template's package or source",
            json!([template.package, template.source]),
        )?;
        if template.package.is_some() == template.source.is_some() {
            return Err("spec.template must have one of package and source".into());
        }
        let (all, own) = (LabelSelector::default, template.clone());
        let mut fleet = Sheet::new("fleet".into(), all(), own.values, own.overrides)?;
        fleet.note(json!([
            own.overrides_from,
            own.pull_secret,
            own.target_namespace,
            own.release_name
        ]))?;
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
        let look_up = |blank: &Blank| blank.look_up(site);
        let mut bytes = 0;
        for sheet in self.sheets(site) {
            sheet.blanks.iter().try_for_each(|blank| blank.fill(look_up(blank)).map(drop))?;
            bytes += sheet.bytes;
        }
        if bytes > MAX_VALUES_BYTES {
            return Err(too_large(bytes));
        }
        self.placement(&look_up).map(drop)
    }

    /// What it reads of a site. The caller adds the revision's name, and the Secret.
    pub fn inputs(&self, site: &Object) -> Result<Inputs, String> {
        self.check(site)?;
        let groups =
            self.shared[1..].iter().enumerate().filter(|(_, sheet)| sheet.selector.matches(site));
        let blanks = self.sheets(site).flat_map(|sheet| &sheet.blanks);
        Ok(Inputs {
            groups: groups.map(|(place, _)| place).collect(),
            values: blanks
                .filter_map(|blank| Some((blank.name().into(), blank.look_up(site)?)))
                .collect(),
            ..Inputs::default()
        })
    }

    /// The site's overrides, lowest first, each with the name of its layer.
    pub fn overrides(&self, site: &Object) -> Result<Vec<(&str, Override)>, String> {
        self.overrides_with(site.name(), &self.inputs(site)?)
    }

    fn overrides_with(&self, site: &str, inputs: &Inputs) -> Result<Vec<(&str, Override)>, String> {
        let look_up = |blank: &Blank| inputs.values.get(blank.name()).cloned();
        let groups = inputs.groups.iter().filter_map(|place| self.shared[1..].get(*place));
        let mut all = Vec::new();
        for sheet in self.shared[..1].iter().chain(groups).chain(self.own.get(site)) {
            for mut entry in sheet.overrides.iter().cloned() {
                let mut values = entry.values.values_mut();
                values
                    .try_for_each(|value| each_text(value, &mut |text| filled(text, &look_up)))?;
                all.push((sheet.name.as_str(), entry));
            }
        }
        Ok(all)
    }

    /// `targetNamespace` and `releaseName`.
    fn placement(
        &self,
        look_up: &impl Fn(&Blank) -> Option<Value>,
    ) -> Result<[Option<String>; 2], String> {
        let checked = |field, text| match filled_name(text, look_up)? {
            Some(name) if !name.split('.').all(crate::is_label) => Err(format!(
                "its {field}, {name:?}, must have only lower-case letters, digits and inner dashes"
            )),
            name => Ok(name),
        };
        Ok([
            checked("targetNamespace", &self.template.target_namespace)?,
            checked("releaseName", &self.template.release_name)?,
        ])
    }

    /// The Secret that `overridesFrom` names for a site.
    pub fn secret(&self, inputs: &Inputs) -> Result<Option<String>, String> {
        filled_name(&self.template.overrides_from, &|blank| {
            inputs.values.get(blank.name()).cloned()
        })
    }

    pub fn app(&self, site: &Object) -> Result<AppSpec, String> {
        self.app_with(site.name(), &self.inputs(site)?)
    }

    pub fn app_with(&self, site: &str, inputs: &Inputs) -> Result<AppSpec, String> {
        let look_up = |blank: &Blank| inputs.values.get(blank.name()).cloned();
        let [target_namespace, release_name] = self.placement(&look_up)?;
        Ok(AppSpec {
            package: self.package(),
            site: Some(site.into()),
            state: Some(crate::app::Goal::Applied),
            overrides: self
                .overrides_with(site, inputs)?
                .into_iter()
                .map(|(_, entry)| entry)
                .collect(),
            overrides_from: self.secret(inputs)?,
            pull_secret: filled_name(&self.template.pull_secret, &look_up)?,
            target_namespace,
            release_name,
            timeout: self.template.timeout,
            pod_security: self.template.pod_security,
            ..AppSpec::default()
        })
    }
}

fn filled_name(
    text: &Option<String>,
    look_up: &impl Fn(&Blank) -> Option<Value>,
) -> Result<Option<String>, String> {
    let filled = text.as_deref().map(|text| filled(text, look_up)).transpose()?;
    Ok(filled.map(|name| name.as_str().map_or(name.to_string(), String::from)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn renderer(template: Value) -> Result<Renderer, String> {
        let group = json!({"name": "north", "selector": {"matchLabels": {"region": "north"}}, "values": {"b": "${b}"}});
        let mut revision = json!({"template": template, "groups": [group], "sites": {}});
        revision["template"]["package"] = template["package"].as_str().unwrap_or("p").into();
        Renderer::new(serde_json::from_value(revision).unwrap())
    }

    fn site(labels: Value, variables: Value) -> Object {
        Object::from_value(json!({"metadata": {"name": "oslo", "labels": labels}, "spec": {"variables": variables}})).unwrap()
    }

    #[test]
    fn inputs_change_only_with_what_the_revision_reads() {
        let renderer = renderer(json!({"values": {"a": "${a=0}"}})).unwrap();
        let before = renderer.inputs(&site(json!({}), json!({"a": "1", "b": "1"}))).unwrap();
        for (labels, variables, changes) in [
            (json!({"region": "south"}), json!({"a": "1", "b": "2", "c": "1"}), &[][..]),
            (json!({}), json!({}), &["${a}"]),
            (json!({"region": "north"}), json!({"a": "1", "b": "1"}), &["${b}", "groups"]),
        ] {
            let after = renderer.inputs(&site(labels, variables)).unwrap();
            assert_eq!(before.changes(&after), changes);
            assert_eq!(before.digest() == after.digest(), changes.is_empty());
        }
    }

    #[test]
    fn a_blank_is_filled_or_refused() {
        let oslo = site(json!({}), json!({"loud": "A"}));
        let app = |template| renderer(template).and_then(|renderer| renderer.app(&oslo));
        let placed =
            app(json!({"targetNamespace": "upf-${site.name}", "releaseName": "${site.name}"}))
                .unwrap();
        assert_eq!(
            json!([placed.target_namespace, placed.release_name]),
            json!(["upf-oslo", "oslo"])
        );
        for (template, words) in [
            (json!({"targetNamespace": "${loud}"}), "its targetNamespace, \"A\", must"),
            (json!({"package": "upf-${loud}"}), "package or source is the same at every site"),
            (json!({"overrides": [{"chart": "${loud}"}]}), "an override's chart or namespace"),
            (json!({"values": {"a": "x".repeat(600 << 10)}}), "a site's may be 500 KiB"),
            (json!({"values": {"a": "x".repeat(1100 << 10)}}), "may be 1,024 KiB"),
        ] {
            let refusal = app(template).unwrap_err();
            assert!(refusal.contains(words), "{refusal}");
        }
    }
}
