//! Bringing a revision's releases about, each once those before it are done.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use farside_api::app::{Operation, ReleaseProgress, ReleaseStage};
use farside_api::flux::{FINALIZER, FORCE_AT, REQUESTED_AT, RESET_AT};
use farside_api::nephio::NfState;
use farside_api::{Object, kinds};
use farside_cluster::helm_storage::Release as Record;
use farside_cluster::{Live, Objects};
use farside_diagnose::{Attempt, attempt, judge};
use jiff::Timestamp;
use tokio::time::Instant;

use super::{Pass, Progress, hooks, stamp};
use crate::helm_releases::WANTED;
use crate::lifecycle::last_good;
use crate::package::{Package, Release};
use crate::revision::Revision;
use crate::{MANAGER, OWNER, Wanted, helm_releases};

/// Annotations of a HelmRelease: the phase that last wrote or deleted it, and the operation that
/// found its release installed already.
pub(super) const WRITTEN_BY: &str = "farside.dev/operation";
pub(super) const ADOPTED_BY: &str = "farside.dev/adopted-by";

/// What a phase works towards.
pub(super) struct Target {
    pub package: Arc<Package>,
    pub number: u32,
    pub revision: Revision,
    pub wanted: Vec<Wanted>,
}

/// How far one release has come, and what there is to say of it.
type Stage = (ReleaseStage, Option<String>);

