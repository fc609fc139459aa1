//! The steps that are done once for a whole site. One control node is leader, and records each in
//! the `SharedState`, so that another can resume if it dies.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail, ensure};
use farside_api::release::File;
use farside_api::site::{Member, Stage};
use farside_api::{Kind, ObjectRef, kinds, sha256_hex};
use farside_cluster::{Cluster, data_value};
use k8s_openapi::api::core::v1::NodeSpec;
use serde_json::json;
use tokio::time::Instant;

use super::manifests::unhealthy_cause;
use super::{NodeReconciler, StageContext, health};
use crate::coordination::{SharedState, SiteRequest, node_ref};
use crate::error::{Queued, ReleaseFailed};
use crate::planner::PeerStatus;

const CREDENTIALS_SECRET: &str = "cloud-credentials";
/// The attempt that a Job was run for. A failed Job is run again only for another attempt.
const RUN_FOR_ANNOTATION: &str = "farside.dev/run-for";

impl NodeReconciler {
    /// The first control node that answers leads; `None` is this one. Two that cannot see each
    /// other do no harm, as both would apply the same objects.
    pub async fn leader(&self) -> Result<Option<(&Member, PeerStatus)>> {
        for control in self.earlier_controls() {
            if let Ok(status) = self.peer_status(control, false).await {
                return Ok(Some((control, status)));
            }
        }
        ensure!(self.is_control(), "no control node answers");
        Ok(None)
    }

    /// Has the leader do `work`, and waits until it has. Only the leader's own work has a deadline.
    pub async fn run_on_leader(
        &self,
        stage: Stage,
        ctx: &StageContext,
        work: impl AsyncFnOnce(&Cluster) -> Result<()>,
    ) -> Result<()> {
        let response = self.site_request(SiteRequest::Get).await?;
        if response.release == self.desired.release && response.done.contains(&stage) {
            return Ok(());
        }
        match self.leader().await? {
            Some((leader, status)) if status.failed == Some(self.desired.id()) => {
                bail!("waiting for {}, on which this Release has failed", leader.name)
            }
            // A leader that has finished does not run again, even if a restore has reset the lock
            // state.
            Some((_, status)) if status.has_passed(&self.desired, stage) => return Ok(()),
            Some((leader, _)) => {
                bail!(Queued(format!("waiting for {}, which is the leader", leader.name)))
            }
            None => {}
        }
        let api = self.api().await?;
        // From here on, what another Release did may be undone.
        let claim = |shared: &mut SharedState| {
            if shared.release != self.desired.release {
                (shared.release, shared.done) = (self.desired.release.clone(), Vec::new());
            }
        };
        SharedState::update(&api, claim).await?;
        match work(&api).await {
            Err(error) if !self.is_new && ctx.since.elapsed() > self.release.deadline() => {
                bail!(ReleaseFailed(format!("{error:#}")))
            }
            outcome => outcome?,
        }
        let mark_done = |shared: &mut SharedState| {
            claim(shared);
            shared.done.push(stage);
        };
        SharedState::update(&api, mark_done).await.map(drop)
    }

    pub async fn install_cloud_provider(&self, ctx: &StageContext) -> Result<()> {
        let Some(name) = &self.node_config().cloud_provider else { return Ok(()) };
        let provider = self.release.cloud_providers.iter().find(|provider| provider.name == *name);
        let provider = provider.ok_or_else(|| {
            ReleaseFailed(format!(
                "the Release has no cloud provider {name}; correct the Site's spec.cloudProvider"
            ))
        })?;
        self.load_images(|_| true).await?;
        self.run_on_leader(Stage::CloudProvider, ctx, async |api| {
            let secret_ref = ObjectRef::new(kinds::SECRET, "kube-system", CREDENTIALS_SECRET);
            let secret = api.get(&secret_ref).await?.unwrap_or_default();
            let mut missing = provider.keys.clone();
            missing.retain(|key| data_value(&secret, key).is_none_or(|value| value.is_empty()));
            let keys = missing.join(", ");
            ensure!(missing.is_empty(), "{secret_ref} lacks {keys}; create it at the site");
            let id = format!("{} {:?}", self.desired.release, secret.metadata.resource_version);
            let checked = self.run_job(api, &provider.check, &id).await;
            checked.context("checking the cloud credentials")?;
            self.apply_manifests(api, std::slice::from_ref(&provider.manifests)).await
        })
        .await
    }

    pub async fn apply_workloads(&self, ctx: &mut StageContext) -> Result<()> {
        if !self.has_images.load(Ordering::Relaxed) {
            self.load_images(|_| true).await?;
            self.has_images.store(true, Ordering::Relaxed);
        }
        // A pod may land on any node, so all of them must have its image, and their new kubelet.
        if !self.is_new && self.leader().await?.is_none() {
            let has_images =
                |status: &PeerStatus| status.release == self.desired.release && status.has_images;
            let mut peers = self.observe_peers(false).await;
            peers.retain(|peer| !peer.status.as_ref().is_some_and(has_images));
            // A dead leader is not waited for by the one that has taken its place.
            peers.retain(|peer| self.earlier_controls().all(|control| control.name != peer.name));
            if let Some(peer) = peers.first() {
                ctx.since = Instant::now();
                let cause = format!("waiting for {} to load the images", peer.name);
                ensure!(peer.status.is_none(), Queued(cause));
                bail!(cause);
            }
        }
        self.run_on_leader(Stage::Workloads, ctx, async |api| {
            let manifests = &self.release.manifests;
            for stage in BTreeSet::from_iter(manifests.iter().map(|manifest| manifest.stage)) {
                let in_stage = manifests.iter().filter(|manifest| manifest.stage == stage);
                let files = Vec::from_iter(in_stage.map(|manifest| manifest.file.clone()));
                let applied = self.apply_manifests(api, &files).await;
                applied.with_context(|| format!("manifests of stage {stage}"))?;
            }
            self.prune(api).await
        })
        .await?;
        if self.is_new { Ok(()) } else { self.run_planner(Some(Stage::Workloads), ctx).await }
    }

