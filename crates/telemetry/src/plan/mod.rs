//! From a Cluster's Pipelines to one configuration. What is missing or wrong is left out and named,
//! and takes with it only what uses it.

mod entries;
mod outputs;
mod shelf;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use farside_api::gnmic::rest::{Config, Entries, PROCESSORS_KEY, TargetConfig, mask};
use farside_api::gnmic::{self, *};
use farside_api::{LabelSelector, Object};
use farside_cluster::{ClusterError, Objects};
use serde::Serialize;
use serde_json::{Value, json};

use self::outputs::Exporter;
use self::shelf::Shelf;
pub(crate) use self::shelf::spec_of;
use crate::handover::{Seat, step};
use crate::names::Names;

/// No Processor can have this name.
const LABELS: &str = "_labels";

/// What became of one Pipeline.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Resolved {
    pub uid: String,
    pub generation: i64,
    /// With only its counts.
    pub status: PipelineStatus,
    pub problems: Vec<String>,
    pub lacks_tunnel: bool,
    pub policies: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Plan {
    /// What every pod gets.
    pub shared: Config,
    pub targets: Entries,
    pub pipelines: BTreeMap<String, Resolved>,
    pub services: Vec<Value>,
}

struct Planner<'a, O> {
    objects: &'a O,
    names: &'a Names<'a>,
    cluster: &'a ClusterSpec,
    shelf: Shelf,
    /// By name, with their credentials.
    profiles: BTreeMap<String, Result<TargetConfig, String>>,
    targets: BTreeMap<String, TargetConfig>,
    policies: BTreeMap<String, (TunnelMatch, TargetConfig)>,
    exporters: BTreeMap<String, Exporter>,
    /// Those that outputs have asked for.
    ports: BTreeMap<i32, String>,
    plan: Plan,
}

/// One Pipeline, as it is read.
struct Draft<'a> {
    name: &'a str,
    /// What its entries' keys start with.
    stem: String,
    problems: Vec<String>,
}

impl Draft<'_> {
    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.stem)
    }

    fn keep<T>(&mut self, object: &Object, read: Result<T, String>) -> Option<T> {
        read.map_err(|why| self.problems.push(format!("{}/{}: {why}", object.kind, object.name())))
            .ok()
    }
}

impl Plan {
    pub async fn new(
        objects: &impl Objects,
        names: &Names<'_>,
        cluster: &ClusterSpec,
    ) -> Result<Self, ClusterError> {
        let shelf = Shelf::read(objects, names.namespace).await?;
        let is_own = |own: &&Arc<Object>| {
            own.text("/spec/clusterRef") == Some(names.cluster)
                && own.at("/spec/enabled").is_some_and(|own| *own != false)
        };
        let pipelines: Vec<_> = shelf.all(&PIPELINE).filter(is_own).cloned().collect();
        let mut planner = Planner {
            objects,
            names,
            cluster,
            shelf,
            profiles: BTreeMap::new(),
            targets: BTreeMap::new(),
            policies: BTreeMap::new(),
            exporters: BTreeMap::new(),
            ports: BTreeMap::new(),
            plan: Self::default(),
        };
        for pipeline in pipelines {
            let mut draft = Draft {
                name: pipeline.name(),
                stem: names.key(pipeline.name()),
                problems: Vec::new(),
            };
            let mut resolved = Resolved {
                uid: pipeline.uid().into(),
                generation: pipeline.generation(),
                ..Resolved::default()
            };
            if let Some(spec) = draft.keep(&pipeline, spec_of(&pipeline)) {
                planner.add(&mut draft, &spec, &mut resolved).await?;
            }
            let mut seen = BTreeSet::new();
            resolved.problems =
                draft.problems.into_iter().filter(|own| seen.insert(own.clone())).collect();
            planner.plan.pipelines.insert(pipeline.name().into(), resolved);
        }
        planner.expose();
        let Planner { mut plan, targets, policies, .. } = planner;
        plan.targets = targets.into_iter().map(|(key, own)| (key, json!(own))).collect();
        let policy = |(key, (TunnelMatch { type_, id }, config))| {
            (key, json!({"type": type_, "id": id, "config": config}))
        };
        plan.shared.tunnel_target_matches = policies.into_iter().map(policy).collect();
        Ok(plan)
    }

