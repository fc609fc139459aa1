//! The controller of an AppSet. It stores the revisions, starts a Rollout for each new one, and gives
//! each site the App of the revision that it has been assigned. A change to the inputs of its
//! placeholders gets a Rollout too.

mod apps;
mod plan;
mod removal;
mod revisions;
mod secrets;
mod write;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farside_api::app_set::{AppSetReason, AppSetSpec, AppSetStatus, Renderer, Revision};
use farside_api::rollout::{DecodedRollout, Phase};
use farside_api::{
    ConditionStatus, Kind, Object, ObjectRef, abbreviated_list, command_in, kinds, with_context,
};
use farside_cluster::{
    Backoff, ClusterError, ObjectHandle, Observer, Reconciler, Requeue, run_controller,
};
use tokio::time::Instant;

use self::write::AppWrite;
use crate::views::app_spec;
use crate::{FINALIZER, PackageStore, is_transient, sync_finalizer};

type Readiness = farside_cluster::Readiness<AppSetReason>;

/// In a large fleet something changes all the time, and each reconcile reads all of it.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const NAMES_SHOWN: usize = 10;
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(60));

pub(crate) async fn run(store: Arc<PackageStore>) {
    let hub = store.hub().clone();
    let new = move || AppSetReconciler {
        store: store.clone(),
        cache: AppSetCache::default(),
        backoff: BACKOFF,
    };
    run_controller(hub, kinds::APP_SET, new).await;
}

struct AppSetReconciler {
    store: Arc<PackageStore>,
    cache: AppSetCache,
    backoff: Backoff,
}

#[derive(Default)]
struct AppSetCache {
    /// By revision.
    renderers: HashMap<String, Arc<Renderer>>,
    /// By site.
    synced: HashMap<String, SyncedVersions>,
    /// No App has been written since unused copies of Secrets were last deleted.
    has_pruned: bool,
}

/// The versions at which a site and its App were last found to be in sync.
#[derive(PartialEq)]
struct SyncedVersions {
    site_version: Option<u128>,
    app_uid: String,
    app_generation: i64,
    /// The Secret of `overridesFrom`, and its version.
    secret: Option<(String, Option<u128>)>,
}

/// The writes that one reconcile plans.
#[derive(Default)]
struct PlannedChanges<'a> {
    writes: Vec<AppWrite<'a>>,
    /// The Secrets that those need copies of, by name.
    secrets: BTreeMap<String, Arc<Object>>,
    /// What has changed at the sites that no Rollout carries yet.
    causes: BTreeSet<String>,
    deletions: Vec<&'a Arc<Object>>,
    blocked: Vec<String>,
}

/// The state of one reconcile.
struct AppSetContext<'a> {
    store: &'a PackageStore,
    observer: &'a Observer,
    cache: &'a mut AppSetCache,
    set: Arc<Object>,
    spec: AppSetSpec,
    status: AppSetStatus,
    /// The Rollouts of its revisions, oldest first.
    rollouts: Vec<DecodedRollout>,
    /// The Rollouts of changes to its sites' values.
    value_rollouts: Vec<DecodedRollout>,
    /// The Secrets that have been read, by name.
    secrets: HashMap<String, Option<Arc<Object>>>,
    /// How many sites have a change that they have not been given.
    waiting: usize,
    /// The Rollouts that hold such a change, or whose last outcome at a site is a failure.
    blocking_rollouts: BTreeSet<String>,
    /// The Apps whose Ready is False.
    failing: Vec<Arc<Object>>,
}

impl Reconciler for AppSetReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue, ClusterError> {
        if !sync_finalizer(handle, observer).await? {
            return Ok(Requeue::OnChange);
        }
        let set = handle.object().clone();
        let mut ctx = AppSetContext {
            store: &self.store,
            observer,
            cache: &mut self.cache,
            spec: set.spec().map_err(|error| ClusterError::Invalid(error.to_string()))?,
            status: set.status().unwrap_or_default(),
            set,
            rollouts: Vec::new(),
            value_rollouts: Vec::new(),
            secrets: HashMap::new(),
            waiting: 0,
            blocking_rollouts: BTreeSet::new(),
            failing: Vec::new(),
        };
        let mut requeue = Requeue::OnChange;
        let readiness = match ctx.run().await {
            Ok(None) => {
                handle.set_finalizer(FINALIZER, false).await?;
                return Ok(requeue);
            }
            Ok(Some(readiness)) => {
                self.backoff.reset();
                readiness
            }
            Err(error) => {
                requeue = Requeue::At(Instant::now() + self.backoff.next_delay());
                match is_transient(&error) {
                    true => Readiness::Progressing(format!("{error:#}")),
                    false => Readiness::Stalled(AppSetReason::Invalid, format!("{error:#}")),
                }
            }
        };
        ctx.status.observed_generation = ctx.set.generation();
        readiness.write(&mut ctx.status.conditions, ctx.set.generation());
        handle.write_status(&ctx.status).await?;
        tokio::time::sleep(MIN_INTERVAL).await;
        Ok(requeue)
    }
}

fn site_name(app: &Object) -> String {
    app_spec(app).site.unwrap_or_default()
}

fn ready_status(app: &Object) -> Option<ConditionStatus> {
    Some(app.ready_condition()?.status)
}

