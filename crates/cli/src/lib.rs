//! The commands of `farside`. Each parses its arguments, calls a feature, and prints.

pub mod commands;
pub mod connection;
pub mod flags;
mod input;
pub mod output;
pub mod signals;
pub mod tools;
mod transfer;
