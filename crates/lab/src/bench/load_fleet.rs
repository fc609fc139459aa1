//! A load fleet on a sandbox's hub: single-node Sites of one tenant, and the processes that stand in
//! for their nodes.

use std::collections::HashMap;
use std::ops::Range;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farside_agent::{SimulationCommand, SimulationStats};
use farside_api::release::ReleaseSpec;
use farside_api::rollout::{Phase, RolloutStatus};
use farside_api::site::{SiteSecret, SiteState};
use farside_api::{Object, ObjectRef, kinds};
use farside_artifacts::{ReleaseKey, child_command};
use farside_cluster::{Cluster, Observer, data_value};
use farside_link::token::{EnrolmentConfig, Token};
use farside_link::{HubAuthority, HubInfo};
use farside_sandbox::{Layout, RELEASE};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use rustix::process::{Pid, setpriority_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Child;

pub(super) const NAMESPACE: &str = "load";
/// Every report of a figure that depends on it says this.
pub(super) const SIMULATION_NOTE: &str = "the nodes' own work is simulated; their keys, TLS, tunnels and protocol, the hub and the API server are real";
const PROCESSES: usize = 4;
/// At the very lowest, the nodes could starve until their tunnels closed.
const NICENESS: i32 = 10;
const CONCURRENCY: usize = 8;
/// How long a count may stand still.
const TIMEOUT: Duration = Duration::from_secs(300);

pub(super) struct LoadFleet<'a> {
    pub layout: &'a Layout,
    pub hub: Arc<Cluster>,
    observer: Observer,
    key: ReleaseKey,
    /// The spec of the sandbox's Release.
    release: Value,
    processes: tokio::sync::Mutex<Vec<Child>>,
    _states: tempfile::TempDir,
}

pub(super) fn site(number: u32) -> ObjectRef {
    ObjectRef::new(kinds::SITE, NAMESPACE, &format!("site-{number:05}"))
}

farside_api::views! {
    /// Decodes no more than this, as it is polled for every site while the hub is being timed.
    struct SiteStatusView { state: Option<SiteState> }
}

fn site_state(site: &Object) -> Option<SiteState> {
    site.status_view::<SiteStatusView>().state
}

