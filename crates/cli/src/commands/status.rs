//! `farside status`.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use farside_api::flux::Access;
use farside_api::nephio::{NfState, WorkloadClusterSpec, kubeconfig_secret_name};
use farside_api::site::SITE_LABEL;
use farside_api::{Cause, CauseGroup, LabelSelector, Object, kinds};
use farside_cluster::{Cluster, ClusterError, Clusters, Observer, TrustedNamespaces};
use farside_diagnose::SiteSummary;
use farside_diagnose::overview::{RolloutRow, STATES, SiteRow, failures, is_one_of};
use futures::{StreamExt, stream};
use serde_json::json;

use super::nf::{Function, function_table, list_functions};
use crate::connection::{ClusterArgs, list_if_installed};
use crate::output::{OutputArgs, cause_block, cells, fit_terminal, table, warn};

const CONCURRENT_PROBES: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// Show every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Show the sites that have these labels, and their functions
    #[arg(short = 'l', long)]
    selector: Option<LabelSelector>,
    /// Show the sites and functions in this state, such as Unknown or NotReady; may repeat
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',', value_parser = STATES, ignore_case = true)]
    states: Vec<String>,
    #[command(flatten)]
    output: OutputArgs,
}

pub async fn run(args: Args, connection: &ClusterArgs) -> Result<()> {
    let hub = connection.open().await?;
    let namespace = hub.scope(args.all_namespaces);
    let hub_state = hub.state().await?;
    let list = async |kind, labels: &str| {
        hub.cluster.list(&kind, namespace, labels).await.context("cannot list sites")
    };
    // A Site's own WorkloadCluster would tell nothing more.
    let without_site = format!("!{SITE_LABEL}");
    let (functions, mut rollouts, workload_clusters, sites) = tokio::try_join!(
        list_functions(&hub, namespace, hub_state),
        unfinished_rollouts(&hub.cluster, namespace),
        list(kinds::WORKLOAD_CLUSTER, &without_site),
        list(kinds::SITE, ""),
    )?;
    let mut functions: Vec<_> = functions.iter().map(Function::row).collect();
    let clusters = Clusters::new(hub.cluster.clone(), TrustedNamespaces::Everyone);
    let observer = Observer::default();
    let listed = workload_clusters.iter().chain(&sites);
    let mut listed: BTreeMap<_, _> =
        listed.map(|site| ((site.namespace(), site.name()), site)).collect();
    if let Some(selector) = &args.selector {
        listed.retain(|_, site| selector.matches(site));
        functions.retain(|function| function.sites().any(|site| listed.contains_key(&site)));
    }
    let mut by_site = HashMap::<_, Vec<_>>::new();
    for function in &functions {
        function.sites().for_each(|site| by_site.entry(site).or_default().push(function));
    }
    let ready = NfState::Ready.to_string();
    let rows = stream::iter(listed).map(async |((namespace, name), site)| {
        let (state, message) = if site.gvk().is(&kinds::SITE) {
            let summary = SiteSummary::new(site, hub_state).with_age();
            (summary.state.to_string(), summary.message)
        } else {
            probe(&clusters, &observer, site).await
        };
        let functions = by_site.get(&(namespace, name)).map_or(&[][..], Vec::as_slice);
        SiteRow {
            namespace: namespace.into(),
            name: name.into(),
            state,
            functions: functions.len(),
            ready_functions: functions.iter().filter(|function| function.state == ready).count(),
            message,
        }
    });
    let mut sites: Vec<_> = rows.buffered(CONCURRENT_PROBES).collect().await;
    if !args.states.is_empty() {
        sites.retain(|site| is_one_of(&site.state, &args.states));
        functions.retain(|function| is_one_of(&function.state, &args.states));
        rollouts.clear();
    }
    let failures = failures(&sites, &functions);
    let data = json!({"hub": hub_state.to_string(), "sites": sites, "failures": failures, "rollouts": rollouts, "functions": functions});
    args.output.print(&data, || {
        let mut tables = vec![site_table(&sites), function_table(&functions)];
        tables.extend((!rollouts.is_empty()).then(|| rollout_table(&rollouts)));
        let describe = |group: &CauseGroup| {
            let mut stored = functions.iter().filter_map(|function| function.root_cause.as_ref());
            let stored = stored.find(|cause| cause.key == group.key).cloned();
            let cause = stored.unwrap_or_else(|| Cause::from_message(&group.message));
            format!("\n{}", cause_block(&cause, Some(group.site_list())))
        };
        let causes: String = failures.iter().map(describe).collect();
        let mut parts = vec![format!("Hub: {hub_state}"), fit_terminal(&tables.join("\n\n"))];
        parts.extend((!causes.is_empty()).then(|| format!("Failures, by cause:{causes}")));
        parts.join("\n\n")
    })
}

fn site_table(sites: &[SiteRow]) -> String {
    let rows = sites.iter().map(|site| {
        let ready = format!("{}/{}", site.ready_functions, site.functions);
        [&site.namespace, &site.name, &site.state, &ready, &site.message].map(String::from)
    });
    let header = ["NAMESPACE", "SITE", "STATE", "READY", "MESSAGE"];
    if sites.is_empty() { "No sites.".into() } else { table(header, rows) }
}

fn rollout_table(rollouts: &[RolloutRow]) -> String {
    let rows = rollouts
        .iter()
        .map(|row| cells([&row.namespace, &row.name, &row.carries, &row.phase, &row.message]));
    table(["NAMESPACE", "ROLLOUT", "CARRIES", "PHASE", "MESSAGE"], rows)
}

async fn unfinished_rollouts(hub: &Cluster, namespace: &str) -> Result<Vec<RolloutRow>> {
    let rollouts = match list_if_installed(hub, &kinds::ROLLOUT, namespace).await {
        Err(error @ ClusterError::Refused { code: 403, .. }) => {
            warn(format!("Rollouts are not shown: {error}"));
            Vec::new()
        }
        listed => listed.context("cannot list Rollouts")?,
    };
    Ok(rollouts.iter().filter_map(RolloutRow::if_unfinished).collect())
}

/// The state of a WorkloadCluster that is no Site of ours, and so has no status.
async fn probe(clusters: &Clusters, observer: &Observer, site: &Object) -> (String, String) {
    let name = site.spec::<WorkloadClusterSpec>().ok().and_then(|spec| spec.cluster_name);
    let secret = kubeconfig_secret_name(name.as_deref().unwrap_or(site.name()));
    match clusters.target(observer, site.namespace(), &Access::with_kubeconfig(secret)).await {
        Ok(_) => ("Reachable".into(), String::new()),
        Err(error) => ("Unknown".into(), error.to_string()),
    }
}
