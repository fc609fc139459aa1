//! From a Cluster's Pipelines to one configuration. What is missing or wrong is left out and named,
//! and takes with it only what uses it.

mod entries;
mod index;
mod outputs;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use farside_api::gnmic::rest::{Config, Entries, PROCESSORS_KEY, TargetConfig, mask_secrets};
use farside_api::gnmic::*;
use farside_api::{LabelSelector, Object, Result};
use farside_cluster::{ClusterError, ObjectReader};
use k8s_openapi::api::core::v1::Service;
use serde::Serialize;
use serde_json::{Value, json};

use self::index::ResourceIndex;
use self::outputs::PrometheusOutput;
use crate::decode::{PipelineSpecView, TargetStatusView, cluster_spec, strict_spec};
use crate::handover::{PlannedTarget, PodState, assign_targets};
use crate::names::ClusterNames;

/// No Processor can have this name.
const LABELS_PROCESSOR: &str = "_labels";

/// What became of one Pipeline.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct ResolvedPipeline {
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
    pub pipelines: BTreeMap<String, ResolvedPipeline>,
    pub services: Vec<Service>,
    /// The keys of each target's subscriptions.
    subscriptions: BTreeMap<String, Vec<String>>,
}

struct Planner<'a, O> {
    objects: &'a O,
    names: &'a ClusterNames<'a>,
    cluster: &'a ClusterSpec,
    index: ResourceIndex,
    /// By name, with their credentials.
    profiles: BTreeMap<String, Result<TargetConfig>>,
    targets: BTreeMap<String, TargetConfig>,
    policies: BTreeMap<String, (TunnelMatch, TargetConfig)>,
    prometheus_outputs: BTreeMap<String, PrometheusOutput>,
    /// Those that outputs have asked for.
    ports: BTreeMap<i32, String>,
    plan: Plan,
}

/// One Pipeline, as it is read.
struct PipelineScope<'a> {
    name: &'a str,
    /// What its entries' keys start with.
    prefix: String,
    problems: Vec<String>,
}

impl PipelineScope<'_> {
    fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix)
    }

    fn or_report<T>(&mut self, object: &Object, result: Result<T>) -> Option<T> {
        let name = format_args!("{}/{}", object.kind, object.name());
        result.map_err(|error| self.problems.push(format!("{name}: {error}"))).ok()
    }
}

impl Plan {
    pub async fn new(
        objects: &impl ObjectReader,
        names: &ClusterNames<'_>,
        cluster: &ClusterSpec,
    ) -> Result<Self, ClusterError> {
        let index = ResourceIndex::read(objects, names.namespace).await?;
        let is_enabled_here = |pipeline: &&Arc<Object>| {
            let spec: PipelineSpecView = pipeline.spec_view();
            spec.cluster_ref == names.cluster && spec.is_enabled()
        };
        let pipelines: Vec<_> = index.all(&PIPELINE).filter(is_enabled_here).cloned().collect();
        let mut planner = Planner {
            objects,
            names,
            cluster,
            index,
            profiles: BTreeMap::new(),
            targets: BTreeMap::new(),
            policies: BTreeMap::new(),
            prometheus_outputs: BTreeMap::new(),
            ports: BTreeMap::new(),
            plan: Self::default(),
        };
        for pipeline in pipelines {
            let name = pipeline.name();
            let mut scope = PipelineScope { name, prefix: names.key(name), problems: Vec::new() };
            let uid = pipeline.uid().into();
            let generation = pipeline.generation();
            let mut resolved = ResolvedPipeline { uid, generation, ..Default::default() };
            if let Some(spec) = scope.or_report(&pipeline, strict_spec(&pipeline)) {
                planner.add_pipeline(&mut scope, &spec, &mut resolved).await?;
            }
            let mut seen = BTreeSet::new();
            scope.problems.retain(|problem| seen.insert(problem.clone()));
            resolved.problems = scope.problems;
            planner.plan.pipelines.insert(name.into(), resolved);
        }
        planner.expose_prometheus_outputs();
        let Planner { mut plan, targets, policies, .. } = planner;
        for (key, target) in targets {
            plan.targets.insert(key.clone(), json!(target));
            plan.subscriptions.insert(key, target.subscriptions);
        }
        let policy = |(key, (TunnelMatch { type_, id }, config))| {
            (key, json!({"type": type_, "id": id, "config": config}))
        };
        plan.shared.tunnel_target_matches = policies.into_iter().map(policy).collect();
        Ok(plan)
    }

