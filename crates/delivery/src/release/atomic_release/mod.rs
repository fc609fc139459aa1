//! Brings a release to its desired state: observe Helm's storage, take the planned step, and repeat.

mod actions;

use farside_api::ConditionStatus::{False, True, Unknown};
use farside_api::app::OWNER;
use farside_api::flux::{
    DRIFTED, DriftMode, Inventory, RELEASED, REMEDIATED, Reason, ReleaseAction, ReleaseState,
    Snapshot, TEST_SUCCESS,
};
use farside_api::{Condition, ObjectRef, READY, with_context};
use farside_cluster::ClusterReader;
use farside_cluster::helm_storage::Release;
use farside_manifest::same_values;

use super::action_status::action_status;
use super::apply::AppliedRevision;
use super::chart::ResolvedChart;
use super::drift::DriftDetector;
use super::helm::Helm;
use super::plan::{LatestRevision, ObservedRelease, Step, plan};
use super::renderer_digests::RendererDigests;
use super::settings::ActionSettings;
use super::sql::check_storage;
use super::storage::storage_error;
use super::values::Values;
use super::{Context, history};
use crate::error::{Outcome, ReconcileResult, retryable};
use crate::tool::RevisionPermit;
use crate::wait::{HealthState, HealthTarget, HealthWait};

/// Unlock, remediate, queue, release, wait, remediate, and the result. More means that someone else is at work.
const MAX_STEPS: usize = 9;

/// A revision that is applied and not yet healthy.
pub(super) struct PendingRevision {
    wait: HealthWait,
    snapshot: Snapshot,
}

pub(super) struct AtomicRelease<'a, 'p> {
    pub ctx: &'a mut Context<'p>,
    pub helm: Helm<'a>,
    pub site: &'a ClusterReader<'a>,
    pub chart: &'a ResolvedChart,
    pub values: &'a Values,
    pub drift: DriftDetector<'a>,
    pub is_forced: bool,
}

enum ReleaseOutcome<'a> {
    /// It had to wait for this, and let go of Helm's record meanwhile. Nothing was changed.
    Queued(RevisionPermit<'a>),
    Applied(Box<AppliedRevision>),
    /// helm has applied it, or it has failed. Its record tells which.
    Stored,
    /// By the object's deletion.
    Cancelled,
}

enum TestResult {
    Passed,
    Failed(String),
    /// By the object's deletion.
    Cancelled,
}

