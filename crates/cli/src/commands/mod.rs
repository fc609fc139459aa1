//! One module for each command.

mod api_reference;
pub mod app;
pub mod app_set;
pub mod console;
pub mod crds;
pub mod doctor;
pub mod health;
pub mod hub;
pub mod image;
pub mod install;
pub mod nf;
pub mod product;
pub mod programs;
pub mod release;
pub mod rollout;
pub mod sandbox;
pub mod site;
pub mod status;
pub mod telemetry;
pub mod why;
