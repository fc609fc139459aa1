//! The layers of a release's values, and the overrides that commands store for the next operation.

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::app::{AppSpec, Override, Rules};
use farside_api::{Object, ObjectRef};
use farside_cluster::{Cluster, data_of};
use farside_manifest::Integers;
use farside_manifest::{leaves, merge_values, parse_document};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeSet;

use crate::package::{Package, Release};
use crate::{OWNER, names};

/// The key of a Secret of ours, which also gives the version of its format.
const KEY: &str = "v1.json";
pub(crate) const DECLARED_KEY: &str = "overrides.yaml";

/// What `farside app override` has stored. Like StarlingX's, it waits for the next operation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    /// New with each edit, so that a revision can say which edit it took in.
    pub(crate) edit: String,
    /// The AppPackage that they were given for.
    pub(crate) package: String,
    pub(crate) charts: Vec<StoredChart>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredChart {
    pub name: String,
    release_name: String,
    pub namespace: String,
    pub enabled: Option<bool>,
    pub values: Value,
    /// The paths of the integers that `--set` gave.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub integers: BTreeSet<String>,
}

impl Stored {
    /// A chart's name may differ between the two forms, and its release's name does not.
    pub fn of(&self, release: &Release) -> Option<&StoredChart> {
        let near = || self.charts.iter().filter(|chart| chart.namespace == release.namespace);
        near()
            .find(|chart| chart.release_name == release.release_name)
            .or_else(|| near().find(|chart| chart.name == release.name))
    }

    pub fn change(
        &mut self,
        release: &Release,
        change: impl FnOnce(&mut StoredChart) -> Result<()>,
    ) -> Result<StoredChart> {
        let before = self.of(release).cloned();
        self.charts.retain(|chart| Some(chart) != before.as_ref());
        let (enabled, values, integers) = before
            .map_or((None, json!({}), BTreeSet::new()), |before| {
                (before.enabled, before.values, before.integers)
            });
        let Release { name, release_name, namespace, .. } = release;
        let mut chart = StoredChart {
            name: name.clone(),
            release_name: release_name.clone(),
            namespace: namespace.clone(),
            enabled,
            values,
            integers,
        };
        change(&mut chart)?;
        let present = Integers::of(&chart.values);
        chart.integers = present
            .paths()
            .filter(|path| chart.integers.contains(*path))
            .map(String::from)
            .collect();
        self.charts.push(chart.clone());
        self.edit = farside_link::random_hex(8);
        Ok(chart)
    }

    /// What of them another package starts with.
    pub(crate) fn carried_to(mut self, package: &str, rules: &Rules, spec: &AppSpec) -> Self {
        if self.package != package {
            for chart in &mut self.charts {
                chart.enabled.take_if(|_| !spec.reuse_attributes.unwrap_or(rules.keeps_attributes));
                if !spec.reuse_user_overrides.unwrap_or(rules.keeps_overrides) {
                    chart.values = json!({});
                }
            }
            self.package = package.into();
        }
        self
    }

    /// `over` is the Secret as it was read, so that two edits at once lose neither.
    pub async fn save(&self, hub: &Cluster, app: &Object, over: Option<&Object>) -> Result<()> {
        let manifest = sealed(&names::stored_overrides(&app.reference()), app, self);
        match over {
            Some(over) => {
                let patch = json!({"metadata": {"resourceVersion": over.metadata.resource_version}, "data": manifest["data"]});
                hub.merge(&over.reference(), &patch).await?
            }
            None => hub.create(&Object::from_value(manifest)?).await?,
        };
        Ok(())
    }
}

/// A Secret of an App's that holds `content`.
pub(crate) fn sealed(name: &ObjectRef, app: &Object, content: &impl Serialize) -> Value {
    name.manifest(json!({
        "metadata": {"labels": {OWNER: app.name()}, "ownerReferences": app.as_owner()},
        "data": {KEY: BASE64_STANDARD.encode(json!(content).to_string())},
    }))
}

pub(crate) fn unsealed<T: DeserializeOwned>(secret: &Object) -> Result<T> {
    let content = data_of(secret, KEY).and_then(|bytes| serde_json::from_slice(&bytes).ok());
    content.with_context(|| {
        format!("{} is damaged, or is from a later Farside; restore it", secret.reference())
    })
}

