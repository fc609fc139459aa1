//! One pass of a Rollout: from a snapshot to changes to Sites, and a status.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use farside_api::app_set::AppliedInputs;
use farside_api::rollout::{
    Assignment, Budget, Cause, Counts, Known, Outcome, Phase, RolloutStatus, Strategy, Track, Wave,
};
use farside_api::{GoDuration, group_causes};
use farside_cluster::Report;
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use serde::Serialize;

use crate::facts::Facts;
use crate::observe::{Clocks, Observed, Observer};
use crate::plan::{Gate, Plan, Site, Stage, Standing, Terms, plan};
use crate::signs::Index;
use crate::{Cargo, Snapshot};

const CAUSES_SHOWN: usize = 8;
const SITES_SHOWN: usize = 5;
const MAX_CAUSE_BYTES: usize = 1000;

/// New values for a Site's annotations. `None` removes one.
pub type Annotations = BTreeMap<String, Option<String>>;

/// What one Rollout keeps between its passes, and can do without.
#[derive(Default)]
pub struct Memory {
    clocks: Clocks,
    facts: Facts,
}

pub struct Decision {
    /// Each with the site's place in the snapshot. These record outcomes, and disturb no site.
    pub notes: Vec<(usize, Annotations)>,
    /// They use the room that those outcomes make, so they hold only once all of those are written.
    pub starts: Vec<(usize, Annotations)>,
    /// All but the conditions.
    pub status: RolloutStatus,
    pub report: Report,
    pub due: Option<Timestamp>,
}

