//! Follows an object down to the cause of its state.
//!
//! Everything here reads through [`farside_cluster::Objects`], so one judgement serves the hub's
//! controllers, `farside why`, and files.

mod finding;
mod flux;
mod pod;
mod testimony;
mod workload;

pub use finding::{Finding, State};
pub use flux::{
    Earlier, Footprint, Verdict, is_flux_member, is_flux_source, judge, source_finding,
};
pub use workload::{examine, is_workload};
