//! One round of a release: read Helm's storage, take the planned step, and look again.

use farside_api::flux::{
    DRIFTED, DriftMode, Inventory, RELEASED, REMEDIATED, Reason, ReleaseAction, ReleaseState,
    Snapshot, TEST_SUCCESS,
};
use farside_api::{Condition, READY, Truth, kinds};
use farside_cluster::helm_storage::Release;
use farside_cluster::{Live, Objects};
use farside_diagnose::{HealthRules, examine, is_workload};
use farside_manifest::same_values;
use jiff::Timestamp;

use super::chart::Choice;
use super::drift::Detector;
use super::helm::{Change, Helm, storage_error};
use super::plan::{Facts, Latest, Step, plan};
use super::settings::Settings;
use super::sql::check_storage;
use super::terms::terms;
use super::values::Values;
use super::{Pass, history, post_render};
use crate::driver::Outcome;
use crate::halt::Halt;
use crate::wait::Checked;
use crate::wait::{Progress, Wait};

/// Unlock, remedy, act, wait, remedy, and a verdict. More means that someone else is at work.
const MAX_STEPS: usize = 8;

/// A revision that is applied and not yet healthy.
pub(super) struct Awaited {
    wait: Wait,
    snapshot: Snapshot,
}

pub(super) struct Round<'a, 'p> {
    pub pass: &'a mut Pass<'p>,
    pub helm: Helm<'a>,
    pub site: &'a Live<'a>,
    pub chart: &'a Choice,
    pub values: &'a Values,
    pub drift: Detector<'a>,
    pub is_forced: bool,
}

enum Tested {
    Passed,
    Failed(String),
    /// By the object's deletion.
    CutShort,
}

impl Round<'_, '_> {
    pub async fn run(mut self, awaited: &mut Option<Awaited>) -> Result<Outcome, Halt> {
        // One attempt a round, so that retries are spaced and two owners of a release cannot spin.
        let mut has_acted = awaited.is_some();
        for _ in 0..MAX_STEPS {
            if let Some(Awaited { wait, snapshot }) = awaited {
                match wait.look(self.site, Reason::StateError).await? {
                    Progress::Waiting(what) => {
                        self.pass.progress(&format!(
                            "{} {}: {what}",
                            terms(self.action()).doing,
                            self.chart
                        ));
                        return Ok(Outcome::Waiting(wait.deadline));
                    }
                    Progress::Healthy => match self.test().await? {
                        Tested::Passed => {
                            self.confirm(snapshot.clone());
                            // Others wait on this, and only drift needs the record read again.
                            if self.helm.spec.drift_detection.mode == DriftMode::Disabled {
                                *awaited = None;
                                return self.settle(None).await;
                            }
                        }
                        Tested::Failed(cause) => {
                            self.condemn(snapshot.clone(), Some(Reason::TestFailed), &cause).await?
                        }
                        Tested::CutShort => return Ok(Outcome::Idle),
                    },
                    Progress::Failed(cause) => self.condemn(snapshot.clone(), None, &cause).await?,
                }
                *awaited = None;
            }
            let latest = self.helm.latest().await?;
            check_storage(&self.pass.status, self.helm.database, latest.as_ref())?;
            let is_wanted = self.facts(latest.as_ref()).latest.is_some_and(|own| own.is_wanted);
            history::hold_if_ahead(self.pass, latest.as_ref(), is_wanted).await?;
            self.adopt(latest.as_ref());
            let listed = latest
                .as_ref()
                .filter(|_| self.helm.database.is_some())
                .and_then(|latest| latest.objects().ok());
            self.pass.status.inventory = listed.map(|objects| Inventory::of(&objects));
            match (plan(self.helm.spec, &self.facts(latest.as_ref())), latest) {
                (Step::Rest, latest) => return self.settle(latest).await,
                (Step::GiveUp(reason), _) => {
                    self.give_up(reason);
                    return Ok(Outcome::Done);
                }
                (Step::Act(_), _) if has_acted => break,

                (Step::Act(action), latest) => {
                    (has_acted, self.is_forced) = (true, false);
                    if !self.act(action, latest).await? {
                        return Ok(Outcome::Idle);
                    }
                }
                (Step::AwaitHealth, Some(latest)) => {
                    *awaited = Some(self.begin_wait(&latest).await?)
                }
                (Step::Unlock, Some(mut latest)) => {
                    self.helm.mark_failed(&mut latest, "Left pending by a helm that died").await?;
                }
                (Step::Rollback(revision), latest) => self.roll_back(revision, latest).await?,
                (Step::Uninstall, latest) => self.uninstall(latest).await?,
                (Step::AwaitHealth | Step::Unlock, None) => break,
            }
        }
        Err(match self.failure() {
            Some(last) => Halt::Failed(
                Reason::parse(&last.reason).unwrap_or(Reason::StateError),
                last.message,
            ),
            None => Halt::failed(
                Reason::StateError,
                "something else keeps changing the release; give it one owner",
            ),
        })
    }

