//! A release's values.

use std::collections::BTreeSet;

use farside_api::flux::{
    HelmReleaseSpec, MASKED_PATHS, MOSTLY_PUBLIC, Reason, ValuesKind, ValuesRef, non_empty,
};
use farside_api::{Error, Object, Result, permanent, sha256_hex};
use farside_cluster::data_value;
use farside_manifest::{
    Integers, Redactor, SetMode, leaves, merge_values, parse_document, set_values, with_floats,
};
use serde_json::{Value, json};

use super::Context;
use crate::error::{ReconcileResult, blocked};

pub(super) struct Values {
    pub merged: Value,
    /// Those that a `targetPath` gave. As in Flux, every other number is a float.
    pub integers: Integers,
    pub secrets: Redactor,
}

/// One entry of `valuesFrom`.
struct ValuesLayer {
    values: Value,
    /// For one with a `targetPath`, what `--set` would be given.
    assignment: Option<(String, SetMode)>,
}

impl Values {
    pub async fn load(ctx: &Context<'_>, spec: &HelmReleaseSpec) -> ReconcileResult<Self> {
        let mut layers = Vec::new();
        let mut secrets = Redactor::default();
        for from in &spec.values_from {
            let name = from.kind.object_ref(ctx.object.namespace(), &from.name);
            let key = non_empty(&from.values_key).unwrap_or("values.yaml");
            let invalid = |cause: &str| {
                blocked(Reason::ValuesError, format!("spec.valuesFrom: {name} {cause}"))
            };
            let mut found = ctx.get_referenced(&name).await?;
            // Whoever made both a moment ago must not see a failure because our watch lags.
            if found.is_none() {
                found = ctx.hub().get(&name).await?.map(Into::into);
            }
            let (text, object) = match found.map(|found| (data_value(&found, key), found)) {
                Some((Some(text), object)) => (text, object),
                _ if from.optional => continue,
                Some(_) => {
                    return Err(invalid(&format!("has no key {key}; add it, or set valuesKey")));
                }
                None => return Err(invalid("does not exist; create it, or mark it optional")),
            };
            let layer = ValuesLayer::read(from, &text)
                .map_err(|cause| invalid(&format!("under {key}: {cause}")))?;
            if from.kind == ValuesKind::Secret {
                collect_secrets(&mut secrets, &object, &layer.values);
            }
            layers.push(layer);
        }
        let inline = spec.values.clone().into();
        let has_integers = layers.iter().any(|layer| layer.assignment.is_some());
        let integers = has_integers.then(|| Integers::all(&combine(&layers, &inline, with_floats)));
        let merged = combine(&layers, &inline, Value::clone);
        Ok(Self { merged, integers: integers.unwrap_or_default(), secrets })
    }

    pub fn digest(&self) -> String {
        format!("sha256:{}", sha256_hex(self.merged.to_string().as_bytes()))
    }
}

/// All of a user's Secret is masked. One that an App made says which of its values are secret.
fn collect_secrets(secrets: &mut Redactor, object: &Object, values: &Value) {
    let listed = data_value(object, MASKED_PATHS)
        .and_then(|paths| serde_json::from_slice::<BTreeSet<String>>(&paths).ok());
    let is_mostly_public = object.annotation(MOSTLY_PUBLIC) == Some("true");
    for (path, leaf) in leaves(values) {
        let is_secret = match &listed {
            Some(paths) => paths.contains(&path),
            None => leaf.is_secret || !is_mostly_public,
        };
        if is_secret {
            secrets.add_secret(leaf.value);
        }
    }
}