/// An undo has no canaries and no soak, and goes on past a failure.
fn strategy_of(own: &Known) -> Strategy {
    let given = own.spec.strategy.clone();
    if !own.is_undoing() {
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

fn budgets(snapshot: &Snapshot, own: &Known) -> Vec<Budget> {
    let others = snapshot.rollouts.iter().filter(|other| !other.is_superseded());
    let of_rollouts = others.chain([own]).flat_map(|one| &one.spec.strategy.budgets);
    let all: BTreeSet<_> =
        of_rollouts.chain(&snapshot.budgets).filter(|_| !own.spec.ignore_budgets).collect();
    all.into_iter().cloned().collect()
}

fn count(sites: &[Site], undoes: bool) -> Counts {
    let mut counts = Counts::default();
    for site in sites {
        *match site.stage {
            Stage::Outside => continue,
            Stage::Succeeded if undoes => &mut counts.undone,
            Stage::Succeeded => &mut counts.succeeded,
            Stage::Failed(_) => &mut counts.failed,
            Stage::Skipped(_) => &mut counts.skipped,
            Stage::Working(_) | Stage::Soaking => &mut counts.in_progress,
            Stage::Pending if site.is_reachable => &mut counts.pending,
            Stage::Pending | Stage::Lost => &mut counts.unreachable,
        } += 1;
    }
    counts
}

fn waits(sites: &[Site], plan: &Plan, most_causes: usize) -> Vec<Cause> {
    let own = sites.iter().filter_map(|site| match &site.stage {
        Stage::Working(what) | Stage::Skipped(what) => Some((site.name, what.as_str())),
        Stage::Soaking => Some((site.name, "it is healthy, and soaking")),
        Stage::Lost => Some((site.name, "it went out of reach during its change")),
        Stage::Pending if !site.is_reachable => {
            Some((site.name, "it is out of reach, and will catch up"))
        }
        _ => None,
    });
    let held = plan.waits.iter().map(|(at, why)| (sites[*at].name, why.as_ref()));
    group_causes(own.chain(held), most_causes, SITES_SHOWN)
}

pub fn decide(snapshot: &Snapshot, own: &Known, memory: &mut Memory, now: Timestamp) -> Decision {
    let Memory { clocks, facts } = memory;
    let budgets = budgets(snapshot, own);
    facts.refresh(snapshot, own, &budgets);
    let (strategy, index) = (strategy_of(own), Index::of(facts));
    let mut observer = Observer::new(snapshot, own, &strategy, now);
    let (mut sites, observed): (Vec<_>, Vec<_>) =
        index.places().map(|place| observer.look(place, clocks)).unzip();
    let (spec, undoes) = (&own.spec, own.is_undoing());
    let mut status = RolloutStatus { undoing: undoes, ..own.status.clone() };
    if let Some(successor) = successor(own, observer.newer(), &sites, &observed) {
        let notes = Writer { snapshot, own, now }.withdrawn(&observed);
        let report = supersede(own, successor, &mut status);
        return Decision { notes, starts: Vec::new(), status, report, due: None };
    }
    let is_removed =
        |(site, seen): &(&Site, &Observed)| site.stage != Stage::Outside && seen.goal.is_none();
    let removals = match &snapshot.cargo {
        Cargo::Revision { removal_limit, .. } if undoes && !spec.confirm_removal => {
            Some(sites.iter().zip(&observed).filter(is_removed).count())
                .filter(|count| *count > *removal_limit as usize)
        }
        _ => None,
    };
    let is_retried =
        |(site, seen): (&Site, &Observed)| site.stage != Stage::Outside && seen.place.is_retried();
    let terms = Terms {
        strategy: &strategy,
        budgets: &budgets,
        reached: if undoes { 0 } else { status.wave as usize },
        approved: spec.approved.map(|wave| wave as usize),
        is_halted: spec.paused || (spec.aborted && !undoes) || removals.is_some(),
        is_stopped: !undoes
            && status.stopped_attempt == Some(spec.attempt)
            && !(spec.pinned && sites.iter().zip(&observed).any(is_retried)),
    };
    let plan = plan(&terms, &sites);
    let writer = Writer { snapshot, own, now };
    let [notes, starts] = writer.changes(&sites, &observed, &plan, terms.is_halted);
    for (at, _) in &plan.starts {
        sites[*at].stage = Stage::Working("it has just been started".into());
    }

    let failed = sites.iter().filter_map(|site| match &site.stage {
        Stage::Failed(cause) => Some((site.name, cause)),
        _ => None,
    });
    status.failures = group_causes(failed, CAUSES_SHOWN, SITES_SHOWN);
    (status.counts, status.waits) = (count(&sites, undoes), waits(&sites, &plan, CAUSES_SHOWN));
    if observer.newer().is_some() {
        keep_outcome(own, terms.is_stopped, &mut status);
    }
    if !undoes {
        status.wave = plan.wave as u32;
    }
    let mut report = conclude(own, plan.gate, &mut status, now);
    if let Some(count) = removals.filter(|_| status.phase == Some(Phase::Undoing)) {
        status.phase = Some(Phase::AwaitingApproval);
        report = Report::Stalled(
            "ConfirmationNeeded",
            format!(
                "going back removes the App from {count} sites; `farside rollout approve` allows that"
            ),
        );
    }
    Decision { notes, starts, status, report, due: observer.due }
}

/// The Rollout that has taken over, once this one has nothing more to say of any site. That is this
/// one itself, if it stopped for a change which has since been withdrawn.
fn successor<'a>(
    own: &'a Known,
    newer: Option<&'a Known>,
    sites: &[Site],
    observed: &[Observed],
) -> Option<&'a Known> {
    let is_done = |(site, seen): (&Site, &Observed)| match own.spec.track() {
        Track::Values(_) | Track::Bootstrap => {
            let pending = seen.place.app.and_then(|(_, app)| app.pending.as_ref());
            let has_outcome = seen.assigned.is_some_and(|assigned| assigned.outcome.is_some());
            pending.is_none_or(|pending| pending.rollout != own.name) && seen.place.pending_variables(&own.name).is_none()
                && (site.stage == Stage::Outside || (site.stage == Stage::Succeeded && has_outcome))
                // What it has counted is stored before it is left as it is.
                && (site.stage == Stage::Outside || own.status.counts.in_progress == 0)
        }
        _ => site.stage == Stage::Outside,
    };
    let is_withdrawn = match own.spec.track() {
        Track::Values(_) | Track::Bootstrap => own.is_stopped(),
        Track::Pinned => own.is_stopped() || own.status.completed_at.is_some(),
        Track::Release | Track::AppSet(_) => false,
    };
    newer.or(is_withdrawn.then_some(own)).filter(|_| sites.iter().zip(observed).all(is_done))
}

/// One that has ended still counts the sites that a newer Rollout has since taken from it.
fn keep_outcome(own: &Known, is_stopped: bool, status: &mut RolloutStatus) {
    let (old, new) = (&own.status.counts, &mut status.counts);
    match own.status.phase {
        Some(Phase::Undone) => new.undone = new.undone.max(old.undone),
        Some(Phase::Completed) if !own.is_undoing() => {
            new.succeeded = new.succeeded.max(old.succeeded)
        }
        Some(Phase::Stopped) if is_stopped => {
            new.succeeded = new.succeeded.max(old.succeeded);
            if new.failed < old.failed {
                (new.failed, status.failures) = (old.failed, own.status.failures.clone());
            }
        }
        _ => {}
    }
}

