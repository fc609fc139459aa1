//! Decides the size of each wave, and which sites start now.

mod budgets;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeMap;

use farside_api::rollout::{Budget, Strategy, Wave};

use self::SitePhase::*;
pub(crate) use self::budgets::BudgetLabels;
use self::budgets::{BudgetBlock, BudgetTracker};

const DEFAULT_MAX_IN_PROGRESS: u32 = 10;

/// How well a site serves, best first. A budget counts only the partners that are worse off than
/// the site itself, so a site that is already down can still get a fix.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Availability {
    Available,
    /// Something there fails, other than the part that this Rollout changes.
    Degraded,
    /// The part that this Rollout changes fails there, or it is unreachable.
    Down,
    /// It is changing or soaking, for any Rollout.
    Changing,
}

/// How far a site is in this Rollout.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum SitePhase {
    /// It counts only in budgets.
    Excluded,
    Skipped(String),
    Pending,
    /// With what it waits for.
    InProgress(String),
    Soaking,
    /// It was started, and has been unreachable for longer than the timeout.
    Lost,
    Succeeded,
    Failed(String),
}

pub(crate) type Labels = Option<BTreeMap<String, String>>;

/// What the planner knows of a site.
#[derive(Debug, Clone)]
pub(crate) struct PlanSite<'a> {
    pub name: &'a str,
    pub labels: &'a Labels,
    pub budget_labels: &'a BudgetLabels,
    pub is_reachable: bool,
    pub availability: Availability,
    pub phase: SitePhase,
    /// The wave in which this Rollout started it.
    pub wave: Option<usize>,
    pub is_window_closed: bool,
    /// The last change failed here, so it is the first to need the next.
    pub has_failed: bool,
}

pub(crate) struct Constraints<'a> {
    pub strategy: &'a Strategy,
    /// Those of every Rollout.
    pub budgets: &'a [Budget],
    pub wave_reached: usize,
    pub approved: Option<usize>,
    pub is_halted: bool,
    /// A failure has stopped it, though that site may have left it since.
    pub is_stopped: bool,
}

/// What the Rollout waits for, or why it has ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Gate {
    InProgress,
    NoCanary,
    Approval(usize),
    Failure,
    /// Every reachable site is done.
    Complete,
}

#[derive(Debug)]
pub(crate) struct Plan {
    /// Each site's index in the input, and its wave.
    pub starts: Vec<(usize, usize)>,
    /// The sites that are next, and wait for their windows.
    pub prefetch: Vec<usize>,
    pub waits: Vec<(usize, Cow<'static, str>)>,
    pub wave: usize,
    pub gate: Gate,
}

impl PlanSite<'_> {
    fn matches(&self, wave: &Wave) -> bool {
        let label = |key: &str| self.labels.as_ref()?.get(key).map(String::as_str);
        wave.selector.as_ref().is_none_or(|selector| selector.matches_by(label))
    }

    pub fn is_in_progress(&self) -> bool {
        matches!(self.phase, InProgress(_) | Soaking)
    }
}

/// Until a canary has been started, a site that had the change before counts, while it is healthy.
fn has_successful_canary(canaries: &Wave, sites: &[PlanSite]) -> bool {
    let has_started = sites.iter().any(|site| site.wave == Some(0));
    let was_already_current = |site: &PlanSite| {
        site.wave.is_none()
            && site.availability == Availability::Available
            && site.matches(canaries)
    };
    let counts = |site: &PlanSite| {
        if has_started { site.wave == Some(0) } else { was_already_current(site) }
    };
    sites.iter().any(|site| site.phase == Succeeded && counts(site))
}

/// The most sites that a wave may hold: the lesser of its count and its percentage, rounded up.
fn wave_size(wave: &Wave, sites: &[PlanSite]) -> usize {
    let selected = || sites.iter().filter(|site| site.phase != Excluded && site.matches(wave));
    let by_percent =
        wave.percent.map(|percent| (selected().count() * percent as usize).div_ceil(100));
    wave.count.map(|count| count as usize).into_iter().chain(by_percent).min().unwrap_or(usize::MAX)
}

fn exceeds_failure_tolerance(strategy: &Strategy, sites: &[PlanSite]) -> bool {
    let total = sites.iter().filter(|site| site.phase != Excluded).count();
    let by_percent = total * strategy.tolerate_percent.unwrap_or(0) as usize / 100;
    let failed = || sites.iter().filter(|site| matches!(site.phase, Failed(_)));
    failed().any(|site| site.wave == Some(0))
        || failed().count() > by_percent.max(strategy.tolerate.unwrap_or(0) as usize)
}

impl<'a> Constraints<'a> {
    /// For a Rollout that has not begun.
    pub fn new(strategy: &'a Strategy, budgets: &'a [Budget]) -> Self {
        Self {
            strategy,
            budgets,
            wave_reached: 0,
            approved: None,
            is_halted: false,
            is_stopped: false,
        }
    }
}