    /// Each target, with the pod that its status names.
    pub fn claims(&self, names: &Names, objects: &[Arc<Object>]) -> Vec<(&str, Option<usize>)> {
        let recorded = |own: &Arc<Object>| {
            Some((
                names.key(own.name()),
                names
                    .ordinal(own.body["status"]["clusterStates"][names.cluster]["pod"].as_str()?)?,
            ))
        };
        let recorded: BTreeMap<_, _> = objects.iter().filter_map(recorded).collect();
        self.targets.keys().map(|key| (key.as_str(), recorded.get(key).copied())).collect()
    }

    pub fn body<'a>(&self, keys: impl Iterator<Item = &'a str>) -> Config {
        Config {
            targets: keys.map(|key| (key.into(), self.targets[key].clone())).collect(),
            ..self.shared.clone()
        }
    }
}

impl<O: Objects> Planner<'_, O> {
    /// Their keys in order, and their entries. With one missing there are none, as events would be
    /// written that it should have changed or dropped.
    fn processors(
        &self,
        draft: &mut Draft,
        refs: &[String],
        selectors: &[LabelSelector],
    ) -> Option<(Vec<String>, Entries)> {
        let (before, mut all) = (draft.problems.len(), Entries::new());
        for own in self.shelf.pick(&PROCESSOR, refs, selectors, &mut draft.problems) {
            let entry = spec_of(&own).and_then(|spec: ProcessorSpec| {
                Ok(json!({spec.type_: entries::keys_of(&spec.config)?}))
            });
            all.extend(draft.keep(&own, entry).map(|entry| (draft.key(own.name()), entry)));
        }
        let mut keys: Vec<_> = refs.iter().map(|name| draft.key(name)).collect();
        keys.extend(all.keys().filter(|key| !keys.contains(key)).cloned().collect::<Vec<_>>());
        (draft.problems.len() == before).then_some((keys, all))
    }

    async fn add(
        &mut self,
        draft: &mut Draft<'_>,
        spec: &PipelineSpec,
        resolved: &mut Resolved,
    ) -> Result<(), ClusterError> {
        let policies = self.shelf.pick(
            &TUNNEL_TARGET_POLICY,
            &spec.tunnel_target_policy_refs,
            &spec.tunnel_target_policy_selectors,
            &mut draft.problems,
        );
        if !policies.is_empty() && self.cluster.grpc_tunnel.is_none() {
            resolved.lacks_tunnel = true;
            draft.problems.push(format!(
                "Cluster/{} has no spec.grpcTunnel, which its TunnelTargetPolicies need",
                self.names.cluster
            ));
            return Ok(());
        }
        let mut targets = Vec::new();
        for own in
            self.shelf.pick(&TARGET, &spec.target_refs, &spec.target_selectors, &mut draft.problems)
        {
            let Some(TargetSpec { address, profile }) = draft.keep(&own, spec_of(&own)) else {
                continue;
            };
            let config = self.profile(&profile).await?.map(|usual| TargetConfig {
                name: self.names.key(own.name()),
                address,
                ..usual
            });
            targets.extend(draft.keep(&own, config));
        }
        let mut matches = Vec::new();
        for own in policies {
            let Some(TunnelTargetPolicySpec { profile, match_ }) = draft.keep(&own, spec_of(&own))
            else {
                continue;
            };
            let config = self.profile(&profile).await?;
            matches.extend(
                draft.keep(&own, config).map(|config| {
                    (self.names.key(own.name()), (match_.unwrap_or_default(), config))
                }),
            );
        }
        let mut subscriptions = BTreeMap::new();
        for own in self.shelf.pick(
            &SUBSCRIPTION,
            &spec.subscription_refs,
            &spec.subscription_selectors,
            &mut draft.problems,
        ) {
            let config = entries::subscription(&self.shelf, &own, &draft.key(own.name()));
            subscriptions
                .extend(draft.keep(&own, config).map(|config| (config.name.clone(), config)));
        }
        let mut inputs = BTreeMap::new();
        for own in self.shelf.pick(
            &INPUT,
            &spec.inputs.input_refs,
            &spec.inputs.input_selectors,
            &mut draft.problems,
        ) {
            let entry = spec_of(&own)
                .and_then(|spec: InputSpec| entries::typed(&spec.config, json!(spec.type_)));
            inputs.extend(draft.keep(&own, entry).map(|entry| (draft.key(own.name()), entry)));
        }
        let of_inputs =
            self.processors(draft, &spec.inputs.processor_refs, &spec.inputs.processor_selectors);
        let of_outputs =
            self.processors(draft, &spec.outputs.processor_refs, &spec.outputs.processor_selectors);
        let outputs = self.outputs(draft, &spec.outputs, of_outputs.is_some()).await?;

        // To gnmic, a subscription with no outputs has them all, as a target with no subscriptions has.
        let Some((mut order, mut processors)) = of_outputs.filter(|_| !outputs.is_empty()) else {
            draft.problems.push("it has no output to write to, so it collects nothing".into());
            return Ok(());
        };
        if subscriptions.is_empty() && !(targets.is_empty() && matches.is_empty()) {
            draft.problems.push("it has no subscription, so its targets are not collected".into());
            (targets, matches) = (Vec::new(), Vec::new());
        }
        if !spec.labels.is_empty() {
            order.insert(0, draft.key(LABELS));
            processors.insert(
                draft.key(LABELS),
                json!({"event-add-tag": {"condition": "true", "add": spec.labels}}),
            );
        }
        let (shared, output_keys) =
            (&mut self.plan.shared, Vec::from_iter(outputs.keys().cloned()));
        let with = |(key, mut entry): (String, Value), order: &[String]| {
            if !order.is_empty() {
                entry[PROCESSORS_KEY] = json!(order);
            }
            (key, entry)
        };
        let status = &mut resolved.status;
        if let Some((order, processors)) = of_inputs.filter(|_| !inputs.is_empty()) {
            status.inputs_count = inputs.len() as i32;
            inputs.values_mut().for_each(|entry| entry["outputs"] = json!(output_keys));
            shared.inputs.extend(inputs.into_iter().map(|own| with(own, &order)));
            shared.processors.extend(processors);
        }
        [
            status.targets_count,
            status.tunnel_target_policies_count,
            status.subscriptions_count,
            status.outputs_count,
        ] = [targets.len(), matches.len(), subscriptions.len(), outputs.len()]
            .map(|count| count as i32);
        shared.outputs.extend(outputs.into_iter().map(|own| with(own, &order)));
        shared.processors.extend(processors);
        let subscribe = |own: &mut TargetConfig| {
            own.subscriptions.extend(subscriptions.keys().cloned());
            own.subscriptions.sort();
        };
        targets
            .into_iter()
            .for_each(|own| subscribe(self.targets.entry(own.name.clone()).or_insert(own)));
        for (key, own) in matches {
            resolved.policies.push(key.clone());
            subscribe(&mut self.policies.entry(key).or_insert(own).1);
        }
        let wired = |(key, own)| {
            (key, json!(gnmic::rest::SubscriptionConfig { outputs: output_keys.clone(), ..own }))
        };
        shared.subscriptions.extend(subscriptions.into_iter().map(wired));
        Ok(())
    }
}

