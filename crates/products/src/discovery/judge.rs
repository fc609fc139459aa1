//! From a survey to each check's outcome, and from those to conditions.

use std::collections::BTreeMap;
use std::fmt;

use farside_api::product::{ComponentSpec, Discovery, Outcome, Scope, Severity};
use farside_api::{Condition, Truth, some_of};
use serde::Serialize;
use serde_json::{Value, json};

use super::probes::{Ruling, of_cluster, of_node};
use super::{Node, Survey};
use crate::Order;
use crate::recipe::{Demand, Own, Test};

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
        let place = self.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        write!(f, "{} {}{place}: {}", self.outcome, self.check, self.message)
    }
}

fn own_ruling(own: &Own, variables: &Value) -> Result<Ruling, String> {
    let holds = own.holds.holds(variables)?;
    let found = own
        .found
        .as_ref()
        .map_or(Ok(json!(if holds { "it so" } else { "otherwise" })), |found| {
            found.value(variables)
        })?;
    let found = found.as_str().map_or(found.to_string(), String::from).chars().take(200).collect();
    Ok(Ruling { holds, found, needs: own.needs.clone(), remedy: String::new() })
}

impl Demand {
    /// The error says why it could not run.
    fn finding(&self, node: Option<&String>, ruling: Result<Ruling, String>) -> Finding {
        let bad = if self.severity == Severity::Fail { Outcome::Fail } else { Outcome::Warn };
        let (outcome, message) = match ruling {
            Err(why) => (bad, format!("it could not run: {why}")),
            Ok(Ruling { holds: true, found, .. }) => (Outcome::Pass, format!("found {found}")),
            Ok(Ruling { found, needs, remedy, .. }) => (
                bad,
                format!(
                    "found {found}; needs {needs}; {}",
                    self.remedy.as_ref().unwrap_or(&remedy)
                ),
            ),
        };
        Finding { check: self.name.clone(), node: node.cloned(), outcome, message }
    }

    fn skipped(&self, why: &str) -> Vec<Finding> {
        vec![Finding {
            check: self.name.clone(),
            node: None,
            outcome: Outcome::Skip,
            message: why.into(),
        }]
    }
}

impl Order<'_> {
    pub fn judge(&self, survey: &Survey, components: &[ComponentSpec]) -> Vec<Finding> {
        let data_plane: Value =
            components.iter().filter(|own| own.data_plane).map(|own| json!(own.values)).collect();
        let mut variables = self.variables.clone();
        variables["facts"] = survey.facts();
        self.demands
            .iter()
            .flat_map(|demand| self.findings(demand, survey, &data_plane, &mut variables))
            .collect()
    }

    fn findings(
        &self,
        demand: &Demand,
        survey: &Survey,
        data_plane: &Value,
        variables: &mut Value,
    ) -> Vec<Finding> {
        let is_dpu = |node: &Node| self.spec.dpu != Some(false) && node.is_dpu();
        let has_dpus = survey.nodes.values().any(is_dpu);
        let cluster = survey.cluster.fresh().map_err(String::from);
        let is_in = |node: &Node| match demand.scope {
            Scope::DataPlane => is_dpu(node) || !has_dpus,
            Scope::Dpus => is_dpu(node),
            Scope::Hosts => !is_dpu(node),
            Scope::Nodes | Scope::Cluster => true,
        };
        let ruling =
            match (&demand.test, demand.scope) {
                _ if self.spec.discovery.skip.contains(&demand.name) => {
                    return demand.skipped("spec.discovery.skip names it");
                }
                (Test::None, _) => return demand.skipped("it does not apply to this instance"),
                (_, Scope::Dpus) if self.spec.dpu == Some(false) => {
                    return demand.skipped("spec.dpu is false");
                }
                (Test::Probe(probe, terms), Scope::Cluster) => cluster
                    .map(|facts| of_cluster(*probe, terms, facts, (self, survey, data_plane))),
                // It may count nodes, so it needs them all.
                (Test::Own(own), Scope::Cluster) => {
                    let unread = survey.nodes.iter().find_map(|(name, node)| {
                        Some(format!("{name}: {}", node.host.fresh().err()?))
                    });
                    cluster.and_then(|_| unread.map_or_else(|| own_ruling(own, variables), Err))
                }
                _ if survey.nodes.is_empty() => cluster.and(Err("the cluster has no node".into())),
                (_, scope) if !survey.nodes.values().any(is_in) => {
                    let needs =
                        if scope == Scope::Dpus { "a DPU node" } else { "a node that is no DPU" };
                    let remedy = "add one, or say otherwise in spec.dpu".into();
                    Ok(Ruling { holds: false, found: "none".into(), needs: needs.into(), remedy })
                }
                (test, _) => {
                    // One that has never been read may be of either sort.
                    let nodes = survey
                        .nodes
                        .iter()
                        .filter(|(_, node)| is_in(node) || node.host.facts.is_none());
                    let at_node = |(name, node): (&String, &Node)| {
                        let ruling =
                            node.host.fresh().map_err(String::from).and_then(|host| match test {
                                Test::Probe(probe, terms) => {
                                    Ok(of_node(*probe, terms, node, host, self))
                                }
                                Test::Own(own) => {
                                    variables["node"] = node.variable(name);
                                    cluster.clone().and_then(|_| own_ruling(own, variables))
                                }
                                Test::None => Err(String::new()),
                            });
                        demand.finding(Some(name), ruling)
                    };
                    return nodes.map(at_node).collect();
                }
            };
        vec![demand.finding(None, ruling)]
    }
}