    /// Each target, with the pod that its status names.
    pub fn planned_targets(
        &self,
        names: &ClusterNames,
        objects: &[Arc<Object>],
    ) -> Vec<PlannedTarget<'_>> {
        let recorded = |target: &Arc<Object>| {
            let mut states = target.status_view::<TargetStatusView>().cluster_states;
            Some((names.key(target.name()), names.ordinal(&states.remove(names.cluster)??.pod)?))
        };
        let recorded: BTreeMap<_, _> = objects.iter().filter_map(recorded).collect();
        let keys = self.targets.keys();
        keys.map(|key| PlannedTarget { key, recorded_pod: recorded.get(key).copied() }).collect()
    }

    /// Whether a target has a subscription of the Pipeline whose keys start with `prefix`.
    pub fn is_subscribed(&self, target: &str, prefix: &str) -> bool {
        self.subscriptions.get(target).into_iter().flatten().any(|key| key.starts_with(prefix))
    }

    /// The configuration of a pod that collects the targets with these keys.
    pub fn pod_config<'a>(&self, keys: impl Iterator<Item = &'a str>) -> Config {
        let targets = keys.map(|key| (key.into(), self.targets[key].clone())).collect();
        Config { targets, ..self.shared.clone() }
    }
}

impl<O: ObjectReader> Planner<'_, O> {
    /// Their keys in order, and their entries. With one missing there are none, as events would be
    /// written that it should have changed or dropped.
    fn processors(
        &self,
        scope: &mut PipelineScope,
        refs: &[String],
        selectors: &[LabelSelector],
    ) -> Option<(Vec<String>, Entries)> {
        let before = scope.problems.len();
        let mut by_key = Entries::new();
        for processor in self.index.select(&PROCESSOR, refs, selectors, &mut scope.problems) {
            let entry = strict_spec(&processor).and_then(|spec: ProcessorSpec| {
                Ok(json!({spec.type_: entries::config_map(&spec.config)?}))
            });
            let key = scope.key(processor.name());
            by_key.extend(scope.or_report(&processor, entry).map(|entry| (key, entry)));
        }
        let mut keys: Vec<_> = refs.iter().map(|name| scope.key(name)).collect();
        keys.extend(by_key.keys().filter(|key| !keys.contains(key)).cloned().collect::<Vec<_>>());
        (scope.problems.len() == before).then_some((keys, by_key))
    }

    async fn add_pipeline(
        &mut self,
        scope: &mut PipelineScope<'_>,
        spec: &PipelineSpec,
        resolved: &mut ResolvedPipeline,
    ) -> Result<(), ClusterError> {
        let refs = &spec.tunnel_target_policy_refs;
        let selectors = &spec.tunnel_target_policy_selectors;
        let policies =
            self.index.select(&TUNNEL_TARGET_POLICY, refs, selectors, &mut scope.problems);
        if !policies.is_empty() && self.cluster.grpc_tunnel.is_none() {
            resolved.lacks_tunnel = true;
            let cluster = self.names.cluster;
            scope.problems.push(format!(
                "Cluster/{cluster} has no spec.grpcTunnel, which its TunnelTargetPolicies need"
            ));
            return Ok(());
        }
        let mut targets = Vec::new();
        let PipelineSpec { target_refs: refs, target_selectors: selectors, .. } = spec;
        for target in self.index.select(&TARGET, refs, selectors, &mut scope.problems) {
            let parsed = scope.or_report(&target, strict_spec(&target));
            let Some(TargetSpec { address, profile }) = parsed else { continue };
            let name = self.names.key(target.name());
            let config = scope.or_report(&target, self.profile(&profile).await?);
            targets.extend(config.map(|config| TargetConfig { name, address, ..config }));
        }
        let mut matches = Vec::new();
        for policy in policies {
            let parsed = scope.or_report(&policy, strict_spec(&policy));
            let Some(TunnelTargetPolicySpec { profile, match_ }) = parsed else { continue };
            if let Some(config) = scope.or_report(&policy, self.profile(&profile).await?) {
                matches.push((self.names.key(policy.name()), (match_.unwrap_or_default(), config)));
            }
        }
        let mut subscriptions = BTreeMap::new();
        let PipelineSpec { subscription_refs: refs, subscription_selectors: selectors, .. } = spec;
        for object in self.index.select(&SUBSCRIPTION, refs, selectors, &mut scope.problems) {
            let key = scope.key(object.name());
            let config = entries::subscription(&self.index, &object, &key);
            subscriptions.extend(scope.or_report(&object, config).map(|config| (key, config)));
        }
        let mut inputs = BTreeMap::new();
        let InputSelector { input_refs, input_selectors, processor_refs, processor_selectors } =
            &spec.inputs;
        for input in self.index.select(&INPUT, input_refs, input_selectors, &mut scope.problems) {
            let entry = strict_spec(&input)
                .and_then(|spec: InputSpec| entries::with_type(&spec.config, json!(spec.type_)));
            let key = scope.key(input.name());
            inputs.extend(scope.or_report(&input, entry).map(|entry| (key, entry)));
        }
        let input_chain = self.processors(scope, processor_refs, processor_selectors);
        let OutputSelector { processor_refs, processor_selectors, .. } = &spec.outputs;
        let output_chain = self.processors(scope, processor_refs, processor_selectors);
        let outputs = self.outputs(scope, &spec.outputs, output_chain.is_some()).await?;

        // To gnmic, a subscription with no outputs has them all, as a target with no subscriptions has.
        let Some((mut chain, mut processors)) = output_chain.filter(|_| !outputs.is_empty()) else {
            scope.problems.push("it has no output to write to, so it collects nothing".into());
            return Ok(());
        };
        if subscriptions.is_empty() && !(targets.is_empty() && matches.is_empty()) {
            scope.problems.push("it has no subscription, so its targets are not collected".into());
            targets.clear();
            matches.clear();
        }
        if !spec.labels.is_empty() {
            chain.insert(0, scope.key(LABELS_PROCESSOR));
            let add_tag = json!({"event-add-tag": {"condition": "true", "add": spec.labels}});
            processors.insert(scope.key(LABELS_PROCESSOR), add_tag);
        }
        let shared = &mut self.plan.shared;
        let output_keys = Vec::from_iter(outputs.keys().cloned());
        let with_processors = |(key, mut entry): (String, Value), chain: &[String]| {
            if !chain.is_empty() {
                entry[PROCESSORS_KEY] = json!(chain);
            }
            (key, entry)
        };
        let status = &mut resolved.status;
        if let Some((chain, processors)) = input_chain.filter(|_| !inputs.is_empty()) {
            status.inputs_count = inputs.len() as i32;
            inputs.values_mut().for_each(|entry| entry["outputs"] = json!(output_keys));
            shared.inputs.extend(inputs.into_iter().map(|input| with_processors(input, &chain)));
            shared.processors.extend(processors);
        }
        status.targets_count = targets.len() as i32;
        status.tunnel_target_policies_count = matches.len() as i32;
        status.subscriptions_count = subscriptions.len() as i32;
        status.outputs_count = outputs.len() as i32;
        shared.outputs.extend(outputs.into_iter().map(|output| with_processors(output, &chain)));
        shared.processors.extend(processors);
        let subscribe = |target_config: &mut TargetConfig| {
            target_config.subscriptions.extend(subscriptions.keys().cloned());
            target_config.subscriptions.sort();
        };
        for target in targets {
            subscribe(self.targets.entry(target.name.clone()).or_insert(target));
        }
        for (key, target_config) in matches {
            resolved.policies.push(key.clone());
            subscribe(&mut self.policies.entry(key).or_insert(target_config).1);
        }
        for (key, mut subscription) in subscriptions {
            subscription.outputs = output_keys.clone();
            shared.subscriptions.insert(key, json!(subscription));
        }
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
    /// One configuration with every target and its credentials, unless the image is gnmic's.
    #[serde(skip)]
    pub builtin_config: Option<Config>,
}

