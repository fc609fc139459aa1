//! One module for each command.

pub mod crds;
mod files;
pub mod health;
pub mod hub;
pub mod nf;
pub mod programs;
pub mod sandbox;
pub mod status;
pub mod why;
