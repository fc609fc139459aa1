//! A Rollout's status: its counts, its phase and its Ready condition.

use farside_api::rollout::{Counts, DecodedRollout, Phase, RolloutReason, RolloutStatus};
use farside_api::{Cause, CauseGroup, group_causes};
use farside_cluster::Readiness;
use jiff::Timestamp;

use crate::plan::{Gate, Plan, PlanSite, SitePhase};

pub(super) const MAX_CAUSES: usize = 8;
const MAX_SITES_PER_CAUSE: usize = 5;

pub(crate) fn count_sites(sites: &[PlanSite], undoes: bool) -> Counts {
    let mut counts = Counts::default();
    for site in sites {
        *match site.phase {
            SitePhase::Excluded => continue,
            SitePhase::Succeeded if undoes => &mut counts.undone,
            SitePhase::Succeeded => &mut counts.succeeded,
            SitePhase::Failed(_) => &mut counts.failed,
            SitePhase::Skipped(_) => &mut counts.skipped,
            SitePhase::InProgress(_) | SitePhase::Soaking => &mut counts.in_progress,
            SitePhase::Pending if site.is_reachable => &mut counts.pending,
            SitePhase::Pending | SitePhase::Lost => &mut counts.unreachable,
        } += 1;
    }
    counts
}

pub(super) fn group_failures(sites: &[PlanSite]) -> Vec<CauseGroup> {
    let failed = sites.iter().filter_map(|site| match &site.phase {
        SitePhase::Failed(cause) => Some((site.name, cause)),
        _ => None,
    });
    group_causes(failed, MAX_CAUSES, MAX_SITES_PER_CAUSE)
}

pub(crate) fn group_waits(sites: &[PlanSite], plan: &Plan, max_causes: usize) -> Vec<CauseGroup> {
    let from_phases = sites.iter().filter_map(|site| match &site.phase {
        SitePhase::InProgress(what) | SitePhase::Skipped(what) => Some((site.name, what.as_str())),
        SitePhase::Soaking => Some((site.name, "it is healthy, and soaking")),
        SitePhase::Lost => Some((site.name, "it became unreachable during its change")),
        SitePhase::Pending if !site.is_reachable => {
            Some((site.name, "it is unreachable, and will catch up"))
        }
        _ => None,
    });
    let held = plan.waits.iter().map(|(index, why)| (sites[*index].name, why.as_ref()));
    group_causes(from_phases.chain(held), max_causes, MAX_SITES_PER_CAUSE)
}

/// One that has ended still counts the sites that a newer Rollout has since taken from it.
pub(super) fn keep_final_counts(
    rollout: &DecodedRollout,
    is_stopped: bool,
    status: &mut RolloutStatus,
) {
    let old = &rollout.status.counts;
    let new = &mut status.counts;
    match rollout.status.phase {
        Some(Phase::Undone) => new.undone = new.undone.max(old.undone),
        Some(Phase::Completed) if !rollout.is_undoing() => {
            new.succeeded = new.succeeded.max(old.succeeded)
        }
        Some(Phase::Stopped) if is_stopped => {
            new.succeeded = new.succeeded.max(old.succeeded);
            if new.failed < old.failed {
                new.failed = old.failed;
                status.failures = rollout.status.failures.clone();
            }
        }
        _ => {}
    }
}

/// One that had ended keeps its phase, its counts and its cause.
pub(super) fn supersede(
    rollout: &DecodedRollout,
    successor: &DecodedRollout,
    status: &mut RolloutStatus,
) -> Readiness<RolloutReason> {
    let end = match successor.name == rollout.name {
        true => "no site asks for this change any more".into(),
        false => format!("{} has taken over", successor.name),
    };
    status.superseded_by = Some(successor.name.clone());
    status.waits.clear();
    let message = format!("{}; {end}", rollout.message());
    rollout.status.phase.and_then(|phase| final_readiness(phase, message)).unwrap_or_else(|| {
        status.phase = Some(Phase::Superseded);
        let message = status.cause.as_ref().map_or(end.clone(), |cause| format!("{cause}; {end}"));
        Readiness::Stalled(RolloutReason::Superseded, message)
    })
}

