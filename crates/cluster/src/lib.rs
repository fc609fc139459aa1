//! Kubernetes plumbing that every controller shares.
//!
//! A controller is a [`Reconciler`], run as one task for each object. It reads through an
//! [`Observer`], which serves from shared watches and wakes the task when anything that it read
//! changes. So waiting is just returning, and nobody declares what to watch.

mod access;
mod bulk;
mod client;
mod controller;
mod crds;
mod errand;
mod error;
pub mod health;
pub mod helm_storage;
mod informer;
mod keys;
mod kubeconfig;
pub mod lease;
mod logins;
pub mod metrics;
mod objects;
mod observer;
mod reachability;
pub mod replicas;
mod report;
mod string_data;
mod subject;
mod turns;
mod watched;

pub use access::{AccessError, Clusters, Trust, data_of};
pub use client::Cluster;
pub use controller::{Backoff, Next, Reconciler, run_controller};
pub use crds::{ensure_crds, is_current_crd, update_crd};
pub use errand::Errand;
pub use error::{ClusterError, SITE_UNREACHABLE, SITE_UNREACHABLE_LEAD, root_cause};
pub use keys::new_key;
pub use kubeconfig::{from_tenant, single_context};
pub use logins::registry_login;
pub use objects::{Files, Live, Objects};
pub use observer::{Observer, Signal, sweep};
pub use report::Report;
pub use string_data::fold_string_data;
pub use subject::{Notice, Subject, drop_nulls};
pub use turns::Lanes;

/// Where Farside keeps its own objects.
pub const SYSTEM_NAMESPACE: &str = "farside-system";
