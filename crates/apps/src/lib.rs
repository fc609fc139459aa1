//! StarlingX applications.
//!
//! `package` reads either form into one list of releases, and `library` keeps and serves packages.
//! `revision` fixes the values of one operation, `lifecycle` decides what an App does next, and
//! `controller` does it, through HelmReleases.

mod admission;
mod controller;
pub mod diff;
mod facts;
mod helm_releases;
mod library;
pub mod lifecycle;
pub mod names;
pub mod overrides;
pub mod package;
pub mod revision;
pub mod versions;

use std::sync::Arc;

use farside_api::{Condition, Conditions, READY, RECONCILING, STALLED, Truth};
use farside_cluster::{AccessError, ClusterError};

pub use admission::refuse_retired;
pub use controller::{REFUSED, explain};
pub use helm_releases::{Wanted, helm_releases};
pub use library::{Library, Shelved};

/// The label that names the App to which an object on the hub belongs.
const OWNER: &str = "farside.dev/app";
const FINALIZER: &str = "farside.dev/apps";
const MANAGER: &str = "farside-apps";

/// Keeps every AppPackage and App, until dropped.
pub async fn run(library: Arc<Library>) {
    tokio::join!(library::keep(library.clone()), controller::keep(library));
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

/// What an object's conditions say, by kstatus. Each has a message, and most a reason.
enum Report {
    Ready(&'static str, String),
    Working(String),
    Stalled(&'static str, String),
    Unhealthy(&'static str, String),
    Unknown(String),
}

impl Report {
    fn write(&self, conditions: &mut Conditions, generation: i64) {
        let (truth, reason, message, also) = match self {
            Self::Ready(reason, message) => (Truth::True, *reason, message, None),
            Self::Working(message) => (Truth::Unknown, "Progressing", message, Some(RECONCILING)),
            Self::Stalled(reason, message) => (Truth::False, *reason, message, Some(STALLED)),
            Self::Unhealthy(reason, message) => (Truth::False, *reason, message, None),
            Self::Unknown(message) => (Truth::Unknown, "Unknown", message, None),
        };
        let now = jiff::Timestamp::now();
        conditions.set(Condition::new(READY, truth, reason, message), generation, now);
        for type_ in [RECONCILING, STALLED] {
            if also == Some(type_) {
                conditions.set(
                    Condition::new(type_, Truth::True, reason, message),
                    generation,
                    now,
                );
            } else {
                conditions.remove(type_);
            }
        }
    }
}
