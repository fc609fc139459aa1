//! `healthCheckExprs`: a user's own rules for kinds that do not follow kstatus.

use farside_api::flux::{HealthExpression, given};
use farside_api::{Kind, Object};
use farside_cluster::health::{Health, Status};
use farside_expression::Expression;
use serde::Deserialize;
use serde_json::json;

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
    pub fn of(owner: &Object) -> Result<Self, String> {
        let compile = |(index, item)| {
            let place = format!("spec.healthCheckExprs[{index}]");
            let written =
                HealthExpression::deserialize(item).map_err(|error| format!("{place}: {error}"))?;
            let mut tests = Vec::new();
            for (field, text, status) in [
                ("inProgress", given(&written.in_progress), Status::InProgress),
                ("failed", given(&written.failed), Status::Failed),
                ("current", Some(&written.current), Status::Current),
            ] {
                let Some(text) = text else { continue };
                let test =
                    Expression::compile(text).map_err(|why| format!("{place}.{field}: {why}"))?;
                tests.push((field, test, status));
            }
            Ok(Rule {
                kind: Kind::new(written.api_version, written.kind.unwrap_or_default()),
                tests,
            })
        };
        let rules = owner.items("/spec/healthCheckExprs").iter().enumerate();
        rules.map(compile).collect::<Result<_, String>>().map(Self)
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
    pub(crate) fn judge(&self, object: &Object) -> Option<Health> {
        let rule = self.rule(&object.type_of())?;
        let verdict =
            |status, message: String| Some(Health::new(status, "HealthCheckExprs", message));
        if object
            .integer("/status/observedGeneration")
            .is_some_and(|seen| seen != object.generation())
        {
            let message = format!("generation {} is not observed yet", object.generation());
            return verdict(Status::InProgress, message);
        }
        let variables = json!(object);
        for (field, test, status) in &rule.tests {
            match test.holds(&variables) {
                Ok(false) => {}
                Ok(true) => return verdict(*status, format!("its {field} expression is true")),
                // A new object often lacks the fields that are read.
                Err(why) => {
                    return verdict(Status::InProgress, format!("its {field} expression: {why}"));
                }
            }
        }
        verdict(Status::InProgress, "its current expression is false".into())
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
        let rules = HealthRules::of(&object(json!({"spec": {"healthCheckExprs": rules}}))).unwrap();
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
            let judged = json!({"apiVersion": api_version, "kind": kind, "metadata": {"generation": 2}, "status": status});
            assert_eq!(
                rules.judge(&object(judged)).map(|health| health.status),
                expected,
                "{kind} {status}"
            );
        }
    }
}
