//! How local NFDeployments count in their function's status. No I/O.

use farside_api::nephio::NfReason::{JudgedByReport, JudgedByWorkloads};
use farside_api::nephio::{LocalCondition, NfDeploymentStatus, NfState};
use farside_api::{Condition, ConditionStatus, Conditions, READY};
use farside_cluster::health::Status;
use farside_diagnose::{Finding, LocalFunction, State};
use jiff::Timestamp;

use crate::selection::{SelectedObject, Selection};

#[derive(Default)]
pub(crate) struct LocalFunctions {
    pub findings: Vec<(NfState, Finding)>,
    pub conditions: Vec<LocalCondition>,
}

pub(crate) fn locals(
    selection: &Selection,
    previous: &NfDeploymentStatus,
    now: Timestamp,
) -> LocalFunctions {
    let Selection { members, unreachable_sites, .. } = selection;
    let mut locals = LocalFunctions::default();
    for member in members {
        for local in member.health.locals.iter().flatten() {
            locals.add(member, local.clone(), previous, now);
        }
    }
    // What was copied from a site that is out of view is no longer known, but its past still is.
    for copy in previous.local_nf_deployment_status.iter().flatten() {
        let is_hidden = |member: &SelectedObject| {
            member.health.locals.is_none()
                && member.health.state == NfState::Unknown
                && member.cluster == copy.cluster
        };
        let is_there = |site: &Finding| copy.cluster.as_ref() == Some(&site.object.name);
        if copy.condition.type_ == READY
            && (members.iter().any(is_hidden) || unreachable_sites.iter().any(is_there))
        {
            let mut copy = copy.clone();
            copy.condition.status = ConditionStatus::Unknown;
            copy.condition.message = "its site cannot be seen".into();
            locals.conditions.push(copy);
        }
    }
    locals
}

impl LocalFunctions {
    fn add(
        &mut self,
        member: &SelectedObject,
        mut local: LocalFunction,
        previous: &NfDeploymentStatus,
        now: Timestamp,
    ) {
        let is_its = |copy: &&LocalCondition| {
            copy.name.is_none()
                || (&copy.cluster, copy.namespace.as_ref(), copy.name.as_ref())
                    == (&member.cluster, Some(&local.name.namespace), Some(&local.name.name))
        };
        let copies = previous.local_nf_deployment_status.as_deref().unwrap_or_default();
        let before: Vec<_> = copies.iter().filter(is_its).collect();
        let describes_now =
            |copy: &LocalCondition| copy.condition.is_for_generation(local.generation);
        let had_workloads = before
            .iter()
            .any(|copy| describes_now(copy) && copy.condition.reason() == Some(JudgedByWorkloads));
        if let [ready] = &mut local.conditions[..]
            && ready.reason() == Some(JudgedByReport)
            && ready.is_true()
            && had_workloads
        {
            let message = "its workloads are gone, though its controller still reports success";
            *ready = Condition {
                observed_generation: Some(local.generation),
                ..Condition::new(READY, ConditionStatus::False, JudgedByWorkloads, message)
            };
            local.finding =
                Finding::new(local.name.clone(), State::Health(Status::InProgress), message);
        }

        // Flux may be changing its NFConfig, which makes no new generation.
        let is_changing = matches!(member.health.state, NfState::Deploying | NfState::Failed);
        let was_healthy = if is_changing {
            false
        } else if before.iter().any(|copy| copy.name.is_some()) {
            before.iter().any(|copy| copy.healthy_generation == Some(local.generation))
        } else {
            // A status that does not say goes by the function's own past.
            matches!(previous.nfo_nf_deployment_status, Some(NfState::Ready | NfState::NotReady))
                && copies.iter().all(|copy| copy.name.is_none() && describes_now(copy))
                && !local.is_generation_unobserved
        };
        let state = match local.finding.state {
            State::Health(Status::Current) => NfState::Ready,
            State::Health(Status::Failed) => NfState::Failed,
            State::Health(Status::Unknown) => NfState::Unknown,
            State::Health(Status::Terminating) => NfState::NotReady,
            _ if was_healthy => NfState::NotReady,
            _ => NfState::Deploying,
        };
        let healthy_generation =
            (state == NfState::Ready || was_healthy).then_some(local.generation);
        for mut condition in local.conditions {
            if condition.last_transition_time.is_none() {
                let mut timed: Conditions =
                    before.iter().map(|copy| copy.condition.clone()).collect();
                timed.set(condition.clone(), local.generation, now);
                condition.last_transition_time =
                    timed.get(&condition.type_).and_then(|timed| timed.last_transition_time);
            }
            self.conditions.push(LocalCondition {
                condition,
                cluster: member.cluster.clone(),
                namespace: Some(local.name.namespace.clone()),
                name: Some(local.name.name.clone()),
                healthy_generation,
            });
        }
        self.findings.push((state, Finding { state: State::Delivery(state), ..local.finding }));
    }
}
