//! The table of `docs/nfdeployment.md`, as a pure function. The first row that fits decides.

use farside_api::app::OWNER;
use farside_api::flux::{HEALTHY, RELEASED, REMEDIATED, Reason, ReleaseState};
use farside_api::nephio::NfState;
use farside_api::{
    Condition, ConditionStatus, Conditions, Object, ObjectRef, READY, RECONCILING, STALLED, kinds,
};
use farside_cluster::health::Status;

use super::observe::{SiteView, Snapshot, UnhealthyWorkload};
use super::view::{self, FluxObject};
use super::{PreviousState, source_finding};
use crate::workload::{RolloutProgress, is_wait_failure};
use crate::{Finding, State};

pub(super) struct Decision {
    pub state: NfState,
    pub finding: Finding,
    pub is_routine: bool,
    pub awaits_dependency: bool,
}

pub(super) fn decide(snapshot: &Snapshot, previous: Option<PreviousState>) -> Decision {
    let object = snapshot.object;
    let FluxObject { spec, status } = &snapshot.view;
    let rules = Rules { snapshot, object, spec, status, conditions: object.conditions() };
    if let SiteView::Unreachable(why) = &snapshot.site {
        return rules.decision(NfState::Unknown, why, Vec::new());
    }
    if let Some(failure) = rules.failure() {
        return failure;
    }
    if object.is_suspended() && rules.was_applied() {
        return rules.by_workloads(previous, "suspended, and healthy");
    } else if object.is_suspended() {
        let message = "suspended and never applied; clear spec.suspend";
        return rules.decision(NfState::NotReady, message, Vec::new());
    }
    match rules.condition(READY) {
        Some(ready) if ready.is_true() => match rules.unapplied_revision() {
            Some(new) => {
                rules.decision(NfState::Deploying, format!("{new} is not applied yet"), Vec::new())
            }
            None => rules.by_workloads(previous, &ready.message),
        },
        _ if rules.has_nothing_new() => Decision { is_routine: true, ..rules.routine(previous) },
        ready => rules.awaiting_earlier_generation().unwrap_or_else(|| rules.deploying(ready)),
    }
}

fn describe(condition: &Condition) -> String {
    match (condition.reason(), condition.message.as_str()) {
        (_, "") => condition.reason.clone(),
        (Some(Reason::Progressing), message) => message.into(),
        (_, message) => format!("{}: {message}", condition.reason),
    }
}

