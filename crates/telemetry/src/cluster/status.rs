//! What a pass comes to: the Cluster's status, a report for each Pipeline, and its entry in each Target.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use farside_api::gnmic::rest::{Config, Phase, Section};
use farside_api::gnmic::{self, ClusterSpec, ClusterState, ClusterStatus, TargetStatus};
use farside_api::{Condition, Object, READY, Truth};
use farside_cluster::{Cluster, ClusterError, Observer};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::link::Contact;
use super::pods::Sight;
use crate::handover::Step;
use crate::names::Names;
use crate::pipeline::Report;
use crate::plan::{Plan, Resolved};
use crate::sum_up;

/// More would hold up the next handover.
const WRITES_IN_A_PASS: usize = 256;
const CERTIFICATES: &str = "CertificatesReady";

pub(super) fn set(
    status: &mut ClusterStatus,
    generation: i64,
    type_: &str,
    holds: bool,
    reason: &str,
    message: String,
) {
    status.conditions.set(
        Condition::new(type_, if holds { Truth::True } else { Truth::False }, reason, message),
        generation,
        Timestamp::now(),
    );
}

pub(super) struct Outcome<'a> {
    pub names: &'a Names<'a>,
    pub spec: &'a ClusterSpec,
    pub plan: &'a Plan,
    pub claims: &'a [(&'a str, Option<usize>)],
    pub step: &'a Step,
    pub sights: &'a [Sight],
    /// Whether it has any.
    pub certificates: Result<bool, String>,
    pub troubles: Vec<String>,
}

/// By a target's key. `None` leaves its entry as it is, as the truth is about to be known.
type Entries<'a> = BTreeMap<&'a str, Option<ClusterState>>;

