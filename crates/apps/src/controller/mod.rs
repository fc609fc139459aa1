//! The controller of an App. `lifecycle` chooses each step, and the modules here take it.

mod begin;
mod deliver;
mod end;
mod function;
mod handover;
mod hooks;
mod prepare;
mod remove;
mod rest;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farside_api::app::{AppSpec, AppStatus, Goal, Operation, OperationKind};
use farside_api::app_set::AppliedInputs;
use farside_api::{Object, ObjectRef, kinds, sha256_hex};
use farside_cluster::{
    AccessError, Backoff, Cluster, ClusterError, Live, Next, Objects, Observer, Reconciler,
    Subject, run_controller,
};
use serde_json::json;
use tokio::time::Instant;

use self::deliver::Target;
pub use self::rest::explain;
use crate::lifecycle::{Phase, Situation, Step, next, shown};
use crate::{FINALIZER, Library, OWNER, Report, Shelved, Wait, is_passing};

/// The reason of a spec that was not acted on at all.
pub const REFUSED: &str = "Refused";
const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));

pub(crate) async fn keep(library: Arc<Library>) {
    let hub = library.hub().clone();
    run_controller(hub, kinds::APP, move || Keeper {
        library: library.clone(),
        retries: RETRIES,
        memory: Memory::default(),
    })
    .await;
}

struct Keeper {
    library: Arc<Library>,
    retries: Backoff,
    memory: Memory,
}

/// What one phase of an operation has worked out. A restart works it out again.
#[derive(Default)]
struct Memory {
    target: Option<Arc<Target>>,
    /// By HelmRelease, what was deleted ahead of its upgrade, with each one's uid.
    cleared: HashMap<String, Vec<(ObjectRef, String)>>,
    /// Once the server has listed no HelmRelease that must go: the least version of each that a
    /// watch must show to be believed.
    versions: Option<HashMap<String, Option<u128>>>,
    /// Since when a removal has been unable to reach the site.
    cut_off_since: Option<Instant>,
}

struct Pass<'a> {
    library: &'a Library,
    observer: &'a Observer,
    live: Live<'a>,
    subject: &'a mut Subject,
    memory: &'a mut Memory,
    /// The App as the pass found it.
    app: Arc<Object>,
    spec: AppSpec,
    status: AppStatus,
    /// When to look again though nothing has changed.
    due: Option<Instant>,
    /// An operation has ended in this pass.
    has_settled: bool,
}

/// How far a phase has come.
enum Progress {
    Done,
    Waiting(String),
    Failed(String),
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
            // Its HelmReleases go with the namespace too, and each says what it leaves.
            subject.set_finalizer(FINALIZER, false).await?;
            return Ok(Next::OnChange);
        } else if !subject.has_finalizer(FINALIZER) {
            return Ok(Next::OnChange);
        }
        let (app, library) = (subject.object().clone(), &*self.library);
        let unreadable = |error: farside_api::DecodeError| ClusterError::Invalid(error.to_string());
        let status = app.status().map_err(unreadable)?;
        let (live, memory) = (Live::hub(&library.clusters, observer), &mut self.memory);
        let mut pass = Pass {
            library,
            observer,
            live,
            subject,
            memory,
            spec: AppSpec::default(),
            status,
            app,
            due: None,
            has_settled: false,
        };
        let report = match pass.run().await {
            Ok(report) => {
                self.retries.reset();
                report
            }
            Err(error) if is_passing(&error) => {
                // Time that the site was out of sight does not count against a release.
                pass.status.releases.iter_mut().for_each(|release| release.since = None);
                pass.due = pass.due.into_iter().chain([Instant::now() + self.retries.step()]).min();
                Report::Working(format!("{error:#}"))
            }
            Err(error) => Report::Stalled(REFUSED, format!("{error:#}")),
        };
        if pass.app.is_deleting()
            && !pass.status.settled_state.is_installed()
            && pass.status.operation.is_none()
        {
            pass.tidy(true).await?;
            pass.subject.set_finalizer(FINALIZER, false).await?;
            return Ok(Next::OnChange);
        }
        pass.save(&report).await?;
        // Only now does the stored history do without those revisions, and nobody waits for this.
        if pass.has_settled && pass.status.operation.is_none() {
            // What this leaves goes after the next operation.
            let _ = pass.tidy(false).await;
        }
        Ok(pass.due.map_or(Next::OnChange, Next::At))
    }
}

impl<'a> Pass<'a> {
    async fn run(&mut self) -> Result<Report> {
        self.spec = AppSpec::of(&self.app)?;
        if let Some(source) = self.spec.source.as_ref().filter(|_| !self.app.is_deleting()) {
            self.library.order(self.observer, self.app.namespace(), source).await?;
        }
        self.status.needs.clear();
        loop {
            let running = self.status.operation.clone();
            if running.is_none() {
                if !self.status.settled_state.is_installed()
                    && let Some(report) = self.follow_upload().await?
                {
                    return Ok(report);
                }
                self.status.state = self.status.settled_state;
            }
            let goal = self.goal().await?;
            let request = self.request(goal).await?;
            let situation = Situation {
                running: running.as_ref().map(Phase::of),
                goal,
                is_new: self.status.handled.as_ref() != Some(&request),
                is_installed: self.status.settled_state.is_installed(),
                aborts: self.spec.abort,
                is_forced: self.spec.force,
                is_deleting: self.app.is_deleting(),
            };
            let begun = match next(situation) {
                Step::Rest => match self.rest(situation).await? {
                    Some(report) => return Ok(report),
                    None => continue,
                },
                Step::Abort => {
                    self.fail("it was aborted".into()).await?;
                    continue;
                }
                Step::Continue => None,
                Step::Deliver => Some(self.begin_delivery(request).await),
                Step::Remove => Some(self.begin_removal(request).await),
            };
            // What is under way goes on until a newer spec can take over.
            let operation = match (begun, running) {
                (Some(Err(error)), None) => return Err(error),
                (Some(Ok(())), _) | (None, None) => continue,
                (_, Some(operation)) => operation,
            };
            if let Some(report) = self.advance(&operation).await? {
                return Ok(report);
            }
        }
    }

