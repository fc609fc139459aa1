//! An object as a watch keeps it: without its `managedFields`. They are half of a usual object and
//! most of the cost of reading it, so they are passed over unread.

use std::borrow::Cow;

use farside_api::Object;
use kube::core::{ApiResource, DynamicResourceScope, ObjectMeta};
use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Map;
use serde_json::value::RawValue;

#[derive(Debug, Clone)]
pub(crate) struct Watched(pub Object);

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "managedFields")]
    _unread: Option<IgnoredAny>,
    #[serde(flatten)]
    rest: ObjectMeta,
}

struct WellFormed;

impl<'de> Visitor<'de> for WellFormed {
    type Value = Object;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Object, A::Error> {
        let (mut object, mut body) = (Object::default(), Map::new());
        while let Some(name) = fields.next_key::<String>()? {
            match name.as_str() {
                "apiVersion" => object.api_version = fields.next_value()?,
                "kind" => object.kind = fields.next_value()?,
                "metadata" => object.metadata = fields.next_value::<Metadata>()?.rest,
                _ => drop(body.insert(name, fields.next_value()?)),
            }
        }
        object.body = body.into();
        Ok(object)
    }
}

impl<'de> Deserialize<'de> for Watched {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        let quick = serde_json::Deserializer::from_str(raw.get()).deserialize_map(WellFormed);
        // `Object` knows what can be saved of any other.
        let mut object =
            quick.or_else(|_| serde_json::from_str(raw.get())).map_err(Error::custom)?;
        object.metadata.managed_fields = None;
        Ok(Self(object))
    }
}

impl kube::Resource for Watched {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        Object::kind(resource)
    }
    fn group(resource: &ApiResource) -> Cow<'_, str> {
        Object::group(resource)
    }
    fn version(resource: &ApiResource) -> Cow<'_, str> {
        <Object as kube::Resource>::version(resource)
    }
    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        Object::plural(resource)
    }
    fn meta(&self) -> &ObjectMeta {
        &self.0.metadata
    }
    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.0.metadata
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{select, subsequence};

    use super::*;

    /// A JSON map of some of these fields, in any order.
    fn some_of(fields: Vec<String>) -> impl Strategy<Value = String> {
        let most = fields.len();
        subsequence(fields, 0..=most)
            .prop_shuffle()
            .prop_map(|own| format!("{{{}}}", own.join(",")))
    }

    fn metadata() -> impl Strategy<Value = String> {
        let labels = select(vec![r#"{"a":"b\n"}"#, "null", r#"{"a":1}"#]);
        labels.prop_flat_map(|labels| {
            let usual = [
                r#""name":"a""#,
                r#""generation":7"#,
                r#""creationTimestamp":"2026-01-02T03:04:05Z""#,
                r#""ownerReferences":[{"apiVersion":"v1","kind":"Pod","name":"x","uid":"1","controller":true}]"#,
                r#""managedFields":[{"manager":"m","fieldsV1":{"f:spec":{}}}]"#,
                r#""later":[1]"#,
            ];
            some_of(usual.map(String::from).into_iter().chain([format!(r#""labels":{labels}"#)]).collect())
        })
    }

    fn object() -> impl Strategy<Value = String> {
        let parts =
            (metadata(), select(vec![1, 126, 127, 128, 500]), select(vec![r#""Pod""#, "null"]));
        parts.prop_flat_map(|(metadata, depth, kind)| {
            some_of(vec![
                r#""apiVersion":"v1""#.into(),
                format!(r#""kind":{kind}"#),
                format!(r#""metadata":{metadata}"#),
                format!(r#""spec":{}1{}"#, "[".repeat(depth), "]".repeat(depth)),
                r#""status":{"share":0.5,"gone":null}"#.into(),
            ])
        })
    }

    proptest! {
        #[test]
        fn it_is_the_whole_object_less_its_managed_fields(text in object()) {
            let mut whole = serde_json::from_str::<Object>(&text).ok();
            whole.iter_mut().for_each(|own| own.metadata.managed_fields = None);
            prop_assert_eq!(serde_json::from_str::<Watched>(&text).ok().map(|own| own.0), whole);
        }
    }
}
