//! NFDeployment's two versions. What one has no place for travels in an annotation, so an object
//! goes there and back unchanged. No I/O.

mod adoption;
#[cfg(test)]
mod tests;
mod webhook;

pub use adoption::{Adoption, adopt, is_settled};
use farside_api::nephio::{NfDeploymentSpec, NfDeploymentStatus, v1alpha1};
use farside_api::{Kind, Object, ObjectRef, RawObject, Result, kinds, permanent};
use farside_cluster::drop_nulls;
use serde_json::{Map, Value, json};
pub use webhook::{Webhook, WebhookAddress};

/// Of the annotation's JSON.
const FORMAT: u64 = 1;
const PARTIAL: &str = "conversion.farside.dev/partial";
/// The API server's limit for all of an object's annotations.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Version {
    V1alpha1,
    V1alpha2,
}

impl Version {
    pub fn from_api_version(api_version: &str) -> Result<Self> {
        let mut versions = [Self::V1alpha1, Self::V1alpha2].into_iter();
        versions.find(|version| version.kind().api_version == api_version).ok_or_else(|| {
            permanent!("its apiVersion is {api_version:?}; only v1alpha1 and v1alpha2 are known")
        })
    }

    fn kind(self) -> Kind {
        match self {
            Self::V1alpha1 => kinds::NF_DEPLOYMENT_V1ALPHA1,
            Self::V1alpha2 => kinds::NF_DEPLOYMENT,
        }
    }

    /// The annotation that holds this version's own fields while the object is in the other.
    fn annotation(self) -> String {
        format!("conversion.farside.dev/{}", self.kind().version())
    }

    fn exclusive_fields(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::V1alpha1 => {
                &[("spec", "capacity"), ("spec", "interfaces"), ("spec", "networkInstances")]
            }
            Self::V1alpha2 => &[
                ("spec", "selector"),
                ("status", "rootCause"),
                ("status", "deployedCluster"),
                ("status", "deployedNamespace"),
                ("status", "nfoNfDeploymentStatus"),
                ("status", "localNfDeploymentStatus"),
                ("status", "gitOpsSpecificStatus"),
            ],
        }
    }

    /// Fails on a field of the wrong type, and gives those of the spec that this version lacks.
    fn unknown_fields(self, object: &Value) -> Result<Vec<String>> {
        let mut object = object.clone();
        drop_nulls(&mut object);
        let object = Object::from_value(object)?;
        Ok(match self {
            Self::V1alpha1 => {
                object.status::<v1alpha1::NfDeploymentStatus>()?;
                object.spec_and_unknown_fields::<v1alpha1::NfDeploymentSpec>()?.1
            }
            Self::V1alpha2 => {
                object.status::<NfDeploymentStatus>()?;
                object.spec_and_unknown_fields::<NfDeploymentSpec>()?.1
            }
        })
    }

    /// The fields in this version's annotation. One that is damaged is an error.
    fn annotated_fields(self, object: &Value) -> Result<Option<Value>> {
        let Some(text) = object["metadata"]["annotations"][self.annotation()].as_str() else {
            return Ok(None);
        };
        let kept = serde_json::from_str::<Value>(text).ok();
        let kept =
            kept.filter(|kept| kept["version"] == FORMAT && self.unknown_fields(kept).is_ok());
        kept.map(Some).ok_or_else(|| {
            permanent!("its annotation {} is damaged; correct or remove it", self.annotation())
        })
    }
}

/// Refuses an object that an API server would not store whole.
pub fn check(object: &Value) -> Result<()> {
    let version = Version::from_api_version(object["apiVersion"].as_str().unwrap_or_default())?;
    let unknown = version.unknown_fields(object)?.join(", ");
    if !unknown.is_empty() {
        let name = version.kind().version().to_owned();
        return Err(permanent!("{name} has no {unknown}; check the spelling, or remove it"));
    }
    Version::V1alpha1.annotated_fields(object)?;
    Version::V1alpha2.annotated_fields(object).map(drop)
}