    pub async fn migrate_storage(&self, ctx: &StageContext) -> Result<()> {
        if self.release.storage.is_empty() && self.release.migrations.is_empty() {
            return Ok(());
        }
        self.run_on_leader(Stage::Storage, ctx, async |api| {
            self.apply_manifests(api, &self.release.storage).await?;
            let done = SharedState::update(api, |_| {}).await?.migrations;
            let is_pending = |migration: &&File| !done.contains(&migration.name);
            for migration @ File { name, .. } in self.release.migrations.iter().filter(is_pending) {
                let ran = self.run_job(api, migration, name).await;
                ran.with_context(|| format!("the migration {name}"))?;
                let record = |shared: &mut SharedState| _ = shared.migrations.insert(name.clone());
                SharedState::update(api, record).await?;
            }
            Ok(())
        })
        .await
    }

    /// Fails until the Job in `file` has completed. Its name follows from `id`, so it runs once.
    async fn run_job(&self, api: &Cluster, file: &File, id: &str) -> Result<()> {
        let is_job = |job: &_| ObjectRef::from_manifest(job).kind.name == "Job";
        let mut job = self.read_manifests(std::slice::from_ref(file))?.pop().filter(is_job);
        let job = job
            .as_mut()
            .ok_or_else(|| ReleaseFailed(format!("{} must hold one Job", file.name)))?;
        let stem = ObjectRef::from_manifest(job).name;
        let run_for = json!(self.desired.id()).to_string();
        let suffix = &sha256_hex(id.as_bytes())[..8];
        let name = format!("{}-{suffix}", &stem[..stem.floor_char_boundary(50)]);
        let metadata = json!({"name": name, "annotations": {RUN_FOR_ANNOTATION: run_for}});
        let patch = json!({"metadata": metadata, "spec": {"ttlSecondsAfterFinished": null}});
        farside_manifest::merge_values(job, patch);
        let name = ObjectRef::from_manifest(job);
        let found = match api.get(&name).await? {
            Some(found) => found,
            None => api.create(job).await?,
        };
        match unhealthy_cause(api, &found).await? {
            None => Ok(()),
            Some(cause) if !found.conditions().is_true("Failed") => bail!("waiting for {cause}"),
            Some(cause) if found.annotation(RUN_FOR_ANNOTATION) == Some(&run_for) => {
                bail!(ReleaseFailed(cause))
            }
            Some(_) => {
                api.delete(&name).await?;
                bail!("running {name} again")
            }
        }
    }

    pub async fn finish(&self, ctx: &StageContext) -> Result<()> {
        let api = self.api().await?;
        if self.is_control() {
            let account = ObjectRef::new(Kind::new("v1", "ServiceAccount"), "default", "default");
            api.get(&account).await?.context("the controller manager is not working yet")?;
        }
        let node = api.get(&node_ref(&self.host.name)).await?.unwrap_or_default();
        let taints = node.spec::<NodeSpec>().unwrap_or_default().taints.unwrap_or_default();
        let is_tainted = taints.iter().any(|taint| taint.key == "node.kubernetes.io/not-ready");
        ensure!(!is_tainted, "Kubernetes does not schedule pods here yet");
        health::check_node(self, &api).await?;
        if !self.is_new {
            self.check_services()?;
            self.wait_for_pods_after_reboot(&api).await?;
        }
        // The Release is not healthy until each node has replaced its pods.
        if self.node_config().drain && !self.is_new && self.is_control() {
            let is_behind = |status: &PeerStatus| {
                status.versions.release.is_some()
                    && !status.has_passed(&self.desired, Stage::Workloads)
            };
            let mut peers = self.observe_peers(false).await.into_iter();
            if let Some(peer) = peers.find(|peer| peer.status.as_ref().is_some_and(is_behind)) {
                bail!(Queued(format!("waiting for {} to replace its pods", peer.name)));
            }
        }
        self.run_on_leader(Stage::Finish, ctx, async |api| {
            self.apply_manifests(api, &self.release.ongoing).await?;
            self.check_manifests(api).await
        })
        .await?;
        let mut upgrade_state = self.upgrade_state()?;
        upgrade_state.finished.retain(|name| *name != self.desired.release);
        upgrade_state.finished.push(self.desired.release.clone());
        upgrade_state.serial = upgrade_state.serial.max(self.release.serial);
        self.store_upgrade_state(&upgrade_state)?;
        self.collect_garbage(&upgrade_state.running)
    }
}
