//! Tests that each start clusters of their own.

mod backups;
mod dpu;
mod high_availability;
mod lifecycle;
pub mod nodes;
mod tutorial;
