//! A real collector's process, from gRPC in to the store that Prometheus scrapes.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farside_api::gnmic::rest::APPLY;
use farside_collector::router::{COUNTERS, Router};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::Measurement;
use super::probes::Process;

const ROUTERS: u32 = 125;
const INTERFACES: u32 = 500;
const SERIES: u64 = (ROUTERS * INTERFACES) as u64 * COUNTERS.len() as u64;
/// So 625,000 values are offered each second.
const INTERVAL: Duration = Duration::from_millis(1600);
const ROUNDS: u64 = 10;
const TARGET: f64 = 500_000.0;
const TIMEOUT: Duration = Duration::from_secs(300);

struct Figures {
    per_core: f64,
    dropped: f64,
    bytes_each: f64,
    scrape: Duration,
}

struct CollectorProcess {
    client: reqwest::Client,
    api: String,
    process: Process,
}

impl CollectorProcess {
    fn resident_bytes(&self) -> Result<f64> {
        Ok(self.process.mebibytes("VmRSS")? * f64::from(1 << 20))
    }

    async fn counter(&self, name: &str) -> Result<u64> {
        let page = self.client.get(format!("{}/metrics", self.api)).send().await?.text().await?;
        let metric = format!("farside_collector_output_{name}");
        let line = page.lines().find(|line| line.starts_with(&metric));
        Ok(line.and_then(|line| line.rsplit(' ').next()).unwrap_or("0").parse()?)
    }

    async fn until(&self, holds: impl AsyncFn(u64) -> bool) -> Result<u64> {
        let start = Instant::now();
        loop {
            match self.counter("values_total").await {
                Ok(count) if holds(count).await => return Ok(count),
                _ => ensure!(start.elapsed() < TIMEOUT, "the collector did not get there"),
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

pub(super) async fn listen() -> Result<(TcpListener, String)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?.to_string();
    Ok((listener, address))
}

async fn measure(encoding: &str) -> Result<Figures> {
    let folder = tempfile::tempdir()?;
    let ((_, api), (_, page)) = tokio::try_join!(listen(), listen())?;
    let file = folder.path().join("config.yaml");
    let settings = json!({"api-server": {"address": api, "enable-metrics": true}});
    std::fs::write(&file, settings.to_string())?;
    let mut command = tokio::process::Command::new(std::env::current_exe()?);
    let child = command.args(["collector", "--config"]).arg(&file).kill_on_drop(true).spawn()?;
    let pid = child.id().context("the collector has ended")?;
    let process = Process(format!("/proc/{pid}").into());
    let client = reqwest::Client::builder().no_proxy().build()?;
    let collector = CollectorProcess { client, api: format!("http://{api}"), process };
    collector.until(async |_| true).await?;
    let idle = collector.resident_bytes()?;

    let subscription = json!({"paths": ["/interfaces/interface/state/counters"], "stream-mode": "sample", "sample-interval": INTERVAL.as_nanos() as u64, "encoding": encoding});
    let mut config = json!({"targets": {}, "subscriptions": {"default/core/counters": subscription}, "outputs": {"default/core/page": {"type": "prometheus", "listen": page, "expiration": "10m"}}});
    let mut routers = Vec::new();
    let mut tasks = JoinSet::new();
    // They join one by one, so that their samples are spread as a network's are.
    for at in 0..ROUTERS {
        let router = Arc::new(Router::new(INTERFACES, Vec::new()));
        let (listener, address) = listen().await?;
        tasks.spawn(router.clone().serve(listener));
        routers.push(router);
        config["targets"][format!("default/router-{at}")] =
            json!({"address": address, "insecure": true});
        let request = collector.client.post(format!("{}{APPLY}", collector.api));
        let answer = request.body(Value::to_string(&config)).send().await?.text().await?;
        ensure!(answer.is_empty(), "the collector refuses: {answer}");
        tokio::time::sleep(INTERVAL / ROUTERS).await;
    }
    let first = collector.until(async |count| count >= 2 * SERIES).await?;
    let before = collector.process.processor_seconds()?;
    let last = collector.until(async |count| count >= first + ROUNDS * SERIES).await?;
    let after = collector.process.processor_seconds()?;

    routers.iter().for_each(|router| router.is_paused.store(true, Relaxed));
    tokio::time::sleep(INTERVAL).await;
    let sent = || routers.iter().map(|router| router.values_sent.load(Relaxed)).sum::<u64>();
    let has_dropped = async || collector.counter("dropped").await.is_ok_and(|dropped| dropped > 0);
    let stored = collector.until(async |count| count == sent() || has_dropped().await).await?;
    let bytes_each = (collector.resident_bytes()? - idle) / SERIES as f64;
    let start = Instant::now();
    let mut pieces = Vec::new();
    let mut response = collector.client.get(format!("http://{page}/metrics")).send().await?;
    while let Some(piece) = response.chunk().await? {
        pieces.push(piece);
    }
    let scrape = start.elapsed();
    let lines = pieces.iter().flatten().filter(|byte| **byte == b'\n').count();
    let is_whole = lines as u64 == SERIES + 2 * COUNTERS.len() as u64;
    ensure!(is_whole, "a scrape has {lines} lines, for {SERIES} series");
    let per_core = ((last - first) as f64 / (after - before)).round();
    Ok(Figures { per_core, dropped: (sent() - stored) as f64, bytes_each, scrape })
}

pub(super) async fn run() -> Result<[Measurement; 5]> {
    let leaves = measure("PROTO").await?;
    let json = measure("JSON_IETF").await?;
    let unit = "values a second for each core";
    Ok([
        Measurement::at_least("collector", leaves.per_core, unit, TARGET),
        Measurement::at_least("collector-json", json.per_core, unit, TARGET),
        Measurement::at_most("collector-dropped", leaves.dropped + json.dropped, "values", 0.0),
        Measurement::new("collector-memory", leaves.bytes_each, "bytes for each series"),
        Measurement::new("collector-scrape", leaves.scrape.as_secs_f64() * 1000.0, "ms"),
    ])
}
