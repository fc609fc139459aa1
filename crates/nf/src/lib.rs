//! NFDeployment status: one verdict on the Flux objects that deliver a network function.

mod assess;
mod controller;
mod report;
mod termination;
#[cfg(test)]
mod tests;

pub use assess::{Assessment, assess};
pub use controller::run;
pub use report::unattended;
