//! `farside bench`. `docs/performance.md` gives each method.

mod agent;
mod apps;
mod collector;
mod console;
mod dependencies;
mod engine;
mod failover;
mod fleet;
mod flux;
mod gnmic;
mod inputs;
mod load_fleet;
mod placement;
mod probes;
mod product;
mod proxy;
mod rollout_plan;
mod soak;
mod status;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use farside_api::GoDuration;
use farside_artifacts::child_command;
use farside_cli::commands::sandbox::{SandboxOptions, with_sandbox};
use farside_cli::output::{OutputArgs, prefixed, table};
use farside_cli::signals::ShutdownSignal;
use farside_sandbox::Layout;
use serde::Serialize;

#[derive(clap::Args)]
pub struct Args {
    /// The benchmark to run [default: all but flux, gnmic and soak]
    name: Option<Benchmark>,
    /// The package that `apps` plans [default: a made-up one of OpenStack's size]
    #[arg(long, value_name = "TARBALL_OR_FOLDER")]
    package: Option<std::path::PathBuf>,
    /// How many sites the load fleet has [default: 10000, and 1000 for soak]
    #[arg(long, value_parser = clap::value_parser!(u32).range(10..=90_000))]
    sites: Option<u32>,
    /// How many objects of each kind `flux` delivers [default: 100, and then 1000]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=5000))]
    objects: Option<u32>,
    /// How long `fleet` idles, or `soak` runs [default: 5m, and 30m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    duration: Option<Duration>,
    /// Keep the sandbox's files, with its logs, in this folder
    #[arg(long, value_name = "FOLDER", requires = "name")]
    dir: Option<std::path::PathBuf>,
    #[command(flatten)]
    output: OutputArgs,
}

fn duration(text: &str) -> Result<Duration> {
    let given = text.parse::<GoDuration>().map_err(anyhow::Error::msg)?.0;
    ensure!(given.as_secs() >= 10, "it must be 10s or more");
    Ok(given)
}

/// A command line of plain words, run in the sandbox against one of its clusters.
fn sandbox_command(layout: &Layout, cluster: &str, line: &str) -> std::process::Command {
    let mut words = line.split(' ');
    let mut command = child_command(layout.bin().join(words.next().unwrap_or_default()));
    command.args(words).current_dir(layout.root()).env("HOME", layout.root());
    command.env("KUBECONFIG", layout.kubeconfig(cluster));
    command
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
    /// HelmReleases and Kustomizations against Flux's own controllers; it needs FARSIDE_PEERS
    Flux,
    /// The collector against gnmic, to Prometheus and to Kafka; it needs FARSIDE_PEERS
    Gnmic,
    /// How soon kubectl reaches a site again when either of two replicas is killed
    Failover,
    /// A hub under 10,000 simulated nodes: enrolment, idling, a restart and a rollout
    Fleet,
    /// Whether a hub's memory and file descriptors stay flat under churn
    Soak,
}

#[derive(Serialize)]
struct Measurement {
    name: String,
    value: f64,
    unit: &'static str,
    target: Option<f64>,
    met: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<&'static str>,
}

impl Measurement {
    /// A figure that has no target.
    fn new(name: &str, value: f64, unit: &'static str) -> Self {
        // Adding zero makes the sum of nothing print as 0, and not as -0.
        let value = (value * 100.0).round() / 100.0 + 0.0;
        Self { name: name.into(), value, unit, target: None, met: true, note: None }
    }

    fn with_note(self, note: &'static str) -> Self {
        Self { note: Some(note), ..self }
    }

    fn at_most(name: &str, value: f64, unit: &'static str, target: f64) -> Self {
        Self { target: Some(target), met: value <= target, ..Self::new(name, value, unit) }
    }

    fn millis_at_most(name: &str, time: Duration, target_ms: f64) -> Self {
        Self::at_most(name, time.as_secs_f64() * 1000.0, "ms", target_ms)
    }

    fn at_least(name: &str, value: f64, unit: &'static str, target: f64) -> Self {
        Self { met: value >= target, ..Self::at_most(name, value, unit, target) }
    }
}

/// A run may take most of an hour, and one that fails prints no table.
fn print_progress(measurements: &[Measurement]) {
    let each = measurements.iter().map(|result| format!("{} {}", result.name, result.value));
    let note = prefixed("; ", &measurements.iter().find_map(|result| result.note));
    eprintln!("So far: {}{note}", Vec::from_iter(each).join(", "));
}