/// By check.
pub fn worst(findings: &[Finding]) -> BTreeMap<String, Outcome> {
    let mut all = BTreeMap::new();
    for Finding { check, outcome, .. } in findings {
        let known = all.entry(check.clone()).or_insert(*outcome);
        *known = (*outcome).max(*known);
    }
    all
}

/// The worst outcome, the counts, and then each trouble, told once for all the nodes that have it.
fn sum_up(type_: &str, findings: &[&Finding], mut notes: Vec<String>, is_read: bool) -> Condition {
    let count = |outcome| findings.iter().filter(|own| own.outcome == outcome).count();
    let mut troubles = BTreeMap::<_, Vec<_>>::new();
    for own in findings.iter().filter(|own| own.outcome > Outcome::Pass) {
        troubles
            .entry((own.outcome != Outcome::Fail, &own.check, &own.message))
            .or_default()
            .push(*own);
    }
    notes.extend(troubles.values().map(|same| {
        let nodes: Vec<_> = same.iter().filter_map(|own| own.node.as_ref()).collect();
        Finding {
            node: (!nodes.is_empty()).then(|| some_of(&nodes, nodes.len())),
            ..same[0].clone()
        }
        .to_string()
    }));
    let [passed, warned, failed] = [Outcome::Pass, Outcome::Warn, Outcome::Fail].map(count);
    let word = if failed > 0 {
        Outcome::Fail
    } else if warned > 0 || !is_read {
        Outcome::Warn
    } else {
        Outcome::Pass
    };
    notes.insert(0, format!("{word}: {passed} passed, {warned} warned, {failed} failed"));
    match failed == 0 && is_read {
        true => Condition::new(type_, Truth::True, "EnvDiscoverySucceeded", notes.join(". ")),
        false => Condition::new(type_, Truth::False, "EnvDiscoveryFailed", notes.join(". ")),
    }
}

/// The summary, and then each node's. `survey` is `None` until the first run ends.
pub(crate) fn conditions(
    settings: &Discovery,
    survey: Option<&Survey>,
    findings: &[Finding],
) -> Vec<Condition> {
    const SUMMARY: &str = "EnvDiscoverySummary";
    let none = |reason, message| vec![Condition::new(SUMMARY, Truth::False, reason, message)];
    let survey = match survey {
        _ if settings.enabled == Some(false) => {
            return none(
                "EnvDiscoveryDisabled",
                "spec.discovery.enabled is false, so nothing is checked",
            );
        }
        None => return none("EnvDiscoveryRunning", "its first run is under way"),
        Some(survey) => survey,
    };
    let unread: Vec<_> = survey
        .nodes
        .iter()
        .filter(|(_, node)| node.host.error.is_some())
        .map(|(name, _)| name)
        .collect();
    let notes = [
        (settings.halt_on_fail == Some(false))
            .then(|| "A FAIL halts nothing, as spec.discovery.haltOnFail is false".into()),
        (!settings.skip.is_empty()).then(|| format!("Switched off: {}", settings.skip.join(", "))),
        survey.cluster.error.as_ref().map(|why| format!("The cluster could not be read: {why}")),
        (!unread.is_empty())
            .then(|| format!("Could not be read: {}", some_of(&unread, unread.len()))),
    ];
    let is_read = unread.is_empty() && survey.cluster.error.is_none();
    let summary = sum_up(
        SUMMARY,
        &findings.iter().collect::<Vec<_>>(),
        notes.into_iter().flatten().collect(),
        is_read,
    );
    let of_node = |(name, node): (&String, &Node)| {
        let own: Vec<_> = findings.iter().filter(|own| own.node.as_ref() == Some(name)).collect();
        let notes =
            node.host.error.iter().map(|why| format!("It could not be read: {why}")).collect();
        sum_up(&format!("EnvDiscovery-{name}"), &own, notes, node.host.error.is_none())
    };
    [summary].into_iter().chain(survey.nodes.iter().map(of_node)).collect()
}
