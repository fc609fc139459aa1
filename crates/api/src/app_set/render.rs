//! From one revision of an AppSet and a Site to that site's App.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::placeholders::{Lookup, Placeholder, Segment, parse_segments, substitute};
use super::{AppSetSpec, Group, Inputs, Layer, Template};
use crate::app::{AppSpec, DesiredState, MAX_SECRET_BYTES, MAX_VALUES_BYTES, Override};
use crate::{LabelSelector, Object, ObjectRef, Result, fingerprint, kinds, permanent};

/// The label that names the AppSet to which an App or a revision belongs.
pub const SET: &str = "farside.dev/appset";
/// The annotation that names an App's revision.
pub const REVISION: &str = "farside.dev/revision";
/// The ConfigMap key, which also versions the format.
const KEY: &str = "v1.json";

/// The part of an AppSet that a Rollout delivers to sites. It is stored in a ConfigMap.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    pub template: Template,
    pub groups: Vec<Group>,
    pub sites: BTreeMap<String, Layer>,
}

impl Revision {
    pub fn from_spec(spec: &AppSetSpec) -> Self {
        let AppSetSpec { template, groups, sites, .. } = spec.clone();
        Self { template, groups, sites }
    }

    /// The name of the revision in an AppSet's spec. A later AppSet of that name shares none.
    pub fn current_name(set: &Object) -> String {
        let parts = ["template", "groups", "sites"].map(|part| &set.body["spec"][part]);
        fingerprint(&json!([set.origin().uid, parts]))
    }

    pub fn object_ref(set: &ObjectRef, name: &str) -> ObjectRef {
        ObjectRef::new(kinds::CONFIG_MAP, &set.namespace, &format!("{}-revision-{name}", set.name))
    }

    pub fn config_map(&self, set: &Object) -> ConfigMap {
        let mut metadata = Self::object_ref(&set.object_ref(), &Self::current_name(set)).metadata();
        metadata.labels = Some([(SET.into(), set.name().into())].into());
        metadata.owner_references = Some(vec![set.owner_reference()]);
        let data = Some([(KEY.into(), json!(self).to_string())].into());
        ConfigMap { metadata, immutable: Some(true), data, binary_data: None }
    }

    pub fn read(stored: &Object) -> Result<Self> {
        serde_json::from_str(stored.body["data"][KEY].as_str().unwrap_or_default()).map_err(|_| {
            permanent!("{} is damaged, or is from a later Farside; restore it", stored.object_ref())
        })
    }
}

/// One layer of overrides, with the placeholders that it uses.
struct ParsedLayer {
    name: String,
    selector: LabelSelector,
    overrides: Vec<Override>,
    placeholders: Vec<Placeholder>,
    /// The size of its overrides, as JSON.
    bytes: usize,
}

/// A revision whose placeholders are all well formed.
pub struct Renderer {
    template: Template,
    /// The fleet's layer, then the groups'.
    common: Vec<ParsedLayer>,
    per_site: BTreeMap<String, ParsedLayer>,
}

fn map_strings(value: &mut Value, visit: &mut impl FnMut(&str) -> Result<Value>) -> Result<()> {
    match value {
        Value::String(text) => *value = visit(text)?,
        Value::Array(items) => items.iter_mut().try_for_each(|item| map_strings(item, visit))?,
        Value::Object(fields) => {
            fields.values_mut().try_for_each(|field| map_strings(field, visit))?
        }
        _ => {}
    }
    Ok(())
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes <= MAX_VALUES_BYTES {
        return Ok(());
    }
    let [size, limit] = [bytes >> 10, MAX_VALUES_BYTES >> 10];
    Err(permanent!(
        "its values are {size} KiB, and a site's may be {limit} KiB; put bulk data in the chart"
    ))
}

fn reject_placeholders(what: &str, value: Value) -> Result<()> {
    match value.to_string().contains("${") {
        true => Err(permanent!("{what} is the same at every site, and may have no ${{…}}")),
        false => Ok(()),
    }
}