/// Waits until `count` gives `goal`.
pub(super) async fn wait_for_count(
    what: &str,
    goal: usize,
    mut count: impl AsyncFnMut() -> Result<usize>,
) -> Result<()> {
    let mut last = 0;
    let mut moved = Instant::now();
    let mut notified = Instant::now();
    loop {
        let now = count().await?;
        if now == goal {
            return Ok(());
        }
        if std::mem::replace(&mut last, now) != now {
            moved = Instant::now();
        }
        ensure!(moved.elapsed() < TIMEOUT, "only {now} of {goal} {what}");
        if notified.elapsed() > Duration::from_secs(30) {
            eprintln!("{now} of {goal} {what}");
            notified = Instant::now();
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

impl<'a> LoadFleet<'a> {
    pub async fn start(layout: &'a Layout) -> Result<Self> {
        let hub = layout.connect("hub").await?;
        let namespace = ObjectRef::new(kinds::NAMESPACE, "", NAMESPACE).manifest(json!({}));
        hub.apply("farside-bench", &namespace).await?;
        let release = hub.get(&ObjectRef::new(kinds::RELEASE, "", RELEASE)).await?;
        let release = release.context("the sandbox has no Release")?;
        let agent =
            release.spec::<ReleaseSpec>()?.agent_file().context("it has no agent")?.digest.clone();
        // Real nodes have disks of their own, and do not take turns with etcd at this one.
        let states = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
        let start = |number| {
            let mut command =
                tokio::process::Command::from(child_command(std::env::current_exe()?));
            let log = std::fs::File::create(layout.logs("hub").join(format!("load-{number}.log")))?;
            command.arg("load-fleet").arg(states.path()).arg(agent.to_string());
            command.env("FARSIDE_LOG", "warn").stdin(Stdio::piped()).stdout(Stdio::piped());
            let child = command.stderr(log).kill_on_drop(true).spawn()?;
            // Real nodes have processors of their own too.
            let pid = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
            setpriority_process(Some(pid.context("it ended at once")?), NICENESS)?;
            anyhow::Ok(child)
        };
        Ok(Self {
            processes: (0..PROCESSES).map(start).collect::<Result<Vec<_>, _>>()?.into(),
            key: ReleaseKey::parse(&std::fs::read_to_string(layout.release_key())?)?,
            release: release.body["spec"].clone(),
            observer: Observer::default(),
            _states: states,
            layout,
            hub,
        })
    }

    /// From a watch.
    pub async fn sites(&self) -> Result<Vec<Arc<Object>>> {
        Ok(self.observer.list(&self.hub, &kinds::SITE, NAMESPACE, "").await?)
    }

    pub async fn until_connected(&self, goal: usize) -> Result<()> {
        let count = async || Ok(self.stats().await?.connected);
        wait_for_count("nodes are connected", goal, count).await
    }

    pub async fn until_ready(&self, goal: usize) -> Result<()> {
        let is_ready = |site: &&Arc<Object>| site_state(site) == Some(SiteState::Ready);
        let count = async || Ok(self.sites().await?.iter().filter(is_ready).count());
        wait_for_count("sites are Ready", goal, count).await
    }

    /// Makes Sites, in pairs that back each other up, and returns the commands that enrol their nodes.
    pub async fn create(&self, numbers: Range<u32>) -> Result<Vec<SimulationCommand>> {
        let create = async |number: u32| {
            let labels = json!({"pair": format!("pair-{}", number / 2), "region": format!("region-{}", number % 20)});
            let body = json!({"metadata": {"labels": labels}, "spec": {"initialRelease": RELEASE}});
            let made = self.hub.create(&site(number).manifest(body)).await?;
            anyhow::Ok((made.uid().to_owned(), number))
        };
        let made: HashMap<_, _> =
            stream::iter(numbers).map(create).buffered(CONCURRENCY).try_collect().await?;
        let has_key =
            |site: &&Arc<Object>| made.contains_key(site.uid()) && site_state(site).is_some();
        let count = async || Ok(self.sites().await?.iter().filter(has_key).count());
        wait_for_count("Sites have keys", made.len(), count).await?;

        let endpoint = self.layout.sites_endpoint()?;
        let info = HubInfo::read(&self.hub).await?;
        let ca_hash = HubAuthority::ca_hash(&info.authority)?;
        let command = async |number: u32| {
            let secret = self.hub.get(&SiteSecret::Enrolment.object_ref(&site(number))).await?;
            let key = secret
                .and_then(|secret| data_value(&secret, "key"))
                .context("a Site has no key")?;
            let enrolment: EnrolmentConfig = serde_json::from_value(json!({
                "site": site(number).name, "tenant": NAMESPACE, "endpoint": endpoint, "caHash": ca_hash, "releaseKey": self.key.public(),
            }))?;
            let now = Timestamp::now();
            let token = Token::mint(enrolment, &key, now, now + SignedDuration::from_hours(2))?;
            anyhow::Ok(SimulationCommand::On { number, token: Some(token.expose().into()) })
        };
        stream::iter(made.into_values()).map(command).buffered(CONCURRENCY).try_collect().await
    }

    pub async fn send_commands(
        &self,
        commands: impl IntoIterator<Item = SimulationCommand>,
    ) -> Result<()> {
        let mut scripts = [const { String::new() }; PROCESSES];
        for command in commands {
            let recipients = match command {
                SimulationCommand::On { number, .. } | SimulationCommand::Off { number } => {
                    &mut scripts[number as usize % PROCESSES..][..1]
                }
                SimulationCommand::Count => &mut scripts[..],
            };
            recipients.iter_mut().for_each(|script| *script += &format!("{}\n", json!(command)));
        }
        let mut processes = self.processes.lock().await;
        let send = async |(process, script): (&mut Child, String)| {
            let pipe = process.stdin.as_mut().context("no pipe")?;
            pipe.write_all(script.as_bytes()).await.context("a process of the load fleet has ended")
        };
        futures::future::try_join_all(processes.iter_mut().zip(scripts).map(send)).await.map(drop)
    }

    pub async fn stats(&self) -> Result<SimulationStats> {
        self.send_commands([SimulationCommand::Count]).await?;
        let mut all = SimulationStats::default();
        for process in self.processes.lock().await.iter_mut() {
            let mut line = String::new();
            let mut output = BufReader::new(process.stdout.as_mut().context("no pipe")?);
            output.read_line(&mut line).await?;
            let stats: SimulationStats =
                serde_json::from_str(&line).context("a process of the load fleet has ended")?;
            all.connected += stats.connected;
            all.tunnels_opened += stats.tunnels_opened;
            all.too_many_requests += stats.too_many_requests;
        }
        Ok(all)
    }

    /// Signs the sandbox's Release again, as the `round`th after it, and starts its Rollout.
    pub async fn roll_out(&self, round: u64, at_once: u32) -> Result<ObjectRef> {
        let name = format!("load-{round}");
        let mut spec = self.release.clone();
        spec["serial"] = (spec["serial"].as_u64().unwrap_or_default() + round).into();
        spec["signature"] = json!(self.key.sign(&name, &spec));
        let release = ObjectRef::new(kinds::RELEASE, "", &name).manifest(json!({"spec": spec}));
        self.hub.apply("farside-bench", &release).await?;
        let strategy = json!({"soak": "0s", "maxInProgress": at_once, "waves": [{"percent": 10}], "budgets": [{"label": "pair"}]});
        let rollout = ObjectRef::new(kinds::ROLLOUT, NAMESPACE, &name);
        let body = json!({"spec": {"release": name, "strategy": strategy}});
        Ok(self.hub.apply("farside-bench", &rollout.manifest(body)).await?.object_ref())
    }

    /// Fails if the Rollout has stopped.
    pub async fn progress(&self, rollout: &ObjectRef) -> Result<RolloutStatus> {
        let found = self.observer.get(&self.hub, rollout).await?;
        let status: RolloutStatus =
            found.map(|rollout| rollout.status()).transpose()?.unwrap_or_default();
        let cause = status.cause.as_deref().unwrap_or_default();
        ensure!(status.phase != Some(Phase::Stopped), "{rollout} stopped: {cause}");
        Ok(status)
    }
}
