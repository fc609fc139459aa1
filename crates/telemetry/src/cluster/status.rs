//! What a reconcile observed, as the Cluster's status, a report for each Pipeline, and the state of
//! each Target.

use std::collections::{BTreeMap, BTreeSet};

use farside_api::gnmic::rest::{Config, Phase, Section, State};
use farside_api::gnmic::{ClusterReason as Reason, ClusterSpec, ClusterState, ClusterStatus};
use farside_api::{Error, Object, READY};

use super::collector_state::Connectivity;
use super::pods::ObservedPod;
use super::target_status::TargetStates;
use crate::handover::{Assignment, PlannedTarget};
use crate::names::ClusterNames;
use crate::pipeline::{Collection, PipelineReport};
use crate::plan::{Plan, ResolvedPipeline};
use crate::{set_condition, summarize};

const CERTIFICATES_READY: &str = "CertificatesReady";
const CAPACITY_EXHAUSTED: &str = "CapacityExhausted";

pub(super) struct ClusterObservation<'a> {
    pub names: &'a ClusterNames<'a>,
    pub spec: &'a ClusterSpec,
    pub plan: &'a Plan,
    pub targets: &'a [PlannedTarget<'a>],
    pub assignment: &'a Assignment,
    pub observed: &'a [ObservedPod],
    pub uses_tls: bool,
    pub certificate_error: Option<String>,
    /// From writing the StatefulSet and the Services.
    pub errors: Vec<Error>,
}

/// The sections that are the same for every pod.
fn shared_sections(config: &Config) -> [&farside_api::gnmic::rest::Entries; 5] {
    let Config { subscriptions, outputs, inputs, processors, tunnel_target_matches, .. } = config;
    [subscriptions, outputs, inputs, processors, tunnel_target_matches]
}

/// The section and the key that a collector's error starts with.
fn rejected_entry(error: &str) -> Option<(&str, &str)> {
    error.split_once(": ")?.0.split_once(' ')
}

impl<'a> ClusterObservation<'a> {
    /// The entries that a pod rejected, if it has applied the current plan.
    fn rejections(&self, pod: &'a ObservedPod) -> Option<&'a [String]> {
        let applied = pod.collector.applied.as_ref().filter(|_| pod.error.is_none())?;
        let is_current = shared_sections(&applied.config) == shared_sections(&self.plan.shared);
        is_current.then_some(&applied.rejections)
    }

    fn is_up_to_date(&self, ordinal: usize) -> bool {
        let pod = &self.observed[ordinal];
        let Some(applied) = &pod.collector.applied else { return false };
        let mut keys =
            self.assignment.pod_targets[ordinal].iter().map(|index| self.targets[*index].key);
        self.rejections(pod).is_some()
            && pod.collector.targets().is_some_and(|targets| targets.len() == keys.len())
            && keys.all(|key| applied.config.targets.get(key) == self.plan.targets.get(key))
    }

    /// The pod that collects a target, or else the one that is to.
    fn pod_of(&self, target: usize) -> Option<&'a ObservedPod> {
        Some(&self.observed[self.assignment.current[target].or(self.assignment.desired[target])?])
    }

    fn pod_errors(&self) -> impl Iterator<Item = String> {
        self.observed[..self.spec.replicas()].iter().filter_map(|pod| {
            let error = pod.error.as_deref().or((!pod.is_ready).then_some("it is not ready"))?;
            Some(format!("Pod/{}: {error}", pod.name))
        })
    }

    pub fn update_status(&self, status: &mut ClusterStatus, cluster: &Object) {
        let replicas = self.spec.replicas();
        let unassigned = self.assignment.desired.iter().filter(|pod| pod.is_none()).count();
        status.ready_replicas = (replicas - self.pod_errors().count()) as i32;
        status.pipelines_count = self.plan.pipelines.len() as i32;
        status.targets_count = self.plan.targets.len() as i32;
        status.unassigned_targets = unassigned as i32;
        status.subscriptions_count = self.plan.shared.subscriptions.len() as i32;
        status.inputs_count = self.plan.shared.inputs.len() as i32;
        status.outputs_count = self.plan.shared.outputs.len() as i32;

        let ready = status.conditions.get(READY).filter(|ready| ready.is_true());
        let was_ready = ready.is_some_and(|ready| ready.is_for_generation(cluster.generation()));
        if !self.uses_tls && self.certificate_error.is_none() {
            status.conditions.remove(CERTIFICATES_READY);
        }
        let mut set = |type_, is_true, reason: Reason, message: &str| {
            set_condition(&mut status.conditions, cluster, type_, is_true, reason, message)
        };
        match &self.certificate_error {
            Some(error) => set(CERTIFICATES_READY, false, Reason::CertificatesPending, error),
            None if self.uses_tls => set(CERTIFICATES_READY, true, Reason::CertificatesIssued, ""),
            None => {}
        }
        if unassigned == 0 {
            set(CAPACITY_EXHAUSTED, false, Reason::SufficientCapacity, "");
        } else {
            let message =
                format!("{unassigned} targets have no pod; raise spec.replicas, or podCapacity");
            set(CAPACITY_EXHAUSTED, true, Reason::InsufficientCapacity, &message);
        }

        // A rejection that names an entry is in its Pipeline's status. The rest are the Cluster's.
        let names_no_entry =
            |text: &&String| text.split(' ').next().is_some_and(|word| word.ends_with(':'));
        let rejections = self.observed.iter().filter_map(|pod| self.rejections(pod)).flatten();
        let mut errors = Vec::from_iter(self.certificate_error.clone());
        errors.extend(self.errors.iter().map(Error::to_string));
        errors.extend(BTreeSet::from_iter(rejections.filter(names_no_entry).cloned()));
        errors.extend(self.pod_errors());
        let is_up_to_date = self.assignment.desired == self.assignment.current
            && (0..replicas).all(|ordinal| self.is_up_to_date(ordinal));
        let (applied, ready, message) = if !errors.is_empty() {
            let is_partial = status.ready_replicas > 0;
            let ready =
                if is_partial { Reason::ClusterPartiallyReady } else { Reason::ClusterNotReady };
            (Reason::ConfigurationFailed, ready, summarize(&errors))
        } else if is_up_to_date {
            let message = format!("{replicas} pods have their configuration");
            (Reason::ConfigurationApplied, Reason::ClusterReady, message)
        } else if was_ready {
            // A push takes milliseconds, or ends in an error.
            return;
        } else {
            let message = "its pods are being given their configuration".into();
            (Reason::Progressing, Reason::Progressing, message)
        };
        set("ConfigApplied", ready == Reason::ClusterReady, applied, &message);
        set(READY, ready == Reason::ClusterReady, ready, &message);
    }

