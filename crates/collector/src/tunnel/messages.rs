//! The tunnel's messages, by the specification's field numbers.

use bytes::Bytes;
use prost::Message;

pub(super) const REGISTER: &str = "/grpctunnel.Tunnel/Register";
pub(super) const TUNNEL: &str = "/grpctunnel.Tunnel/Tunnel";
pub(crate) const GNMI_TYPE: &str = "GNMI_GNOI";
/// The values of `Target.op`.
pub(super) const ADD: i32 = 1;
pub(super) const REMOVE: i32 = 2;

#[derive(Message)]
pub(super) struct Data {
    #[prost(int32, tag = "1")]
    pub tag: i32,
    #[prost(bytes = "bytes", tag = "2")]
    pub data: Bytes,
    #[prost(bool, tag = "3")]
    pub close: bool,
}

/// It has one of its fields.
#[derive(Message)]
pub(super) struct RegisterOp {
    #[prost(message, optional, tag = "1")]
    pub target: Option<Registration>,
    #[prost(message, optional, tag = "2")]
    pub session: Option<Registration>,
}

/// A `Target` or a `Session`, which have the same fields.
#[derive(Message)]
pub(super) struct Registration {
    /// A target's operation, or a session's tag.
    #[prost(int32, tag = "1")]
    pub number: i32,
    #[prost(bool, tag = "2")]
    pub accept: bool,
    #[prost(string, tag = "3")]
    pub target: String,
    #[prost(string, tag = "4")]
    pub target_type: String,
    #[prost(string, tag = "5")]
    pub error: String,
}

impl RegisterOp {
    pub fn target(target: Registration) -> Bytes {
        Self { target: Some(target), session: None }.encode_to_vec().into()
    }

    pub fn session(session: Registration) -> Bytes {
        Self { target: None, session: Some(session) }.encode_to_vec().into()
    }
}
