//! Resource types, conditions and CRD generation. No I/O.

pub mod app;
pub mod app_set;
pub mod backup;
pub mod bootstrap;
mod cause;
mod condition;
mod crds;
mod duration;
mod error;
pub mod flux;
pub mod gnmic;
pub mod kinds;
pub mod nephio;
mod object;
pub mod product;
mod reasons;
pub mod registry;
pub mod release;
pub mod restored;
pub mod rollout;
mod selector;
pub mod site;
pub mod upgrade;

pub use cause::{
    Cause, CauseGroup, abbreviated_list, command_in, group_causes, normalize_message, with_context,
};
pub use condition::{
    CommonReason, Condition, ConditionReason, ConditionStatus, Conditions, READY, RECONCILING,
    STALLED,
};
pub use crds::{MANAGED_BY, farside_crds, flux_crds, nephio_crds, product_crds};
pub use duration::GoDuration;
pub use error::{Error, Result};
pub use kinds::Kind;
pub use object::{DecodeError, Object, ObjectRef, RawObject, or_default};
pub use release::Digest;
pub use selector::LabelSelector;

/// Whether a name is a DNS label, as those of namespaces and sites are.
pub fn is_dns_label(name: &str) -> bool {
    let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    is_plain && (1..=63).contains(&name.len()) && name.trim_matches('-') == name
}

/// A short name for some content.
pub fn fingerprint(content: &serde_json::Value) -> String {
    sha256_hex(content.to_string().as_bytes())[..10].into()
}

/// The SHA-256 of `bytes`, in hex.
pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}
