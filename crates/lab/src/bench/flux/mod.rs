//! The engine against Flux's own controllers. Each run has a new hub, with no nodes, to itself.

mod kubelet;
mod workload;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farside_api::{Kind, kinds};
use farside_cli::commands::sandbox::{SandboxOptions, with_sandbox};
use farside_cli::signals::ShutdownSignal;
use farside_cluster::Cluster;
use farside_node::until;
use farside_sandbox::{Flux, FluxController, Layout, peer};

use self::workload::{Phase, Workload};
use super::Measurement;
use super::probes::Process;

const SIZES: [u32; 2] = [100, 1000];
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// For up to this long after a CRD is established, the API server delays each create by two seconds.
const NEW_CRD_PERIOD: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Side {
    Farside,
    Flux,
}

struct Cost {
    seconds: f64,
    processor_seconds: f64,
    peak_mebibytes: f64,
    requests: f64,
}

pub(super) async fn run(size: Option<u32>, stop: &mut ShutdownSignal) -> Result<Vec<Measurement>> {
    for name in FluxController::ALL.map(FluxController::name).into_iter().chain(["crds"]) {
        peer(name)?;
    }
    workload::check_charts()?;
    ensure!(
        std::fs::exists("/proc/thread-self/children")?,
        "the kernel does not list a process's children"
    );
    let mut measurements = Vec::new();
    for size in size.map_or(SIZES.into(), |size| vec![size]) {
        // The least speed, and the most processor time and memory, as multiples of Flux's.
        for (kind, speed, share) in
            [(kinds::HELM_RELEASE, 2.0, 0.5), (kinds::KUSTOMIZATION, 3.0, 0.25)]
        {
            let mut costs = async |side| {
                let options =
                    SandboxOptions { folder: None, sites: 0, nodes: 1, hubs: 1, detach: false };
                with_sandbox(options, stop, async |layout| measure(layout, side, &kind, size).await)
                    .await
            };
            let engine = costs(Side::Farside).await?;
            let flux = costs(Side::Flux).await?;
            for ((phase, engine), flux) in Phase::ALL.iter().zip(engine).zip(flux) {
                let name =
                    |figure| format!("{}s-{size}-{phase:?}-{figure}", kind.name).to_lowercase();
                let unit = "of Flux's";
                measurements.extend([
                    Measurement::at_least(
                        &name("speed"),
                        flux.seconds / engine.seconds,
                        "times Flux's",
                        speed,
                    ),
                    Measurement::at_most(
                        &name("processor"),
                        engine.processor_seconds / flux.processor_seconds,
                        unit,
                        share,
                    ),
                    Measurement::at_most(
                        &name("memory"),
                        engine.peak_mebibytes / flux.peak_mebibytes,
                        unit,
                        share,
                    ),
                    Measurement::new(&name("requests"), engine.requests / flux.requests, unit),
                ]);
            }
        }
    }
    Ok(measurements)
}

/// Tuned as in Flux's own benchmark, with its temporary files in memory.
async fn start_flux(
    layout: &Layout,
    hub: &Cluster,
    kind: &Kind,
    memory: &std::path::Path,
) -> Result<(Flux, Vec<Process>)> {
    Flux::install(hub).await?;
    let has_logged = |file: std::path::PathBuf, words| async move {
        let holds =
            || async { std::fs::read_to_string(&file).ok().filter(|log| log.contains(words)) };
        let logged = tokio::time::timeout(Duration::from_secs(60), until(holds)).await;
        logged.with_context(|| format!("{} never said {words:?}", file.display()))
    };
    has_logged(layout.logs("hub").join("farside.log"), "the engine is off").await?;
    let own =
        if *kind == kinds::HELM_RELEASE { FluxController::Helm } else { FluxController::Kustomize };
    let controllers = [FluxController::Source, own];
    let flux = Flux::start(layout, "hub", &controllers, |controller, command| {
        command.env("TMPDIR", memory).args(match controller {
            FluxController::Source => {
                &["--concurrent=10", "--helm-cache-max-size=10", "--helm-cache-ttl=60m"][..]
            }
            FluxController::Kustomize => &["--concurrent=20", "--requeue-dependency=5s"],
            FluxController::Helm => &["--concurrent=10", "--requeue-dependency=5s"],
        });
    })?;
    let mut processes = Vec::new();
    for name in controllers.map(FluxController::name) {
        has_logged(Flux::logs(layout).join(format!("{name}.log")), "Starting workers").await?;
        processes.push(Process::supervised(&Flux::logs(layout), name)?);
    }
    Ok((flux, processes))
}

async fn measure(layout: &Layout, side: Side, kind: &Kind, size: u32) -> Result<Vec<Cost>> {
    let hub = layout.connect("hub").await?;
    let memory = tempfile::tempdir_in("/dev/shm")?;
    let (_flux, processes) = match side {
        Side::Farside => (None, vec![Process::at_hub(layout, "farside")?]),
        Side::Flux => {
            let (flux, processes) = start_flux(layout, &hub, kind, memory.path()).await?;
            (Some(flux), processes)
        }
    };
    let workload = Workload::new(layout, hub.clone(), kind.clone(), size).await?;
    tokio::time::sleep(NEW_CRD_PERIOD).await;
    let total =
        |figure: fn(&Process) -> Result<f64>| processes.iter().map(figure).sum::<Result<f64>>();
    let mut costs = Vec::new();
    for phase in Phase::ALL {
        let revision = workload.publish(phase)?;
        let requests = count_requests(&hub).await?;
        let worked = total(Process::processor_seconds_with_children)?;
        let started = Instant::now();
        let mut peak_mebibytes = 0f64;
        let sample = async {
            loop {
                peak_mebibytes = peak_mebibytes.max(total(Process::anonymous_mebibytes)?);
                tokio::time::sleep(SAMPLE_INTERVAL).await;
            }
        };
        tokio::select! {
            outcome = workload.deliver(phase, &revision) => outcome,
            failure = kubelet::run(&hub) => failure,
            failure = sample => failure,
        }?;
        let cost = Cost {
            seconds: started.elapsed().as_secs_f64(),
            processor_seconds: total(Process::processor_seconds_with_children)? - worked,
            peak_mebibytes,
            requests: (count_requests(&hub).await? - requests) / f64::from(size),
        };
        eprintln!(
            "{size} {}s, {phase:?}, {side:?}: {:.1} s, {:.1} processor seconds, {:.0} MiB, {:.0} requests for each",
            kind.name, cost.seconds, cost.processor_seconds, cost.peak_mebibytes, cost.requests
        );
        costs.push(cost);
    }
    Ok(costs)
}

/// Of every client, the controller manager too.
async fn count_requests(hub: &Cluster) -> Result<f64> {
    let request = axum::http::Request::get("/metrics").body(Vec::new())?;
    let page = hub.send(hub.client().request_text(request)).await?;
    let counters = page.lines().filter(|line| line.starts_with("apiserver_request_total{"));
    Ok(counters.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
}
