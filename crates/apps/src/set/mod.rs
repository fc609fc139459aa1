//! The controller of an AppSet. It keeps the revisions, starts a Rollout for each new one, and gives
//! each site the App of the revision that it has been assigned. A change to what an App is filled in
//! with gets a Rollout too.

mod apps;
mod plan;
mod revisions;
mod secrets;
mod write;

use std::collections::BTreeSet;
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
    /// By site.
    agreed: HashMap<String, apps::Agreed>,
    /// No App has been written since unused copies of Secrets were last deleted.
    has_swept: bool,
}

struct Pass<'a> {
    library: &'a Library,
    observer: &'a Observer,
    memory: &'a mut Memory,
    set: Arc<Object>,
    spec: AppSetSpec,
    status: AppSetStatus,
    /// Those of its revisions, oldest first.
    rollouts: Vec<Known>,
    /// Those of its sites' values.
    value_rollouts: Vec<Known>,
    /// The Secrets that have been read, by name.
    secrets: HashMap<String, Option<Arc<Object>>>,
    /// How many sites have a change that they have not been given.
    waiting: usize,
    /// The Rollouts that hold such a change, or whose last word at a site is a failure.
    holders: BTreeSet<String>,
    /// The Apps whose Ready is False.
    failing: Vec<Arc<Object>>,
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
        let mut pass = Pass {
            library,
            observer,
            memory,
            set,
            spec,
            status,
            rollouts: Vec::new(),
            value_rollouts: Vec::new(),
            secrets: HashMap::new(),
            waiting: 0,
            holders: BTreeSet::new(),
            failing: Vec::new(),
        };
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
        let mut own = Known::all(all.iter().filter(is_own).map(AsRef::as_ref));
        own.retain(|rollout| rollout.spec.app_set.as_deref() == Some(self.set.name()));
        (self.value_rollouts, self.rollouts) =
            own.into_iter().partition(|rollout| rollout.spec.changes.is_some());
        self.status.revision = Some(Revision::name_in(&self.set));
        // A spec that cannot be rolled out leaves the sites with what they have.
        let announced = if self.set.is_deleting() { Ok(()) } else { self.announce().await };
        let apps = self.keep_apps().await?;
        let newest = self.rollouts.last().into_iter().chain(self.value_rollouts.last());
        self.status.rollout =
            newest.max_by_key(|rollout| rollout.age()).map(|rollout| rollout.name.clone());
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
        let said = |rollout: &Known| format!("Rollout {}: {}", rollout.name, rollout.message());
        let live = || self.value_rollouts.iter().rev().filter(|rollout| !rollout.is_superseded());
        let held =
            live().find(|rollout| rollout.is_stopped() && self.holders.contains(&rollout.name));
        if let Some(stopped) = held.or(Some(rollout).filter(|rollout| rollout.is_stopped())) {
            return Report::Stalled("RolloutStopped", said(stopped));
        }
        let mut all = [rollout].into_iter().chain(live());
        if let Some(moving) = all
            .find(|rollout| !rollout.is_stopped() && rollout.status.phase != Some(Phase::Completed))
        {
            return Report::Working(said(moving));
        }
        if let Some(first) = status.blockages.first() {
            return Report::Unhealthy(
                "SitesBlocked",
                format!("{} of {} sites are blocked; {first}", status.blocked, status.sites),
            );
        }
        if let Some(failed) = [rollout]
            .into_iter()
            .chain(live())
            .find(|rollout| rollout.status.counts.failed > 0 && !rollout.is_stopped())
        {
            return Report::Unhealthy("SitesFailed", said(failed));
        }
        if let Some(app) = self.failing.first() {
            let cause =
                app.conditions().get(READY).map(|ready| ready.message.clone()).unwrap_or_default();
            return Report::Unhealthy(
                "SitesFailed",
                format!(
                    "it fails at {} of {} sites; {}: {cause}",
                    self.failing.len(),
                    status.sites,
                    app.name()
                ),
            );
        }
        match live().find(|rollout| self.holders.contains(&rollout.name)) {
            Some(holder) => Report::Working(said(holder)),
            None if self.waiting > 0 && self.spec.manual => Report::Working(format!(
                "new values for {} sites wait for `farside rollout start appset/{name}`",
                self.waiting
            )),
            None if self.waiting == 0 && status.current == status.sites => {
                Report::Ready("RolledOut", said(rollout))
            }
            None => Report::Working(said(rollout)),
        }
    }
}
