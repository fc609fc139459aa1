//! Reconciles a ProductInstance.
//!
//! A change goes through `preflight`, and is then stored in the `state`. What runs always follows the
//! stored state, so a change that is blocked or rejected leaves the product as it was.

mod components;
mod finalize;
mod preflight;
mod product;
mod state;

use std::sync::Arc;
use std::time::Duration;

use farside_api::product::{ComponentSpec, ProductInstanceSpec, ProductInstanceStatus};
use farside_api::{Condition, Object, Result};
use farside_cluster::{
    BackgroundTask, Cluster, ClusterError, ObjectHandle, Observer, Reconciler, Requeue,
};
use tokio::time::Instant;

use self::state::InstanceState;
use crate::crds::Bundle;
use crate::discovery::DiscoverySnapshot;
use crate::status::{
    Availability, NotReadyCause, StatusReport, StepResult, from_condition, to_condition,
};
use crate::{CompiledProduct, Jobs, Operator, RegistryClient};

const FINALIZER: &str = "farside.dev/product";
/// For changes that no watch reports.
const RETRY: Duration = Duration::from_secs(15);

pub(crate) struct ProductInstanceReconciler {
    operator: Arc<Operator>,
    cache: Cache,
}

/// What is kept from one reconcile to the next.
#[derive(Default)]
struct Cache {
    stored: Option<InstanceState>,
    /// With its Product's uid.
    product: Option<(String, Arc<CompiledProduct>)>,
    pull_product: BackgroundTask<Result<()>>,
    discovery: BackgroundTask<DiscoverySnapshot>,
    fetch_crds: BackgroundTask<Result<Arc<Bundle>>>,
    install_crds: BackgroundTask<Result<()>>,
    /// Identifies the discovery run that was last logged, by when the next is due.
    logged_run: Option<Instant>,
}

/// The inputs and results of one reconcile.
struct Reconciliation<'a> {
    operator: &'a Operator,
    cluster: &'a Arc<Cluster>,
    observer: &'a Observer,
    cache: &'a mut Cache,
    instance: &'a Object,
    spec: &'a ProductInstanceSpec,
    status: ProductInstanceStatus,
    state: InstanceState,
    /// The desired components, for the status of an instance that has none yet.
    planned: Vec<ComponentSpec>,
    /// These three keep their earlier values unless the reconcile reaches their step.
    discovery_conditions: Vec<Condition>,
    crd_installer: Option<Availability>,
    node_labeler: Option<Availability>,
    next_reconcile: Option<Instant>,
}

impl ProductInstanceReconciler {
    pub fn new(operator: Arc<Operator>) -> Self {
        Self { operator, cache: Cache::default() }
    }
}

impl Reconciler for ProductInstanceReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue, ClusterError> {
        if handle.object().is_deleting() && !handle.has_finalizer(FINALIZER) {
            return Ok(Requeue::OnChange);
        }
        handle.set_finalizer(FINALIZER, true).await?;
        let instance = handle.object().clone();
        let cluster = self.operator.clusters.hub();
        let spec = instance.spec().map_err(|error| NotReadyCause::Rejected(error.to_string()));
        let status: ProductInstanceStatus = instance.status().unwrap_or_default();
        let earlier = |type_| status.conditions.get(type_).map(from_condition);
        let is_discovery = |condition: &&Condition| condition.type_.starts_with("EnvDiscovery");
        let state = match &mut self.cache.stored {
            _ if instance.is_deleting() => InstanceState::default(),
            Some(state) => state.clone(),
            empty => empty.insert(InstanceState::load(cluster, &instance).await?).clone(),
        };
        let mut run = Reconciliation {
            operator: &self.operator,
            cluster,
            observer,
            cache: &mut self.cache,
            instance: &instance,
            spec: &spec.clone().unwrap_or_default(),
            state,
            planned: Vec::new(),
            discovery_conditions: status.conditions.iter().filter(is_discovery).cloned().collect(),
            crd_installer: earlier("CRDInstallerAvailable"),
            node_labeler: earlier("NodeLabelerAvailable"),
            status,
            next_reconcile: None,
        };
        let report = if instance.is_deleting() {
            let Err(cause) = run.finalize().await else {
                handle.set_finalizer(FINALIZER, false).await?;
                return Ok(Requeue::OnChange);
            };
            run.requeue_at(Some(Instant::now() + RETRY));
            let removing =
                NotReadyCause::Waiting(format!("it is being removed: {}", cause.message()));
            StatusReport::new(Err(cause), Err(removing))
        } else {
            let admitted = match spec {
                Ok(_) => run.preflight().await,
                Err(cause) => Err(cause),
            };
            run.apply(admitted).await
        };
        run.status.observed_generation = instance.generation();
        report.write(&mut run.status.conditions, instance.generation());
        handle.write_status(&run.status).await?;
        Ok(run.next_reconcile.map_or(Requeue::OnChange, Requeue::At))
    }
}

