//! Seeded faults on real sites, during installs, upgrades and rollouts. A seed fixes the work, the
//! faults, their order and their times. Nobody steps in, and afterwards all must be well.

mod harm;
mod schedule;
mod watch;

use std::collections::BTreeSet;
use std::time::Duration;

use farside_api::rollout::{Outcome, Phase, RolloutStatus, Track};
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_cluster::Observer;
use farside_link::{HubInfo, node_reports};
use serde_json::json;

use self::schedule::{Fault, Schedule, Work};
use crate::fleet::site;
use crate::harness::{Case, eventually, succeeded};
use crate::long::upgrades::dedicated_sandbox_with;

/// For one seed to settle, once its faults are over.
const TIMEOUT: Duration = Duration::from_secs(360);

/// One seed's run. Its sites back each other up.
struct Run {
    case: Case,
    sites: Vec<String>,
    /// At each site.
    nodes: u8,
    hubs: u16,
}

impl Run {
    fn nodes_of(&self, site: &str) -> Vec<String> {
        (1..=self.nodes).map(|number| format!("{site}/node-{number}")).collect()
    }
    fn track(&self, work: Work) -> Track<'_> {
        if work == Work::Release { Track::Release } else { Track::AppSet(self.case.name) }
    }

    /// Starts the work, and gives its Rollout's name.
    async fn begin(&self, work: Work, seed: u64) -> String {
        let case = &self.case;
        let name = self.case.name;
        for site in &self.sites {
            case.label(site, json!({"pair": "faults"})).await;
        }
        let install = async |word| {
            let rollout = json!({"soak": "0s", "budgets": [{"label": "pair"}]});
            let selector = json!({"matchLabels": {"pair": "faults"}});
            case.apply(case.app_set(json!({"selector": selector, "removalLimit": 2, "template": {"values": {"word": word}}, "rollout": rollout}))).await
        };
        match work {
            Work::Install => drop(install(name).await),
            Work::Upgrade => {
                install("old").await;
                self.completes(&format!("{name}-1")).await;
                case.set_values(json!({"word": name})).await;
                return format!("{name}-2");
            }
            Work::Release => {
                case.write("word", name);
                // A new OS makes each node drain and reboot, under its site's lock.
                let os = case.os(2 + (seed % 250) as u8, "true");
                case.push(name, &format!("--bootstrap /etc/word=word {os}"));
                case.farside(&format!("rollout start release/{name} --soak 0s --budget pair"));
                return format!("release-{name}-1");
            }
        }
        format!("{name}-1")
    }

    async fn completes(&self, rollout: &str) {
        let observer = Observer::default();
        let name = ObjectRef::new(kinds::ROLLOUT, "default", rollout);
        let mut last = RolloutStatus::default();
        let watch = async {
            while last.phase != Some(Phase::Completed)
                || last.counts.succeeded as usize != self.sites.len()
            {
                if let Ok(Some(found)) = observer.get(&self.case.hub, &name).await {
                    let now: RolloutStatus = found.status().unwrap();
                    assert_ne!(
                        now.phase,
                        Some(Phase::Stopped),
                        "{name} needs a person: {:?}",
                        now.cause
                    );
                    if std::mem::replace(&mut last, now) != last {
                        continue;
                    }
                }
                observer.changed().await;
            }
        };
        let outcome = tokio::time::timeout(TIMEOUT, watch).await;
        assert!(outcome.is_ok(), "{name} did not settle: {last:#?}");
    }

    /// Uploads packages, one after another, and notes those that the hub said it had.
    /// The package's name, if the hub acknowledged it.
    async fn upload(&self, number: u32) -> Option<String> {
        let name = format!("{}-note-{number}", self.case.name);
        let folder = self.case.package(&name, "1.0-1", "", &[("part", json!({}))]);
        let line = format!("farside app upload {folder} --package-only");
        self.case.run_async("hub", &line).await.status.success().then_some(name)
    }

    async fn keep_uploading(&self, acknowledged: &mut Vec<String>) {
        for number in 1.. {
            acknowledged.extend(self.upload(number).await);
            tokio::time::sleep(Duration::from_secs(4)).await;
        }
    }

    async fn check_arrival(&self, work: Work) {
        let case = &self.case;
        for name in &self.sites {
            case.wait_for_ready(&site(name), "Ready", "").await;
            let outcome = case.assigned(self.track(work), name).await.unwrap().outcome;
            assert_eq!(outcome, Some(Outcome::Succeeded), "{name}");
            let word = if work == Work::Release {
                std::fs::read_to_string(
                    case.layout.inside(name, "node-1").unwrap().join("etc/word"),
                )
                .ok()
            } else {
                case.wait_for_ready(&self.function(name), "Ready", "").await;
                case.word_at(name).await
            };
            assert_eq!(word.as_deref(), Some(case.name), "{name}");
        }
    }

    fn function(&self, site: &str) -> ObjectRef {
        ObjectRef::new(kinds::NF_DEPLOYMENT, "default", &format!("{}.{site}", self.case.name))
    }

    async fn packages(&self) -> Vec<Object> {
        let mut all = self.case.hub.list(&kinds::APP_PACKAGE, "default", "").await.unwrap();
        all.retain(|object| object.name().starts_with(&format!("{}-note-", self.case.name)));
        all
    }

    /// An export reads the archive back, and checks its digest.
    async fn check_kept(&self, acknowledged: &[String]) {
        let all = self.packages().await;
        for name in acknowledged {
            let is_it =
                |package: &&Object| package.text("/status/contents/application") == Some(name);
            let package = all.iter().find(is_it).unwrap_or_else(|| panic!("{name} is lost"));
            assert!(package.conditions().is_true(READY), "{name}");
            succeeded(self.case.run(
                "hub",
                &format!("farside app export apppackage/{0} --out {0}.tar", package.name()),
            ));
        }
    }

    /// All that the hub has made for Apps, and all that is in their namespace at the sites.
    async fn leavings(&self) -> Vec<ObjectRef> {
        let mut found = Vec::new();
        for kind in [
            kinds::APP,
            kinds::NF_DEPLOYMENT,
            kinds::HELM_RELEASE,
            kinds::SECRET,
            kinds::CONFIG_MAP,
        ] {
            let is_ours =
                |object: &Object| json!(object.metadata).to_string().contains(self.case.name);
            found.extend(
                self.case.hub.list(&kind, "default", "").await.unwrap().into_iter().filter(is_ours),
            );
        }
        for name in &self.sites {
            let cluster = self.case.layout.connect(name).await.unwrap();
            for kind in [kinds::DEPLOYMENT, kinds::POD, kinds::SECRET, kinds::CONFIG_MAP] {
                found.extend(cluster.list(&kind, self.case.name, "").await.unwrap());
            }
        }
        found
            .iter()
            .filter(|object| object.name() != "kube-root-ca.crt")
            .map(Object::object_ref)
            .collect()
    }

    async fn clear(&self) {
        self.case.hub.delete(&self.case.object_ref(kinds::APP_SET)).await.unwrap();
        for package in self.packages().await {
            self.case.hub.delete(&package.object_ref()).await.unwrap();
        }
        let mut last = Vec::new();
        eventually("nothing is orphaned", async || {
            let left = self.leavings().await;
            if std::mem::replace(&mut last, left) != last {
                eprintln!(
                    "  left: {}",
                    farside_api::abbreviated_list(
                        &Vec::from_iter(last.iter().map(ToString::to_string)),
                        last.len()
                    )
                );
            }
            last.is_empty()
        })
        .await;
    }

    async fn play(&self, seed: u64) {
        let schedule = Schedule::of(seed, self.sites.len() as u64, self.hubs.into());
        eprintln!("{}: {schedule:?}", self.case.name);
        let first = self.upload(0).await.expect("an upload fails before any fault");
        let mut acknowledged = vec![first];
        let mut rebooted = BTreeSet::new();
        let work = async {
            let rollout = self.begin(schedule.work, seed).await;
            let faults = async {
                for (pause, fault) in &schedule.faults {
                    tokio::time::sleep(*pause).await;
                    self.inflict(*fault).await;
                }
            };
            tokio::select! {
                () = faults => {}
                () = self.keep_uploading(&mut acknowledged) => {}
            }
            self.completes(&rollout).await;
        };
        tokio::select! {
            () = work => {}
            () = self.watch_budget() => {}
            () = self.watch_lease() => {}
            () = self.watch_locks(&mut rebooted) => {}
        }
        let all = self.sites.len() * usize::from(self.nodes);
        assert_eq!(
            rebooted.len(),
            if schedule.work == Work::Release { all } else { 0 },
            "{rebooted:?}"
        );
        self.check_arrival(schedule.work).await;
        self.check_kept(&acknowledged).await;
        self.clear().await;
        eprintln!("  settled, and kept {} uploads", acknowledged.len());
    }
}