pub(super) fn set_phase(
    rollout: &DecodedRollout,
    gate: Gate,
    status: &mut RolloutStatus,
    now: Timestamp,
) -> Readiness<RolloutReason> {
    let spec = &rollout.spec;
    let Counts { succeeded, undone, failed, in_progress, pending, unreachable, skipped } =
        status.counts;
    let all = succeeded + undone + failed + in_progress + pending + unreachable + skipped;
    let first = |causes: &[CauseGroup]| {
        causes.first().map(|cause| format!("; {cause}")).unwrap_or_default()
    };
    let failure = first(&status.failures);
    let wait = first(&status.waits);
    let done = format!("{} of {all} sites", succeeded + undone);
    let stop = match (status.failures.first().filter(|_| failed > 0), status.wave) {
        (None, _) => status.cause.clone().unwrap_or_default(),
        (Some(cause), 0) => cause.after("a canary failed"),
        (Some(cause), wave) => cause.after(&format!("{failed} failed by wave {wave}")),
    };
    status.stopped_attempt = (gate == Gate::Failure).then_some(spec.attempt);
    if gate == Gate::Failure {
        // Long after the end, one late site must not take the whole fleet back.
        status.undoing |= spec.strategy.roll_back && status.completed_at.is_none() && !spec.aborted;
        status.cause = Some(stop.clone());
    } else if !status.undoing {
        status.cause = None;
    }
    let after_cause = |message: String| match &status.cause {
        Some(cause) if Cause::parse(cause).is_some() => format!("{cause}; {message}"),
        Some(cause) => format!("{message}, as {cause}"),
        None => message,
    };
    let (phase, message) = match gate {
        Gate::Complete if status.undoing => {
            (Phase::Undone, after_cause(format!("{done} are back{failure}{wait}")))
        }
        _ if spec.aborted && !status.undoing => {
            (Phase::Aborted, format!("{done} have it{failure}"))
        }
        Gate::Failure if !status.undoing => (Phase::Stopped, stop),
        Gate::Complete => (Phase::Completed, format!("{done} have it{failure}{wait}")),
        _ if spec.paused => {
            (Phase::Paused, format!("{done} are done; `{}` continues", rollout.command("resume")))
        }
        _ if status.undoing => (Phase::Undoing, after_cause("going back".into())),
        Gate::Approval(wave) => (
            Phase::AwaitingApproval,
            format!("{done} are done; wave {wave} waits for `{}`", rollout.command("approve")),
        ),
        Gate::NoCanary => (Phase::Running, format!("no site can be a canary{wait}")),
        _ => (Phase::Running, format!("wave {}: {done} are done{wait}", status.wave)),
    };
    status.phase = Some(phase);
    let message = match spec.overrides() {
        Some(overridden) => format!("{message}; it overrides {overridden}"),
        None => message,
    };
    if phase == Phase::Completed && succeeded > 0 {
        status.completed_at.get_or_insert(Timestamp::from_second(now.as_second()).unwrap_or(now));
    }
    final_readiness(phase, message.clone()).unwrap_or(Readiness::Progressing(message))
}

/// The Ready condition for a phase in which a Rollout has ended.
fn final_readiness(phase: Phase, message: String) -> Option<Readiness<RolloutReason>> {
    Some(match phase {
        Phase::Completed => Readiness::Ready(RolloutReason::Completed, message),
        Phase::Stopped => Readiness::Stalled(RolloutReason::Stopped, message),
        Phase::Aborted => Readiness::Stalled(RolloutReason::Aborted, message),
        Phase::Undone => Readiness::Stalled(RolloutReason::Undone, message),
        Phase::Running | Phase::AwaitingApproval | Phase::Paused => return None,
        Phase::Undoing | Phase::Superseded => return None,
    })
}
