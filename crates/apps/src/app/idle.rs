//! An App with no operation: its conditions, and what starts an operation unasked.

use anyhow::Result;
use farside_api::app::{AppReason, AppSpec, AppState, AppStatus, DesiredState};
use farside_api::app_set::SET;
use farside_api::nephio::NfState;
use farside_api::site::SiteStatus;
use farside_api::{Cause, ConditionStatus, Object, ObjectRef, READY, STALLED, command_in, kinds};
use farside_cluster::{ClusterError, ObjectReader};
use farside_diagnose::{Finding, State, assess_flux_object};
use jiff::Timestamp;

use super::{AppContext, Readiness};
use crate::lifecycle::{AppSnapshot, has_failed, last_good};
use crate::{StoredPackage, is_transient, versions};

const ABORTED: &str = "spec.abort keeps the spec from being acted on; clear it";

/// The state of each of an App's HelmReleases that exists, the worst first.
async fn assess_releases(
    hub: &impl ObjectReader,
    namespace: &str,
    status: &AppStatus,
) -> Result<Vec<(NfState, Finding)>, ClusterError> {
    let mut findings = Vec::new();
    for release in &status.releases {
        let name = ObjectRef::new(kinds::HELM_RELEASE, namespace, &release.helm_release);
        if let Some(helm_release) = hub.get(&name).await? {
            let assessment = assess_flux_object(hub, &helm_release, None, Timestamp::now()).await?;
            findings.push((assessment.state, assessment.finding));
        }
    }
    findings.sort_by_key(|(state, _)| *state == NfState::Ready);
    Ok(findings)
}

/// An App's state, and that of each of its releases.
pub async fn explain(hub: &impl ObjectReader, app: &Object) -> Result<Finding> {
    let status: AppStatus = app.status()?;
    let ready = status.conditions.get(READY);
    let message = ready.map_or("the hub has not reconciled it yet", |ready| &ready.message);
    let findings = assess_releases(hub, app.namespace(), &status).await?;
    let causes = findings.into_iter().map(|(_, finding)| finding).collect();
    let detail = match hub.cluster_for_logs() {
        Some(cluster) => crate::last_failure(cluster, &app.object_ref(), &status).await,
        None => None,
    };
    let finding = Finding::new(app.object_ref(), State::App(status.state), message);
    let mut finding = Finding { causes, detail, advice: retry_command(app, &status), ..finding };
    finding.is_root_cause |=
        !finding.extract_recorded_cause() && status.conditions.is_true(STALLED);
    Ok(finding)
}

/// An AppSet's App is retried by its Rollout.
fn retry_command(app: &Object, status: &AppStatus) -> Option<String> {
    let verb = match status.state {
        _ if app.label(SET).is_some() => return None,
        AppState::ApplyFailed => "apply",
        AppState::RemoveFailed => "remove",
        _ => return None,
    };
    Some(command_in(app.namespace(), format_args!("app {verb} {}", app.name())))
}

/// The cause of a Ready condition that is False.
pub(super) fn innermost_error(app: &Object, spec: &AppSpec, status: &AppStatus) -> Option<Cause> {
    let ready =
        status.conditions.get(READY).filter(|ready| ready.status == ConditionStatus::False)?;
    let owner = app.label(SET).map_or(format!("app/{}", app.name()), |set| format!("appset/{set}"));
    let why = || command_in(app.namespace(), format_args!("why {owner}"));
    let advice = Some(retry_command(app, status).unwrap_or_else(why));
    let cause = Cause { advice, ..Cause::from_message(&ready.message) };
    Some(cause.at_site(spec.site.as_deref().unwrap_or_default()))
}

