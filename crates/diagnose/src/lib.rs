//! Follows an object down to the cause of its state.
//!
//! Everything here reads through [`farside_cluster::Objects`], so one judgement serves the hub's
//! controllers, `farside why`, and files.

mod events;
mod expressions;
mod finding;
mod flux;
mod local;
mod pod;
mod site;
mod telemetry;
mod testimony;
mod workload;

pub use events::job_failure;
pub use expressions::HealthRules;
pub use finding::{Finding, State};
pub use flux::{
    Attempt, Earlier, Footprint, Verdict, attempt, is_flux_member, is_flux_source, judge,
    source_finding,
};
pub use local::{BY_REPORT, BY_WORKLOADS, LocalFunction};
pub use pod::trouble as pod_trouble;
pub use site::SiteSummary;
pub use telemetry::TelemetryOverview;
pub use workload::{examine, health, is_workload};
