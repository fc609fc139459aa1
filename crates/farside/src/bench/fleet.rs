//! A hub under a load fleet: as it enrols, idles, restarts and takes a Release.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farside_api::kinds;
use farside_artifacts::tied_command;
use farside_node::output_of;
use farside_sandbox::Layout;
use jiff::Timestamp;
use serde_json::Value;

use super::gauges::{Process, writes};
use super::load::{Load, SIMULATED, TENANT, reach};
use super::status::Function;
use super::{Measurement, median, tell};

const MEMORY_MIB: f64 = 1024.0;
const IDLE_PERCENT: f64 = 10.0;
const RESTART_SECONDS: f64 = 60.0;
const WRITES_FOR_EACH_SITE: f64 = 6.0;
const LISTING_SECONDS: f64 = 2.0;
/// The fleet is first measured at this fraction of its size.
const GROWTH: u32 = 10;
/// The hub calls no site gone for 45 s after a start, or 25 s after the last has come back.
const SETTLING: [Duration; 2] = [Duration::from_secs(50), Duration::from_secs(30)];
const IN_PROGRESS: u32 = 500;
const BETWEEN_CHANGES: Duration = Duration::from_millis(500);

/// What is compared between the two sizes.
struct Costs {
    memory: f64,
    listing: f64,
    restart: f64,
    /// What the hub wrote for the load fleet because of that restart.
    restart_writes: f64,
}

pub(super) async fn run(layout: &Layout, sites: u32, idle: Duration) -> Result<Vec<Measurement>> {
    let (load, first) = (Load::start(layout).await?, sites / GROWTH);
    let mut figures = simulated(enrol(&load, first).await?);
    let small = costs(&load, first).await?;
    tell(&figures);
    load.tell(load.create(first..sites).await?).await?;
    load.until_ready(sites as usize).await?;
    figures.extend(rest(&load, idle).await?);
    tell(&figures);
    let large = costs(&load, sites).await?;
    let growth = |name, of: fn(&Costs) -> f64| {
        Measurement::at_most(name, of(&large) / of(&small), "times", GROWTH.into())
    };
    figures.extend([
        Measurement::at_most("fleet-listing", large.listing, "s", LISTING_SECONDS),
        Measurement::at_most("fleet-restart", large.restart, "s", RESTART_SECONDS),
        Measurement::at_most("fleet-restart-writes", large.restart_writes, "writes", 0.0),
        growth("fleet-growth-memory", |own| own.memory),
        growth("fleet-growth-listing", |own| own.listing),
        growth("fleet-growth-restart", |own| own.restart),
    ]);
    tell(&figures);
    figures.extend(roll_out(&load, sites).await?);
    Ok(simulated(figures))
}

fn simulated(figures: impl IntoIterator<Item = Measurement>) -> Vec<Measurement> {
    figures.into_iter().map(|own| own.noting(SIMULATED)).collect()
}

async fn enrol(load: &Load<'_>, sites: u32) -> Result<Vec<Measurement>> {
    let (cues, started) = (load.create(0..sites).await?, Instant::now());
    load.tell(cues).await?;
    reach("nodes are connected", sites as usize, async || Ok(load.tally().await?.connected))
        .await?;
    let took = started.elapsed();
    load.until_ready(sites as usize).await?;
    let nodes = load.hub.list(&kinds::REGISTRATION, TENANT, "").await?;
    let places: HashSet<_> = nodes.iter().map(|node| node.text("/spec/site")).collect();
    let amiss = (sites as usize).abs_diff(places.len()) + nodes.len() - places.len();
    Ok(vec![
        Measurement::at_most("fleet-enrolment", amiss as f64, "nodes lost or doubled", 0.0),
        Measurement::of("fleet-enrolment-time", took.as_secs_f64(), "s"),
        Measurement::of("fleet-enrolment-put-off", load.tally().await?.put_off.into(), "requests"),
    ])
}

/// Waits until the hub has written what was owed.
async fn quiet(load: &Load<'_>) -> Result<()> {
    for _ in 0..30 {
        let since = Timestamp::now();
        tokio::time::sleep(Duration::from_secs(5)).await;
        if writes(load.layout, "", since)?.is_empty() {
            return Ok(());
        }
    }
    anyhow::bail!("the hub does not stop writing")
}