pub(crate) fn plan(constraints: &Constraints, sites: &[PlanSite]) -> Plan {
    let waves = constraints.strategy.all_waves();
    let mut plan = Plan {
        starts: Vec::new(),
        prefetch: Vec::new(),
        waits: Vec::new(),
        wave: constraints.wave_reached.min(waves.len() - 1),
        gate: Gate::Failure,
    };
    if constraints.is_stopped || exceeds_failure_tolerance(constraints.strategy, sites) {
        return plan;
    }
    let in_progress = sites.iter().filter(|site| matches!(site.phase, InProgress(_))).count();
    let limit = constraints.strategy.max_in_progress.unwrap_or(DEFAULT_MAX_IN_PROGRESS) as usize;
    let mut pending: Vec<_> =
        (0..sites.len()).filter(|index| sites[*index].phase == Pending).collect();
    pending.sort_by_key(|index| {
        (!sites[*index].has_failed, sites[*index].availability != Availability::Available)
    });
    let has_pending = !pending.is_empty();
    let mut planner = Planner {
        sites,
        budgets: BudgetTracker::new(constraints.budgets, sites),
        free_slots: if constraints.is_halted { 0 } else { limit.saturating_sub(in_progress) },
        pending,
        plan: &mut plan,
    };
    let mut gate = Gate::Complete;
    for (number, wave) in waves.iter().enumerate() {
        // Sites that turn up later must find the remaining gates still shut.
        if !has_pending && number > planner.plan.wave {
            break;
        }
        let is_passed = number < planner.plan.wave;
        if has_pending && wave.approval && constraints.approved < Some(number) && !is_passed {
            gate = Gate::Approval(number);
            break;
        }
        planner.plan.wave = planner.plan.wave.max(number);
        let size = wave_size(wave, sites);
        let members = || sites.iter().filter(|s| s.wave == Some(number));
        let is_unfinished = planner.fill_wave(number, wave, size.saturating_sub(members().count()))
            || members().any(PlanSite::is_in_progress);
        let lacks_canary =
            || number == 0 && wave.count != Some(0) && !has_successful_canary(wave, sites);
        if !is_passed && (is_unfinished || (has_pending && lacks_canary())) {
            gate = if is_unfinished { Gate::InProgress } else { Gate::NoCanary };
            break;
        }
        // A straggler of an earlier wave holds up no later one, but it is not the end.
        if is_unfinished {
            gate = Gate::InProgress;
        }
    }
    planner.report_exhausted_budgets();
    plan.gate = match gate {
        Gate::Complete if sites.iter().any(PlanSite::is_in_progress) => Gate::InProgress,
        gate => gate,
    };
    plan
}

struct Planner<'a> {
    sites: &'a [PlanSite<'a>],
    budgets: BudgetTracker<'a>,
    /// How many more may start.
    free_slots: usize,
    /// Those that no wave has taken, in the order of preference.
    pending: Vec<usize>,
    plan: &'a mut Plan,
}

impl Planner<'_> {
    /// Starts up to `room` sites, and tells whether any has started or is yet to. A site that is out
    /// of reach, or whose partner is down, is not waited for.
    fn fill_wave(&mut self, number: usize, wave: &Wave, mut room: usize) -> bool {
        let before = self.plan.starts.len();
        let mut next = Vec::new();
        let mut is_taken = vec![false; self.sites.len()];
        for &index in &self.pending {
            let site = &self.sites[index];
            if room == 0 {
                break;
            }
            if !site.is_reachable || !site.matches(wave) {
                continue;
            }
            match self.budgets.check(index, site) {
                Some(BudgetBlock::Persistent(_)) => {}
                None if self.free_slots > 0
                    && !site.is_window_closed
                    && site.availability != Availability::Changing =>
                {
                    self.budgets.start(index, site);
                    self.plan.starts.push((index, number));
                    room -= 1;
                    self.free_slots -= 1;
                    is_taken[index] = true;
                }
                _ => next.push(index),
            }
        }
        next.truncate(room);
        for &index in &next {
            let site = &self.sites[index];
            is_taken[index] = true;
            let why = if site.is_window_closed {
                self.plan.prefetch.push(index);
                "its maintenance window is closed"
            } else if site.availability == Availability::Changing {
                "another change is under way there"
            } else if self.budgets.check(index, site).is_some() {
                "its budget is used up by a partner that is changing"
            } else {
                continue;
            };
            self.plan.waits.push((index, why.into()));
        }
        self.pending.retain(|index| !is_taken[*index]);
        self.plan.starts.len() > before || !next.is_empty()
    }

    fn report_exhausted_budgets(&mut self) {
        for &index in self.pending.iter().filter(|index| self.sites[**index].is_reachable) {
            let site = &self.sites[index];
            if let Some(BudgetBlock::Persistent(group)) = self.budgets.check(index, site) {
                let why = self.budgets.exhausted_message(group, site, self.sites);
                self.plan.waits.push((index, why.into()));
            }
        }
    }
}
