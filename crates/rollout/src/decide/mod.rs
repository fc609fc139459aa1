//! One reconcile of a Rollout, with no I/O: from a snapshot to patches for Sites, and a status.

mod annotations;
pub(crate) mod status;

#[cfg(test)]
mod tests;

use farside_api::GoDuration;
use farside_api::rollout::{
    DecodedRollout, Phase, RolloutReason, RolloutStatus, Strategy, Track, Wave,
};
use farside_cluster::Readiness;
use jiff::Timestamp;

use self::annotations::AnnotationBuilder;
pub(crate) use self::annotations::SitePatches;
use self::status::*;
use crate::observe::{ObservedSite, SiteObserver, SiteTimers};
use crate::plan::{Constraints, PlanSite, SitePhase, plan};
use crate::site_index::SiteIndex;
use crate::snapshot::{Payload, Snapshot};
use crate::summary::SummaryCache;

/// What one Rollout keeps between reconciles, and can do without.
#[derive(Default)]
pub struct Memory {
    timers: SiteTimers,
    summaries: SummaryCache,
}

pub struct Decision {
    /// These record outcomes, and disturb no site.
    pub outcomes: SitePatches,
    /// These use the budget that the outcomes free, so they must be written after all of those.
    pub starts: SitePatches,
    /// All but the conditions.
    pub status: RolloutStatus,
    pub readiness: Readiness<RolloutReason>,
    pub requeue_at: Option<Timestamp>,
}

/// An undo has no canaries and no soak, and goes on past a failure.
fn effective_strategy(rollout: &DecodedRollout) -> Strategy {
    let given = rollout.spec.strategy.clone();
    if !rollout.is_undoing() {
        return given;
    }
    Strategy {
        canaries: Some(Wave { count: Some(0), ..Wave::default() }),
        waves: Vec::new(),
        soak: Some(GoDuration(Default::default())),
        tolerate: Some(u32::MAX),
        ..given
    }
}

pub fn decide(
    snapshot: &Snapshot,
    rollout: &DecodedRollout,
    memory: &mut Memory,
    now: Timestamp,
) -> Decision {
    let Memory { timers, summaries } = memory;
    let budgets = snapshot.budgets_for(rollout);
    summaries.refresh(snapshot, rollout, &budgets);
    let strategy = effective_strategy(rollout);
    let site_index = SiteIndex::new(summaries);
    let mut observer = SiteObserver::new(snapshot, rollout, &strategy, timers, now);
    let (mut sites, observed): (Vec<_>, Vec<_>) =
        site_index.iter().map(|objects| observer.observe(objects)).unzip();
    let spec = &rollout.spec;
    let undoes = rollout.is_undoing();
    let builder = AnnotationBuilder { snapshot, rollout, now };
    let mut status = RolloutStatus { undoing: undoes, ..rollout.status.clone() };
    if let Some(successor) = successor(rollout, observer.newer(), &sites, &observed) {
        let outcomes = builder.stale_pin_removals(&observed);
        let readiness = supersede(rollout, successor, &mut status);
        return Decision { outcomes, starts: Vec::new(), status, readiness, requeue_at: None };
    }
    let included =
        || sites.iter().zip(&observed).filter(|(site, _)| site.phase != SitePhase::Excluded);
    let removals = match &snapshot.payload {
        Payload::Revision { removal_limit, .. } if undoes && !spec.confirm_removal => {
            Some(included().filter(|(_, site)| site.goal.is_none()).count())
                .filter(|count| *count > *removal_limit as usize)
        }
        _ => None,
    };

    let constraints = Constraints {
        strategy: &strategy,
        budgets: &budgets,
        wave_reached: if undoes { 0 } else { status.wave as usize },
        approved: spec.approved.map(|wave| wave as usize),
        is_halted: spec.paused || (spec.aborted && !undoes) || removals.is_some(),
        is_stopped: !undoes
            && status.stopped_attempt == Some(spec.attempt)
            && !(spec.pinned && included().any(|(_, site)| site.objects.is_retried())),
    };
    let plan = plan(&constraints, &sites);

    let [outcomes, starts] = builder.patches(&sites, &observed, &plan, constraints.is_halted);
    for (index, _) in &plan.starts {
        sites[*index].phase = SitePhase::InProgress("it has just been started".into());
    }

    status.failures = group_failures(&sites);
    status.counts = count_sites(&sites, undoes);
    status.waits = group_waits(&sites, &plan, MAX_CAUSES);
    if observer.newer().is_some() {
        keep_final_counts(rollout, constraints.is_stopped, &mut status);
    }
    if !undoes {
        status.wave = plan.wave as u32;
    }
    let mut readiness = set_phase(rollout, plan.gate, &mut status, now);
    if let Some(count) = removals.filter(|_| status.phase == Some(Phase::Undoing)) {
        status.phase = Some(Phase::AwaitingApproval);
        let approve = rollout.command("approve");
        let message =
            format!("going back removes the App from {count} sites; `{approve}` allows that");
        readiness = Readiness::Stalled(RolloutReason::ConfirmationNeeded, message);
    }
    Decision { outcomes, starts, status, readiness, requeue_at: observer.requeue_at }
}

/// The Rollout that has taken over, once this one has no site left to decide on. That is this
/// one itself, if it stopped for a change which has since been withdrawn.
fn successor<'a>(
    rollout: &'a DecodedRollout,
    newer: Option<&'a DecodedRollout>,
    sites: &[PlanSite],
    observed: &[ObservedSite],
) -> Option<&'a DecodedRollout> {
    let is_done = |(site, observation): (&PlanSite, &ObservedSite)| match rollout.spec.track() {
        Track::Values(_) | Track::Bootstrap => {
            let pending = observation.objects.app_summary().and_then(|app| app.pending.as_ref());
            let has_outcome = observation.assignment.is_some_and(|a| !a.is_open());
            pending.is_none_or(|pending| pending.rollout != rollout.name)
                && observation.objects.pending_variables(&rollout.name).is_none()
                && (site.phase == SitePhase::Excluded || (site.phase == SitePhase::Succeeded && has_outcome))
                // What it has counted is stored before it is left as it is.
                && (site.phase == SitePhase::Excluded || rollout.status.counts.in_progress == 0)
        }
        _ => site.phase == SitePhase::Excluded,
    };
    let is_withdrawn = match rollout.spec.track() {
        Track::Values(_) | Track::Bootstrap => rollout.is_stopped(),
        Track::Pinned => rollout.is_stopped() || rollout.status.completed_at.is_some(),
        Track::Release | Track::AppSet(_) => false,
    };
    newer.or(is_withdrawn.then_some(rollout)).filter(|_| sites.iter().zip(observed).all(is_done))
}
