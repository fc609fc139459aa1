//! Each site's progress in one Rollout, and its availability.

mod site_phase;
mod timers;

use std::ops::Bound;

use farside_api::Result;
use farside_api::rollout::{Assignment, DecodedRollout, Outcome, Strategy, Track};
use farside_api::site::SiteState;
use farside_api::upgrade::Window;
use foldhash::HashMap;
use jiff::Timestamp;

pub(crate) use self::timers::SiteTimers;
use self::timers::after;
use crate::plan::Availability::*;
use crate::plan::{PlanSite, SitePhase};
use crate::site_index::SiteObjects;
use crate::snapshot::Snapshot;
use crate::summary::CachedSite;

/// What is needed to write a site's assignment.
pub(crate) struct ObservedSite<'a> {
    pub objects: SiteObjects<'a>,
    pub assignment: Option<&'a Assignment>,
    /// What it should have.
    pub goal: Option<&'a str>,
    /// Its assignment, if this Rollout made that.
    pub made_assignment: Option<&'a Assignment>,
    /// A newer Rollout decides what it gets.
    pub is_taken_over: bool,
}

pub(crate) struct SiteObserver<'a> {
    snapshot: &'a Snapshot,
    rollout: &'a DecodedRollout,
    strategy: &'a Strategy,
    newer: Vec<&'a DecodedRollout>,
    timers: &'a mut SiteTimers,
    now: Timestamp,
    /// When each window opens, cached by its JSON. A fleet has few.
    windows: HashMap<&'a Window, Result<Option<Timestamp>>>,
    /// Likewise, what blocks an upgrade from one Release to another.
    blockers: HashMap<(&'a str, &'a str), Option<String>>,
    /// When time alone next changes something.
    pub requeue_at: Option<Timestamp>,
}

