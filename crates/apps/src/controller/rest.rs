//! An App with no operation: what it says of itself, and what wakes it.

use anyhow::Result;
use farside_api::app::{AppState, AppStatus, Goal};
use farside_api::nephio::NfState;
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_cluster::{ClusterError, Objects};
use farside_diagnose::{Finding, State, judge};
use jiff::Timestamp;

use super::Pass;
use crate::lifecycle::{Situation, has_failed, last_good};
use crate::{Report, Shelved, is_passing, refuse_retired, versions};

/// The state of each of an App's HelmReleases that exists, the worst first.
async fn findings(
    hub: &impl Objects,
    namespace: &str,
    status: &AppStatus,
) -> Result<Vec<(NfState, Finding)>, ClusterError> {
    let mut findings = Vec::new();
    for release in &status.releases {
        if let Some(found) =
            hub.get(&ObjectRef::new(kinds::HELM_RELEASE, namespace, &release.helm_release)).await?
        {
            let verdict = judge(hub, &found, None, Timestamp::now()).await?;
            findings.push((verdict.state, verdict.finding));
        }
    }
    findings.sort_by_key(|(state, _)| *state == NfState::Ready);
    Ok(findings)
}

/// An App's state, and that of each of its releases.
pub async fn explain(hub: &impl Objects, app: &Object) -> Result<Finding> {
    let status: AppStatus = app.status()?;
    let message = status
        .conditions
        .get(READY)
        .map_or("the hub has not looked at it yet", |ready| &ready.message);
    let causes = findings(hub, app.namespace(), &status)
        .await?
        .into_iter()
        .map(|(_, finding)| finding)
        .collect();
    let detail = match hub.witness() {
        Some(cluster) => crate::last_failure(cluster, &app.reference(), &status).await,
        None => None,
    };
    Ok(Finding {
        causes,
        detail,
        ..Finding::new(app.reference(), State::App(status.state), message)
    })
}

impl Pass<'_> {
    /// Until it is installed, an App is as its package is. `None` means uploaded.
    pub(super) async fn follow_upload(&mut self) -> Result<Option<Report>> {
        let is_known = self.status.settled_state == AppState::Uploaded
            && self.status.package.as_ref() == Some(&self.spec.package);
        let check = async {
            let package = self.package(&self.spec.package).await?;
            if !is_known {
                refuse_retired(
                    self.hub(),
                    self.app.namespace(),
                    self.spec.site.as_deref(),
                    &package.contents,
                )
                .await?;
            }
            anyhow::Ok(package)
        };
        let (state, outcome) = match check.await {
            Ok(package) => {
                self.take_on(&package);
                (AppState::Uploaded, Ok(None))
            }
            Err(error) if is_passing(&error) => (AppState::Uploading, Err(error)),
            Err(error) => (
                AppState::UploadFailed,
                Ok(Some(Report::Stalled("UploadFailed", format!("{error:#}")))),
            ),
        };
        (self.status.state, self.status.settled_state) = (state, state);
        outcome
    }

    /// `None` if it has begun an operation of its own accord.
    pub(super) async fn rest(&mut self, now: Situation) -> Result<Option<Report>> {
        let state = self.status.settled_state;
        let mut note = String::new();
        if matches!(state, AppState::Applied | AppState::ApplyFailed)
            && !now.aborts
            && self.follow_platform().await?
        {
            return Ok(None);
        }
        if state == AppState::Applied && !now.aborts {
            if let Some(good) = last_good(&self.status.history).cloned()
                && self.lacks_a_release().await?
            {
                return self.begin_repair(good).await.map(|()| None);
            }
            if let Some(newer) = self.newer_package().await? {
                match self.begin_with(&newer, None).await {
                    Ok(()) => return Ok(None),
                    Err(error) => {
                        note =
                            format!("; it is not updated to {}: {error:#}", newer.contents.version)
                    }
                }
                self.status.state = state;
            }
        }
        let is_held = now.aborts && now.is_new && (now.is_installed || now.goal == Goal::Applied);
        Ok(Some(match (state, self.status.cause.clone()) {
            (AppState::Applied, Some(cause)) => Report::Stalled("UpdateFailed", cause),
            (AppState::ApplyFailed, Some(cause)) => Report::Stalled("ApplyFailed", cause),
            (AppState::RemoveFailed, Some(cause)) => Report::Stalled("RemoveFailed", cause),
            _ if is_held => Report::Stalled(
                "Aborted",
                "spec.abort keeps the spec from being acted on; clear it".into(),
            ),
            (AppState::Applied, None) => {
                match findings(&self.live, self.app.namespace(), &self.status).await?.first() {
                    None | Some((NfState::Ready, _)) => {
                        Report::Ready("Applied", format!("completed{note}"))
                    }
                    Some((NfState::Unknown, finding)) => Report::Unknown(finding.summary()),
                    Some((_, finding)) => Report::Unhealthy("NotReady", finding.summary()),
                }
            }
            _ => Report::Ready("Uploaded", "completed".into()),
        }))
    }

    /// True if it has begun an update that its Site's upgrade asks for.
    async fn follow_platform(&mut self) -> Result<bool> {
        let Some(site) = &self.spec.site else { return Ok(false) };
        let site = self.live.get(&ObjectRef::new(kinds::SITE, self.app.namespace(), site)).await?;
        let upgrade =
            site.and_then(|site| site.status::<farside_api::site::SiteStatus>().ok()?.upgrade);
        let asked = upgrade
            .into_iter()
            .flat_map(|upgrade| upgrade.applications)
            .find(|asked| asked.app == self.app.name());
        let Some(asked) = asked else {
            // The same package may be asked for again, by a later Release.
            self.status
                .assignment
                .take_if(|old| Some(&old.package) != self.status.package.as_ref());
            return Ok(false);
        };
        if Some(&asked) == self.status.assignment.as_ref() {
            return Ok(false);
        }
        let before = self.status.assignment.replace(asked.clone());
        self.status.superseded = Some(self.spec.package.clone());
        let begun = async { self.begin_with(&self.package(&asked.package).await?, None).await };
        match begun.await {
            Ok(()) => Ok(true),
            Err(error) if is_passing(&error) => {
                self.status.assignment = before;
                Err(error)
            }
            Err(error) => {
                self.status.cause =
                    Some(format!("it cannot be updated to {}: {error:#}", asked.package));
                Ok(false)
            }
        }
    }

    async fn lacks_a_release(&self) -> Result<bool> {
        for release in &self.status.releases {
            let name =
                ObjectRef::new(kinds::HELM_RELEASE, self.app.namespace(), &release.helm_release);
            if self.live.get(&name).await?.is_none() && self.hub().get(&name).await?.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The newest package that an automatic update may move to, and has not failed to.
    async fn newer_package(&self) -> Result<Option<Shelved>> {
        let Some(own) = self
            .status
            .version
            .as_ref()
            .filter(|_| self.spec.auto_update && self.spec.restore.is_none())
        else {
            return Ok(None);
        };
        let all = self.live.list(&kinds::APP_PACKAGE, self.app.namespace(), "").await?;
        let candidates = all.into_iter().filter_map(|package| Shelved::of(package).ok()).filter(
            |Shelved { object, contents, .. }| {
                Some(&contents.application) == self.status.application.as_ref()
                    && versions::compare(&contents.version, own).is_gt()
                    && contents.rules.auto_update
                    && versions::may_follow(&contents.rules, own)
                    && !object.is_deleting()
                    && !has_failed(&self.status.history, object.name())
            },
        );
        Ok(candidates.max_by(|a, b| versions::compare(&a.contents.version, &b.contents.version)))
    }
}
