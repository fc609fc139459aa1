//! A release's values.

use farside_api::flux::{HelmReleaseSpec, MOSTLY_PUBLIC, Reason, ValuesKind, ValuesRef, given};
use farside_api::sha256_hex;
use farside_cluster::data_of;
use farside_manifest::{SetMode, leaves, merge_values, parse_document, set_values};
use serde_json::{Value, json};

use super::Pass;
use crate::halt::Halt;
use farside_manifest::Secrets;

pub(super) struct Values {
    pub merged: Value,
    pub secrets: Secrets,
}

impl Values {
    pub async fn of(pass: &Pass<'_>, spec: &HelmReleaseSpec) -> Result<Self, Halt> {
        let mut values = Self { merged: json!({}), secrets: Secrets::default() };
        for from in &spec.values_from {
            let (name, key) = (
                from.kind.named(pass.object.namespace(), &from.name),
                given(&from.values_key).unwrap_or("values.yaml"),
            );
            let fault = |why: String| {
                Halt::Blocked(Reason::ValuesError, format!("spec.valuesFrom: {name} {why}"))
            };
            let mut found = pass.referred(&name).await?;
            // Whoever made both a moment ago must not see a failure because our watch lags.
            if found.is_none() {
                found = pass.engine.clusters.hub().get(&name).await?.map(Into::into);
            }
            let text = match found.as_ref().map(|found| data_of(found, key)) {
                Some(Some(text)) => text,
                _ if from.optional => continue,
                Some(None) => {
                    return Err(fault(format!("has no key {key}; add it, or set valuesKey")));
                }
                None => return Err(fault("does not exist; create it, or mark it optional".into())),
            };
            let layer = lay(&mut values.merged, from, &text)
                .map_err(|why| fault(format!("under {key}: {why}")))?;
            if found.is_some_and(|found| found.annotation(MOSTLY_PUBLIC) == Some("true")) {
                leaves(&layer)
                    .values()
                    .filter(|leaf| leaf.is_secret)
                    .for_each(|leaf| values.secrets.note(leaf.value));
            } else if from.kind == ValuesKind::Secret {
                values.secrets.note(&layer);
            }
        }
        merge_values(&mut values.merged, spec.values.clone().into());
        Ok(values)
    }

    pub fn digest(&self) -> String {
        format!("sha256:{}", sha256_hex(self.merged.to_string().as_bytes()))
    }
}

/// Lays one entry's text over `values`, and gives what it added.
fn lay(values: &mut Value, from: &ValuesRef, text: &[u8]) -> Result<Value, String> {
    let Some(path) = given(&from.target_path) else {
        return match parse_document(text).map_err(|error| error.to_string())? {
            _ if from.literal => Err("literal needs a targetPath".into()),
            Value::Null => Ok(Value::Null),
            layer @ Value::Object(_) => {
                merge_values(values, layer.clone());
                Ok(layer)
            }
            _ => Err("it must hold a map of values, unless targetPath says where it goes".into()),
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
    let mut alone = json!({});
    for values in [values, &mut alone] {
        set_values(values, &format!("{path}={text}"), mode)
            .map_err(|error| format!("{error}, or set literal"))?;
    }
    Ok(alone)
}