impl AppSetContext<'_> {
    /// `None` once a deleted AppSet has no App left.
    async fn run(&mut self) -> Result<Option<Readiness>> {
        let hub = self.store.hub();
        let all = self.observer.list(hub, &kinds::ROLLOUT, self.set.namespace(), "").await?;
        let is_owned = |rollout: &&Arc<Object>| {
            rollout.is_owned_by(&self.set) || rollout.metadata.owner_references.is_none()
        };
        let mut owned = DecodedRollout::all(all.iter().filter(is_owned).map(AsRef::as_ref));
        owned.retain(|rollout| rollout.spec.app_set.as_deref() == Some(self.set.name()));
        (self.value_rollouts, self.rollouts) =
            owned.into_iter().partition(|rollout| rollout.spec.changes.is_some());
        self.status.revision = Some(Revision::current_name(&self.set));
        // A spec that cannot be rolled out leaves the sites with what they have.
        let published = if self.set.is_deleting() { Ok(()) } else { self.publish_revision().await };
        let apps = self.reconcile_apps().await?;
        let newest = self.rollouts.last().into_iter().chain(self.value_rollouts.last());
        self.status.rollout =
            newest.max_by_key(|rollout| rollout.age()).map(|rollout| rollout.name.clone());
        if self.set.is_deleting() && apps.is_empty() {
            return Ok(None);
        }
        self.prune_history(&apps).await?;
        published.or_else(|error| self.status.removal.as_ref().map(drop).ok_or(error))?;
        Ok(Some(self.readiness(apps.len())))
    }

    /// An object in the AppSet's namespace.
    fn local_ref(&self, kind: Kind, name: &str) -> ObjectRef {
        ObjectRef::new(kind, self.set.namespace(), name)
    }

    /// Newest first.
    fn live_value_rollouts(&self) -> impl Iterator<Item = &DecodedRollout> {
        self.value_rollouts.iter().rev().filter(|rollout| !rollout.is_superseded())
    }

    async fn publish_revision(&mut self) -> Result<()> {
        let renderer = Renderer::new(Revision::from_spec(&self.spec))?;
        self.store_revision().await?;
        if let Some(source) = &self.spec.template.source {
            self.store.ensure_package(self.observer, self.set.namespace(), source).await?;
        }
        if self.spec.manual || self.status.started == self.status.revision {
            return Ok(());
        }
        self.store.find(self.observer, self.set.namespace(), &renderer.package()).await?;
        self.start_rollout().await
    }

    fn readiness(&self, apps: usize) -> Readiness {
        let status = &self.status;
        let name = self.set.name();

        let start = command_in(self.set.namespace(), format_args!("rollout start appset/{name}"));
        if let Some(removal) = &status.removal {
            let sites = abbreviated_list(&removal.sites, removal.count as usize);
            let arguments = format!("appset confirm {name} --sites {}", removal.count);
            let confirm = command_in(self.set.namespace(), arguments);
            let message =
                format!("this would remove it from {sites}; undo the change, or run `{confirm}`");
            return Readiness::Stalled(AppSetReason::ConfirmationNeeded, message);
        }
        if self.set.is_deleting() {
            return Readiness::Progressing(format!("waiting for {apps} Apps to be removed"));
        }
        let newest = self.rollouts.last();
        let Some(rollout) = newest.filter(|rollout| rollout.spec.revision == status.revision)
        else {
            return Readiness::Progressing(format!("the change waits for `{start}`"));
        };
        let describe = |rollout: &DecodedRollout| {
            with_context(rollout.message(), format_args!("Rollout {}", rollout.name))
        };
        let live = || self.live_value_rollouts();
        let blocking = live()
            .find(|rollout| rollout.is_stopped() && self.blocking_rollouts.contains(&rollout.name));
        if let Some(stopped) = blocking.or(Some(rollout).filter(|rollout| rollout.is_stopped())) {
            return Readiness::Stalled(AppSetReason::RolloutStopped, describe(stopped));
        }
        let active = || [rollout].into_iter().chain(live()).filter(|rollout| !rollout.is_stopped());
        if let Some(running) =
            active().find(|rollout| rollout.status.phase != Some(Phase::Completed))
        {
            return Readiness::Progressing(describe(running));
        }
        if let Some(first) = status.blockages.first() {
            let message =
                format!("{} of {} sites are blocked; {first}", status.blocked, status.sites);
            return Readiness::NotReady(AppSetReason::SitesBlocked, message);
        }
        if let Some(failed) = active().find(|rollout| rollout.status.counts.failed > 0) {
            return Readiness::NotReady(AppSetReason::SitesFailed, describe(failed));
        }
        if let Some(app) = self.failing.first() {
            let cause = app.ready_condition().map(|ready| ready.message).unwrap_or_default();
            let sites = format!("{} of {} sites", self.failing.len(), status.sites);
            let message =
                with_context(&cause, format_args!("it fails at {sites}; App {}", app.name()));
            return Readiness::NotReady(AppSetReason::SitesFailed, message);
        }
        let waiting = self.waiting;
        match live().find(|rollout| self.blocking_rollouts.contains(&rollout.name)) {
            Some(holder) => Readiness::Progressing(describe(holder)),
            None if waiting > 0 && self.spec.manual => {
                Readiness::Progressing(format!("new values for {waiting} sites wait for `{start}`"))
            }
            None if waiting == 0 && status.current == status.sites => {
                Readiness::Ready(AppSetReason::RolledOut, describe(rollout))
            }
            None => Readiness::Progressing(describe(rollout)),
        }
    }
}