pub async fn preview(
    objects: &impl ObjectReader,
    cluster: &Object,
    domain: &str,
) -> Result<Preview> {
    let names = ClusterNames::new(cluster, domain);
    let spec = cluster_spec(cluster)?;
    let plan = Plan::new(objects, &names, &spec).await?;
    let targets = plan.planned_targets(&names, &objects.list(&TARGET, names.namespace, "").await?);
    let states = vec![PodState::default(); spec.replicas()];
    let assignment = assign_targets(&targets, &states, spec.replicas(), spec.pod_capacity());
    let config = |indexes: &Vec<usize>| {
        json!(plan.pod_config(indexes.iter().map(|index| targets[*index].key)))
    };
    let mut pods: Vec<_> = assignment.pod_targets.iter().map(config).collect();
    pods.iter_mut().for_each(mask_secrets);
    let unassigned = targets.iter().zip(assignment.desired).filter(|(_, pod)| pod.is_none());
    let unassigned = unassigned.map(|(target, _)| target.key.into()).collect();
    let problems = plan.pipelines.iter().flat_map(|(name, pipeline)| {
        pipeline.problems.iter().map(move |problem| format!("Pipeline/{name}: {problem}"))
    });
    let is_gnmic = spec.image.rsplit('/').next().is_some_and(|name| name.starts_with("gnmic"));
    let builtin_config =
        (!is_gnmic).then(|| plan.pod_config(targets.iter().map(|target| target.key)));
    Ok(Preview {
        name: cluster.name().into(),
        pods,
        unassigned,
        problems: problems.collect(),
        builtin_config,
    })
}