    /// `None` once the phase is over.
    async fn advance(&mut self, operation: &Operation) -> Result<Option<Report>> {
        let progress = match operation.kind {
            OperationKind::Remove => self.remove(operation).await,
            _ => self.deliver(operation).await,
        };
        match progress {
            Ok(Progress::Waiting(what)) => {
                let failure = operation
                    .failure
                    .iter()
                    .map(|cause| format!("; the {} failed: {cause}", operation.kind));
                return Ok(Some(Report::Working(what + &failure.collect::<String>())));
            }
            Ok(Progress::Done) => self.succeed(),
            Ok(Progress::Failed(cause)) => self.fail(cause).await?,
            Err(error) if is_passing(&error) => return Err(error),
            Err(error) => self.fail(format!("{error:#}")).await?,
        }
        Ok(None)
    }

    async fn goal(&self) -> Result<Goal> {
        if let Some(goal) = self.spec.state {
            return Ok(goal);
        }
        if self.status.settled_state.is_installed() || self.status.operation.is_some() {
            return Ok(Goal::Applied);
        }
        let is_desired = self.package(&self.spec.package).await?.contents.rules.desired_state
            == Some(Goal::Applied);
        let needs_it = |other: &Arc<Object>| {
            other.items("/status/needs").iter().any(|name| name == self.app.name())
        };
        Ok(if is_desired || self.others().await?.iter().any(needs_it) {
            Goal::Applied
        } else {
            Goal::Uploaded
        })
    }

    /// A digest of all in the spec that calls for an operation.
    async fn request(&self, goal: Goal) -> Result<String> {
        let spec = &self.spec;
        let asked = if goal == Goal::Uploaded || self.app.is_deleting() {
            json!([spec.attempt, spec.force, self.app.is_deleting()])
        } else {
            let name = ObjectRef::new(
                kinds::SECRET,
                self.app.namespace(),
                spec.overrides_from.as_deref().unwrap_or_default(),
            );
            // Its version stands for it, as a digest of a Secret would let a guess be checked.
            let secret =
                match AppliedInputs::of(&self.app).and_then(|applied| applied.current.secret) {
                    Some(copy) => copy.version,
                    None => self
                        .live
                        .get(&name)
                        .await?
                        .and_then(|secret| secret.metadata.resource_version.clone()),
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
        Ok(sha256_hex(asked.to_string().as_bytes())[..16].into())
    }

    async fn save(&mut self, report: &Report) -> Result<(), ClusterError> {
        if let Some(operation) = &self.status.operation {
            self.status.state = shown(operation.kind, operation.failure.is_some());
        }
        self.status.observed_generation = self.app.generation();
        report.write(&mut self.status.conditions, self.app.generation());
        self.subject.write_status(&self.status).await
    }

    fn hub(&self) -> &'a Arc<Cluster> {
        self.library.hub()
    }

    async fn site(&self) -> Result<Live<'a>> {
        match self.live.target(self.app.namespace(), &self.spec.access()).await {
            Err(AccessError::NoSecret(secret)) => {
                Err(Wait(format!("waiting for {secret}; create the Site that spec.site names"))
                    .into())
            }
            site => Ok(site?),
        }
    }

    async fn package(&self, name: &str) -> Result<Shelved> {
        self.library.find(self.observer, self.app.namespace(), name).await
    }

    /// The other Apps of this site.
    async fn others(&self) -> Result<Vec<Arc<Object>>> {
        let mut apps = self.live.list(&kinds::APP, self.app.namespace(), "").await?;
        apps.retain(|app| {
            app.name() != self.app.name() && app.text("/spec/site") == self.spec.site.as_deref()
        });
        Ok(apps)
    }

    /// From the server, as a watch may not show yet what the last pass wrote.
    async fn owned(&self, kind: &farside_api::Kind) -> Result<Vec<Object>, ClusterError> {
        match self
            .hub()
            .list(kind, self.app.namespace(), &format!("{OWNER}={}", self.app.name()))
            .await
        {
            Err(ClusterError::UnknownKind(_)) => Ok(Vec::new()),
            found => found,
        }
    }

    fn warn(&mut self, warning: String) {
        if !self.status.warnings.contains(&warning) {
            self.status.warnings.push(warning);
        }
    }
}

/// Tells one phase of one operation from every other.
fn stamp(operation: &Operation) -> String {
    format!("{}-{:?}", operation.revision, Phase::of(operation)).to_lowercase()
}
