//! A document as a flat list of paths and values.

use std::collections::BTreeMap;

use serde_json::Value;

/// A scalar, or an empty map or list.
pub struct Leaf<'a> {
    pub value: &'a Value,
    /// Its key, or one above it, suggests a password or the like.
    pub is_secret: bool,
}

/// By path, written as the left side of Helm's `--set`.
pub fn leaves(document: &Value) -> BTreeMap<String, Leaf<'_>> {
    let mut found = BTreeMap::new();
    collect(document, String::new(), false, &mut found);
    found.remove("");
    found
}

fn suggests_secret(key: &str) -> bool {
    let key = key.to_lowercase();
    let only_names_one =
        ["name", "ref", "pullsecrets", "topologykey"].iter().any(|end| key.ends_with(end));
    let words = ["passw", "passphrase", "secret", "token", "credential", "private", "community"];
    let is_key = key.len() > 3 && ["key", "pass", "pwd", "pw"].iter().any(|end| key.ends_with(end));
    !only_names_one && (is_key || words.iter().any(|word| key.contains(word)))
}

fn collect<'a>(
    value: &'a Value,
    path: String,
    is_secret: bool,
    found: &mut BTreeMap<String, Leaf<'a>>,
) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            let is_secret_variable = value["name"].as_str().is_some_and(suggests_secret);
            for (key, field) in fields {
                let is_secret =
                    is_secret || suggests_secret(key) || (is_secret_variable && key == "value");
                let dot = if path.is_empty() { "" } else { "." };
                let key = key.replace('.', "\\.");
                collect(field, format!("{path}{dot}{key}"), is_secret, found);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                collect(item, format!("{path}[{index}]"), is_secret, found);
            }
        }
        Value::String(text) => {
            // An address such as mysql://user:password@host.
            let authority =
                text.split_once("://").and_then(|(_, rest)| rest.split(['/', ' ']).next());
            let login = authority.and_then(|authority| authority.split_once('@'));
            let has_password = login.is_some_and(|(login, _)| login.contains(':'));
            let shows_one = text.contains("PRIVATE KEY") || (has_password && !text.contains('\n'));
            found.insert(path, Leaf { value, is_secret: is_secret || shows_one });
        }
        _ => drop(found.insert(path, Leaf { value, is_secret: is_secret && value.is_number() })),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_are_told_by_their_keys_and_shapes() {
        let document = json!({
            "auth": {"adminPassword": 1, "secretName": "a", "apiKey": "b", "useToken": true}, "a.b": [{"key": "c"}],
            "env": [{"name": "DB_PASS", "value": "d"}], "db": "mysql://me:e@host/", "web": "http://host/@me", "none": {},
        });
        let found = leaves(&document);
        let paths = |is_secret| {
            found
                .iter()
                .filter(|(_, leaf)| leaf.is_secret == is_secret)
                .map(|(path, _)| path.as_str())
                .collect::<Vec<_>>()
        };
        assert_eq!(paths(true), ["auth.adminPassword", "auth.apiKey", "db", "env[0].value"]);
        assert_eq!(
            paths(false),
            [r"a\.b[0].key", "auth.secretName", "auth.useToken", "env[0].name", "none", "web"]
        );
    }
}
