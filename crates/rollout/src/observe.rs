//! How far each site is in one Rollout, and how well it serves.

use std::ops::Bound;
use std::time::Duration;

use farside_api::release::ReleaseSpec;
use farside_api::rollout::{Assignment, Known, Outcome, Strategy, Track};
use farside_api::site::SiteState;
use farside_api::upgrade::{Window, minor, path};
use farside_api::{GoDuration, Object};
use foldhash::HashMap;
use jiff::Timestamp;

use crate::plan::{Site, Stage, Standing};
use crate::signs::{Place, Sign};
use crate::{Cargo, Snapshot};

/// By site. They are only in memory: time that no hub watched counts neither for a soak nor against
/// a timeout.
#[derive(Default)]
pub(crate) struct Clocks(HashMap<String, Clock>);

#[derive(Debug)]
struct Clock {
    attempt: u32,
    since: Timestamp,
    good_since: Option<Timestamp>,
    was_dormant: bool,
}

/// A site, with what is needed to write to it.
pub(crate) struct Observed<'a> {
    pub place: Place<'a>,
    pub assigned: Option<&'a Assignment>,
    /// What it is to have.
    pub goal: Option<&'a str>,
    /// Another Rollout has the say there.
    pub is_foreign: bool,
}

pub(crate) struct Observer<'a> {
    snapshot: &'a Snapshot,
    own: &'a Known,
    strategy: &'a Strategy,
    newer: Vec<&'a Known>,
    now: Timestamp,
    /// The windows that have been looked at, and when each opens. A fleet has few.
    windows: HashMap<&'a str, Result<Option<Timestamp>, String>>,
    /// Likewise, what stands between two Releases.
    obstacles: HashMap<(&'a str, &'a str), Option<String>>,
    /// When time alone next changes something.
    pub due: Option<Timestamp>,
}

fn after(time: Timestamp, pause: Duration) -> Timestamp {
    time.checked_add(pause).unwrap_or(Timestamp::MAX)
}

impl Clock {
    /// Also gives the time at which that changes by itself.
    fn stage(
        &mut self,
        sign: Sign,
        [soak, timeout]: [Duration; 2],
        now: Timestamp,
    ) -> (Stage, Option<Timestamp>) {
        if std::mem::replace(&mut self.was_dormant, sign == Sign::Dormant) {
            self.since = now;
        }
        let (was_good, deadline) = (self.good_since.take(), after(self.since, timeout));
        match sign {
            Sign::Failed(cause) => (Stage::Failed(cause), None),
            Sign::Unwell(cause) if was_good.is_some() => {
                (Stage::Failed(format!("it did not stay healthy: {cause}")), None)
            }
            Sign::Good(since) => {
                let since = was_good.unwrap_or(now).max(since.unwrap_or(Timestamp::MIN).min(now));
                (self.good_since, self.since) = (Some(since), now);
                match after(since, soak) {
                    end if end <= now => (Stage::Succeeded, None),
                    end => (Stage::Soaking, Some(end)),
                }
            }
            Sign::Dormant => (Stage::Working("its maintenance window is closed".into()), None),
            sign => {
                let what = match sign {
                    Sign::Working(what) | Sign::Unwell(what) => what,
                    _ => "nothing is known of its workloads".into(),
                };
                if now < deadline {
                    return (Stage::Working(what), Some(deadline));
                }
                (Stage::Failed(format!("not healthy after {}: {what}", GoDuration(timeout))), None)
            }
        }
    }
}

/// Why the nodes of a site would refuse a Release, or should.
fn obstacle(all: &[(String, ReleaseSpec)], from: &str, to: &str, undoes: bool) -> Option<String> {
    let find = |name| all.iter().find(|(own, _)| own == name).map(|(_, release)| release);
    let (old, Some(new)) = (find(from)?, find(to)) else {
        return Some(format!("the hub lacks {to}"));
    };
    let goes_back = [(&old.kubernetes, &new.kubernetes), (&old.etcd, &new.etcd)]
        .iter()
        .any(|(old, new)| minor(&new.version) < minor(&old.version));
    let is_new =
        |own: &&farside_api::release::File| !new.migrations.iter().any(|m| m.name == own.name);
    match old.migrations.iter().find(is_new) {
        _ if !undoes && new.serial < old.serial => Some(format!("it runs {from}, which is newer")),
        _ if goes_back => {
            Some(format!("a minor version of Kubernetes or etcd cannot go back to {to}"))
        }
        Some(migration) if undoes => Some(format!(
            "the migration {} may have changed stored data; `farside site upgrade` goes back all the same",
            migration.name
        )),
        _ => path(old, (to, new), all).err(),
    }
}