impl Args {
    async fn measure(
        &self,
        chosen: Benchmark,
        stop: &mut ShutdownSignal,
    ) -> Result<Vec<Measurement>> {
        let folder = self.dir.clone();
        let sandbox = |sites| SandboxOptions { folder, sites, nodes: 1, hubs: 1, detach: false };
        let load = |sites, minutes| {
            (self.sites.unwrap_or(sites), self.duration.unwrap_or(Duration::from_mins(minutes)))
        };
        Ok(match chosen {
            Benchmark::Apps => {
                let plan = apps::plan(self.package.as_deref()).await?;
                let [apply, handover] = with_sandbox(sandbox(1), stop, apps::apply).await?;
                vec![plan, apply, handover]
            }
            Benchmark::Product => with_sandbox(sandbox(1), stop, product::run).await?.into(),
            Benchmark::Collector => stop.or_interrupt(collector::run()).await?.into(),
            Benchmark::Console => vec![stop.or_interrupt(console::run()).await?],
            Benchmark::Inputs => inputs::run()?,
            Benchmark::Placement => vec![placement::run()?],
            Benchmark::RolloutPlan => rollout_plan::run()?.into(),
            Benchmark::Status => vec![with_sandbox(sandbox(1), stop, status::run).await?],
            Benchmark::Agent => vec![with_sandbox(sandbox(1), stop, agent::run).await?],
            Benchmark::Proxy => vec![with_sandbox(sandbox(0), stop, proxy::run).await?],
            Benchmark::Dependencies => {
                vec![with_sandbox(sandbox(0), stop, dependencies::run).await?]
            }
            Benchmark::Engine => with_sandbox(sandbox(0), stop, engine::run).await?,
            Benchmark::Gnmic => stop.or_interrupt(gnmic::run()).await?,
            Benchmark::Flux => flux::run(self.objects, stop).await?,
            Benchmark::Failover => {
                let replicated = SandboxOptions { hubs: 2, ..sandbox(1) };
                vec![with_sandbox(replicated, stop, failover::run).await?]
            }
            Benchmark::Fleet => {
                let (sites, idle) = load(10_000, 5);
                with_sandbox(sandbox(1), stop, async |layout| fleet::run(layout, sites, idle).await)
                    .await?
            }
            Benchmark::Soak => {
                let (sites, length) = load(1_000, 30);
                let run = async |layout: &Layout| soak::run(layout, sites, length).await;
                with_sandbox(sandbox(1), stop, run).await?
            }
        })
    }

    /// Refuses a flag that no chosen benchmark reads.
    fn check(&self) -> Result<()> {
        use Benchmark::*;
        let is_for =
            |benchmarks: &[Benchmark]| self.name.is_none_or(|name| benchmarks.contains(&name));
        ensure!(self.package.is_none() || is_for(&[Apps]), "--package is for apps");
        ensure!(self.objects.is_none() || self.name == Some(Flux), "--objects is for flux");
        let is_unsized = self.sites.is_none() && self.duration.is_none();
        ensure!(
            is_unsized || is_for(&[Fleet, Soak]),
            "--sites and --duration are for fleet and soak"
        );
        let Some(dir) = &self.dir else { return Ok(()) };
        ensure!(self.name != Some(Flux), "flux has a sandbox for each run; leave --dir out");
        let has_no_sandbox = is_for(&[Collector, Console, Inputs, Placement, RolloutPlan]);
        ensure!(!has_no_sandbox, "that benchmark has no sandbox; leave --dir out");
        let is_used = dir.read_dir().is_ok_and(|mut entries| entries.next().is_some());
        ensure!(!is_used, "--dir holds files; give a new or empty folder");
        Ok(())
    }
}

pub async fn run(args: Args) -> Result<()> {
    args.check()?;
    let mut stop = ShutdownSignal::listen()?;
    let mut measured = Vec::new();
    let is_chosen = |benchmark: &&Benchmark| {
        args.name.map_or(
            !matches!(benchmark, Benchmark::Flux | Benchmark::Gnmic | Benchmark::Soak),
            |name| name == **benchmark,
        )
    };
    let mut chosen = Vec::from_iter(Benchmark::value_variants().iter().filter(is_chosen));
    // It asks the most of the machine, and one that is too small should fail early.
    chosen.sort_by_key(|benchmark| **benchmark != Benchmark::Fleet);
    for benchmark in chosen {
        let measurements = Box::pin(args.measure(*benchmark, &mut stop)).await?;
        if args.name.is_none() {
            print_progress(&measurements);
        }
        measured.extend(measurements);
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
    let header = ["BENCHMARK", "MEASURED", "TARGET", "OUTCOME"];
    let note = prefixed("\n\n* ", &measured.iter().find_map(|result| result.note));
    args.output.print(&measured, || table(header, measured.iter().map(row)) + &note)?;
    ensure!(measured.iter().all(|measurement| measurement.met), "a target was missed");
    Ok(())
}
