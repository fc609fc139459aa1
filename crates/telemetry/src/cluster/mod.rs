//! The controller of a Cluster.

mod certificates;
mod link;
mod owner;
mod pods;
mod status;
mod workload;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use farside_api::gnmic::{self, ClusterSpec, ClusterStatus};
use farside_api::{Object, ObjectRef, is_label, kinds};
use farside_cluster::{ClusterError, Live, Next, Observer, Reconciler, Subject};
use tokio::time::Instant;

use self::certificates::Certified;
pub use self::certificates::Identity;
use self::owner::Owner;
use self::pods::Pods;
use self::status::{Outcome, Recorder};
pub(crate) use self::workload::{CLIENT_CA, CLIENT_TLS};
use crate::Operator;
use crate::handover::{Health, step};
use crate::names::{CLUSTER_LABEL, Names};
use crate::plan::Plan;

const FINALIZER: &str = "operator.gnmic.dev/cluster-finalizer";
const ALL_PODS: &str = "app.kubernetes.io/name=gnmic";
const MOST_PODS: usize = 1000;
const RETRY: Duration = Duration::from_secs(10);
/// For certificates that fall due.
const REVIEW: Duration = Duration::from_secs(3600);

pub(crate) fn spec_of(cluster: &Object) -> Result<ClusterSpec, String> {
    let spec: ClusterSpec = crate::plan::spec_of(cluster)?;
    match spec.replicas.unwrap_or(1) {
        // A StatefulSet puts 11 more characters after its name, in a label.
        _ if !is_label(cluster.name()) || cluster.name().len() > 46 => {
            Err("its name must have up to 46 lower-case letters, digits and dashes".into())
        }
        count if count < 1 || count as usize > MOST_PODS => {
            Err(format!("spec.replicas must be from 1 to {MOST_PODS}"))
        }
        _ => Ok(spec),
    }
}

pub(crate) struct Keeper {
    operator: Arc<Operator>,
    pods: Pods,
    recorder: Recorder,
    written: HashMap<ObjectRef, owner::Written>,
    /// Kept for the pods that still use it after it is turned off, or its CA has gone.
    tls: Option<Arc<link::Tls>>,
}

impl Keeper {
    pub fn new(operator: Arc<Operator>) -> Self {
        Self {
            operator,
            pods: Pods::default(),
            recorder: Recorder::default(),
            written: HashMap::new(),
            tls: None,
        }
    }

