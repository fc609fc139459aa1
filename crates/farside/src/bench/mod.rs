//! `farside bench`. `docs/performance.md` gives each method.

mod agent;
mod apps;
mod collector;
mod console;
mod dependencies;
mod engine;
mod failover;
mod fleet;
mod gauges;
mod inputs;
mod load;
mod placement;
mod product;
mod proxy;
mod rollout_plan;
mod soak;
mod status;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use farside_api::GoDuration;
use serde::Serialize;

use crate::commands::sandbox::{Place, with_sandbox};
use crate::output::{Output, table};
use crate::signals::Stop;

#[derive(clap::Args)]
pub struct Args {
    /// The benchmark to run [default: all but soak]
    name: Option<Benchmark>,
    /// The package that `apps` plans [default: a made-up one of OpenStack's size]
    #[arg(long, value_name = "TARBALL_OR_FOLDER")]
    package: Option<std::path::PathBuf>,
    /// How many sites the load fleet has [default: 10000, and 1000 for soak]
    #[arg(long, value_parser = clap::value_parser!(u32).range(10..=90_000))]
    sites: Option<u32>,
    /// How long `fleet` idles, or `soak` runs [default: 5m, and 30m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    duration: Option<Duration>,
    /// Keep the sandbox's files, with its logs, in this folder
    #[arg(long, value_name = "FOLDER", requires = "name")]
    dir: Option<std::path::PathBuf>,
    #[command(flatten)]
    output: Output,
}

fn duration(text: &str) -> Result<Duration, String> {
    let given = Some(text.parse::<GoDuration>()?.0).filter(|own| own.as_secs() >= 10);
    given.ok_or_else(|| "it must be 10s or more".into())
}

fn median(mut times: Vec<Duration>) -> Duration {
    let middle = times.len() / 2;
    *times.select_nth_unstable(middle).1
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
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
    /// What a package, an inventory, YAML and --set cost at ten times their usual size
    Inputs,
    /// 100 Kustomizations and 100 HelmReleases against scripts, and a routine pass over 1,000
    Engine,
    /// How soon kubectl reaches a site again when either of two replicas is killed
    Failover,
    /// A hub under 10,000 simulated nodes: enrolment, idling, a restart and a rollout
    Fleet,
    /// Whether a hub's memory and file descriptors stay flat under churn
    Soak,
}

#[derive(Serialize)]
struct Measurement {
    name: &'static str,
    value: f64,
    unit: &'static str,
    target: Option<f64>,
    met: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<&'static str>,
}

impl Measurement {
    /// A figure that has no target.
    fn of(name: &'static str, value: f64, unit: &'static str) -> Self {
        // Adding zero makes the sum of nothing print as 0, and not as -0.
        let value = (value * 100.0).round() / 100.0 + 0.0;
        Self { name, value, unit, target: None, met: true, note: None }
    }

    fn noting(self, note: &'static str) -> Self {
        Self { note: Some(note), ..self }
    }

    fn at_most(name: &'static str, value: f64, unit: &'static str, target: f64) -> Self {
        Self { target: Some(target), met: value <= target, ..Self::of(name, value, unit) }
    }

    fn at_least(name: &'static str, value: f64, unit: &'static str, target: f64) -> Self {
        Self { met: value >= target, ..Self::at_most(name, value, unit, target) }
    }
}

/// A run may take most of an hour, and one that fails prints no table.
fn tell(figures: &[Measurement]) {
    let each = Vec::from_iter(figures.iter().map(|own| format!("{} {}", own.name, own.value)));
    let note = figures.iter().find_map(|own| own.note).map(|note| format!("; {note}"));
    eprintln!("So far: {}{}", each.join(", "), note.unwrap_or_default());
}

