//! `healthCheckExprs`: a user's own rules for kinds that do not follow kstatus.

use farside_api::flux::{HealthExpression, non_empty};
use farside_api::{Kind, Object, Result, permanent};
use farside_cluster::health::{Health, Status};
use farside_expression::Expression;
use serde::Deserialize;
use serde_json::json;

farside_api::views! {
    struct OwnerSpec { health_check_exprs: Vec<serde_json::Value> }
}

#[derive(Default)]
pub struct HealthRules(Vec<Rule>);

struct Rule {
    /// With an empty name, every kind of the group.
    kind: Kind,
    /// In the order in which they are asked.
    tests: Vec<(&'static str, Expression, Status)>,
}

impl HealthRules {
    /// Those of a Kustomization or a HelmRelease.
    pub fn from_object(owner: &Object) -> Result<Self> {
        let compile = |(index, item)| {
            let path = format!("spec.healthCheckExprs[{index}]");
            let expressions = HealthExpression::deserialize(item)
                .map_err(|error| permanent!("{path}: {error}"))?;
            let mut tests = Vec::new();
            for (field, text, status) in [
                ("inProgress", non_empty(&expressions.in_progress), Status::InProgress),
                ("failed", non_empty(&expressions.failed), Status::Failed),
                ("current", Some(&expressions.current), Status::Current),
            ] {
                let Some(text) = text else { continue };
                let test =
                    Expression::compile(text).map_err(|why| permanent!("{path}.{field}: {why}"))?;
                tests.push((field, test, status));
            }
            let kind = Kind::new(expressions.api_version, expressions.kind.unwrap_or_default());
            Ok(Rule { kind, tests })
        };
        let rules = owner.spec_view::<OwnerSpec>().health_check_exprs.into_iter().enumerate();
        rules.map(compile).collect::<Result<_>>().map(Self)
    }

    fn rule(&self, kind: &Kind) -> Option<&Rule> {
        let is_for_group =
            |rule: &&Rule| rule.kind.name.is_empty() && rule.kind.group() == kind.group();
        self.0.iter().find(|rule| rule.kind.is(kind)).or_else(|| self.0.iter().find(is_for_group))
    }

    pub(crate) fn covers(&self, kind: &Kind) -> bool {
        self.rule(kind).is_some()
    }

    /// `None` if no rule is for its kind.
    pub(crate) fn health(&self, object: &Object) -> Option<Health> {
        let rule = self.rule(&object.gvk())?;
        let result =
            |status, message: String| Some(Health::new(status, "HealthCheckExprs", message));
        if object.observed_generation().is_some_and(|observed| observed != object.generation()) {
            let message = format!("generation {} is not observed yet", object.generation());
            return result(Status::InProgress, message);
        }
        let variables = json!(object);
        for (field, test, status) in &rule.tests {
            match test.evaluate_bool(&variables) {
                Ok(false) => {}
                Ok(true) => return result(*status, format!("its {field} expression is true")),
                // A new object often lacks the fields that are read.
                Err(why) => {
                    return result(Status::InProgress, format!("its {field} expression: {why}"));
                }
            }
        }
        result(Status::InProgress, "its current expression is false".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_true_expression_of_the_closest_rule_decides() {
        let rules = json!([
            {"apiVersion": "vendor.example/v9", "current": "false"},
            {"apiVersion": "vendor.example/v9", "kind": "Upf", "inProgress": "status.busy", "failed": "status.broken", "current": "status.up"},
        ]);
        let object = |value| Object::from_value(value).unwrap();
        let rules = HealthRules::from_object(&object(json!({"spec": {"healthCheckExprs": rules}})))
            .unwrap();
        let state = |busy, broken, up| json!({"busy": busy, "broken": broken, "up": up});
        let behind = json!({"observedGeneration": 1, "busy": false, "broken": false, "up": true});
        for (api_version, kind, status, expected) in [
            ("vendor.example/v1", "Upf", state(true, true, true), Some(Status::InProgress)),
            ("vendor.example/v1", "Upf", state(false, true, true), Some(Status::Failed)),
            ("vendor.example/v1", "Upf", state(false, false, true), Some(Status::Current)),
            ("vendor.example/v1", "Upf", state(false, false, false), Some(Status::InProgress)),
            ("vendor.example/v1", "Upf", json!({}), Some(Status::InProgress)),
            ("vendor.example/v1", "Upf", behind, Some(Status::InProgress)),
            ("vendor.example/v1", "Amf", state(false, false, true), Some(Status::InProgress)),
            ("other.example/v1", "Upf", state(false, false, true), None),
        ] {
            let manifest = json!({"apiVersion": api_version, "kind": kind, "metadata": {"generation": 2}, "status": status});
            let found = rules.health(&object(manifest)).map(|health| health.status);
            assert_eq!(found, expected, "{kind} {status}");
        }
    }
}
