//! Building Secrets, and reading back the ones in which an App stores its state.

use anyhow::{Context, Result};
use farside_api::{Object, ObjectRef};
use farside_cluster::data_value;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The data key of an App's state, which also versions the format.
const KEY: &str = "v1.json";

pub(crate) fn new<'a>(
    name: &ObjectRef,
    label: Option<(&str, &str)>,
    owner: Option<&Object>,
    data: impl IntoIterator<Item = (&'a str, impl Into<Vec<u8>>)>,
) -> Secret {
    let mut metadata = name.metadata();
    metadata.labels = label.map(|(key, value)| [(key.into(), value.into())].into());
    metadata.owner_references = owner.map(|owner| vec![owner.owner_reference()]);
    let data = data.into_iter().map(|(key, value)| (key.into(), ByteString(value.into())));
    Secret { metadata, data: Some(data.collect()), ..Secret::default() }
}

/// A Secret that `app` owns, with `state` in it as JSON.
pub(crate) fn encode(name: &ObjectRef, app: &Object, state: &impl Serialize) -> Secret {
    let data = [(KEY, serde_json::json!(state).to_string())];
    new(name, Some((crate::OWNER, app.name())), Some(app), data)
}

pub(crate) fn decode<T: DeserializeOwned>(secret: &Object) -> Result<T> {
    let state = data_value(secret, KEY).and_then(|bytes| serde_json::from_slice(&bytes).ok());
    state.with_context(|| {
        format!("{} is damaged, or is from a later Farside; restore it", secret.object_ref())
    })
}
