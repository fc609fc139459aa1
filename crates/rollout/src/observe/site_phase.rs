//! Whether a site belongs to a Rollout, and how far it has come. Each track has its own rules.

use farside_api::command_in;
use farside_api::release::{File, ReleaseSpec};
use farside_api::rollout::{Assignment, DecodedRollout, Outcome, Track};
use farside_api::upgrade::{minor, path};

use super::timers::{SiteTimer, after};
use super::{ObservedSite, SiteObserver};
use crate::plan::SitePhase;
use crate::plan::SitePhase::*;
use crate::site_index::SiteObjects;
use crate::snapshot::Payload;

/// Why a site cannot, or should not, go from one Release to another.
fn upgrade_blocker(
    all: &[(String, ReleaseSpec)],
    from: &str,
    to: &str,
    undoes: bool,
) -> Option<String> {
    let find = |name| all.iter().find(|(other, _)| other == name).map(|(_, release)| release);
    let (old, Some(new)) = (find(from)?, find(to)) else {
        return Some(format!("the hub lacks {to}"));
    };
    let goes_back = [(&old.kubernetes, &new.kubernetes), (&old.etcd, &new.etcd)]
        .iter()
        .any(|(old, new)| minor(&new.version) < minor(&old.version));
    let is_new = |migration: &&File| !new.migrations.iter().any(|m| m.name == migration.name);
    match old.migrations.iter().find(is_new) {
        _ if !undoes && new.serial < old.serial => Some(format!("it runs {from}, which is newer")),
        _ if goes_back => {
            Some(format!("a minor version of Kubernetes or etcd cannot go back to {to}"))
        }
        Some(migration) if undoes => Some(format!(
            "the migration {} may have changed stored data; `farside site upgrade` goes back all the same",
            migration.name
        )),
        _ => path(old, (to, new), all).err().map(|error| error.to_string()),
    }
}

impl<'a> SiteObserver<'a> {
    pub(super) fn site_phase(&mut self, observed: &mut ObservedSite<'a>) -> SitePhase {
        let rollout = self.rollout;
        let objects = observed.objects;
        let undoes = self.rollout.is_undoing();
        let summary = &objects.site.summary;
        let track = rollout.spec.track();
        let assignment = observed.assignment;
        match track {
            _ if observed.is_taken_over || !summary.is_eligible => return Excluded,
            Track::Values(_) => return self.values_phase(observed),
            Track::Pinned => return self.pinned_phase(observed),
            Track::Bootstrap => return self.bootstrap_phase(observed),
            Track::Release | Track::AppSet(_) => {}
        }
        if !summary.is_selected {
            return Excluded;
        }
        if track == Track::Release && summary.pin.is_some() {
            let unpin = command_in(&rollout.namespace, format_args!("site unpin {}", summary.name));
            return Skipped(format!("spec.release pins it; `{unpin}` lets it follow"));
        }
        observed.goal = match assignment {
            _ if !undoes => Some(rollout.spec.goal()),
            Some(assignment) if assignment.undoes && assignment.rollout == rollout.name => {
                assignment.goal.as_deref()
            }
            Some(assignment) if self.can_undo(assignment) => assignment.previous.as_deref(),
            _ => return Excluded,
        };
        let goal = observed.goal;
        let is_from_this_attempt = |a: &Assignment| {
            a.rollout == rollout.name && a.round == rollout.spec.attempt && a.undoes == undoes
        };
        match assignment.filter(|a| a.goal.as_deref() == goal && (!undoes || a.undoes)) {
            Some(assignment) => match &assignment.outcome {
                None => return self.in_progress_phase(objects, assignment),
                Some(Outcome::Succeeded) if !undoes && self.includes_pending_values(objects) => {}
                Some(Outcome::Succeeded) => return Succeeded,
                Some(Outcome::Failed(cause)) if is_from_this_attempt(assignment) => {
                    return Failed(cause.clone());
                }
                Some(Outcome::Failed(_)) => {}
            },
            None if assignment.is_none()
                && objects.current(track) == goal
                && !self.includes_pending_values(objects) =>
            {
                return match objects.is_reachable() && !objects.is_failing(track) {
                    true => Succeeded,
                    false => Skipped("it has that already, and is not healthy".into()),
                };
            }
            None => {}
        }
        let upgrade_blocker = match (&self.snapshot.payload, objects.current(track).zip(goal)) {
            (Payload::Revision { .. }, _) if !undoes => {
                summary.render_error.as_deref().map(String::from)
            }
            (Payload::Releases(all), Some((from, to))) => {
                let known = self.blockers.entry((from, to));
                known.or_insert_with(|| upgrade_blocker(all, from, to, undoes)).clone()
            }
            _ => None,
        };
        upgrade_blocker.map_or(Pending, Skipped)
    }

    /// A Rollout of a revision also carries the values that were pending when it was made.
    fn includes_pending_values(&self, objects: SiteObjects) -> bool {
        let pending = objects.app_summary().and_then(|app| app.pending.as_ref());
        let mut earlier =
            self.snapshot.rollouts.iter().take_while(|other| other.name != self.rollout.name);
        pending.is_some_and(|pending| earlier.any(|other| other.name == pending.rollout))
    }

    /// The phase of an assignment that this Rollout made. `None` if the site must be assigned anew.
    fn assignment_phase(
        &mut self,
        objects: SiteObjects,
        assignment: &Assignment,
    ) -> Option<SitePhase> {
        match &assignment.outcome {
            _ if assignment.undoes != self.rollout.is_undoing() => None,
            None => Some(self.in_progress_phase(objects, assignment)),
            Some(Outcome::Succeeded) => Some(Succeeded),
            Some(Outcome::Failed(cause)) => {
                (assignment.round == self.rollout.spec.attempt).then(|| Failed(cause.clone()))
            }
        }
    }

