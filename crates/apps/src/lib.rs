//! Applications: StarlingX packages, plain charts and kustomize folders.
//!
//! `package` reads any form into one list of releases, and `library` keeps and serves packages.
//! `revision` fixes the values of one operation, `lifecycle` decides what an App does next, and
//! `controller` does it, through HelmReleases. `set` makes the Apps of an AppSet.

mod admission;
mod controller;
pub mod diff;
mod facts;
mod failure_log;
mod helm_releases;
mod library;
pub mod lifecycle;
pub mod names;
pub mod overrides;
pub mod package;
pub mod revision;
mod set;
pub mod versions;

use std::sync::Arc;

use farside_api::app::OWNER;
use farside_cluster::{AccessError, ClusterError, Report};

pub use admission::refuse_retired;
pub use controller::{REFUSED, explain};
pub use failure_log::last_failure;
pub use helm_releases::{Wanted, helm_releases};
pub use library::{Fetch, Fetched, Library, Login, Shelved};

/// The reason of a package that the hub cannot fetch, and goes on trying to.
pub const FETCH_FAILED: &str = "FetchFailed";
const FINALIZER: &str = "farside.dev/apps";
const MANAGER: &str = "farside-apps";

/// Keeps every AppPackage, App and AppSet, until dropped.
pub async fn run(library: Arc<Library>) {
    tokio::join!(
        library::keep(library.clone()),
        set::keep(library.clone()),
        controller::keep(library)
    );
}

/// Work cannot go on yet, and nothing has failed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Wait(String);

/// Whether trying again may get past an error.
fn is_passing(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(ClusterError::Unreachable { .. }) => true,
        Some(ClusterError::Refused { code, .. }) => matches!(code, 401 | 409 | 429 | 500..),
        Some(ClusterError::UnknownKind(kind)) => kind.group().ends_with(".fluxcd.io"),
        Some(ClusterError::Invalid(_)) => false,
        None => error.is::<Wait>() || error.is::<AccessError>(),
    }
}
