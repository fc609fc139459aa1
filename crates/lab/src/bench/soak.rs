//! A hub under churn, for long enough to show what it leaks.

use std::time::{Duration, Instant};

use anyhow::Result;
use farside_agent::SimulationCommand;
use farside_api::rollout::Phase;
use farside_sandbox::Layout;

use super::Measurement;
use super::load_fleet::{LoadFleet, SIMULATION_NOTE, site};
use super::probes::Process;
use super::status::TestFunction;

/// The last sixth of the run, over the third. Before that, the heap is still finding its size.
const FLAT: f64 = 1.05;
/// In each round, one site in so many loses its power, and one is replaced.
const ONE_IN: u32 = 100;
const ROUND: Duration = Duration::from_secs(2);

/// Goes on until it fails.
async fn churn(load: &LoadFleet<'_>, sites: u32, rounds: &mut u32) -> Result<()> {
    let function = TestFunction::deliver(load.layout).await?;
    let mut releases = 1;
    let mut rollout = load.roll_out(1, sites.div_ceil(50)).await?;
    loop {
        // The oldest site goes, and one with a new name comes.
        let gone = *rounds;
        let new = *rounds + sites;
        let powered_off = || (gone + 1..new).filter(|number| number % ONE_IN == gone % ONE_IN);
        let off = powered_off().chain([gone]).map(|number| SimulationCommand::Off { number });
        load.send_commands(off).await?;
        load.hub.delete(&site(gone)).await?;
        load.send_commands(load.create(new..new + 1).await?).await?;
        function.time_a_change().await?;
        let on = powered_off().map(|number| SimulationCommand::On { number, token: None });
        load.send_commands(on).await?;
        if load.progress(&rollout).await?.phase == Some(Phase::Completed) {
            releases += 1;
            let next = load.roll_out(releases, sites.div_ceil(50)).await?;
            load.hub.delete(&std::mem::replace(&mut rollout, next)).await?;
        }
        *rounds += 1;
        tokio::time::sleep(ROUND).await;
    }
}

pub(super) async fn run(layout: &Layout, sites: u32, length: Duration) -> Result<Vec<Measurement>> {
    let load = LoadFleet::start(layout).await?;
    load.send_commands(load.create(0..sites).await?).await?;
    load.until_connected(sites as usize).await?;
    load.until_ready(sites as usize).await?;
    let hub = Process::at_hub(layout, "farside")?;
    let mut sixths = Vec::new();
    let mut rounds = 0;
    let sample = async {
        for _ in 0..6 {
            let started = Instant::now();
            let mut samples = Vec::new();
            while started.elapsed() < length / 6 {
                tokio::time::sleep(Duration::from_secs(1)).await;
                samples.push([hub.mebibytes("VmRSS")?, hub.descriptors()?]);
            }
            let sum = |at: usize| samples.iter().map(|sample| sample[at]).sum::<f64>();
            let mean = [0, 1].map(|at| sum(at) / samples.len() as f64);
            eprintln!("soak: {:.1} MiB and {:.0} file descriptors", mean[0], mean[1]);
            sixths.push(mean);
        }
        anyhow::Ok(())
    };
    tokio::select! {
        outcome = sample => outcome?,
        outcome = churn(&load, sites, &mut rounds) => outcome?,
    }
    let growth =
        |name, at: usize| Measurement::at_most(name, sixths[5][at] / sixths[2][at], "times", FLAT);
    let measurements = [
        growth("soak-memory", 0),
        growth("soak-descriptors", 1),
        Measurement::new("soak-rounds", rounds.into(), "rounds"),
    ];
    Ok(measurements.map(|measurement| measurement.with_note(SIMULATION_NOTE)).into())
}
