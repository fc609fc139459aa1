//! metadata.yaml.

use anyhow::{Context, Result, anyhow, bail, ensure};
use farside_api::app::{AppDependency, DependencyAction, Rules, Timing};
use farside_manifest::{Tree, parse_as, parse_document};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::placeholders::reject_placeholders;
use super::{ChartRule, METADATA, into_values, one_or_many, scalar_text};
use crate::versions::{numbers, pattern};

const ON_DEMAND: &str = "on-demand-reapply";
const SECTIONS: &[&str] =
    &["behavior", "upgrades", "k8s_upgrades", "supported_k8s_version", "farside"];

pub(super) struct Metadata {
    pub name: Option<String>,
    pub version: Option<String>,
    pub disabled_charts: Vec<String>,
    pub rules: Rules,
    pub chart_rules: Vec<ChartRule>,
}

/// The keys that hold versions, read as they are written: as a number, 1.30 would be 1.3.
#[derive(Default, Deserialize)]
struct Versions {
    app_version: Option<String>,
    upgrades: Option<Upgrades>,
    supported_k8s_version: Option<KubernetesBounds>,
}

#[derive(Deserialize)]
struct Upgrades {
    from_versions: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
struct KubernetesBounds {
    minimum: Option<String>,
    maximum: Option<String>,
}

/// The keys that have not been read yet. Those left at the end become warnings.
struct UnreadKeys(Value);

impl UnreadKeys {
    fn take<T: DeserializeOwned>(&mut self, path: &str) -> Result<Option<T>> {
        let found = self.0.pointer_mut(&format!("/{}", path.replace('.', "/"))).map(Value::take);
        serde_json::from_value(found.unwrap_or_default())
            .map_err(|error| anyhow!("{path}: {error}"))
    }

    fn list<T: DeserializeOwned>(&mut self, path: &str) -> Result<Vec<T>> {
        Ok(self.take(path)?.unwrap_or_default())
    }

    fn flag(&mut self, path: &str) -> Result<Option<bool>> {
        let value = self.take::<Value>(path)?;
        let text = value.map(|value| scalar_text(&value).unwrap_or_default().to_lowercase());
        match text.as_deref() {
            None => Ok(None),
            Some("true" | "yes") => Ok(Some(true)),
            Some("false" | "no") => Ok(Some(false)),
            Some(_) => bail!("{path} must be true or false"),
        }
    }

    /// The unread keys, with nested ones as `section.key`.
    fn unread(&self) -> Vec<String> {
        let fields = |value: &Value| value.as_object().cloned().unwrap_or_default().into_iter();
        let mut unread = Vec::new();
        for (key, value) in fields(&self.0) {
            if SECTIONS.contains(&key.as_str()) && value.is_object() {
                let nested = fields(&value).filter(|(_, value)| !value.is_null());
                unread.extend(nested.map(|(inner, _)| format!("{key}.{inner}")));
            } else if !value.is_null() {
                unread.push(key);
            }
        }
        unread
    }
}

impl Metadata {
    pub fn read(files: &Tree, warnings: &mut Vec<String>) -> Result<Self> {
        let text = files.get(METADATA).unwrap_or_default();
        reject_placeholders(METADATA, text)?;
        let mut keys = UnreadKeys(into_values(parse_document(text)?)?);
        let versions: Versions = parse_as(text)
            .map_err(|_| anyhow!("app_version, supported_k8s_version and upgrades.from_versions must hold versions"))?
            .unwrap_or_default();
        let bounds = versions.supported_k8s_version.unwrap_or_default();
        for bound in [&bounds.minimum, &bounds.maximum].into_iter().flatten() {
            let is_version = !numbers(bound).is_empty();
            ensure!(is_version, "supported_k8s_version: {bound:?} is not a version");
        }
        // These were read above.
        keys.take::<Value>("app_version")?;
        keys.take::<Value>("upgrades.from_versions")?;
        keys.take::<Value>("supported_k8s_version.minimum")?;
        keys.take::<Value>("supported_k8s_version.maximum")?;
        // The hub's repository takes the place of the one that helm_repo names.
        keys.take::<Value>("helm_repo")?;
        let forbidden: Vec<String> = keys.list("behavior.forbidden_manual_operations")?;
        for other in forbidden.iter().filter(|text| !["remove", "delete"].contains(&text.as_str()))
        {
            warnings
                .push(format!("{METADATA}: only remove and delete can be forbidden, not {other}"));
        }
        let triggers = keys.0["behavior"]["evaluate_reapply"]["triggers"].as_array();
        let reapplies_on_demand =
            triggers.into_iter().flatten().any(|trigger| trigger["type"] == ON_DEMAND);
        let from_versions = versions.upgrades.and_then(|upgrades| upgrades.from_versions);
        let rules = Rules {
            keeps_overrides: keys.flag("maintain_user_overrides")?.unwrap_or(false),
            keeps_attributes: keys.flag("maintain_attributes")?.unwrap_or(false),
            auto_update: keys.flag("upgrades.auto_update")?.unwrap_or(true),
            from_versions: from_versions.unwrap_or_default(),
            no_rollback: keys.flag("upgrades.update_failure_no_rollback")?.unwrap_or(false),
            minimum_kubernetes: bounds.minimum,
            maximum_kubernetes: bounds.maximum,
            desired_state: keys.take("behavior.desired_state")?,
            forbids_remove: forbidden.iter().any(|text| text == "remove"),
            forbids_delete: forbidden.iter().any(|text| text == "delete"),
            reapplies_on_demand,
            dependencies: (keys.list::<Value>("dependent_apps")?.iter())
                .map(|entry| parse_dependencies(one_or_many(entry)))
                .collect::<Result<_>>()
                .context("dependent_apps")?,
            exempt_dependents: parse_dependencies(&keys.list("dependent_parent_exceptions")?)
                .context("dependent_parent_exceptions")?,
            pod_security: keys.take("farside.pod_security")?,
            platform_managed: keys.flag("behavior.platform_managed_app")?.unwrap_or(false),
            with_platform: (keys.flag("k8s_upgrades.auto_update")?.unwrap_or(true))
                .then_some(keys.take("k8s_upgrades.timing")?.unwrap_or(Timing::Post)),
        };
        let metadata = Self {
            name: keys.take("app_name")?.as_ref().and_then(scalar_text),
            version: versions.app_version.filter(|version| !version.is_empty()),
            disabled_charts: keys.list("disabled_charts")?,
            chart_rules: keys.list("farside.charts")?,
            rules,
        };
        warnings.extend(keys.unread().iter().map(|key| match key.as_str() {
            "behavior.evaluate_reapply" => {
                format!("{METADATA}: {key} is not acted on, but for {ON_DEMAND}; apply it again after a change at the site")
            }
            _ => format!("{METADATA}: {key} is not acted on"),
        }));
        Ok(metadata)
    }
}

fn parse_dependencies(entries: &[Value]) -> Result<Vec<AppDependency>> {
    entries.iter().map(parse_dependency).collect()
}

fn parse_dependency(entry: &Value) -> Result<AppDependency> {
    let name = scalar_text(&entry["name"]).context("each entry needs a name")?;
    let version = scalar_text(&entry["version"]).unwrap_or_else(|| ".*".into());
    ensure!(pattern(&version).is_some(), "the version of {name} is not a regular expression");
    let action = Option::<DependencyAction>::deserialize(&entry["action"])
        .map_err(|error| anyhow!("the action for {name}: {error}"))?;
    Ok(AppDependency { name, version, action: action.unwrap_or(DependencyAction::Warn) })
}