impl Args {
    async fn measure(&self, benchmark: Benchmark, stop: &mut Stop) -> Result<Vec<Measurement>> {
        let place =
            |sites| Place { folder: self.dir.clone(), sites, nodes: 1, hubs: 1, stays: false };
        let load = |sites, minutes| {
            (self.sites.unwrap_or(sites), self.duration.unwrap_or(Duration::from_mins(minutes)))
        };
        Ok(match benchmark {
            Benchmark::Apps => {
                let plan = apps::plan(self.package.as_deref()).await?;
                [plan].into_iter().chain(with_sandbox(place(1), stop, apps::apply).await?).collect()
            }
            Benchmark::Product => with_sandbox(place(1), stop, product::run).await?.into(),
            Benchmark::Collector => stop.unless_asked(collector::run()).await?.into(),
            Benchmark::Console => vec![stop.unless_asked(console::run()).await?],
            Benchmark::Inputs => inputs::run()?,
            Benchmark::Placement => vec![placement::run()?],
            Benchmark::RolloutPlan => rollout_plan::run()?.into(),
            Benchmark::Status => vec![with_sandbox(place(1), stop, status::run).await?],
            Benchmark::Agent => vec![with_sandbox(place(1), stop, agent::run).await?],
            Benchmark::Proxy => vec![with_sandbox(place(0), stop, proxy::run).await?],
            Benchmark::Dependencies => vec![with_sandbox(place(0), stop, dependencies::run).await?],
            Benchmark::Engine => with_sandbox(place(0), stop, engine::run).await?,
            Benchmark::Failover => {
                vec![with_sandbox(Place { hubs: 2, ..place(1) }, stop, failover::run).await?]
            }
            Benchmark::Fleet => {
                let (sites, idle) = load(10_000, 5);
                with_sandbox(place(1), stop, async |own| fleet::run(own, sites, idle).await).await?
            }
            Benchmark::Soak => {
                let (sites, length) = load(1_000, 30);
                with_sandbox(place(1), stop, async |own| soak::run(own, sites, length).await)
                    .await?
            }
        })
    }

    /// Refuses a flag that no chosen benchmark reads.
    fn check(&self) -> Result<()> {
        use Benchmark::*;
        let is_for = |own: &[Benchmark]| self.name.is_none_or(|name| own.contains(&name));
        ensure!(self.package.is_none() || is_for(&[Apps]), "--package is for apps");
        let is_sized = self.sites.is_some() || self.duration.is_some();
        ensure!(
            !is_sized || is_for(&[Fleet, Soak]),
            "--sites and --duration are for fleet and soak"
        );
        let has_no_sandbox = is_for(&[Collector, Console, Inputs, Placement, RolloutPlan]);
        ensure!(
            self.dir.is_none() || !has_no_sandbox,
            "that benchmark has no sandbox; leave --dir out"
        );
        let is_used = self
            .dir
            .as_ref()
            .is_some_and(|dir| dir.read_dir().is_ok_and(|mut own| own.next().is_some()));
        ensure!(!is_used, "--dir holds files; give a new or empty folder");
        Ok(())
    }
}

pub async fn run(args: Args) -> Result<()> {
    args.check()?;
    let (mut stop, mut measured) = (Stop::listen()?, Vec::new());
    let is_chosen =
        |own: &&Benchmark| args.name.map_or(**own != Benchmark::Soak, |name| name == **own);
    let mut chosen = Vec::from_iter(Benchmark::value_variants().iter().filter(is_chosen));
    // It asks the most of the machine, and one that is too small should fail early.
    chosen.sort_by_key(|own| **own != Benchmark::Fleet);
    for benchmark in chosen {
        let figures = Box::pin(args.measure(*benchmark, &mut stop)).await?;
        if args.name.is_none() {
            tell(&figures);
        }
        measured.extend(figures);
    }
    let row = |m: &Measurement| {
        let outcome = if m.met { "met" } else { "missed" };
        [
            format!("{}{}", m.name, if m.note.is_some() { " *" } else { "" }),
            format!("{} {}", m.value, m.unit),
            m.target.map_or("none".into(), |target| format!("{target} {}", m.unit)),
            outcome.into(),
        ]
    };
    args.output.print(&measured, || {
        let note = measured.iter().find_map(|own| own.note).map(|note| format!("\n\n* {note}"));
        table(["BENCHMARK", "MEASURED", "TARGET", "OUTCOME"], measured.iter().map(row))
            + &note.unwrap_or_default()
    })?;
    ensure!(measured.iter().all(|measurement| measurement.met), "a target was missed");
    Ok(())
}
