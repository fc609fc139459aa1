//! The controller of an AppSet. It keeps the revisions, starts a Rollout for each new one, and gives
//! each site the App of the revision that it has been assigned.

mod apps;
mod revisions;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use farside_api::app_set::{AppSetSpec, AppSetStatus, Renderer, Revision};
use farside_api::rollout::{Known, Phase};
use farside_api::{Object, READY, kinds, some_of};
use farside_cluster::{
    Backoff, ClusterError, Next, Observer, Reconciler, Report, Subject, run_controller,
};
use tokio::time::Instant;

use crate::{FINALIZER, Library, is_passing};

/// In a large fleet something changes all the time, and each pass reads all of it.
const BETWEEN_PASSES: Duration = Duration::from_millis(100);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(60));

pub(crate) async fn keep(library: Arc<Library>) {
    let hub = library.hub().clone();
    let new =
        move || Keeper { library: library.clone(), memory: Memory::default(), retries: RETRIES };
    run_controller(hub, kinds::APP_SET, new).await;
}

struct Keeper {
    library: Arc<Library>,
    memory: Memory,
    retries: Backoff,
}

#[derive(Default)]
struct Memory {
    /// By revision.
    renderers: HashMap<String, Arc<Renderer>>,
    /// By site, the versions of the Site and of the App's spec that were last found to agree.
    agreed: HashMap<String, apps::Versions>,
}

struct Pass<'a> {
    library: &'a Library,
    observer: &'a Observer,
    memory: &'a mut Memory,
    set: Arc<Object>,
    spec: AppSetSpec,
    status: AppSetStatus,
    /// Its own, oldest first.
    rollouts: Vec<Known>,
}

impl Reconciler for Keeper {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        if !subject.object().is_deleting() {
            subject.set_finalizer(FINALIZER, true).await?;
        } else if subject.is_namespace_deleted(observer).await? {
            // Nothing is uninstalled then, so there is nothing to confirm.
            subject.set_finalizer(FINALIZER, false).await?;
            return Ok(Next::OnChange);
        } else if !subject.has_finalizer(FINALIZER) {
            return Ok(Next::OnChange);
        }
        let set = subject.object().clone();
        let spec = set.spec().map_err(|error| ClusterError::Invalid(error.to_string()))?;
        let status = set.status().unwrap_or_default();
        let (library, memory) = (&*self.library, &mut self.memory);
        let mut pass = Pass { library, observer, memory, set, spec, status, rollouts: Vec::new() };
        let mut next = Next::OnChange;
        let report = match pass.run().await {
            Ok(None) => {
                subject.set_finalizer(FINALIZER, false).await?;
                return Ok(next);
            }
            Ok(Some(report)) => {
                self.retries.reset();
                report
            }
            Err(error) => {
                next = Next::At(Instant::now() + self.retries.step());
                trouble(&error)
            }
        };
        pass.status.observed_generation = pass.set.generation();
        report.write(&mut pass.status.conditions, pass.set.generation());
        subject.write_status(&pass.status).await?;
        tokio::time::sleep(BETWEEN_PASSES).await;
        Ok(next)
    }
}

fn trouble(error: &anyhow::Error) -> Report {
    let message = format!("{error:#}");
    if is_passing(error) { Report::Working(message) } else { Report::Stalled("Invalid", message) }
}

impl Pass<'_> {
    /// `None` once a deleted AppSet has no App left.
    async fn run(&mut self) -> Result<Option<Report>> {
        let all = self
            .observer
            .list(self.library.hub(), &kinds::ROLLOUT, self.set.namespace(), "")
            .await?;
        let is_own = |rollout: &&Arc<Object>| {
            rollout.is_owned_by(&self.set) || rollout.metadata.owner_references.is_none()
        };
        self.rollouts = Known::all(all.iter().filter(is_own).map(AsRef::as_ref));
        self.rollouts.retain(|rollout| rollout.spec.app_set.as_deref() == Some(self.set.name()));
        self.status.revision = Some(Revision::name_in(&self.set));
        // A spec that cannot be rolled out leaves the sites with what they have.
        let announced = if self.set.is_deleting() { Ok(()) } else { self.announce().await };
        let apps = self.keep_apps().await?;
        self.status.rollout = self.rollouts.last().map(|rollout| rollout.name.clone());
        if self.set.is_deleting() && apps.is_empty() {
            return Ok(None);
        }
        self.forget_old(&apps).await?;
        announced.or_else(|error| self.status.removal.as_ref().map(drop).ok_or(error))?;
        Ok(Some(self.report(apps.len())))
    }

    async fn announce(&mut self) -> Result<()> {
        let renderer = Renderer::new(Revision::of(&self.spec)).map_err(|why| anyhow!(why))?;
        self.store_revision().await?;
        if let Some(source) = &self.spec.template.source {
            self.library.order(self.observer, self.set.namespace(), source).await?;
        }
        if self.spec.manual || self.status.started == self.status.revision {
            return Ok(());
        }
        self.library.find(self.observer, self.set.namespace(), &renderer.package()).await?;
        self.start_rollout().await
    }

    fn report(&self, apps: usize) -> Report {
        let (status, name) = (&self.status, self.set.name());
        if let Some(removal) = &status.removal {
            let sites = some_of(&removal.sites, removal.count as usize);
            let message = format!(
                "this would remove it from {sites}; undo the change, or run `farside appset confirm {name}`"
            );
            return Report::Stalled("ConfirmationNeeded", message);
        }
        if self.set.is_deleting() {
            return Report::Working(format!("waiting for {apps} Apps to be removed"));
        }
        let Some(rollout) =
            self.rollouts.last().filter(|rollout| rollout.spec.revision == status.revision)
        else {
            return Report::Working(format!(
                "the change waits for `farside rollout start appset/{name}`"
            ));
        };
        let said =
            rollout.status.conditions.get(READY).map_or("it is starting", |ready| &ready.message);
        let message = format!("Rollout {}: {said}", rollout.name);
        match (rollout.status.phase, status.blockages.first()) {
            (Some(Phase::Stopped | Phase::Aborted | Phase::Undone), _) => {
                Report::Stalled("RolloutStopped", message)
            }
            (Some(Phase::Completed), Some(first)) => Report::Unhealthy(
                "SitesBlocked",
                format!("{} of {} sites are blocked; {first}", status.blocked, status.sites),
            ),
            (Some(Phase::Completed), _) if rollout.status.counts.failed > 0 => {
                Report::Unhealthy("SitesFailed", message)
            }
            (Some(Phase::Completed), _) if status.current == status.sites => {
                Report::Ready("RolledOut", message)
            }
            _ => Report::Working(message),
        }
    }
}
