//! Label selectors.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Object, Result, permanent};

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

/// As kubectl's `-l` takes it: `a=1,b!=2,c,!d,e in (x,y)`.
impl std::str::FromStr for LabelSelector {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut depth = 0;
        let parts = text.split(|c| {
            depth += i32::from(c == '(') - i32::from(c == ')');
            c == ',' && depth == 0
        });
        let tests: Option<_> =
            parts.filter(|_| !text.trim().is_empty()).map(Requirement::parse).collect();
        let invalid = || permanent!("{text:?} is not a selector; write it like a=1,b!=2");
        let tests = tests.ok_or_else(invalid)?;
        Ok(Self { match_expressions: Some(tests), ..Self::default() })
    }
}

impl LabelSelector {
    pub fn matches(&self, object: &Object) -> bool {
        self.matches_by(|key| object.label(key))
    }

    /// `label` gives the value of a key.
    pub fn matches_by<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.match_labels.iter().flatten().all(|(key, value)| label(key) == Some(value))
            && self.match_expressions.iter().flatten().all(|test| test.holds(label(&test.key)))
    }

    pub fn is_empty(&self) -> bool {
        self.match_labels.iter().flatten().count() + self.match_expressions.iter().flatten().count()
            == 0
    }

    pub fn check(&self) -> Result<()> {
        self.unknown_field().map_or(Ok(()), |part| {
            Err(permanent!("{part} is not part of a selector; use matchLabels or matchExpressions"))
        })
    }

    /// A part that is neither `matchLabels` nor `matchExpressions`.
    pub fn unknown_field(&self) -> Option<&str> {
        self.unknown.keys().next().map(String::as_str)
    }
}

impl Requirement {
    fn parse(text: &str) -> Option<Self> {
        use Operator::*;
        let signs = [(" notin ", NotIn), (" in ", In), ("!=", NotIn), ("==", In), ("=", In)];
        let compared =
            signs.iter().find_map(|(sign, op)| Some((text.split_once(sign)?, sign, *op)));
        let (key, operator, values) = match (compared, text.trim().strip_prefix('!')) {
            (Some(((key, list), sign, operator)), _) if sign.starts_with(' ') => {
                (key, operator, list.trim().strip_prefix('(')?.strip_suffix(')')?)
            }
            (Some(((key, value), _, operator)), _) => (key, operator, value),
            (None, Some(key)) => (key, DoesNotExist, ""),
            (None, None) => (text, Exists, ""),
        };
        let is_key = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
        let key = Some(key.trim()).filter(|key| !key.is_empty() && key.chars().all(is_key))?;
        let values = Some(values.split(',').map(|value| value.trim().into()).collect());
        Some(Self { key: key.into(), operator, values })
    }

    fn holds(&self, label: Option<&str>) -> bool {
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
    use serde_json::json;

    use super::*;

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
        for (text, expected) in [
            ("", Some(true)),
            ("nf=upf, !site", Some(true)),
            ("nf in (amf, upf),nf", Some(true)),
            ("nf!=upf", Some(false)),
            ("nf notin (upf)", Some(false)),
            ("nf in upf", None),
            ("a>1", None),
        ] {
            let parsed = text.parse::<LabelSelector>().ok();
            assert_eq!(parsed.map(|parsed| parsed.matches(&object)), expected, "{text}");
        }
    }
}