impl AppContext<'_> {
    /// Until it is installed, an App mirrors the state of its package. `None` means uploaded.
    pub(super) async fn observe_upload(&mut self) -> Result<Option<Readiness>> {
        let is_known = self.status.settled_state == AppState::Uploaded
            && self.status.package.as_ref() == Some(&self.spec.package);
        let check = async {
            let package = self.package(&self.spec.package).await?;
            if !is_known {
                self.check_not_retired(&package.contents).await?;
            }
            anyhow::Ok(package)
        };
        let (state, outcome) = match check.await {
            Ok(package) => {
                self.set_package(&package);
                (AppState::Uploaded, Ok(None))
            }
            Err(error) if is_transient(&error) => (AppState::Uploading, Err(error)),
            Err(error) => {
                let stalled = Readiness::Stalled(AppReason::UploadFailed, format!("{error:#}"));
                (AppState::UploadFailed, Ok(Some(stalled)))
            }
        };
        self.status.state = state;
        self.status.settled_state = state;
        outcome
    }

    /// `None` if it has started a platform update, a repair or an automatic update.
    pub(super) async fn reconcile_idle(&mut self, app: AppSnapshot) -> Result<Option<Readiness>> {
        let state = self.status.settled_state;
        let mut note = String::new();
        let can_update = matches!(state, AppState::Applied | AppState::ApplyFailed) && !app.aborts;
        if can_update && self.start_platform_update().await? {
            return Ok(None);
        }
        if state == AppState::Applied && !app.aborts {
            if let Some(last_success) = last_good(&self.status.history).cloned()
                && self.is_release_missing().await?
            {
                return self.start_repair(last_success).await.map(|()| None);
            }
            if let Some(newer) = self.newer_package().await? {
                let Err(error) = self.start_with(&newer, None).await else { return Ok(None) };
                note = format!("; it is not updated to {}: {error:#}", newer.contents.version);
                self.status.state = state;
            }
        }
        let is_aborted = app.aborts
            && app.has_new_spec
            && (app.is_installed || app.goal == DesiredState::Applied);
        let stalled = Readiness::Stalled;
        Ok(Some(match (state, self.status.cause.clone()) {
            (AppState::Applied, Some(cause)) => stalled(AppReason::UpdateFailed, cause),
            (AppState::ApplyFailed, Some(cause)) => stalled(AppReason::ApplyFailed, cause),
            (AppState::RemoveFailed, Some(cause)) => stalled(AppReason::RemoveFailed, cause),
            _ if is_aborted => stalled(AppReason::Aborted, ABORTED.into()),
            (AppState::Applied, None) => self.applied_readiness(&note).await?,
            _ => Readiness::Ready(AppReason::Uploaded, "completed".into()),
        }))
    }

    async fn applied_readiness(&self, note: &str) -> Result<Readiness> {
        let findings = assess_releases(&self.reader, self.app.namespace(), &self.status).await?;
        Ok(match findings.first() {
            None | Some((NfState::Ready, _)) => {
                Readiness::Ready(AppReason::Applied, format!("completed{note}"))
            }
            Some((NfState::Unknown, finding)) => Readiness::Unknown(finding.summary()),
            Some((_, finding)) => Readiness::NotReady(AppReason::NotReady, finding.summary()),
        })
    }

    /// True if it has begun an update that its Site's upgrade asks for.
    async fn start_platform_update(&mut self) -> Result<bool> {
        let Some(site) = &self.spec.site else { return Ok(false) };
        let site = self.reader.get(&self.local_ref(kinds::SITE, site)).await?;
        let upgrade = site.and_then(|site| site.status::<SiteStatus>().ok()?.upgrade);
        let mut assignments = upgrade.into_iter().flat_map(|upgrade| upgrade.applications);
        let Some(assigned) = assignments.find(|assigned| assigned.app == self.app.name()) else {
            // The same package may be asked for again, by a later Release.
            let current = self.status.package.as_ref();
            self.status.assignment.take_if(|old| Some(&old.package) != current);
            return Ok(false);
        };
        if Some(&assigned) == self.status.assignment.as_ref() {
            return Ok(false);
        }
        let before = self.status.assignment.replace(assigned.clone());
        self.status.superseded = Some(self.spec.package.clone());
        let started =
            async { self.start_with(&self.package(&assigned.package).await?, None).await };
        match started.await {
            Ok(()) => Ok(true),
            Err(error) if is_transient(&error) => {
                self.status.assignment = before;
                Err(error)
            }
            Err(error) => {
                self.status.cause =
                    Some(format!("it cannot be updated to {}: {error:#}", assigned.package));
                Ok(false)
            }
        }
    }

    async fn is_release_missing(&self) -> Result<bool> {
        for release in &self.status.releases {
            let name = self.local_ref(kinds::HELM_RELEASE, &release.helm_release);
            if self.reader.get(&name).await?.is_none() && self.hub().get(&name).await?.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The newest package that an automatic update may move to, unless an update to it has failed.
    async fn newer_package(&self) -> Result<Option<StoredPackage>> {
        let auto_updates = self.spec.auto_update && self.spec.restore.is_none();
        let (Some(current), true) = (&self.status.version, auto_updates) else { return Ok(None) };
        let all = self.reader.list(&kinds::APP_PACKAGE, self.app.namespace(), "").await?;
        let packages = all.into_iter().flat_map(StoredPackage::from_object);
        let candidates = packages.filter(|StoredPackage { object, contents, .. }| {
            Some(&contents.application) == self.status.application.as_ref()
                && versions::compare(&contents.version, current).is_gt()
                && contents.rules.auto_update
                && versions::allows_upgrade_from(&contents.rules, current)
                && !object.is_deleting()
                && !has_failed(&self.status.history, object.name())
        });
        Ok(candidates.max_by(|a, b| versions::compare(&a.contents.version, &b.contents.version)))
    }
}