impl ValuesLayer {
    fn read(from: &ValuesRef, text: &[u8]) -> Result<Self> {
        let Some(path) = non_empty(&from.target_path) else {
            return match parse_document(text).map_err(Error::permanent)? {
                _ if from.literal => Err(permanent!("literal needs a targetPath")),
                Value::Null => Ok(Self { values: json!({}), assignment: None }),
                values @ Value::Object(_) => Ok(Self { values, assignment: None }),
                _ => Err(permanent!(
                    "it must hold a map of values, unless targetPath says where it goes"
                )),
            };
        };
        let text = String::from_utf8_lossy(text);
        let is_quoted =
            ['"', '\''].iter().any(|quote| text.starts_with(*quote) && text.ends_with(*quote));
        let (text, mode) = match () {
            () if from.literal => (&*text, SetMode::Literal),
            () if is_quoted => (text.trim_matches(['"', '\'']), SetMode::Text),
            () => (&*text, SetMode::Typed),
        };
        let assignment = format!("{path}={text}");
        let mut values = json!({});
        set_values(&mut values, &assignment, mode)
            .map_err(|error| permanent!("{error}, or set literal"))?;
        Ok(Self { values, assignment: Some((assignment, mode)) })
    }
}

/// The layers in order, with the inline values over them, and each `targetPath` over those. `read`
/// is applied to all that does not come by a `targetPath`.
fn combine(layers: &[ValuesLayer], inline: &Value, read: fn(&Value) -> Value) -> Value {
    let mut merged = json!({});
    let mut inline = read(inline);
    for layer in layers {
        let Some((assignment, mode)) = &layer.assignment else {
            merge_values(&mut merged, read(&layer.values));
            continue;
        };
        let before = merged.clone();
        merge_values(&mut merged, inline.clone());
        // It was tried on no values, and more values cannot make it fail.
        let _ = set_values(&mut merged, assignment, *mode);
        copy_back(&mut inline, &before, &merged);
    }
    merge_values(&mut merged, inline);
    merged
}

/// Gives each inline value what a `targetPath` made of it, and leaves out what lower layers gave.
fn copy_back(inline: &mut Value, lower: &Value, merged: &Value) {
    match inline {
        Value::Object(fields) if lower.is_object() && merged.is_object() => {
            for (key, field) in fields {
                copy_back(field, &lower[key], &merged[key]);
            }
        }
        _ => *inline = merged.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is a `targetPath`, or an empty one, and its text.
    fn layers(entries: &[(&str, &str)]) -> Vec<ValuesLayer> {
        let layer = |(path, text): &(&str, &str)| {
            let from = json!({"kind": "Secret", "name": "a", "targetPath": path});
            ValuesLayer::read(&serde_json::from_value(from).unwrap(), text.as_bytes()).unwrap()
        };
        entries.iter().map(layer).collect()
    }

    #[test]
    fn a_target_path_wins_over_inline_values_which_win_over_the_rest() {
        let yaml = |text: &str| parse_document(text.as_bytes()).unwrap();
        for (entries, inline, expected) in [
            (&[("", "{a: 1, b: 1}")][..], "a: 2", "{a: 2, b: 1}"),
            (&[("a", "x")], "a: inline", "a: x"),
            (&[("a.b", "x"), ("a.c", "y")], "a: {b: 0, c: 0}", "a: {b: x, c: 'y'}"),
            (&[("a[0].k", "x")], "a: [{'n': 1}]", "a: [{'n': 1, k: x}]"),
            (&[("", "a: {l: [1, 2]}"), ("a.l[0]", "x")], "a: {b: 1}", "a: {b: 1, l: [x, 2]}"),
            (&[("a", "x"), ("", "{a: later, b: later}")], "b: 1", "{a: later, b: 1}"),
            (&[("a.b", "x"), ("", "a: {b: later}")], "a: {b: 1}", "a: {b: x}"),
        ] {
            let combined = combine(&layers(entries), &yaml(inline), Value::clone);
            assert_eq!(combined, yaml(expected), "{entries:?}");
        }
    }

    #[test]
    fn only_a_target_path_gives_an_integer() {
        let entries = [("a", "1"), ("b", "2"), ("c", "'3'"), ("", "{b: 4, d: 5}")];
        let typed = combine(&layers(&entries), &json!({"e": 6}), with_floats);
        assert!(Integers::all(&typed).flags().eq(["--set=a=1"]));
    }
}
