//! How local NFDeployments count in their function's status. No I/O.

use farside_api::nephio::{LocalCondition, NfDeploymentStatus, NfState};
use farside_api::{Condition, Conditions, READY, Truth};
use farside_cluster::health::Status;
use farside_diagnose::{BY_REPORT, BY_WORKLOADS, Finding, LocalFunction, State};
use jiff::Timestamp;

use crate::assess::Member;
use crate::report::Survey;

#[derive(Default)]
pub(crate) struct Locals {
    pub verdicts: Vec<(NfState, Finding)>,
    pub conditions: Vec<LocalCondition>,
}

pub(crate) fn locals(survey: &Survey, earlier: &NfDeploymentStatus, now: Timestamp) -> Locals {
    let (members, mut locals) = (survey.members(), Locals::default());
    for member in members {
        for local in member.verdict.locals.iter().flatten() {
            locals.add(member, local.clone(), earlier, now);
        }
    }
    // What was copied from a site that is out of view is no longer known, but its past still is.
    for copy in earlier.local_nf_deployment_status.iter().flatten() {
        let is_hidden = |member: &Member| {
            member.verdict.locals.is_none()
                && member.verdict.state == NfState::Unknown
                && member.cluster == copy.cluster
        };
        let is_there = |site: &Finding| copy.cluster.as_ref() == Some(&site.object.name);
        if copy.condition.type_ == READY
            && (members.iter().any(is_hidden) || survey.hidden().iter().any(is_there))
        {
            let mut copy = copy.clone();
            (copy.condition.status, copy.condition.message) =
                (Truth::Unknown, "its site cannot be seen".into());
            locals.conditions.push(copy);
        }
    }
    locals
}

impl Locals {
    fn add(
        &mut self,
        member: &Member,
        mut local: LocalFunction,
        earlier: &NfDeploymentStatus,
        now: Timestamp,
    ) {
        let is_its = |copy: &&LocalCondition| {
            copy.name.is_none()
                || (&copy.cluster, copy.namespace.as_ref(), copy.name.as_ref())
                    == (&member.cluster, Some(&local.name.namespace), Some(&local.name.name))
        };
        let before: Vec<_> =
            earlier.local_nf_deployment_status.iter().flatten().filter(is_its).collect();
        let describes_now = |copy: &&&LocalCondition| copy.condition.describes(local.generation);
        let had_workloads =
            before.iter().filter(describes_now).any(|copy| copy.condition.reason == BY_WORKLOADS);
        if let [ready] = &mut local.conditions[..]
            && ready.reason == BY_REPORT
            && ready.is_true()
            && had_workloads
        {
            let message = "its workloads are gone, though its controller still reports success";
            *ready = Condition {
                observed_generation: Some(local.generation),
                ..Condition::new(READY, Truth::False, BY_WORKLOADS, message)
            };
            local.finding =
                Finding::new(local.name.clone(), State::Health(Status::InProgress), message);
        }

        // Flux may be changing its NFConfig, which makes no new generation.
        let is_changing = matches!(member.verdict.state, NfState::Deploying | NfState::Failed);
        let was_healthy = !is_changing
            && match before.iter().any(|copy| copy.name.is_some()) {
                true => before.iter().any(|copy| copy.healthy_generation == Some(local.generation)),
                // A status that does not say goes by the function's own past.
                false => {
                    matches!(
                        earlier.nfo_nf_deployment_status,
                        Some(NfState::Ready | NfState::NotReady)
                    ) && earlier
                        .local_nf_deployment_status
                        .iter()
                        .flatten()
                        .all(|copy| copy.name.is_none())
                        && before.iter().all(|copy| describes_now(&copy))
                        && !local.is_unseen
                }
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
        self.verdicts.push((state, Finding { state: State::Delivery(state), ..local.finding }));
    }
}