/// Whether a Ready that is False means "not yet".
fn is_waiting(ready: &Condition) -> bool {
    use Reason::*;
    match ready.reason() {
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

/// Whether unhealthy workloads can explain a failure. Those of an earlier revision do not explain
/// a chart that does not render.
fn is_explained_by_workloads(failure: &Condition) -> bool {
    use Reason::*;
    match failure.reason() {
        Some(HealthCheckFailed | TestFailed) => true,
        Some(RollbackSucceeded | RetriesExceeded | MissingRollbackTarget) => true,
        _ => is_wait_failure(&failure.message),
    }
}

struct Rules<'a> {
    snapshot: &'a Snapshot<'a>,
    object: &'a Object,
    spec: &'a view::Spec,
    status: &'a view::Status,
    conditions: Conditions,
}

impl Rules<'_> {
    fn decision(&self, state: NfState, message: impl ToString, causes: Vec<Finding>) -> Decision {
        let finding = Finding::new(self.object.object_ref(), State::Delivery(state), message);
        let finding = finding.with_causes(causes);
        Decision { state, finding, is_routine: false, awaits_dependency: false }
    }

    fn is_helm_release(&self) -> bool {
        self.object.gvk().is(&kinds::HELM_RELEASE)
    }

    /// Suspending makes a new generation that nothing looks at, so what was applied still stands.
    fn condition(&self, type_: &str) -> Option<&Condition> {
        let is_frozen = self.object.is_suspended() && self.was_applied();
        self.conditions.get(type_).filter(|c| is_frozen || self.status.is_current(self.object, c))
    }

    fn was_applied(&self) -> bool {
        let succeeded = |past: &view::Snapshot| {
            matches!(past.status, ReleaseState::Deployed | ReleaseState::Superseded)
        };
        self.conditions.is_true(READY)
            || self.status.last_applied_revision.is_some()
            || self.status.history.iter().any(succeeded)
    }

    fn source_artifact(&self) -> Option<view::Artifact> {
        self.snapshot.source.as_ref()?.status_view::<view::Status>().artifact
    }

    /// A revision that a Kustomization's source holds and that is not the applied one.
    fn unapplied_revision(&self) -> Option<String> {
        let applied = self.status.last_applied_revision.as_ref()?;
        let fetched = self.source_artifact()?.revision?;
        (!self.is_helm_release() && fetched != *applied).then_some(fetched)
    }

    fn retried_applied_revision(&self) -> bool {
        self.object.is_observed()
            && self.status.last_applied_revision.is_some()
            && self.status.last_applied_revision == self.status.last_attempted_revision
    }

    fn has_nothing_new(&self) -> bool {
        if !self.is_helm_release() {
            return self.retried_applied_revision() && self.unapplied_revision().is_none();
        }
        // A HelmRelease's Ready is Unknown only during an action.
        self.object.is_observed()
            && self.condition(READY).is_some_and(|ready| ready.status == ConditionStatus::False)
            && self.conditions.is_true(RELEASED)
    }

    fn source(&self) -> Option<Finding> {
        self.snapshot.source.as_deref().map(source_finding)
    }

    fn unhealthy(&self) -> &[UnhealthyWorkload] {
        match &self.snapshot.site {
            SiteView::Seen(workloads) => workloads,
            _ => &[],
        }
    }

    /// The workloads that are failing, as against those that are only starting.
    fn known_causes(&self) -> Vec<Finding> {
        let locals = self.snapshot.locals.iter().map(|local| &local.finding);
        let findings = self.unhealthy().iter().map(|workload| &workload.finding).chain(locals);
        let is_known = |f: &&Finding| {
            !f.causes.is_empty() || f.detail.is_some() || f.state == State::Health(Status::Failed)
        };
        findings.filter(is_known).cloned().collect()
    }

    /// By default, Flux does not interrupt its wait for the health of an earlier generation. That
    /// one's failing pods are no cause of this one's state.
    fn awaiting_earlier_generation(&self) -> Option<Decision> {
        let generation = self.object.generation();
        let is_running = |c: &&Condition| c.message.starts_with("Running ");
        let running = self.conditions.get(RECONCILING).filter(is_running)?;
        let worked_on = self.status.last_attempted_generation.or(running.observed_generation)?;
        let message = format!(
            "generation {generation} waits until Flux has finished with the one before: {}",
            running.message
        );
        (worked_on < generation).then(|| self.decision(NfState::Deploying, message, Vec::new()))
    }

    fn deploying(&self, ready: Option<&Condition>) -> Decision {
        let reason = ready.and_then(Condition::reason);
        let mut causes = self.known_causes();
        if let Some(source) = self.source().filter(|s| s.state != State::Delivery(NfState::Ready)) {
            let awaits_source =
                matches!(reason, Some(Reason::SourceNotReady | Reason::ArtifactFailed));
            causes.insert(if awaits_source { 0 } else { causes.len() }, source);
        }
        let unobserved = format!("generation {} is not picked up yet", self.object.generation());
        Decision {
            awaits_dependency: reason == Some(Reason::DependencyNotReady),
            ..self.decision(NfState::Deploying, ready.map_or(unobserved, describe), causes)
        }
    }

    fn failure(&self) -> Option<Decision> {
        let ready = self.condition(READY);
        let stalled = self.condition(STALLED).filter(|stalled| stalled.is_true());
        let gave_up = [Some(Reason::RetriesExceeded), Some(Reason::MissingRollbackTarget)];
        if let Some(stalled) = stalled.filter(|stalled| !gave_up.contains(&stalled.reason())) {
            return Some(self.decision(NfState::Stalled, describe(stalled), Vec::new()));
        }
        let has_failed = |c: &&Condition| c.status == ConditionStatus::False && !is_waiting(c);
        let failed = ready.filter(has_failed);
        // What went wrong stays in Released while Ready speaks of the remediation, or of the next try.
        let released = self.condition(RELEASED).filter(has_failed);
        let is_pending = |c: &Condition| c.status == ConditionStatus::Unknown || is_waiting(c);
        let is_retry = self.status.failures > 0 && ready.is_some_and(is_pending);
        let Some(latest) = failed.or(stalled).or(released.filter(|_| is_retry)) else {
            return self.source_failure();
        };
        let is_remediated = failed.is_some() && self.condition(REMEDIATED).is_some();
        let first = released.filter(|_| is_remediated).unwrap_or(latest);
        let was_healthy =
            latest.reason() == Some(Reason::HealthCheckFailed) && self.retried_applied_revision();
        let state = if was_healthy { NfState::NotReady } else { NfState::Failed };
        let mut decision = self.decision(state, &first.message, self.known_causes());
        let finding = &mut decision.finding;
        if finding.extract_recorded_cause() {
            finding.message = format!("{}: {}", first.reason, finding.message);
        } else {
            finding.message = describe(first);
            finding.is_root_cause = !is_explained_by_workloads(first);
        }
        for later in [Some(latest), stalled].into_iter().flatten().filter(|later| *later != first) {
            finding.add_detail(&describe(later));
        }
        // An App's HelmRelease is the App's to try again.
        if stalled.is_some() && self.is_helm_release() && self.object.label(OWNER).is_none() {
            let ObjectRef { name, namespace, .. } = &finding.object;
            finding.advice =
                Some(format!("flux reconcile helmrelease {name} -n {namespace} --reset"));
        }
        Some(decision)
    }

    /// A source that fails counts when it was asked for something new. A failed poll does not.
    fn source_failure(&self) -> Option<Decision> {
        let source = self.snapshot.source.as_ref()?;
        let finding = self.source()?;
        let is_new = self.source_artifact().is_none() || !source.is_observed();
        let state = match finding.state {
            _ if self.object.is_suspended() => return None,
            State::Delivery(NfState::Stalled) if !source.gvk().is(&kinds::HELM_CHART) => {
                NfState::Stalled
            }
            State::Delivery(NfState::Failed | NfState::Stalled) if is_new => NfState::Failed,
            _ => return None,
        };
        Some(self.decision(state, "its source cannot be fetched", vec![finding]))
    }

    /// Flux is reconciling it with nothing new to apply.
    fn routine(&self, previous: Option<PreviousState>) -> Decision {
        let kept = previous.filter(|previous| previous.was_cause).map(|previous| previous.state);
        let is_unseen = matches!(self.snapshot.site, SiteView::Unseen);
        let is_kept = |state: &NfState| match state {
            NfState::NotReady | NfState::Deploying | NfState::Stalled => is_unseen,
            state => *state == NfState::Failed,
        };
        match kept.filter(is_kept) {
            Some(state) => self.decision(state, "Flux is trying again", self.known_causes()),
            None => self.by_workloads(previous, "applied and healthy"),
        }
    }

    fn flux_checked_health(&self) -> bool {
        if self.is_helm_release() {
            !self.spec.install.disable_wait && !self.spec.upgrade.disable_wait
        } else {
            self.conditions.get(HEALTHY).is_some()
        }
    }

    /// It is applied, so the health of its workloads decides.
    fn by_workloads(&self, previous: Option<PreviousState>, if_healthy: &str) -> Decision {
        use RolloutProgress::{Finished, UnderWay};
        if let SiteView::Denied(why) = &self.snapshot.site {
            let message = format!("cannot see its workloads: {why}");
            return self.decision(NfState::Unknown, message, Vec::new());
        }
        let previous =
            previous.filter(|previous| previous.was_cause || previous.state != NfState::NotReady);
        let previous = previous.map(|previous| previous.state);
        let never_healthy = |workload: &UnhealthyWorkload| match (previous, workload.rollout) {
            (_, Finished) | (Some(NfState::NotReady), _) => false,
            (Some(NfState::Deploying | NfState::Failed), UnderWay) => true,
            _ if self.flux_checked_health() => false,
            (Some(NfState::Deploying | NfState::Failed), _) | (_, UnderWay) => true,
            _ => false,
        };
        let state = |workload: &UnhealthyWorkload| match workload.finding.state {
            _ if !never_healthy(workload) => NfState::NotReady,
            State::Health(Status::Failed) => NfState::Failed,
            _ => NfState::Deploying,
        };
        let Some(worst) = self.unhealthy().iter().rev().max_by_key(|workload| state(workload))
        else {
            return self.decision(NfState::Ready, if_healthy, Vec::new());
        };
        let message = match state(worst) {
            NfState::NotReady => format!("{} is no longer healthy", worst.finding.object),
            _ => format!("applied, but {} is not healthy yet", worst.finding.object),
        };
        let others = self.unhealthy().iter().filter(|other| !std::ptr::eq(*other, worst));
        let causes = [worst].into_iter().chain(others).map(|workload| workload.finding.clone());
        self.decision(state(worst), message, causes.collect())
    }
}
