//! Refusing the fields that the engine does not implement.

use farside_api::Object;
use farside_api::flux::{self, Reason};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{ReconcileResult, invalid_spec, stalled};

/// Values that Flux's own CRDs and CLI fill in, and that ask for what the engine does anyway.
const DEFAULTS: &[(&str, &str)] = &[
    ("spec.provider", "generic"),
    ("spec.gitImplementation", "go-git"),
    ("spec.gitImplementation", "libgit2"),
    ("spec.validation", "none"),
    ("spec.validation", "client"),
    ("spec.validation", "server"),
    ("spec.postRenderStrategy", "combined"),
    ("spec.upgrade.chartNameChangeStrategy", "InPlaceUpdate"),
];

/// Ignoring one of these could delete what was meant to stay. No other holds a deletion up.
const AFFECT_DELETION: &[&str] = &["spec.uninstall", "spec.kubeConfig"];

pub(crate) fn supported_spec<T: DeserializeOwned>(object: &Object) -> ReconcileResult<T> {
    let (spec, unknown) = object.spec_and_unknown_fields().map_err(invalid_spec)?;
    let is_set = |path: &String| {
        let value = object.body.pointer(&format!("/{}", path.replace('.', "/")));
        value.is_none_or(|value| !is_default(path, value))
    };
    let is_relevant = |path: &String| {
        !object.is_deleting() || AFFECT_DELETION.iter().any(|field| path.starts_with(field))
    };
    let unsupported: Vec<_> = unknown.into_iter().filter(is_set).filter(is_relevant).collect();
    if unsupported.is_empty() {
        return Ok(spec);
    }
    let message = format!(
        "the embedded engine does not support {}; check the spelling, remove it, or run Flux",
        unsupported.join(", ")
    );
    Err(stalled(Reason::UnsupportedField, message))
}

/// What the engine would refuse in an object's spec, with no cluster.
pub fn check_fields(object: &Object) -> farside_api::Result<()> {
    let checked = match object.kind.as_str() {
        "GitRepository" => supported_spec::<flux::GitRepositorySpec>(object).map(drop),
        "HelmRepository" => supported_spec::<flux::HelmRepositorySpec>(object).map(drop),
        "OCIRepository" => supported_spec::<flux::OciRepositorySpec>(object).map(drop),
        "Kustomization" => supported_spec::<flux::KustomizationSpec>(object).map(drop),
        "HelmRelease" => supported_spec::<flux::HelmReleaseSpec>(object).map(drop),
        "Receiver" => supported_spec::<flux::ReceiverSpec>(object).map(drop),
        "Alert" => supported_spec::<flux::AlertSpec>(object).map(drop),
        "Provider" => supported_spec::<flux::ProviderSpec>(object).map(drop),
        kind => Err(invalid_spec(format!("the embedded engine has no kind {kind}"))),
    };
    checked.map_err(farside_api::Error::permanent)
}

/// Whether a value means the same as leaving the field out.
fn is_default(path: &str, value: &Value) -> bool {
    match value {
        Value::Null => true,
        // Even an empty one asks for a signature to be checked.
        _ if path.ends_with(".verify") => false,
        // Each run of helm has one client of its own, so either value is met.
        Value::Bool(_) if path == "spec.persistentClient" => true,
        // A Provider has nothing to do on a timer, in Flux either.
        Value::String(_) if path == "spec.interval" => true,
        // Helm 4 has dropped it, so it has no effect in Flux either.
        Value::Bool(on) => !on || path == "spec.rollback.recreate",
        Value::String(text) => text.is_empty() || DEFAULTS.contains(&(path, text)),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => {
            fields.iter().all(|(name, field)| is_default(&format!("{path}.{name}"), field))
        }
        Value::Number(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use farside_api::Error;
    use farside_api::flux::HelmReleaseSpec;
    use serde_json::json;

    use super::*;
    use crate::error::ReconcileError;

    #[test]
    fn a_field_is_refused_by_name_unless_it_asks_for_nothing() {
        let misspelled = json!({"kind": "Secret", "name": "a", "valueKey": "b"});
        for (spec, refusal) in [
            (json!({"upgrade": {"preserveValues": false}}), None),
            (json!({"waitStrategy": {"name": "poller"}}), None),
            (json!({"values": {"anything": 1}}), None),
            (json!({"upgrade": {"preserveValues": true}}), Some("spec.upgrade.preserveValues")),
            (json!({"rollback": {"recreate": true}}), None),
            (json!({"postRenderStrategy": "separate"}), Some("spec.postRenderStrategy")),
            (json!({"verify": {}}), Some("spec.verify")),
            (json!({"valuesFrom": [misspelled]}), Some("spec.valuesFrom.0.valueKey")),
            (json!({"timeout": "soon"}), Some("spec.timeout")),
        ] {
            let object = Object::from_value(json!({"spec": spec})).unwrap();
            match (supported_spec::<HelmReleaseSpec>(&object), refusal) {
                (Ok(_), None) => {}
                (Err(ReconcileError::Failed(_, Error::Permanent(message))), Some(field))
                    if message.contains(field) => {}
                (found, _) => panic!("{spec}: {found:?}"),
            }
        }
    }
}
