//! The Rollouts that the hub makes for a change to a Site's own spec.

use farside_api::rollout::{Known, Track};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{ClusterError, Observer};
use serde_json::Value;

use crate::Fleet;

const SUPERSEDED_KEPT: usize = 10;

/// Those of the site's namespace. The server is asked unless the watch `is_enough`, as that may lag.
pub(super) async fn list(
    fleet: &Fleet,
    observer: &Observer,
    site: &Object,
    is_enough: impl Fn(&[Known]) -> bool,
) -> Result<Vec<Known>, ClusterError> {
    let watched = observer.list(fleet.hub(), &kinds::ROLLOUT, site.namespace(), "").await?;
    match Known::all(watched.iter().map(AsRef::as_ref)) {
        all if is_enough(&all) => Ok(all),
        _ => Ok(Known::all(&fleet.hub().list(&kinds::ROLLOUT, site.namespace(), "").await?)),
    }
}

/// Sites that change together choose the same name, and the first makes it.
pub(super) async fn create(
    fleet: &Fleet,
    manifest: Value,
    track: Track<'_>,
    all: &[Known],
) -> Result<String, ClusterError> {
    let rollout =
        Object::from_value(manifest).map_err(|error| ClusterError::Invalid(error.to_string()))?;
    fleet.hub().create(&rollout).await?;
    let superseded =
        all.iter().rev().filter(|old| old.spec.track() == track && old.is_superseded());
    for old in superseded.skip(SUPERSEDED_KEPT) {
        fleet.hub().delete(&ObjectRef::new(kinds::ROLLOUT, rollout.namespace(), &old.name)).await?;
    }
    Ok(rollout.name().into())
}
