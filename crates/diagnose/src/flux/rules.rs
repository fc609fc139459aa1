//! The table of `docs/nfdeployment.md`, as a pure function. The first row that fits decides.

use farside_api::flux::{HEALTHY, RELEASED, REMEDIATED, Reason};
use farside_api::nephio::NfState;
use farside_api::{Condition, Conditions, Object, READY, STALLED, Truth, kinds};
use farside_cluster::health::Status;

use super::observe::{Site, Snapshot, Trouble};
use super::{Earlier, source_finding};
use crate::workload::Rollout;
use crate::{Finding, State};

pub(super) struct Ruling {
    pub state: NfState,
    pub message: String,
    pub causes: Vec<Finding>,
    pub is_routine: bool,
    pub awaits_dependency: bool,
}

impl Ruling {
    fn new(state: NfState, message: impl ToString, causes: Vec<Finding>) -> Self {
        Self {
            state,
            message: message.to_string(),
            causes,
            is_routine: false,
            awaits_dependency: false,
        }
    }
}

pub(super) fn rule(snapshot: &Snapshot, earlier: Option<Earlier>) -> Ruling {
    if let Site::Unreachable(why) = &snapshot.site {
        return Ruling::new(NfState::Unknown, why, Vec::new());
    }
    let facts =
        Facts { snapshot, object: snapshot.object, conditions: snapshot.object.conditions() };
    if let Some(failure) = facts.failure() {
        return failure;
    }
    let ready = facts.condition(READY);
    if facts.object.is_suspended() {
        return if facts.was_applied() {
            facts.live(earlier, "suspended, and healthy")
        } else {
            Ruling::new(
                NfState::NotReady,
                "suspended and never applied; clear spec.suspend",
                Vec::new(),
            )
        };
    }
    match ready {
        Some(ready) if ready.is_true() => match facts.unapplied_revision() {
            Some(new) => {
                Ruling::new(NfState::Deploying, format!("{new} is not applied yet"), Vec::new())
            }
            None => facts.live(earlier, &ready.message),
        },
        _ if facts.has_nothing_new() => Ruling { is_routine: true, ..facts.routine(earlier) },
        _ => {
            let unseen = format!("generation {} is not picked up yet", facts.object.generation());
            let mut causes = facts.known_causes();
            let source =
                facts.source().filter(|source| source.state != State::Delivery(NfState::Ready));
            causes.extend(source);
            Ruling {
                awaits_dependency: ready.and_then(reason) == Some(Reason::DependencyNotReady),
                ..Ruling::new(NfState::Deploying, ready.map_or(unseen, words), causes)
            }
        }
    }
}

fn reason(condition: &Condition) -> Option<Reason> {
    Reason::parse(&condition.reason)
}

fn words(condition: &Condition) -> String {
    match (reason(condition), condition.message.as_str()) {
        (_, "") => condition.reason.clone(),
        (Some(Reason::Progressing), message) => message.into(),
        (_, message) => format!("{}: {message}", condition.reason),
    }
}

/// Whether a Ready that is False means "not yet".
fn is_a_wait(ready: &Condition) -> bool {
    use Reason::*;
    match reason(ready) {
        Some(DependencyNotReady | SourceNotReady | ClusterUnreachable) => true,
        Some(HealthCheckCanceled | PendingRelease | Progressing) => true,
        // One reason covers a source that is not there yet and a path that is wrong.
        Some(ArtifactFailed) => {
            let message = ready.message.to_lowercase();
            message.contains("artifact not found")
                || (message.contains("source.toolkit.fluxcd.io") && message.ends_with("not found"))
        }
        _ => false,
    }
}

struct Facts<'a> {
    snapshot: &'a Snapshot<'a>,
    object: &'a Object,
    conditions: Conditions,
}

