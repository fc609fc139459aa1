//! A hub under a load fleet: as it enrols, idles, restarts and takes a Release.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farside_api::site::{RegistrationSpec, SiteStatus};
use farside_api::{Object, kinds};
use farside_artifacts::child_command;
use farside_node::output_of;
use farside_sandbox::Layout;
use jiff::Timestamp;

use super::load_fleet::{LoadFleet, NAMESPACE, SIMULATION_NOTE, wait_for_count};
use super::probes::{Process, count_writes};
use super::status::TestFunction;
use super::{Measurement, median, print_progress};

const MEMORY_MIB: f64 = 1024.0;
const IDLE_PERCENT: f64 = 10.0;
const RESTART_SECONDS: f64 = 60.0;
const WRITES_PER_SITE: f64 = 6.0;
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
    let load = LoadFleet::start(layout).await?;
    let first = sites / GROWTH;
    let mut measurements = simulated(enrol(&load, first).await?);
    let small = measure_costs(&load, first).await?;
    print_progress(&measurements);
    load.send_commands(load.create(first..sites).await?).await?;
    load.until_ready(sites as usize).await?;
    measurements.extend(measure_idle(&load, idle).await?);
    print_progress(&measurements);
    let large = measure_costs(&load, sites).await?;
    let growth = |name, of: fn(&Costs) -> f64| {
        Measurement::at_most(name, of(&large) / of(&small), "times", GROWTH.into())
    };
    measurements.extend([
        Measurement::at_most("fleet-listing", large.listing, "s", LISTING_SECONDS),
        Measurement::at_most("fleet-restart", large.restart, "s", RESTART_SECONDS),
        Measurement::at_most("fleet-restart-writes", large.restart_writes, "writes", 0.0),
        growth("fleet-growth-memory", |costs| costs.memory),
        growth("fleet-growth-listing", |costs| costs.listing),
        growth("fleet-growth-restart", |costs| costs.restart),
    ]);
    print_progress(&measurements);
    measurements.extend(roll_out(&load, sites).await?);
    Ok(simulated(measurements))
}

fn simulated(measurements: impl IntoIterator<Item = Measurement>) -> Vec<Measurement> {
    measurements.into_iter().map(|measurement| measurement.with_note(SIMULATION_NOTE)).collect()
}

async fn enrol(load: &LoadFleet<'_>, sites: u32) -> Result<Vec<Measurement>> {
    let commands = load.create(0..sites).await?;
    let started = Instant::now();
    load.send_commands(commands).await?;
    load.until_connected(sites as usize).await?;
    let took = started.elapsed();
    load.until_ready(sites as usize).await?;
    let nodes = load.hub.list(&kinds::REGISTRATION, NAMESPACE, "").await?;
    let site = |node: &Object| node.spec::<RegistrationSpec>().ok().map(|spec| spec.site);
    let places: HashSet<_> = nodes.iter().map(site).collect();
    let miscounted = (sites as usize).abs_diff(places.len()) + nodes.len() - places.len();
    let put_off = load.stats().await?.too_many_requests;
    Ok(vec![
        Measurement::at_most("fleet-enrolment", miscounted as f64, "nodes lost or doubled", 0.0),
        Measurement::new("fleet-enrolment-time", took.as_secs_f64(), "s"),
        Measurement::new("fleet-enrolment-put-off", put_off.into(), "requests"),
    ])
}

/// Waits until the hub has written what was owed.
async fn wait_until_quiet(load: &LoadFleet<'_>) -> Result<()> {
    for _ in 0..30 {
        let since = Timestamp::now();
        tokio::time::sleep(Duration::from_secs(5)).await;
        if count_writes(load.layout, "", since)?.is_empty() {
            return Ok(());
        }
    }
    anyhow::bail!("the hub does not stop writing")
}

async fn measure_idle(load: &LoadFleet<'_>, idle: Duration) -> Result<Vec<Measurement>> {
    wait_until_quiet(load).await?;
    let hub = Process::at_hub(load.layout, "farside")?;
    let before = load.stats().await?;
    let since = Timestamp::now();
    let started = Instant::now();
    let worked = hub.processor_seconds()?;
    let mut memory = 0.0_f64;
    while started.elapsed() < idle {
        tokio::time::sleep(Duration::from_secs(1)).await;
        memory = memory.max(hub.mebibytes("VmRSS")?);
    }
    let share = (hub.processor_seconds()? - worked) / started.elapsed().as_secs_f64();
    let after = load.stats().await?;
    ensure!(
        (after.connected, after.tunnels_opened) == (before.connected, before.tunnels_opened),
        "tunnels closed while the fleet was idle"
    );
    let beside = |name| Process::at_hub(load.layout, name)?.mebibytes("VmRSS");
    let written = count_writes(load.layout, "", since)?.values().sum();
    Ok(vec![
        Measurement::at_most("fleet-memory", memory, "MiB", MEMORY_MIB),
        Measurement::new("fleet-memory-api-server", beside("kube-apiserver")?, "MiB"),
        Measurement::new("fleet-memory-etcd", beside("etcd")?, "MiB"),
        Measurement::at_most("fleet-idle", share * 100.0, "% of a core", IDLE_PERCENT),
        Measurement::at_most("fleet-idle-writes", written, "writes", 0.0),
    ])
}

