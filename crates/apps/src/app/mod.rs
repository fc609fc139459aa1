//! The controller of an App. `lifecycle` chooses each step, and the modules here carry it out.

mod armada_hooks;
mod deliver;
mod finish;
mod idle;
mod nf_deployment;
mod prerequisites;
mod shared_objects;
mod start;
mod uninstall;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farside_api::app::{AppReason, AppSpec, AppStatus, DesiredState, Operation, OperationKind};
use farside_api::app_set::AppliedInputs;
use farside_api::{Kind, Object, ObjectRef, kinds, sha256_hex, transient, with_context};
use farside_cluster::{
    AccessError, Backoff, Cluster, ClusterError, ClusterReader, ObjectHandle, ObjectReader,
    Observer, Reconciler, Requeue, run_controller,
};
use serde_json::json;
use tokio::time::Instant;

pub use self::idle::explain;
use crate::lifecycle::{AppSnapshot, Phase, Step, next_step, operation_state};
use crate::package::Package;
use crate::revision::Revision;
use crate::views::{app_spec, app_status};
use crate::{
    DesiredRelease, FINALIZER, OWNER, PackageStore, StoredPackage, is_transient, sync_finalizer,
};

type Readiness = farside_cluster::Readiness<AppReason>;

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));

pub(crate) async fn run(store: Arc<PackageStore>) {
    let hub = store.hub().clone();
    let new = move || AppReconciler {
        store: store.clone(),
        backoff: BACKOFF,
        cache: PhaseCache::default(),
    };
    run_controller(hub, kinds::APP, new).await;
}

struct AppReconciler {
    store: Arc<PackageStore>,
    backoff: Backoff,
    cache: PhaseCache,
}

/// What one phase of an operation has computed. A restart computes it again.
#[derive(Default)]
struct PhaseCache {
    target: Option<Arc<Target>>,
    /// By HelmRelease, what was deleted ahead of its upgrade, with each one's uid.
    pre_upgrade_deleted: HashMap<String, Vec<(ObjectRef, String)>>,
    /// The minimum resourceVersion of each HelmRelease at which the watch cache can be trusted.
    /// It is set once the server has listed no obsolete HelmRelease.
    min_versions: Option<HashMap<String, Option<u128>>>,
    /// Since when a removal has been unable to reach the site.
    unreachable_since: Option<Instant>,
}

/// The desired state of one phase.
struct Target {
    package: Arc<Package>,
    revision_number: u32,
    revision: Revision,
    releases: Vec<DesiredRelease>,
}

/// The state of one reconcile.
struct AppContext<'a> {
    store: &'a PackageStore,
    observer: &'a Observer,
    reader: ClusterReader<'a>,
    handle: &'a mut ObjectHandle,
    cache: &'a mut PhaseCache,
    /// The App at the start of this reconcile.
    app: Arc<Object>,
    spec: AppSpec,
    status: AppStatus,
    /// When to reconcile again even if nothing changes.
    requeue_at: Option<Instant>,
    /// An operation has finished in this reconcile.
    has_finished: bool,
}

/// How far a phase has come.
enum Progress {
    Done,
    Waiting(String),
    Failed(String),
}

impl Reconciler for AppReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue, ClusterError> {
        if !sync_finalizer(handle, observer).await? {
            return Ok(Requeue::OnChange);
        }
        let app = handle.object().clone();
        let store = &*self.store;

        let mut ctx = AppContext {
            store,
            observer,
            reader: ClusterReader::hub(&store.clusters, observer),
            handle,
            cache: &mut self.cache,
            spec: AppSpec::default(),
            status: app.status().map_err(|error| ClusterError::Invalid(error.to_string()))?,
            app,
            requeue_at: None,
            has_finished: false,
        };
        let readiness = match ctx.run().await {
            Ok(readiness) => {
                self.backoff.reset();
                readiness
            }
            Err(error) if is_transient(&error) => {
                // Time that the site was unreachable does not count against a release.
                ctx.status.releases.iter_mut().for_each(|release| release.since = None);
                ctx.requeue_by(Instant::now() + self.backoff.next_delay());
                Readiness::Progressing(format!("{error:#}"))
            }
            Err(error) => Readiness::Stalled(AppReason::Refused, format!("{error:#}")),
        };
        if ctx.app.is_deleting() && !ctx.may_be_installed() {
            ctx.delete_secrets_except(&[]).await?;
            ctx.handle.set_finalizer(FINALIZER, false).await?;
            return Ok(Requeue::OnChange);
        }
        ctx.write_status(&readiness).await?;
        // Only now has the stored history dropped the old revisions, and nobody waits for this.
        if ctx.has_finished && ctx.status.operation.is_none() {
            // Whatever this misses is pruned after the next operation.
            let _ = ctx.prune_secrets().await;
        }
        Ok(ctx.requeue_at.map_or(Requeue::OnChange, Requeue::At))
    }
}

