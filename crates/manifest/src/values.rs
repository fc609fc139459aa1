//! Helm values: merging and comparing.

use serde_json::Value;

/// Lays `over` on `base`: maps merge deeply, while lists and scalars are replaced.
pub fn merge_values(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                merge_values(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, over) => *base = over,
    }
}

/// Equality that survives Helm's storage, which holds every number as a float.
pub fn same_values(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same_values(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(k, a)| b.get(k).is_some_and(|b| same_values(a, b)))
        }
        _ => a == b,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn maps_merge_and_all_else_is_replaced() {
        let mut base = json!({"a": {"x": 1, "y": 2}, "list": [1, 2], "gone": 1, "flat": 1});
        let over = json!({"a": {"y": 3}, "list": [9], "gone": null, "flat": {"z": 1}});
        merge_values(&mut base, over);
        let merged = json!({"a": {"x": 1, "y": 3}, "list": [9], "gone": null, "flat": {"z": 1}});
        assert_eq!(base, merged);
    }

    #[test]
    fn numbers_compare_by_value() {
        assert!(same_values(&json!({"n": [1.0]}), &json!({"n": [1]})));
        assert!(!same_values(&json!({"n": "1"}), &json!({"n": 1})));
        assert!(!same_values(&json!({}), &json!({"n": null})));
    }

    fn values() -> impl Strategy<Value = Value> {
        any::<u8>().prop_map(Value::from).prop_recursive(3, 16, 3, |inner| {
            prop::collection::btree_map("[ab]", inner, 0..3).prop_map(|map| json!(map))
        })
    }

    proptest! {
        #[test]
        fn merging_twice_changes_nothing(mut base in values(), over in values()) {
            merge_values(&mut base, over.clone());
            let once = base.clone();
            merge_values(&mut base, over);
            prop_assert_eq!(base, once);
        }
    }
}
