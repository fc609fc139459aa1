//! From a value in JSON to one value for each of its leaves, as it is parsed.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};

use super::EventValue;
use super::notification::MemoryBudget;

struct Flattener<'a> {
    /// Of the node that is being read.
    name: String,
    values: Vec<(String, EventValue)>,
    /// Of the tags, which an output repeats for each value.
    tag_bytes: usize,
    budget: &'a MemoryBudget,
}

/// `None` if it is not JSON, or takes more than the budget.
pub(super) fn flatten(
    name: String,
    json: &[u8],
    tag_bytes: usize,
    budget: &MemoryBudget,
) -> Option<BTreeMap<String, EventValue>> {
    let mut flattener = Flattener { name, values: Vec::with_capacity(32), tag_bytes, budget };
    // Checking all of it at once costs less than checking each string.
    let mut parser = serde_json::Deserializer::from_str(str::from_utf8(json).ok()?);
    flattener.deserialize(&mut parser).ok().and(parser.end().ok())?;
    Some(BTreeMap::from_iter(flattener.values))
}

impl Flattener<'_> {
    fn leaf<E: Error>(&mut self, value: EventValue) -> Result<bool, E> {
        if !self.budget.take(1, self.name.len() + self.tag_bytes) {
            return Err(E::custom("too large"));
        }
        self.values.push((self.name.clone(), value));
        Ok(false)
    }
}

/// It gives whether the node was null.
impl<'de> DeserializeSeed<'de> for &mut Flattener<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<bool, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Flattener<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<bool, E> {
        self.leaf(EventValue::Bool(flag))
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<bool, E> {
        self.visit_f64(number as f64)
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<bool, E> {
        self.visit_f64(number as f64)
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<bool, E> {
        self.leaf(EventValue::Float(number))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<bool, E> {
        self.leaf(EventValue::Text(text.into()))
    }

    fn visit_unit<E: Error>(self) -> Result<bool, E> {
        self.leaf(EventValue::Bool(true)).map(|_| true)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<bool, A::Error> {
        let length = self.name.len();
        let mut is_only_null = false;
        for index in 0usize.. {
            self.name.extend([".", itoa::Buffer::new().format(index)]);
            let is_null = items.next_element_seed(&mut *self)?;
            self.name.truncate(length);
            let Some(is_null) = is_null else { break };
            is_only_null = is_null && index == 0;
        }
        // RFC 7951 writes a leaf that is merely present as `[null]`.
        if let Some((name, _)) = self.values.last_mut().filter(|_| is_only_null) {
            name.truncate(length);
        }
        Ok(false)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<bool, A::Error> {
        let length = self.name.len();
        while fields.next_key_seed(AppendKey(&mut self.name))?.is_some() {
            fields.next_value_seed(&mut *self)?;
            self.name.truncate(length);
        }
        Ok(false)
    }
}

struct AppendKey<'a>(&'a mut String);

impl<'de> DeserializeSeed<'de> for AppendKey<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_str(self)
    }
}

impl Visitor<'_> for AppendKey<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<(), E> {
        self.0.extend(["/", key]);
        Ok(())
    }
}