impl<'a> AppContext<'a> {
    async fn run(&mut self) -> Result<Readiness> {
        self.spec = AppSpec::from_app(&self.app)?;
        if let Some(source) = self.spec.source.as_ref().filter(|_| !self.app.is_deleting()) {
            self.store.ensure_package(self.observer, self.app.namespace(), source).await?;
        }
        self.status.needs.clear();
        loop {
            let running = self.status.operation.clone();
            if running.is_none() {
                if !self.status.settled_state.is_installed()
                    && let Some(readiness) = self.observe_upload().await?
                {
                    return Ok(readiness);
                }
                self.status.state = self.status.settled_state;
            }
            let goal = self.desired_state().await?;
            let digest = self.spec_digest(goal).await?;
            let observed = AppSnapshot {
                running: running.as_ref().map(Phase::from_operation),
                goal,
                has_new_spec: self.status.handled.as_ref() != Some(&digest),
                is_installed: self.status.settled_state.is_installed(),
                aborts: self.spec.abort,
                is_forced: self.spec.force,
                is_deleting: self.app.is_deleting(),
            };
            let started = match next_step(observed) {
                Step::Idle => match self.reconcile_idle(observed).await? {
                    Some(readiness) => return Ok(readiness),
                    None => continue,
                },
                Step::Abort => {
                    self.recover_or_fail("it was aborted".into()).await?;
                    continue;
                }
                Step::Continue => None,
                Step::Deliver => Some(self.start_delivery(digest).await),
                Step::Remove => Some(self.start_removal(digest).await),
            };
            // The running operation continues until a newer spec can take over.
            let operation = match (started, running) {
                (Some(Err(error)), None) => return Err(error),
                (Some(Ok(())), _) | (None, None) => continue,
                (_, Some(operation)) => operation,
            };
            if let Some(readiness) = self.advance(&operation).await? {
                return Ok(readiness);
            }
        }
    }

    /// `None` once the phase is over.
    async fn advance(&mut self, operation: &Operation) -> Result<Option<Readiness>> {
        let progress = match operation.kind {
            OperationKind::Remove => self.uninstall(operation).await,
            _ => self.deliver(operation).await,
        };
        match progress {
            Ok(Progress::Waiting(mut message)) => {
                if let Some(cause) = &operation.failure {
                    let failure =
                        with_context(cause, format_args!("the {} failed", operation.kind));
                    message = format!("{failure}; {message}");
                }
                return Ok(Some(Readiness::Progressing(message)));
            }
            Ok(Progress::Done) => self.finish_succeeded(),
            Ok(Progress::Failed(cause)) => self.recover_or_fail(cause).await?,
            Err(error) if is_transient(&error) => return Err(error),
            Err(error) => self.recover_or_fail(format!("{error:#}")).await?,
        }
        Ok(None)
    }

    fn may_be_installed(&self) -> bool {
        self.status.settled_state.is_installed() || self.status.operation.is_some()
    }

    async fn desired_state(&self) -> Result<DesiredState> {
        if let Some(goal) = self.spec.state {
            return Ok(goal);
        }
        if self.may_be_installed() {
            return Ok(DesiredState::Applied);
        }
        let rules = self.package(&self.spec.package).await?.contents.rules;
        let is_desired = rules.desired_state == Some(DesiredState::Applied);
        let depends_on_it = |other: &Arc<Object>| {
            app_status(other).needs.iter().any(|name| name == self.app.name())
        };
        let should_apply = is_desired || self.sibling_apps().await?.iter().any(depends_on_it);
        Ok(if should_apply { DesiredState::Applied } else { DesiredState::Uploaded })
    }

