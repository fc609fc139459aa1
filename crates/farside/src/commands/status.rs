//! `farside status`.

use std::collections::HashMap;

use anyhow::{Context, Result};
use farside_api::flux::Access;
use farside_api::nephio::{NfState, kubeconfig_secret_name};
use farside_api::{Object, kinds};
use farside_cluster::lease::hub_state;
use farside_cluster::{Clusters, Observer, Trust};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::nf::{Function, function_table, on_hub};
use super::site::Summary;
use crate::connection::Connection;
use crate::output::{Output, table};

const SITES_PROBED_AT_ONCE: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// Show every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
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
    let functions = on_hub(&hub.cluster, namespace, state).await?;
    let listed = hub
        .cluster
        .list(&kinds::WORKLOAD_CLUSTER, namespace, "")
        .await
        .context("cannot list sites")?;
    let (clusters, observer) =
        (Clusters::new(hub.cluster.clone(), Trust::Everyone), Observer::default());
    let ours = hub.cluster.list(&kinds::SITE, namespace, "").await.context("cannot list sites")?;
    let ours: HashMap<_, _> = ours
        .iter()
        .map(|site| ((site.namespace(), site.name()), Summary::of(site, state)))
        .collect();
    let probes = stream::iter(&listed).map(async |cluster| {
        let (state, message) = match ours.get(&(cluster.namespace(), cluster.name())) {
            Some(site) => (site.state.to_string(), site.message.clone()),
            None => probe(&clusters, &observer, cluster).await,
        };
        row(cluster, state, message, &functions)
    });
    let sites: Vec<_> = probes.buffered(SITES_PROBED_AT_ONCE).collect().await;

    let brief = |f: &Function| {
        let cluster = &f.status.deployed_cluster;
        json!({"namespace": f.object.namespace(), "name": f.object.name(), "state": f.state(), "cluster": cluster, "message": f.message()})
    };
    let data = json!({"hub": state.to_string(), "sites": sites, "functions": functions.iter().map(brief).collect::<Vec<_>>()});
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
        format!("Hub: {state}\n\n{sites}\n\n{}", function_table(&functions))
    })
}

/// The state of a WorkloadCluster that is no Site of ours, and so has no status.
async fn probe(clusters: &Clusters, observer: &Observer, site: &Object) -> (String, String) {
    let name = kubeconfig_secret_name(site.text("/spec/clusterName").unwrap_or(site.name()));
    match clusters.target(observer, site.namespace(), &Access::through(name)).await {
        Ok(_) => ("Reachable".into(), String::new()),
        Err(error) => ("Unknown".into(), error.to_string()),
    }
}

fn row(site: &Object, state: String, message: String, functions: &[Function]) -> Site {
    let is_here = |function: &&Function| {
        let mut places = function.status.deployed_cluster.iter().flat_map(|names| names.split(','));
        function.object.namespace() == site.namespace() && places.any(|place| place == site.name())
    };
    let here = || functions.iter().filter(is_here);
    Site {
        namespace: site.namespace().into(),
        name: site.name().into(),
        state,
        functions: here().count(),
        ready_functions: here()
            .filter(|f| f.status.nfo_nf_deployment_status == Some(NfState::Ready))
            .count(),
        message,
    }
}
