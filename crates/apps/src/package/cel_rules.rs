//! What a package computes from a site's facts, in place of its Python plugins.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use farside_api::permanent;
use farside_expression::Expression;
use farside_manifest::set_value;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Release;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ChartRule {
    name: String,
    namespace: Option<String>,
    enabled: Option<Cel>,
    /// By path, written as the left side of `--set`.
    #[serde(default)]
    system_overrides: BTreeMap<String, Cel>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Value")]
struct Cel(Expression);

impl TryFrom<Value> for Cel {
    type Error = farside_api::Error;

    /// YAML has already read a plain `true` or `3`, which are CEL too.
    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        Expression::compile(&text).map(Self).map_err(|error| permanent!("`{text}`: {error}"))
    }
}

impl ChartRule {
    pub(super) fn attach(self, releases: &mut [Release]) -> Result<()> {
        for path in self.system_overrides.keys() {
            set_value(&mut json!({}), path, Value::Null)
                .with_context(|| format!("farside.charts: {path}"))?;
        }
        let Self { name, namespace, .. } = &self;
        let is_named = |release: &&mut Release| release.matches_name(name, namespace.as_deref());
        let mut named: Vec<_> = releases.iter_mut().filter(is_named).collect();
        ensure!(!named.is_empty(), "farside.charts: there is no chart {name}; correct its name");
        named.iter_mut().for_each(|release| release.rules.push(self.clone()));
        Ok(())
    }

    pub fn evaluate(&self, facts: &Value, enabled: &mut bool, values: &mut Value) -> Result<()> {
        let location =
            |field: &str| format!("metadata.yaml: farside.charts: {}: {field}", self.name);
        if let Some(Cel(test)) = &self.enabled {
            *enabled = test.evaluate_bool(facts).with_context(|| location("enabled"))?;
        }
        for (path, Cel(expression)) in &self.system_overrides {
            let value = expression.evaluate(facts).with_context(|| location(path))?;
            set_value(values, path, value)?;
        }
        Ok(())
    }
}