/// One that had ended keeps its phase, its counts and its cause.
fn supersede(own: &Known, successor: &Known, status: &mut RolloutStatus) -> Report {
    let end = match successor.name == own.name {
        true => "no site asks for this change any more".into(),
        false => format!("{} has taken over", successor.name),
    };
    status.superseded_by = Some(successor.name.clone());
    status.waits.clear();
    let message = format!("{}; {end}", own.message());
    match own.status.phase {
        Some(Phase::Completed) => Report::Ready("Completed", message),
        Some(Phase::Stopped) => Report::Stalled("Stopped", message),
        Some(Phase::Aborted) => Report::Stalled("Aborted", message),
        Some(Phase::Undone) => Report::Stalled("Undone", message),
        _ => {
            status.phase = Some(Phase::Superseded);
            let cause = status.cause.as_ref().map(|cause| format!(", after {cause}"));
            Report::Stalled("Superseded", end + &cause.unwrap_or_default())
        }
    }
}

/// Sets the phase.
fn conclude(own: &Known, gate: Gate, status: &mut RolloutStatus, now: Timestamp) -> Report {
    let spec = &own.spec;
    let Counts { succeeded, undone, failed, in_progress, pending, unreachable, skipped } =
        status.counts;
    let all = succeeded + undone + failed + in_progress + pending + unreachable + skipped;
    let first =
        |causes: &[Cause]| causes.first().map(|cause| format!("; {cause}")).unwrap_or_default();
    let (failure, wait) = (first(&status.failures), first(&status.waits));
    let done = format!("{} of {all} sites", succeeded + undone);
    let stop = match status.wave {
        _ if failed == 0 => status.cause.clone().unwrap_or_default(),
        0 => format!("a canary failed{failure}"),
        wave => format!("{failed} failed by wave {wave}{failure}"),
    };
    // Long after the end, one late site must not take the whole fleet back.
    if gate == Gate::Failure
        && spec.strategy.roll_back
        && status.completed_at.is_none()
        && !spec.aborted
    {
        status.undoing = true;
    }
    status.stopped_attempt = (gate == Gate::Failure).then_some(spec.attempt);
    if gate == Gate::Failure {
        status.cause = Some(stop.clone());
    } else if !status.undoing {
        status.cause = None;
    }
    let cause = status.cause.as_ref().map(|cause| format!(", as {cause}")).unwrap_or_default();
    let (phase, message) = match gate {
        Gate::End if status.undoing => {
            (Phase::Undone, format!("{done} are back{failure}{wait}{cause}"))
        }
        _ if spec.aborted && !status.undoing => {
            (Phase::Aborted, format!("{done} have it{failure}"))
        }
        Gate::Failure if !status.undoing => (Phase::Stopped, stop),
        Gate::End => (Phase::Completed, format!("{done} have it{failure}{wait}")),
        _ if spec.paused => {
            (Phase::Paused, format!("{done} are done; `farside rollout resume` goes on"))
        }
        _ if status.undoing => (Phase::Undoing, format!("going back{cause}")),
        Gate::Approval(wave) => (
            Phase::AwaitingApproval,
            format!("{done} are done; wave {wave} waits for `farside rollout approve`"),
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
    match phase {
        Phase::Completed => Report::Ready("Completed", message),
        Phase::Stopped => Report::Stalled("Stopped", message),
        Phase::Aborted => Report::Stalled("Aborted", message),
        Phase::Undone => Report::Stalled("Undone", message),
        _ => Report::Working(message),
    }
}

struct Writer<'a> {
    snapshot: &'a Snapshot,
    own: &'a Known,
    now: Timestamp,
}

impl Writer<'_> {
    /// The notes and the starts.
    fn changes(
        &self,
        sites: &[Site],
        observed: &[Observed],
        plan: &Plan,
        is_halted: bool,
    ) -> [Vec<(usize, Annotations)>; 2] {
        let (spec, undoes) = (&self.own.spec, self.own.is_undoing());
        let (assigned_key, ahead_key) = (spec.track().assigned(), spec.track().ahead());
        let download = match &self.snapshot.cargo {
            Cargo::Releases(_) => spec.goal().into(),
            Cargo::Revision { renderer, .. } => renderer.package(),
            Cargo::Values => String::new(),
        };
        let goes_on = !undoes && !spec.aborted && plan.gate != Gate::Failure;
        let starts: HashMap<_, _> = plan.starts.iter().copied().collect();
        let next: HashSet<_> = plan.ahead.iter().copied().filter(|_| !is_halted).collect();
        let mut changes = [Vec::new(), Vec::new()];
        for (at, (site, seen)) in
            sites.iter().zip(observed).enumerate().filter(|(_, (_, seen))| !seen.is_foreign)
        {
            let (mut change, facts) = (Annotations::new(), seen.place.facts);
            let start = starts.get(&at);
            let assigned = match start {
                Some(wave) => Some(Some(self.assignment(seen, *wave))),
                None => self.amended(site, seen),
            };
            if let Some(assigned) = assigned {
                change.insert(assigned_key.clone(), assigned.map(|own| own.to_string()));
            }
            let had = facts.ahead.as_ref();
            let can_fetch = match spec.track() {
                Track::Release => true,
                Track::AppSet(_) => facts.pulls_from_hub,
                // A pinned site downloads by itself.
                Track::Pinned | Track::Values(_) | Track::Bootstrap => false,
            };
            let is_waiting = goes_on && site.stage == Stage::Pending && start.is_none();
            let wanted =
                is_waiting && (had == Some(&download) || (can_fetch && next.contains(&at)));
            if had != wanted.then_some(&download) {
                change.insert(ahead_key.clone(), wanted.then(|| download.clone()));
            }
            if !change.is_empty() {
                changes[usize::from(start.is_some())].push((at, change));
            }
        }
        changes
    }

    /// Takes away its assignments for pins that are gone, which a later pin would find still there.
    fn withdrawn(&self, observed: &[Observed]) -> Vec<(usize, Annotations)> {
        let is_stale = |seen: &Observed| {
            seen.assigned.is_some_and(|assigned| {
                assigned.rollout == self.own.name
                    && assigned.pin.is_some()
                    && assigned.pin.as_deref() != seen.place.facts.pin.as_deref()
            })
        };
        let stale = observed.iter().enumerate().filter(|(_, seen)| is_stale(seen));
        stale.map(|(at, _)| (at, [(Track::Pinned.assigned(), None)].into())).collect()
    }

    /// An outcome to record, or an assignment to take away.
    fn amended(&self, site: &Site, seen: &Observed) -> Option<Option<Assignment>> {
        let (assigned, facts) = (seen.assigned?, seen.place.facts);
        let is_void = match self.own.spec.track() {
            // Otherwise unpinning would take the site back there, outside any budget.
            Track::Release => facts.pin.is_some(),
            Track::Pinned | Track::Values(_) | Track::Bootstrap
                if assigned.rollout != self.own.name =>
            {
                return None;
            }
            Track::Pinned => facts.pin.as_deref() != assigned.pin.as_deref(),
            Track::Values(_) | Track::Bootstrap => false,
            Track::AppSet(_) => seen.place.app.is_none() && !facts.is_selected,
        };
        let outcome = match &site.stage {
            _ if is_void => return Some(None),
            _ if seen.place.is_retried() => {
                return Some(Some(Assignment {
                    outcome: None,
                    failed_attempt: None,
                    ..assigned.clone()
                }));
            }
            _ if assigned.outcome.is_some() => return None,
            Stage::Succeeded => Outcome::Succeeded,
            Stage::Failed(why) => {
                Outcome::Failed(why[..why.floor_char_boundary(MAX_CAUSE_BYTES)].into())
            }
            _ => return None,
        };
        let (rollout, round, undoes) =
            (self.own.name.clone(), self.own.spec.attempt, self.own.is_undoing());
        // One that was begun by an earlier Rollout ends as this one's, in its last wave.
        let wave = site.wave.unwrap_or(self.own.spec.strategy.waves.len() + 1);
        Some(Some(Assignment {
            rollout,
            round,
            undoes,
            wave,
            failed_attempt: (self.own.spec.pinned && outcome != Outcome::Succeeded)
                .then(|| seen.place.attempt()),
            outcome: Some(outcome),
            ..assigned.clone()
        }))
    }

    fn assignment(&self, seen: &Observed, wave: usize) -> Assignment {
        let (own, track) = (self.own, self.own.spec.track());
        let proven = || {
            let earlier = self.snapshot.rollouts.iter().rev().filter(|other| {
                other.spec.track() == track
                    && other.is_proven()
                    && other.spec.goal() != own.spec.goal()
            });
            earlier.map(|other| other.spec.goal().into()).next()
        };
        // A site may have come right after it was counted as failed.
        let has_held = |last: &Assignment, runs: &str| {
            let was_proven = |other: &Known| other.name == last.rollout && other.is_proven();
            last.outcome == Some(Outcome::Succeeded)
                || (last.goal.as_deref() == Some(runs)
                    && !seen.place.is_broken(track)
                    && self.snapshot.rollouts.iter().any(was_proven))
        };
        let previous = match (seen.assigned, seen.place.runs(track)) {
            (_, runs) if matches!(track, Track::Values(_)) => runs.map(String::from),
            (Some(last), Some(runs)) if !has_held(last, runs) => last.previous.clone(),
            (_, Some(runs)) => Some(runs.into()),
            (_, None) => proven(),
        };
        // An AppSet's two tracks change one App, and so share its attempts.
        let sibling = match track {
            Track::AppSet(set) => Track::Values(set).assignment(seen.place.site),
            Track::Values(set) => Track::AppSet(set).assignment(seen.place.site),
            Track::Release | Track::Pinned | Track::Bootstrap => None,
        };
        let last = seen.assigned.into_iter().chain(&sibling).max_by_key(|last| last.attempt);
        let of_app = seen.place.app.map(|(_, app)| app.attempt);
        let attempt = last.map(|last| last.attempt).max(of_app).unwrap_or(0);
        let applied = || Some(AppliedInputs::of(seen.place.app?.0)?.current.digest());
        let previous_inputs = match last {
            // Values that have changed since are left as they are.
            _ if own.is_undoing() => last
                .filter(|last| Some(*last) == seen.assigned)
                .and_then(|last| last.previous_inputs.clone()),
            Some(last)
                if last.outcome != Some(Outcome::Succeeded)
                    && seen.place.is_broken(track)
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
            pin: (track == Track::Pinned).then(|| own.spec.goal().into()),
            ignores_window: own.spec.ignore_windows,
            failed_attempt: None,
            rollout: own.name.clone(),
            born: own.born,
            round: own.spec.attempt,
            wave,
            attempt: attempt.wrapping_add(1),
            previous: if own.is_undoing() { seen.goal.map(String::from) } else { previous },
            goal: seen.goal.map(String::from),
            undoes: own.is_undoing(),
            at: Timestamp::from_second(self.now.as_second()).unwrap_or(self.now),
            outcome: None,
        }
    }
}

