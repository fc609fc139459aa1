//! Compiles a Product's checks, and resolves their arguments for one instance.

use farside_api::product::{Check, CheckScope, Probe, Severity};
use farside_api::{Result, permanent};
use serde_json::{Value, json};

use super::cel::Cel;
use crate::discovery::probes::{Minimum, ProbeArgs, probe_info};

pub(super) struct CompiledCheck {
    spec: Check,
    when: Option<Cel>,
    minimum: Option<Cel>,
    names: Option<Cel>,
    custom: Option<CustomCheck>,
}

/// A check that the Product writes in CEL.
#[derive(Clone)]
pub(crate) struct CustomCheck {
    pub expression: Cel,
    pub found: Option<Cel>,
    pub needs: String,
}

pub(crate) enum Rule {
    Probe(ProbeArgs),
    Custom(CustomCheck),
}

pub(crate) struct ResolvedCheck {
    pub name: String,
    pub scope: CheckScope,
    pub severity: Severity,
    /// `None` if its `when` is false for this instance.
    pub rule: Option<Rule>,
    pub remedy: Option<String>,
}

/// Whether a check has a use for one of its fields.
#[derive(Clone, Copy)]
enum Usage {
    Forbidden,
    Optional,
    Required,
}

fn compile_check(check: &Check, path: &str) -> Result<CompiledCheck> {
    use Usage::*;
    let info = check.probe.map(probe_info);
    let is_custom = check.expression.is_some();
    if info.is_some() == is_custom {
        return Err(permanent!("{path}: give one of probe and expression"));
    }
    let allow = |is_allowed| if is_allowed { Optional } else { Forbidden };
    let custom_requires = |otherwise| if is_custom { Required } else { otherwise };
    let is_on_nodes = info.is_some_and(|info| info.scope != CheckScope::Cluster)
        && check.scope != Some(CheckScope::Cluster);
    let minimum = info.and_then(|info| info.default_minimum);
    let minimum = if minimum == Some("") { Required } else { allow(minimum.is_some()) };
    for (field, is_given, usage) in [
        ("name", check.name.is_some(), custom_requires(Optional)),
        ("scope", check.scope.is_some(), allow(is_custom || is_on_nodes)),
        ("minimum", check.minimum.is_some(), minimum),
        ("names", check.names.is_some(), allow(info.is_some_and(|info| info.takes_names))),
        ("variable", check.variable.is_some(), allow(check.probe == Some(Probe::Cni))),
        ("found", check.found.is_some(), allow(is_custom)),
        ("needs", check.needs.is_some(), custom_requires(Forbidden)),
        ("remedy", check.remedy.is_some(), custom_requires(Optional)),
    ] {
        let problem = match usage {
            Forbidden if is_given => "this check has no use for that; remove it",
            Required if !is_given => "this check needs it",
            Forbidden | Optional | Required => continue,
        };
        return Err(permanent!("{path}.{field}: {problem}"));
    }
    let cel = |field: &str, text| Cel::compile_optional(format!("{path}.{field}"), text);
    // One word that starts with a digit, such as 16Gi, is a literal and not CEL.
    let is_literal =
        |text: &str| text.starts_with(|c: char| c.is_ascii_digit()) && !text.contains(' ');
    let minimum = check.minimum.as_ref().map(|minimum| match json!(minimum) {
        Value::String(text) if !is_literal(&text) => text,
        literal => literal.to_string(),
    });
    let found = cel("found", &check.found)?;
    let needs = check.needs.clone().unwrap_or_default();
    let custom = |expression| CustomCheck { expression, found, needs };
    Ok(CompiledCheck {
        spec: check.clone(),
        when: cel("when", &check.when)?,
        minimum: cel("minimum", &minimum)?,
        names: cel("names", &check.names)?,
        custom: cel("expression", &check.expression)?.map(custom),
    })
}

pub(super) fn compile(checks: &[Check]) -> Result<Vec<CompiledCheck>> {
    let mut compiled = Vec::new();
    for (index, check) in checks.iter().enumerate() {
        let path = format!("spec.checks[{index}]");
        compiled.push(compile_check(check, &path)?);
        if checks[..index].iter().any(|earlier| earlier.name() == check.name()) {
            let duplicate = format!("another check is called {}", check.name());
            return Err(permanent!("{path}.name: {duplicate}; give this one a name"));
        }
    }
    Ok(compiled)
}

impl CompiledCheck {
    pub fn resolve(&self, variables: &Value) -> Result<ResolvedCheck> {
        let spec = &self.spec;
        let info = spec.probe.map(probe_info);
        let applies = self.when.as_ref().map_or(Ok(true), |when| when.evaluate_bool(variables))?;
        let rule = match spec.probe {
            _ if !applies => None,
            Some(probe) => Some(Rule::Probe(self.probe_args(probe, variables)?)),
            None => self.custom.clone().map(Rule::Custom),
        };
        let scope = spec.scope.or(info.map(|info| info.scope)).unwrap_or(CheckScope::Cluster);
        let severity = spec.severity.or(info.map(|info| info.severity)).unwrap_or(Severity::Warn);
        Ok(ResolvedCheck { name: spec.name(), scope, severity, rule, remedy: spec.remedy.clone() })
    }

    fn probe_args(&self, probe: Probe, variables: &Value) -> Result<ProbeArgs> {
        let default = probe_info(probe).default_minimum.unwrap_or("0");
        let mut minimum = Minimum::parse(probe, default).unwrap_or_default();
        if let Some(cel) = &self.minimum {
            let value = cel.evaluate(variables)?;
            let text = value.as_str().map_or(value.to_string(), String::from);
            let invalid =
                permanent!("{}: it must be like 4 or 16Gi, or for Doca like 2.9.2", cel.path);
            minimum = Minimum::parse(probe, &text).ok_or(invalid)?;
        }
        let mut names = Vec::new();
        if let Some(cel) = &self.names {
            let invalid = |_| permanent!("{}: it must give a name, or a list of names", cel.path);
            match cel.evaluate(variables)? {
                Value::String(name) => names.extend((!name.is_empty()).then_some(name)),
                list => names = serde_json::from_value(list).map_err(invalid)?,
            }
        }
        Ok(ProbeArgs { probe, minimum, names, variable: self.spec.variable.clone() })
    }
}
