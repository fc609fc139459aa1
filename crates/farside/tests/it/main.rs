//! Tests of the `farside` binary, on real clusters. One test binary, so that they share sandboxes.

// A helper that fails should fail its test.
#![allow(clippy::unwrap_used)]

mod apps;
mod bad_input;
mod bare;
mod console;
mod conversion;
mod deletions;
mod enrolment;
mod existing_clusters;
mod faults;
mod fields;
mod fleet;
mod formats;
mod harness;
mod helm_options;
mod helm_parity;
mod kustomizations;
mod lapsed_lease;
mod leadership;
mod long;
mod manifests;
mod notifications;
mod offline;
mod operations;
mod ordering;
mod products;
mod proxy;
mod releases;
mod remote_bases;
mod sandboxes;
mod scenarios;
mod settings;
mod sources;
mod status;
mod telemetry;
mod tenants;
mod values;
