//! The fleet page of 10,000 sites, in a real browser.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::Cluster;
use farside_cluster::lease::{Leadership, Seat};
use farside_sandbox::{ApiServer, Browser};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::Measurement;
use crate::connection::Hub;

const SITES: usize = 10_000;
const ROUNDS: usize = 5;
const TARGET_MS: f64 = 1000.0;

/// One in 25 is in trouble.
async fn add_site(cluster: &Cluster, at: usize) -> Result<()> {
    let (state, truth, message) = match at % 100 {
        0..3 => ("Unknown", "Unknown", "no node has a tunnel to the hub"),
        3 => ("Degraded", "False", "node-2: its kubelet is not ready"),
        _ => ("Ready", "True", "3 of 3 nodes ready"),
    };
    let name = ObjectRef::new(kinds::SITE, "default", &format!("site-{at}"));
    let labels =
        json!({"region": format!("region-{}", at / 500), "tier": format!("tier-{}", at % 3)});
    cluster
        .create(&Object::from_value(name.manifest(
            json!({"metadata": {"labels": labels}, "spec": {"initialRelease": "edge-1"}}),
        ))?)
        .await?;
    let ready = json!({"type": "Ready", "status": truth, "reason": state, "message": message, "lastTransitionTime": "2026-01-01T00:00:00Z"});
    cluster
        .merge_status(
            &name,
            &json!({"status": {"state": state, "release": "edge-1", "conditions": [ready]}}),
        )
        .await?;
    Ok(())
}

async fn measure(server: &ApiServer, browser: &Browser) -> Result<Measurement> {
    let cluster = &server.cluster;
    crate::commands::install::crds::ensure(cluster).await?;
    stream::iter(0..SITES)
        .map(|at| add_site(cluster, at))
        .buffer_unordered(32)
        .try_collect::<()>()
        .await?;
    let console = crate::commands::console::sync(
        Hub { cluster: cluster.clone(), namespace: "default".into() },
        None,
    )
    .await?;
    let (listener, (sender, mut addresses)) = (
        tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?,
        tokio::sync::mpsc::unbounded_channel(),
    );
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
    Ok(Measurement::at_most(
        "console",
        *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1,
        "ms",
        TARGET_MS,
    ))
}

pub(super) async fn run() -> Result<Measurement> {
    let (browser, folder) = (Browser::start().await?, tempfile::tempdir()?);
    let server = ApiServer::start(folder.path()).await?;
    // No hub runs, as it would find all the sites out of reach. This holds its Lease.
    let mut lease = Leadership::acquire(&server.cluster, Seat::Hub, "bench").await?;
    tokio::select! {
        outcome = measure(&server, &browser) => outcome,
        lost = lease.hold() => Err(lost.into()),
    }
}