    /// A release that was there before us is never taken for an install of ours, which a failure
    /// could uninstall.
    fn adopt(&mut self, latest: Option<&Release>) {
        let status = &mut self.pass.status;
        if let Some(found) = latest.filter(|_| status.history.is_empty()) {
            history::record(&mut status.history, found.snapshot());
            status.last_attempted_release_action = Some(ReleaseAction::Upgrade);
        }
    }

    fn action(&self) -> ReleaseAction {
        self.pass.status.last_attempted_release_action.unwrap_or(ReleaseAction::Install)
    }

    fn facts(&self, latest: Option<&Release>) -> Facts {
        let status = &self.pass.status;
        let describe = |release: &Release| {
            let snapshot = release.snapshot();
            let is_recorded = |entry: &Snapshot| {
                (entry.version, entry.status) == (snapshot.version, ReleaseState::Deployed)
            };
            let latest = Latest {
                state: snapshot.status,
                is_wanted: (&snapshot.chart_name, &snapshot.chart_version)
                    == (&self.chart.name, &self.chart.version)
                    && same_values(&release.values(), &self.values.merged)
                    && status.observed_post_renderers_digest == self.renderers_digest(),
                is_confirmed: status.history.first().is_some_and(is_recorded)
                    && status.common.conditions.is_true(RELEASED)
                    && (!self.helm.spec.test.enable
                        || status.common.conditions.get(TEST_SUCCESS).is_some()),
            };
            (latest, history::good_before(&status.history, snapshot.version))
        };
        let (latest, good_revision) = latest.map(describe).unzip();
        Facts {
            latest,
            good_revision: good_revision.flatten(),
            install_failures: status.install_failures,
            upgrade_failures: status.upgrade_failures,
            is_forced: self.is_forced,
            was_upgrading: self.action() == ReleaseAction::Upgrade,
        }
    }

    /// Absent for a release that has never had a post-renderer.
    fn renderers_digest(&self) -> Option<String> {
        let steps = post_render::steps(self.helm.spec);
        (!steps.is_empty() || self.pass.status.observed_post_renderers_digest.is_some())
            .then(|| post_render::digest(&steps))
    }

    async fn test(&mut self) -> Result<Tested, Halt> {
        if !self.helm.spec.test.enable {
            return Ok(Tested::Passed);
        }
        self.pass.progress(&format!("testing {}", self.chart));
        self.pass.save().await?;
        let outcome = tokio::select! {
            outcome = self.helm.test() => outcome,
            () = self.pass.subject.deleted() => return Ok(Tested::CutShort),
        };
        let Err(why) = outcome else {
            self.pass.set(
                TEST_SUCCESS,
                Truth::True,
                Reason::TestSucceeded,
                format!("the tests of {} passed", self.chart),
            );
            return Ok(Tested::Passed);
        };
        self.rule_out_outage(&why)?;
        let cause = format!("its tests failed: {}", self.values.secrets.redact(&why));
        self.pass.set(TEST_SUCCESS, Truth::False, Reason::TestFailed, &cause);
        Ok(if Settings::of(self.helm.spec, self.action()).ignores_tests {
            Tested::Passed
        } else {
            Tested::Failed(cause)
        })
    }

