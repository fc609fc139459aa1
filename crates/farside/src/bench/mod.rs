//! `farside bench`. `docs/benchmarks.md` gives each method.

mod agent;
mod apps;
mod collector;
mod console;
mod dependencies;
mod placement;
mod product;
mod proxy;
mod rollout_plan;
mod status;

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use crate::commands::sandbox::{Place, with_sandbox};
use crate::output::{Output, table};
use crate::signals::Stop;

#[derive(clap::Args)]
pub struct Args {
    /// The benchmark to run [default: all]
    name: Option<Benchmark>,
    /// The package that `apps` plans [default: a made-up one of OpenStack's size]
    #[arg(long, value_name = "TARBALL_OR_FOLDER")]
    package: Option<std::path::PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// How soon a Kustomization starts once the one that it depends on is Ready
    Dependencies,
    /// The resident memory of an idle agent
    Agent,
    /// The throughput of a large read through the proxy, as a share of a direct one's
    Proxy,
    /// How soon a change at a site reaches its NFDeployment, at the 99th percentile
    Status,
    /// How long a large application takes to plan, and a chain of charts to apply against a script
    Apps,
    /// How long one planning pass of a Rollout takes, over 10,000 sites
    RolloutPlan,
    /// How soon a product is Available after its last pod, and what a quiet discovery run writes
    Product,
    /// How long 100,000 targets take to place on 100 pods
    Placement,
    /// How many values the collector stores for each second of a core; its memory, and a scrape
    Collector,
    /// How soon the console's fleet page shows 10,000 sites; it needs Chromium and its driver
    Console,
}

#[derive(Serialize)]
struct Measurement {
    name: &'static str,
    value: f64,
    unit: &'static str,
    target: Option<f64>,
    met: bool,
}

impl Measurement {
    /// A figure that has no target.
    fn of(name: &'static str, value: f64, unit: &'static str) -> Self {
        Self { name, value: (value * 100.0).round() / 100.0, unit, target: None, met: true }
    }

    fn at_most(name: &'static str, value: f64, unit: &'static str, target: f64) -> Self {
        Self { target: Some(target), met: value <= target, ..Self::of(name, value, unit) }
    }

    fn at_least(name: &'static str, value: f64, unit: &'static str, target: f64) -> Self {
        Self { met: value >= target, ..Self::at_most(name, value, unit, target) }
    }
}

pub async fn run(args: Args) -> Result<()> {
    let (mut stop, mut measured) = (Stop::listen()?, Vec::new());
    for benchmark in args.name.map_or(Benchmark::value_variants().to_vec(), |one| vec![one]) {
        let place = |sites| Place { folder: None, sites, nodes: 1, stays: false };
        let measurement = match benchmark {
            Benchmark::Apps => {
                measured.push(apps::plan(args.package.as_deref()).await?);
                measured.extend(with_sandbox(place(1), &mut stop, apps::apply).await?);
                continue;
            }
            Benchmark::Product => {
                measured.extend(with_sandbox(place(1), &mut stop, product::run).await?);
                continue;
            }
            Benchmark::Collector => {
                measured.extend(stop.unless_asked(collector::run()).await?);
                continue;
            }
            Benchmark::Console => stop.unless_asked(console::run()).await?,
            Benchmark::Placement => placement::run()?,
            Benchmark::RolloutPlan => rollout_plan::run()?,
            Benchmark::Status => with_sandbox(place(1), &mut stop, status::run).await?,
            Benchmark::Agent => with_sandbox(place(1), &mut stop, agent::run).await?,
            Benchmark::Proxy => with_sandbox(place(0), &mut stop, proxy::run).await?,
            Benchmark::Dependencies => with_sandbox(place(0), &mut stop, dependencies::run).await?,
        };
        measured.push(measurement);
    }
    let row = |m: &Measurement| {
        let outcome = if m.met { "met" } else { "missed" };
        [
            m.name.into(),
            format!("{} {}", m.value, m.unit),
            m.target.map_or("none".into(), |target| format!("{target} {}", m.unit)),
            outcome.into(),
        ]
    };
    args.output.print(&measured, || {
        table(["BENCHMARK", "MEASURED", "TARGET", "OUTCOME"], measured.iter().map(row))
    })?;
    anyhow::ensure!(measured.iter().all(|measurement| measurement.met), "a target was missed");
    Ok(())
}
