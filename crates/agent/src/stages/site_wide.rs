//! The steps that are done once for a whole site. One control node leads, and notes each on the
//! board, so that another goes on from there if it dies.

use anyhow::{Context, Result, bail, ensure};
use farside_api::release::File;
use farside_api::site::{Member, Stage};
use farside_api::{Kind, Object, ObjectRef, kinds, sha256_hex};
use farside_cluster::{Cluster, data_of};
use serde_json::json;

use super::workloads::unhealthy;
use super::{Failed, Node, Queued, Walk, monitor, node_named};
use crate::board::{Board, Request};
use crate::planner::Answer;

const CREDENTIALS: &str = "cloud-credentials";
/// On a Job: what it was run for. One that failed is run again only for something else.
const RUN_FOR: &str = "farside.dev/run-for";

impl Node {
    /// The first control node that answers leads; `None` is this one. Two that cannot see each
    /// other do no harm, as both would apply the same objects.
    pub(super) async fn leader(&self) -> Result<Option<(&Member, Answer)>> {
        for senior in self.seniors() {
            if let Ok(answer) = self.ask(senior, "ping", &false).await {
                return Ok(Some((senior, answer)));
            }
        }
        ensure!(self.is_control(), "no control node answers");
        Ok(None)
    }

    /// Has the leader do `work`, and waits until it has. Only the leader's own work has a deadline.
    pub(super) async fn once(
        &self,
        stage: Stage,
        walk: &Walk,
        work: impl AsyncFnOnce(&Cluster) -> Result<()>,
    ) -> Result<()> {
        let seen = self.at_site(Request::Look).await?;
        if seen.release == self.goal.release && seen.done.contains(&stage) {
            return Ok(());
        }
        match self.leader().await? {
            Some((leader, answer)) if answer.failed == Some(self.goal.id()) => {
                bail!("waiting for {}, on which this Release has failed", leader.name)
            }
            // One that has finished does not walk again, though a restore has turned the board back.
            Some((_, answer)) if answer.has_passed(&self.goal, stage) => return Ok(()),
            Some((leader, _)) => bail!(Queued(format!("waiting for {}, which leads", leader.name))),
            None => {}
        }
        let api = self.api().await?;
        // From here on, what another Release did may be undone.
        let claim = |board: &mut Board| {
            if board.release != self.goal.release {
                (board.release, board.done) = (self.goal.release.clone(), Vec::new());
            }
        };
        Board::update(&api, claim).await?;
        match work(&api).await {
            Err(error) if !self.is_new && walk.since.elapsed() > self.release.deadline() => {
                bail!(Failed(format!("{error:#}")))
            }
            outcome => outcome?,
        }
        let note = |board: &mut Board| {
            claim(board);
            board.done.push(stage);
        };
        Board::update(&api, note).await.map(drop)
    }

    pub(super) async fn integrate_cloud(&self, walk: &Walk) -> Result<()> {
        let Some(name) = &self.orders().cloud_provider else { return Ok(()) };
        let provider = self.release.cloud_providers.iter().find(|provider| provider.name == *name);
        let provider = provider.ok_or_else(|| {
            Failed(format!(
                "the Release has no cloud provider {name}; correct the Site's spec.cloudProvider"
            ))
        })?;
        self.load_images(|_| true).await?;
        self.once(Stage::CloudProvider, walk, async |api| {
            let place = ObjectRef::new(kinds::SECRET, "kube-system", CREDENTIALS);
            let secret = api.get(&place).await?.unwrap_or_default();
            let lacking: Vec<_> = provider
                .keys
                .iter()
                .filter(|key| data_of(&secret, key).is_none_or(|value| value.is_empty()))
                .cloned()
                .collect();
            ensure!(
                lacking.is_empty(),
                "{place} lacks {}; create it at the site",
                lacking.join(", ")
            );
            let id = format!("{} {:?}", self.goal.release, secret.metadata.resource_version);
            self.run_job(api, &provider.check, &id).await.context("the credential's check")?;
            self.apply(api, std::slice::from_ref(&provider.manifests)).await
        })
        .await
    }