impl<'a> SiteObserver<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        rollout: &'a DecodedRollout,
        strategy: &'a Strategy,
        timers: &'a mut SiteTimers,
        now: Timestamp,
    ) -> Self {
        let later = snapshot.rollouts.iter().skip_while(|other| other.name != rollout.name).skip(1);
        let succeeds = |other: &&DecodedRollout| match rollout.spec.track() {
            Track::Values(set) => other.spec.track().app_set() == Some(set),
            Track::Pinned => other.spec.pinned && other.spec.goal() == rollout.spec.goal(),
            track => other.spec.track() == track,
        };
        let newer = later.filter(succeeds).collect();
        let (windows, blockers) = Default::default();
        Self {
            snapshot,
            rollout,
            strategy,
            newer,
            timers,
            now,
            windows,
            blockers,
            requeue_at: None,
        }
    }

    pub fn newer(&self) -> Option<&'a DecodedRollout> {
        self.newer.first().copied()
    }

    fn requeue_by(&mut self, time: Option<Timestamp>) {
        self.requeue_at = self.requeue_at.into_iter().chain(time).min();
    }

    pub fn observe(&mut self, objects: SiteObjects<'a>) -> (PlanSite<'a>, ObservedSite<'a>) {
        let site = objects.site;
        let summary = &site.summary;
        let track = self.rollout.spec.track();
        let assignment = summary.assignment.as_deref();
        let selects = |newer: &&DecodedRollout| {
            newer.spec.selector.as_ref().is_none_or(|selector| selector.matches(&site.object))
        };
        let is_taken_over = match track {
            // These share their sites with no other: the App or the pin says whose each is.
            Track::Values(_) | Track::Bootstrap => false,
            Track::Pinned => !self.newer.is_empty(),
            _ => {
                self.newer.iter().any(selects)
                    || assignment.is_some_and(|assignment| assignment.born > self.rollout.born)
            }
        };
        let made_assignment = assignment.filter(|a| a.rollout == self.rollout.name);
        let mut observed =
            ObservedSite { objects, assignment, made_assignment, goal: None, is_taken_over };
        let mut phase = self.site_phase(&mut observed);
        let has_failed = assignment.is_some_and(|a| matches!(a.outcome, Some(Outcome::Failed(_))));
        let availability = match phase {
            SitePhase::InProgress(_) | SitePhase::Soaking => Changing,
            _ if summary.state == Some(SiteState::Upgrading) => Changing,
            _ if self.is_changing_for_another(site, is_taken_over) => Changing,
            _ if !objects.is_reachable() || objects.is_failing(track) => Down,
            // Not Changing, as that would keep this Release from taking the other's place.
            _ if self.awaits_an_earlier_release(objects) => Down,
            _ if objects.is_all_ready() => Available,
            _ if has_failed => Down,
            _ => Degraded,
        };
        // What a change has broken is put back at once.
        let is_urgent = (self.rollout.is_undoing() && availability == Down)
            || self.rollout.spec.ignore_windows
            || summary.ignores_window
            // An upgrade that has started goes on past its window, when it is tried again too.
            || (track == Track::Pinned && site.upgrade().is_some_and(|u| u.started_at.is_some()));
        let mut is_window_closed = false;
        if phase == SitePhase::Pending && !is_urgent {
            match self.window_opens_at(objects) {
                Ok(opens) => is_window_closed = opens.is_some(),
                Err(error) => phase = SitePhase::Skipped(error.to_string()),
            }
        }
        let is_started =
            !matches!(phase, SitePhase::Pending | SitePhase::Excluded | SitePhase::Skipped(_));
        let plan_site = PlanSite {
            name: &summary.name,
            labels: &site.object.metadata.labels,
            budget_labels: &summary.budget_labels,
            is_reachable: objects.is_reachable(),
            availability,
            phase,
            wave: made_assignment.filter(|_| is_started).map(|a| a.wave),
            is_window_closed,
            has_failed,
        };
        (plan_site, observed)
    }

    /// Such a site goes down by itself when its window opens.
    fn awaits_an_earlier_release(&self, objects: SiteObjects) -> bool {
        let is_left_open = |a: &Assignment| a.is_open() && a.rollout != self.rollout.name;
        self.rollout.spec.track() == Track::Release
            && objects.site.summary.assignment.as_deref().is_some_and(is_left_open)
            && objects.site.upgrade().is_some()
    }

    /// Whether another Rollout is changing or soaking the site.
    fn is_changing_for_another(&mut self, site: &CachedSite, is_taken_over: bool) -> bool {
        let annotations = site.object.metadata.annotations.as_ref();
        let Some(annotations) = annotations.filter(|_| site.summary.has_open_assignment) else {
            return false;
        };
        // It goes on by itself when its window opens, however long ago it was told to.
        let track = self.rollout.spec.track();
        let by_release = if site.summary.pin.is_some() { Track::Pinned } else { Track::Release };
        if (is_taken_over || track != by_release)
            && site.upgrade().is_some()
            && Assignment::for_release(&site.object).is_some_and(|a| a.is_open())
        {
            return true;
        }
        let from = (Bound::Included(Track::ASSIGNMENT_PREFIX), Bound::Unbounded);
        let all = annotations.range::<str, _>(from);
        let all = all.take_while(|(key, _)| key.starts_with(Track::ASSIGNMENT_PREFIX));
        let open = all.filter_map(|(_, text)| Assignment::open(text));
        let end = |assignment: Assignment| {
            let other =
                self.snapshot.rollouts.iter().find(|other| other.name == assignment.rollout)?;
            let strategy = &other.spec.strategy;
            let is_independent = match track {
                Track::Values(_) | Track::Bootstrap => other.name != self.rollout.name,
                // Any other pin has been replaced by the one that it has now.
                Track::Pinned if other.spec.pinned => {
                    other.name != self.rollout.name
                        && site.summary.pin.as_deref() == Some(other.spec.goal())
                }
                _ => other.spec.track() != track,
            };
            let is_alive = !other.is_superseded() && (is_independent || is_taken_over);
            // Past this, the site's own state says enough.
            let longest = strategy.timeout().0 + strategy.soak_for(Some(assignment.wave));
            Some(after(assignment.at, longest)).filter(|end| is_alive && *end > self.now)
        };
        let end = open.filter_map(end).max();
        self.requeue_by(end);
        end.is_some()
    }

    /// `None` while the site's window is open.
    fn window_opens_at(&mut self, objects: SiteObjects<'a>) -> Result<Option<Timestamp>> {
        let Some(window) = &objects.site.summary.window else { return Ok(None) };
        let window = window.0.as_ref().map_err(Clone::clone)?;
        let opens = self.windows.entry(window).or_insert_with(|| window.opens(self.now)).clone()?;
        self.requeue_by(opens);
        Ok(opens)
    }
}
