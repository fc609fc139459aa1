//! Runs an instance's checks on a snapshot, and turns the results into conditions.

use std::collections::BTreeMap;
use std::fmt;

use farside_api::ConditionStatus::{False, True};
use farside_api::product::DiscoveryReason::*;
use farside_api::product::{CheckScope, ComponentSpec, DiscoverySpec, Outcome, Severity};
use farside_api::{Condition, Result, abbreviated_list, transient};
use serde::Serialize;
use serde_json::{Value, json};

use super::probes::{CheckResult, ProbeContext};
use super::{DiscoverySnapshot, NodeFacts};
use crate::ResolvedInstance;
use crate::product::{CustomCheck, ResolvedCheck, Rule};

const SUMMARY: &str = "EnvDiscoverySummary";

/// One check's outcome, at one node or for the cluster.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Finding {
    pub check: String,
    pub node: Option<String>,
    pub outcome: Outcome,
    pub message: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let location = self.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        write!(f, "{} {}{location}: {}", self.outcome, self.check, self.message)
    }
}

fn run_custom(check: &CustomCheck, variables: &Value) -> Result<CheckResult> {
    let passed = check.expression.evaluate_bool(variables)?;
    let found = check.found.as_ref().map(|found| found.evaluate(variables)).transpose()?;
    let found = found.unwrap_or(json!(if passed { "it so" } else { "otherwise" }));
    let found = found.as_str().map_or(found.to_string(), String::from);
    Ok(CheckResult::new(passed, String::from_iter(found.chars().take(200)), &check.needs, ""))
}

impl ResolvedCheck {
    /// The error says why it could not run.
    fn result(&self, node: Option<&String>, result: Result<CheckResult>) -> Finding {
        let failure = if self.severity == Severity::Fail { Outcome::Fail } else { Outcome::Warn };
        let (outcome, message) = match result {
            Err(error) => (failure, format!("it could not run: {error}")),
            Ok(CheckResult { passed: true, found, .. }) => {
                (Outcome::Pass, format!("found {found}"))
            }
            Ok(CheckResult { found, needs, remedy, .. }) => {
                let remedy = self.remedy.as_ref().unwrap_or(&remedy);
                (failure, format!("found {found}; needs {needs}; {remedy}"))
            }
        };
        Finding { check: self.name.clone(), node: node.cloned(), outcome, message }
    }

    fn skipped(&self, reason: &str) -> Vec<Finding> {
        let check = self.name.clone();
        vec![Finding { check, node: None, outcome: Outcome::Skip, message: reason.into() }]
    }
}

impl ResolvedInstance<'_> {
    pub fn evaluate_checks(
        &self,
        snapshot: &DiscoverySnapshot,
        components: &[ComponentSpec],
    ) -> Vec<Finding> {
        let data_plane = components.iter().filter(|component| component.data_plane);
        let context = ProbeContext {
            snapshot,
            namespace: self.namespace,
            dpu_taint: self.product.spec.dpu.taint(),
            data_plane_values: data_plane.map(|component| json!(component.values)).collect(),
        };
        let mut variables = self.variables.clone();
        variables["facts"] = snapshot.facts();
        let run = |check| self.run_check(check, &context, &mut variables);
        self.checks.iter().flat_map(run).collect()
    }

    fn run_check(
        &self,
        check: &ResolvedCheck,
        context: &ProbeContext,
        variables: &mut Value,
    ) -> Vec<Finding> {
        if self.spec.discovery.skip.contains(&check.name) {
            return check.skipped("spec.discovery.skip names it");
        }
        let Some(rule) = &check.rule else {
            return check.skipped("it does not apply to this instance");
        };
        let nodes = &context.snapshot.nodes;
        let cluster = context.snapshot.cluster.fresh();
        let is_dpu = |node: &NodeFacts| self.spec.dpu != Some(false) && node.is_dpu();
        let has_dpus = nodes.values().any(is_dpu);
        let is_in_scope = |node: &NodeFacts| match check.scope {
            CheckScope::DataPlane => is_dpu(node) || !has_dpus,
            CheckScope::Dpus => is_dpu(node),
            CheckScope::Hosts => !is_dpu(node),
            CheckScope::Nodes | CheckScope::Cluster => true,
        };
        let result = match (rule, check.scope) {
            (_, CheckScope::Dpus) if self.spec.dpu == Some(false) => {
                return check.skipped("spec.dpu is false");
            }
            (Rule::Probe(args), CheckScope::Cluster) => {
                cluster.map(|facts| context.probe_cluster(args, facts))
            }
            // It may count nodes, so it needs them all.
            (Rule::Custom(custom), CheckScope::Cluster) => cluster.and_then(|_| {
                for (name, node) in nodes {
                    node.host.fresh().map_err(|error| error.context(name))?;
                }
                run_custom(custom, variables)
            }),
            _ if nodes.is_empty() => cluster.and(Err(transient!("the cluster has no node"))),
            (_, scope) if !nodes.values().any(is_in_scope) => {
                let needs =
                    if scope == CheckScope::Dpus { "a DPU node" } else { "a node that is no DPU" };
                Ok(CheckResult::new(false, "none", needs, "add one, or say otherwise in spec.dpu"))
            }
            _ => {
                let run_on_node = |(name, node): (&String, &NodeFacts)| {
                    let result = node.host.fresh().and_then(|host| match rule {
                        Rule::Probe(args) => Ok(context.probe_node(args, node, host)),
                        Rule::Custom(custom) => {
                            variables["node"] = node.to_variable(name);
                            cluster.clone().and_then(|_| run_custom(custom, variables))
                        }
                    });
                    check.result(Some(name), result)
                };
                // A node that has never been read may be a DPU or a host.
                let may_apply = |node: &NodeFacts| is_in_scope(node) || node.host.facts.is_none();
                return nodes.iter().filter(|(_, node)| may_apply(node)).map(run_on_node).collect();
            }
        };
        vec![check.result(None, result)]
    }
}