impl<'a> Outcome<'a> {
    /// What a pod left out, if it has the present plan.
    fn refusals(&self, sight: &'a Sight) -> Option<&'a [String]> {
        let (config, refused) = sight.known.applied.as_ref().filter(|_| sight.trouble.is_none())?;
        let Config { subscriptions, outputs, inputs, processors, tunnel_target_matches, .. } =
            &self.plan.shared;
        let theirs = [
            &config.subscriptions,
            &config.outputs,
            &config.inputs,
            &config.processors,
            &config.tunnel_target_matches,
        ];
        (theirs == [subscriptions, outputs, inputs, processors, tunnel_target_matches])
            .then_some(refused)
    }

    fn is_settled(&self, pod: usize) -> bool {
        let (own, order) = (&self.sights[pod], &self.step.orders[pod]);
        let has = |at: &usize| {
            own.known
                .applied
                .as_ref()
                .and_then(|(config, _)| config.targets.get(self.claims[*at].0))
                == self.plan.targets.get(self.claims[*at].0)
        };
        self.refusals(own).is_some()
            && order.iter().all(has)
            && own.known.holds().is_some_and(|all| all.len() == order.len())
    }

    fn ailments(&self) -> Vec<String> {
        let ailment = |own: &Sight| {
            Some(format!(
                "Pod/{}: {}",
                own.name,
                own.trouble.as_deref().or((!own.is_ready).then_some("it is not ready"))?
            ))
        };
        self.sights[..self.spec.replicas()].iter().filter_map(ailment).collect()
    }

    pub fn describe(&self, status: &mut ClusterStatus, generation: i64) {
        let (plan, replicas, ailments) = (self.plan, self.spec.replicas(), self.ailments());
        let unassigned = self.step.owners.iter().filter(|own| own.is_none()).count();
        let counts = [
            replicas - ailments.len(),
            plan.pipelines.len(),
            plan.targets.len(),
            unassigned,
            plan.shared.subscriptions.len(),
            plan.shared.inputs.len(),
            plan.shared.outputs.len(),
        ];
        [
            status.ready_replicas,
            status.pipelines_count,
            status.targets_count,
            status.unassigned_targets,
            status.subscriptions_count,
            status.inputs_count,
            status.outputs_count,
        ] = counts.map(|own| own as i32);
        match &self.certificates {
            Ok(false) => status.conditions.remove(CERTIFICATES),
            Ok(true) => {
                set(status, generation, CERTIFICATES, true, "CertificatesIssued", String::new())
            }
            Err(why) => {
                set(status, generation, CERTIFICATES, false, "CertificatesPending", why.clone())
            }
        }
        let (reason, message) = match unassigned {
            0 => ("SufficientCapacity", String::new()),
            count => (
                "InsufficientCapacity",
                format!("{count} targets have no pod; raise spec.replicas, or podCapacity"),
            ),
        };
        set(status, generation, "CapacityExhausted", unassigned > 0, reason, message);

        // What a pod refuses of a Pipeline is in that one's status. This is what it refuses of the Cluster.
        let is_own = |why: &&String| why.split(' ').next().is_some_and(|word| word.ends_with(':'));
        let refused: BTreeSet<_> = self
            .sights
            .iter()
            .filter_map(|own| self.refusals(own))
            .flatten()
            .filter(is_own)
            .cloned()
            .collect();
        let faults: Vec<_> = self
            .certificates
            .clone()
            .err()
            .into_iter()
            .chain(self.troubles.clone())
            .chain(refused)
            .chain(ailments)
            .collect();
        let is_settled =
            self.step.owners == self.step.holders && (0..replicas).all(|pod| self.is_settled(pod));
        let is_described = |own: &Condition| own.is_true() && own.describes(generation);
        let (applied, ready, message) = match faults.is_empty() {
            false if status.ready_replicas > 0 => {
                ("ConfigurationFailed", "ClusterPartiallyReady", sum_up(&faults))
            }
            false => ("ConfigurationFailed", "ClusterNotReady", sum_up(&faults)),
            true if is_settled => (
                "ConfigurationApplied",
                "ClusterReady",
                format!("{replicas} pods have their configuration"),
            ),
            // A push takes milliseconds, or ends in a fault.
            true if status.conditions.get(READY).is_some_and(is_described) => return,
            true => (
                "Progressing",
                "Progressing",
                "its pods are being given their configuration".into(),
            ),
        };
        let holds = faults.is_empty() && is_settled;
        set(status, generation, "ConfigApplied", holds, applied, message.clone());
        set(status, generation, READY, holds, ready, message);
    }

    /// For a Pipeline whose only sources are targets, and none of which sends to it: why the first does
    /// not. The `Ok` is for one that may yet.
    fn silence(&self, resolved: &Resolved, stem: &str) -> Option<Result<String, String>> {
        if resolved.status.inputs_count + resolved.status.tunnel_target_policies_count > 0 {
            return None;
        }
        let is_own = |key: &str| key.starts_with(stem);
        let (mut starting, mut failed) = (None, None);
        for (at, (key, _)) in self.claims.iter().enumerate() {
            let subscribed =
                self.plan.targets[*key]["subscriptions"].as_array().into_iter().flatten();
            if !subscribed.filter_map(Value::as_str).any(is_own) {
                continue;
            }
            let Some(pod) = self.step.holders[at].or(self.step.owners[at]) else {
                failed.get_or_insert_with(|| format!("{key} has no pod"));
                continue;
            };
            let state = self.sights[pod]
                .known
                .states
                .as_ref()
                .and_then(|all| all.get(&(Section::Targets, (*key).into())));
            // A stream that has stopped with no reason given was asked once, and has been answered.
            let sends = |state: &&gnmic::rest::State| {
                let mut streams = state.subscriptions.iter().filter(|(name, _)| is_own(name));
                state.state == Phase::Running
                    && (state.failed_reason.is_empty()
                        || streams.any(|(_, phase)| *phase == Phase::Running))
            };
            match state {
                Some(state) if sends(&state) => return None,
                Some(state) if !state.failed_reason.is_empty() => {
                    _ = failed.get_or_insert_with(|| format!("{key}: {}", state.failed_reason))
                }
                _ => _ = starting.get_or_insert(key),
            }
        }
        let starting = starting.map(|_| Ok("none of its targets has answered yet".into()));
        starting.or(failed.map(|why| Err(format!("none of its targets sends; {why}"))))
    }

    /// `None` while the first pod's answer is on its way.
    pub fn pipelines(&self) -> Option<BTreeMap<String, Report>> {
        let answers: Vec<_> =
            self.sights.iter().filter_map(|own| Some((own, self.refusals(own)?))).collect();
        if answers.is_empty() && self.sights.iter().any(|own| own.trouble.is_none()) {
            return None;
        }
        let why = || {
            sum_up(
                &self
                    .certificates
                    .clone()
                    .err()
                    .into_iter()
                    .chain(self.ailments())
                    .collect::<Vec<_>>(),
            )
        };
        let waits = answers
            .is_empty()
            .then(|| format!("no pod of Cluster/{} has it: {}", self.names.cluster, why()));
        let mut faults = BTreeSet::new();
        for (sight, refused) in answers {
            let failed = sight
                .known
                .states
                .iter()
                .flatten()
                .filter(|(key, own)| key.0 != Section::Targets && own.state == Phase::Failed);
            faults.extend(
                failed
                    .map(|((section, key), own)| format!("{section} {key}: {}", own.failed_reason))
                    .chain(refused.iter().cloned()),
            );
        }
        let report = |(name, resolved): (&String, &Resolved)| {
            let stem = self.names.key(name) + "/";
            let is_own = |why: &&String| {
                let key = why.split_once(": ").and_then(|(head, _)| head.split_once(' '));
                key.is_some_and(|(section, key)| {
                    let is_near = |key: &str| key.starts_with(&stem);
                    match section {
                        "targets" => self
                            .plan
                            .targets
                            .get(key)
                            .and_then(|own| own["subscriptions"].as_array())
                            .is_some_and(|all| all.iter().filter_map(Value::as_str).any(is_near)),
                        _ => is_near(key) || resolved.policies.iter().any(|own| own == key),
                    }
                })
            };
            let faults = faults.iter().filter(is_own).cloned().collect();
            let mut report =
                Report { resolved: resolved.clone(), faults, waits: waits.clone(), silence: None };
            match self.silence(resolved, &stem).filter(|_| waits.is_none()) {
                Some(Ok(starting)) => report.waits = Some(starting),
                Some(Err(why)) => report.silence = Some(why),
                None => {}
            }
            (name.clone(), report)
        };
        Some(self.plan.pipelines.iter().map(report).collect())
    }

    pub fn targets(&self) -> Entries<'a> {
        let entry = |key: &str, sight: &Sight| {
            let (pod, filled) = (sight.name.clone(), |text: &String| {
                Some(text.clone()).filter(|own| !own.is_empty())
            });
            if let Some(why) =
                sight.trouble.as_ref().filter(|_| sight.known.contact != Contact::Made)
            {
                return Some(ClusterState {
                    failed_reason: Some(format!("Pod/{pod}: {why}")),
                    pod,
                    ..ClusterState::default()
                });
            }
            let Some(own) = sight.known.states.as_ref()?.get(&(Section::Targets, key.into()))
            else {
                return Some(ClusterState {
                    failed_reason: Some(format!("Pod/{pod}: {}", sight.trouble.as_ref()?)),
                    pod,
                    ..ClusterState::default()
                });
            };
            let subscriptions = own
                .subscriptions
                .iter()
                .map(|(name, own)| (name.clone(), own.to_string()))
                .collect();
            Some(ClusterState {
                pod,
                state: Some(own.state.to_string()),
                connection_state: filled(&own.connection_state),
                failed_reason: filled(&own.failed_reason),
                subscriptions,
                last_updated: None,
            })
        };
        let pods = self
            .step
            .holders
            .iter()
            .zip(&self.step.owners)
            .map(|(holder, owner)| holder.or(*owner));
        self.claims
            .iter()
            .zip(pods)
            .filter_map(|((key, _), pod)| Some((*key, entry(key, &self.sights[pod?]))))
            .collect()
    }
}

