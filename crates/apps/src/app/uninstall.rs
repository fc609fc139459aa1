//! Uninstalling releases, one at a time, in reverse order.

use std::time::Duration;

use anyhow::{Result, bail};
use farside_api::app::{Operation, OperationKind, ReleaseProgress, ReleaseStage};
use farside_api::flux::REQUESTED_AT;
use farside_api::{GoDuration, Object, kinds, transient};
use farside_cluster::{AccessError, ObjectReader};
use farside_diagnose::{Attempt, attempt};
use serde_json::json;
use tokio::time::Instant;

use super::{AppContext, Progress, nf_deployment, phase_id};
use crate::helm_releases::{ADOPTED_BY, APPLY_ORDER, CHART_NAME, WRITTEN_BY};
use crate::lifecycle::last_good;

/// A tunnel that drops, or a hub that restarts, must not make a forced removal abandon a site.
const FORCE_TIMEOUT: GoDuration = GoDuration(Duration::from_secs(120));

fn chart_name(release: &Object) -> &str {
    release.annotation(CHART_NAME).unwrap_or(release.name())
}

fn failure_message(release: &Object) -> String {
    let message = release.ready_condition().map(|ready| ready.message).unwrap_or_default();
    format!("{}: {message}", chart_name(release))
}

impl AppContext<'_> {
    pub(super) async fn uninstall(&mut self, operation: &Operation) -> Result<Progress> {
        let mut releases = self.list_owned(&kinds::HELM_RELEASE).await?;
        releases.sort_by_key(apply_order);
        let site = match self.connect().await {
            // With the site's kubeconfig gone, there is nothing to uninstall from.
            Err(AccessError::NoSecret(_)) => None,
            Err(error) if self.spec.force => {
                let since = *self.cache.unreachable_since.get_or_insert_with(Instant::now);
                let deadline = since + FORCE_TIMEOUT.0;
                if Instant::now() < deadline {
                    self.requeue_at = Some(deadline);
                    bail!(transient!(
                        "{error}; after {FORCE_TIMEOUT} of that, its releases are left there"
                    ));
                }
                for release in &releases {
                    self.orphan(release).await?;
                }
                nf_deployment::delete(self.hub(), &self.app).await?;
                self.warn(format!("its releases were left at the site: {error}"));
                self.status.releases.clear();
                return Ok(Progress::Done);
            }
            site => Some(site?),
        };
        self.cache.unreachable_since = None;
        let progress = self.prune(operation, &releases).await?;
        let entry = |release: &Object| ReleaseProgress {
            name: chart_name(release).into(),
            helm_release: release.name().into(),
            state: match release.is_deleting() {
                true => ReleaseStage::Removing,
                false => ReleaseStage::Applied,
            },
            message: None,
            since: None,
        };
        if !matches!(progress, Progress::Done) {
            self.status.releases = releases.iter().map(entry).collect();
            return Ok(progress);
        }
        self.status.releases.clear();
        nf_deployment::delete(self.hub(), &self.app).await?;
        if let Some(site) = site {
            self.prune_prerequisites(site.cluster(), None).await?;
        } else {
            let site = self.spec.site.as_deref().unwrap_or_default();
            let message = format!("its releases were left at {site}, whose Site is gone");
            self.handle.report_left_behind(self.observer, &message).await;
            self.warn(message);
        }
        Ok(Progress::Done)
    }

    /// A release that cannot be uninstalled fails a removal, and is only a warning to anything else.
    pub(super) async fn prune(
        &mut self,
        operation: &Operation,
        obsolete: &[Object],
    ) -> Result<Progress> {
        let mut obsolete: Vec<_> = obsolete.iter().collect();
        let phase_id = phase_id(operation);
        obsolete.sort_by_key(|release| std::cmp::Reverse(apply_order(release)));
        for release in obsolete {
            let name = release.object_ref();
            let chart = chart_name(release);
            let adopted = release.annotation(ADOPTED_BY).and_then(|number| number.parse().ok());
            let rollback_revision = last_good(&self.status.history).map(|good| good.revision);
            if operation.failure.is_some() && adopted > rollback_revision {
                let kind = operation.kind;
                self.warn(format!("{chart} was installed before the {kind}, so it stays"));
                self.orphan(release).await?;
                continue;
            }
            if !release.is_deleting() || release.annotation(WRITTEN_BY) != Some(&phase_id) {
                // A suspended HelmRelease would be deleted without an uninstall.
                let patch = json!({"metadata": {"annotations": {WRITTEN_BY: phase_id, REQUESTED_AT: phase_id}}, "spec": {"suspend": null}});
                match self.hub().merge_patch(&name, &patch).await {
                    Err(error) if error.is_not_found() => continue,
                    patched => drop(patched?),
                }
                self.hub().delete(&name).await?;
            } else if attempt(release) == Attempt::Failed {
                match operation.kind {
                    OperationKind::Remove if !self.spec.force => {
                        return Ok(Progress::Failed(failure_message(release)));
                    }
                    OperationKind::Remove => self.orphan(release).await?,
                    _ => {}
                }
                self.warn(format!("a release was left at the site: {}", failure_message(release)));
                continue;
            }
            // It was read before it was watched, so a change in between may have been missed.
            let cached = self.reader.get(&name).await?;
            if cached.is_none_or(|cached| cached.resource_version() != release.resource_version()) {
                self.requeue_at = Some(Instant::now() + Duration::from_millis(100));
            }
            return Ok(Progress::Waiting(format!("removing {chart}")));
        }
        Ok(Progress::Done)
    }

    /// Deletes the HelmRelease, and leaves its release alone.
    async fn orphan(&self, release: &Object) -> Result<()> {
        let name = release.object_ref();
        match self.hub().merge_patch(&name, &json!({"spec": {"suspend": true}})).await {
            Err(error) if !error.is_not_found() => Err(error.into()),
            _ => Ok(self.hub().delete(&name).await?),
        }
    }
}

fn apply_order(release: &Object) -> Option<usize> {
    release.annotation(APPLY_ORDER)?.parse().ok()
}
