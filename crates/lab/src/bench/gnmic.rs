//! The collector against gnmic. Both run at once, from one file, each with routers of its own.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use farside_collector::router::{COUNTERS, Router};
use farside_sandbox::{KafkaBroker, free_port, peer};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::Measurement;
use super::collector::listen;
use super::probes::Process;

/// So 20,000 values a second, in 40,000 series.
const ROUTERS: u32 = 10;
const INTERFACES: u32 = 250;
const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
const SCRAPE_INTERVAL: Duration = Duration::from_secs(10);
const SCRAPES: u32 = 2;
const MEMORY_SAMPLES: u32 = 50;

/// Of the kinds that public files use most.
fn typical_processors() -> Value {
    json!({
        "p1": {"event-drop": {"condition": r#".tags.interface_name | startswith("mgmt")"#}},
        "p2": {"event-add-tag": {"value-names": ["octets$"], "add": {"unit": "bytes"}}},
        "p3": {"event-extract-tags": {"tags": [r"^ethernet-(?P<slot>\d+)/(?P<port>\d+)$"]}},
        "p4": {"event-strings": {"value-names": ["^/interfaces/"], "transforms": [{"path-base": {"apply-on": "name"}}]}},
        "p5": {"event-convert": {"value-names": ["^(in|out)-"], "type": "float"}},
    })
}

struct Case<'a> {
    name: String,
    encoding: &'a str,
    has_processors: bool,
    /// Otherwise it writes to a page for Prometheus.
    kafka: Option<&'a KafkaBroker>,
}

struct Cost {
    values_per_core: f64,
    peak_mebibytes: f64,
    /// The series of its last scrape, or the bytes of its topic.
    written: u64,
}

async fn measure(case: &Case<'_>, program: &Path, verb: &str) -> Result<Cost> {
    let folder = tempfile::tempdir()?;
    let page = format!("127.0.0.1:{}", free_port()?);
    let topic = format!("{}-{verb}", case.name);
    let mut output = match case.kafka {
        Some(broker) => json!({"type": "kafka", "address": broker.address, "topic": topic}),
        None => json!({"type": "prometheus", "listen": page}),
    };
    let mut file = json!({"insecure": true, "encoding": case.encoding});
    if case.has_processors {
        file["processors"] = typical_processors();
        output["event-processors"] = json!(["p1", "p2", "p3", "p4", "p5"]);
    }
    file["outputs"]["out"] = output;
    let interval = format!("{SAMPLE_INTERVAL:?}");
    file["subscriptions"]["counters"] = json!({"paths": ["/interfaces/interface/state/counters"], "stream-mode": "sample", "sample-interval": interval});
    let mut routers = Vec::new();
    let mut tasks = JoinSet::new();
    for index in 0..ROUTERS {
        let (listener, address) = listen().await?;
        file["targets"][format!("router-{index}")] = json!({"address": address});
        let router = routers.push_mut(Arc::new(Router::new(INTERFACES, Vec::new())));
        tasks.spawn(router.clone().serve(listener));
    }
    std::fs::write(folder.path().join("config.yaml"), file.to_string())?;
    let mut command = tokio::process::Command::new(program);
    command.env_clear().env("HOME", folder.path()).current_dir(&folder).stdout(Stdio::null());
    let child = command.args([verb, "--config", "config.yaml"]).kill_on_drop(true).spawn()?;
    let process = Process(format!("/proc/{}", child.id().context("it has ended")?).into());

    let total = |figure: fn(&Process) -> Result<f64>| {
        process.children()?.iter().chain([&process]).map(figure).sum::<Result<f64>>()
    };
    let sent = || routers.iter().map(|router| router.values_sent.load(Relaxed)).sum::<u64>();
    let client = reqwest::Client::builder().no_proxy().build()?;
    // Between two samples, so that none is half done at either end.
    tokio::time::sleep(SAMPLE_INTERVAL * 15 / 4).await;
    let sent_before = sent();
    let worked_before = total(Process::processor_seconds)?;
    let mut ticks = tokio::time::interval(SCRAPE_INTERVAL / MEMORY_SAMPLES);
    let mut peak_mebibytes = 0f64;
    let mut series = 0;
    for _ in 0..SCRAPES {
        let scrape = async {
            if case.kafka.is_none() {
                let text =
                    client.get(format!("http://{page}/metrics")).send().await?.text().await?;
                series = text.lines().filter(|line| line.contains("source=")).count() as u64;
            }
            anyhow::Ok(())
        };
        let sample = async {
            for _ in 0..MEMORY_SAMPLES {
                ticks.tick().await;
                peak_mebibytes = peak_mebibytes.max(total(|process| process.mebibytes("RssAnon"))?);
            }
            Ok(())
        };
        tokio::try_join!(scrape, sample)?;
    }
    let worked = total(Process::processor_seconds)? - worked_before;
    let written = case.kafka.map_or(series, |broker| broker.stored_bytes(&topic));
    Ok(Cost { values_per_core: (sent() - sent_before) as f64 / worked, peak_mebibytes, written })
}

async fn compare(case: Case<'_>, [farside, gnmic]: &[PathBuf; 2]) -> Result<[Measurement; 2]> {
    let (ours, theirs) =
        tokio::try_join!(measure(&case, farside, "collector"), measure(&case, gnmic, "subscribe"))?;
    let name = &case.name;
    let all_series = u64::from(ROUTERS * INTERFACES) * COUNTERS.len() as u64;
    let have_kept_up = match case.kafka {
        Some(_) => ours.written.abs_diff(theirs.written) < theirs.written / 5,
        None => [ours.written, theirs.written] == [all_series; 2],
    };
    ensure!(have_kept_up, "{name}: Farside wrote {}, and gnmic {}", ours.written, theirs.written);
    eprintln!(
        "{name}: {:.0} and {:.0} values a second for each core, {:.1} and {:.1} MiB",
        ours.values_per_core, theirs.values_per_core, ours.peak_mebibytes, theirs.peak_mebibytes
    );
    let speed = ours.values_per_core / theirs.values_per_core;
    let target = if case.kafka.is_some() { 8.0 } else { 15.0 };
    let memory = theirs.peak_mebibytes / ours.peak_mebibytes;
    Ok([
        Measurement::at_least(&format!("{name}-speed"), speed, "times gnmic's", target),
        Measurement::at_least(&format!("{name}-memory"), memory, "times less than gnmic's", 8.0),
    ])
}

pub(super) async fn run() -> Result<Vec<Measurement>> {
    let programs = [std::env::current_exe()?, peer("gnmic")?];
    let jars = peer("kafka")?;
    let mut measurements = Vec::new();
    let mut broker = None;
    let to_prometheus =
        ["proto", "json_ietf", "json", "ascii"].map(|encoding| ("prometheus", encoding));
    for (output, encoding) in to_prometheus.into_iter().chain([("kafka", "proto")]) {
        if output == "kafka" {
            broker = Some(KafkaBroker::start(&jars, &[], "", &[]).await?);
        }
        for (has_processors, suffix) in [(false, ""), (true, "-processors")] {
            let name = format!("gnmic-{output}-{encoding}{suffix}").replace('_', "-");
            let case = Case { name, encoding, has_processors, kafka: broker.as_ref() };
            measurements.extend(compare(case, &programs).await?);
        }
    }
    Ok(measurements)
}