impl<'a> AtomicRelease<'a, '_> {
    /// `permit` is for a revision that is expected as the first step.
    pub async fn run(
        mut self,
        pending: &mut Option<PendingRevision>,
        mut permit: Option<RevisionPermit<'a>>,
    ) -> ReconcileResult {
        // One attempt at a time, so that retries are spaced and two owners of a release cannot spin.
        let mut has_released = pending.is_some();
        // What the last step applied, which need not be read back.
        let mut applied = None;
        for _ in 0..MAX_STEPS {
            if let Some(PendingRevision { wait, snapshot }) = pending {
                match wait.check(self.site).await? {
                    HealthState::Waiting(what) => {
                        let doing = action_status(self.action()).doing;
                        self.ctx.mark_progressing(&format!("{doing} {}: {what}", self.chart));
                        return Ok(Outcome::Waiting(wait.deadline));
                    }
                    HealthState::Healthy => match self.test().await? {
                        TestResult::Passed => {
                            self.record_healthy_revision(snapshot.clone());
                            // Others wait on this, and only drift needs the record read again.
                            if self.helm.spec.drift_detection.mode == DriftMode::Disabled {
                                *pending = None;
                                return self.report_in_sync(None).await;
                            }
                        }
                        TestResult::Failed(cause) => {
                            let reason = Some(Reason::TestFailed);
                            self.record_failed_revision(snapshot.clone(), reason, &cause).await?
                        }
                        TestResult::Cancelled => return Ok(Outcome::Idle),
                    },
                    HealthState::Failed(cause) => {
                        self.record_failed_revision(snapshot.clone(), None, &cause).await?
                    }
                }
                *pending = None;
            }
            let (latest, objects) = match applied.take() {
                Some(AppliedRevision { release, objects }) => (Some(release), Some(objects)),
                None => (self.helm.latest().await?, None),
            };
            check_storage(&self.ctx.status, self.helm.database, latest.as_ref())?;
            let is_desired =
                self.observe(latest.as_ref()).latest.is_some_and(|latest| latest.is_desired);
            history::check_not_ahead_of_backup(self.ctx, latest.as_ref(), is_desired).await?;
            self.adopt(latest.as_ref());
            let in_database = latest.as_ref().filter(|_| self.helm.database.is_some());
            let listed = in_database.and_then(|latest| latest.objects().ok());
            self.ctx.status.inventory = listed.map(|objects| Inventory::from_objects(&objects));
            let step = plan(self.helm.spec, &self.observe(latest.as_ref()));
            let held = permit.take().filter(|_| matches!(step, Step::Release(_)));
            match (step, latest) {
                (Step::InSync, latest) => return self.report_in_sync(latest).await,
                (Step::GiveUp(reason), _) => {
                    self.give_up(reason);
                    return Ok(Outcome::Done);
                }
                (Step::Release(_), _) if has_released => break,

                (Step::Release(action), latest) => {
                    match Box::pin(self.install_or_upgrade(action, latest, held)).await? {
                        ReleaseOutcome::Queued(granted) => {
                            permit = Some(granted);
                            continue;
                        }
                        ReleaseOutcome::Applied(revision) => applied = Some(*revision),
                        ReleaseOutcome::Stored => {}
                        ReleaseOutcome::Cancelled => return Ok(Outcome::Idle),
                    }
                    has_released = true;
                    self.is_forced = false;
                }
                (Step::AwaitHealth, Some(latest)) => {
                    *pending = Some(self.start_health_wait(&latest, objects).await?)
                }
                (Step::Unlock, Some(mut latest)) => {
                    self.helm
                        .mark_failed(&mut latest, "Interrupted while it was pending", None)
                        .await?;
                }
                (Step::Rollback(revision), latest) => {
                    self.roll_back(revision, latest.as_ref()).await?
                }
                (Step::Uninstall, latest) => self.uninstall(latest).await?,
                (Step::AwaitHealth | Step::Unlock, None) => break,
            }
        }
        let Some(last) = self.last_failure() else {
            let message = "something else keeps changing the release; give it one owner";
            return Err(retryable(Reason::StateError, message));
        };
        Err(retryable(last.reason().unwrap_or(Reason::StateError), last.message))
    }

    /// A release that was there before us is never taken for an install of ours, which a failure
    /// could uninstall.
    fn adopt(&mut self, latest: Option<&Release>) {
        let status = &mut self.ctx.status;
        if let Some(found) = latest.filter(|_| status.history.is_empty()) {
            history::record(&mut status.history, found.snapshot());
            status.last_attempted_release_action = Some(ReleaseAction::Upgrade);
        }
    }

    fn action(&self) -> ReleaseAction {
        self.ctx.status.last_attempted_release_action.unwrap_or(ReleaseAction::Install)
    }

    fn observe(&self, latest: Option<&Release>) -> ObservedRelease {
        let status = &self.ctx.status;
        let describe = |release: &Release| {
            let version = release.version();
            let state = release.state();
            let (chart_name, chart_version) = release.chart();
            let is_desired = (&chart_name, &chart_version)
                == (&self.chart.name, &self.chart.version)
                && same_values(&release.values(), &self.values.merged)
                && RendererDigests::from_status(status)
                    == RendererDigests::from_spec(&self.ctx.object);
            let recorded = status.history.first().map(|entry| (entry.version, entry.status));
            let conditions = &status.common.conditions;
            let is_confirmed = recorded == Some((version, ReleaseState::Deployed))
                && conditions.is_true(RELEASED)
                && (!self.helm.spec.test.enable || conditions.get(TEST_SUCCESS).is_some());
            let good_revision = history::last_good_before(&status.history, version);
            (LatestRevision { state, is_desired, is_confirmed }, good_revision)
        };
        let (latest, good_revision) = latest.map(describe).unzip();
        ObservedRelease {
            latest,
            good_revision: good_revision.flatten(),
            install_failures: status.install_failures,
            upgrade_failures: status.upgrade_failures,
            is_forced: self.is_forced,
            was_upgrading: self.action() == ReleaseAction::Upgrade,
        }
    }

    async fn check_drift(&mut self, latest: Option<Release>) -> ReconcileResult<()> {
        let mode = self.helm.spec.drift_detection.mode;
        let Some(latest) = latest.filter(|_| mode != DriftMode::Disabled) else {
            self.ctx.remove_condition(DRIFTED);
            return Ok(());
        };
        // A release that runs has not failed because this could not be done.
        let drift = self.drift.detect_and_correct(self.helm.cluster, &latest).await;
        let (status, reason, message) = match drift {
            Ok(found) if found.is_empty() => {
                (False, Reason::NoDriftDetected, "the cluster is as the release has it".into())
            }
            Ok(found) if mode == DriftMode::Warn => (True, Reason::DriftDetected, found.join("; ")),
            Ok(found) => (True, Reason::DriftDetected, format!("corrected: {}", found.join("; "))),
            Err(error) => {
                (Unknown, Reason::StateError, self.values.secrets.redact(&error.to_string()))
            }
        };
        if status == True && self.ctx.condition(DRIFTED).is_none_or(|last| last.message != message)
        {
            self.ctx.handle.record_event(false, reason, &message);
            if mode == DriftMode::Enabled {
                self.ctx.handle.record_event(true, Reason::DriftCorrected, &message);
            }
        }
        self.ctx.set_condition(DRIFTED, status, reason, message);
        Ok(())
    }

    /// What Ready says after a failure: the remediation if there was one, else the failure itself.
    /// As in Flux, an uninstall that succeeded does not take the failure's place.
    fn last_failure(&self) -> Option<Condition> {
        let released = self.ctx.condition(RELEASED).filter(|released| !released.is_true());
        let remediated = self.ctx.condition(REMEDIATED);
        let remediated =
            remediated.filter(|done| done.reason() != Some(Reason::UninstallSucceeded));
        remediated.or(released).cloned()
    }

    async fn report_in_sync(&mut self, latest: Option<Release>) -> ReconcileResult {
        // Flux upgrades a release unless it finds its own digest of the values here.
        if let Some((entry, latest)) = self.ctx.status.history.first_mut().zip(latest.as_ref()) {
            entry.config_digest = latest.snapshot().config_digest;
        }
        self.check_drift(latest).await?;
        if let Some(released) = self.ctx.status.common.conditions.get(RELEASED).cloned() {
            self.ctx.copy_condition(RELEASED, True, released.clone());
            if self.helm.spec.test.enable && self.ctx.status.common.conditions.is_true(TEST_SUCCESS)
            {
                self.ctx.mark_ready(Reason::TestSucceeded, &released.message);
            } else {
                self.ctx.copy_condition(READY, True, released);
                self.ctx.mark_reconciled();
            }
        }
        Ok(Outcome::Done)
    }

    fn give_up(&mut self, reason: Reason) {
        let attempts = self.ctx.status.install_failures + self.ctx.status.upgrade_failures;
        let cause: String = match attempts {
            _ if reason == Reason::MissingRollbackTarget => "no earlier revision worked".into(),
            1 => "gave up after 1 attempt".into(),
            _ => format!("gave up after {attempts} attempts"),
        };
        let ObjectRef { name, namespace, .. } = self.ctx.object.object_ref();
        let retry = format!("flux reconcile helmrelease {name} -n {namespace} --reset");
        // An App's HelmRelease is the App's to retry.
        let message = match self.ctx.object.label(OWNER) {
            Some(_) => cause,
            None => format!("{cause}; change the spec, or run `{retry}`"),
        };
        match self.last_failure() {
            Some(last_failure) => self.ctx.copy_condition(READY, False, last_failure),
            None => self.ctx.mark_not_ready(reason, &message),
        }
        self.ctx.mark_stalled(reason, &message);
    }

    /// With no `reason`, that of the action.
    fn mark_release_failed(&mut self, reason: Option<Reason>, cause: &str) -> (Reason, String) {
        let action_status = action_status(self.action());
        let reason = reason.unwrap_or(action_status.failed);
        let cause = self.values.secrets.redact(cause);
        let message = with_context(&cause, format_args!("{} {}", action_status.doing, self.chart));
        self.ctx.set_condition(RELEASED, False, reason, &message);
        (reason, message)
    }

    async fn start_health_wait(
        &mut self,
        release: &Release,
        applied: Option<Vec<HealthTarget>>,
    ) -> ReconcileResult<PendingRevision> {
        let settings = ActionSettings::new(self.helm.spec, self.action());
        let snapshot = release.snapshot();
        let mut objects = match applied {
            Some(objects) => objects,
            None => {
                let manifests = release.manifests().map_err(storage_error)?;
                manifests.iter().map(HealthTarget::from_manifest).collect()
            }
        };
        objects.retain(|object| settings.waits_for(&object.name.kind));
        let pending = Snapshot { status: action_status(self.action()).pending, ..snapshot.clone() };
        history::record(&mut self.ctx.status.history, pending);
        let rules = self.ctx.health_rules()?;
        let wait =
            HealthWait::start(self.site, objects, rules, settings.timeout, Reason::StateError);
        Ok(PendingRevision { wait: wait.await?, snapshot })
    }

    fn record_healthy_revision(&mut self, snapshot: Snapshot) {
        let action_status = action_status(self.action());
        let Snapshot { namespace, name, version, .. } = &snapshot;
        let message =
            format!("{} {} as {namespace}/{name}.v{version}", action_status.done, self.chart);
        self.ctx.set_condition(RELEASED, True, action_status.succeeded, message);
        self.ctx.remove_condition(REMEDIATED);
        // Otherwise an old failure would choose the remediation for a later one.
        let status = &mut self.ctx.status;
        (status.failures, status.install_failures, status.upgrade_failures) = (0, 0, 0);
        history::record(&mut status.history, snapshot);
    }

    /// Records in Helm's storage and in ours that a revision failed.
    async fn record_failed_revision(
        &mut self,
        snapshot: Snapshot,
        reason: Option<Reason>,
        cause: &str,
    ) -> ReconcileResult<()> {
        let cleans_up = reason.is_none() && self.helm.spec.upgrade.cleanup_on_fail;
        let (reason, message) = self.mark_release_failed(reason, cause);
        let still_ours = |latest: &Release| {
            latest.version() == snapshot.version && latest.state() != ReleaseState::Failed
        };
        if let Some(mut latest) = self.helm.latest().await?.filter(still_ours) {
            let good = history::last_good_before(&self.ctx.status.history, snapshot.version);
            let mut good = self.helm.revision(good).await?;
            if let Some(good) = good.as_ref().filter(|_| cleans_up) {
                self.helm.delete_created_by(&latest, good).await?;
            }
            self.helm.mark_failed(&mut latest, &message, good.as_mut()).await?;
        }
        let action = self.action();
        let status = &mut self.ctx.status;
        status.failures += 1;
        match action {
            ReleaseAction::Install => status.install_failures += 1,
            ReleaseAction::Upgrade => status.upgrade_failures += 1,
        }
        history::record(&mut status.history, Snapshot { status: ReleaseState::Failed, ..snapshot });
        self.ctx.mark_not_ready(reason, &message);
        Ok(self.ctx.write_status().await?)
    }
}
