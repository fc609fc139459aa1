//! Removing the Apps of sites that are no longer selected, and the confirmation that guards it.

use std::sync::Arc;

use farside_api::app_set::{CONFIRMATION, PendingChange, Removal};
use farside_api::rollout::Track;
use farside_api::{ConditionStatus, Object, fingerprint};

use super::write::AppWrite;
use super::{AppSetContext, NAMES_SHOWN, PlannedChanges, ready_status, site_name};
use crate::views::app_spec;

/// It is valid for these Apps only, so an old confirmation confirms nothing.
fn removal_token(apps: &[&Arc<Object>]) -> String {
    fingerprint(&apps.iter().map(|app| app.uid()).collect())
}

/// Its removal has been allowed, and waits for its turn.
fn is_marked(app: &Object) -> bool {
    PendingChange::from_app(app).is_some_and(|pending| pending.inputs.is_none())
}

impl AppSetContext<'_> {
    /// A Ready App is removed by a Rollout, and any other at once.
    pub(super) fn remove_unselected<'a>(
        &mut self,
        unselected: &[(&'a Arc<Object>, &'a Arc<Object>)],
        changes: &mut PlannedChanges<'a>,
    ) {
        let is_confirmed =
            self.check_confirmation(&Vec::from_iter(unselected.iter().map(|(_, app)| *app)));
        let may_remove = |app: &Object| !app.is_deleting() && (is_confirmed || is_marked(app));
        for (site, app) in unselected.iter().filter(|(_, app)| may_remove(app)) {
            let assigned = Track::Values(self.set.name()).assignment(site);
            let is_due = assigned.is_some_and(|assigned| {
                assigned.goal.is_none() && assigned.attempt > app_spec(app).attempt
            });
            if is_due || self.set.is_deleting() || ready_status(app) != Some(ConditionStatus::True)
            {
                changes.deletions.push(app);
                continue;
            }
            self.waiting += 1;
            let pending = Some(self.track_pending(PendingChange::from_app(app), None));
            let write = AppWrite { site: site.name(), app: Some(app), desired: None, pending };
            if write.is_needed() {
                changes.causes.insert("removal".into());
                changes.writes.push(write);
            }
        }
    }

    /// Apps that are still being deleted count too, so that a removal cannot slip through in pieces.
    fn check_confirmation(&mut self, unselected: &[&Arc<Object>]) -> bool {
        let remaining = unselected.iter().copied().filter(|app| !app.is_deleting());
        let unmarked: Vec<_> = remaining.clone().filter(|app| !is_marked(app)).collect();
        // An interrupted reconcile has marked only some of those that were confirmed.
        let with_marked: Vec<_> = remaining.collect();
        let token = removal_token(&unmarked);
        let confirmation = self.set.annotation(CONFIRMATION);
        let is_allowed = unmarked.is_empty()
            || unselected.len() <= self.spec.removal_limit() as usize
            || confirmation.is_some_and(|confirmation| {
                confirmation == token || confirmation == removal_token(&with_marked)
            });
        let sites = unmarked.iter().take(NAMES_SHOWN).map(|app| site_name(app)).collect();
        self.status.removal =
            (!is_allowed).then_some(Removal { count: unmarked.len() as u32, sites, token });
        is_allowed
    }
}