impl Facts<'_> {
    fn is_release(&self) -> bool {
        self.object.type_of().is(&kinds::HELM_RELEASE)
    }

    /// Suspending makes a new generation that nothing looks at, so what was applied still stands.
    fn condition(&self, type_: &str) -> Option<&Condition> {
        let frozen = self.object.is_suspended() && self.was_applied();
        self.conditions.get(type_).filter(|c| frozen || c.describes(self.object.generation()))
    }

    fn was_applied(&self) -> bool {
        let worked = |past: &serde_json::Value| {
            past["status"] == "deployed" || past["status"] == "superseded"
        };
        self.conditions.is_true(READY)
            || self.object.text("/status/lastAppliedRevision").is_some()
            || self.object.items("/status/history").iter().any(worked)
    }

    fn is_observed(object: &Object) -> bool {
        object.integer("/status/observedGeneration") == Some(object.generation())
    }

    /// A revision that a Kustomization's source holds and that is not the applied one.
    fn unapplied_revision(&self) -> Option<&str> {
        let applied = self.object.text("/status/lastAppliedRevision")?;
        let offered = self.snapshot.source.as_ref()?.text("/status/artifact/revision")?;
        (!self.is_release() && offered != applied).then_some(offered)
    }

    fn retried_what_it_applied(&self) -> bool {
        let applied = self.object.text("/status/lastAppliedRevision");
        Self::is_observed(self.object)
            && applied.is_some()
            && applied == self.object.text("/status/lastAttemptedRevision")
    }

    fn has_nothing_new(&self) -> bool {
        if !self.is_release() {
            return self.retried_what_it_applied() && self.unapplied_revision().is_none();
        }
        // A HelmRelease's Ready is Unknown only during an action.
        Self::is_observed(self.object)
            && self.condition(READY).is_some_and(|ready| ready.status == Truth::False)
            && self.conditions.is_true(RELEASED)
    }

    fn source(&self) -> Option<Finding> {
        self.snapshot.source.as_deref().map(source_finding)
    }

    fn troubles(&self) -> &[Trouble] {
        match &self.snapshot.site {
            Site::Seen(troubles) => troubles,
            _ => &[],
        }
    }

    /// The workloads that something holds back, as against those that are only starting.
    fn known_causes(&self) -> Vec<Finding> {
        let locals = self.snapshot.delivered.locals.iter().map(|local| &local.finding);
        let findings = self.troubles().iter().map(|trouble| &trouble.finding).chain(locals);
        let known = |f: &&Finding| {
            !f.causes.is_empty() || f.detail.is_some() || f.state == State::Health(Status::Failed)
        };
        findings.filter(known).cloned().collect()
    }

    fn failure(&self) -> Option<Ruling> {
        let ready = self.condition(READY);
        let stalled = self.condition(STALLED).filter(|stalled| stalled.is_true());
        let gave_up =
            |c| matches!(reason(c), Some(Reason::RetriesExceeded | Reason::MissingRollbackTarget));
        if let Some(stalled) = stalled.filter(|stalled| !gave_up(stalled)) {
            return Some(Ruling::new(NfState::Stalled, words(stalled), Vec::new()));
        }
        let failed = ready.filter(|ready| ready.status == Truth::False && !is_a_wait(ready));
        // What went wrong stays in Released while Ready speaks of the remedy, or of the next try.
        let attempt =
            self.condition(RELEASED).filter(|c| c.status == Truth::False && !is_a_wait(c));
        let is_retry = self.object.integer("/status/failures") > Some(0)
            && ready.is_some_and(|ready| ready.status == Truth::Unknown || is_a_wait(ready));
        let Some(shown) = failed.or(stalled).or(attempt.filter(|_| is_retry)) else {
            return self.source_failure();
        };
        let mut message = words(shown);
        if let Some(attempt) =
            attempt.filter(|_| failed.is_some() && self.condition(REMEDIATED).is_some())
        {
            message = format!("{}; then {message}", words(attempt));
        }
        if let Some(stalled) = stalled.filter(|_| failed.is_some()) {
            message = format!("{message}; {}", words(stalled));
        }
        let relapsed =
            reason(shown) == Some(Reason::HealthCheckFailed) && self.retried_what_it_applied();
        let state = if relapsed { NfState::NotReady } else { NfState::Failed };
        Some(Ruling::new(state, message, self.known_causes()))
    }

    /// A source that fails counts when it was asked for something new. A failed poll does not.
    fn source_failure(&self) -> Option<Ruling> {
        let (source, finding) = (self.snapshot.source.as_ref()?, self.source()?);
        let is_new = source.at("/status/artifact").is_none() || !Self::is_observed(source);
        let state = match finding.state {
            _ if self.object.is_suspended() => return None,
            State::Delivery(NfState::Stalled) if !source.type_of().is(&kinds::HELM_CHART) => {
                NfState::Stalled
            }
            State::Delivery(NfState::Failed | NfState::Stalled) if is_new => NfState::Failed,
            _ => return None,
        };
        Some(Ruling::new(state, "its source cannot be fetched", vec![finding]))
    }

    fn routine(&self, earlier: Option<Earlier>) -> Ruling {
        let kept = earlier.filter(|earlier| earlier.blamed).map(|earlier| earlier.state);
        match (kept, &self.snapshot.site) {
            (Some(state @ NfState::Failed), _)
            | (
                Some(state @ (NfState::NotReady | NfState::Deploying | NfState::Stalled)),
                Site::Unseen,
            ) => Ruling::new(state, "Flux is trying again", self.known_causes()),
            _ => self.live(earlier, "applied and healthy"),
        }
    }

    fn checked_health(&self) -> bool {
        let waits = |pointer| self.object.at(pointer).is_none_or(|off| *off != true);
        if self.is_release() {
            waits("/spec/install/disableWait") && waits("/spec/upgrade/disableWait")
        } else {
            self.conditions.get(HEALTHY).is_some()
        }
    }

    /// Judges the workloads of what was applied.
    fn live(&self, earlier: Option<Earlier>, if_healthy: &str) -> Ruling {
        if let Site::Closed(why) = &self.snapshot.site {
            return Ruling::new(
                NfState::Unknown,
                format!("cannot see its workloads: {why}"),
                Vec::new(),
            );
        }
        let earlier =
            earlier.filter(|earlier| earlier.blamed || earlier.state != NfState::NotReady);
        let earlier = earlier.map(|earlier| earlier.state);
        let never_healthy = |trouble: &Trouble| match (earlier, trouble.rollout) {
            (_, Rollout::Finished) | (Some(NfState::NotReady), _) => false,
            (Some(NfState::Deploying | NfState::Failed), Rollout::UnderWay) => true,
            _ if self.checked_health() => false,
            (Some(NfState::Deploying | NfState::Failed), _) | (_, Rollout::UnderWay) => true,
            _ => false,
        };
        let state = |trouble: &Trouble| match trouble.finding.state {
            _ if !never_healthy(trouble) => NfState::NotReady,
            State::Health(Status::Failed) => NfState::Failed,
            _ => NfState::Deploying,
        };
        let Some(worst) = self.troubles().iter().rev().max_by_key(|trouble| state(trouble)) else {
            return Ruling::new(NfState::Ready, if_healthy, Vec::new());
        };
        let message = match state(worst) {
            NfState::NotReady => format!("{} is no longer healthy", worst.finding.object),
            _ => format!("applied, but {} is not healthy yet", worst.finding.object),
        };
        let others = self.troubles().iter().filter(|other| !std::ptr::eq(*other, worst));
        let causes = [worst].into_iter().chain(others).map(|trouble| trouble.finding.clone());
        Ruling::new(state(worst), message, causes.collect())
    }
}
