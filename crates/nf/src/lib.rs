//! NFDeployment: one status for the Flux objects that deliver a network function, its two
//! versions, and a local controller for sites.

mod assess;
mod controller;
pub mod conversion;
mod debounce;
mod locals;
mod provider;
mod report;
mod selection;
mod termination;
#[cfg(test)]
mod tests;
mod wait;

pub use assess::assess;
pub use controller::run;
pub use provider::run_provider;
pub use report::{Assessment, status_without_hub};
pub use wait::is_final_state;
