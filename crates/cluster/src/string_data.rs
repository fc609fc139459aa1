//! The API server copies a Secret's `stringData` into `data`, where no field manager owns it. So a
//! key that a later apply leaves out would stay for good.

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::{ObjectRef, kinds};
use serde_json::Value;

/// A Secret's manifest with its `stringData` given as `data`. `None` for any other manifest, and for
/// one that the server should refuse as it is.
pub fn fold_string_data(manifest: &Value) -> Option<Value> {
    let strings = manifest["stringData"].as_object()?;
    let has_map = manifest["data"].is_object() || manifest["data"].is_null();
    if !ObjectRef::from_manifest(manifest).kind.is(&kinds::SECRET) || !has_map {
        return None;
    }
    let mut folded = manifest.clone();
    for (key, value) in strings {
        let text = if value.is_null() { "" } else { value.as_str()? };
        folded["data"][key] = BASE64_STANDARD.encode(text).into();
    }
    folded.as_object_mut()?.remove("stringData");
    Some(folded)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn strings_win_over_data_and_a_malformed_secret_is_left_alone() {
        let secret = |body| ObjectRef::new(kinds::SECRET, "n", "a").manifest(body);
        let both = json!({"data": {"a": "eA==", "b": "eA=="}, "stringData": {"b": "y", "c": null}});
        let folded = json!({"data": {"a": "eA==", "b": "eQ==", "c": ""}});
        assert_eq!(fold_string_data(&secret(both)), Some(secret(folded)));
        for body in [json!({"stringData": {"a": 1}}), json!({"stringData": {"a": "x"}, "data": 1})]
        {
            assert_eq!(fold_string_data(&secret(body)), None);
        }
    }
}
