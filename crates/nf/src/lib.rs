//! NFDeployment: one verdict on the Flux objects that deliver a network function, its two
//! versions, and a local controller for sites.

mod assess;
mod controller;
pub mod conversion;
mod locals;
mod pace;
mod provider;
mod report;
mod termination;
#[cfg(test)]
mod tests;

pub use assess::{Assessment, assess};
pub use controller::run;
pub use provider::provide;
pub use report::unattended;
