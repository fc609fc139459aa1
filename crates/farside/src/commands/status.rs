//! `farside status`.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result};
use farside_api::flux::Access;
use farside_api::nephio::{NfState, kubeconfig_secret_name};
use farside_api::rollout::Cause;
use farside_api::rollout::{Known, Phase};
use farside_api::site::SITE_LABEL;
use farside_api::{LabelSelector, Object, group_causes, kinds};
use farside_cluster::lease::hub_state;
use farside_cluster::{Clusters, Observer, Trust};
use farside_diagnose::SiteSummary;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::nf::{Function, function_table, on_hub};

use crate::connection::Connection;
use crate::output::{Output, table};

const SITES_PROBED_AT_ONCE: usize = 64;
/// The first six are no failure.
const STATES: [&str; 13] = [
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

fn is_among(state: &str, states: &[impl AsRef<str>]) -> bool {
    states.iter().any(|own| own.as_ref().eq_ignore_ascii_case(&state.replace(' ', "")))
}

fn places(function: &Function) -> impl Iterator<Item = (&str, &str)> {
    let names = function.status.deployed_cluster.iter().flat_map(|names| names.split(','));
    names.map(|name| (function.object.namespace(), name))
}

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
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Site {
    namespace: String,
    name: String,
    state: String,
    functions: usize,
    ready_functions: usize,
    message: String,
}

pub async fn run(args: Args, connection: &Connection) -> Result<()> {
    let hub = connection.open().await?;
    let namespace = if args.all_namespaces { "" } else { &hub.namespace };
    let state = hub_state(&hub.cluster, Timestamp::now()).await?;
    let list = async |kind, labels: &str| {
        hub.cluster.list(&kind, namespace, labels).await.context("cannot list sites")
    };
    // A Site's own WorkloadCluster would tell nothing more.
    let of_no_site = format!("!{SITE_LABEL}");
    let (mut functions, mut rollouts, others, ours) = tokio::try_join!(
        on_hub(&hub.cluster, namespace, state),
        open_rollouts(&hub.cluster, namespace),
        list(kinds::WORKLOAD_CLUSTER, &of_no_site),
        list(kinds::SITE, ""),
    )?;
    let (clusters, observer) =
        (Clusters::new(hub.cluster.clone(), Trust::Everyone), Observer::default());
    let mut listed: BTreeMap<_, _> =
        others.iter().chain(&ours).map(|site| ((site.namespace(), site.name()), site)).collect();
    if let Some(selector) = &args.selector {
        listed.retain(|_, site| selector.matches(site));
        functions.retain(|function| places(function).any(|place| listed.contains_key(&place)));
    }
    let mut by_site = HashMap::<_, Vec<_>>::new();
    for function in &functions {
        places(function).for_each(|place| by_site.entry(place).or_default().push(function));
    }
    let probes = stream::iter(listed).map(async |(place, cluster)| {
        let (state, message) = if cluster.type_of().is(&kinds::SITE) {
            let site = SiteSummary::of(cluster, state).aged();
            (site.state.to_string(), site.message)
        } else {
            probe(&clusters, &observer, cluster).await
        };
        row(cluster, state, message, by_site.get(&place).map_or(&[], Vec::as_slice))
    });
    let mut sites: Vec<_> = probes.buffered(SITES_PROBED_AT_ONCE).collect().await;
    if !args.states.is_empty() {
        sites.retain(|site| is_among(&site.state, &args.states));
        functions.retain(|function| is_among(&function.state(), &args.states));
        rollouts.clear();
    }
    let failures = failures(&sites, &functions);

    let brief = |f: &Function| {
        let cluster = &f.status.deployed_cluster;
        json!({"namespace": f.object.namespace(), "name": f.object.name(), "state": f.state(), "cluster": cluster, "message": f.message()})
    };
    let data = json!({"hub": state.to_string(), "sites": sites, "failures": failures, "rollouts": rollouts, "functions": functions.iter().map(brief).collect::<Vec<_>>()});
    args.output.print(&data, || {
        let row = |site: &Site| {
            let ready = format!("{}/{}", site.ready_functions, site.functions);
            [&site.namespace, &site.name, &site.state, &ready, &site.message].map(String::from)
        };
        let sites = match sites.as_slice() {
            [] => "No sites.".into(),
            sites => {
                table(["NAMESPACE", "SITE", "STATE", "READY", "MESSAGE"], sites.iter().map(row))
            }
        };
        let causes: String = failures.iter().map(|cause| format!("\n  {cause}")).collect();
        let heading = if causes.is_empty() { "" } else { "\n\nFailures, by cause:" };
        let row = |own: &Rollout| {
            [&own.namespace, &own.name, &own.carries, &own.phase, &own.message].map(String::from)
        };
        let rollouts = match &rollouts[..] {
            [] => String::new(),
            all => format!(
                "\n\n{}",
                table(["NAMESPACE", "ROLLOUT", "CARRIES", "PHASE", "MESSAGE"], all.iter().map(row))
            ),
        };
        format!(
            "Hub: {state}\n\n{sites}\n\n{}{rollouts}{heading}{causes}",
            function_table(&functions)
        )
    })
}

#[derive(Serialize)]
struct Rollout {
    namespace: String,
    name: String,
    carries: String,
    phase: String,
    message: String,
}

/// Those that are under way, have stopped short, or have a failed site.
async fn open_rollouts(hub: &farside_cluster::Cluster, namespace: &str) -> Result<Vec<Rollout>> {
    let all = match hub.list(&kinds::ROLLOUT, namespace, "").await {
        Err(error) if error.is_not_found() => Vec::new(),
        Err(error @ farside_cluster::ClusterError::Refused { code: 403, .. }) => {
            eprintln!("warning: Rollouts are not shown: {error}");
            Vec::new()
        }
        listed => listed.context("cannot list Rollouts")?,
    };
    let open = |object: &Object| {
        let rollout = Known::of(object).filter(|rollout| !rollout.is_superseded())?;
        let phase = rollout.status.phase.unwrap_or(Phase::Running);
        (phase != Phase::Completed || rollout.status.counts.failed > 0).then(|| Rollout {
            namespace: object.namespace().into(),
            carries: rollout.spec.carried(),
            phase: phase.to_string(),
            message: rollout.message().into(),
            name: rollout.name,
        })
    };
    Ok(all.iter().filter_map(open).collect())
}

/// What runs at a site that is out of reach has no cause of its own.
fn failures(sites: &[Site], functions: &[Function]) -> Vec<Cause> {
    let is_failing = |state: &str| !is_among(state, &STATES[..6]);
    let failing = sites.iter().filter(|site| is_failing(&site.state));
    let unknown = sites.iter().filter(|site| site.state == "Unknown");
    let unknown: HashSet<_> =
        unknown.map(|site| (site.namespace.as_str(), site.name.as_str())).collect();
    let functions = functions.iter().filter(|own| {
        is_failing(&own.state()) && !places(own).any(|place| unknown.contains(&place))
    });
    let of_functions = functions.map(|own| {
        (own.status.deployed_cluster.as_deref().unwrap_or(own.object.name()), own.message())
    });
    let of_sites =
        failing.map(|site| (site.name.as_str(), SiteSummary::cause(&site.message).into()));
    group_causes(of_sites.chain(of_functions), usize::MAX, usize::MAX)
}

/// The state of a WorkloadCluster that is no Site of ours, and so has no status.
async fn probe(clusters: &Clusters, observer: &Observer, site: &Object) -> (String, String) {
    let name = kubeconfig_secret_name(site.text("/spec/clusterName").unwrap_or(site.name()));
    match clusters.target(observer, site.namespace(), &Access::through(name)).await {
        Ok(_) => ("Reachable".into(), String::new()),
        Err(error) => ("Unknown".into(), error.to_string()),
    }
}

fn row(site: &Object, state: String, message: String, functions: &[&Function]) -> Site {
    Site {
        namespace: site.namespace().into(),
        name: site.name().into(),
        state,
        functions: functions.len(),
        ready_functions: functions
            .iter()
            .filter(|f| f.status.nfo_nf_deployment_status == Some(NfState::Ready))
            .count(),
        message,
    }
}