/// A damaged annotation is left as it is: to fail would make every list of these objects fail.
pub fn convert(mut object: Value, to: Version) -> Result<Value> {
    let from = Version::from_api_version(object["apiVersion"].as_str().unwrap_or_default())?;
    if from == to {
        return Ok(object);
    }
    let mut leaving = take(&mut object, from);
    let returning = to.annotated_fields(&object);
    let mut annotations =
        object["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
    for version in [from, to] {
        if version.annotated_fields(&object).is_ok() {
            annotations.remove(&version.annotation());
        }
    }
    if let Ok(Some(returning)) = returning {
        for (section, field) in
            to.exclusive_fields().iter().filter(|(s, f)| !returning[s][f].is_null())
        {
            put(&mut object, section, field, returning[section][field].clone());
        }
    }
    if leaving != json!({}) {
        leaving["version"] = FORMAT.into();
        let mut fits = |kept: &Value| {
            annotations.insert(from.annotation(), kept.to_string().into());
            let size =
                |(key, text): (&String, &Value)| key.len() + text.as_str().map_or(0, str::len);
            annotations.iter().map(size).sum::<usize>() <= MAX_ANNOTATION_BYTES
        };
        // Copied conditions are all that can be done without, as the hub copies them again.
        if !fits(&leaving) {
            if let Some(status) = leaving.get_mut("status").and_then(Value::as_object_mut) {
                status.retain(|_, field| !field.is_array());
            }
            if !fits(&leaving) {
                return Err(permanent!(
                    "its fields pass the 256 KiB that annotations hold; move them to an NFConfig with the --extract flag of `farside nf convert`"
                ));
            }
        }
    }
    set_annotations(&mut object, annotations);
    object["apiVersion"] = json!(to.kind().api_version);
    Ok(object)
}

/// As `convert`, for an API server, where one object that failed would fail every list. So one that
/// v1alpha1 cannot hold is shown there in part, and that part is never stored.
fn serve(RawObject { value: object, is_cut }: &RawObject, to: Version) -> Result<Value> {
    let converted = match is_cut {
        true => Err(permanent!("it is nested too deep; flatten it as v1alpha2")),
        false => convert(object.clone(), to),
    };
    match converted {
        Err(_) if to == Version::V1alpha1 => {
            let mut part = object.clone();
            take(&mut part, Version::V1alpha2);
            set_annotations(&mut part, [(PARTIAL.into(), "true".into())].into_iter().collect());
            convert(part, to)
        }
        _ if to == Version::V1alpha2 && !object["metadata"]["annotations"][PARTIAL].is_null() => {
            Err(permanent!(
                "v1alpha1 shows only a part of it, as it is too large or too deep; change it as v1alpha2"
            ))
        }
        converted => converted,
    }
}

/// Converts to v1alpha2, with the fields that it lacks in an NFConfig that `parametersRefs` names.
pub fn extract(object: Value) -> Result<(Value, Option<Value>)> {
    let mut object = convert(object, Version::V1alpha1)?;
    let mut removed = take(&mut object, Version::V1alpha1);
    let mut object = convert(object, Version::V1alpha2)?;
    let parameters = removed["spec"].take();
    if parameters.is_null() {
        return Ok((object, None));
    }
    let function = ObjectRef::from_manifest(&object);
    let name = format!("{}-parameters", function.name);
    let name = ObjectRef::new(kinds::NF_CONFIG, &function.namespace, &name);
    let mut refs = object["spec"]["parametersRefs"].as_array().cloned().unwrap_or_default();
    if refs.iter().any(|named| named["kind"] == "NFConfig" && named["name"] == name.name) {
        return Err(permanent!("it names {name} already; rename that"));
    }
    let ObjectRef { kind, .. } = &name;
    refs.push(json!({"apiVersion": kind.api_version, "kind": kind.name, "name": name.name}));
    put(&mut object, "spec", "parametersRefs", refs.into());
    let held = ObjectRef::new(kinds::NF_DEPLOYMENT_V1ALPHA1, "", &function.name)
        .manifest(json!({"spec": parameters}));
    Ok((object, Some(name.manifest(json!({"spec": {"configRefs": [held]}})))))
}

/// Takes a version's own fields out of an object. A null is an absent field.
fn take(object: &mut Value, version: Version) -> Value {
    let mut taken = json!({});
    for (section, field) in version.exclusive_fields() {
        let value =
            object.get_mut(section).and_then(|section| section.as_object_mut()?.remove(*field));
        if let Some(value) = value.filter(|value| !value.is_null()) {
            taken[section][field] = value;
        }
    }
    taken
}

fn put(object: &mut Value, section: &str, field: &str, value: Value) {
    if !object[section].is_object() {
        object[section] = json!({});
    }
    object[section][field] = value;
}

fn set_annotations(object: &mut Value, annotations: Map<String, Value>) {
    let had_any = object["metadata"]["annotations"].as_object().is_some_and(|old| !old.is_empty());
    if !annotations.is_empty() {
        put(object, "metadata", "annotations", annotations.into());
    } else if had_any && let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.remove("annotations");
    }
}
