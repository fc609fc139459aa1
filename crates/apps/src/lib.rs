//! Applications: StarlingX packages, plain charts and kustomize folders.
//!
//! `package` reads any format into one list of releases, and `package_store` stores and serves
//! packages. `revision` fixes the values of one operation, `lifecycle` decides what an App does
//! next, and `app` does it, through HelmReleases. `app_set` makes the Apps of an AppSet.

mod admission;
mod app;
mod app_set;
pub mod app_set_preview;
pub mod diff;
mod facts;
mod failure_log;
mod helm_releases;
pub mod lifecycle;
pub mod migration;
pub mod names;
mod observed_app;
pub mod overrides;
pub mod package;
mod package_store;
pub mod release_diff;
pub mod revision;
mod secret;
pub mod versions;
mod views;

use std::sync::Arc;

pub use admission::reject_retired_version;
pub use app::explain;
pub use failure_log::last_failure;
use farside_api::app::OWNER;
use farside_cluster::{AccessError, ClusterError, ObjectHandle, Observer};
pub use helm_releases::{DesiredRelease, helm_releases};
pub use observed_app::ObservedApp;
pub use package_store::{Kustomize, PackageStore, StoredPackage};

const FINALIZER: &str = "farside.dev/apps";
const MANAGER: &str = "farside-apps";

/// Runs the AppPackage, AppSet and App controllers until it is dropped.
pub async fn run(store: Arc<PackageStore>) {
    tokio::join!(package_store::run(store.clone()), app_set::run(store.clone()), app::run(store));
}

/// Adds or drops the finalizer of an App or an AppSet. False if there is nothing left to reconcile.
async fn sync_finalizer(
    handle: &mut ObjectHandle,
    observer: &Observer,
) -> Result<bool, ClusterError> {
    if !handle.object().is_deleting() {
        return handle.set_finalizer(FINALIZER, true).await.map(|()| true);
    }
    if handle.is_namespace_deleted(observer).await? {
        // Nothing is uninstalled then, so there is nothing to confirm. The HelmReleases are deleted
        // with the namespace, and each reports what it leaves behind.
        return handle.set_finalizer(FINALIZER, false).await.map(|()| false);
    }
    Ok(handle.has_finalizer(FINALIZER))
}

/// Whether a retry may succeed. Unlike elsewhere, a 403 or a 404 fails the operation.
fn is_transient(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(ClusterError::Unreachable { .. }) => true,
        Some(ClusterError::Refused { code, .. }) => matches!(code, 401 | 409 | 429 | 500..),
        Some(ClusterError::UnknownKind(kind)) => kind.group().ends_with(".fluxcd.io"),
        Some(ClusterError::Invalid(_)) => false,
        None => {
            error.is::<AccessError>()
                || matches!(error.downcast_ref(), Some(farside_api::Error::Transient(_)))
        }
    }
}
