//! Helm reads every number in a values file as a float, and prints one of a million or more with an
//! exponent. Only `--set` gives a chart an integer.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::set::{MAX_DEPTH, MAX_INDEX};

/// Go prints a float from here on as `1e+06`.
const LEAST_WITH_EXPONENT: u64 = 1_000_000;
/// Helm's records hold floats, which tell no two integers apart past this.
const GREATEST_EXACT: u64 = 1 << 53;
/// Flux's CRD refuses a longer `targetPath`.
const MAX_TARGET_PATH_BYTES: usize = 250;

/// The values that must reach a chart as integers, by their paths as `--set` takes them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Integers(BTreeMap<String, i64>);

impl Integers {
    /// Every integer in `values` that `--set` can name.
    pub fn all(values: &Value) -> Self {
        let mut integers = Self::default();
        integers.collect(values, "", 0);
        integers
    }

    /// Those that a float would garble, and those whose paths are `typed`.
    pub fn large_or_typed(values: &Value, typed: impl Fn(&str) -> bool) -> Self {
        let mut integers = Self::all(values);
        integers.0.retain(|path, n| n.unsigned_abs() >= LEAST_WITH_EXPONENT || typed(path));
        integers
    }

    pub fn large(values: &Value) -> Self {
        Self::large_or_typed(values, |_| false)
    }

    fn collect(&mut self, value: &Value, path: &str, depth: usize) {
        match value {
            _ if depth > MAX_DEPTH => {}
            Value::Number(number) => self.0.extend(number.as_i64().map(|n| (path.into(), n))),
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate().take(MAX_INDEX + 1) {
                    self.collect(item, &format!("{path}[{index}]"), depth + 1);
                }
            }
            Value::Object(fields) => {
                for (key, field) in fields.iter().filter(|(key, _)| !key.is_empty()) {
                    let dot = if path.is_empty() { "" } else { "." };
                    self.collect(field, &format!("{path}{dot}{}", escaped(key)), depth + 1);
                }
            }
            _ => {}
        }
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Whether a change to one of them could go unseen in Helm's record.
    pub fn any_inexact(&self) -> bool {
        self.0.values().any(|n| n.unsigned_abs() >= GREATEST_EXACT)
    }

    /// For helm, beside a file that holds all the values.
    pub fn flags(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(path, n)| format!("--set={path}={n}"))
    }

    /// The `targetPath` and the text of one `valuesFrom` entry that sets them all. Flux reads
    /// `<targetPath>=<text>` as one `--set`, so the text can go on to the other paths.
    pub fn target_path(&self) -> Option<(&str, String)> {
        let fits_crd = |path: &str| {
            path.len() <= MAX_TARGET_PATH_BYTES
                && path.chars().all(|c| c.is_ascii_alphanumeric() || r"_-./\[]".contains(c))
        };
        let (first, n) = self.0.iter().min_by_key(|(path, _)| !fits_crd(path))?;
        let others = self.0.iter().filter(|(path, _)| *path != first);
        let others: String = others.map(|(path, n)| format!(",{path}={n}")).collect();
        Some((first, format!("{n}{others}")))
    }
}

fn escaped(key: &str) -> String {
    let escape = |c| r"\.,=[]".contains(c).then_some('\\').into_iter().chain([c]);
    key.chars().flat_map(escape).collect()
}

/// `values` as Helm reads them from a file.
pub fn with_floats(values: &Value) -> Value {
    match values {
        Value::Number(number) => number.as_f64().into(),
        Value::Array(items) => items.iter().map(with_floats).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| (key.clone(), with_floats(field))).collect()
        }
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{SetMode, set_values};

    #[test]
    fn only_what_a_float_garbles_is_large() {
        let values = json!({"a.b": [999_999, -1_000_000], "c": {"d": 1e6, "e": "1000000", "f": 7}});
        assert!(Integers::large(&values).flags().eq([r"--set=a\.b[1]=-1000000"]));
        let with_typed = Integers::large_or_typed(&values, |path| path == "c.f");
        assert_eq!(with_typed.target_path(), Some((r"a\.b[1]", "-1000000,c.f=7".into())));
    }

    fn values() -> impl Strategy<Value = Value> {
        let map = |inner| prop::collection::btree_map(r"[a.,=\[\]{}\\ é]{1,3}", inner, 0..3);
        let nested = any::<i64>().prop_map(Value::from).prop_recursive(3, 16, 3, move |inner| {
            let list = prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from);
            prop_oneof![list, map(inner).prop_map(|map| json!(map))]
        });
        nested.prop_map(|inner| json!({"top": inner}))
    }

    proptest! {
        #[test]
        fn one_target_path_restores_every_integer(values in values()) {
            let mut read = with_floats(&values);
            if let Some((path, text)) = Integers::all(&values).target_path() {
                set_values(&mut read, &format!("{path}={text}"), SetMode::Typed).unwrap();
            }
            prop_assert_eq!(read, values);
        }
    }
}
