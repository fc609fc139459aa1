//! The controller of a Cluster.

mod certificates;
mod collector_state;
mod connection;
mod owned;
mod pods;
mod status;
mod target_status;
mod workload;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use farside_api::gnmic::{self, ClusterReason, ClusterSpec, ClusterStatus};
use farside_api::{Object, ObjectRef, READY, kinds};
use farside_cluster::{ClusterError, ClusterReader, ObjectHandle, Observer, Reconciler, Requeue};
use k8s_openapi::api::apps::v1::StatefulSetSpec;
use tokio::time::Instant;

use self::certificates::CertificateState;
pub use self::certificates::Identity;
use self::owned::OwnedObjects;
use self::pods::PodTracker;
use self::status::ClusterObservation;
use self::target_status::TargetStatusWriter;
use crate::decode::{MAX_PODS, cluster_spec};
use crate::handover::{PodHealth, PodState, assign_targets};
use crate::names::{CLUSTER_LABEL, ClusterNames};
use crate::plan::Plan;
use crate::{Operator, set_condition};

const FINALIZER: &str = "operator.gnmic.dev/cluster-finalizer";
const COLLECTOR_PODS: &str = "app.kubernetes.io/name=gnmic";

const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// For certificates that fall due.
const RENEWAL_CHECK_INTERVAL: Duration = Duration::from_secs(3600);

pub(crate) struct ClusterReconciler {
    operator: Arc<Operator>,
    pods: PodTracker,
    target_status: TargetStatusWriter,
    written: HashMap<ObjectRef, owned::Written>,
    /// Kept for the pods that still use it after it is turned off, or its CA has gone.
    tls: Option<Arc<connection::ClientTls>>,
}

impl ClusterReconciler {
    pub fn new(operator: Arc<Operator>) -> Self {
        Self {
            operator,
            pods: PodTracker::default(),
            target_status: TargetStatusWriter::default(),
            written: HashMap::new(),
            tls: None,
        }
    }

