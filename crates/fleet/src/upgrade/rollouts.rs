//! The Rollouts that the hub makes for a change to a Site's own spec.

use farside_api::rollout::{DecodedRollout, Track};
use farside_api::{ObjectRef, kinds};
use serde_json::Value;

use crate::{Fleet, Result, SiteContext};

const SUPERSEDED_KEPT: usize = 10;

impl SiteContext<'_> {
    /// Those of its namespace. The server is asked unless the watch `is_enough`, as that may lag.
    pub(super) async fn rollouts(
        self,
        is_enough: impl Fn(&[DecodedRollout]) -> bool,
    ) -> Result<Vec<DecodedRollout>> {
        let hub = self.fleet.hub();
        let namespace = self.site.namespace();
        let watched = self.observer.list(hub, &kinds::ROLLOUT, namespace, "").await?;
        match DecodedRollout::all(watched.iter().map(AsRef::as_ref)) {
            all if is_enough(&all) => Ok(all),
            _ => Ok(DecodedRollout::all(&hub.list(&kinds::ROLLOUT, namespace, "").await?)),
        }
    }
}

/// Sites that change together choose the same name, and the first makes it.
pub(super) async fn create(
    fleet: &Fleet,
    manifest: Value,
    track: Track<'_>,
    all: &[DecodedRollout],
) -> Result<String> {
    let rollout = fleet.hub().create(&manifest).await?;
    let superseded =
        all.iter().rev().filter(|old| old.spec.track() == track && old.is_superseded());
    for old in superseded.skip(SUPERSEDED_KEPT) {
        fleet.hub().delete(&ObjectRef::new(kinds::ROLLOUT, rollout.namespace(), &old.name)).await?;
    }
    Ok(rollout.name().into())
}