async fn listing(layout: &Layout, sites: u32) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..3 {
        let mut status = child_command(std::env::current_exe()?);
        let started = Instant::now();
        status.args(["status", "-n", NAMESPACE]).env("KUBECONFIG", layout.kubeconfig("hub"));
        let text = output_of(status).await?;
        times.push(started.elapsed());
        let ready = text.lines().filter(|line| line.split_whitespace().nth(2) == Some("Ready"));
        let are_all_ready = ready.count() == sites as usize;
        ensure!(are_all_ready, "`farside status` does not show every site as Ready");
    }
    Ok(median(times))
}

async fn measure_costs(load: &LoadFleet<'_>, sites: u32) -> Result<Costs> {
    wait_until_quiet(load).await?;
    let hub = Process::at_hub(load.layout, "farside")?;
    let listing = listing(load.layout, sites).await?.as_secs_f64();
    let memory = hub.mebibytes("VmRSS")?;
    let opened = load.stats().await?.tunnels_opened;
    let since = Timestamp::now();
    let started = Instant::now();
    hub.kill()?;
    let back = async || {
        let stats = load.stats().await?;
        Ok(stats.connected.min((stats.tunnels_opened - opened) as usize))
    };
    wait_for_count("nodes are back", sites as usize, back).await?;
    let restart = started.elapsed();
    tokio::time::sleep(SETTLING[0].saturating_sub(restart).max(SETTLING[1])).await;
    let restart_writes = count_writes(load.layout, NAMESPACE, since)?.values().sum();
    Ok(Costs { memory, listing, restart: restart.as_secs_f64(), restart_writes })
}

async fn roll_out(load: &LoadFleet<'_>, sites: u32) -> Result<Vec<Measurement>> {
    let function = TestFunction::deliver(load.layout).await?;
    let since = Timestamp::now();
    let started = Instant::now();
    let mut times = Vec::new();
    let rollout = load.roll_out(1, IN_PROGRESS).await?;
    let succeeded = async || Ok(load.progress(&rollout).await?.counts.succeeded as usize);
    let change = async {
        loop {
            times.push(function.time_a_change().await?);
            tokio::time::sleep(BETWEEN_CHANGES).await;
        }
    };
    tokio::select! {
        outcome = wait_for_count("sites have the Release", sites as usize, succeeded) => outcome?,
        failure = change => return failure,
    }
    let took = started.elapsed();
    wait_until_quiet(load).await?;
    let has_it = |status: &SiteStatus| status.release.as_ref() == Some(&rollout.name);
    let statuses = load.sites().await?.into_iter().filter_map(|site| site.status().ok());
    ensure!(statuses.filter(has_it).count() == sites as usize, "a site was skipped");

    let mut written = count_writes(load.layout, NAMESPACE, since)?;
    let events = format!("involvedObject.kind={}", rollout.kind.name);
    let rollout_writes = written.remove("rollouts").context("the Rollout has no status")?;
    let rollout_events =
        load.hub.list_by_fields(&kinds::EVENT, NAMESPACE, &events).await?.len() as f64;
    let for_each = (written.values().sum::<f64>() - rollout_events) / f64::from(sites);
    eprintln!("fleet-status: {} changes were timed; the rollout wrote {written:?}", times.len());
    let hub = Process::at_hub(load.layout, "farside")?;
    Ok(vec![
        Measurement::at_most("fleet-rollout", for_each, "writes for each site", WRITES_PER_SITE),
        Measurement::new("fleet-rollout-own-writes", rollout_writes + rollout_events, "writes"),
        Measurement::new("fleet-rollout-time", took.as_secs_f64(), "s"),
        Measurement::new("fleet-rollout-memory", hub.mebibytes("VmHWM")?, "MiB"),
        super::status::percentile_99("fleet-status", times)?,
    ])
}
