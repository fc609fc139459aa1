//! Resource types, conditions and CRD generation. No I/O.

pub mod app;
mod condition;
mod crds;
mod duration;
pub mod flux;
pub mod kinds;
pub mod nephio;
mod object;
pub mod release;
mod selector;
pub mod site;
pub mod upgrade;

pub use condition::{Condition, Conditions, READY, RECONCILING, STALLED, Truth};
pub use crds::{MANAGED_BY, farside_crds, flux_crds, nephio_crds};
pub use duration::GoDuration;
pub use kinds::Kind;
pub use object::{DecodeError, Object, ObjectRef};
pub use release::Digest;
pub use selector::LabelSelector;

/// Whether a name is a DNS label, as those of namespaces and sites are.
pub fn is_label(name: &str) -> bool {
    let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    is_plain && (1..=63).contains(&name.len()) && name.trim_matches('-') == name
}

/// The SHA-256 of `bytes`, in hex.
pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}