    async fn check_drift(&mut self, latest: Option<Release>) -> Result<(), Halt> {
        let mode = self.helm.spec.drift_detection.mode;
        let Some(latest) = latest.filter(|_| mode != DriftMode::Disabled) else {
            self.pass.clear(DRIFTED);
            return Ok(());
        };
        // A release that runs has not failed because this could not be done.
        let (truth, reason, message) = match self.drift.run(self.helm.cluster, &latest).await {
            Ok(found) if found.is_empty() => (
                Truth::False,
                Reason::NoDriftDetected,
                "the cluster is as the release has it".into(),
            ),
            Ok(found) if mode == DriftMode::Warn => {
                (Truth::True, Reason::DriftDetected, found.join("; "))
            }
            Ok(found) => {
                (Truth::True, Reason::DriftDetected, format!("put right: {}", found.join("; ")))
            }
            Err(error) => {
                (Truth::Unknown, Reason::StateError, self.values.secrets.redact(&error.to_string()))
            }
        };
        self.pass.set(DRIFTED, truth, reason, message);
        Ok(())
    }

    /// What Ready says after a failure: the remedy if there was one, else the failure itself.
    fn failure(&self) -> Option<Condition> {
        let released = self.pass.condition(RELEASED).filter(|released| !released.is_true());
        self.pass.condition(REMEDIATED).or(released).cloned()
    }

    async fn settle(&mut self, latest: Option<Release>) -> Result<Outcome, Halt> {
        self.check_drift(latest).await?;
        if let Some(released) = self.pass.status.common.conditions.get(RELEASED).cloned() {
            self.pass.set(RELEASED, Truth::True, &released.reason, &released.message);
            let is_tested = self.helm.spec.test.enable
                && self.pass.status.common.conditions.is_true(TEST_SUCCESS);
            let reason =
                if is_tested { Reason::TestSucceeded.to_string() } else { released.reason };
            self.pass.succeed(reason, &released.message);
        }
        Ok(Outcome::Done)
    }

    fn give_up(&mut self, reason: Reason) {
        let why =
            match (reason, self.pass.status.install_failures + self.pass.status.upgrade_failures) {
                (Reason::MissingRollbackTarget, _) => "no earlier revision worked".into(),
                (_, 1) => "gave up after 1 attempt".into(),
                (_, attempts) => format!("gave up after {attempts} attempts"),
            };
        let message =
            format!("{why}; change the spec, or run `flux reconcile helmrelease --reset`");
        let ready =
            self.failure().unwrap_or_else(|| Condition::new(READY, Truth::False, reason, &message));
        self.pass.set(READY, Truth::False, ready.reason, ready.message);
        self.pass.stall(reason, &message);
    }

