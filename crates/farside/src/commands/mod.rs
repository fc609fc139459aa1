//! One module for each command.

pub mod crds;
mod files;
pub mod health;
pub mod hub;
pub mod image;
pub mod nf;
pub mod node;
pub mod programs;
pub mod release;
pub mod sandbox;
pub mod site;
pub mod status;
pub mod why;