/// The overrides in the Secret that `spec.overridesFrom` names.
pub(crate) fn declared_in(secret: &Object) -> Result<Vec<Override>> {
    let read = || {
        let text = data_of(secret, DECLARED_KEY)
            .with_context(|| format!("it has no key {DECLARED_KEY}"))?;
        let list = parse_document(&text)?;
        let keys = list
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_object)
            .flat_map(|entry| entry.keys());
        let is_known =
            |key: &String| ["chart", "namespace", "enabled", "values"].contains(&key.as_str());
        // serde's own message would quote the Secret.
        let malformed =
            "it must be a list of entries with chart, and any of namespace, enabled and values";
        ensure!(keys.into_iter().all(is_known), malformed);
        Option::<Vec<Override>>::deserialize(&list)
            .map(Option::unwrap_or_default)
            .map_err(|_| anyhow!(malformed))
    };
    read().with_context(|| format!("spec.overridesFrom: {}", secret.reference()))
}

/// What lies over one release's static values.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Setting {
    pub(crate) release_name: String,
    pub(crate) namespace: String,
    pub enabled: bool,
    pub system: Value,
    pub user: Value,
    /// The paths of the integers that `--set` gave.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) integers: BTreeSet<String>,
    /// The paths of the values that messages hide. Where that was not recorded, they hide all.
    #[serde(default)]
    pub(crate) masked: Option<BTreeSet<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Layer {
    Chart,
    Static,
    System,
    User,
}

/// One value, and the layer that set it.
#[derive(Debug, PartialEq, Serialize)]
pub struct Origin {
    pub path: String,
    pub value: Value,
    pub layer: Layer,
}

/// One for each release of the package. With no `facts`, its CEL is left out.
pub fn settings(
    package: &Package,
    facts: Option<&Value>,
    declared: &[Override],
    stored: &Stored,
) -> Result<Vec<Setting>> {
    let (mut settings, variables) = (Vec::new(), facts.map(|facts| json!({"site": facts})));
    for release in &package.releases {
        let (mut enabled, mut system) = (release.enabled, release.system_values.clone());
        if let Some(variables) = &variables {
            release
                .rules
                .iter()
                .try_for_each(|rule| rule.evaluate(variables, &mut enabled, &mut system))?;
        }
        let (release_name, namespace) = (release.release_name.clone(), release.namespace.clone());
        settings.push(Setting {
            release_name,
            namespace,
            enabled,
            system,
            user: json!({}),
            integers: BTreeSet::new(),
            masked: Some(BTreeSet::new()),
        });
    }
    for Override { chart, namespace, enabled, values } in declared {
        let at = package
            .release(chart, namespace.as_deref())
            .context("an override in the App's spec")?;
        settings[at].lay(*enabled, values.clone().into());
    }
    for (release, setting) in package.releases.iter().zip(&mut settings) {
        if let Some(chart) = stored.of(release) {
            setting.lay(chart.enabled, chart.values.clone());
            setting.integers.clone_from(&chart.integers);
            // Unlike an App's spec, these are kept in a Secret.
            let secret = leaves(&chart.values).into_iter().filter(|(_, leaf)| leaf.is_secret);
            setting.mask(secret.map(|(path, _)| path));
        }
    }
    Ok(settings)
}

impl Setting {
    fn lay(&mut self, enabled: Option<bool>, values: Value) {
        self.enabled = enabled.unwrap_or(self.enabled);
        merge_values(&mut self.user, values);
    }

    pub(crate) fn mask(&mut self, paths: impl Iterator<Item = String>) {
        self.masked.get_or_insert_default().extend(paths);
    }

    /// Those of the system's and the user's values that must not reach the chart as floats.
    pub fn integers(&self) -> Integers {
        Integers::large_or(&self.combined(), |path| self.integers.contains(path))
    }

    /// The system's values with the user's over them.
    pub fn combined(&self) -> Value {
        let mut combined = self.system.clone();
        merge_values(&mut combined, self.user.clone());
        combined
    }