    /// Installs or upgrades. False if the object's deletion cut that short.
    async fn act(&mut self, action: ReleaseAction, over: Option<Release>) -> Result<bool, Halt> {
        let (terms, values) = (terms(action), &self.values.merged);
        let mut package = self
            .chart
            .fetch(self.pass, self.helm.spec, Settings::of(self.helm.spec, action).checks_schema)
            .await?;
        package.mentions.note(&values.to_string());
        let change = Change {
            action,
            package: &package,
            values,
            integers: &self.values.integers,
            over: over.as_ref(),
        };
        self.pass.status.last_attempted_release_action = Some(action);

        self.helm.apply_crds(&change).await.map_err(|why| self.refused(&why))?;
        // A retry is rehearsed too, so that a chart that does not render costs no more writes.
        let rehearses = (package.mentions.hooks && package.mentions.post_hooks)
            || package.mentions.namespaces
            || self.pass.status.failures > 0;
        let has_post_hooks =
            rehearses && self.helm.rehearse(&change).await.map_err(|why| self.refused(&why))?;
        let before = over.as_ref().map(Release::snapshot);
        let pending = Snapshot {
            name: self.helm.address.name.clone(),
            namespace: self.helm.address.namespace.clone(),
            version: before.as_ref().map_or(1, |before| before.version + 1),
            status: terms.pending,
            chart_name: self.chart.name.clone(),
            chart_version: self.chart.version.clone(),
            config_digest: self.values.digest(),
            ..Snapshot::default()
        };
        let history = self.pass.status.history.clone();
        history::record(&mut self.pass.status.history, pending);
        // Until helm has made the revision, neither the old digest nor the new one is true of it.
        let (renderers, earlier_renderers) =
            (self.renderers_digest(), self.pass.status.observed_post_renderers_digest.clone());
        if renderers != earlier_renderers {
            self.pass.status.observed_post_renderers_digest = Some(String::new());
        }
        self.pass.clear(REMEDIATED);
        self.pass.clear(TEST_SUCCESS);
        self.pass.progress(&format!("{} {}", terms.doing, self.chart));
        self.pass.save().await?;

        let outcome = tokio::select! {
            outcome = self.helm.apply(&change, has_post_hooks) => outcome,
            () = self.pass.subject.deleted() => return Ok(false),
        };
        self.pass.status.observed_post_renderers_digest = renderers;
        let Err(why) = outcome else { return Ok(true) };
        let made = self
            .helm
            .latest()
            .await?
            .filter(|now| Some(now.snapshot().version) != before.as_ref().map(|b| b.version));
        let Some(made) = made else {
            (self.pass.status.history, self.pass.status.observed_post_renderers_digest) =
                (history, earlier_renderers);
            return Err(self.refused(&why));
        };
        self.rule_out_outage(&why)?;
        let cause =
            self.cause_in(&made).await.map_or(why.clone(), |cause| format!("{why}; {cause}"));
        self.condemn(made.snapshot(), None, &cause).await?;
        Ok(true)
    }

    /// helm says that a hook or a wait timed out; the pods say why.
    async fn cause_in(&self, release: &Release) -> Option<String> {
        for name in release.unfinished_hooks().ok()?.into_iter().chain(release.objects().ok()?) {
            if is_workload(&name.kind)
                && let Ok(Some(found)) = self.site.get(&name).await
                && let finding =
                    examine(self.site, &found, &HealthRules::default(), Timestamp::now()).await
                && !finding.causes.is_empty()
            {
                return Some(finding.summary());
            }
        }
        None
    }

    fn rule_out_outage(&self, complaint: &str) -> Result<(), Halt> {
        self.helm.rule_out_outage(&self.values.secrets.redact(complaint))
    }

    /// With no `reason`, that of the action.
    fn note_failure(&mut self, reason: Option<Reason>, cause: &str) -> (Reason, String) {
        let terms = terms(self.action());
        let (reason, cause) = (reason.unwrap_or(terms.failed), self.values.secrets.redact(cause));
        let message = format!("{} {}: {cause}", terms.doing, self.chart);
        self.pass.set(RELEASED, Truth::False, reason, &message);
        (reason, message)
    }

    /// helm stored nothing, so there is nothing to undo, and no retry is used up.
    fn refused(&mut self, cause: &str) -> Halt {
        if let Err(outage) = self.rule_out_outage(cause) {
            return outage;
        }
        self.pass.status.failures = self.pass.status.failures.max(1);
        let (reason, message) = self.note_failure(None, cause);
        Halt::Failed(reason, message)
    }

