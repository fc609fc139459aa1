//! The gate of a Rollout: whether a site is healthy, by the status of its Site, App and
//! NFDeployments. Each state and reason is matched by name, so that a new one breaks the build.

use farside_api::app::{APP_REVISION, AppReason};
use farside_api::nephio::NfState;
use farside_api::rollout::{Assignment, Track};
use farside_api::site::SiteState;
use farside_api::{ConditionStatus, with_context};
use jiff::Timestamp;

use crate::site_index::SiteObjects;
use crate::summary::CachedNfDeployment;

/// How a site fares with the change that it was assigned.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum SiteHealth {
    /// Since this time at the latest.
    Healthy(Option<Timestamp>),
    Progressing(String),
    /// The change is applied, and something is not healthy.
    Unhealthy(String),
    /// It waits for its maintenance window, which is no fault of the change.
    AwaitingWindow,
    Unknown,
    Failed(String),
}

fn nf_deployment_health(nf: &CachedNfDeployment) -> SiteHealth {
    use NfState::*;
    let status = nf.status();
    let message = || with_context(&status.message(), nf.object.object_ref());
    match nf.summary.state {
        _ if !status.is_current => {
            SiteHealth::Progressing(format!("waiting for {}", nf.object.object_ref()))
        }
        Some(Ready) => SiteHealth::Healthy(status.ready_since()),
        Some(Deploying) => SiteHealth::Progressing(message()),
        Some(Unknown) => SiteHealth::Unknown,
        Some(NotReady | Failed | Stalled | Terminating) | None => SiteHealth::Unhealthy(message()),
    }
}

fn is_operation_failure(reason: AppReason) -> bool {
    use AppReason::*;
    match reason {
        UploadFailed | ApplyFailed | UpdateFailed | RemoveFailed => true,
        Uploaded | Applied | Progressing | NotReady | Unknown | Refused | Aborted => false,
    }
}

impl SiteObjects<'_> {
    pub fn is_reachable(&self) -> bool {
        use SiteState::*;
        match self.site.summary.state {
            Some(Ready | Degraded | Blocked | Upgrading) => true,
            Some(Waiting | Provisioning | Unknown) | None => false,
        }
    }

    /// The Site is Ready, and so is every NFDeployment there.
    pub fn is_all_ready(&self) -> bool {
        self.site.summary.state == Some(SiteState::Ready)
            && self.nf_deployments().all(|nf| nf.summary.state == Some(NfState::Ready))
    }

    /// Whether the part that a Rollout on this track changes is failing.
    pub fn is_failing(&self, track: Track) -> bool {
        match track {
            Track::Release | Track::Pinned => self.site.summary.state != Some(SiteState::Ready),
            Track::Bootstrap => !self.is_all_ready(),
            Track::AppSet(_) | Track::Values(_) => self.app_summary().is_some_and(|a| !a.is_ready),
        }
    }

    pub fn health(&self, track: Track, assignment: &Assignment) -> SiteHealth {
        match track {
            _ if !self.is_reachable() => SiteHealth::Unknown,
            Track::Release | Track::Pinned => self.upgrade_health(assignment),
            Track::Bootstrap
                if self.current(track).is_some()
                    && self.site.status().details.bootstrap.assignment
                        != Some(assignment.attempt) =>
            {
                SiteHealth::Progressing("waiting for its bootstrap files to be written".into())
            }
            Track::Bootstrap => self.cluster_health(),
            Track::AppSet(_) | Track::Values(_) => self.app_health(assignment),
        }
    }

    fn upgrade_health(&self, assignment: &Assignment) -> SiteHealth {
        let status = self.site.status();
        if status.details.assignment != Some(assignment.attempt)
            || (assignment.pin.is_some() && !status.is_current)
        {
            return SiteHealth::Progressing("waiting for its upgrade to start".into());
        }
        let has_goal = self.current(Track::Release) == assignment.goal.as_deref();
        match self.site.upgrade() {
            _ if self.site.summary.state == Some(SiteState::Blocked) => {
                SiteHealth::Failed(status.message())
            }
            Some(upgrade) if upgrade.started_at.is_none() => SiteHealth::AwaitingWindow,
            None if has_goal => self.cluster_health(),
            _ => SiteHealth::Progressing(status.message()),
        }
    }

    /// Its nodes, and every NFDeployment that runs there.
    fn cluster_health(&self) -> SiteHealth {
        use SiteHealth::{Healthy, Unhealthy};
        use SiteState::*;
        let worst = |so_far, next| match (so_far, next) {
            (Healthy(a), Healthy(b)) => Healthy(a.max(b)),
            (Healthy(_), worse) | (_, worse @ Unhealthy(_)) | (worse, _) => worse,
        };
        let functions = self.nf_deployments().map(nf_deployment_health);
        let status = self.site.status();
        match self.site.summary.state {
            Some(Ready) => functions.fold(Healthy(status.ready_since()), worst),
            Some(Waiting | Provisioning | Upgrading | Degraded | Blocked | Unknown) | None => {
                Unhealthy(status.message())
            }
        }
    }

    fn app_health(&self, assignment: &Assignment) -> SiteHealth {
        use AppReason::*;
        let (app, summary) = match self.app.zip(self.app_summary()) {
            None if assignment.goal.is_none() => return SiteHealth::Healthy(None),
            Some((app, summary))
                if summary.revision.as_deref() == assignment.goal.as_deref()
                    && summary.attempt >= Some(assignment.attempt)
                    && app.status().is_current =>
            {
                (app, summary)
            }
            _ => return SiteHealth::Progressing("waiting for its App to be changed".into()),
        };
        let status = app.status();
        let details = &status.details;
        let reason = status.ready.as_ref().and_then(|ready| ready.reason::<AppReason>());
        // A recovery runs to its end, and its failure is not that of the change which waits.
        if let Some(last) = details.operation.as_ref().or(details.history.first())
            && last.attempt.is_some_and(|attempt| attempt < assignment.attempt)
            && (last.failure.is_some() || reason.is_some_and(is_operation_failure))
            && reason != Some(Refused)
        {
            return SiteHealth::Progressing("its App is ending an earlier operation".into());
        }
        if let Some(cause) = details.operation.as_ref().and_then(|op| op.failure.clone()) {
            return SiteHealth::Failed(cause);
        }
        let is_false = status.ready.as_ref().is_some_and(|c| c.status == ConditionStatus::False);
        let is_for_revision = |nf: &&CachedNfDeployment| {
            let revision = nf.object.annotation(APP_REVISION);
            nf.object.name() == app.object.name()
                && revision.is_none_or(|revision| revision.parse().ok() == details.revision)
        };
        match reason {
            Some(Progressing) => SiteHealth::Progressing(status.message()),
            Some(NotReady) => SiteHealth::Unhealthy(status.message()),
            Some(Uploaded | Applied) if summary.is_ready => {
                match self.nf_deployments().find(is_for_revision) {
                    _ if details.releases.is_empty() => SiteHealth::Healthy(None),
                    Some(nf) => nf_deployment_health(nf),
                    None => SiteHealth::Progressing("waiting for its NFDeployment".into()),
                }
            }
            Some(Uploaded | Applied | Unknown | Refused | Aborted)
            | Some(UploadFailed | ApplyFailed | UpdateFailed | RemoveFailed)
            | None => {
                if is_false {
                    SiteHealth::Failed(status.message())
                } else {
                    SiteHealth::Unknown
                }
            }
        }
    }
}