/// Joins the messages of the components that are not available. A failure outranks a wait.
fn aggregate(components: &[(String, Availability)]) -> StepResult {
    let blocked =
        components.iter().filter_map(|(title, state)| Some((title, state.clone().err()?)));
    let mut blocked = Vec::from_iter(blocked);
    blocked.sort_by_key(|(_, cause)| matches!(cause, NotReadyCause::Waiting(_)));
    let messages =
        blocked.iter().map(|(title, cause)| farside_api::with_context(cause.message(), title));
    let message = Vec::from_iter(messages).join(". ");
    match blocked.first() {
        None => Ok(()),
        Some((_, NotReadyCause::Waiting(_))) => Err(NotReadyCause::Waiting(message)),
        Some(_) => Err(NotReadyCause::Failed(message)),
    }
}

impl Reconciliation<'_> {
    fn requeue_at(&mut self, time: Option<Instant>) {
        self.next_reconcile = self.next_reconcile.into_iter().chain(time).min();
    }

    fn is_trusted(&self) -> bool {
        self.operator.clusters.trust().contains(self.instance.namespace())
    }

    fn registry(&self) -> RegistryClient {
        RegistryClient {
            fetcher: self.operator.fetcher.clone(),
            cluster: self.cluster.clone(),
            namespace: self.instance.namespace().into(),
            registry: self.spec.registry.clone(),
        }
    }

    /// Deletes the Jobs of the last run, and returns a runner for the next.
    fn reset_jobs(&self, purpose: &str) -> impl Future<Output = Result<Jobs>> + use<> {
        let purpose = format!("{purpose}-{}", self.instance.uid());
        let jobs = Jobs::prepare(self.cluster.clone(), self.operator.image.clone(), purpose);
        async move {
            let jobs = jobs.await?;
            jobs.clear().await.map(|()| jobs)
        }
    }

    async fn save_state(&mut self) -> StepResult {
        if self.cache.stored.as_ref() != Some(&self.state) {
            self.state.save(self.cluster, self.instance).await?;
            self.cache.stored = Some(self.state.clone());
        }
        Ok(())
    }

    /// Stores the state, applies what is stored, and reports the result.
    async fn apply(&mut self, admitted: StepResult) -> StatusReport {
        let mut reconciled = self.save_state().await.and(admitted);
        let desired = self.cache.stored.as_ref().and_then(|state| state.admitted.clone());
        let unstarted = || Err(NotReadyCause::Waiting("it has not been started".into()));
        let crd_installer = self.crd_installer.take().unwrap_or_else(unstarted);
        let mut components = vec![
            ("CRDInstaller".to_owned(), crd_installer.clone()),
            ("NodeLabeler".to_owned(), self.node_labeler.take().unwrap_or_else(unstarted)),
        ];
        let mut settled = Ok(());
        if let Some(desired) = &desired {
            let progress = self.apply_components(desired).await;
            components.extend(progress.availability);
            reconciled = progress.applied.and(reconciled);
            settled = progress.settled;
        } else {
            components.extend(self.planned.iter().map(|spec| (spec.title.clone(), unstarted())));
        }
        if reconciled.is_err() || settled.is_err() {
            self.requeue_at(Some(Instant::now() + RETRY));
        }
        self.status.version = desired.as_ref().map(|desired| desired.version.clone());
        let available = match (&desired, &reconciled, crd_installer) {
            // The cluster is at fault, and no component has failed.
            (None, Err(NotReadyCause::Failed(cause)), Ok(_) | Err(NotReadyCause::Waiting(_))) => {
                Err(NotReadyCause::Waiting(cause.clone()))
            }
            (None, Err(cause), _) => Err(cause.clone()),
            _ => aggregate(&components),
        };
        let mut message = format!("{} components are available", components.len() - 2);
        if let Err(cause) = &reconciled {
            message += &format!(", and a change is held back: {}", cause.message());
        }
        let mut extra = std::mem::take(&mut self.discovery_conditions);
        for (title, availability) in &components {
            extra.push(to_condition(&format!("{title}Available"), availability));
        }
        StatusReport { reconciled, available: available.map(|()| message), settled, extra }
    }
}