    /// All that Helm is given.
    pub fn values(&self, release: &Release) -> Value {
        let mut values = release.static_values.clone();
        merge_values(&mut values, self.combined());
        values
    }

    /// With `confidential`, its values and whatever looks like a secret are masked.
    pub fn origins(
        &self,
        release: &Release,
        confidential: Option<&[Value]>,
    ) -> Result<Vec<Origin>> {
        let defaults = release
            .chart
            .as_ref()
            .map(|chart| chart.defaults())
            .transpose()
            .context("the chart's values.yaml")?;
        let mut merged = defaults.unwrap_or(json!({}));
        merge_values(&mut merged, self.values(release));
        let layers = [
            (Layer::User, &self.user),
            (Layer::System, &self.system),
            (Layer::Static, &release.static_values),
        ];
        let layers = layers.map(|(layer, values)| (layer, leaves(values)));
        let hidden: Option<Vec<_>> = confidential.map(|all| all.iter().map(leaves).collect());
        let is_hidden = |path: &str, is_secret| {
            hidden
                .as_ref()
                .is_some_and(|hidden| is_secret || hidden.iter().any(|set| set.contains_key(path)))
        };
        let origins = leaves(&merged).into_iter().map(|(path, leaf)| Origin {
            layer: layers
                .iter()
                .find(|(_, set)| set.contains_key(&path))
                .map_or(Layer::Chart, |(layer, _)| *layer),
            value: if is_hidden(&path, leaf.is_secret) { "***".into() } else { leaf.value.clone() },
            path,
        });
        Ok(origins.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::package::tests::armada;

    fn stored(release: &Release) -> Stored {
        let mut stored = Stored { package: "old".into(), ..Stored::default() };
        let change = |chart: &mut StoredChart| {
            (chart.enabled, chart.values) =
                (Some(false), json!({"d": "user", "password": "horse"}));
            Ok(())
        };
        stored.change(release, change).unwrap();
        stored
    }

    #[test]
    fn each_layer_wins_over_the_one_before() {
        let package = armada("farside: {charts: [{name: web, enabled: site.nodeCount > 1, system_overrides: {c: site.nodeCount, d: '1'}}]}").unwrap();
        let (at, facts) = (package.release("web", None).unwrap(), json!({"nodeCount": 1}));
        let release = &package.releases[at];
        let declared =
            [Override { chart: "p-web".into(), enabled: Some(true), ..Override::default() }];
        let setting = |declared, stored| {
            settings(&package, Some(&facts), declared, &stored).unwrap().remove(at)
        };
        assert!(
            !setting(&[], Stored::default()).enabled
                && setting(&declared, Stored::default()).enabled
        );
        let origins = setting(&declared, stored(release)).origins(release, Some(&[])).unwrap();
        let found: Vec<_> = origins
            .iter()
            .map(|origin| format!("{}={} {:?}", origin.path, origin.value, origin.layer))
            .collect();
        assert_eq!(
            found,
            [
                r#"a="chart" Chart"#,
                r#"b="static" Static"#,
                "c=1 System",
                r#"d="user" User"#,
                r#"password="***" User"#
            ]
        );
        let stray = [Override { chart: "wbe".into(), ..Override::default() }];
        assert!(
            format!("{:#}", settings(&package, None, &stray, &Stored::default()).unwrap_err())
                .contains("has no chart wbe")
        );
    }

    #[test]
    fn flags_beat_metadata_in_an_update() {
        let package = armada("").unwrap();
        let release = &package.releases[0];
        for (to, metadata, flag, keeps) in [
            ("old", false, Some(false), true),
            ("new", false, None, false),
            ("new", true, None, true),
            ("new", true, Some(false), false),
            ("new", false, Some(true), true),
        ] {
            let rules =
                Rules { keeps_overrides: metadata, keeps_attributes: metadata, ..Rules::default() };
            let spec = AppSpec {
                reuse_user_overrides: flag,
                reuse_attributes: flag,
                ..AppSpec::default()
            };
            let carried = stored(release).carried_to(to, &rules, &spec);
            let chart = carried.of(release).unwrap();
            assert_eq!((chart.enabled.is_some(), chart.values != json!({})), (keeps, keeps));
        }
    }
}
