//! An object of any kind. Watches carry these, and each controller decodes its own afterwards, so
//! one object that does not decode stops no other.

mod view;
mod wire;

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::core::{ApiResource, DynamicResourceScope};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_ignored::Path;
use serde_json::{Value, json};

pub use self::view::or_default;
pub use self::wire::RawObject;
use crate::{Condition, Conditions, Kind};

type Result<T> = std::result::Result<T, DecodeError>;

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Object {
    pub api_version: String,
    pub kind: String,
    pub metadata: ObjectMeta,
    /// Every other top-level field.
    #[serde(flatten)]
    pub body: Value,
    /// Set when only the metadata and status could be read.
    #[serde(skip)]
    unreadable: Option<String>,
}

/// A field whose value does not fit its type.
#[derive(Debug, thiserror::Error)]
#[error("{path}: {cause}")]
pub struct DecodeError {
    path: String,
    cause: String,
}

/// Names one object. The namespace is empty for one that has none.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectRef {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

impl ObjectRef {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        Self { kind, namespace: namespace.into(), name: name.into() }
    }

    /// The same object, in any version of its kind.
    pub fn is(&self, other: &Self) -> bool {
        self.kind.is(&other.kind)
            && (&self.namespace, &self.name) == (&other.namespace, &other.name)
    }

    /// A manifest of this object, with the other fields in the map `body`.
    pub fn manifest(&self, mut body: Value) -> Value {
        body["apiVersion"] = json!(self.kind.api_version);
        body["kind"] = json!(self.kind.name);
        for (field, text) in [("name", &self.name), ("namespace", &self.namespace)] {
            if !text.is_empty() {
                body["metadata"][field] = json!(text);
            }
        }
        body
    }

    /// The metadata of a new object with this name.
    pub fn metadata(&self) -> ObjectMeta {
        let namespace = Some(self.namespace.clone()).filter(|namespace| !namespace.is_empty());
        ObjectMeta { name: Some(self.name.clone()), namespace, ..Default::default() }
    }

    /// The object that a manifest describes.
    pub fn from_manifest(manifest: &Value) -> Self {
        let text = |pointer| manifest.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let kind = Kind::new(text("/apiVersion"), text("/kind"));
        Self::new(kind, text("/metadata/namespace"), text("/metadata/name"))
    }
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(f, "{}/{}", self.kind.name, self.name),
            namespace => write!(f, "{}/{namespace}/{}", self.kind.name, self.name),
        }
    }
}