    pub(super) async fn migrate_storage(&self, walk: &Walk) -> Result<()> {
        if self.release.storage.is_empty() && self.release.migrations.is_empty() {
            return Ok(());
        }
        self.once(Stage::Storage, walk, async |api| {
            self.apply(api, &self.release.storage).await?;
            let done = Board::update(api, |_| {}).await?.migrations;
            for migration in
                self.release.migrations.iter().filter(|migration| !done.contains(&migration.name))
            {
                self.run_job(api, migration, &migration.name)
                    .await
                    .with_context(|| format!("the migration {}", migration.name))?;
                Board::update(api, |board| _ = board.migrations.insert(migration.name.clone()))
                    .await?;
            }
            Ok(())
        })
        .await
    }

    /// Fails until the Job in `file` has completed. Its name follows from `id`, so it runs once.
    async fn run_job(&self, api: &Cluster, file: &File, id: &str) -> Result<()> {
        let mut job =
            self.manifests(std::slice::from_ref(file))?.pop().filter(|job| job["kind"] == "Job");
        let job = job.as_mut().ok_or_else(|| Failed(format!("{} must hold one Job", file.name)))?;
        let (stem, run_for) = (ObjectRef::of_manifest(job).name, json!(self.goal.id()).to_string());
        job["metadata"]["name"] = format!(
            "{}-{}",
            &stem[..stem.floor_char_boundary(50)],
            &sha256_hex(id.as_bytes())[..8]
        )
        .into();
        farside_manifest::merge_values(
            job,
            json!({"metadata": {"annotations": {RUN_FOR: run_for}}, "spec": {"ttlSecondsAfterFinished": null}}),
        );
        let name = ObjectRef::of_manifest(job);
        let found = match api.get(&name).await? {
            Some(found) => found,
            None => api.create(&Object::from_value(job.clone())?).await?,
        };
        match unhealthy(api, &found).await? {
            None => Ok(()),
            Some(what) if !found.conditions().is_true("Failed") => bail!("waiting for {what}"),
            Some(what) if found.annotation(RUN_FOR) == Some(&run_for) => bail!(Failed(what)),
            Some(_) => {
                api.delete(&name).await?;
                bail!("running {name} again")
            }
        }
    }

    pub(super) async fn finish(&self, walk: &Walk) -> Result<()> {
        let api = self.api().await?;
        if self.is_control() {
            let account = ObjectRef::new(Kind::new("v1", "ServiceAccount"), "default", "default");
            api.get(&account).await?.context("the controller manager is not at work yet")?;
        }
        let own = api.get(&node_named(&self.host.name)).await?.unwrap_or_default();
        let is_tainted = own
            .items("/spec/taints")
            .iter()
            .any(|taint| taint["key"] == "node.kubernetes.io/not-ready");
        ensure!(!is_tainted, "Kubernetes does not schedule pods here yet");
        monitor::node_is_ready(self, &api).await?;
        if !self.is_new {
            self.check_services()?;
            self.await_pods_after_reboot(&api).await?;
        }
        // The Release is not healthy until each node has replaced its pods.
        if self.orders().drain && !self.is_new && self.is_control() {
            let lags = |answer: &Answer| {
                answer.versions.release.is_some()
                    && !answer.has_passed(&self.goal, Stage::Workloads)
            };
            if let Some(late) =
                self.ask_all(false).await.iter().find(|peer| peer.answer.as_ref().is_some_and(lags))
            {
                bail!(Queued(format!("waiting for {} to replace its pods", late.name)));
            }
        }
        self.once(Stage::Finish, walk, async |api| {
            self.apply(api, &self.release.ongoing).await?;
            self.verify(api).await
        })
        .await?;
        let mut ledger = self.ledger()?;
        ledger.finished.retain(|name| *name != self.goal.release);
        ledger.finished.push(self.goal.release.clone());
        ledger.serial = ledger.serial.max(self.release.serial);
        self.store(&ledger)?;
        self.discard_old_files(&ledger)
    }
}
