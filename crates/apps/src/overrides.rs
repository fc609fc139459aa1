//! The layers of a release's values, and the overrides that commands store for the next operation.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::Object;
use farside_api::app::{AppSpec, Override, Rules};
use farside_cluster::{Cluster, data_value};
use farside_manifest::{Integers, leaves, merge_values, parse_document};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::package::{Package, Release};
use crate::{names, secret};

pub(crate) const OVERRIDES_KEY: &str = "overrides.yaml";

/// What `farside app override` has stored. Like StarlingX's, it waits for the next operation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    /// New with each edit, so that a revision can record which edit it includes.
    pub(crate) edit: String,
    /// The AppPackage that they were given for.
    pub(crate) package: String,
    pub(crate) charts: Vec<StoredChart>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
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
    /// A chart's name may differ between the two formats, but its release name does not.
    pub fn get(&self, release: &Release) -> Option<&StoredChart> {
        let charts = || self.charts.iter().filter(|chart| chart.namespace == release.namespace);
        let by_release = charts().find(|chart| chart.release_name == release.release_name);
        by_release.or_else(|| charts().find(|chart| chart.name == release.name))
    }

    pub fn change(
        &mut self,
        release: &Release,
        change: impl FnOnce(&mut StoredChart) -> Result<()>,
    ) -> Result<StoredChart> {
        let before = self.get(release).cloned();
        self.charts.retain(|chart| Some(chart) != before.as_ref());
        let Release { name, release_name, namespace, .. } = release;
        let mut chart =
            before.unwrap_or_else(|| StoredChart { values: json!({}), ..Default::default() });
        chart.name.clone_from(name);
        chart.release_name.clone_from(release_name);
        chart.namespace.clone_from(namespace);
        change(&mut chart)?;
        let present = Integers::all(&chart.values);
        chart.integers.retain(|path| present.paths().any(|present| present == path));
        self.charts.push(chart.clone());
        self.edit = farside_link::random_hex(8);
        Ok(chart)
    }

    /// The overrides that are kept in an update to `package`.
    pub(crate) fn carry_over(mut self, package: &str, rules: &Rules, spec: &AppSpec) -> Self {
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

    /// `existing` is the Secret as it was read, so that a concurrent edit conflicts and is not lost.
    pub async fn save(&self, hub: &Cluster, app: &Object, existing: Option<&Object>) -> Result<()> {
        let secret = secret::encode(&names::stored_overrides(&app.object_ref()), app, self);
        match existing {
            Some(existing) => {
                let patch = json!({"metadata": {"resourceVersion": existing.metadata.resource_version}, "data": secret.data});
                hub.merge_patch(&existing.object_ref(), &patch).await?
            }
            None => hub.create(&secret).await?,
        };
        Ok(())
    }
}

/// The overrides in the Secret that `spec.overridesFrom` names.
pub(crate) fn parse_overrides_secret(secret: &Object) -> Result<Vec<Override>> {
    let read = || {
        let text = data_value(secret, OVERRIDES_KEY)
            .with_context(|| format!("it has no key {OVERRIDES_KEY}"))?;
        let list = parse_document(&text)?;
        let entries = list.as_array().into_iter().flatten().filter_map(Value::as_object);
        let mut keys = entries.flat_map(|entry| entry.keys());
        let is_known =
            |key: &String| ["chart", "namespace", "enabled", "values"].contains(&key.as_str());
        // serde's own message would quote the Secret.
        let malformed =
            "it must be a list of entries with chart, and any of namespace, enabled and values";
        ensure!(keys.all(is_known), malformed);
        let overrides = Option::deserialize(&list).map_err(|_| anyhow!(malformed))?;
        Ok(overrides.unwrap_or_default())
    };
    read().with_context(|| format!("spec.overridesFrom: {}", secret.object_ref()))
}

