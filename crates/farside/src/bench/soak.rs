//! A hub under churn, for long enough to show what it leaks.

use std::time::{Duration, Instant};

use anyhow::Result;
use farside_agent::Cue;
use farside_api::rollout::Phase;
use farside_sandbox::Layout;

use super::Measurement;
use super::gauges::Process;
use super::load::{Load, SIMULATED, reach, site};
use super::status::Function;

/// The last sixth of the run, over the third. Before that, the heap is still finding its size.
const FLAT: f64 = 1.05;
/// In each round, one site in so many loses its power, and one is replaced.
const ONE_IN: u32 = 100;
const ROUND: Duration = Duration::from_secs(2);

/// Goes on until it fails.
async fn churn(load: &Load<'_>, sites: u32, rounds: &mut u32) -> Result<()> {
    let function = Function::deliver(load.layout).await?;
    let (mut releases, mut rollout) = (1, load.roll_out(1, sites.div_ceil(50)).await?);
    loop {
        // The oldest site goes, and one with a new name comes.
        let (gone, new) = (*rounds, *rounds + sites);
        let darkened = || (gone + 1..new).filter(|number| number % ONE_IN == gone % ONE_IN);
        load.tell(darkened().chain([gone]).map(|number| Cue::Off { number })).await?;
        load.hub.delete(&site(gone)).await?;
        load.tell(load.create(new..new + 1).await?).await?;
        function.time_a_change().await?;
        load.tell(darkened().map(|number| Cue::On { number, token: None })).await?;
        if load.progress(&rollout).await?.phase == Some(Phase::Completed) {
            releases += 1;
            let done =
                std::mem::replace(&mut rollout, load.roll_out(releases, sites.div_ceil(50)).await?);
            load.hub.delete(&done).await?;
        }
        *rounds += 1;
        tokio::time::sleep(ROUND).await;
    }
}

pub(super) async fn run(layout: &Layout, sites: u32, length: Duration) -> Result<Vec<Measurement>> {
    let load = Load::start(layout).await?;
    load.tell(load.create(0..sites).await?).await?;
    reach("nodes are connected", sites as usize, async || Ok(load.tally().await?.connected))
        .await?;
    load.until_ready(sites as usize).await?;
    let (hub, mut sixths, mut rounds) = (Process::at_hub(layout, "farside")?, Vec::new(), 0);
    let sample = async {
        for _ in 0..6 {
            let (started, mut samples) = (Instant::now(), Vec::new());
            while started.elapsed() < length / 6 {
                tokio::time::sleep(Duration::from_secs(1)).await;
                samples.push([hub.mebibytes("VmRSS")?, hub.descriptors()?]);
            }
            let mean = [0, 1]
                .map(|at| samples.iter().map(|own| own[at]).sum::<f64>() / samples.len() as f64);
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
    let figures = [
        growth("soak-memory", 0),
        growth("soak-descriptors", 1),
        Measurement::of("soak-rounds", rounds.into(), "rounds"),
    ];
    Ok(figures.map(|own| own.noting(SIMULATED)).into())
}
