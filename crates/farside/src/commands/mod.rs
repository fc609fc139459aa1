//! One module for each command.

pub mod app;
mod controllers;
pub mod crds;
mod files;
pub mod health;
pub mod hub;
pub mod image;
pub mod install;
pub mod nf;
pub mod node;
pub mod operator;
pub mod programs;
mod reference;
pub mod release;
pub mod sandbox;
pub mod site;
pub mod status;
mod store;
pub mod why;