/// The layers that are merged over one release's static values.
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
    /// The paths of the values that messages redact. If this was not recorded, all are redacted.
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
    let mut settings = Vec::new();
    let variables = json!({"site": facts});
    for release in &package.releases {
        let mut setting = Setting {
            release_name: release.release_name.clone(),
            namespace: release.namespace.clone(),
            enabled: release.enabled,
            system: release.system_values.clone(),
            user: json!({}),
            integers: BTreeSet::new(),
            masked: Some(BTreeSet::new()),
        };
        for rule in release.rules.iter().filter(|_| facts.is_some()) {
            rule.evaluate(&variables, &mut setting.enabled, &mut setting.system)?;
        }
        settings.push(setting);
    }
    for Override { chart, namespace, enabled, values } in declared {
        let index = package
            .release(chart, namespace.as_deref())
            .context("an override in the App's spec")?;
        settings[index].merge(*enabled, values.clone().into());
    }
    for (release, setting) in package.releases.iter().zip(&mut settings) {
        if let Some(chart) = stored.get(release) {
            setting.merge(chart.enabled, chart.values.clone());
            setting.integers.clone_from(&chart.integers);
            // Unlike an App's spec, these are kept in a Secret.
            let secret = leaves(&chart.values).into_iter().filter(|(_, leaf)| leaf.is_secret);
            setting.mask(secret.map(|(path, _)| path));
        }
    }
    Ok(settings)
}

impl Setting {
    fn merge(&mut self, enabled: Option<bool>, values: Value) {
        self.enabled = enabled.unwrap_or(self.enabled);
        merge_values(&mut self.user, values);
    }

    pub(crate) fn mask(&mut self, paths: impl Iterator<Item = String>) {
        self.masked.get_or_insert_default().extend(paths);
    }

    /// Those of the system's and the user's values that must not reach the chart as floats.
    pub fn integers(&self) -> Integers {
        Integers::large_or_typed(&self.combined(), |path| self.integers.contains(path))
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

    /// With `secrets`, their values and whatever looks like a secret are masked.
    pub fn origins(&self, release: &Release, secrets: Option<&[Value]>) -> Result<Vec<Origin>> {
        let defaults = release.chart.as_ref().map_or(Ok(json!({})), |chart| chart.defaults());
        let mut merged = defaults.context("the chart's values.yaml")?;
        merge_values(&mut merged, self.values(release));
        let layers = [
            (Layer::User, leaves(&self.user)),
            (Layer::System, leaves(&self.system)),
            (Layer::Static, leaves(&release.static_values)),
        ];
        let hidden: Vec<_> = secrets.unwrap_or_default().iter().map(leaves).collect();
        let origins = leaves(&merged).into_iter().map(|(path, leaf)| {
            let layer = layers.iter().find(|(_, set)| set.contains_key(&path));
            let is_secret = leaf.is_secret || hidden.iter().any(|set| set.contains_key(&path));
            let value =
                if is_secret && secrets.is_some() { "***".into() } else { leaf.value.clone() };
            Origin { path, value, layer: layer.map_or(Layer::Chart, |(layer, _)| *layer) }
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
            chart.enabled = Some(false);
            chart.values = json!({"d": "user", "password": "horse"});
            Ok(())
        };
        stored.change(release, change).unwrap();
        stored
    }

    #[test]
    fn each_layer_wins_over_the_one_before() {
        let package = armada("farside: {charts: [{name: web, enabled: site.nodeCount > 1, system_overrides: {c: site.nodeCount, d: '1'}}]}").unwrap();
        let index = package.release("web", None).unwrap();
        let facts = json!({"nodeCount": 1});
        let release = &package.releases[index];
        let declared =
            [Override { chart: "p-web".into(), enabled: Some(true), ..Override::default() }];
        let setting = |declared, stored| {
            settings(&package, Some(&facts), declared, &stored).unwrap().remove(index)
        };
        assert!(!setting(&[], Stored::default()).enabled);
        assert!(setting(&declared, Stored::default()).enabled);
        let origins = setting(&declared, stored(release)).origins(release, Some(&[])).unwrap();
        let describe = |Origin { path, value, layer }| format!("{path}={value} {layer:?}");
        assert_eq!(
            Vec::from_iter(origins.into_iter().map(describe)).join(", "),
            r#"a="chart" Chart, b="static" Static, c=1 System, d="user" User, password="***" User"#
        );
        let misspelled = [Override { chart: "wbe".into(), ..Override::default() }];
        let error = settings(&package, None, &misspelled, &Stored::default()).unwrap_err();
        assert!(format!("{error:#}").contains("has no chart wbe"));
    }

    #[test]
    fn spec_flags_override_metadata_in_an_update() {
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
            let spec = AppSpec { reuse_attributes: flag, ..AppSpec::default() };
            let spec = AppSpec { reuse_user_overrides: flag, ..spec };
            let carried = stored(release).carry_over(to, &rules, &spec);
            let chart = carried.get(release).unwrap();
            assert_eq!((chart.enabled.is_some(), chart.values != json!({})), (keeps, keeps));
        }
    }
}
