//! An install or an upgrade by server-side apply. helm has rendered the revision, and this takes
//! Helm's steps with it: the record, the hooks, the objects, and the removal of those it dropped.

mod hooks;
mod objects;

use std::time::Duration;

use farside_api::flux::{Reason, ReleaseAction, ReleaseState};
use farside_api::{Object, ObjectRef, Result, kinds, transient};
use farside_cluster::helm_storage::Release;
use farside_cluster::{ClusterReader, Observer};
use farside_diagnose::HealthRules;
use serde_json::json;
use tokio::time::Instant;

pub(super) use self::hooks::{HookEvent, has_hooks};
use super::action_status::action_status;
use super::helm::{Helm, MANAGER, ReleaseRequest};
use super::outage::{request_error, step_error};
use super::settings::ActionSettings;
use super::storage::last_deployed;
use crate::error::ReconcileError;
use crate::wait::{HealthState, HealthTarget, HealthWait};

/// A request that got no answer may not be followed by any change to wake up on.
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);

/// A revision that is stored as deployed.
pub(super) struct AppliedRevision {
    pub release: Release,
    pub objects: Vec<HealthTarget>,
}

pub(super) struct RevisionApplier<'a> {
    helm: &'a Helm<'a>,
    site: &'a ClusterReader<'a>,
    change: &'a ReleaseRequest<'a>,
    settings: ActionSettings,
    release: Release,
}

impl<'a> RevisionApplier<'a> {
    pub fn new(
        helm: &'a Helm<'a>,
        site: &'a ClusterReader<'a>,
        change: &'a ReleaseRequest<'a>,
        rendered: Release,
    ) -> Self {
        let settings = ActionSettings::new(helm.spec, change.action);
        Self { helm, site, change, settings, release: rendered }
    }

    /// After a failure the record, if there is one, is still pending.
    pub async fn run(mut self, rules: HealthRules) -> Result<AppliedRevision> {
        let ReleaseRequest { action, previous, .. } = *self.change;
        let is_install = action == ReleaseAction::Install;
        let manifests = self.owned_manifests().await?;
        let deployed = self.deployed_before_previous().await.map_err(step_error)?;
        let replaced = deployed.as_ref().or(previous);
        let earlier = replaced.filter(|_| !is_install).map(Release::objects).transpose()?;

        if !is_install {
            self.helm.trim_history(self.release.version()).await.map_err(step_error)?;
        } else if self.helm.spec.install.create_namespace {
            self.create_namespace().await?;
        }
        let (started, complete) = match action {
            ReleaseAction::Install => ("Initial install underway", "Install complete"),
            ReleaseAction::Upgrade => ("Preparing upgrade", "Upgrade complete"),
        };
        self.release.set_state(action_status(action).pending, Some(started));
        self.helm.create(&mut self.release, previous).await.map_err(step_error)?;

        self.run_hooks(HookEvent::before(action)).await?;
        let objects = self.apply_and_prune(manifests, earlier).await?;
        if self.settings.runs_hooks && has_hooks(&self.release, HookEvent::after(action)) {
            self.wait_until_healthy(objects.clone(), rules).await?;
            self.run_hooks(HookEvent::after(action)).await?;
        }

        // In this order, so that a crash never leaves the release with no deployed revision.
        self.release.set_state(ReleaseState::Deployed, Some(complete));
        self.helm.store(&mut self.release).await.map_err(step_error)?;
        if let Some(old) = replaced.filter(|old| !is_install || old.state() != ReleaseState::Failed)
        {
            let mut old = old.clone();
            old.set_state(ReleaseState::Superseded, None);
            if let Err(error) = self.helm.store(&mut old).await {
                tracing::warn!(release = self.helm.address.name, %error, "cannot mark a revision as superseded");
            }
        }
        Ok(AppliedRevision { release: self.release, objects })
    }

    /// An upgrade replaces the deployed revision, and passes over those that failed since.
    async fn deployed_before_previous(&self) -> Result<Option<Release>, ReconcileError> {
        let is_deployed = |previous: &Release| previous.state() == ReleaseState::Deployed;
        if self.change.action == ReleaseAction::Install
            || self.change.previous.is_none_or(is_deployed)
        {
            return Ok(None);
        }
        self.helm.revision(last_deployed(&self.helm.revisions().await?)).await
    }

    async fn create_namespace(&self) -> Result<()> {
        let name = ObjectRef::new(kinds::NAMESPACE, "", &self.helm.address.namespace);
        let manifest = name.manifest(json!({"metadata": {"labels": {"name": name.name}}}));
        let create = async {
            // An apply would remove the labels that another release has given it.
            if self.helm.cluster.exists(&name).await != Ok(true) {
                self.helm.cluster.apply(MANAGER, &manifest).await?;
            }
            Ok(())
        };
        create.await.map_err(|error| request_error(format_args!("cannot create {name}"), error))
    }

    async fn wait_until_healthy(
        &self,
        mut objects: Vec<HealthTarget>,
        rules: HealthRules,
    ) -> Result<()> {
        let observer = Observer::default();
        let site = self.site.with_observer(&observer);
        objects.retain(|object| self.settings.waits_for(&object.name.kind));
        let wait =
            HealthWait::start(&site, objects, rules, self.settings.timeout, Reason::StateError);
        let wait = wait.await.map_err(step_error)?;
        loop {
            match wait.check(&site).await {
                Ok(HealthState::Healthy) => return Ok(()),
                Ok(HealthState::Failed(cause)) => return Err(transient!("{cause}")),
                Ok(HealthState::Waiting(_)) => {}
                Err(ReconcileError::Failed(Reason::ClusterUnreachable, _))
                    if Instant::now() < wait.deadline => {}
                Err(error) => return Err(step_error(error)),
            }
            next_change(&observer, wait.deadline).await;
        }
    }
}

async fn next_change(observer: &Observer, deadline: Instant) {
    let until = deadline.min(Instant::now() + RECHECK_INTERVAL);
    let _ = tokio::time::timeout_at(until, observer.changed()).await;
}

/// Whether `live` is the very object that was `applied`, and not another of its name.
fn is_same(live: &Object, applied: &Object) -> bool {
    live.uid() == applied.uid()
}
