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

const ROUTERS: u32 = 125;
const INTERFACES: u32 = 500;
const SERIES: u64 = (ROUTERS * INTERFACES) as u64 * COUNTERS.len() as u64;
/// So 625,000 values are offered each second.
const INTERVAL: Duration = Duration::from_millis(1600);
const ROUNDS: u64 = 10;
const TARGET: f64 = 500_000.0;
const PATIENCE: Duration = Duration::from_secs(300);
/// Linux gives a process's times in these, whatever its own tick is.
const TICKS_A_SECOND: f64 = 100.0;

struct Figures {
    per_core: f64,
    dropped: f64,
    bytes_each: f64,
    scrape: Duration,
}

struct Subject {
    client: reqwest::Client,
    api: String,
    process: tokio::process::Child,
}

impl Subject {
    fn file(&self, name: &str) -> Result<String> {
        Ok(std::fs::read_to_string(format!(
            "/proc/{}/{name}",
            self.process.id().context("the collector has ended")?
        ))?)
    }

    /// Of all its threads, in the kernel too.
    fn busy_seconds(&self) -> Result<f64> {
        let stat = self.file("stat")?;
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        Ok(fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_A_SECOND)
    }

    fn resident_bytes(&self) -> Result<f64> {
        let status = self.file("status")?;
        let kilobytes =
            status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
        Ok(kilobytes.context("it has no VmRSS")?.parse::<f64>()? * 1024.0)
    }

    async fn counter(&self, name: &str) -> Result<u64> {
        let page = self.client.get(format!("{}/metrics", self.api)).send().await?.text().await?;
        let line =
            page.lines().find(|line| line.starts_with(&format!("farside_collector_output_{name}")));
        Ok(line.and_then(|own| own.rsplit(' ').next()).unwrap_or("0").parse()?)
    }

    async fn until(&self, holds: impl AsyncFn(u64) -> bool) -> Result<u64> {
        let start = Instant::now();
        loop {
            match self.counter("values_total").await {
                Ok(count) if holds(count).await => return Ok(count),
                _ => ensure!(start.elapsed() < PATIENCE, "the collector did not get there"),
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

async fn listen() -> Result<(TcpListener, String)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?.to_string();
    Ok((listener, address))
}

async fn measure(encoding: &str) -> Result<Figures> {
    let (folder, ((_, api), (_, page))) =
        (tempfile::tempdir()?, tokio::try_join!(listen(), listen())?);
    let file = folder.path().join("config.yaml");
    std::fs::write(
        &file,
        json!({"api-server": {"address": api, "enable-metrics": true}}).to_string(),
    )?;
    let process = tokio::process::Command::new(std::env::current_exe()?)
        .args(["collector", "--config"])
        .arg(&file)
        .kill_on_drop(true)
        .spawn()?;
    let subject = Subject {
        client: reqwest::Client::builder().no_proxy().build()?,
        api: format!("http://{api}"),
        process,
    };
    subject.until(async |_| true).await?;
    let idle = subject.resident_bytes()?;

    let subscription = json!({"paths": ["/interfaces/interface/state/counters"], "stream-mode": "sample", "sample-interval": INTERVAL.as_nanos() as u64, "encoding": encoding});
    let mut config = json!({"targets": {}, "subscriptions": {"default/core/counters": subscription}, "outputs": {"default/core/page": {"type": "prometheus", "listen": page, "expiration": "10m"}}});
    let (mut routers, mut tasks) = (Vec::new(), JoinSet::new());
    // They join one by one, so that their samples are spread as a network's are.
    for at in 0..ROUTERS {
        let (router, (listener, address)) =
            (Arc::new(Router::new(INTERFACES, Vec::new())), listen().await?);
        tasks.spawn(router.clone().serve(listener));
        routers.push(router);
        config["targets"][format!("default/router-{at}")] =
            json!({"address": address, "insecure": true});
        let answer = subject
            .client
            .post(format!("{}{APPLY}", subject.api))
            .body(Value::to_string(&config))
            .send()
            .await?
            .text()
            .await?;
        ensure!(answer.is_empty(), "the collector refuses: {answer}");
        tokio::time::sleep(INTERVAL / ROUTERS).await;
    }
    let (first, before) =
        (subject.until(async |count| count >= 2 * SERIES).await?, subject.busy_seconds()?);
    let (last, after) = (
        subject.until(async |count| count >= first + ROUNDS * SERIES).await?,
        subject.busy_seconds()?,
    );

    routers.iter().for_each(|router| router.is_paused.store(true, Relaxed));
    tokio::time::sleep(INTERVAL).await;
    let sent = || routers.iter().map(|router| router.values_sent.load(Relaxed)).sum::<u64>();
    let stored = subject
        .until(async |count| {
            count == sent() || subject.counter("dropped").await.is_ok_and(|own| own > 0)
        })
        .await?;
    let bytes_each = (subject.resident_bytes()? - idle) / SERIES as f64;
    let (start, mut pieces) = (Instant::now(), Vec::new());
    let mut response = subject.client.get(format!("http://{page}/metrics")).send().await?;
    while let Some(piece) = response.chunk().await? {
        pieces.push(piece);
    }
    let (scrape, lines) =
        (start.elapsed(), pieces.iter().flatten().filter(|byte| **byte == b'\n').count());
    ensure!(
        lines as u64 == SERIES + 2 * COUNTERS.len() as u64,
        "a scrape has {lines} lines, for {SERIES} series"
    );
    Ok(Figures {
        per_core: ((last - first) as f64 / (after - before)).round(),
        dropped: (sent() - stored) as f64,
        bytes_each,
        scrape,
    })
}

pub(super) async fn run() -> Result<[Measurement; 5]> {
    let (leaves, json) = (measure("PROTO").await?, measure("JSON_IETF").await?);
    Ok([
        Measurement::at_least(
            "collector",
            leaves.per_core,
            "values a second for each core",
            TARGET,
        ),
        Measurement::at_least(
            "collector-json",
            json.per_core,
            "values a second for each core",
            TARGET,
        ),
        Measurement::at_most("collector-dropped", leaves.dropped + json.dropped, "values", 0.0),
        Measurement::of("collector-memory", leaves.bytes_each, "bytes for each series"),
        Measurement::of("collector-scrape", leaves.scrape.as_secs_f64() * 1000.0, "ms"),
    ])
}
