//! `status.history`, newest first.
//!
//! Helm calls a revision deployed as soon as it is applied, as it does not wait. So the history
//! is what knows the outcome: an entry stays pending until its revision is healthy or has failed.

use farside_api::flux::{Reason, ReleaseAction, ReleaseAddress, ReleaseState, Snapshot};
use farside_api::restored::UNCONFIRMED;
use farside_cluster::helm_storage::Release;

use super::Context;
use crate::error::{ReconcileResult, retryable};

const MAX_ENTRIES: usize = 5;

/// A spec from a backup must not replace what was released after that was made. The hold ends when
/// the spec describes that release, and not at any change: the hub itself changes specs.
pub(super) async fn check_not_ahead_of_backup(
    ctx: &mut Context<'_>,
    latest: Option<&Release>,
    is_desired: bool,
) -> ReconcileResult<()> {
    if ctx.object.annotation(UNCONFIRMED).is_none() {
        return Ok(());
    }
    let known = ctx.status.history.first().map_or(0, |entry| entry.version);
    let ahead = latest.map(Release::snapshot).filter(|snapshot| snapshot.version > known);
    if let Some(found) = ahead.as_ref().filter(|_| !is_desired) {
        let message = format!(
            "the site has {}@{} as revision {}, which is ahead of the backup, and is left as it is; give this that chart and its values, or remove the annotation {UNCONFIRMED} to replace them",
            found.chart_name, found.chart_version, found.version
        );
        return Err(retryable(Reason::StateError, message));
    }
    // Taken for the install that the backup remembers, it would be uninstalled if it failed.
    if ahead.is_some() {
        ctx.status.last_attempted_release_action = Some(ReleaseAction::Upgrade);
    }
    let confirmed = serde_json::json!({"metadata": {"annotations": {UNCONFIRMED: null}}});
    ctx.hub().merge_patch(&ctx.object.object_ref(), &confirmed).await?;
    Ok(())
}

pub(super) fn record_uninstall(ctx: &mut Context<'_>, address: &ReleaseAddress) {
    let message = format!("uninstalled {}/{}", address.namespace, address.name);
    ctx.handle.record_event(true, Reason::UninstallSucceeded, &message);
    ctx.status.history.clear();
}

fn succeeded(entry: &Snapshot) -> bool {
    matches!(entry.status, ReleaseState::Deployed | ReleaseState::Superseded)
}

/// The newest revision before `version` that worked.
pub(super) fn last_good_before(history: &[Snapshot], version: i64) -> Option<i64> {
    Some(history.iter().find(|entry| entry.version < version && succeeded(entry))?.version)
}

/// Makes `newest` the first entry. The last one that worked is never dropped.
pub(super) fn record(history: &mut Vec<Snapshot>, mut newest: Snapshot) {
    let same = history.iter().find(|entry| entry.version == newest.version);
    newest.action = newest.action.or(same.and_then(|entry| entry.action));
    history.retain(|entry| entry.version < newest.version && !entry.status.is_pending());
    if newest.status == ReleaseState::Deployed {
        let older = history.iter_mut().filter(|entry| succeeded(entry));
        older.for_each(|entry| entry.status = ReleaseState::Superseded);
    }
    let good = last_good_before(history, newest.version);
    let mut count = 0;
    history.insert(0, newest);
    history.retain(|entry| {
        count += 1;
        count <= MAX_ENTRIES || Some(entry.version) == good
    });
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_last_good_revision_is_always_known(outcomes: Vec<bool>) {
            let mut history = Vec::new();
            let mut good = None;
            for (version, healthy) in (1..).zip(outcomes) {
                let outcome = if healthy { ReleaseState::Deployed } else { ReleaseState::Failed };
                for status in [ReleaseState::PendingUpgrade, outcome] {
                    record(&mut history, Snapshot { version, status, ..Snapshot::default() });
                    prop_assert_eq!(last_good_before(&history, version), good);
                }
                good = if healthy { Some(version) } else { good };
                prop_assert!(history.len() <= MAX_ENTRIES + 1 && history[0].status == outcome);
            }
        }
    }
}
