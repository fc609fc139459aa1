//! Applying a revision's HelmReleases, each after those that it depends on.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use farside_api::app::ReleaseStage::{self, Applied, Applying, Failed, Pending};
use farside_api::app::{Operation, ReleaseProgress};
use farside_api::flux::{FINALIZER, FORCE_AT, REQUESTED_AT, RESET_AT};
use farside_api::nephio::NfState;
use farside_api::{Cause, Object, kinds};
use farside_cluster::helm_storage::Release as HelmRecord;
use farside_cluster::{ClusterReader, ObjectReader};
use farside_diagnose::{Attempt, assess_flux_object, attempt};
use jiff::Timestamp;
use serde::Deserialize;
use tokio::time::Instant;

use super::{AppContext, Progress, Target, armada_hooks, nf_deployment, phase_id};
use crate::helm_releases::{ADOPTED_BY, DESIRED_DIGEST, WRITTEN_BY};
use crate::lifecycle::last_good;
use crate::package::Release;
use crate::revision::Revision;
use crate::{DesiredRelease, MANAGER, OWNER, helm_releases};

farside_api::views! {
    struct ReleaseOptions { storage_namespace: Option<String> }
}

/// A release's stage, and its status message.
type StageAndMessage = (ReleaseStage, Option<String>);

/// One release of a phase, with its HelmRelease as it is now.
#[derive(Clone, Copy)]
struct ReleaseContext<'a> {
    operation: &'a Operation,
    site: &'a ClusterReader<'a>,
    desired: &'a DesiredRelease,
    release: &'a Release,
    observed: Option<&'a Object>,
}

