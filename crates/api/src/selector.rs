//! Label selectors.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Object;

/// Chooses objects by their labels. Every part must match, so an empty selector matches all.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LabelSelector {
    /// Labels that must have exactly these values.
    match_labels: Option<BTreeMap<String, String>>,
    /// Further tests of labels.
    match_expressions: Option<Vec<Requirement>>,
    // A misspelt part would otherwise vanish and leave a selector that matches everything.
    #[serde(flatten, skip_serializing)]
    #[schemars(skip)]
    unknown: BTreeMap<String, serde_json::Value>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
struct Requirement {
    /// The label to test.
    key: String,
    /// The test.
    operator: Operator,
    /// The values for In and NotIn.
    values: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl LabelSelector {
    pub fn matches(&self, object: &Object) -> bool {
        let equal = |(key, value): (&String, &String)| object.label(key) == Some(value);
        self.match_labels.iter().flatten().all(equal)
            && self.match_expressions.iter().flatten().all(|test| test.holds(object))
    }

    /// A part that is neither `matchLabels` nor `matchExpressions`.
    pub fn unknown_part(&self) -> Option<&str> {
        self.unknown.keys().next().map(String::as_str)
    }
}

impl Requirement {
    fn holds(&self, object: &Object) -> bool {
        let label = object.label(&self.key);
        let listed = self.values.iter().flatten().any(|value| Some(value.as_str()) == label);
        match self.operator {
            Operator::In => listed,
            Operator::NotIn => !listed,
            Operator::Exists => label.is_some(),
            Operator::DoesNotExist => label.is_none(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn selects_as_kubernetes_does() {
        let object = Object::from_value(json!({"metadata": {"labels": {"nf": "upf"}}})).unwrap();
        let test = |key, operator, values| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        for (selector, expected) in [
            (json!({}), true),
            (json!({"matchLabels": {"nf": "upf"}}), true),
            (json!({"matchLabels": {"nf": "upf", "site": "a"}}), false),
            (test("nf", "In", json!(["amf", "upf"])), true),
            (test("nf", "NotIn", json!(["upf"])), false),
            (test("site", "NotIn", json!(["a"])), true),
            (test("site", "Exists", json!(null)), false),
            (test("site", "DoesNotExist", json!(null)), true),
        ] {
            let parsed: LabelSelector = serde_json::from_value(selector.clone()).unwrap();
            assert_eq!(parsed.matches(&object), expected, "{selector}");
        }
    }
}