async fn rest(load: &Load<'_>, idle: Duration) -> Result<Vec<Measurement>> {
    quiet(load).await?;
    let (hub, before) = (Process::at_hub(load.layout, "farside")?, load.tally().await?);
    let (since, started, worked) = (Timestamp::now(), Instant::now(), hub.processor_seconds()?);
    let mut memory = 0.0_f64;
    while started.elapsed() < idle {
        tokio::time::sleep(Duration::from_secs(1)).await;
        memory = memory.max(hub.mebibytes("VmRSS")?);
    }
    let share = (hub.processor_seconds()? - worked) / started.elapsed().as_secs_f64();
    let after = load.tally().await?;
    ensure!(
        (after.connected, after.tunnels_opened) == (before.connected, before.tunnels_opened),
        "tunnels closed while the fleet was idle"
    );
    let beside = |name| Process::at_hub(load.layout, name)?.mebibytes("VmRSS");
    let written = writes(load.layout, "", since)?.values().sum();
    Ok(vec![
        Measurement::at_most("fleet-memory", memory, "MiB", MEMORY_MIB),
        Measurement::of("fleet-memory-api-server", beside("kube-apiserver")?, "MiB"),
        Measurement::of("fleet-memory-etcd", beside("etcd")?, "MiB"),
        Measurement::at_most("fleet-idle", share * 100.0, "% of a core", IDLE_PERCENT),
        Measurement::at_most("fleet-idle-writes", written, "writes", 0.0),
    ])
}

async fn listing(layout: &Layout, sites: u32) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..3 {
        let (mut status, started) = (tied_command(std::env::current_exe()?), Instant::now());
        status.args(["status", "-n", TENANT]).env("KUBECONFIG", layout.kubeconfig("hub"));
        let text = output_of(status).await?;
        times.push(started.elapsed());
        let ready = text.lines().filter(|line| line.split_whitespace().nth(2) == Some("Ready"));
        ensure!(
            ready.count() == sites as usize,
            "`farside status` does not show every site as Ready"
        );
    }
    Ok(median(times))
}

async fn costs(load: &Load<'_>, sites: u32) -> Result<Costs> {
    quiet(load).await?;
    let (hub, listing) =
        (Process::at_hub(load.layout, "farside")?, listing(load.layout, sites).await?);
    let (memory, opened) = (hub.mebibytes("VmRSS")?, load.tally().await?.tunnels_opened);
    let (since, started) = (Timestamp::now(), Instant::now());
    hub.kill()?;
    let back = async || {
        let tally = load.tally().await?;
        Ok(tally.connected.min((tally.tunnels_opened - opened) as usize))
    };
    reach("nodes are back", sites as usize, back).await?;
    let restart = started.elapsed();
    tokio::time::sleep(SETTLING[0].saturating_sub(restart).max(SETTLING[1])).await;
    let restart_writes = writes(load.layout, TENANT, since)?.values().sum();
    Ok(Costs {
        memory,
        listing: listing.as_secs_f64(),
        restart: restart.as_secs_f64(),
        restart_writes,
    })
}

async fn roll_out(load: &Load<'_>, sites: u32) -> Result<Vec<Measurement>> {
    let function = Function::deliver(load.layout).await?;
    let (since, started, mut times) = (Timestamp::now(), Instant::now(), Vec::new());
    let rollout = load.roll_out(1, IN_PROGRESS).await?;
    let succeeded = async || Ok(load.progress(&rollout).await?.counts.succeeded as usize);
    let change = async {
        loop {
            times.push(function.time_a_change().await?);
            tokio::time::sleep(BETWEEN_CHANGES).await;
        }
    };
    tokio::select! {
        outcome = reach("sites have the Release", sites as usize, succeeded) => outcome?,
        failure = change => return failure,
    }
    let took = started.elapsed();
    quiet(load).await?;
    let has_it = |site: &&std::sync::Arc<farside_api::Object>| {
        site.at("/status/release").and_then(Value::as_str) == Some(&rollout.name)
    };
    ensure!(
        load.sites().await?.iter().filter(has_it).count() == sites as usize,
        "a site was skipped"
    );

    let mut written = writes(load.layout, TENANT, since)?;
    let events = format!("involvedObject.kind={}", rollout.kind.name);
    let own = written.remove("rollouts").context("the Rollout has no status")?;
    let own_events = load.hub.list_where(&kinds::EVENT, TENANT, &events).await?.len() as f64;
    let for_each = (written.values().sum::<f64>() - own_events) / f64::from(sites);
    eprintln!("fleet-status: {} changes were timed; the rollout wrote {written:?}", times.len());
    let hub = Process::at_hub(load.layout, "farside")?;
    Ok(vec![
        Measurement::at_most(
            "fleet-rollout",
            for_each,
            "writes for each site",
            WRITES_FOR_EACH_SITE,
        ),
        Measurement::of("fleet-rollout-own-writes", own + own_events, "writes"),
        Measurement::of("fleet-rollout-time", took.as_secs_f64(), "s"),
        Measurement::of("fleet-rollout-memory", hub.mebibytes("VmHWM")?, "MiB"),
        super::status::slowest("fleet-status", times)?,
    ])
}
