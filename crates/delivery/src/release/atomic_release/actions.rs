//! The steps that change a release: install, upgrade, test, rollback and uninstall.

use farside_api::ConditionStatus::{False, True};
use farside_api::flux::{
    REMEDIATED, Reason, ReleaseAction, ReleaseState, ServerSideApply, Snapshot, TEST_SUCCESS,
};
use farside_api::{Error, Result};
use farside_cluster::ObjectReader;
use farside_cluster::helm_storage::Release;
use farside_diagnose::{HealthRules, assess_object, is_workload};
use futures::FutureExt;
use jiff::Timestamp;

use super::{AtomicRelease, ReleaseOutcome, TestResult};
use crate::error::{ReconcileError, ReconcileResult, retryable, target_error};
use crate::release::action_status::{ActionStatus, action_status};
use crate::release::apply::{HookEvent, RevisionApplier, has_hooks};
use crate::release::helm::{ReleaseRequest, is_server_side};
use crate::release::outage::request_error;
use crate::release::renderer_digests::RendererDigests;
use crate::release::settings::ActionSettings;
use crate::release::{history, namespaces};
use crate::tool::RevisionPermit;

impl<'a> AtomicRelease<'a, '_> {
    pub(super) async fn install_or_upgrade(
        &mut self,
        action: ReleaseAction,
        mut previous: Option<Release>,
        permit: Option<RevisionPermit<'a>>,
    ) -> ReconcileResult<ReleaseOutcome<'a>> {
        let action_status = action_status(action);
        let values = &self.values.merged;
        let settings = ActionSettings::new(self.helm.spec, action);
        // A revision takes memory from here on, so only so many are under way at once.
        let mut permit = match permit {
            Some(permit) => permit,
            None => self.helm.tools.start_revision(false).await,
        };
        let package = self.chart.fetch(self.ctx, self.helm.spec, settings.checks_schema).await?;
        let integers = &self.values.integers;
        if package.hints.with_values(values).has_hooks && !permit.has_hooks {
            drop(permit);
            let mut queued = Box::pin(self.helm.tools.start_revision(true));
            let Some(at_once) = queued.as_mut().now_or_never() else {
                drop(previous);
                return Ok(ReleaseOutcome::Queued(queued.await));
            };
            permit = at_once;
        }
        let _permit = permit;
        if let Some(previous) = &mut previous {
            self.cancel_if_pending(previous).await?;
        }
        let previous = previous.as_ref();
        let change = ReleaseRequest { action, package: &package, values, integers, previous };
        self.ctx.status.last_attempted_release_action = Some(action);

        let server_side = is_server_side(settings.server_side, previous);
        let prepare = async {
            self.helm.apply_crds(&change).await?;
            let rendered = self.helm.render(&change).await?;
            let kept = namespaces::keep_foreign(self.helm.cluster, self.helm.address, &rendered);
            kept.await.map_err(|error| request_error("cannot keep its namespace", error))?;
            Ok(rendered)
        };
        let rendered = prepare.await.map_err(|error| self.failed_before_storing(&error))?;
        self.take_over_fields(settings.server_side, previous).await?;
        let before = previous.map(Release::version);
        let pending = Snapshot {
            name: self.helm.address.name.clone(),
            namespace: self.helm.address.namespace.clone(),
            version: before.map_or(1, |before| before + 1),
            status: action_status.pending,
            chart_name: self.chart.name.clone(),
            chart_version: self.chart.version.clone(),
            action: Some(action),
            config_digest: self.values.digest(),
            ..Snapshot::default()
        };
        let history = self.ctx.status.history.clone();
        history::record(&mut self.ctx.status.history, pending);
        // Until the revision is made, neither the old digest nor the new one is true of it.
        let renderers = RendererDigests::from_spec(&self.ctx.object);
        let earlier_renderers = RendererDigests::from_status(&self.ctx.status);
        if renderers != earlier_renderers {
            RendererDigests::unknown().store_in(&mut self.ctx.status);
        }
        self.ctx.remove_condition(REMEDIATED);
        self.ctx.remove_condition(TEST_SUCCESS);
        self.ctx.mark_progressing(&format!("{} {}", action_status.doing, self.chart));
        self.ctx.write_status().await?;

        let rules = self.ctx.health_rules()?;
        let apply = async {
            if server_side {
                let applier = RevisionApplier::new(&self.helm, self.site, &change, rendered);
                return Ok(ReleaseOutcome::Applied(applier.run(rules).await?.into()));
            }
            let has_post_hooks =
                settings.runs_hooks && has_hooks(&rendered, HookEvent::after(action));
            let applied = self.helm.apply_client_side(&change, has_post_hooks && settings.waits);
            applied.await.map(|()| ReleaseOutcome::Stored)
        };
        let outcome = tokio::select! {
            outcome = apply => outcome,
            () = self.ctx.handle.deleted() => return Ok(ReleaseOutcome::Cancelled),
        };
        renderers.store_in(&mut self.ctx.status);
        // The new revision was compared with the deployed one, and not with one that failed.
        if let Some(failed) = previous.filter(|previous| previous.state() == ReleaseState::Failed)
            && let Some(latest) = self.helm.latest().await?
            && outcome.is_ok()
        {
            self.helm.delete_created_by(failed, &latest).await?;
        }
        let error = match outcome {
            Ok(outcome) => return Ok(outcome),
            Err(error) => error,
        };
        let is_new = |now: &Release| Some(now.version()) != before;
        let Some(created) = self.helm.latest().await?.filter(is_new) else {
            self.ctx.status.history = history;
            earlier_renderers.store_in(&mut self.ctx.status);
            return Err(self.failed_before_storing(&error));
        };
        self.check_reachable(&error)?;
        let at_site = if server_side { None } else { self.workload_failure(&created).await };
        let cause = at_site.map_or(error.to_string(), |cause| format!("{cause}; {error}"));
        self.record_failed_revision(created.snapshot(), None, &cause).await?;
        Ok(ReleaseOutcome::Stored)
    }

    /// A revision that is replaced before it became healthy must not count as one that worked.
    async fn cancel_if_pending(&mut self, latest: &mut Release) -> ReconcileResult<()> {
        let version = latest.version();
        let history = &self.ctx.status.history;
        let is_pending = |entry: &Snapshot| entry.version == version && entry.status.is_pending();
        if latest.state() != ReleaseState::Deployed || !history.first().is_some_and(is_pending) {
            return Ok(());
        }
        let mut good = self.helm.revision(history::last_good_before(history, version)).await?;
        self.helm.mark_failed(latest, "Replaced before it became healthy", good.as_mut()).await?;
        history::record(&mut self.ctx.status.history, latest.snapshot());
        Ok(())
    }

    async fn take_over_fields(
        &self,
        mode: ServerSideApply,
        latest: Option<&Release>,
    ) -> ReconcileResult<()> {
        let Some(release) = latest.filter(|_| is_server_side(mode, latest)) else { return Ok(()) };
        let version = release.version();
        let is_ours = |entry: &Snapshot| entry.version == version && entry.action.is_some();
        if release.is_server_side() && self.ctx.status.history.iter().any(is_ours) {
            return Ok(());
        }
        let failed = |error| {
            target_error(Reason::StateError, "cannot take over the release's fields", error)
        };
        self.helm.take_over_fields(release).await.map_err(failed)
    }

    /// helm says that a hook or a wait timed out; the pods say why.
    async fn workload_failure(&self, release: &Release) -> Option<String> {
        for name in release.unfinished_hooks().ok()?.into_iter().chain(release.objects().ok()?) {
            if is_workload(&name.kind)
                && let Ok(Some(found)) = self.site.get(&name).await
                && let finding =
                    assess_object(self.site, &found, &HealthRules::default(), Timestamp::now())
                        .await
                && !finding.causes.is_empty()
            {
                return Some(finding.summary());
            }
        }
        None
    }

    fn check_reachable(&self, error: &Error) -> ReconcileResult<()> {
        self.helm.check_reachable(&self.values.secrets.redact(error.message()))
    }

    /// Nothing was stored, so there is nothing to undo, and no retry is used up.
    fn failed_before_storing(&mut self, cause: &Error) -> ReconcileError {
        if let Err(outage) = self.check_reachable(cause) {
            return outage;
        }
        self.ctx.status.failures = self.ctx.status.failures.max(1);
        let (reason, message) = self.mark_release_failed(None, cause.message());
        retryable(reason, message)
    }

    pub(super) async fn test(&mut self) -> ReconcileResult<TestResult> {
        if !self.helm.spec.test.enable {
            return Ok(TestResult::Passed);
        }
        let ActionStatus { succeeded, done, .. } = action_status(self.action());
        self.ctx.handle.record_event(true, succeeded, &format!("{done} {}", self.chart));
        self.ctx.mark_progressing(&format!("testing {}", self.chart));
        self.ctx.write_status().await?;
        let outcome = tokio::select! {
            outcome = self.helm.test() => outcome,
            () = self.ctx.handle.deleted() => return Ok(TestResult::Cancelled),
        };
        let Err(error) = outcome else {
            let message = format!("the tests of {} passed", self.chart);
            self.ctx.set_condition(TEST_SUCCESS, True, Reason::TestSucceeded, message);
            return Ok(TestResult::Passed);
        };
        self.check_reachable(&error)?;
        let cause = format!("its tests failed: {}", self.values.secrets.redact(error.message()));
        self.ctx.set_condition(TEST_SUCCESS, False, Reason::TestFailed, &cause);
        let is_ignored = ActionSettings::new(self.helm.spec, self.action()).ignores_tests;
        if !is_ignored {
            return Ok(TestResult::Failed(cause));
        }
        self.ctx.handle.record_event(false, Reason::TestFailed, &cause);
        Ok(TestResult::Passed)
    }

    fn report_remediation(
        &mut self,
        outcome: Result<()>,
        [succeeded, failed]: [Reason; 2],
        what: &str,
    ) -> ReconcileResult<()> {
        let Err(error) = outcome else {
            let message = format!("the failed revision was undone by {what}");
            self.ctx.set_condition(REMEDIATED, True, succeeded, message);
            return Ok(());
        };
        self.check_reachable(&error)?;
        let message = format!("{what} failed too: {}", self.values.secrets.redact(error.message()));
        self.ctx.set_condition(REMEDIATED, False, failed, &message);
        Err(retryable(failed, message))
    }

    pub(super) async fn roll_back(
        &mut self,
        to: i64,
        latest: Option<&Release>,
    ) -> ReconcileResult<()> {
        self.take_over_fields(self.helm.spec.rollback.server_side_apply, latest).await?;
        let outcome = self.helm.rollback(to, latest).await;
        // Which post-renderers that revision went through is not known.
        if RendererDigests::from_status(&self.ctx.status) != RendererDigests::default() {
            RendererDigests::unknown().store_in(&mut self.ctx.status);
        }
        let reasons = [Reason::RollbackSucceeded, Reason::RollbackFailed];
        self.report_remediation(outcome, reasons, &format!("a rollback to revision {to}"))?;
        if let Some(latest) = self.helm.latest().await? {
            history::record(&mut self.ctx.status.history, latest.snapshot());
        }
        Ok(())
    }

    pub(super) async fn uninstall(&mut self, latest: Option<Release>) -> ReconcileResult<()> {
        if let Some(mut latest) = latest {
            self.helm.disown_kept_namespaces(&mut latest).await?;
        }
        let outcome = self.helm.uninstall().await;
        let reasons = [Reason::UninstallSucceeded, Reason::UninstallFailed];
        self.report_remediation(outcome, reasons, "an uninstall")?;
        history::record_uninstall(self.ctx, self.helm.address);
        Ok(())
    }
}
