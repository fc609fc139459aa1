//! Reading sites.

use anyhow::Result;
use farside_api::{READY, kinds};
use farside_cluster::lease::hub_state;
use farside_diagnose::SiteSummary;
use farside_link::HubInfo;
use jiff::Timestamp;
use serde_json::json;

use super::Node;
use crate::connection::Hub;
use crate::output::{Output, print, table};

fn site_table(sites: &[SiteSummary]) -> String {
    let row = |site: &SiteSummary| {
        let [mode, state, nodes] =
            [site.mode.to_string(), site.state.to_string(), site.nodes.to_string()];
        [
            site.namespace.clone(),
            site.name.clone(),
            mode,
            state,
            nodes,
            site.release.clone().unwrap_or_default(),
            site.message.clone(),
        ]
    };
    match sites {
        [] => "No sites.".into(),
        _ => table(
            ["NAMESPACE", "SITE", "MODE", "STATE", "NODES", "RELEASE", "MESSAGE"],
            sites.iter().map(row),
        ),
    }
}

pub(super) async fn list(hub: &Hub, all_namespaces: bool, output: &Output) -> Result<()> {
    let state = hub_state(&hub.cluster, Timestamp::now()).await?;
    let sites = hub
        .cluster
        .list(&kinds::SITE, if all_namespaces { "" } else { &hub.namespace }, "")
        .await?;
    let sites: Vec<_> = sites.iter().map(|site| SiteSummary::of(site, state).aged()).collect();
    output.print(&sites, || site_table(&sites))
}

pub(super) async fn show(hub: &Hub, site: &str, output: &Output) -> Result<()> {
    let (site, state) = (hub.site(site).await?, hub_state(&hub.cluster, Timestamp::now()).await?);
    let (summary, nodes) = (SiteSummary::of(&site, state).aged(), hub.nodes(&site).await?);
    let row = |Node { object, spec, status }: &Node| {
        let ready = status.conditions.get(READY).filter(|_| !state.is_absent());
        let facts = &spec.facts;
        let size = format!(
            "{} CPUs, {:.1} GiB",
            facts.cpus,
            facts.memory_bytes as f64 / f64::from(1 << 30)
        );
        [
            status.node.clone().unwrap_or_else(|| facts.hostname.clone()),
            object.name().into(),
            status.role.map(|role| role.to_string()).unwrap_or_default(),
            facts.address.map(|address| address.to_string()).unwrap_or_default(),
            if facts.cpus == 0 { String::new() } else { size },
            status.clock_offset_seconds.map(|seconds| format!("{seconds:+}s")).unwrap_or_default(),
            ready.map_or("Unknown".into(), |ready| ready.reason.clone()),
            ready.map(|ready| ready.message.clone()).unwrap_or_default(),
        ]
    };
    let data = json!({"summary": summary, "site": site, "registrations": nodes.iter().map(|node| &node.object).collect::<Vec<_>>()});
    output.print(&data, || {
        let header =
            ["NODE", "REGISTRATION", "ROLE", "ADDRESS", "SIZE", "CLOCK", "STATE", "MESSAGE"];
        let nodes = if nodes.is_empty() {
            String::new()
        } else {
            format!("\n\n{}", table(header, nodes.iter().map(row)))
        };
        site_table(&[summary]) + &nodes
    })
}

/// It carries the caller's own credentials for the hub's cluster, and no others.
pub(super) async fn kubeconfig(hub: &Hub, site: &str) -> Result<()> {
    let (site, own) = (hub.site(site).await?, hub.cluster.kubeconfig());
    let user = &own["users"][0]["user"];
    anyhow::ensure!(
        user["as"].is_null(),
        "your kubeconfig impersonates someone, which the proxy does not allow; use your own name"
    );
    print(&farside_manifest::to_yaml(
        &HubInfo::read(&hub.cluster).await?.kubeconfig(&site.reference(), user),
    )?)
}
