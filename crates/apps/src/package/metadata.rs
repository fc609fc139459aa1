//! metadata.yaml.

use anyhow::{Context, Result, anyhow, bail, ensure};
use farside_api::app::{Need, NeedAction, Rules, Timing};
use farside_manifest::{Tree, parse_as, parse_document};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::files::refuse_placeholders;
use super::{ChartRule, METADATA, text_of, values_of};
use crate::versions::{numbers, pattern};

const ON_DEMAND: &str = "on-demand-reapply";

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
    upgrades: Option<Origins>,
    supported_k8s_version: Option<Bounds>,
}

#[derive(Deserialize)]
struct Origins {
    from_versions: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
struct Bounds {
    minimum: Option<String>,
    maximum: Option<String>,
}

/// The keys that have not been acted on yet.
struct Keys(Value);

impl Keys {
    fn take<T: DeserializeOwned>(&mut self, path: &str) -> Result<Option<T>> {
        let found = self.0.pointer_mut(&format!("/{}", path.replace('.', "/"))).map(Value::take);
        serde_json::from_value(found.unwrap_or_default())
            .map_err(|error| anyhow!("{path}: {error}"))
    }

    fn list<T: DeserializeOwned>(&mut self, path: &str) -> Result<Vec<T>> {
        Ok(self.take(path)?.unwrap_or_default())
    }

    fn flag(&mut self, path: &str) -> Result<Option<bool>> {
        let word = self
            .take::<Value>(path)?
            .map(|value| text_of(&value).unwrap_or_default().to_lowercase());
        match word.as_deref() {
            None => Ok(None),
            Some("true" | "yes") => Ok(Some(true)),
            Some("false" | "no") => Ok(Some(false)),
            Some(_) => bail!("{path} must be true or false"),
        }
    }

    /// Each key, or each key within one, that is left.
    fn left(&self) -> Vec<String> {
        let fields = |value: &Value| value.as_object().cloned().unwrap_or_default().into_iter();
        let mut left = Vec::new();
        for (key, value) in fields(&self.0) {
            if ["behavior", "upgrades", "k8s_upgrades", "supported_k8s_version", "farside"]
                .contains(&key.as_str())
                && value.is_object()
            {
                left.extend(
                    fields(&value)
                        .filter(|(_, v)| !v.is_null())
                        .map(|(inner, _)| format!("{key}.{inner}")),
                );
            } else if !value.is_null() {
                left.push(key);
            }
        }
        left
    }
}

impl Metadata {
    pub fn read(files: &Tree, warnings: &mut Vec<String>) -> Result<Self> {
        let text = files.get(METADATA).unwrap_or_default();
        refuse_placeholders(METADATA, text)?;
        let mut keys = Keys(values_of(parse_document(text)?)?);
        let versions: Versions = parse_as(text)
            .map_err(|_| anyhow!("app_version, supported_k8s_version and upgrades.from_versions must hold versions"))?
            .unwrap_or_default();
        let bounds = versions.supported_k8s_version.unwrap_or_default();
        for bound in [&bounds.minimum, &bounds.maximum].into_iter().flatten() {
            ensure!(
                !numbers(bound).is_empty(),
                "supported_k8s_version: {bound:?} is not a version"
            );
        }
        // The hub's repository takes the place of the one that helm_repo names.
        for read in [
            "app_version",
            "upgrades.from_versions",
            "supported_k8s_version.minimum",
            "supported_k8s_version.maximum",
            "helm_repo",
        ] {
            keys.take::<Value>(read)?;
        }
        let forbidden: Vec<String> = keys.list("behavior.forbidden_manual_operations")?;
        for other in forbidden.iter().filter(|word| !["remove", "delete"].contains(&word.as_str()))
        {
            warnings
                .push(format!("{METADATA}: only remove and delete can be forbidden, not {other}"));
        }
        let triggers = keys.0["behavior"]["evaluate_reapply"]["triggers"].as_array();
        let reapplies_on_demand =
            triggers.into_iter().flatten().any(|trigger| trigger["type"] == ON_DEMAND);
        let rules = Rules {
            keeps_overrides: keys.flag("maintain_user_overrides")?.unwrap_or(false),
            keeps_attributes: keys.flag("maintain_attributes")?.unwrap_or(false),
            auto_update: keys.flag("upgrades.auto_update")?.unwrap_or(true),
            from_versions: versions
                .upgrades
                .and_then(|origins| origins.from_versions)
                .unwrap_or_default(),
            no_rollback: keys.flag("upgrades.update_failure_no_rollback")?.unwrap_or(false),
            minimum_kubernetes: bounds.minimum,
            maximum_kubernetes: bounds.maximum,
            desired_state: keys.take("behavior.desired_state")?,
            forbids_remove: forbidden.iter().any(|word| word == "remove"),
            forbids_delete: forbidden.iter().any(|word| word == "delete"),
            reapplies_on_demand,
            dependencies: (keys.list::<Value>("dependent_apps")?.iter())
                .map(|entry| {
                    entry
                        .as_array()
                        .map_or(std::slice::from_ref(entry), Vec::as_slice)
                        .iter()
                        .map(need)
                        .collect()
                })
                .collect::<Result<_>>()
                .context("dependent_apps")?,
            exempt_dependents: (keys.list("dependent_parent_exceptions")?.iter().map(need))
                .collect::<Result<_>>()
                .context("dependent_parent_exceptions")?,
            pod_security: keys.take("farside.pod_security")?,
            platform_managed: keys.flag("behavior.platform_managed_app")?.unwrap_or(false),
            with_platform: (keys.flag("k8s_upgrades.auto_update")?.unwrap_or(true))
                .then_some(keys.take("k8s_upgrades.timing")?.unwrap_or(Timing::Post)),
        };
        let metadata = Self {
            name: keys.take("app_name")?.as_ref().and_then(text_of),
            version: versions.app_version.filter(|version| !version.is_empty()),
            disabled_charts: keys.list("disabled_charts")?,
            chart_rules: keys.list("farside.charts")?,
            rules,
        };
        warnings.extend(keys.left().iter().map(|key| match key.as_str() {
            "behavior.evaluate_reapply" => {
                format!("{METADATA}: {key} is not acted on, but for {ON_DEMAND}; apply it again after a change at the site")
            }
            _ => format!("{METADATA}: {key} is not acted on"),
        }));
        Ok(metadata)
    }
}

fn need(entry: &Value) -> Result<Need> {
    let name = text_of(&entry["name"]).context("each entry needs a name")?;
    let version = text_of(&entry["version"]).unwrap_or_else(|| ".*".into());
    ensure!(pattern(&version).is_some(), "the version of {name} is not a regular expression");
    let action = Option::<NeedAction>::deserialize(&entry["action"])
        .map_err(|error| anyhow!("the action for {name}: {error}"))?;
    Ok(Need { name, version, action: action.unwrap_or(NeedAction::Warn) })
}