    /// Its sites are those whose Apps name it, and those that it has changed. Each keeps its revision.
    fn values_phase(&mut self, observed: &mut ObservedSite<'a>) -> SitePhase {
        let objects = observed.objects;
        let app = objects.app_summary();
        let is_last = |a: &&Assignment| app.is_none_or(|app| app.attempt <= Some(a.attempt));
        let assignment = observed.made_assignment.filter(is_last);
        let pending = app.and_then(|app| app.pending.as_deref());
        let pending = pending.filter(|pending| pending.rollout == self.rollout.name);
        observed.goal = objects.current(self.rollout.spec.track());
        if self.rollout.is_undoing() {
            return match assignment.filter(|a| a.goal.is_some() && app.is_some()) {
                None => Excluded,
                Some(assignment) if assignment.previous_inputs.is_none() => {
                    Skipped("its earlier values were not recorded".into())
                }
                Some(assignment) => self.assignment_phase(objects, assignment).unwrap_or(Pending),
            };
        }
        observed.goal.take_if(|_| pending.is_some_and(|pending| pending.inputs.is_none()));
        self.pending_change_phase(objects, assignment, pending.is_some())
    }

    /// Its sites are those whose statuses name it, and those that it has changed.
    fn bootstrap_phase(&mut self, observed: &mut ObservedSite<'a>) -> SitePhase {
        let objects = observed.objects;
        let undoes = self.rollout.is_undoing();
        let assignment = observed.made_assignment;
        let pending = objects.pending_variables(&self.rollout.name).filter(|_| !undoes);
        observed.goal = match undoes {
            true => assignment.and_then(|assignment| assignment.previous.as_deref()),
            false => pending.or(objects.current(Track::Bootstrap)),
        };
        self.pending_change_phase(objects, assignment, pending.is_some())
    }

    /// A site that it has changed may wait for it again, with newer values.
    fn pending_change_phase(
        &mut self,
        objects: SiteObjects,
        assignment: Option<&Assignment>,
        is_pending: bool,
    ) -> SitePhase {
        let Some(assignment) = assignment else {
            return if is_pending { Pending } else { Excluded };
        };
        match self.assignment_phase(objects, assignment) {
            Some(Succeeded) if is_pending && !assignment.is_open() => Pending,
            phase => phase.unwrap_or(Pending),
        }
    }

    /// Its sites are those that are pinned to its Release, and ran another.
    fn pinned_phase(&mut self, observed: &mut ObservedSite<'a>) -> SitePhase {
        let objects = observed.objects;
        let release = self.rollout.spec.goal();
        let is_pinned = objects.site.summary.pin.as_deref() == Some(release);
        let Some(current) = objects.current(Track::Pinned).filter(|_| is_pinned) else {
            return Excluded;
        };
        observed.goal = Some(release);
        let Some(assignment) = observed.made_assignment else {
            let is_needed = current != release && !self.rollout.is_undoing();
            return if is_needed { Pending } else { Excluded };
        };
        if self.rollout.is_undoing() {
            observed.goal = assignment.previous.as_deref();
        }
        if objects.is_retried() {
            self.timers.remove(objects.site.object.name());
            return InProgress("its upgrade is being tried again".into());
        }
        let phase = self.assignment_phase(objects, assignment);
        match (phase, &self.snapshot.payload, observed.goal) {
            (Some(Succeeded), ..) if !assignment.is_open() && Some(current) != observed.goal => {
                Pending
            }
            (Some(phase), ..) => phase,
            (None, Payload::Releases(all), Some(goal)) if self.rollout.is_undoing() => {
                upgrade_blocker(all, current, goal, true).map_or(Pending, Skipped)
            }
            (None, ..) => Pending,
        }
    }

    /// What an earlier Rollout completed stays, even if this one carries the same again.
    fn can_undo(&self, assignment: &Assignment) -> bool {
        let is_unfinished =
            |other: &DecodedRollout| other.name == assignment.rollout && !other.is_completed();
        !assignment.undoes
            && assignment.goal.as_deref() == Some(self.rollout.spec.goal())
            && (assignment.rollout == self.rollout.name
                || self.snapshot.rollouts.iter().any(is_unfinished))
    }

    fn in_progress_phase(&mut self, objects: SiteObjects, assignment: &Assignment) -> SitePhase {
        let now = self.now;
        let name = objects.site.object.name();
        let timeout = self.strategy.timeout().0;
        if !objects.is_reachable() {
            // It has the whole of its time again when it returns.
            self.timers.remove(name);
            let last_contact = objects.site.status().details.last_contact.unwrap_or(assignment.at);
            let deadline = after(assignment.at.max(last_contact), timeout);
            if now >= deadline {
                return Lost;
            }
            self.requeue_by(Some(deadline));
            return InProgress("it is unreachable".into());
        }
        let new_timer = || SiteTimer::new(assignment.attempt, now);
        let timer = self.timers.entry(name.into()).or_insert_with(new_timer);
        if timer.attempt != assignment.attempt {
            *timer = new_timer();
        }
        let wave = Some(assignment.wave).filter(|_| assignment.rollout == self.rollout.name);
        let health = objects.health(self.rollout.spec.track(), assignment);
        let (phase, requeue_at) = timer.advance(health, self.strategy.soak_for(wave), timeout, now);
        self.requeue_by(requeue_at);
        phase
    }
}