impl ParsedLayer {
    fn new(Group { name, selector, values, overrides }: Group) -> Result<Self> {
        let overrides = Override::prepend_values(values, overrides);
        let bytes = json!(overrides).to_string().len();
        check_size(bytes).map_err(|error| error.context(&name))?;
        let charts = overrides.iter().map(|entry| json!([entry.chart, entry.namespace])).collect();
        reject_placeholders(&format!("{name}: an override's chart or namespace"), charts)?;
        let mut layer = Self { name, selector, overrides, placeholders: Vec::new(), bytes };
        layer.selector.check().map_err(|error| permanent!("{}: {error}", layer.name))?;
        layer
            .add_placeholders(layer.overrides.iter().map(|entry| json!(entry.values)).collect())?;
        Ok(layer)
    }

    fn add_placeholders(&mut self, mut value: Value) -> Result<()> {
        let mut collect = |text: &str| {
            for segment in parse_segments(text)? {
                if let Segment::Placeholder(placeholder) = segment
                    && !self.placeholders.contains(&placeholder)
                {
                    self.placeholders.push(placeholder);
                }
            }
            Ok(Value::Null)
        };
        map_strings(&mut value, &mut collect).map_err(|error| error.context(&self.name))
    }
}

impl Renderer {
    pub fn new(revision: Revision) -> Result<Self> {
        let bytes = json!(revision).to_string().len();
        if bytes > MAX_SECRET_BYTES {
            return Err(permanent!(
                "its template, groups and sites are {} KiB, and may be 1,024 KiB; put bulk data in the chart, or in each Site's variables",
                bytes >> 10
            ));
        }
        let Revision { template, groups, sites } = revision;
        let package = json!([template.package, template.source]);
        reject_placeholders("spec.template's package or source", package)?;
        if template.package.is_some() == template.source.is_some() {
            return Err(permanent!("spec.template must have one of package and source"));
        }
        let unselective = |name, values, overrides| {
            ParsedLayer::new(Group { name, values, overrides, ..Group::default() })
        };
        let Template { values, overrides, overrides_from, pull_secret, .. } = template.clone();
        let mut fleet = unselective("fleet".into(), values, overrides)?;
        let names =
            json!([overrides_from, pull_secret, template.target_namespace, template.release_name]);
        fleet.add_placeholders(names)?;
        let groups = groups.into_iter().map(|group| {
            ParsedLayer::new(Group { name: format!("group {}", group.name), ..group })
        });
        let sites = sites.into_iter().map(|(site, Layer { values, overrides })| {
            Ok((site.clone(), unselective(format!("site {site}"), values, overrides)?))
        });
        Ok(Self {
            template,
            common: [Ok(fleet)].into_iter().chain(groups).collect::<Result<_>>()?,
            per_site: sites.collect::<Result<_>>()?,
        })
    }

    /// The name of the AppPackage.
    pub fn package(&self) -> String {
        let fetched = self.template.source.as_ref().map(|source| source.name());
        fetched.or(self.template.package.clone()).unwrap_or_default()
    }

    fn layers(&self, site: &Object) -> impl Iterator<Item = &ParsedLayer> {
        let common = self.common.iter().filter(|layer| layer.selector.matches(site));
        common.chain(self.per_site.get(site.name()))
    }

    /// Fails exactly when rendering the App would, but is much cheaper.
    pub fn check(&self, site: &Object) -> Result<()> {
        let lookup = |placeholder: &Placeholder| placeholder.lookup(site);
        for placeholder in self.layers(site).flat_map(|layer| &layer.placeholders) {
            placeholder.resolve(lookup(placeholder))?;
        }
        check_size(self.layers(site).map(|layer| layer.bytes).sum())?;
        self.placement(&lookup).map(drop)
    }

    /// The inputs that come from the Site. The caller adds the revision's name, and the Secret.
    pub fn inputs(&self, site: &Object) -> Result<Inputs> {
        self.check(site)?;
        let groups =
            self.common[1..].iter().enumerate().filter(|(_, layer)| layer.selector.matches(site));
        let placeholders = self.layers(site).flat_map(|layer| &layer.placeholders);
        let values = placeholders.filter_map(|used| Some((used.name.clone(), used.lookup(site)?)));
        let groups = groups.map(|(index, _)| index).collect();
        Ok(Inputs { groups, values: values.collect(), ..Inputs::default() })
    }