    async fn reconcile_spec(
        &mut self,
        cluster: &Object,
        spec: &ClusterSpec,
        observer: &Observer,
        status: &mut ClusterStatus,
    ) -> Result<Option<Instant>, ClusterError> {
        let operator = &*self.operator;
        let api = self.operator.clusters.hub();
        let names = ClusterNames::new(cluster, &operator.domain);
        let mut pods = observer.list(api, &kinds::POD, names.namespace, COLLECTOR_PODS).await?;
        pods.retain(|pod| pod.label(CLUSTER_LABEL) == Some(names.cluster));
        let set =
            observer.get(api, &names.object_ref(kinds::STATEFUL_SET, &names.base_name())).await?;
        // Only the StatefulSet's own pods are given credentials.
        pods.retain(|pod| set.as_ref().is_some_and(|set| pod.is_owned_by(set)));
        let by_ordinal = |pod: Arc<Object>| Some((names.ordinal(pod.name())?, pod));
        let mut pods: BTreeMap<_, _> = pods.into_iter().filter_map(by_ordinal).collect();
        pods.retain(|ordinal, _| *ordinal < MAX_PODS);
        let replicas = spec.replicas();
        let size = set.as_ref().and_then(|set| set.spec::<StatefulSetSpec>().ok()?.replicas);
        let size = (size.unwrap_or(0) as usize).min(MAX_PODS);

        let written = &mut self.written;
        let mut owned = OwnedObjects { api, observer, cluster, spec, names: &names, written };
        let mut certificates = CertificateState::default();
        let identity = &operator.identity;
        let issued = owned
            .reconcile_certificates(identity, replicas.max(size), &pods, &mut certificates)
            .await;
        let is_stale = |pod: &Object| certificates.stale_pods.contains(pod.uid());
        if let Some(mut tls) = certificates.tls {
            // A pod shows its old certificate until it has restarted.
            let is_changing = issued.is_err() || pods.values().any(|pod| is_stale(pod));
            let old = self.tls.iter().filter(|_| is_changing);
            tls.roots.extend(old.flat_map(|old| old.roots.clone()));
            self.tls = Some(tls.into());
        }
        let plan =
            Plan::new(&ClusterReader::hub(&operator.clusters, observer), &names, spec).await?;
        let targets = observer.list(api, &gnmic::TARGET, names.namespace, "").await?;
        let planned = plan.planned_targets(&names, &targets);
        let (pod_states, observed) =
            self.pods.observe(observer, &names, spec, &pods, self.tls.as_ref(), &planned);
        let assignment = assign_targets(&planned, &pod_states, replicas, spec.pod_capacity());
        for (pod, indexes) in assignment.pod_targets.iter().enumerate() {
            if let Some(connection) = self.pods.connections.get(&pod) {
                connection
                    .set_config(plan.pod_config(indexes.iter().map(|index| planned[*index].key)));
            }
        }

        // A pod is taken away only once it has been emptied. A device that dialled in dials again.
        let is_in_use = |state: &PodState| {
            state.health != PodHealth::Lost
                && planned.iter().any(|target| state.targets.contains(target.key))
        };
        let in_use = pod_states.iter().rposition(is_in_use).map_or(0, |last| last + 1);
        let size = replicas.max(in_use.min(size));
        let mut errors = owned.reconcile_services(&plan).await;
        if issued.is_ok() {
            errors.extend(owned.reconcile_workload(set.as_deref(), size).await.err());
            // One whose CA has gone cannot be asked how it is.
            let is_healthy = |index: usize| {
                pod_states[index].health == PodHealth::Up
                    || (observed[index].is_ready
                        && pods.get(&index).is_some_and(|pod| is_stale(pod)))
            };
            let can_restart = size == replicas && (0..pod_states.len()).all(is_healthy);
            if let Some(pod) = pods.values().find(|pod| can_restart && is_stale(pod)) {
                tracing::info!(pod = %pod.object_ref(), "restarting it, for its new certificate");
                api.delete(&pod.object_ref()).await?;
            }
        }

        let has_failed = !errors.is_empty() || issued.is_err();
        let requeue_after = if has_failed {
            Some(RETRY_INTERVAL)
        } else {
            certificates.uses_tls.then_some(RENEWAL_CHECK_INTERVAL)
        };
        let observation = ClusterObservation {
            names: &names,
            spec,
            plan: &plan,
            targets: &planned,
            assignment: &assignment,
            observed: &observed,
            uses_tls: certificates.uses_tls,
            certificate_error: issued.err().map(|error| error.to_string()),
            errors,
        };
        observation.update_status(status, cluster);
        if let Some(reports) = observation.pipeline_reports() {
            operator.reports.publish(cluster.object_ref(), reports);
        }
        let states = observation.target_states();
        let is_done = self.target_status.write(api, observer, &names, &targets, states).await?;
        let requeue_after = if is_done { requeue_after } else { Some(Duration::from_secs(1)) };
        let requeue_at = requeue_after.map(|delay| Instant::now() + delay);
        Ok(requeue_at.into_iter().chain(self.pods.due).min())
    }
}

impl Reconciler for ClusterReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue, ClusterError> {
        let cluster = handle.object().clone();
        let operator = self.operator.clone();
        let names = ClusterNames::new(&cluster, &operator.domain);
        // Kubernetes deletes what it owns. Only its entries in Targets are left to remove.
        if cluster.is_deleting() {
            self.pods = PodTracker::default();
            let api = operator.clusters.hub();
            let targets = observer.list(api, &gnmic::TARGET, names.namespace, "").await?;
            if !self.target_status.write(api, observer, &names, &targets, BTreeMap::new()).await? {
                return Ok(Requeue::At(Instant::now() + Duration::from_secs(1)));
            }
            return handle.set_finalizer(FINALIZER, false).await.map(|()| Requeue::OnChange);
        }
        handle.set_finalizer(FINALIZER, true).await?;
        let mut status: ClusterStatus = cluster.status().unwrap_or_default();
        status.selector = format!("{CLUSTER_LABEL}={}", names.cluster);
        let due = match cluster_spec(&cluster) {
            Ok(spec) => self.reconcile_spec(&cluster, &spec, observer, &mut status).await?,
            Err(error) => {
                let reason = ClusterReason::ClusterInvalid;
                let conditions = &mut status.conditions;
                set_condition(conditions, &cluster, READY, false, reason, error.message());
                None
            }
        };
        handle.write_status(&status).await?;
        Ok(due.map_or(Requeue::OnChange, Requeue::At))
    }

    fn on_deleted(&mut self, cluster: &Object) {
        self.operator.reports.publish(cluster.object_ref(), BTreeMap::new());
    }
}
