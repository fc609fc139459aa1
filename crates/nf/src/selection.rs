//! The Flux objects that a function selects, each with its health.

use std::sync::Arc;

use farside_api::Object;
use farside_diagnose::{Finding, FluxHealth};

#[derive(Default)]
pub(crate) struct Selection {
    /// What is wrong with the function's own spec, which then selects nothing.
    pub spec_error: Option<String>,
    pub members: Vec<SelectedObject>,
    pub missing: Vec<Finding>,
    /// Sites that should hold Flux objects, and cannot be seen.
    pub unreachable_sites: Vec<Finding>,
    /// The App that it belongs to, while that has more to deliver.
    pub applying_app: Option<Finding>,
}

pub(crate) struct SelectedObject {
    pub object: Arc<Object>,
    pub health: FluxHealth,
    /// The WorkloadCluster that it delivers to.
    pub cluster: Option<String>,
}
