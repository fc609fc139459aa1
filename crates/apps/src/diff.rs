//! What differs between two sets of manifests, with secrets masked.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::ObjectRef;
use farside_manifest::{Redactor, leaves};
use serde::Serialize;
use serde_json::Value;

const MASK: &str = "***";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Add,
    Change,
    Remove,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct ObjectChange {
    pub object: String,
    pub action: Action,
    pub fields: Vec<FieldChange>,
}

/// For a multi-line string, only the lines that differ are given.
#[derive(Debug, PartialEq, Serialize)]
pub struct FieldChange {
    pub path: String,
    pub before: Vec<String>,
    pub after: Vec<String>,
}

/// Knows what to hide: whatever the Secrets hold, and values whose keys suggest a secret.
pub struct Differ {
    secrets: Redactor,
    paths: BTreeSet<String>,
}

fn is_secret_data(object: &Value, path: &str) -> bool {
    object["kind"] == "Secret" && (path.starts_with("data") || path.starts_with("stringData"))
}

impl Differ {
    /// Every value in `confidential` is hidden, as is any other value at the same path.
    pub fn with_redacted<'a>(
        documents: impl IntoIterator<Item = &'a Value>,
        confidential: &[Value],
    ) -> Self {
        let mut secrets = Redactor::default();
        let paths: BTreeSet<_> =
            confidential.iter().flat_map(|values| leaves(values).into_keys()).collect();
        for document in documents {
            for (path, leaf) in leaves(document) {
                let text = leaf.value.as_str().map_or_else(|| leaf.value.to_string(), String::from);
                if !leaf.value.is_boolean()
                    && (leaf.is_secret || paths.contains(&path) || is_secret_data(document, &path))
                {
                    let decoded = BASE64_STANDARD.decode(&text).ok();
                    let decoded = decoded.and_then(|bytes| String::from_utf8(bytes).ok());
                    let encoded = BASE64_STANDARD.encode(&text);
                    secrets.add_secret(&serde_json::json!([encoded, decoded, text]));
                }
            }
        }
        Self { secrets, paths }
    }

    pub fn redact(&self, message: &str) -> String {
        self.secrets.redact(message)
    }

    pub fn fields(&self, before: &Value, after: &Value) -> Vec<FieldChange> {
        let old = leaves(before);
        let new = leaves(after);
        let paths: BTreeSet<_> = old.keys().chain(new.keys()).collect();
        let change = |path: &String| {
            let sides = [old.get(path), new.get(path)];
            if let [Some(a), Some(b)] = sides
                && farside_manifest::same_values(a.value, b.value)
            {
                return None;
            }
            let is_hidden = self.paths.contains(path)
                || sides.iter().flatten().any(|leaf| leaf.is_secret)
                || [before, after].iter().any(|object| is_secret_data(object, path));
            let [a, b] = sides.map(|leaf| match leaf.map(|leaf| leaf.value) {
                None => Vec::new(),
                Some(Value::String(text)) if text.contains('\n') && !is_hidden => {
                    text.lines().map(String::from).collect()
                }
                Some(value) => vec![value.to_string()],
            });
            let lines_only_in = |side: &[String], other: &[String]| {
                let lines = side.iter().filter(|line| !other.contains(line));
                lines.map(|line| if is_hidden { MASK.into() } else { self.redact(line) }).collect()
            };
            let before = lines_only_in(&a, &b);
            let after = lines_only_in(&b, &a);
            Some(FieldChange { path: path.clone(), before, after })
        };
        paths.into_iter().filter_map(change).collect()
    }

    pub fn objects(&self, before: &[Value], after: &[Value]) -> Vec<ObjectChange> {
        let mut pairs = BTreeMap::<_, [Option<&Value>; 2]>::new();
        for (side, manifests) in [before, after].into_iter().enumerate() {
            for manifest in manifests {
                pairs.entry(ObjectRef::from_manifest(manifest).to_string()).or_default()[side] =
                    Some(manifest);
            }
        }
        let changes = pairs.into_iter().map(|(object, pair)| match pair {
            [Some(old), Some(new)] => {
                ObjectChange { object, action: Action::Change, fields: self.fields(old, new) }
            }
            [None, _] => ObjectChange { object, action: Action::Add, fields: Vec::new() },
            [_, None] => ObjectChange { object, action: Action::Remove, fields: Vec::new() },
        });
        changes
            .filter(|change| change.action != Action::Change || !change.fields.is_empty())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn manifests(password: &str, port: u16) -> Vec<Value> {
        vec![
            json!({"kind": "Secret", "metadata": {"name": "s"}, "data": {"x": BASE64_STANDARD.encode(password)}}),
            json!({"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"conf": format!("same\nurl = db://me:{password}@db\nport = {port}\n")}}),
            json!({"kind": "Pod", "metadata": {"name": "p"}, "env": [{"name": "DB_PASSWORD", "value": format!("{port}{port}")}]}),
        ]
    }

    proptest! {
        #[test]
        fn changes_show_and_secrets_do_not(old in "[F-K]{6,12}", new in "[L-R]{6,12}") {
            let before = manifests(&old, 80);
            let after = manifests(&new, 81);
            let differ = Differ::with_redacted(before.iter().chain(&after), &[]);
            prop_assert_eq!(differ.objects(&before, &before), []);
            let changes = differ.objects(&before, &after);
            prop_assert_eq!(changes.len(), 3);
            prop_assert_eq!(&changes[0].fields[0].after, &["url = db://me:***@db", "port = 81"]);
            let printed = json!(changes).to_string();
            for secret in [&old, &new, &BASE64_STANDARD.encode(&new), "8181"] {
                prop_assert!(!printed.contains(secret), "{printed}");
            }
        }
    }
}