/// Writes one Cluster's entry in each Target, from which pod has it now. So no late word from an
/// earlier pod can take that away.
#[derive(Default)]
pub(super) struct Recorder {
    /// The version of each that was written over, which the watch may still show.
    replaced: HashMap<String, Option<String>>,
}

/// A merge patch from `old` to `new`.
fn patch(old: &Value, mut new: Value) -> Value {
    if let (Some(old), Some(fields)) = (old.as_object(), new.as_object_mut()) {
        for (key, own) in old {
            let field = fields.entry(key).or_insert(Value::Null);
            *field = patch(own, field.take());
        }
    }
    new
}

impl Recorder {
    /// Whether all is written.
    pub async fn record(
        &mut self,
        api: &Arc<Cluster>,
        observer: &Observer,
        names: &Names<'_>,
        targets: &[Arc<Object>],
        mut entries: Entries<'_>,
    ) -> Result<bool, ClusterError> {
        let clusters = observer.list(api, &gnmic::CLUSTER, names.namespace, "").await?;
        let (mut writes, mut replaced) = (Vec::new(), HashMap::new());
        for target in targets {
            let version = &target.metadata.resource_version;
            if self.replaced.get(target.uid()) == Some(version) {
                replaced.insert(target.uid().to_owned(), version.clone());
                continue;
            }
            let before = target.status().unwrap_or_else(|_| TargetStatus::default());
            let mut states = before.cluster_states.clone();
            states.retain(|name, _| clusters.iter().any(|own| own.name() == name));
            match entries.remove(names.key(target.name()).as_str()) {
                None => drop(states.remove(names.cluster)),
                Some(Some(new))
                    if states.get(names.cluster).is_none_or(|old| {
                        new != ClusterState { last_updated: None, ..old.clone() }
                    }) =>
                {
                    states.insert(
                        names.cluster.into(),
                        ClusterState {
                            last_updated: Timestamp::from_second(Timestamp::now().as_second()).ok(),
                            ..new
                        },
                    );
                }
                Some(_) => {}
            }
            let summary = (!states.is_empty()).then(|| {
                if states.values().all(ClusterState::is_ready) { "READY" } else { "DEGRADED" }
                    .into()
            });
            let status = TargetStatus {
                clusters: states.len() as i32,
                connection_state: summary,
                cluster_states: states,
            };
            if status != before {
                writes.push((target.clone(), json!({"metadata": {"resourceVersion": version}, "status": patch(&target.body["status"], json!(status))})));
            }
        }
        let mut is_done = writes.len() <= WRITES_IN_A_PASS && replaced.is_empty();
        writes.truncate(WRITES_IN_A_PASS);
        let write = |(target, patch): (Arc<Object>, Value)| {
            let api = api.clone();
            async move { (api.merge_status(&target.reference(), &patch).await, target) }
        };
        let outcomes: Vec<_> = stream::iter(writes.into_iter().map(write).collect::<Vec<_>>())
            .buffer_unordered(16)
            .collect()
            .await;
        for (outcome, target) in outcomes {
            match outcome {
                Ok(_) => drop(
                    replaced
                        .insert(target.uid().to_owned(), target.metadata.resource_version.clone()),
                ),
                Err(error) if error.is_not_found() => {}
                Err(error) => {
                    is_done = false;
                    if !error.is_conflict() {
                        tracing::warn!(target = %target.reference(), %error, "cannot write its status");
                    }
                }
            }
        }
        self.replaced = replaced;
        Ok(is_done)
    }
}