impl<'a> Observer<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        own: &'a Known,
        strategy: &'a Strategy,
        now: Timestamp,
    ) -> Self {
        let later = snapshot.rollouts.iter().skip_while(|other| other.name != own.name).skip(1);
        let follows = |other: &&Known| match own.spec.track() {
            Track::Values(set) => other.spec.track().app_set() == Some(set),
            Track::Pinned => other.spec.pinned && other.spec.goal() == own.spec.goal(),
            track => other.spec.track() == track,
        };
        let newer = later.filter(follows).collect();
        let (windows, obstacles) = Default::default();
        Self { snapshot, own, strategy, newer, now, windows, obstacles, due: None }
    }

    pub fn newer(&self) -> Option<&'a Known> {
        self.newer.first().copied()
    }

    fn wake_at(&mut self, time: Option<Timestamp>) {
        self.due = self.due.into_iter().chain(time).min();
    }

    pub fn look(&mut self, place: Place<'a>, clocks: &mut Clocks) -> (Site<'a>, Observed<'a>) {
        let (site, track) = (place.site, self.own.spec.track());
        let assigned = place.facts.assigned.as_deref();
        let takes =
            |newer: &&Known| newer.spec.selector.as_ref().is_none_or(|own| own.matches(site));
        let is_foreign = match track {
            // These share their sites with no other: the App or the pin says whose each is.
            Track::Values(_) | Track::Bootstrap => false,
            Track::Pinned => !self.newer.is_empty(),
            _ => {
                self.newer.iter().any(takes)
                    || assigned.is_some_and(|assigned| assigned.born > self.own.born)
            }
        };
        let mut observed = Observed { place, assigned, goal: None, is_foreign };
        let mut stage = self.stage(&mut observed, clocks);
        let has_failed =
            assigned.is_some_and(|own| matches!(own.outcome, Some(Outcome::Failed(_))));
        let standing = match stage {
            Stage::Working(_) | Stage::Soaking => Standing::Busy,
            _ if place.is(SiteState::Upgrading) => Standing::Busy,
            _ if place.facts.is_awaited && self.is_claimed(site, is_foreign) => Standing::Busy,
            _ if !place.is_reachable() || place.is_broken(track) => Standing::Broken,
            // Not busy, as that would keep this Release from taking the other's place.
            _ if self.awaits_an_earlier_release(place) => Standing::Broken,
            _ if place.is_well() => Standing::Up,
            _ if has_failed => Standing::Broken,
            _ => Standing::Ailing,
        };
        // What a change has broken is put back at once.
        let is_urgent = (self.own.is_undoing() && standing == Standing::Broken)
    || self.own.spec.ignore_windows
    || place.facts.ignores_window
    // An upgrade that has started goes on past its window, when it is tried again too.
    || (track == Track::Pinned && !site.body["status"]["upgrade"]["startedAt"].is_null());
        let mut is_window_closed = false;
        if stage == Stage::Pending && !is_urgent {
            match self.opens(place) {
                Ok(opens) => is_window_closed = opens.is_some(),
                Err(why) => stage = Stage::Skipped(why),
            }
        }
        let is_started = !matches!(stage, Stage::Pending | Stage::Outside | Stage::Skipped(_));
        let wave =
            assigned.filter(|own| is_started && own.rollout == self.own.name).map(|own| own.wave);

        let is_reachable = place.is_reachable();
        (
            Site {
                name: &place.facts.name,
                labels: &site.metadata.labels,
                groups: &place.facts.groups,
                is_reachable,
                standing,
                stage,
                wave,
                is_window_closed,
                has_failed,
            },
            observed,
        )
    }

    fn stage(&mut self, observed: &mut Observed<'a>, clocks: &mut Clocks) -> Stage {
        let (own, place, undoes) = (self.own, observed.place, self.own.is_undoing());
        let (facts, track, assigned) = (place.facts, own.spec.track(), observed.assigned);
        match track {
            _ if observed.is_foreign || !facts.is_fit => return Stage::Outside,
            Track::Values(_) => return self.stage_of_values(observed, clocks),
            Track::Pinned => return self.stage_of_pin(observed, clocks),
            Track::Bootstrap => return self.stage_of_bootstrap(observed, clocks),
            Track::Release | Track::AppSet(_) => {}
        }
        if !facts.is_selected {
            return Stage::Outside;
        }
        if track == Track::Release && facts.pin.is_some() {
            return Stage::Skipped(
                "spec.release pins it; `farside site unpin` lets it follow".into(),
            );
        }
        observed.goal = match assigned {
            _ if !undoes => Some(own.spec.goal()),
            Some(assigned) if assigned.undoes && assigned.rollout == own.name => {
                assigned.goal.as_deref()
            }
            Some(assigned) if self.answers_for(assigned) => assigned.previous.as_deref(),
            _ => return Stage::Outside,
        };
        let goal = observed.goal;
        let is_own = |assigned: &Assignment| {
            assigned.rollout == own.name
                && assigned.round == own.spec.attempt
                && assigned.undoes == undoes
        };
        match assigned
            .filter(|assigned| assigned.goal.as_deref() == goal && (!undoes || assigned.undoes))
        {
            Some(assigned) => match &assigned.outcome {
                None => return self.follow(place, assigned, clocks),
                Some(Outcome::Succeeded) if !undoes && self.carries_pending(place) => {}
                Some(Outcome::Succeeded) => return Stage::Succeeded,
                Some(Outcome::Failed(cause)) if is_own(assigned) => {
                    return Stage::Failed(cause.clone());
                }
                Some(Outcome::Failed(_)) => {}
            },
            None if assigned.is_none()
                && place.runs(track) == goal
                && !self.carries_pending(place) =>
            {
                return match place.is_reachable() && !place.is_broken(track) {
                    true => Stage::Succeeded,
                    false => Stage::Skipped("it has that already, and is not healthy".into()),
                };
            }
            None => {}
        }
        let obstacle = match (&self.snapshot.cargo, place.runs(track).zip(goal)) {
            (Cargo::Revision { .. }, _) if !undoes => facts.lack.as_deref().map(String::from),
            (Cargo::Releases(all), Some((from, to))) => {
                let known = self.obstacles.entry((from, to));
                known.or_insert_with(|| obstacle(all, from, to, undoes)).clone()
            }
            _ => None,
        };
        obstacle.map_or(Stage::Pending, Stage::Skipped)
    }

    /// A Rollout of a revision also carries the values that were pending when it was made.
    fn carries_pending(&self, place: Place) -> bool {
        let Some(pending) = place.app.and_then(|(_, app)| app.pending.as_ref()) else {
            return false;
        };
        let mut earlier =
            self.snapshot.rollouts.iter().take_while(|other| other.name != self.own.name);
        earlier.any(|other| other.name == pending.rollout)
    }

    /// How an assignment of this very Rollout stands. `None` if the site is to be assigned anew.
    fn stage_of_own(
        &mut self,
        place: Place,
        assigned: &Assignment,
        clocks: &mut Clocks,
    ) -> Option<Stage> {
        match &assigned.outcome {
            _ if assigned.undoes != self.own.is_undoing() => None,
            None => Some(self.follow(place, assigned, clocks)),
            Some(Outcome::Succeeded) => Some(Stage::Succeeded),
            Some(Outcome::Failed(cause)) => {
                (assigned.round == self.own.spec.attempt).then(|| Stage::Failed(cause.clone()))
            }
        }
    }

    /// Its sites are those whose Apps name it, and those that it has changed. Each keeps its revision.
    fn stage_of_values(&mut self, observed: &mut Observed<'a>, clocks: &mut Clocks) -> Stage {
        let place = observed.place;
        let app = place.app.map(|(_, app)| app);
        let is_last = |assigned: &Assignment| app.is_none_or(|app| app.attempt <= assigned.attempt);
        let assigned = observed
            .assigned
            .filter(|assigned| assigned.rollout == self.own.name && is_last(assigned));
        let pending = app
            .and_then(|app| app.pending.as_deref())
            .filter(|pending| pending.rollout == self.own.name);
        observed.goal = place.runs(self.own.spec.track());
        if self.own.is_undoing() {
            return match assigned.filter(|assigned| assigned.goal.is_some() && app.is_some()) {
                None => Stage::Outside,
                Some(assigned) if assigned.previous_inputs.is_none() => {
                    Stage::Skipped("its earlier values were not recorded".into())
                }
                Some(assigned) => {
                    self.stage_of_own(place, assigned, clocks).unwrap_or(Stage::Pending)
                }
            };
        }
        observed.goal.take_if(|_| pending.is_some_and(|pending| pending.inputs.is_none()));
        self.stage_of_pending(place, assigned, pending.is_some(), clocks)
    }

    /// Its sites are those whose statuses name it, and those that it has changed.
    fn stage_of_bootstrap(&mut self, observed: &mut Observed<'a>, clocks: &mut Clocks) -> Stage {
        let (place, undoes) = (observed.place, self.own.is_undoing());
        let assigned = observed.assigned.filter(|assigned| assigned.rollout == self.own.name);
        let pending = place.pending_variables(&self.own.name).filter(|_| !undoes);
        observed.goal = match undoes {
            true => assigned.and_then(|assigned| assigned.previous.as_deref()),
            false => pending.or(place.runs(Track::Bootstrap)),
        };
        self.stage_of_pending(place, assigned, pending.is_some(), clocks)
    }

    /// A site that it has changed may wait for it again, with newer values.
    fn stage_of_pending(
        &mut self,
        place: Place,
        assigned: Option<&Assignment>,
        is_pending: bool,
        clocks: &mut Clocks,
    ) -> Stage {
        match assigned.map(|assigned| (assigned, self.stage_of_own(place, assigned, clocks))) {
            None if !is_pending => Stage::Outside,
            Some((own, Some(Stage::Succeeded))) if is_pending && own.outcome.is_some() => {
                Stage::Pending
            }
            Some((_, Some(stage))) => stage,
            _ => Stage::Pending,
        }
    }

    /// Its sites are those that are pinned to its Release, and ran another.
    fn stage_of_pin(&mut self, observed: &mut Observed<'a>, clocks: &mut Clocks) -> Stage {
        let place = observed.place;
        let release = self.own.spec.goal();
        let Some(runs) =
            place.runs(Track::Pinned).filter(|_| place.facts.pin.as_deref() == Some(release))
        else {
            return Stage::Outside;
        };
        let assigned = observed.assigned.filter(|assigned| assigned.rollout == self.own.name);
        observed.goal = Some(release);
        let Some(assigned) = assigned else {
            return if runs == release || self.own.is_undoing() {
                Stage::Outside
            } else {
                Stage::Pending
            };
        };
        if self.own.is_undoing() {
            observed.goal = assigned.previous.as_deref();
        }
        if place.is_retried() {
            clocks.0.remove(place.site.name());
            return Stage::Working("its upgrade is being tried again".into());
        }
        let stage = self.stage_of_own(place, assigned, clocks);
        match (stage, &self.snapshot.cargo, observed.goal) {
            (Some(Stage::Succeeded), ..)
                if assigned.outcome.is_some() && Some(runs) != observed.goal =>
            {
                Stage::Pending
            }
            (Some(stage), ..) => stage,
            (None, Cargo::Releases(all), Some(goal)) if self.own.is_undoing() => {
                obstacle(all, runs, goal, true).map_or(Stage::Pending, Stage::Skipped)
            }
            (None, ..) => Stage::Pending,
        }
    }

    /// What an earlier Rollout completed stays, even if this one carries the same again.
    fn answers_for(&self, assigned: &Assignment) -> bool {
        let is_unfinished = |other: &Known| other.name == assigned.rollout && !other.is_proven();
        !assigned.undoes
            && assigned.goal.as_deref() == Some(self.own.spec.goal())
            && (assigned.rollout == self.own.name
                || self.snapshot.rollouts.iter().any(is_unfinished))
    }

    fn follow(&mut self, place: Place, assigned: &Assignment, clocks: &mut Clocks) -> Stage {
        let (now, name, timeout) = (self.now, place.site.name(), self.strategy.timeout().0);
        if !place.is_reachable() {
            // It has the whole of its time again when it returns.
            clocks.0.remove(name);
            let deadline =
                after(assigned.at.max(place.last_contact().unwrap_or(assigned.at)), timeout);
            if now >= deadline {
                return Stage::Lost;
            }
            self.wake_at(Some(deadline));
            return Stage::Working("it is out of reach".into());
        }
        let fresh = || Clock {
            attempt: assigned.attempt,
            since: now,
            good_since: None,
            was_dormant: false,
        };
        let clock = clocks.0.entry(name.into()).or_insert_with(fresh);
        if clock.attempt != assigned.attempt {
            *clock = fresh();
        }
        let soak = self
            .strategy
            .soak_of(Some(assigned.wave).filter(|_| assigned.rollout == self.own.name));
        let (stage, due) =
            clock.stage(place.sign(self.own.spec.track(), assigned), [soak, timeout], now);
        self.wake_at(due);
        stage
    }

    /// Such a site goes down by itself when its window opens.
    fn awaits_an_earlier_release(&self, place: Place) -> bool {
        let is_left = |own: &Assignment| own.outcome.is_none() && own.rollout != self.own.name;
        self.own.spec.track() == Track::Release
            && place.facts.assigned.as_deref().is_some_and(is_left)
            && !place.site.body["status"]["upgrade"].is_null()
    }

    /// Whether another Rollout is changing or soaking the site.
    fn is_claimed(&mut self, site: &Object, is_foreign: bool) -> bool {
        let Some(annotations) = &site.metadata.annotations else { return false };
        // It goes on by itself when its window opens, however long ago it was told to.
        let track = self.own.spec.track();
        let by_release =
            if site.at("/spec/release").is_some() { Track::Pinned } else { Track::Release };
        if (is_foreign || track != by_release)
            && !site.body["status"]["upgrade"].is_null()
            && Assignment::of_release(site).is_some_and(|assigned| assigned.outcome.is_none())
        {
            return true;
        }
        let from = (Bound::Included(Track::ASSIGNED), Bound::Unbounded);
        let all = annotations
            .range::<str, _>(from)
            .take_while(|(key, _)| key.starts_with(Track::ASSIGNED));
        let open = all.filter_map(|(_, text)| Assignment::open(text));
        let end = |assigned: Assignment| {
            let other =
                self.snapshot.rollouts.iter().find(|other| other.name == assigned.rollout)?;
            let strategy = &other.spec.strategy;
            let is_apart = match track {
                Track::Values(_) | Track::Bootstrap => other.name != self.own.name,
                // Any other pin has been replaced by the one that it has now.
                Track::Pinned if other.spec.pinned => {
                    other.name != self.own.name
                        && site.text("/spec/release") == Some(other.spec.goal())
                }
                _ => other.spec.track() != track,
            };
            let is_alive = !other.is_superseded() && (is_apart || is_foreign);
            // Past this, the site's own state says enough.
            let longest = strategy.timeout().0 + strategy.soak_of(Some(assigned.wave));
            Some(after(assigned.at, longest)).filter(|end| is_alive && *end > self.now)
        };
        let end = open.filter_map(end).max();
        self.wake_at(end);
        end.is_some()
    }

    /// `None` while the site's window is open.
    fn opens(&mut self, place: Place<'a>) -> Result<Option<Timestamp>, String> {
        let (Some(window), now) = (&place.facts.window, self.now) else { return Ok(None) };
        let judge = || {
            let window = serde_json::from_str::<Window>(window);
            window.map_err(|error| format!("its maintenance window: {error}"))?.opens(now)
        };
        let opens = self.windows.entry(window).or_insert_with(judge).clone()?;
        self.wake_at(opens);
        Ok(opens)
    }
}