/// The worst outcome of each check.
pub fn worst_outcomes(results: &[Finding]) -> BTreeMap<String, Outcome> {
    let mut all = BTreeMap::new();
    for Finding { check, outcome, .. } in results {
        let worst = all.entry(check.clone()).or_insert(*outcome);
        *worst = (*outcome).max(*worst);
    }
    all
}

/// The worst outcome, the counts, and then each failure once, with all the nodes that have it.
fn summarize(type_: &str, results: &[Finding], mut notes: Vec<String>, is_read: bool) -> Condition {
    let count = |outcome| results.iter().filter(|result| result.outcome == outcome).count();
    let mut failures = BTreeMap::<_, Vec<_>>::new();
    for result in results.iter().filter(|result| result.outcome > Outcome::Pass) {
        let key = (result.outcome != Outcome::Fail, &result.check, &result.message);
        failures.entry(key).or_default().push(result);
    }
    for same in failures.values() {
        let nodes: Vec<_> = same.iter().filter_map(|result| result.node.as_ref()).collect();
        let node = (!nodes.is_empty()).then(|| abbreviated_list(&nodes, nodes.len()));
        notes.push(Finding { node, ..same[0].clone() }.to_string());
    }
    let [passed, warned, failed] = [Outcome::Pass, Outcome::Warn, Outcome::Fail].map(count);
    let worst = match (failed, warned) {
        (0, 0) if is_read => Outcome::Pass,
        (0, _) => Outcome::Warn,
        _ => Outcome::Fail,
    };
    notes.insert(0, format!("{worst}: {passed} passed, {warned} warned, {failed} failed"));
    match failed == 0 && is_read {
        true => Condition::new(type_, True, EnvDiscoverySucceeded, notes.join(". ")),
        false => Condition::new(type_, False, EnvDiscoveryFailed, notes.join(". ")),
    }
}

/// The summary condition, and then one for each node. `snapshot` is `None` until the first run ends.
pub(crate) fn conditions(
    settings: &DiscoverySpec,
    snapshot: Option<&DiscoverySnapshot>,
    results: &[Finding],
) -> Vec<Condition> {
    if settings.enabled == Some(false) {
        let message = "spec.discovery.enabled is false, so nothing is checked";
        return vec![Condition::new(SUMMARY, False, EnvDiscoveryDisabled, message)];
    }
    let Some(DiscoverySnapshot { cluster, nodes }) = snapshot else {
        let message = "its first run is under way";
        return vec![Condition::new(SUMMARY, False, EnvDiscoveryRunning, message)];
    };
    let unread = nodes.iter().filter(|(_, node)| node.host.error.is_some());
    let unread: Vec<_> = unread.map(|(name, _)| name).collect();
    let notes = [
        (settings.halt_on_fail == Some(false))
            .then(|| "A FAIL halts nothing, as spec.discovery.haltOnFail is false".into()),
        (!settings.skip.is_empty()).then(|| format!("Switched off: {}", settings.skip.join(", "))),
        cluster.error.as_ref().map(|cause| format!("The cluster could not be read: {cause}")),
        (!unread.is_empty())
            .then(|| format!("Could not be read: {}", abbreviated_list(&unread, unread.len()))),
    ];
    let is_read = unread.is_empty() && cluster.error.is_none();
    let mut all = vec![summarize(SUMMARY, results, notes.into_iter().flatten().collect(), is_read)];
    for (name, NodeFacts { host, .. }) in nodes {
        let on_node = results.iter().filter(|result| result.node.as_ref() == Some(name));
        let notes =
            host.error.iter().map(|cause| format!("It could not be read: {cause}")).collect();
        let type_ = format!("EnvDiscovery-{name}");
        all.push(summarize(&type_, &Vec::from_iter(on_node.cloned()), notes, host.error.is_none()));
    }
    all
}
