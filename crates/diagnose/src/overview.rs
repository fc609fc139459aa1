//! The rows of `farside status`, and which of them count as failures.

use std::collections::HashSet;

use farside_api::rollout::{DecodedRollout, Phase};
use farside_api::{CauseGroup, Object, group_causes};
use serde::Serialize;

use crate::SiteSummary;

/// The states of sites and functions. The first six are no failure.
pub const STATES: [&str; 13] = [
    "Ready",
    "Reachable",
    "Provisioning",
    "Upgrading",
    "Deploying",
    "Terminating",
    "Waiting",
    "Degraded",
    "Blocked",
    "Unknown",
    "NotReady",
    "Failed",
    "Stalled",
];

pub fn is_one_of(state: &str, states: &[impl AsRef<str>]) -> bool {
    states.iter().any(|other| other.as_ref().eq_ignore_ascii_case(&state.replace(' ', "")))
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SiteRow {
    pub namespace: String,
    pub name: String,
    pub state: String,
    pub functions: usize,
    pub ready_functions: usize,
    pub message: String,
}

#[derive(Default, Serialize)]
pub struct FunctionRow {
    pub namespace: String,
    pub name: String,
    pub state: String,
    /// Its sites, with commas between.
    pub cluster: Option<String>,
    pub message: String,
    #[serde(rename = "rootCause", skip_serializing_if = "Option::is_none")]
    pub root_cause: Option<farside_api::Cause>,
}

impl FunctionRow {
    /// The namespace and name of each site that it runs at.
    pub fn sites(&self) -> impl Iterator<Item = (&str, &str)> {
        self.cluster.iter().flat_map(|names| names.split(',')).map(|name| (&*self.namespace, name))
    }
}

#[derive(Serialize)]
pub struct RolloutRow {
    pub namespace: String,
    pub name: String,
    pub carries: String,
    pub phase: String,
    pub message: String,
}

impl RolloutRow {
    /// Only for a Rollout that is under way, has stopped short, or has a failed site.
    pub fn if_unfinished(object: &Object) -> Option<Self> {
        let rollout =
            DecodedRollout::from_object(object).filter(|rollout| !rollout.is_superseded())?;
        let phase = rollout.status.phase.unwrap_or(Phase::Running);
        (phase != Phase::Completed || rollout.status.counts.failed > 0).then(|| Self {
            namespace: object.namespace().into(),
            carries: rollout.spec.describe_payload(),
            phase: phase.to_string(),
            message: rollout.message().into(),
            name: rollout.name,
        })
    }
}

/// Grouped by cause. What runs at a site that is unreachable has no cause of its own.
pub fn failures(sites: &[SiteRow], functions: &[FunctionRow]) -> Vec<CauseGroup> {
    let is_failing = |state: &str| !is_one_of(state, &STATES[..6]);
    let unknown = sites.iter().filter(|site| site.state == "Unknown");
    let unknown: HashSet<_> = unknown.map(|site| (&*site.namespace, &*site.name)).collect();
    let sites = sites.iter().filter(|site| is_failing(&site.state));
    let sites = sites.map(|site| (&*site.name, SiteSummary::cause(&site.message).into()));
    let functions = functions.iter().filter(|function| {
        is_failing(&function.state) && !function.sites().any(|site| unknown.contains(&site))
    });
    let functions = functions.map(|function| {
        (function.cluster.as_deref().unwrap_or(&function.name), function.message.clone())
    });
    group_causes(sites.chain(functions), usize::MAX, usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_counts_as_a_failure_only_where_its_site_is_in_reach() {
        for (site, function, causes) in
            [("Upgrading", "Deploying", 0), ("Degraded", "Not Ready", 2), ("Unknown", "Failed", 1)]
        {
            let site = SiteRow { state: site.into(), message: "down".into(), ..Default::default() };
            let cluster = Some(site.name.clone());
            let function = FunctionRow { state: function.into(), cluster, ..Default::default() };
            assert_eq!(failures(&[site], &[function]).len(), causes);
        }
    }
}
