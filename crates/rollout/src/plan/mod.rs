//! Which sites start now.

mod budgets;
#[cfg(test)]
mod tests;

pub(crate) use self::budgets::Groups;
use farside_api::rollout::{Budget, Strategy, Wave};
use std::borrow::Cow;
use std::collections::BTreeMap;

use self::budgets::{Hold, Tally};

const USUAL_IN_PROGRESS: u32 = 10;

/// How well a site serves, best first. It is held back only by partners that are worse off, so
/// one that is down can still be mended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    Up,
    /// Something at it fails, other than what this Rollout carries.
    Ailing,
    /// What this Rollout carries fails there, or it is out of reach.
    Broken,
    /// It is changing or soaking, for any Rollout.
    Busy,
}

/// How far a site is in this Rollout.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Stage {
    /// It counts only in budgets.
    Outside,
    Skipped(String),
    Pending,
    /// With what it waits for.
    Working(String),
    Soaking,
    /// It was started, and has been out of reach for longer than the timeout.
    Lost,
    Succeeded,
    Failed(String),
}

pub(crate) type Labels = Option<BTreeMap<String, String>>;

#[derive(Debug, Clone)]
pub(crate) struct Site<'a> {
    pub name: &'a str,
    pub labels: &'a Labels,
    pub groups: &'a Groups,
    pub is_reachable: bool,
    pub standing: Standing,
    pub stage: Stage,
    /// The wave in which this Rollout started it.
    pub wave: Option<usize>,
    pub is_window_closed: bool,
    /// The last change failed here, so it is the first to need the next.
    pub has_failed: bool,
}

pub(crate) struct Terms<'a> {
    pub strategy: &'a Strategy,
    /// Those of every Rollout.
    pub budgets: &'a [Budget],
    pub reached: usize,
    pub approved: Option<usize>,
    pub is_halted: bool,
    /// A failure has stopped it, though that site may have left it since.
    pub is_stopped: bool,
}

/// Why it goes no further for now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Gate {
    Working,
    NoCanary,
    Approval(usize),
    Failure,
    /// Every site that can be reached has been.
    End,
}

#[derive(Debug)]
pub(crate) struct Plan {
    /// Each site's place in the input, and its wave.
    pub starts: Vec<(usize, usize)>,
    /// The sites that are next, and wait for their windows.
    pub ahead: Vec<usize>,
    pub waits: Vec<(usize, Cow<'static, str>)>,
    pub wave: usize,
    pub gate: Gate,
}

impl Site<'_> {
    fn is_in(&self, wave: &Wave) -> bool {
        let label = |key: &str| self.labels.as_ref()?.get(key).map(String::as_str);
        wave.selector.as_ref().is_none_or(|selector| selector.matches_by(label))
    }

    fn is_under_way(&self) -> bool {
        matches!(self.stage, Stage::Working(_) | Stage::Soaking)
    }
}

/// Until a canary has been started, a site that had the change before counts, while it is well.
fn is_vouched_for(canaries: &Wave, sites: &[Site]) -> bool {
    let has_own = sites.iter().any(|site| site.wave == Some(0));
    let had_it =
        |site: &Site| site.wave.is_none() && site.standing == Standing::Up && site.is_in(canaries);
    let counts = |site: &Site| if has_own { site.wave == Some(0) } else { had_it(site) };
    sites.iter().any(|site| site.stage == Stage::Succeeded && counts(site))
}

fn share(percent: u32, of: usize) -> usize {
    (of * percent as usize).div_ceil(100)
}

fn size(wave: &Wave, sites: &[Site]) -> usize {
    let picked = || sites.iter().filter(|site| site.stage != Stage::Outside && site.is_in(wave));
    let by_share = wave.percent.map(|percent| share(percent, picked().count()));
    wave.count.map(|count| count as usize).into_iter().chain(by_share).min().unwrap_or(usize::MAX)
}

fn has_failed(strategy: &Strategy, sites: &[Site]) -> bool {
    let own = sites.iter().filter(|site| site.stage != Stage::Outside).count();
    let by_share = own * strategy.tolerate_percent.unwrap_or(0) as usize / 100;
    let failed = || sites.iter().filter(|site| matches!(site.stage, Stage::Failed(_)));
    failed().any(|site| site.wave == Some(0))
        || failed().count() > by_share.max(strategy.tolerate.unwrap_or(0) as usize)
}

