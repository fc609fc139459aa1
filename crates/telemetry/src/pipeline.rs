//! The one writer of a Pipeline's status, from what its Cluster's controller reports.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use farside_api::gnmic::{self, PipelineReason as Reason, PipelineStatus};
use farside_api::{Object, ObjectRef, READY};
use farside_cluster::{ClusterError, ObjectHandle, Observer, Reconciler, Requeue, Signal};
use parking_lot::Mutex;

use crate::decode::{PipelineSpecView, cluster_spec};
use crate::plan::ResolvedPipeline;
use crate::{Operator, set_condition, summarize};

const RESOLVED: &str = "ResourcesResolved";

#[derive(Clone, PartialEq)]
pub(crate) struct PipelineReport {
    pub resolved: ResolvedPipeline,
    /// What its collectors refuse, or fail at.
    pub collector_errors: Vec<String>,
    pub collection: Collection,
}

/// Whether a Pipeline's data is flowing.
#[derive(Clone, PartialEq)]
pub(crate) enum Collection {
    Active,
    /// No pod has its configuration, or no target has answered yet.
    Pending(String),
    TargetsFailed(String),
}

impl PipelineReport {
    /// The reason and the message of the Ready condition.
    fn assess(&self) -> (Reason, String) {
        let ResolvedPipeline { status, problems, lacks_tunnel, .. } = &self.resolved;
        let sources =
            status.targets_count + status.inputs_count + status.tunnel_target_policies_count;
        let errors = self.collector_errors.as_slice();
        match &self.collection {
            _ if *lacks_tunnel => (Reason::ClusterMissingTunnel, summarize(problems)),
            _ if !errors.is_empty() => {
                (Reason::CollectorFailed, summarize(&[errors, problems].concat()))
            }
            _ if !problems.is_empty() => (Reason::PipelineIncomplete, summarize(problems)),
            Collection::TargetsFailed(cause) => (Reason::TargetsFailed, cause.clone()),
            Collection::Pending(cause) => (Reason::Progressing, cause.clone()),
            Collection::Active if sources == 0 => {
                (Reason::PipelineIncomplete, "it picks no target, policy or input".into())
            }
            Collection::Active => (Reason::PipelineReady, "its collectors have it".into()),
        }
    }
}

/// `status.status`, for the reason of the Ready condition.
fn phase(reason: Reason) -> &'static str {
    use Reason::*;
    match reason {
        PipelineReady | ResourcesResolved => "Active",
        PipelineDisabled => "Disabled",
        PipelineIncomplete | ResourcesMissing => "Incomplete",
        Progressing => "Pending",
        ClusterNotFound | ClusterInvalid | ClusterMissingTunnel => "Error",
        CollectorFailed | TargetsFailed => "Error",
    }
}

#[derive(Default)]
pub(crate) struct PipelineReports {
    by_cluster: Mutex<HashMap<ObjectRef, BTreeMap<String, PipelineReport>>>,
    changed: Signal,
}

impl PipelineReports {
    pub fn publish(&self, cluster: ObjectRef, reports: BTreeMap<String, PipelineReport>) {
        let mut by_cluster = self.by_cluster.lock();
        let before = if reports.is_empty() {
            by_cluster.remove(&cluster)
        } else {
            by_cluster.insert(cluster.clone(), reports)
        };
        if before.as_ref() != by_cluster.get(&cluster) {
            self.changed.notify();
        }
    }

    fn get(&self, cluster: &ObjectRef, pipeline: &Object) -> Option<PipelineReport> {
        let report = self.by_cluster.lock().get(cluster)?.get(pipeline.name())?.clone();
        let ResolvedPipeline { uid, generation, .. } = &report.resolved;
        (uid == pipeline.uid() && *generation == pipeline.generation()).then_some(report)
    }
}

pub(crate) struct PipelineReconciler(pub Arc<Operator>);

impl Reconciler for PipelineReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue, ClusterError> {
        let pipeline = handle.object().clone();
        let Operator { clusters, reports, .. } = &*self.0;
        let spec: PipelineSpecView = pipeline.spec_view();
        let cluster_ref = ObjectRef::new(gnmic::CLUSTER, pipeline.namespace(), &spec.cluster_ref);
        observer.subscribe(&reports.changed);
        let report = reports.get(&cluster_ref, &pipeline);
        let cluster = observer.get(clusters.hub(), &cluster_ref).await?;
        let cluster = cluster.filter(|cluster| !cluster.is_deleting());

        let mut status = PipelineStatus::default();
        let mut unresolved = None;
        let (reason, message) = match cluster.as_deref().map(cluster_spec) {
            _ if !spec.is_enabled() => {
                (Reason::PipelineDisabled, "spec.enabled is not true".into())
            }
            None => {
                let message = format!("Cluster/{} does not exist", spec.cluster_ref);
                unresolved = Some(message.clone());
                (Reason::ClusterNotFound, message)
            }
            Some(Err(error)) => {
                (Reason::ClusterInvalid, format!("Cluster/{}: {error}", spec.cluster_ref))
            }
            Some(Ok(_)) => {
                // Its conditions go on naming the generation that they describe.
                let Some(report) = report else { return Ok(Requeue::OnChange) };
                status = report.resolved.status.clone();
                unresolved = Some(summarize(&report.resolved.problems));
                report.assess()
            }
        };
        status.status = phase(reason).into();
        status.conditions = pipeline.conditions();
        let conditions = &mut status.conditions;
        let is_ready = reason == Reason::PipelineReady;
        set_condition(conditions, &pipeline, READY, is_ready, reason, &message);
        let mut set_resolved = |is_true, reason, message| {
            set_condition(conditions, &pipeline, RESOLVED, is_true, reason, message)
        };
        match unresolved.as_deref() {
            Some("") => set_resolved(true, Reason::ResourcesResolved, ""),
            Some(message) => set_resolved(false, Reason::ResourcesMissing, message),
            None => status.conditions.remove(RESOLVED),
        }
        handle.write_status(&status).await?;
        Ok(Requeue::OnChange)
    }
}