impl AppContext<'_> {
    pub(super) async fn deliver(&mut self, operation: &Operation) -> Result<Progress> {
        let site = self.site().await?;
        let target = match self.cache.target.clone() {
            Some(target) => target,
            None => {
                let target = Arc::new(self.load_target(operation).await?);
                let hub = self.hub();
                let app = self.app.clone();
                let sync_nf = async {
                    match target.releases.is_empty() {
                        true => nf_deployment::delete(hub, &app).await.map(|()| None),
                        false => nf_deployment::apply(hub, &app, target.revision_number).await,
                    }
                };
                // Neither is cancelled by the other's failure, as `apply_prerequisites` records what it makes.
                let (nf_result, prepared) =
                    tokio::join!(sync_nf, self.apply_prerequisites(site.cluster(), &target));
                nf_result?.into_iter().for_each(|warning| self.warn(warning));
                prepared?;
                self.cache.target.insert(target).clone()
            }
        };
        // Watch them before reading them, so that no change is missed in between.
        let mut cached = Vec::new();
        for desired in &target.releases {
            cached.extend(self.reader.get(&desired.name).await?.as_deref().cloned());
        }
        cached.retain(|observed| observed.label(OWNER) == Some(self.app.name()));
        let (mut observed, obsolete) = match self.is_cache_fresh(&cached) {
            true => (cached, Vec::new()),
            false => self.list_releases(&target).await?,
        };
        let versions =
            observed.iter().map(|release| (release.name().to_owned(), release.resource_version()));
        self.cache.min_versions = obsolete.is_empty().then(|| versions.collect());
        // In a recovery, the failed version's obsolete releases are pruned first, as they may conflict
        // with the old ones. Otherwise they are pruned last, so that a rollback stays possible.
        if operation.failure.is_some() && !obsolete.is_empty() {
            self.disown_shared(operation, site.cluster(), &obsolete, &observed).await?;
            if let Progress::Waiting(message) = self.prune(operation, &obsolete).await? {
                return Ok(Progress::Waiting(message));
            }
            (observed, _) = self.list_releases(&target).await?;
        }
        match self.apply_in_order(operation, &site, &target, &observed).await? {
            Progress::Done => {}
            unfinished => return Ok(unfinished),
        }
        if operation.failure.is_none() {
            self.disown_shared(operation, site.cluster(), &obsolete, &observed).await?;
            if let Progress::Waiting(message) = self.prune(operation, &obsolete).await? {
                return Ok(Progress::Waiting(message));
            }
        }
        self.prune_prerequisites(site.cluster(), Some(&target)).await?;
        Ok(Progress::Done)
    }

    fn is_cache_fresh(&self, cached: &[Object]) -> bool {
        let is_cached = |(name, minimum): (&String, &Option<u128>)| {
            let is_recent =
                |release: &Object| minimum.is_some() && release.resource_version() >= *minimum;
            cached.iter().any(|release| release.name() == name && is_recent(release))
        };
        self.cache.min_versions.as_ref().is_some_and(|versions| versions.iter().all(is_cached))
    }

    /// Its HelmReleases that `target` has, and the obsolete ones.
    async fn list_releases(&self, target: &Target) -> Result<(Vec<Object>, Vec<Object>)> {
        let is_desired = |observed: &Object| {
            target.releases.iter().any(|desired| desired.name.name == observed.name())
        };
        Ok(self.list_owned(&kinds::HELM_RELEASE).await?.into_iter().partition(is_desired))
    }

    async fn load_target(&self, operation: &Operation) -> Result<Target> {
        let number = match operation.failure {
            Some(_) => {
                last_good(&self.status.history).context("no earlier revision worked")?.revision
            }
            None => operation.revision,
        };
        let revision = Revision::read(self.hub(), &self.app.object_ref(), number).await?;
        let stored = self.package(&revision.package).await?;
        let package =
            self.store.open(&stored.object, &stored.digest).await?.with_placement(&self.spec)?;
        let desired = helm_releases(&self.app.object_ref(), &self.spec, &revision, &package)?;
        Ok(Target { package, revision_number: number, revision, releases: desired })
    }

    /// As in Armada, nothing new starts after a failure, and releases in progress finish first.
    async fn apply_in_order(
        &mut self,
        operation: &Operation,
        site: &ClusterReader<'_>,
        target: &Target,
        observed: &[Object],
    ) -> Result<Progress> {
        let progress = |desired: &DesiredRelease| {
            let helm_release = desired.name.name.clone();
            let recorded =
                self.status.releases.iter().find(|entry| entry.helm_release == helm_release);
            recorded.cloned().unwrap_or_else(|| ReleaseProgress {
                name: target.package.releases[desired.at].name.clone(),
                helm_release,
                state: Pending,
                message: None,
                since: None,
            })
        };
        self.status.releases = target.releases.iter().map(progress).collect();
        for (index, desired) in target.releases.iter().enumerate() {
            let all = &self.status.releases;
            let blocks = |other: &ReleaseProgress| match other.state {
                Applied => false,
                // In a recovery, one release's failure must not block the rollback of the others.
                Failed if operation.failure.is_none() => true,
                _ => desired.depends_on.contains(&other.helm_release),
            };
            let can_start = all[index].state == Pending && !all.iter().any(blocks);
            if all[index].state != Applying && !can_start {
                continue;
            }
            let release = &target.package.releases[desired.at];
            let now = Timestamp::now();
            let since = all[index].since.unwrap_or(now);
            let elapsed = Duration::try_from(now.duration_since(since)).unwrap_or_default();
            let remaining = release.timeout().0.saturating_sub(elapsed);
            let observed = observed.iter().find(|observed| observed.name() == desired.name.name);
            let ctx = ReleaseContext { operation, site, desired, release, observed };
            let result = self.reconcile_release(ctx, remaining.is_zero()).await;
            let (state, message) = result.with_context(|| release.name.clone())?;
            let is_waiting = state == Applying;
            if is_waiting && !remaining.is_zero() {
                self.requeue_by(Instant::now() + remaining);
            }
            let entry = &mut self.status.releases[index];
            entry.state = state;
            entry.message = message;
            entry.since = is_waiting.then_some(since);
        }
        let in_stage =
            |state| self.status.releases.iter().filter(move |release| release.state == state);
        let describe = |release: &ReleaseProgress| match &release.message {
            // A cause names its HelmRelease.
            Some(message) if Cause::parse(message).is_some() => message.clone(),
            Some(message) => format!("{}: {message}", release.name),
            None => release.name.clone(),
        };
        let [busy, failed] =
            [Applying, Failed].map(|state| in_stage(state).map(describe).collect::<Vec<_>>());
        Ok(match (&busy[..], &failed[..]) {
            ([], []) => Progress::Done,
            ([], _) => Progress::Failed(failed.join("; ")),
            _ => {
                let done = in_stage(Applied).count();
                let total = target.releases.len();
                let progress = format!("{done} of {total} charts done");
                let cause = busy.iter().find(|message| Cause::parse(message).is_some());
                Progress::Waiting(match cause {
                    Some(cause) => format!("{cause}; {progress}"),
                    None => format!("{progress}; applying {}", busy.join("; ")),
                })
            }
        })
    }

    async fn reconcile_release(
        &mut self,
        ctx: ReleaseContext<'_>,
        timed_out: bool,
    ) -> Result<StageAndMessage> {
        let ReleaseContext { operation, site, desired, release, observed } = ctx;
        let timeout = release.timeout();
        let waiting = |message: String| match timed_out {
            true if Cause::parse(&message).is_some() => {
                (Failed, Some(format!("{message}; not ready after {timeout}")))
            }
            true => (Failed, Some(format!("after {timeout}, still {message}"))),
            false => (Applying, Some(message)),
        };
        if observed.is_some_and(Object::is_deleting) {
            return Ok(waiting("waiting for its removal to end".into()));
        }
        let is_current = |observed: &&Object| {
            observed.annotation(DESIRED_DIGEST) == Some(&desired.digest)
                && (observed.annotation(WRITTEN_BY) == Some(&phase_id(operation))
                    || (attempt(observed) == Attempt::Succeeded
                        && observed.includes(&desired.manifest)))
        };
        let Some(current) = observed.filter(is_current) else {
            let blocker = self.apply_release(ctx).await?;
            return Ok(blocker.map_or((Applying, None), waiting));
        };
        let outcome = attempt(current);
        if outcome == Attempt::Succeeded {
            let unmet = armada_hooks::unmet_wait(site, release).await?;
            return Ok(unmet.map_or((Applied, None), waiting));
        }
        let assessment = assess_flux_object(&self.reader, current, None, Timestamp::now()).await?;
        let cause = assessment.finding.summary();
        let has_failed = matches!(assessment.state, NfState::Failed | NfState::Stalled);
        let has_cause = has_failed || !assessment.finding.causes.is_empty();
        Ok(match outcome {
            Attempt::Failed => (Failed, Some(cause)),
            _ if current.is_suspended() => {
                waiting(format!("waiting for {}, which is suspended", desired.name))
            }
            // A fault that is being retried, such as a chart that cannot be fetched.
            _ if has_failed && timed_out && outcome != Attempt::Retrying => (Failed, Some(cause)),
            _ => (Applying, has_cause.then_some(cause)),
        })
    }

    /// Writes the HelmRelease, or says what must be deleted first.
    async fn apply_release(&mut self, ctx: ReleaseContext<'_>) -> Result<Option<String>> {
        let ReleaseContext { operation, site, desired, release, observed } = ctx;
        let ReleaseOptions { storage_namespace } =
            Deserialize::deserialize(&release.options).unwrap_or_default();
        let storage = storage_namespace.as_deref().unwrap_or(&release.namespace);
        let hub = self.hub();
        let write_values = async || {
            let [static_values, system_values] = &desired.secrets;
            tokio::try_join!(hub.apply(MANAGER, static_values), hub.apply(MANAGER, system_values))
                .map(drop)
        };
        // Nothing reads a new release's values yet, so they need not wait for the site's answer.
        let claim = async {
            if observed.is_none() {
                // Another App may have begun at the same moment.
                desired.check_owner(self.app.name(), hub.get(&desired.name).await?.as_ref())?;
                write_values().await?;
            }
            anyhow::Ok(())
        };
        let read =
            async { Ok(HelmRecord::read(site.cluster(), storage, &release.release_name).await?) };
        let (record, ()) = tokio::try_join!(read, claim)?;
        let is_forced = record.as_ref().is_some_and(|record| desired.must_force(record, observed));
        let upgrades = record.as_ref().is_some_and(|record| desired.upgrades(record, observed));
        if upgrades
            && let Some(message) =
                self.delete_before_upgrade(site, &desired.name.name, release).await?
        {
            return Ok(Some(message));
        }
        let mut manifest = desired.manifest.clone();
        let annotations = &mut manifest["metadata"]["annotations"];
        // These make the same spec be retried, and tell its new conditions from its old ones.
        let force_at = is_forced.then_some(FORCE_AT);
        for key in [WRITTEN_BY, REQUESTED_AT, RESET_AT].into_iter().chain(force_at) {
            annotations[key] = phase_id(operation).into();
        }
        let adopted = match observed {
            Some(observed) => observed.annotation(ADOPTED_BY).map(String::from),
            None => record.map(|_| operation.revision.to_string()),
        };
        if let Some(revision) = adopted {
            annotations[ADOPTED_BY] = revision.into();
        }
        // This saves the Helm controller its first write.
        manifest["metadata"]["finalizers"] = serde_json::json!([FINALIZER]);
        if observed.is_some() {
            write_values().await?;
        }
        // A write that fails may have landed.
        let min_versions = self.cache.min_versions.take();
        let written = hub.apply(MANAGER, &manifest).await?;
        self.cache.min_versions = min_versions.map(|mut versions| {
            versions.insert(written.name().into(), written.resource_version());
            versions
        });
        Ok(None)
    }
}
