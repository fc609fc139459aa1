//! Tests of the `farside` binary, on real clusters. One test binary, so that they share sandboxes.

// A helper that fails should fail its test.
#![allow(clippy::unwrap_used)]

mod apps;
mod backups;
mod bad_input;
mod bare;
mod broken_links;
mod console;
mod conversion;
mod deletions;
mod enrolment;
mod existing_clusters;
mod fault_suite;
mod faults;
mod fields;
mod fleet;
mod formats;
mod helm_options;
mod high_availability;
mod kustomizations;
mod lab;
mod lapsed_lease;
mod leadership;
mod manifests;
mod nodes;
mod offline;
mod operations;
mod ordering;
mod products;
mod proxy;
mod releases;
mod replicas;
mod sandboxes;
mod scenarios;
mod servers;
mod settings;
mod sources;
mod status;
mod telemetry;
mod tenants;
mod tutorial;
mod upgrades;
mod values;