/// What a Rollout would do, if every site that it started succeeded.
#[derive(Debug, Serialize)]
pub struct Rehearsal {
    /// Each wave's sites, from the canaries on.
    pub waves: Vec<Vec<String>>,
    /// The sites that have it already.
    pub current: u32,
    /// Those that would first wait for their windows.
    pub closed: Vec<String>,
    /// Those that it would not reach.
    pub left: Vec<Cause>,
    /// It would never get past its canaries.
    pub lacks_canary: bool,
}

pub fn rehearse(snapshot: &Snapshot, own: &Known, now: Timestamp) -> Rehearsal {
    let strategy = Strategy { max_in_progress: Some(u32::MAX), ..own.spec.strategy.clone() };
    let Memory { mut clocks, mut facts } = Memory::default();
    let budgets = budgets(snapshot, own);
    facts.refresh(snapshot, own, &budgets);
    let index = Index::of(&facts);
    let mut observer = Observer::new(snapshot, own, &strategy, now);
    let mut sites: Vec<_> =
        index.places().map(|place| observer.look(place, &mut clocks).0).collect();
    let closed =
        sites.iter().filter(|site| site.is_window_closed).map(|site| site.name.into()).collect();
    let current = count(&sites, false).succeeded;
    let mut terms = Terms {
        strategy: &strategy,
        budgets: &budgets,
        reached: 0,
        approved: Some(usize::MAX),
        is_halted: false,
        is_stopped: false,
    };
    let mut waves = vec![Vec::new(); strategy.all_waves().len()];
    loop {
        for site in &mut sites {
            site.is_window_closed = false;
            if site.standing == Standing::Busy {
                site.standing = Standing::Up;
            }
            if matches!(site.stage, Stage::Working(_) | Stage::Soaking) {
                site.stage = Stage::Succeeded;
            }
        }
        let plan = plan(&terms, &sites);
        if plan.starts.is_empty() {
            let (left, lacks_canary) =
                (waits(&sites, &plan, usize::MAX), plan.gate == Gate::NoCanary);
            return Rehearsal { waves, current, closed, left, lacks_canary };
        }
        terms.reached = plan.wave;
        for (at, wave) in plan.starts {
            waves[wave].push(sites[at].name.into());
            (sites[at].stage, sites[at].standing, sites[at].wave) =
                (Stage::Succeeded, Standing::Up, Some(wave));
        }
    }
}
