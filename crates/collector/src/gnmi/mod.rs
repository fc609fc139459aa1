//! The messages of gNMI that are used here, by the specification's field numbers.

mod memory;
mod path;

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes};
use prost::{Message, Oneof};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};

pub(crate) use self::memory::{json_bytes, json_fits};

/// From a target, or from an input.
pub(crate) const MAX_MESSAGE_BYTES: usize = 16 << 20;
pub const SUBSCRIBE: &str = "/gnmi.gNMI/Subscribe";
pub const GET: &str = "/gnmi.gNMI/Get";
pub const CAPABILITIES: &str = "/gnmi.gNMI/Capabilities";

/// The values of `SubscriptionList.mode`.
pub mod list_mode {
    pub const STREAM: i32 = 0;
    pub const ONCE: i32 = 1;
    pub const POLL: i32 = 2;
}

/// The values of `Subscription.mode`.
pub mod stream_mode {
    pub const TARGET_DEFINED: i32 = 0;
    pub const ON_CHANGE: i32 = 1;
    pub const SAMPLE: i32 = 2;
}

#[derive(Clone, PartialEq, Message)]
pub struct Path {
    #[prost(string, tag = "2")]
    pub origin: String,
    #[prost(message, repeated, tag = "3")]
    pub elem: Vec<PathElem>,
    #[prost(string, tag = "4")]
    pub target: String,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct PathElem {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(btree_map = "string, string", tag = "2")]
    pub key: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Notification {
    #[prost(int64, tag = "1")]
    pub timestamp: i64,
    #[prost(message, optional, tag = "2")]
    pub prefix: Option<Path>,
    #[prost(message, repeated, tag = "4")]
    pub update: Vec<Update>,
    #[prost(message, repeated, tag = "5")]
    pub delete: Vec<Path>,
    #[prost(bool, tag = "6")]
    pub atomic: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Update {
    #[prost(message, optional, tag = "1")]
    pub path: Option<Path>,
    #[prost(message, optional, tag = "3")]
    pub val: Option<TypedValue>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TypedValue {
    #[prost(oneof = "Typed", tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14")]
    pub value: Option<Typed>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Typed {
    #[prost(string, tag = "1")]
    Text(String),
    #[prost(int64, tag = "2")]
    Int(i64),
    #[prost(uint64, tag = "3")]
    Uint(u64),
    #[prost(bool, tag = "4")]
    Bool(bool),
    #[prost(bytes = "vec", tag = "5")]
    Bytes(Vec<u8>),
    #[prost(float, tag = "6")]
    Float(f32),
    #[prost(message, tag = "7")]
    Decimal(Decimal),
    #[prost(message, tag = "8")]
    List(LeafList),
    #[prost(bytes = "vec", tag = "9")]
    Any(Vec<u8>),
    #[prost(bytes = "vec", tag = "10")]
    Json(Vec<u8>),
    #[prost(bytes = "vec", tag = "11")]
    JsonIetf(Vec<u8>),
    #[prost(string, tag = "12")]
    Ascii(String),
    #[prost(bytes = "vec", tag = "13")]
    Proto(Vec<u8>),
    #[prost(double, tag = "14")]
    Double(f64),
}

impl Typed {
    /// The name of its field in Go.
    pub(crate) fn go_field(&self) -> &'static str {
        match self {
            Self::Text(_) => "StringVal",
            Self::Int(_) => "IntVal",
            Self::Uint(_) => "UintVal",
            Self::Bool(_) => "BoolVal",
            Self::Bytes(_) => "BytesVal",
            Self::Float(_) => "FloatVal",
            Self::Decimal(_) => "DecimalVal",
            Self::List(_) => "LeaflistVal",
            Self::Any(_) => "AnyVal",
            Self::Json(_) => "JsonVal",
            Self::JsonIetf(_) => "JsonIetfVal",
            Self::Ascii(_) => "AsciiVal",
            Self::Proto(_) => "ProtoBytes",
            Self::Double(_) => "DoubleVal",
        }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Decimal {
    #[prost(int64, tag = "1")]
    pub digits: i64,
    #[prost(uint32, tag = "2")]
    pub precision: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct LeafList {
    #[prost(message, repeated, tag = "1")]
    pub element: Vec<TypedValue>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SubscribeRequest {
    #[prost(message, optional, tag = "1")]
    pub subscribe: Option<SubscriptionList>,
    #[prost(message, optional, tag = "3")]
    pub poll: Option<Empty>,
    #[prost(message, repeated, tag = "5")]
    pub extension: Vec<Extension>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Empty {}

#[derive(Clone, PartialEq, Message)]
pub struct SubscriptionList {
    #[prost(message, optional, tag = "1")]
    pub prefix: Option<Path>,
    #[prost(message, repeated, tag = "2")]
    pub subscription: Vec<Subscription>,
    #[prost(message, optional, tag = "4")]
    pub qos: Option<Level>,
    #[prost(int32, tag = "5")]
    pub mode: i32,
    #[prost(message, repeated, tag = "7")]
    pub use_models: Vec<Model>,
    /// In the order of `Encoding`'s variants.
    #[prost(int32, tag = "8")]
    pub encoding: i32,
    #[prost(bool, tag = "9")]
    pub updates_only: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Subscription {
    #[prost(message, optional, tag = "1")]
    pub path: Option<Path>,
    #[prost(int32, tag = "2")]
    pub mode: i32,
    #[prost(uint64, tag = "3")]
    pub sample_interval: u64,
    #[prost(bool, tag = "4")]
    pub suppress_redundant: bool,
    #[prost(uint64, tag = "5")]
    pub heartbeat_interval: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Model {
    #[prost(string, tag = "1")]
    pub name: String,
}

/// A QoS marking, or a depth.
#[derive(Clone, PartialEq, Message)]
pub struct Level {
    #[prost(uint32, tag = "1")]
    pub value: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Extension {
    #[prost(message, optional, tag = "3")]
    pub history: Option<History>,
    #[prost(message, optional, tag = "5")]
    pub depth: Option<Level>,
}

#[derive(Clone, PartialEq, Message)]
pub struct History {
    #[prost(int64, optional, tag = "1")]
    pub snapshot_time: Option<i64>,
    #[prost(message, optional, tag = "2")]
    pub range: Option<TimeRange>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TimeRange {
    #[prost(int64, tag = "1")]
    pub start: i64,
    #[prost(int64, tag = "2")]
    pub end: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct SubscribeResponse {
    #[prost(message, optional, tag = "1")]
    pub update: Option<Notification>,
    #[prost(bool, tag = "3")]
    pub sync_response: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetRequest {
    #[prost(message, optional, tag = "1")]
    pub prefix: Option<Path>,
    #[prost(message, repeated, tag = "2")]
    pub path: Vec<Path>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetResponse {
    #[prost(message, repeated, tag = "1")]
    pub notification: Vec<Notification>,
}

/// What Farside's own servers answer.
pub(crate) fn capabilities() -> Bytes {
    let supported_encodings = vec![0, 2, 3, 4];
    CapabilityResponse { supported_encodings, version: "0.10.0".into() }.encode_to_vec().into()
}

#[derive(Clone, PartialEq, Message)]
pub struct CapabilityResponse {
    #[prost(int32, repeated, tag = "2")]
    pub supported_encodings: Vec<i32>,
    #[prost(string, tag = "3")]
    pub version: String,
}

/// Leaves gRPC's messages as bytes, which are far smaller in a queue.
pub struct BytesCodec;

impl Codec for BytesCodec {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for BytesCodec {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, item: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(item);
        Ok(())
    }
}

impl Decoder for BytesCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
