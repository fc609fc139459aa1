//! The demo and the benchmarks, which run the `farside` binary on a sandbox.

pub mod bench;
pub mod demo;
