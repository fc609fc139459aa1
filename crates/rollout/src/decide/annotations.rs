//! The annotations that a Rollout writes on Sites: assignments, their outcomes, and what to prefetch.

use std::collections::BTreeMap;

use farside_api::app_set::AppliedInputs;
use farside_api::rollout::{Assignment, DecodedRollout, Outcome, Track};
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use crate::observe::ObservedSite;
use crate::plan::{Gate, Plan, PlanSite, SitePhase};
use crate::snapshot::{Payload, Snapshot};

const MAX_CAUSE_BYTES: usize = 1000;

/// New values for a Site's annotations. `None` removes one.
pub type Annotations = BTreeMap<String, Option<String>>;
/// Each with the site's index in the snapshot.
pub type SitePatches = Vec<(usize, Annotations)>;

pub(super) struct AnnotationBuilder<'a> {
    pub snapshot: &'a Snapshot,
    pub rollout: &'a DecodedRollout,
    pub now: Timestamp,
}

impl AnnotationBuilder<'_> {
    /// The patches that record outcomes, and those that start sites.
    pub fn patches(
        &self,
        sites: &[PlanSite],
        observed_sites: &[ObservedSite],
        plan: &Plan,
        is_halted: bool,
    ) -> [SitePatches; 2] {
        let spec = &self.rollout.spec;
        let undoes = self.rollout.is_undoing();
        let assignment_key = spec.track().assignment_key();
        let prefetch_key = spec.track().prefetch_key();
        let download = match &self.snapshot.payload {
            Payload::Releases(_) => spec.goal().into(),
            Payload::Revision { renderer, .. } => renderer.package(),
            Payload::Values => String::new(),
        };
        let continues = !undoes && !spec.aborted && plan.gate != Gate::Failure;
        let starts: HashMap<_, _> = plan.starts.iter().copied().collect();
        let next: HashSet<_> = plan.prefetch.iter().copied().filter(|_| !is_halted).collect();
        let mut patches = [Vec::new(), Vec::new()];
        for (index, (site, observed)) in sites.iter().zip(observed_sites).enumerate() {
            if observed.is_taken_over {
                continue;
            }
            let mut annotations = Annotations::new();
            let summary = &observed.objects.site.summary;
            let start = starts.get(&index);
            let assignment = match start {
                Some(wave) => Some(Some(self.new_assignment(observed, *wave))),
                None => self.amended_assignment(site, observed),
            };
            if let Some(assignment) = assignment {
                annotations.insert(assignment_key.clone(), assignment.map(|a| a.to_string()));
            }
            let prefetched = summary.prefetch.as_ref();
            let can_prefetch = match spec.track() {
                Track::Release => true,
                Track::AppSet(_) => summary.pulls_from_hub,
                // A pinned site downloads by itself.
                Track::Pinned | Track::Values(_) | Track::Bootstrap => false,
            };
            let is_waiting = continues && site.phase == SitePhase::Pending && start.is_none();
            let wanted = is_waiting
                && (prefetched == Some(&download) || (can_prefetch && next.contains(&index)));
            if prefetched != wanted.then_some(&download) {
                annotations.insert(prefetch_key.clone(), wanted.then(|| download.clone()));
            }
            if !annotations.is_empty() {
                patches[usize::from(start.is_some())].push((index, annotations));
            }
        }
        patches
    }

    /// Takes away its assignments for pins that are gone, which a later pin would find still there.
    pub fn stale_pin_removals(&self, observed_sites: &[ObservedSite]) -> SitePatches {
        let is_stale = |observed: &ObservedSite| {
            let pin = observed.made_assignment.and_then(|assignment| assignment.pin.as_deref());
            pin.is_some() && pin != observed.objects.site.summary.pin.as_deref()
        };
        let stale = observed_sites.iter().enumerate().filter(|(_, observed)| is_stale(observed));
        stale.map(|(index, _)| (index, [(Track::Pinned.assignment_key(), None)].into())).collect()
    }

    /// An outcome to record, or an assignment to take away.
    fn amended_assignment(
        &self,
        site: &PlanSite,
        observed: &ObservedSite,
    ) -> Option<Option<Assignment>> {
        let assignment = observed.assignment?;
        let summary = &observed.objects.site.summary;
        let is_void = match self.rollout.spec.track() {
            // Otherwise unpinning would take the site back there, outside any budget.
            Track::Release => summary.pin.is_some(),
            Track::Pinned | Track::Values(_) | Track::Bootstrap
                if observed.made_assignment.is_none() =>
            {
                return None;
            }
            Track::Pinned => summary.pin.as_deref() != assignment.pin.as_deref(),
            Track::Values(_) | Track::Bootstrap => false,
            Track::AppSet(_) => observed.objects.app.is_none() && !summary.is_selected,
        };
        let outcome = match &site.phase {
            _ if is_void => return Some(None),
            _ if observed.objects.is_retried() => {
                let reopened =
                    Assignment { outcome: None, failed_attempt: None, ..assignment.clone() };
                return Some(Some(reopened));
            }
            _ if assignment.outcome.is_some() => return None,
            SitePhase::Succeeded => Outcome::Succeeded,
            SitePhase::Failed(why) => {
                Outcome::Failed(why[..why.floor_char_boundary(MAX_CAUSE_BYTES)].into())
            }
            _ => return None,
        };

        // One that was begun by an earlier Rollout ends as this one's, in its last wave.
        let wave = site.wave.unwrap_or(self.rollout.spec.strategy.waves.len() + 1);
        Some(Some(Assignment {
            rollout: self.rollout.name.clone(),
            round: self.rollout.spec.attempt,
            undoes: self.rollout.is_undoing(),
            wave,
            failed_attempt: (self.rollout.spec.pinned && outcome != Outcome::Succeeded)
                .then_some(summary.attempt),
            outcome: Some(outcome),
            ..assignment.clone()
        }))
    }

    fn new_assignment(&self, observed: &ObservedSite, wave: usize) -> Assignment {
        let rollout = self.rollout;
        let track = self.rollout.spec.track();
        let proven = || {
            let earlier = self.snapshot.rollouts.iter().rfind(|other| {
                other.spec.track() == track
                    && other.is_completed()
                    && other.spec.goal() != rollout.spec.goal()
            });
            earlier.map(|other| other.spec.goal().into())
        };
        // A site may have come right after it was counted as failed.
        let has_proved_healthy = |last: &Assignment, current: &str| {
            let was_proven =
                |other: &DecodedRollout| other.name == last.rollout && other.is_completed();
            last.outcome == Some(Outcome::Succeeded)
                || (last.goal.as_deref() == Some(current)
                    && !observed.objects.is_failing(track)
                    && self.snapshot.rollouts.iter().any(was_proven))
        };
        let previous = match (observed.assignment, observed.objects.current(track)) {
            (_, current) if matches!(track, Track::Values(_)) => current.map(String::from),
            (Some(last), Some(current)) if !has_proved_healthy(last, current) => {
                last.previous.clone()
            }
            (_, Some(current)) => Some(current.into()),
            (_, None) => proven(),
        };
        // An AppSet's two tracks change one App, and so share its attempts.
        let sibling = match track {
            Track::AppSet(set) => Track::Values(set).assignment(&observed.objects.site.object),
            Track::Values(set) => Track::AppSet(set).assignment(&observed.objects.site.object),
            Track::Release | Track::Pinned | Track::Bootstrap => None,
        };
        let last = observed.assignment.into_iter().chain(&sibling).max_by_key(|last| last.attempt);
        let app_attempt = observed.objects.app_summary().and_then(|app| app.attempt);
        let attempt = last.map(|last| last.attempt).max(app_attempt).unwrap_or(0);
        let applied =
            || Some(AppliedInputs::from_app(&observed.objects.app?.object)?.current.digest());
        let previous_inputs = match last {
            // Values that have changed since are left as they are.
            Some(last) if rollout.is_undoing() && Some(last) == observed.assignment => {
                last.previous_inputs.clone()
            }
            _ if rollout.is_undoing() => None,
            Some(last)
                if last.outcome != Some(Outcome::Succeeded)
                    && observed.objects.is_failing(track)
                    && track.app_set().is_some() =>
            {
                // Those of another revision cannot fill in this one.
                let fits = last.previous == previous;
                last.previous_inputs.clone().filter(|_| fits).or_else(applied)
            }
            _ => applied(),
        };
        Assignment {
            previous_inputs,
            pin: (track == Track::Pinned).then(|| rollout.spec.goal().into()),
            ignores_window: rollout.spec.ignore_windows,
            failed_attempt: None,
            rollout: rollout.name.clone(),
            born: rollout.born,
            round: rollout.spec.attempt,
            wave,
            attempt: attempt.wrapping_add(1),
            previous: if rollout.is_undoing() { observed.goal.map(String::from) } else { previous },
            goal: observed.goal.map(String::from),
            undoes: rollout.is_undoing(),
            at: Timestamp::from_second(self.now.as_second()).unwrap_or(self.now),
            outcome: None,
        }
    }
}