    async fn keep(
        &mut self,
        cluster: &Object,
        spec: &ClusterSpec,
        observer: &Observer,
        status: &mut ClusterStatus,
    ) -> Result<Option<Instant>, ClusterError> {
        let (operator, api) = (&*self.operator, self.operator.clusters.hub());
        let names = Names::of(cluster, &operator.domain);
        let mut objects = observer.list(api, &kinds::POD, names.namespace, ALL_PODS).await?;
        objects.retain(|pod| pod.label(CLUSTER_LABEL) == Some(names.cluster));
        let set = observer
            .get(api, &ObjectRef::new(kinds::STATEFUL_SET, names.namespace, &names.stem()))
            .await?;
        // Only the StatefulSet's own pods are given credentials.
        let by_ordinal = |pod: Arc<Object>| {
            Some((
                names.ordinal(pod.name()).filter(|at| {
                    *at < MOST_PODS && set.as_ref().is_some_and(|set| pod.is_owned_by(set))
                })?,
                pod,
            ))
        };
        let objects: BTreeMap<_, _> = objects.into_iter().filter_map(by_ordinal).collect();
        let (replicas, size) = (
            spec.replicas(),
            set.as_ref()
                .and_then(|own| own.integer("/spec/replicas"))
                .unwrap_or(0)
                .min(MOST_PODS as i64) as usize,
        );

        let mut owner =
            Owner { api, observer, cluster, spec, names: &names, written: &mut self.written };
        let mut certified = Certified::default();
        let issued =
            owner.certify(&operator.identity, replicas.max(size), &objects, &mut certified).await;
        let is_stale = |pod: &Object| certified.stale_pods.contains(pod.uid());
        if let Some(mut tls) = certified.tls {
            // A pod shows its old certificate until it has restarted.
            let is_changing = issued.is_err() || objects.values().any(|pod| is_stale(pod));
            tls.roots
                .extend(self.tls.iter().filter(|_| is_changing).flat_map(|old| old.roots.clone()));
            self.tls = Some(tls.into());
        }
        let plan = Plan::new(&Live::hub(&operator.clusters, observer), &names, spec).await?;
        let targets = observer.list(api, &gnmic::TARGET, names.namespace, "").await?;
        let claims = plan.claims(&names, &targets);
        let (seats, sights) =
            self.pods.look(observer, &names, spec, &objects, self.tls.as_ref(), &claims);
        let step = step(&claims, &seats, replicas, spec.pod_capacity());
        for (pod, order) in step.orders.iter().enumerate() {
            self.pods.tell(pod, || plan.body(order.iter().map(|at| claims[*at].0)));
        }

        // A pod is taken away only once it has been emptied.
        let in_use = seats
            .iter()
            .rposition(|seat| seat.health != Health::Lost && !seat.holds.is_empty())
            .map_or(0, |last| last + 1);
        let size = replicas.max(in_use.min(size));
        let mut troubles = owner.keep_services(&plan).await;
        if issued.is_ok() {
            troubles.extend(owner.keep_pods(set.as_deref(), size).await.err());
            // One whose CA has gone cannot be asked how it is.
            let is_well = |at: usize| {
                seats[at].health == Health::Up
                    || (sights[at].is_ready && objects.get(&at).is_some_and(|pod| is_stale(pod)))
            };
            let is_calm = size == replicas && (0..seats.len()).all(is_well);
            if let Some(pod) = objects.values().find(|pod| is_calm && is_stale(pod)) {
                tracing::info!(pod = %pod.reference(), "restarting it, for its new certificate");
                api.delete(&pod.reference()).await?;
            }
        }

        let certificates = issued.map(|()| certified.is_wanted);
        let again = if !troubles.is_empty() || certificates.is_err() {
            Some(RETRY)
        } else {
            (certificates == Ok(true)).then_some(REVIEW)
        };
        let outcome = Outcome {
            names: &names,
            spec,
            plan: &plan,
            claims: &claims,
            step: &step,
            sights: &sights,
            certificates,
            troubles,
        };
        outcome.describe(status, cluster.generation());
        if let Some(reports) = outcome.pipelines() {
            operator.reports.publish(cluster.reference(), reports);
        }
        let is_done =
            self.recorder.record(api, observer, &names, &targets, outcome.targets()).await?;
        let again = if is_done { again } else { Some(Duration::from_secs(1)) };
        Ok(again.map(|pause| Instant::now() + pause).into_iter().chain(self.pods.due()).min())
    }
}

impl Reconciler for Keeper {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        let (cluster, operator) = (subject.object().clone(), self.operator.clone());
        let names = Names::of(&cluster, &operator.domain);
        // Kubernetes deletes what it owns. Only its entries in Targets are left to remove.
        if cluster.is_deleting() {
            self.pods = Pods::default();
            let targets =
                observer.list(operator.clusters.hub(), &gnmic::TARGET, names.namespace, "").await?;
            if !self
                .recorder
                .record(operator.clusters.hub(), observer, &names, &targets, BTreeMap::new())
                .await?
            {
                return Ok(Next::At(Instant::now() + Duration::from_secs(1)));
            }
            return subject.set_finalizer(FINALIZER, false).await.map(|()| Next::OnChange);
        }
        subject.set_finalizer(FINALIZER, true).await?;
        let mut status = cluster.status().unwrap_or_else(|_| ClusterStatus::default());
        status.selector = format!("{CLUSTER_LABEL}={}", names.cluster);
        let due = match spec_of(&cluster) {
            Ok(spec) => self.keep(&cluster, &spec, observer, &mut status).await?,
            Err(why) => {
                status::set(
                    &mut status,
                    cluster.generation(),
                    farside_api::READY,
                    false,
                    "ClusterInvalid",
                    why,
                );
                None
            }
        };
        subject.write_status(&status).await?;
        Ok(due.map_or(Next::OnChange, Next::At))
    }

    fn gone(&mut self, cluster: &Object) {
        self.operator.reports.publish(cluster.reference(), BTreeMap::new());
    }
}
