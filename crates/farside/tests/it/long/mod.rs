//! The long suites. `.ci/<suite>` runs the tests of each module.

mod faults;
mod fleet;
mod flux;
mod gnmic;
mod sandboxes;
pub mod servers;
pub mod upgrades;
