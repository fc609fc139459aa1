//! Tests of the `farside` binary, on real clusters. One test binary, so that they share sandboxes.

// A helper that fails should fail its test.
#![allow(clippy::unwrap_used)]

mod faults;
mod kustomizations;
mod lab;
mod manifests;
mod offline;
mod releases;
mod sandboxes;
mod sources;
mod status;
mod tenants;