impl Pass<'_> {
    pub(super) async fn deliver(&mut self, operation: &Operation) -> Result<Progress> {
        let site = self.site().await?;
        let target = match self.memory.target.clone() {
            Some(target) => target,
            None => {
                let target = Arc::new(self.target(operation).await?);
                let function = self.function();
                let declare = async {
                    match target.wanted.is_empty() {
                        true => function.remove().await.map(|()| None),
                        false => function.keep(target.number).await,
                    }
                };
                // Neither is cut short by the other's failure, as `prepare` records what it makes.
                let (declared, prepared) = tokio::join!(declare, self.prepare(&site, &target));
                declared?.into_iter().for_each(|warning| self.warn(warning));
                prepared?;
                self.memory.target.insert(target).clone()
            }
        };
        // Following them comes first, so that no change falls between that and the read.
        let mut watched = Vec::new();
        for wanted in &target.wanted {
            watched.extend(self.live.get(&wanted.name).await?.as_deref().cloned());
        }
        watched.retain(|found| found.label(OWNER) == Some(self.app.name()));
        let (mut found, doomed) = match self.has_caught_up(&watched) {
            true => (watched, Vec::new()),
            false => self.kept_and_doomed(&target).await?,
        };
        let versions = found.iter().map(|own| (own.name().to_owned(), own.version()));
        self.memory.versions = doomed.is_empty().then(|| versions.collect());
        // What only a failed version had goes first, as it may stand in the old one's way.
        // What only the old one had goes last, so that there is a way back until the end.
        if operation.failure.is_some() && !doomed.is_empty() {
            self.hand_over(operation, site.cluster(), &doomed, &found).await?;
            if let Progress::Waiting(what) = self.prune(operation, &doomed).await? {
                return Ok(Progress::Waiting(what));
            }
            (found, _) = self.kept_and_doomed(&target).await?;
        }
        match self.walk(operation, &site, &target, &found).await? {
            Progress::Done => {}
            unfinished => return Ok(unfinished),
        }
        if operation.failure.is_none() {
            self.hand_over(operation, site.cluster(), &doomed, &found).await?;
            if let Progress::Waiting(what) = self.prune(operation, &doomed).await? {
                return Ok(Progress::Waiting(what));
            }
        }
        self.withdraw(&site, Some(&target)).await?;
        Ok(Progress::Done)
    }

    fn has_caught_up(&self, watched: &[Object]) -> bool {
        let shows = |(name, least): (&String, &Option<u128>)| {
            watched
                .iter()
                .any(|own| own.name() == name && least.is_some() && own.version() >= *least)
        };
        self.memory.versions.as_ref().is_some_and(|versions| versions.iter().all(shows))
    }

    async fn kept_and_doomed(&self, target: &Target) -> Result<(Vec<Object>, Vec<Object>)> {
        let is_wanted =
            |found: &Object| target.wanted.iter().any(|wanted| wanted.name.name == found.name());
        Ok(self.owned(&kinds::HELM_RELEASE).await?.into_iter().partition(is_wanted))
    }

    async fn target(&self, operation: &Operation) -> Result<Target> {
        let number = match operation.failure {
            Some(_) => {
                last_good(&self.status.history).context("no earlier revision worked")?.revision
            }
            None => operation.revision,
        };
        let revision = Revision::read(self.hub(), &self.app.reference(), number).await?;
        let shelved = self.package(&revision.package).await?;
        let package =
            self.library.open(&shelved.object, &shelved.digest).await?.placed(&self.spec)?;
        let wanted = helm_releases(&self.app.reference(), &self.spec, &revision, &package)?;
        Ok(Target { package, number, revision, wanted })
    }

    /// As in Armada, a failure starts nothing more, and what is under way finishes first.
    async fn walk(
        &mut self,
        operation: &Operation,
        site: &Live<'_>,
        target: &Target,
        found: &[Object],
    ) -> Result<Progress> {
        let earlier = |wanted: &Wanted| {
            self.status
                .releases
                .iter()
                .find(|known| known.helm_release == wanted.name.name)
                .cloned()
        };
        let fresh = |wanted: &Wanted| ReleaseProgress {
            name: target.package.releases[wanted.at].name.clone(),
            helm_release: wanted.name.name.clone(),
            state: ReleaseStage::Pending,
            message: None,
            since: None,
        };
        self.status.releases = target
            .wanted
            .iter()
            .map(|wanted| earlier(wanted).unwrap_or_else(|| fresh(wanted)))
            .collect();
        for (index, wanted) in target.wanted.iter().enumerate() {
            let all = &self.status.releases;
            let is_free = all.iter().all(|other| match other.state {
                ReleaseStage::Applied => true,
                // In a recovery, what one release cannot do must not keep the others from going back.
                ReleaseStage::Failed => {
                    operation.failure.is_some() && !wanted.after.contains(&other.helm_release)
                }
                _ => !wanted.after.contains(&other.helm_release),
            });
            if all[index].state != ReleaseStage::Applying
                && !(all[index].state == ReleaseStage::Pending && is_free)
            {
                continue;
            }
            let (release, now) = (&target.package.releases[wanted.at], Timestamp::now());
            let since = all[index].since.unwrap_or(now);
            let left = release
                .timeout()
                .0
                .saturating_sub(Duration::try_from(now.duration_since(since)).unwrap_or_default());
            let found = found.iter().find(|found| found.name() == wanted.name.name);
            let step = self.step(operation, site, wanted, release, found, left.is_zero()).await;
            let (state, message) = step.with_context(|| release.name.clone())?;
            let is_waiting = state == ReleaseStage::Applying;
            if is_waiting && !left.is_zero() {
                self.due = self.due.into_iter().chain([Instant::now() + left]).min();
            }
            let entry = &mut self.status.releases[index];
            (entry.state, entry.message, entry.since) =
                (state, message, is_waiting.then_some(since));
        }
        let at = |state| self.status.releases.iter().filter(move |release| release.state == state);
        let words = |release: &ReleaseProgress| {
            release
                .message
                .as_ref()
                .map_or(release.name.clone(), |message| format!("{}: {message}", release.name))
        };
        let [busy, failed] = [ReleaseStage::Applying, ReleaseStage::Failed]
            .map(|state| at(state).map(words).collect::<Vec<_>>());
        Ok(match (&busy[..], &failed[..]) {
            ([], []) => Progress::Done,
            ([], _) => Progress::Failed(failed.join("; ")),
            _ => {
                let (done, all) = (at(ReleaseStage::Applied).count(), target.wanted.len());
                Progress::Waiting(format!(
                    "{done} of {all} charts done; applying {}",
                    busy.join("; ")
                ))
            }
        })
    }

    async fn step(
        &mut self,
        operation: &Operation,
        site: &Live<'_>,
        wanted: &Wanted,
        release: &Release,
        found: Option<&Object>,
        is_late: bool,
    ) -> Result<Stage> {
        let waiting = |what: String| match is_late {
            true => {
                (ReleaseStage::Failed, Some(format!("after {}, still {what}", release.timeout())))
            }
            false => (ReleaseStage::Applying, Some(what)),
        };
        if found.is_some_and(Object::is_deleting) {
            return Ok(waiting("waiting for its removal to end".into()));
        }
        let is_current = |found: &&Object| {
            found.annotation(WANTED) == wanted.manifest["metadata"]["annotations"][WANTED].as_str()
                && (found.annotation(WRITTEN_BY) == Some(&stamp(operation))
                    || (attempt(found) == Attempt::Succeeded && found.includes(&wanted.manifest)))
        };
        let Some(current) = found.filter(is_current) else {
            let held_up = self.write(operation, site, wanted, release, found).await?;
            return Ok(held_up.map_or((ReleaseStage::Applying, None), waiting));
        };
        let outcome = attempt(current);
        if outcome == Attempt::Succeeded {
            return Ok(hooks::unmet_wait(site, release)
                .await?
                .map_or((ReleaseStage::Applied, None), waiting));
        }
        let verdict = judge(&self.live, current, None, Timestamp::now()).await?;
        let (cause, has_failed) = (
            verdict.finding.summary(),
            matches!(verdict.state, NfState::Failed | NfState::Stalled),
        );
        Ok(match outcome {
            Attempt::Failed => (ReleaseStage::Failed, Some(cause)),
            _ if current.is_suspended() => {
                waiting(format!("waiting for {}, which is suspended", wanted.name))
            }
            // A fault that is being retried, such as a chart that cannot be fetched.
            _ if has_failed && is_late && outcome != Attempt::Retrying => {
                (ReleaseStage::Failed, Some(cause))
            }
            _ => (
                ReleaseStage::Applying,
                (has_failed || !verdict.finding.causes.is_empty()).then_some(cause),
            ),
        })
    }

    /// Writes the HelmRelease, or says what must go first.
    async fn write(
        &mut self,
        operation: &Operation,
        site: &Live<'_>,
        wanted: &Wanted,
        release: &Release,
        found: Option<&Object>,
    ) -> Result<Option<String>> {
        let storage = release.options["storageNamespace"].as_str().unwrap_or(&release.namespace);
        let hub = self.hub();
        let write_values = async || {
            let [fixed, system] = wanted.secrets.each_ref().map(|own| hub.apply(MANAGER, own));
            tokio::try_join!(fixed, system).map(drop)
        };
        // Nothing reads a new release's values yet, so they need not wait for the site's answer.
        let claim = async {
            if found.is_none() {
                // Another App may have begun at the same moment.
                wanted.refuse_claimed(hub.get(&wanted.name).await?.as_ref())?;
                write_values().await?;
            }
            anyhow::Ok(())
        };
        let read =
            async { Ok(Record::read(site.cluster(), storage, &release.release_name).await?) };
        let (record, ()) = tokio::try_join!(read, claim)?;
        let is_forced = record.as_ref().is_some_and(|record| wanted.must_force(record, found));
        let upgrades = record.as_ref().is_some_and(|record| wanted.upgrades(record, found));
        if upgrades && let Some(what) = self.clear_the_way(site, &wanted.name.name, release).await?
        {
            return Ok(Some(what));
        }
        let (mut manifest, stamp) = (wanted.manifest.clone(), stamp(operation));
        let annotations = &mut manifest["metadata"]["annotations"];
        // The same spec is tried afresh, and its old conditions are told from its new ones.
        for key in
            [WRITTEN_BY, REQUESTED_AT, RESET_AT].into_iter().chain(is_forced.then_some(FORCE_AT))
        {
            annotations[key] = stamp.as_str().into();
        }
        let adopted = match found {
            Some(found) => found.annotation(ADOPTED_BY).map(String::from),
            None => record.map(|_| operation.revision.to_string()),
        };
        if let Some(revision) = adopted {
            annotations[ADOPTED_BY] = revision.into();
        }
        // Whoever delivers it would otherwise begin by writing this.
        manifest["metadata"]["finalizers"] = serde_json::json!([FINALIZER]);
        if found.is_some() {
            write_values().await?;
        }
        // A write that fails may have landed.
        let known = self.memory.versions.take();
        let written = hub.apply(MANAGER, &manifest).await?;
        self.memory.versions = known.map(|mut versions| {
            versions.insert(written.name().into(), written.version());
            versions
        });
        Ok(None)
    }
}