    /// The site's overrides, lowest first, each with the name of its layer.
    pub fn overrides(&self, site: &Object) -> Result<Vec<(&str, Override)>> {
        self.render_overrides(site.name(), &self.inputs(site)?)
    }

    fn render_overrides(&self, site: &str, inputs: &Inputs) -> Result<Vec<(&str, Override)>> {
        let lookup = lookup_in(inputs);
        let groups = inputs.groups.iter().filter_map(|index| self.common[1..].get(*index));
        let mut all = Vec::new();
        for layer in self.common[..1].iter().chain(groups).chain(self.per_site.get(site)) {
            for mut entry in layer.overrides.iter().cloned() {
                for value in entry.values.values_mut() {
                    map_strings(value, &mut |text| substitute(text, &lookup))?;
                }
                all.push((layer.name.as_str(), entry));
            }
        }
        Ok(all)
    }

    /// `targetNamespace` and `releaseName`.
    fn placement(&self, lookup: Lookup) -> Result<[Option<String>; 2]> {
        let checked = |field, text| match substitute_name(text, lookup)? {
            Some(name) if !name.split('.').all(crate::is_dns_label) => Err(permanent!(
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
    pub fn secret(&self, inputs: &Inputs) -> Result<Option<String>> {
        substitute_name(&self.template.overrides_from, &lookup_in(inputs))
    }

    pub fn app(&self, site: &Object) -> Result<AppSpec> {
        self.render_from_inputs(site.name(), &self.inputs(site)?)
    }

    pub fn render_from_inputs(&self, site: &str, inputs: &Inputs) -> Result<AppSpec> {
        let lookup = lookup_in(inputs);
        let [target_namespace, release_name] = self.placement(&lookup)?;
        let overrides = self.render_overrides(site, inputs)?;
        Ok(AppSpec {
            package: self.package(),
            site: Some(site.into()),
            state: Some(DesiredState::Applied),
            overrides: overrides.into_iter().map(|(_, entry)| entry).collect(),
            overrides_from: self.secret(inputs)?,
            pull_secret: substitute_name(&self.template.pull_secret, &lookup)?,
            target_namespace,
            release_name,
            timeout: self.template.timeout,
            pod_security: self.template.pod_security,
            ..AppSpec::default()
        })
    }
}

fn lookup_in(inputs: &Inputs) -> impl Fn(&Placeholder) -> Option<Value> {
    |placeholder| inputs.values.get(&placeholder.name).cloned()
}

fn substitute_name(text: &Option<String>, lookup: Lookup) -> Result<Option<String>> {
    let value = text.as_deref().map(|text| substitute(text, lookup)).transpose()?;
    Ok(value.map(|name| name.as_str().map_or(name.to_string(), String::from)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn renderer(template: Value) -> Result<Renderer> {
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
    fn a_placeholder_is_resolved_or_rejected() {
        let oslo = site(json!({}), json!({"loud": "A"}));
        let app = |template| renderer(template).and_then(|renderer| renderer.app(&oslo));
        let placed =
            app(json!({"targetNamespace": "upf-${site.name}", "releaseName": "${site.name}"}))
                .unwrap();
        assert_eq!(placed.target_namespace.unwrap(), "upf-oslo");
        assert_eq!(placed.release_name.unwrap(), "oslo");
        for (template, fragment) in [
            (json!({"targetNamespace": "${loud}"}), "its targetNamespace, \"A\", must"),
            (json!({"package": "upf-${loud}"}), "package or source is the same at every site"),
            (json!({"overrides": [{"chart": "${loud}"}]}), "an override's chart or namespace"),
            (json!({"values": {"a": "x".repeat(600 << 10)}}), "a site's may be 500 KiB"),
            (json!({"values": {"a": "x".repeat(1100 << 10)}}), "may be 1,024 KiB"),
        ] {
            let error = app(template).unwrap_err();
            assert!(error.message().contains(fragment), "{error}");
        }
    }
}
