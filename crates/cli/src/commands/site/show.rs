//! Reading sites.

use anyhow::Result;
use farside_api::{READY, kinds};
use farside_diagnose::SiteSummary;
use farside_fleet::RegisteredNode;
use farside_link::HubInfo;
use serde_json::json;

use crate::connection::Hub;
use crate::output::{OutputArgs, cells, or_empty, prefixed, print, table};

fn site_table(sites: &[SiteSummary]) -> String {
    let rows = sites.iter().map(
        |SiteSummary { namespace, name, mode, state, nodes, release, message, .. }| {
            cells([namespace, name, mode, state, nodes, &or_empty(release), message])
        },
    );
    let header = ["NAMESPACE", "SITE", "MODE", "STATE", "NODES", "RELEASE", "MESSAGE"];
    if sites.is_empty() { "No sites.".into() } else { table(header, rows) }
}

pub(super) async fn list(hub: &Hub, all_namespaces: bool, output: &OutputArgs) -> Result<()> {
    let state = hub.state().await?;
    let sites = hub.cluster.list(&kinds::SITE, hub.scope(all_namespaces), "").await?;
    let sites: Vec<_> = sites.iter().map(|site| SiteSummary::new(site, state).with_age()).collect();
    output.print(&sites, || site_table(&sites))
}

pub(super) async fn show(hub: &Hub, site: &str, output: &OutputArgs) -> Result<()> {
    let site = hub.site(site).await?;
    let state = hub.state().await?;
    let summary = SiteSummary::new(&site, state).with_age();
    let nodes = hub.nodes(&site).await?;
    let row = |RegisteredNode { object, spec, status }: &RegisteredNode| {
        let ready = status.conditions.get(READY).filter(|_| !state.is_absent());
        let facts = &spec.facts;
        let gibibytes = facts.memory_bytes as f64 / f64::from(1 << 30);
        let size = format!("{} CPUs, {gibibytes:.1} GiB", facts.cpus);
        [
            status.node.clone().unwrap_or_else(|| facts.hostname.clone()),
            object.name().into(),
            or_empty(&status.role),
            or_empty(&facts.address),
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
        let nodes = (!nodes.is_empty()).then(|| table(header, nodes.iter().map(row)));
        site_table(&[summary]) + &prefixed("\n\n", &nodes)
    })
}

/// It carries the caller's own credentials for the hub's cluster, and no others.
pub(super) async fn kubeconfig(hub: &Hub, site: &str) -> Result<()> {
    let site = hub.site(site).await?;
    let kubeconfig = hub.cluster.kubeconfig();
    let user = &kubeconfig["users"][0]["user"];
    anyhow::ensure!(
        hub.cluster.config().auth_info.impersonate.is_none(),
        "your kubeconfig impersonates someone, which the proxy does not allow; use your own name"
    );
    let info = HubInfo::read(&hub.cluster).await?;
    print(&farside_manifest::to_yaml(&info.kubeconfig(&site.object_ref(), user))?)
}
