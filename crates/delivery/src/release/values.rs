//! A release's values, and keeping the secret ones out of messages.

use farside_api::flux::{HelmReleaseSpec, Reason, ValuesKind, given};
use farside_api::{ObjectRef, kinds, sha256_hex};
use farside_cluster::data_of;
use farside_manifest::{merge_values, parse_document};
use serde_json::{Value, json};

use super::Pass;
use crate::halt::Halt;

/// Hiding shorter texts, such as `1` or `on`, would garble every message.
const SHORTEST_SECRET: usize = 4;

pub(super) struct Values {
    pub merged: Value,
    secrets: Vec<String>,
}

impl Values {
    pub async fn of(pass: &Pass<'_>, spec: &HelmReleaseSpec) -> Result<Self, Halt> {
        let mut values = Self { merged: json!({}), secrets: Vec::new() };
        for from in &spec.values_from {
            let kind =
                if from.kind == ValuesKind::Secret { kinds::SECRET } else { kinds::CONFIG_MAP };
            let (name, key) = (
                ObjectRef::new(kind, pass.object.namespace(), &from.name),
                given(&from.values_key).unwrap_or("values.yaml"),
            );
            let fault = |why: String| {
                Halt::Blocked(Reason::ValuesError, format!("spec.valuesFrom: {name} {why}"))
            };
            let text = match pass.referred(&name).await?.map(|found| data_of(&found, key)) {
                Some(Some(text)) => text,
                _ if from.optional => continue,
                Some(None) => {
                    return Err(fault(format!("has no key {key}; add it, or set valuesKey")));
                }
                None => return Err(fault("does not exist; create it, or mark it optional".into())),
            };
            match parse_document(&text).map_err(|error| fault(format!("under {key}: {error}")))? {
                Value::Null => {}
                layer @ Value::Object(_) => {
                    if from.kind == ValuesKind::Secret {
                        scalars(&layer, &mut values.secrets);
                    }
                    merge_values(&mut values.merged, layer);
                }
                _ => return Err(fault(format!("must hold a map of values under {key}"))),
            }
        }
        merge_values(&mut values.merged, spec.values.clone().into());
        values.secrets.retain(|secret| secret.len() >= SHORTEST_SECRET);
        values.secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Ok(values)
    }

    pub fn digest(&self) -> String {
        format!("sha256:{}", sha256_hex(self.merged.to_string().as_bytes()))
    }

    /// Helm and the API server quote the values that they find fault with.
    pub fn redact(&self, message: &str) -> String {
        self.secrets.iter().fold(message.into(), |message, secret| message.replace(secret, "***"))
    }
}

/// Line by line, as a message may wrap or escape a text of several.
fn scalars(value: &Value, into: &mut Vec<String>) {
    match value {
        Value::String(text) => into.extend(text.lines().map(|line| line.trim().into())),
        Value::Number(number) => into.push(number.to_string()),
        Value::Array(items) => items.iter().for_each(|item| scalars(item, into)),
        Value::Object(fields) => fields.values().for_each(|field| scalars(field, into)),
        Value::Null | Value::Bool(_) => {}
    }
}