impl Object {
    pub fn from_value(mut value: Value) -> Result<Self> {
        let Some(fields) = value.as_object_mut() else {
            return Err(DecodeError { path: "object".into(), cause: "not a map".into() });
        };
        let mut take = |field| fields.remove(field).unwrap_or_default();
        let api_version = take("apiVersion").as_str().unwrap_or_default().to_owned();
        let kind = take("kind").as_str().unwrap_or_default().to_owned();
        let mut metadata = take("metadata");
        // As Kubernetes reads it, a label or an annotation with no value is an empty one.
        for part in ["labels", "annotations"] {
            if let Some(Value::Object(map)) = metadata.get_mut(part) {
                map.values_mut().filter(|text| text.is_null()).for_each(|text| *text = "".into());
            }
        }
        let metadata = with_path("metadata", or_empty(&metadata))?;
        Ok(Self { api_version, kind, metadata, body: value, unreadable: None })
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn generation(&self) -> i64 {
        self.metadata.generation.unwrap_or_default()
    }

    pub fn observed_generation(&self) -> Option<i64> {
        self.integer("/status/observedGeneration")
    }

    /// Whether its status is for its present generation.
    pub fn is_observed(&self) -> bool {
        self.observed_generation() == Some(self.generation())
    }

    /// Its resourceVersion, which on one API server grows with each write.
    pub fn resource_version(&self) -> Option<u128> {
        self.metadata.resource_version.as_ref()?.parse().ok()
    }

    pub fn is_deleting(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// The `ownerReferences` of something that goes when this does.
    pub fn owner_references(&self) -> Value {
        json!([self.owner_reference()])
    }

    /// The owner reference of a dependent, which is garbage collected when this object is deleted.
    pub fn owner_reference(&self) -> OwnerReference {
        OwnerReference {
            api_version: self.api_version.clone(),
            kind: self.kind.clone(),
            name: self.name().into(),
            uid: self.uid().into(),
            ..Default::default()
        }
    }

    pub fn is_owned_by(&self, owner: &Object) -> bool {
        self.metadata.owner_references.iter().flatten().any(|found| found.uid == owner.uid())
    }

    /// Whether it already has every field of `manifest`, so that applying that would be a waste.
    pub fn includes(&self, manifest: &impl Serialize) -> bool {
        fn includes(whole: &Value, part: &Value) -> bool {
            match part.as_object() {
                Some(fields) => fields.iter().all(|(name, field)| includes(&whole[name], field)),
                None => whole == part,
            }
        }
        includes(&json!(self), &json!(manifest))
    }

    pub fn gvk(&self) -> Kind {
        Kind::new(&self.api_version, &self.kind)
    }

    pub fn object_ref(&self) -> ObjectRef {
        ObjectRef::new(self.gvk(), self.namespace(), self.name())
    }

    /// The value at a JSON pointer such as `/status/phase`, unless it is absent or null.
    pub fn at(&self, pointer: &str) -> Option<&Value> {
        self.body.pointer(pointer).filter(|value| !value.is_null())
    }

    pub fn text(&self, pointer: &str) -> Option<&str> {
        self.at(pointer)?.as_str()
    }

    pub fn integer(&self, pointer: &str) -> Option<i64> {
        self.at(pointer)?.as_i64()
    }

    pub fn items(&self, pointer: &str) -> &[Value] {
        self.at(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    pub fn is_suspended(&self) -> bool {
        self.at("/spec/suspend") == Some(&Value::Bool(true))
    }

    /// The conditions that are well formed.
    pub fn conditions(&self) -> Conditions {
        let items = self.items("/status/conditions").iter();
        items.filter_map(|item| Condition::deserialize(item).ok()).collect()
    }

    /// The whole object as a typed one, such as a Secret. For one part, `spec` and `status` cost less.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        with_path(&self.kind, json!(self))
    }

    /// Its top-level fields other than the metadata, as a struct that [`views!`](crate::views) declares.
    pub fn view<T: DeserializeOwned + Default>(&self) -> T {
        T::deserialize(&self.body).unwrap_or_default()
    }

    pub fn spec_view<T: DeserializeOwned + Default>(&self) -> T {
        T::deserialize(&self.body["spec"]).unwrap_or_default()
    }

    pub fn status_view<T: DeserializeOwned + Default>(&self) -> T {
        T::deserialize(&self.body["status"]).unwrap_or_default()
    }

    /// Its Ready condition, whichever generation that is for.
    pub fn ready_condition(&self) -> Option<Condition> {
        self.conditions().get(crate::READY).cloned()
    }

    pub fn spec<T: DeserializeOwned>(&self) -> Result<T> {
        self.spec_and_unknown_fields().map(|(spec, _)| spec)
    }

    /// The spec, and the path of each field in it that `T` has no place for.
    pub fn spec_and_unknown_fields<T: DeserializeOwned>(&self) -> Result<(T, Vec<String>)> {
        if let Some(cause) = &self.unreadable {
            return Err(DecodeError { path: "spec".into(), cause: cause.clone() });
        }
        let mut unknown = Vec::new();
        // serde_ignored marks each step through an Option with a question mark.
        let mut note = |path: Path| unknown.push(format!("spec.{path}").replace(".?", ""));
        let spec = serde_ignored::Deserializer::new(or_empty(&self.body["spec"]), &mut note);
        Ok((with_path("spec", spec)?, unknown))
    }

    pub fn status<T: DeserializeOwned>(&self) -> Result<T> {
        // Keeping track of the path costs more than all the rest, and only an error needs it.
        let status = or_empty(&self.body["status"]);
        T::deserialize(status).or_else(|_| with_path("status", status))
    }
}

fn or_empty(value: &Value) -> &Value {
    static EMPTY: LazyLock<Value> = LazyLock::new(|| json!({}));
    if value.is_null() { &EMPTY } else { value }
}

fn with_path<'de, T: Deserialize<'de>>(root: &str, from: impl Deserializer<'de>) -> Result<T> {
    serde_path_to_error::deserialize(from).map_err(|error| DecodeError {
        path: format!("{root}.{}", error.path()).trim_end_matches('.').to_owned(),
        cause: error.inner().to_string(),
    })
}

impl kube::Resource for Object {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }
    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }
    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }
    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }
    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flux::HelmReleaseSpec;

    #[test]
    fn decoding_names_bad_and_unknown_fields() {
        let with = |spec| Object::from_value(json!({"spec": spec})).unwrap();
        let bad = with(json!({"interval": "soon"})).spec::<HelmReleaseSpec>().unwrap_err();
        assert!(bad.to_string().starts_with("spec.interval: "), "{bad}");

        let object = with(json!({"install": {"cdrs": "Skip"}, "kubeConfig": {"extra": 1}}));
        let (_, unknown) = object.spec_and_unknown_fields::<HelmReleaseSpec>().unwrap();
        assert_eq!(unknown, ["spec.install.cdrs", "spec.kubeConfig.extra"]);
    }

    #[test]
    fn a_label_or_an_annotation_with_no_value_is_empty() {
        let metadata = json!({"labels": {"a": null}, "annotations": {"b": null}});
        let object = Object::from_value(json!({"metadata": metadata})).unwrap();
        assert_eq!((object.label("a"), object.annotation("b")), (Some(""), Some("")));
    }
}
