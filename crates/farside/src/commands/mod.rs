//! One module for each command.

pub mod app;
pub mod app_set;
mod blob_archive;
pub mod collector;
mod controllers;
pub mod crds;
mod fetcher;
mod files;
pub mod health;
pub mod hub;
pub mod image;
pub mod install;
pub mod nf;
pub mod node;
pub mod operator;
pub mod product;
pub mod programs;
mod reference;
pub mod release;
pub mod rollout;
pub mod sandbox;
pub mod site;
pub mod status;
mod store;
pub mod telemetry;
pub mod why;
