//! Taking releases away, one at a time, in the reverse of their order.

use std::time::Duration;

use anyhow::{Result, bail};
use farside_api::GoDuration;
use farside_api::app::{Operation, OperationKind, ReleaseProgress, ReleaseStage};
use farside_api::flux::REQUESTED_AT;
use farside_api::{Object, READY, kinds};
use farside_cluster::{AccessError, Objects};
use farside_diagnose::{Attempt, attempt};
use serde_json::json;
use tokio::time::Instant;

use super::deliver::{ADOPTED_BY, WRITTEN_BY};
use super::{Pass, Progress, stamp};
use crate::Wait;
use crate::helm_releases::{NAME, PLACE};
use crate::lifecycle::last_good;

/// A tunnel that drops, or a hub that restarts, must not make a forced removal give a site up.
const PATIENCE: GoDuration = GoDuration(Duration::from_secs(120));

fn chart_of(release: &Object) -> &str {
    release.annotation(NAME).unwrap_or(release.name())
}

fn cause_of(release: &Object) -> String {
    format!(
        "{}: {}",
        chart_of(release),
        release.conditions().get(READY).map_or("", |ready| &ready.message)
    )
}

impl Pass<'_> {
    pub(super) async fn remove(&mut self, operation: &Operation) -> Result<Progress> {
        let mut releases = self.owned(&kinds::HELM_RELEASE).await?;

        releases.sort_by_key(place);
        let site = match self.live.target(self.app.namespace(), &self.spec.access()).await {
            // With the way to its site gone, there is nothing to uninstall from.
            Err(AccessError::NoSecret(_)) => None,
            Err(error) if self.spec.force => {
                let due = *self.memory.cut_off_since.get_or_insert_with(Instant::now) + PATIENCE.0;
                if Instant::now() < due {
                    self.due = Some(due);
                    bail!(Wait(format!(
                        "{error}; after {PATIENCE} of that, its releases are left there"
                    )));
                }
                for release in &releases {
                    self.abandon(release).await?;
                }
                self.function().remove().await?;
                self.warn(format!("its releases were left at the site: {error}"));
                self.status.releases.clear();
                return Ok(Progress::Done);
            }
            site => Some(site?),
        };
        self.memory.cut_off_since = None;
        let progress = self.prune(operation, &releases).await?;
        let entry = |release: &Object| ReleaseProgress {
            name: chart_of(release).into(),
            helm_release: release.name().into(),
            state: if release.is_deleting() {
                ReleaseStage::Removing
            } else {
                ReleaseStage::Applied
            },
            message: None,
            since: None,
        };
        self.status.releases =
            releases.iter().filter(|_| !matches!(progress, Progress::Done)).map(entry).collect();
        if matches!(progress, Progress::Done) {
            self.function().remove().await?;
            match site {
                Some(site) => self.withdraw(&site, None).await?,
                None => {
                    let site = self.spec.site.as_deref().unwrap_or_default();
                    let message = format!("its releases were left at {site}, whose Site is gone");
                    self.subject.report_left_behind(self.observer, &message).await;
                    self.warn(message);
                }
            }
        }
        Ok(progress)
    }

    /// A release that cannot be uninstalled fails a removal, and is only a warning to anything else.
    pub(super) async fn prune(
        &mut self,
        operation: &Operation,
        doomed: &[Object],
    ) -> Result<Progress> {
        let (mut doomed, stamp): (Vec<_>, _) = (doomed.iter().collect(), stamp(operation));
        doomed.sort_by_key(|release| std::cmp::Reverse(place(release)));
        for release in doomed {
            let name = release.reference();
            let adopted =
                release.annotation(ADOPTED_BY).and_then(|revision| revision.parse::<u32>().ok());
            if operation.failure.is_some()
                && adopted > last_good(&self.status.history).map(|good| good.revision)
            {
                self.warn(format!(
                    "{} was installed before the {}, so it stays",
                    chart_of(release),
                    operation.kind
                ));
                self.abandon(release).await?;
                continue;
            }
            if !release.is_deleting() || release.annotation(WRITTEN_BY) != Some(&stamp) {
                // A suspended one would be let go with its release still there.
                let patch = json!({"metadata": {"annotations": {WRITTEN_BY: stamp, REQUESTED_AT: stamp}}, "spec": {"suspend": null}});
                match self.hub().merge(&name, &patch).await {
                    Err(error) if error.is_not_found() => continue,
                    patched => drop(patched?),
                }
                self.hub().delete(&name).await?;
            } else if attempt(release) == Attempt::Failed {
                match operation.kind {
                    OperationKind::Remove if !self.spec.force => {
                        return Ok(Progress::Failed(cause_of(release)));
                    }
                    OperationKind::Remove => self.abandon(release).await?,
                    _ => {}
                }
                self.warn(format!("a release was left at the site: {}", cause_of(release)));
                continue;
            }
            // It was read before it was followed, so a change may have fallen between the two.
            let watched = self.live.get(&name).await?;
            if watched.is_none_or(|watched| {
                watched.metadata.resource_version != release.metadata.resource_version
            }) {
                self.due = Some(Instant::now() + Duration::from_millis(100));
            }
            return Ok(Progress::Waiting(format!("removing {}", chart_of(release))));
        }
        Ok(Progress::Done)
    }

    /// Deletes the HelmRelease, and leaves its release alone.
    async fn abandon(&self, release: &Object) -> Result<()> {
        match self.hub().merge(&release.reference(), &json!({"spec": {"suspend": true}})).await {
            Err(error) if !error.is_not_found() => Err(error.into()),
            _ => Ok(self.hub().delete(&release.reference()).await?),
        }
    }
}

fn place(release: &Object) -> Option<usize> {
    release.annotation(PLACE)?.parse().ok()
}
