//! Reading an object from an API server's answer. Whatever one holds, the rest of its list is read.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use super::{Object, with_path};

/// serde_json gives up a whole answer at 128, and a list adds its own levels.
const MAX_DEPTH: usize = 120;

/// Reads any value, and passes over what lies too deep. Passing over has no limit of depth.
struct Shallow<'a> {
    depth_left: usize,
    is_cut: &'a mut bool,
    /// A key of this map that is passed over too.
    unwanted: Option<&'a str>,
}

impl<'a> Shallow<'a> {
    fn field(is_cut: &'a mut bool) -> Self {
        Self { depth_left: MAX_DEPTH, is_cut, unwanted: None }
    }

    fn inner(&mut self) -> Shallow<'_> {
        Shallow { depth_left: self.depth_left - 1, is_cut: self.is_cut, unwanted: None }
    }
}

impl<'de> DeserializeSeed<'de> for Shallow<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.depth_left > 0 {
            return deserializer.deserialize_any(self);
        }
        *self.is_cut = true;
        IgnoredAny::deserialize(deserializer).map(|_| Value::Null)
    }
}

macro_rules! scalars {
    ($($visit:ident($type:ty)),*) => {$(
        fn $visit<E>(self, scalar: $type) -> Result<Value, E> {
            Ok(scalar.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Shallow<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self.inner()).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some(name) = fields.next_key::<String>()? {
            if self.unwanted == Some(&name) {
                fields.next_value::<IgnoredAny>()?;
            } else {
                map.insert(name, fields.next_value_seed(self.inner())?);
            }
        }
        Ok(map.into())
    }
}

/// An object as plain JSON, from a list that must be read whatever the object holds.
pub struct RawObject {
    pub value: Value,
    /// Whether nulls stand for what lay too deep.
    pub is_cut: bool,
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut is_cut = false;
        let whole = Shallow { depth_left: MAX_DEPTH + 1, ..Shallow::field(&mut is_cut) };
        Ok(Self { value: whole.deserialize(deserializer)?, is_cut })
    }
}

/// Enough to name an object, and to let it go.
const IDENTITY: [&str; 8] = [
    "name",
    "namespace",
    "uid",
    "resourceVersion",
    "generation",
    "deletionTimestamp",
    "finalizers",
    "labels",
];

struct Fields {
    unwanted_metadata: Option<&'static str>,
}

impl<'de> Visitor<'de> for Fields {
    type Value = Object;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Object, A::Error> {
        let mut object = Object::default();
        let mut metadata = json!({});
        let mut body = Map::new();
        while let Some(name) = fields.next_key::<String>()? {
            let mut is_cut = false;
            let unwanted = self.unwanted_metadata.filter(|_| name == "metadata");
            let value =
                fields.next_value_seed(Shallow { unwanted, ..Shallow::field(&mut is_cut) })?;
            match (name.as_str(), value) {
                ("apiVersion", Value::String(text)) => object.api_version = text,
                ("kind", Value::String(text)) => object.kind = text,
                ("metadata", map @ Value::Object(_)) => metadata = map,
                ("apiVersion" | "kind" | "metadata", _) => {}
                (_, value) if !is_cut => drop(body.insert(name, value)),
                _ => {}
            }
            if is_cut {
                object.unreadable =
                    Some(format!("nested more than {MAX_DEPTH} levels deep; flatten it"));
            }
        }
        // Keeping track of the path costs more than all the rest, and only an error needs it.
        match ObjectMeta::deserialize(&metadata).or_else(|_| with_path("metadata", &metadata)) {
            Ok(whole) => object.metadata = whole,
            Err(cause) => object.unreadable = Some(cause.to_string()),
        }
        if object.unreadable.is_some() {
            let identity = Value::from_iter(IDENTITY.map(|key| (key, metadata[key].take())));
            object.metadata = ObjectMeta::deserialize(identity).map_err(Error::custom)?;
            body.retain(|name, _| name == "status");
        }
        object.body = body.into();
        Ok(object)
    }
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields { unwanted_metadata: None })
    }
}

impl Object {
    /// With no `managedFields`, which are half of a usual object and most of the cost of reading it.
    pub fn deserialize_lean<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields { unwanted_metadata: Some("managedFields") })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    /// As the first item of an API server's list, whose second must still be read.
    fn listed(text: &str) -> Object {
        let list = format!(r#"{{"items":[{text},{{"metadata":{{"name":"next"}}}}]}}"#);
        let mut list: BTreeMap<String, [Object; 2]> = serde_json::from_str(&list).unwrap();
        let [first, next] = list.remove("items").unwrap();
        assert_eq!(next.name(), "next");
        first
    }

    #[test]
    fn an_unreadable_object_keeps_its_name_and_status() {
        let nested = |depth| format!("{}1{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
        for (spec, more, cause) in [
            (nested(MAX_DEPTH - 1), "", None),
            (nested(MAX_DEPTH), "", Some("120 levels")),
            (nested(100_000), "", Some("120 levels")),
            (nested(1), r#","creationTimestamp":"never""#, Some("metadata.creationTimestamp")),
        ] {
            let text =
                format!(r#"{{"metadata":{{"name":"a"{more}}},"spec":{spec},"status":{{"b":1}}}}"#);
            let object = listed(&text);
            let verbatim = serde_json::from_str::<RawObject>(&text);
            assert_eq!(verbatim.unwrap().is_cut, cause == Some("120 levels"));
            assert_eq!((object.name(), object.integer("/status/b")), ("a", Some(1)));
            match (object.spec::<Value>(), cause) {
                (Err(error), Some(cause)) => assert!(error.to_string().contains(cause), "{error}"),
                (read, _) => assert_eq!((read.unwrap().to_string(), None), (spec, cause)),
            }
        }
    }

    /// With its feature `raw_value`, serde_json gives this key a meaning wherever it stands, and
    /// refuses a whole list for it. Any crate can turn that on; axum's feature `json` does.
    #[test]
    fn no_key_is_special_to_serde_json() {
        let text = r#"{"$serde_json::private::RawValue":"[1]"}"#;
        assert_eq!(text.parse::<Value>().unwrap().to_string(), text);
    }

    fn any_value() -> impl Strategy<Value = Value> {
        let scalar = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<u64>().prop_map(Value::from),
            any::<i16>().prop_map(|whole| (f64::from(whole) + 0.5).into()),
            "managedFields|.{0,4}".prop_map(Value::from),
        ];
        scalar.prop_recursive(4, 24, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec(("managedFields|.{0,2}", inner), 0..4)
                    .prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #[test]
        fn nothing_is_lost_but_the_managed_fields_of_a_lean_one(spec in any_value()) {
            let managed = json!([{"manager": "m", "fieldsV1": {"f:spec": {}}}]);
            let metadata = json!({"name": "a", "annotations": {"managedFields": "b"}, "managedFields": managed});
            let manifest = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
            let mut whole = Object::from_value(manifest.clone()).unwrap();
            prop_assert_eq!(&listed(&manifest.to_string()), &whole);
            whole.metadata.managed_fields = None;
            prop_assert_eq!(Object::deserialize_lean(&manifest).unwrap(), whole);
        }
    }
}
