//! The fleet page of 10,000 sites, in a real browser.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farside_api::{ObjectRef, kinds};
use farside_cli::connection::Hub;
use farside_cluster::Cluster;
use farside_cluster::lease::{LeaderRole, Leadership};
use farside_sandbox::{ApiServer, Browser};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::Measurement;

const SITES: usize = 10_000;
const ROUNDS: usize = 5;
const TARGET_MS: f64 = 1000.0;

/// One in 25 is failing.
async fn add_site(cluster: &Cluster, at: usize) -> Result<()> {
    let (state, truth, message) = match at % 100 {
        0..3 => ("Unknown", "Unknown", "no node has a tunnel to the hub"),
        3 => ("Degraded", "False", "node-2: its kubelet is not ready"),
        _ => ("Ready", "True", "3 of 3 nodes ready"),
    };
    let name = ObjectRef::new(kinds::SITE, "default", &format!("site-{at}"));
    let labels =
        json!({"region": format!("region-{}", at / 500), "tier": format!("tier-{}", at % 3)});
    let site = json!({"metadata": {"labels": labels}, "spec": {"initialRelease": "edge-1"}});
    cluster.create(&name.manifest(site)).await?;
    let ready = json!({"type": "Ready", "status": truth, "reason": state, "message": message, "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let status = json!({"state": state, "release": "edge-1", "conditions": [ready]});
    cluster.merge_patch_status(&name, &json!({"status": status})).await?;
    Ok(())
}

async fn measure(server: &ApiServer, browser: &Browser) -> Result<Measurement> {
    let cluster = &server.cluster;
    farside_cli::commands::install::crds::ensure(cluster).await?;
    let sites = stream::iter(0..SITES).map(|number| add_site(cluster, number));
    sites.buffer_unordered(32).try_collect::<()>().await?;
    let hub = Hub { cluster: cluster.clone(), namespace: "default".into(), flags: String::new() };
    let console = farside_cli::commands::console::sync(hub, None).await?;
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let (sender, mut addresses) = tokio::sync::mpsc::unbounded_channel();
    let mut server = tokio::task::JoinSet::new();
    server.spawn(console.serve(listener, move |address| drop(sender.send(address.to_owned()))));
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        browser.open("about:blank").await?;
        browser.open(&addresses.recv().await.context("the console has ended")?).await?;
        let shown = "new Promise(done => { const look = () => document.body.dataset.shownMs ? done(+document.body.dataset.shownMs) : setTimeout(look, 200); look() })";
        times.push(browser.evaluate(shown).await?.as_f64().context("the page did not show")?);
        let cells = browser.evaluate("document.querySelectorAll('.cells .good').length").await?;
        ensure!(cells == SITES * 96 / 100, "the page shows {cells} sites as Ready");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let median = *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1;
    Ok(Measurement::at_most("console", median, "ms", TARGET_MS))
}

pub(super) async fn run() -> Result<Measurement> {
    let browser = Browser::start().await?;
    let folder = tempfile::tempdir()?;
    let server = ApiServer::start(folder.path()).await?;
    // No hub runs, as it would find all the sites unreachable. This holds its Lease.
    let mut lease = Leadership::acquire(&server.cluster, LeaderRole::Hub, "bench").await?;
    tokio::select! {
        outcome = measure(&server, &browser) => outcome,
        lost = lease.keep_renewing() => Err(lost.into()),
    }
}
