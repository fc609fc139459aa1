//! The gNMIc operator's ten kinds, and the REST contract between an operator and its collectors.

mod cluster;
mod crds;
mod pipeline;
pub mod rest;
mod source;
mod span;
mod target;

use serde::{Deserialize, Serialize};

pub use self::cluster::*;
pub use self::crds::crds;
pub use self::pipeline::*;
pub use self::source::*;
pub use self::span::GnmicDuration;
pub use self::target::*;
use crate::Kind;

const API_VERSION: &str = "operator.gnmic.dev/v1alpha1";
pub const CLUSTER: Kind = Kind::from_static(API_VERSION, "Cluster");
pub const PIPELINE: Kind = Kind::from_static(API_VERSION, "Pipeline");
pub const TARGET: Kind = Kind::from_static(API_VERSION, "Target");
pub const TARGET_PROFILE: Kind = Kind::from_static(API_VERSION, "TargetProfile");
pub const SUBSCRIPTION: Kind = Kind::from_static(API_VERSION, "Subscription");
pub const OUTPUT: Kind = Kind::from_static(API_VERSION, "Output");
pub const INPUT: Kind = Kind::from_static(API_VERSION, "Input");
pub const PROCESSOR: Kind = Kind::from_static(API_VERSION, "Processor");
pub const TUNNEL_TARGET_POLICY: Kind = Kind::from_static(API_VERSION, "TunnelTargetPolicy");
pub const TARGET_SOURCE: Kind = Kind::from_static(API_VERSION, "TargetSource");

pub type Labels = std::collections::BTreeMap<String, String>;

/// It has no fields. A Pipeline's status tells of whatever it uses.
#[derive(Debug, Clone, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct NoStatus {}

/// Declares a kind of this API, whose spec is the struct that follows.
macro_rules! kind {
    ($kind:literal, $plural:literal, $status:literal, $doc:literal, $($spec:tt)*) => {
        #[derive(kube::CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
        #[kube(group = "operator.gnmic.dev", version = "v1alpha1", namespaced)]
        #[kube(kind = $kind, plural = $plural, status = $status, doc = $doc)]
        #[serde(rename_all = "camelCase")]
        $($spec)*
    };
}
use kind;