    async fn begin_wait(&mut self, release: &Release) -> Result<Awaited, Halt> {
        let (settings, snapshot) =
            (Settings::of(self.helm.spec, self.action()), release.snapshot());
        let manifests = release.manifests().map_err(storage_error)?;
        let mut objects: Vec<_> = manifests.iter().map(Checked::of_manifest).collect();
        objects.retain(|Checked { name, .. }| {
            settings.waits && (settings.waits_for_jobs || !name.kind.is(&kinds::JOB))
        });
        let pending = Snapshot { status: terms(self.action()).pending, ..snapshot.clone() };
        history::record(&mut self.pass.status.history, pending);
        Ok(Awaited {
            wait: Wait::begin(
                self.site,
                objects,
                self.pass.health_rules()?,
                settings.timeout,
                Reason::StateError,
            )
            .await?,
            snapshot,
        })
    }

    fn confirm(&mut self, snapshot: Snapshot) {
        let terms = terms(self.action());
        let message = format!(
            "{} {} as {}/{}.v{}",
            terms.done, self.chart, snapshot.namespace, snapshot.name, snapshot.version
        );
        self.pass.set(RELEASED, Truth::True, terms.succeeded, message);
        self.pass.clear(REMEDIATED);
        // Otherwise an old failure would choose the remedy for a later one.
        let status = &mut self.pass.status;
        (status.failures, status.install_failures, status.upgrade_failures) = (0, 0, 0);
        history::record(&mut status.history, snapshot);
    }

    /// Records in Helm's storage and in ours that a revision failed.
    async fn condemn(
        &mut self,
        snapshot: Snapshot,
        reason: Option<Reason>,
        cause: &str,
    ) -> Result<(), Halt> {
        let (reason, message) = self.note_failure(reason, cause);
        let still_ours = |latest: &Release| {
            latest.snapshot().version == snapshot.version && latest.state() != ReleaseState::Failed
        };
        if let Some(mut latest) = self.helm.latest().await?.filter(still_ours) {
            self.helm.mark_failed(&mut latest, &message).await?;
        }
        let action = self.action();
        let status = &mut self.pass.status;
        status.failures += 1;
        match action {
            ReleaseAction::Install => status.install_failures += 1,
            ReleaseAction::Upgrade => status.upgrade_failures += 1,
        }
        history::record(&mut status.history, Snapshot { status: ReleaseState::Failed, ..snapshot });
        self.pass.set(READY, Truth::False, reason, message);
        Ok(self.pass.save().await?)
    }

    fn note_remedy(
        &mut self,
        outcome: Result<(), String>,
        [succeeded, failed]: [Reason; 2],
        what: &str,
    ) -> Result<(), Halt> {
        if let Err(why) = &outcome {
            self.rule_out_outage(why)?;
        }
        let (truth, reason, message) = match &outcome {
            Ok(()) => (Truth::True, succeeded, format!("the failed revision was undone by {what}")),
            Err(why) => (
                Truth::False,
                failed,
                format!("{what} failed too: {}", self.values.secrets.redact(why)),
            ),
        };
        self.pass.set(REMEDIATED, truth, reason, &message);
        outcome.map_err(|_| Halt::Failed(failed, message))
    }

    async fn roll_back(&mut self, revision: i64, over: Option<Release>) -> Result<(), Halt> {
        let outcome = self.helm.rollback(revision, over.as_ref()).await;
        // Which post-renderers that revision went through is not known.
        self.pass.status.observed_post_renderers_digest.iter_mut().for_each(String::clear);
        self.note_remedy(
            outcome,
            [Reason::RollbackSucceeded, Reason::RollbackFailed],
            &format!("a rollback to revision {revision}"),
        )?;
        if let Some(latest) = self.helm.latest().await? {
            history::record(&mut self.pass.status.history, latest.snapshot());
        }
        Ok(())
    }

    async fn uninstall(&mut self, latest: Option<Release>) -> Result<(), Halt> {
        if let Some(mut latest) = latest {
            self.helm.disown_kept_namespaces(&mut latest).await?;
        }
        let outcome = self.helm.uninstall().await;
        self.note_remedy(
            outcome,
            [Reason::UninstallSucceeded, Reason::UninstallFailed],
            "an uninstall",
        )?;
        self.pass.status.history.clear();
        Ok(())
    }
}