    /// A digest of every part of the spec whose change starts an operation.
    async fn spec_digest(&self, goal: DesiredState) -> Result<String> {
        let spec = &self.spec;
        let fields = if goal == DesiredState::Uploaded || self.app.is_deleting() {
            json!([spec.attempt, spec.force, self.app.is_deleting()])
        } else {
            let name = spec.overrides_from.as_deref().unwrap_or_default();
            // Its resourceVersion is used, since a digest of a Secret would let a guess be checked.
            let copy =
                AppliedInputs::from_app(&self.app).and_then(|applied| applied.current.secret);
            let secret = match copy {
                Some(copy) => copy.version,
                None => {
                    let secret = self.reader.get(&self.local_ref(kinds::SECRET, name)).await?;
                    secret.and_then(|secret| secret.metadata.resource_version.clone())
                }
            };
            json!([
                spec.attempt,
                spec.package,
                spec.overrides,
                secret,
                spec.restore,
                spec.pod_security,
                spec.pull_secret,
                spec.timeout
            ])
        };
        Ok(sha256_hex(fields.to_string().as_bytes())[..16].into())
    }

    async fn write_status(&mut self, readiness: &Readiness) -> Result<(), ClusterError> {
        if let Some(operation) = &self.status.operation {
            self.status.state = operation_state(operation.kind, operation.failure.is_some());
        }
        self.status.observed_generation = self.app.generation();
        readiness.write(&mut self.status.conditions, self.app.generation());
        self.status.root_cause = idle::innermost_error(&self.app, &self.spec, &self.status);
        self.handle.write_status(&self.status).await
    }

    async fn restart_phase(&mut self, message: String) -> Result<()> {
        *self.cache = PhaseCache::default();
        self.status.releases.clear();
        let written = self.write_status(&Readiness::Progressing(message)).await;
        Ok(written.map_err(|error| transient!("cannot store its status: {error}"))?)
    }

    /// How `status.restored` names what the spec asks to have restored.
    fn restore_key(&self) -> Option<String> {
        self.spec.restore.map(|revision| format!("{revision}/{}", self.spec.attempt))
    }

    fn hub(&self) -> &'a Arc<Cluster> {
        self.store.hub()
    }

    async fn connect(&self) -> Result<ClusterReader<'a>, AccessError> {
        self.reader.target(self.app.namespace(), &self.spec.access()).await
    }

    async fn site(&self) -> Result<ClusterReader<'a>> {
        match self.connect().await {
            Err(AccessError::NoSecret(secret)) => {
                Err(transient!("waiting for {secret}; create the Site that spec.site names").into())
            }
            site => Ok(site?),
        }
    }

    async fn package(&self, name: &str) -> Result<StoredPackage> {
        self.store.find(self.observer, self.app.namespace(), name).await
    }

    /// The other Apps of this site.
    async fn sibling_apps(&self) -> Result<Vec<Arc<Object>>> {
        let mut apps = self.reader.list(&kinds::APP, self.app.namespace(), "").await?;
        apps.retain(|app| app.name() != self.app.name() && app_spec(app).site == self.spec.site);
        Ok(apps)
    }

    /// From the server, as a watch may not show yet what the last reconcile wrote.
    async fn list_owned(&self, kind: &Kind) -> Result<Vec<Object>, ClusterError> {
        let selector = format!("{OWNER}={}", self.app.name());
        match self.hub().list(kind, self.app.namespace(), &selector).await {
            Err(ClusterError::UnknownKind(_)) => Ok(Vec::new()),
            found => found,
        }
    }

    /// An object in the App's namespace.
    fn local_ref(&self, kind: Kind, name: &str) -> ObjectRef {
        ObjectRef::new(kind, self.app.namespace(), name)
    }

    fn requeue_by(&mut self, deadline: Instant) {
        self.requeue_at = self.requeue_at.into_iter().chain([deadline]).min();
    }

    fn warn(&mut self, warning: String) {
        if !self.status.warnings.contains(&warning) {
            self.status.warnings.push(warning);
        }
    }
}

/// Identifies one phase of one operation.
fn phase_id(operation: &Operation) -> String {
    format!("{}-{:?}", operation.revision, Phase::from_operation(operation)).to_lowercase()
}
