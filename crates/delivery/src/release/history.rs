//! `status.history`, newest first.
//!
//! Helm calls a revision deployed as soon as it is applied, as it does not wait. So the history
//! is what knows the outcome: an entry stays pending until its revision is healthy or has failed.

use farside_api::flux::{Reason, ReleaseAction, ReleaseState, Snapshot};
use farside_api::restored::UNCONFIRMED;
use farside_cluster::helm_storage::Release;

use super::Pass;
use crate::halt::Halt;

const KEPT: usize = 5;

/// A spec from a backup must not replace what was released after that was made. The hold ends when
/// the spec describes that release, and not at any change: the hub itself changes specs.
pub(super) async fn hold_if_ahead(
    pass: &mut Pass<'_>,
    latest: Option<&Release>,
    is_wanted: bool,
) -> Result<(), Halt> {
    if pass.object.annotation(UNCONFIRMED).is_none() {
        return Ok(());
    }
    let known = pass.status.history.first().map_or(0, |entry| entry.version);
    let ahead = latest.map(Release::snapshot).filter(|own| own.version > known);
    if let Some(found) = ahead.as_ref().filter(|_| !is_wanted) {
        let why = format!(
            "the site has {}@{} as revision {}, which is ahead of the backup, and is left as it is; give this that chart and its values, or remove the annotation {UNCONFIRMED} to replace them",
            found.chart_name, found.chart_version, found.version
        );
        return Err(Halt::failed(Reason::StateError, why));
    }
    // Taken for the install that the backup remembers, it would be uninstalled if it failed.
    if ahead.is_some() {
        pass.status.last_attempted_release_action = Some(ReleaseAction::Upgrade);
    }
    let confirmed = serde_json::json!({"metadata": {"annotations": {UNCONFIRMED: null}}});
    pass.engine.clusters.hub().merge(&pass.object.reference(), &confirmed).await?;
    Ok(())
}

fn worked(entry: &Snapshot) -> bool {
    matches!(entry.status, ReleaseState::Deployed | ReleaseState::Superseded)
}

/// The newest revision before `version` that worked.
pub(super) fn good_before(history: &[Snapshot], version: i64) -> Option<i64> {
    history.iter().find(|entry| entry.version < version && worked(entry)).map(|entry| entry.version)
}

/// Makes `newest` the first entry. The last one that worked is never dropped.
pub(super) fn record(history: &mut Vec<Snapshot>, newest: Snapshot) {
    history.retain(|entry| entry.version < newest.version && !entry.status.is_pending());
    if newest.status == ReleaseState::Deployed {
        history
            .iter_mut()
            .filter(|entry| worked(entry))
            .for_each(|entry| entry.status = ReleaseState::Superseded);
    }
    let (good, mut place) = (good_before(history, newest.version), 0);
    history.insert(0, newest);
    history.retain(|entry| {
        place += 1;
        place <= KEPT || Some(entry.version) == good
    });
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_last_good_revision_is_always_known(outcomes: Vec<bool>) {
            let (mut history, mut good) = (Vec::new(), None);
            for (version, healthy) in (1..).zip(outcomes) {
                let outcome = if healthy { ReleaseState::Deployed } else { ReleaseState::Failed };
                for status in [ReleaseState::PendingUpgrade, outcome] {
                    record(&mut history, Snapshot { version, status, ..Snapshot::default() });
                    prop_assert_eq!(good_before(&history, version), good);
                }
                good = if healthy { Some(version) } else { good };
                prop_assert!(history.len() <= KEPT + 1 && history[0].status == outcome);
            }
        }
    }
}
