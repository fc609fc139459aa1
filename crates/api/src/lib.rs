//! Resource types, conditions and CRD generation. No I/O.

mod condition;
mod crds;
mod duration;
pub mod flux;
pub mod kinds;
pub mod nephio;
mod object;
mod selector;

pub use condition::{Condition, Conditions, READY, RECONCILING, STALLED, Truth};
pub use crds::{MANAGED_BY, flux_crds, nephio_crds};
pub use duration::GoDuration;
pub use kinds::Kind;
pub use object::{DecodeError, Object, ObjectRef};
pub use selector::LabelSelector;

/// The SHA-256 of `bytes`, in hex.
pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}