    /// A Pipeline whose only sources are targets is active once one of them sends to it.
    fn collection(&self, resolved: &ResolvedPipeline, prefix: &str) -> Collection {
        if resolved.status.inputs_count + resolved.status.tunnel_target_policies_count > 0 {
            return Collection::Active;
        }
        // A stream that has stopped with no reason given is a ONCE that has been answered.
        let is_sending = |state: &State| {
            let mut streams = state.subscriptions.iter().filter(|(key, _)| key.starts_with(prefix));
            state.state == Phase::Running
                && (state.failed_reason.is_empty()
                    || streams.any(|(_, phase)| *phase == Phase::Running))
        };
        let mut is_starting = false;
        let mut first_error = None;
        for (index, PlannedTarget { key, .. }) in self.targets.iter().enumerate() {
            if !self.plan.is_subscribed(key, prefix) {
                continue;
            }
            match self.pod_of(index).map(|pod| pod.collector.target_state(key)) {
                None => _ = first_error.get_or_insert_with(|| format!("{key} has no pod")),
                Some(Some(state)) if is_sending(state) => return Collection::Active,
                Some(Some(state)) if !state.failed_reason.is_empty() => {
                    first_error.get_or_insert_with(|| format!("{key}: {}", state.failed_reason));
                }
                Some(_) => is_starting = true,
            }
        }
        match first_error {
            _ if is_starting => Collection::Pending("none of its targets has answered yet".into()),
            Some(error) => Collection::TargetsFailed(format!("none of its targets sends; {error}")),
            None => Collection::Active,
        }
    }

    /// `None` while the first pod's answer is on its way.
    pub fn pipeline_reports(&self) -> Option<BTreeMap<String, PipelineReport>> {
        let mut errors = BTreeSet::new();
        let mut is_applied = false;
        for pod in self.observed {
            let Some(rejections) = self.rejections(pod) else { continue };
            is_applied = true;
            errors.extend(rejections.iter().cloned());
            for ((section, key), state) in pod.collector.states.iter().flatten() {
                if *section != Section::Targets && state.state == Phase::Failed {
                    errors.insert(format!("{section} {key}: {}", state.failed_reason));
                }
            }
        }
        if !is_applied && self.observed.iter().any(|pod| pod.error.is_none()) {
            return None;
        }
        let causes = self.certificate_error.clone().into_iter().chain(self.pod_errors());
        let causes = summarize(&Vec::from_iter(causes));
        let pending = format!("no pod of Cluster/{} has it: {causes}", self.names.cluster);
        let report = |(name, resolved): (&String, &ResolvedPipeline)| {
            let prefix = self.names.key(name) + "/";
            let is_about_pipeline = |error: &&String| match rejected_entry(error) {
                Some(("targets", key)) => self.plan.is_subscribed(key, &prefix),
                Some((_, key)) => {
                    key.starts_with(&prefix) || resolved.policies.contains(&key.into())
                }
                None => false,
            };
            let collector_errors = errors.iter().filter(is_about_pipeline).cloned().collect();
            let collection = match is_applied {
                true => self.collection(resolved, &prefix),
                false => Collection::Pending(pending.clone()),
            };
            let resolved = resolved.clone();
            (name.clone(), PipelineReport { resolved, collector_errors, collection })
        };
        Some(self.plan.pipelines.iter().map(report).collect())
    }

    pub fn target_states(&self) -> TargetStates<'a> {
        let non_empty = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        let cluster_state = |key: &str, pod: &ObservedPod| {
            let entry = ClusterState { pod: pod.name.clone(), ..ClusterState::default() };
            let is_unreachable =
                pod.error.is_some() && pod.collector.connectivity != Connectivity::Connected;
            let Some(state) = pod.collector.target_state(key).filter(|_| !is_unreachable) else {
                let failed_reason = Some(format!("Pod/{}: {}", pod.name, pod.error.as_ref()?));
                return Some(ClusterState { failed_reason, ..entry });
            };
            let phases =
                state.subscriptions.iter().map(|(key, phase)| (key.clone(), phase.to_string()));
            Some(ClusterState {
                state: Some(state.state.to_string()),
                connection_state: non_empty(&state.connection_state),
                failed_reason: non_empty(&state.failed_reason),
                subscriptions: phases.collect(),
                ..entry
            })
        };
        let keys = self.targets.iter().map(|target| target.key).enumerate();
        keys.filter_map(|(index, key)| Some((key, cluster_state(key, self.pod_of(index)?))))
            .collect()
    }
}