pub(crate) fn plan(terms: &Terms, sites: &[Site]) -> Plan {
    let waves = terms.strategy.all_waves();
    let mut plan = Plan {
        starts: Vec::new(),
        ahead: Vec::new(),
        waits: Vec::new(),
        wave: terms.reached.min(waves.len() - 1),
        gate: Gate::Failure,
    };
    if terms.is_stopped || has_failed(terms.strategy, sites) {
        return plan;
    }
    let working = sites.iter().filter(|site| matches!(site.stage, Stage::Working(_))).count();
    let limit = terms.strategy.max_in_progress.unwrap_or(USUAL_IN_PROGRESS) as usize;
    let mut pending: Vec<_> =
        (0..sites.len()).filter(|at| sites[*at].stage == Stage::Pending).collect();
    pending.sort_by_key(|at| (!sites[*at].has_failed, sites[*at].standing != Standing::Up));
    let has_pending = !pending.is_empty();
    let mut planner = Planner {
        sites,
        tally: Tally::of(terms.budgets, sites),
        free: if terms.is_halted { 0 } else { limit.saturating_sub(working) },
        pending,
        plan: &mut plan,
    };
    let mut gate = Gate::End;
    for (number, wave) in waves.iter().enumerate() {
        // Sites that turn up later must find the remaining gates still shut.
        if !has_pending && number > planner.plan.wave {
            break;
        }
        let is_passed = number < planner.plan.wave;
        if has_pending && wave.approval && terms.approved < Some(number) && !is_passed {
            gate = Gate::Approval(number);
            break;
        }
        planner.plan.wave = planner.plan.wave.max(number);
        let (size, members) =
            (size(wave, sites), || sites.iter().filter(|s| s.wave == Some(number)));
        let is_open = planner.fill(number, wave, size.saturating_sub(members().count()))
            || members().any(Site::is_under_way);
        let is_unproven = || number == 0 && wave.count != Some(0) && !is_vouched_for(wave, sites);
        if !is_passed && (is_open || (has_pending && is_unproven())) {
            gate = if is_open { Gate::Working } else { Gate::NoCanary };
            break;
        }
        // A straggler of an earlier wave holds up no later one, but it is not the end.
        if is_open {
            gate = Gate::Working;
        }
    }
    planner.explain();
    plan.gate = match gate {
        Gate::End if sites.iter().any(Site::is_under_way) => Gate::Working,
        gate => gate,
    };
    plan
}

struct Planner<'a> {
    sites: &'a [Site<'a>],
    tally: Tally<'a>,
    /// How many more may start.
    free: usize,
    /// Those that no wave has taken, in the order of preference.
    pending: Vec<usize>,
    plan: &'a mut Plan,
}

impl Planner<'_> {
    /// Starts up to `room` sites, and tells whether any has started or is yet to. A site that is out
    /// of reach, or whose partner is down, is not waited for.
    fn fill(&mut self, number: usize, wave: &Wave, mut room: usize) -> bool {
        let (before, mut next) = (self.plan.starts.len(), Vec::new());
        let mut is_taken = vec![false; self.sites.len()];
        for &at in &self.pending {
            let site = &self.sites[at];
            if room == 0 {
                break;
            }
            if !site.is_reachable || !site.is_in(wave) {
                continue;
            }
            match self.tally.hold(at, site) {
                Some(Hold::Lasting(_)) => {}
                None if self.free > 0
                    && !site.is_window_closed
                    && site.standing != Standing::Busy =>
                {
                    self.tally.start(at, site);
                    self.plan.starts.push((at, number));
                    (room, self.free, is_taken[at]) = (room - 1, self.free - 1, true);
                }
                _ => next.push(at),
            }
        }
        next.truncate(room);
        for &at in &next {
            let site = &self.sites[at];
            is_taken[at] = true;
            if site.is_window_closed {
                self.plan.ahead.push(at);
                self.plan.waits.push((at, "its maintenance window is closed".into()));
            } else if site.standing == Standing::Busy {
                self.plan.waits.push((at, "another change is under way there".into()));
            } else if self.tally.hold(at, site).is_some() {
                self.plan
                    .waits
                    .push((at, "its budget is used up by a partner that is changing".into()));
            }
        }
        self.pending.retain(|at| !is_taken[*at]);
        self.plan.starts.len() > before || !next.is_empty()
    }

    fn explain(&mut self) {
        for &at in self.pending.iter().filter(|at| self.sites[**at].is_reachable) {
            if let Some(Hold::Lasting(group)) = self.tally.hold(at, &self.sites[at]) {
                self.plan
                    .waits
                    .push((at, self.tally.blame(group, &self.sites[at], self.sites).into()));
            }
        }
    }
}