/// `FARSIDE_SEEDS`, such as `7` or `3,12`, takes the place of 1 to 20.
#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn twenty_seeds() {
    let given = std::env::var("FARSIDE_SEEDS").ok();
    let seeds = given.map_or(Vec::from_iter(1..=20), |list| {
        list.split(',').map(|seed| seed.parse().unwrap()).collect()
    });
    let (_, sandbox) = dedicated_sandbox_with("faults", "--sites=2 --nodes=2 --hubs=2", &[]).await;
    for seed in seeds {
        let case = Case::on(sandbox.layout, format!("seed{seed:03}").leak(), None).await;
        let sites = vec!["site-1".into(), "site-2".into()];
        Run { case, sites, nodes: 2, hubs: 2 }.play(seed).await;
    }
}

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn on_a_full_disk_an_agent_restarts_and_a_release_waits_for_room() {
    let (case, _sandbox) = dedicated_sandbox_with("full-disk", "--sites=1", &[]).await;
    let run = Run { case, sites: vec!["site-1".into()], nodes: 1, hubs: 1 };
    run.run_on_node(0, harm::FILL).await;
    run.inflict(Fault::KillAgent(0)).await;
    let rollout = run.begin(Work::Release, 0).await;
    // The Site is Blocked only after three minutes, but whoever follows the upgrade is told at once.
    let hub = &run.case.hub;
    let proxy = HubInfo::read(hub).await.unwrap().proxy(hub).unwrap();
    eventually("the node names the cause", async || {
        let reports = node_reports(&proxy, &site("site-1")).await.unwrap_or_default();
        let mut doings = reports.into_values().flatten().filter_map(|report| report.waiting_for);
        doings.any(|waiting_for| waiting_for.contains("No space left"))
    })
    .await;
    run.run_on_node(0, harm::FREE).await;
    run.completes(&rollout).await;
    run.check_arrival(Work::Release).await;
}

#[tokio::test]
async fn a_short_seed() {
    let case = Case::alone("short-seed").await;
    Run { case, sites: vec!["site-1".into()], nodes: 1, hubs: 1 }.play(schedule::SHORT).await;
}