/// What a Cluster's pods would be given once all were up, with its credentials masked.
#[derive(Serialize)]
pub struct Preview {
    pub name: String,
    pub pods: Vec<Value>,
    pub unassigned: Vec<String>,
    pub problems: Vec<String>,
}

pub async fn preview(
    objects: &impl Objects,
    cluster: &Object,
    domain: &str,
) -> Result<Preview, String> {
    let (names, spec) = (Names::of(cluster, domain), crate::cluster::spec_of(cluster)?);
    let read = async {
        Ok((
            Plan::new(objects, &names, &spec).await?,
            objects.list(&TARGET, names.namespace, "").await?,
        ))
    };
    let (plan, targets) = read.await.map_err(|error: ClusterError| error.to_string())?;
    let claims = plan.claims(&names, &targets);
    let step = step(
        &claims,
        &vec![Seat::default(); spec.replicas()],
        spec.replicas(),
        spec.pod_capacity(),
    );
    let mut pods: Vec<_> = step
        .orders
        .iter()
        .map(|order| json!(plan.body(order.iter().map(|at| claims[*at].0))))
        .collect();
    pods.iter_mut().for_each(mask);
    Ok(Preview {
        name: cluster.name().into(),
        pods,
        unassigned: claims
            .iter()
            .zip(step.owners)
            .filter(|(_, owner)| owner.is_none())
            .map(|(own, _)| own.0.into())
            .collect(),
        problems: plan
            .pipelines
            .iter()
            .flat_map(|(name, own)| {
                own.problems.iter().map(move |why| format!("Pipeline/{name}: {why}"))
            })
            .collect(),
    })
}
