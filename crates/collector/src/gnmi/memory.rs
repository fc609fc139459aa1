//! What a response would take in memory, read off its bytes before anything is allocated.
//!
//! Two bytes on the wire can be hundreds once decoded, so the limit on a message's size is no
//! limit on memory.

use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, skip_field};
use serde_json::Value;

use super::SubscribeResponse;

const MAX_DECODED_BYTES: usize = 256 << 20;
/// prost decodes no deeper.
const MAX_DEPTH: usize = 100;
/// An item of a list or a map, with its share of the spare room.
const ITEM_BYTES: usize = 128;
/// The least that a map with anything in it takes.
const MAP_BYTES: usize = 640;
/// With the event, or the JSON, that an output makes of it.
const CHANGE_BYTES: usize = 1024;
/// No byte costs more than a map, so the usual messages need no check.
const UNCHECKED_BYTES: usize = MAX_DECODED_BYTES / MAP_BYTES;

#[derive(Clone, Copy)]
enum FieldType {
    Response,
    Notification,
    Update,
    Path,
    Element,
    Value,
    List,
    Json,
    /// What takes no more than its bytes.
    Flat,
}

impl FieldType {
    /// What a field holds, and what it takes besides.
    fn field(self, number: u32) -> (Self, usize) {
        match (self, number) {
            (Self::Response, 1) => (Self::Notification, 0),
            (Self::Notification, 2) | (Self::Update, 1) => (Self::Path, 0),
            (Self::Notification, 4) => (Self::Update, CHANGE_BYTES),
            (Self::Notification, 5) => (Self::Path, CHANGE_BYTES),
            (Self::Update, 3) => (Self::Value, 0),
            (Self::Path, 3) => (Self::Element, ITEM_BYTES),
            (Self::Element, 2) => (Self::Flat, MAP_BYTES),
            (Self::Value, 8) => (Self::List, 0),
            (Self::Value, 10 | 11) => (Self::Json, 0),
            (Self::List, 1) => (Self::Value, ITEM_BYTES),
            _ => (Self::Flat, 0),
        }
    }

    /// The budget that is left after it. `None` if there is none, or this is not protobuf.
    fn fit(self, mut bytes: &[u8], mut budget: usize, depth: usize) -> Option<usize> {
        match self {
            Self::Flat => return Some(budget),
            Self::Json => {
                return bytes.iter().map(json_byte_cost).try_fold(budget, usize::checked_sub);
            }
            _ => {}
        }
        while !bytes.is_empty() {
            let (number, wire_type) = decode_key(&mut bytes).ok()?;
            if wire_type != WireType::LengthDelimited {
                skip_field(wire_type, number, &mut bytes, DecodeContext::default()).ok()?;
                continue;
            }
            let length = prost::decode_length_delimiter(&mut bytes).ok()?;
            let content = bytes.split_off(..length)?;
            let (part, cost) = self.field(number);
            budget = part.fit(content, budget.checked_sub(cost)?, depth.checked_sub(1)?)?;
        }
        Some(budget)
    }
}

/// Marks inside strings count too, which errs on the safe side.
fn json_byte_cost(byte: &u8) -> usize {
    match byte {
        b'{' => MAP_BYTES,
        b'[' | b',' => ITEM_BYTES,
        _ => 0,
    }
}

/// Whether this JSON takes no more than `budget` once it is parsed.
pub(crate) fn json_fits(bytes: &[u8], budget: usize) -> bool {
    bytes.len() <= budget / MAP_BYTES || FieldType::Json.fit(bytes, budget, 0).is_some()
}

/// The same estimate, of JSON that has been parsed.
pub(crate) fn json_bytes(value: &Value) -> usize {
    let item = |value| ITEM_BYTES + json_bytes(value);
    match value {
        Value::Object(all) => {
            MAP_BYTES + all.iter().map(|(key, value)| key.len() + item(value)).sum::<usize>()
        }
        Value::Array(all) => all.iter().map(item).sum(),
        scalar => scalar.as_str().map_or(0, str::len),
    }
}

impl SubscribeResponse {
    /// `None` if it does not decode, or would take too much memory.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        if bytes.len() > UNCHECKED_BYTES {
            FieldType::Response.fit(bytes, MAX_DECODED_BYTES, MAX_DEPTH)?;
        }
        Self::decode(bytes).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gnmi::{LeafList, Notification, Typed, TypedValue, Update};

    fn response(path: &str, value: Typed, count: usize) -> SubscribeResponse {
        let update =
            Update { path: path.parse().ok(), val: Some(TypedValue { value: Some(value) }) };
        let all = Notification { timestamp: 7, update: vec![update; count], ..Default::default() };
        SubscribeResponse { update: Some(all), sync_response: false }
    }

    fn list() -> Typed {
        Typed::List(LeafList { element: vec![TypedValue::default(); 3] })
    }

    fn cost(bytes: &[u8]) -> Option<usize> {
        Some(usize::MAX - FieldType::Response.fit(bytes, usize::MAX, MAX_DEPTH)?)
    }

    #[test]
    fn each_field_that_expands_is_counted() {
        for (path, value, more) in [
            ("", Typed::Text("{[,".into()), 0),
            ("/a/b", Typed::Double(1.0), 2 * ITEM_BYTES),
            ("/a[k=1]", Typed::Uint(1), ITEM_BYTES + MAP_BYTES),
            ("", list(), 3 * ITEM_BYTES),
            ("", Typed::JsonIetf(r#"{"a":[1,2]}"#.into()), MAP_BYTES + 2 * ITEM_BYTES),
        ] {
            let bytes = response(path, value, 2).encode_to_vec();
            assert_eq!(cost(&bytes), Some(2 * (CHANGE_BYTES + more)), "{path}");
        }
    }

    #[test]
    fn a_routers_whole_state_is_read() {
        let path = "/interfaces/interface[name=e1]/subinterface[index=0]/state/counters/in-octets";
        let large = response(path, Typed::Uint(1), 80_000);
        assert!(SubscribeResponse::read(&large.encode_to_vec()) == Some(large));
    }

    #[test]
    fn fuzz_responses() {
        let samples = [list(), Typed::Json("[{}]".into()), Typed::Float(1.0)]
            .map(|value| response("/a[k=1]/b", value, 2).encode_to_vec());
        farside_testkit::fuzz(5000, &samples, |input| {
            let cost = cost(input);
            assert!(cost.is_some() || SubscribeResponse::decode(input).is_err());
            assert!(cost.unwrap_or(0) <= input.len() * MAP_BYTES);
            cost.map_or("no".into(), |bytes| "w".repeat((bytes / ITEM_BYTES).min(64)))
        });
    }
}
