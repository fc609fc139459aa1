//! Follows an object down to the cause of its state.
//!
//! Everything here reads through [`farside_cluster::ObjectReader`], so the same code serves the hub's
//! controllers, `farside why`, and files.

pub mod doctor;
mod events;
mod events_and_logs;
mod explain;
mod expressions;
mod finding;
mod flux;
mod local;
pub mod overview;
mod pod;
mod site;
mod telemetry;
mod workload;

pub use events::job_failure;
pub use explain::Explainer;
pub use expressions::HealthRules;
pub use finding::{Explanation, Finding, State};
pub use flux::{
    Attempt, FluxHealth, PreviousState, WorkloadRef, assess_flux_object, attempt, is_flux_source,
    is_flux_workload, source_finding,
};
pub use local::LocalFunction;
pub use pod::pod_failure;
pub use site::SiteSummary;
pub use telemetry::TelemetryOverview;
pub use workload::{assess_object, health, is_workload};
