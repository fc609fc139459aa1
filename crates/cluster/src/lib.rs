//! Kubernetes plumbing that every controller shares.
//!
//! A controller is a [`Reconciler`], run as one task for each object. It reads through an
//! [`Observer`], which serves from shared watches and wakes the task when anything that it read
//! changes. So waiting is just returning, and nobody declares what to watch.

mod access;
mod background;
mod backoff;
mod bulk;
mod client;
mod controller;
mod crds;
mod error;
mod fair_queue;
mod fence;
mod handle;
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
mod probe;
mod reachability;
mod readiness;
mod reflector;
pub mod replicas;
mod string_data;
mod wakers;
mod watched;

pub use access::{AccessError, Clusters, TrustedNamespaces, data_value};
pub use background::BackgroundTask;
pub use backoff::Backoff;
pub use client::Cluster;
pub use controller::{Reconciler, Requeue, run_controller};
pub use crds::{ensure_crds, is_current_crd, update_crd};
pub use error::{ClusterError, Result, SITE_UNREACHABLE, SITE_UNREACHABLE_PREFIX, innermost_error};
pub use fair_queue::KeyedSemaphore;
pub use handle::{EventPolicy, ObjectHandle, drop_nulls};
pub use keys::new_key;
pub use kubeconfig::{from_tenant, single_context};
pub use logins::registry_login;
pub use objects::{ClusterReader, FileReader, ObjectReader};
pub use observer::Observer;
pub use readiness::Readiness;
pub use string_data::fold_string_data;
pub use wakers::{Signal, evict_when_full};

/// Where Farside keeps its own objects.
pub const SYSTEM_NAMESPACE: &str = "farside-system";
