//! The steps that run helm: install, upgrade, test, rollback and uninstall.

use farside_api::ConditionStatus::{False, True};
use farside_api::flux::{REMEDIATED, Reason, ReleaseAction, Snapshot, TEST_SUCCESS};
use farside_api::{Error, Result};
use farside_cluster::ObjectReader;
use farside_cluster::helm_storage::Release;
use farside_diagnose::{HealthRules, assess_object, is_workload};
use jiff::Timestamp;

use super::{AtomicRelease, TestResult};
use crate::error::{ReconcileError, ReconcileResult, retryable};
use crate::release::action_status::action_status;
use crate::release::helm::ReleaseRequest;
use crate::release::history;
use crate::release::settings::ActionSettings;

impl AtomicRelease<'_, '_> {
    /// Installs or upgrades. False if the object's deletion cut that short.
    pub(super) async fn install_or_upgrade(
        &mut self,
        action: ReleaseAction,
        previous: Option<&Release>,
    ) -> ReconcileResult<bool> {
        let action_status = action_status(action);
        let values = &self.values.merged;
        let checks_schema = ActionSettings::new(self.helm.spec, action).checks_schema;
        let mut package = self.chart.fetch(self.ctx, self.helm.spec, checks_schema).await?;
        package.hints.scan(&values.to_string());
        let integers = &self.values.integers;
        let change = ReleaseRequest { action, package: &package, values, integers, previous };
        self.ctx.status.last_attempted_release_action = Some(action);

        let prepare = async {
            self.helm.apply_crds(&change).await?;
            // A retry gets a dry run too, so that a chart that does not render costs no more writes.
            let needs_dry_run = (package.hints.hooks && package.hints.post_hooks)
                || package.hints.namespaces
                || self.ctx.status.failures > 0;
            Ok(needs_dry_run && self.helm.dry_run(&change).await?)
        };
        let has_post_hooks = prepare.await.map_err(|error| self.failed_before_storing(&error))?;
        let before = previous.map(|previous| previous.snapshot().version);
        let pending = Snapshot {
            name: self.helm.address.name.clone(),
            namespace: self.helm.address.namespace.clone(),
            version: before.map_or(1, |before| before + 1),
            status: action_status.pending,
            chart_name: self.chart.name.clone(),
            chart_version: self.chart.version.clone(),
            config_digest: self.values.digest(),
            ..Snapshot::default()
        };
        let history = self.ctx.status.history.clone();
        history::record(&mut self.ctx.status.history, pending);
        // Until helm has made the revision, neither the old digest nor the new one is true of it.
        let renderers = self.renderers_digest();
        let earlier_renderers = self.ctx.status.observed_post_renderers_digest.clone();
        if renderers != earlier_renderers {
            self.ctx.status.observed_post_renderers_digest = Some(String::new());
        }
        self.ctx.remove_condition(REMEDIATED);
        self.ctx.remove_condition(TEST_SUCCESS);
        self.ctx.mark_progressing(&format!("{} {}", action_status.doing, self.chart));
        self.ctx.write_status().await?;

        let outcome = tokio::select! {
            outcome = self.helm.apply(&change, has_post_hooks) => outcome,
            () = self.ctx.handle.deleted() => return Ok(false),
        };
        self.ctx.status.observed_post_renderers_digest = renderers;
        let Err(error) = outcome else { return Ok(true) };
        let is_new = |now: &Release| Some(now.snapshot().version) != before;
        let Some(created) = self.helm.latest().await?.filter(is_new) else {
            self.ctx.status.history = history;
            self.ctx.status.observed_post_renderers_digest = earlier_renderers;
            return Err(self.failed_before_storing(&error));
        };
        self.check_reachable(&error)?;
        let at_site = self.workload_failure(&created).await;
        let cause = at_site.map_or(error.to_string(), |cause| format!("{cause}; {error}"));
        self.record_failed_revision(created.snapshot(), None, &cause).await?;
        Ok(true)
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

    /// helm stored nothing, so there is nothing to undo, and no retry is used up.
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
        Ok(if is_ignored { TestResult::Passed } else { TestResult::Failed(cause) })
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
        let outcome = self.helm.rollback(to, latest).await;
        // Which post-renderers that revision went through is not known.
        self.ctx.status.observed_post_renderers_digest.iter_mut().for_each(String::clear);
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
        self.ctx.status.history.clear();
        Ok(())
    }
}
