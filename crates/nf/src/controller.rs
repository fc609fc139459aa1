//! The hub's controller. It never polls: whatever an assessment reads wakes it.

use std::sync::Arc;

use farside_api::kinds;
use farside_cluster::{
    ClusterReader, Clusters, ObjectHandle, Observer, Reconciler, Requeue, Result, run_controller,
};
use farside_diagnose::WorkloadRef;
use jiff::Timestamp;
use serde_json::json;
use tokio::time::Instant;

use crate::assess;
use crate::debounce::Debounce;
use crate::termination::{AWAITED, FINALIZER, awaited};

/// Keeps the status of every NFDeployment true, until dropped.
pub async fn run(clusters: Arc<Clusters>) {
    let hub = clusters.hub().clone();
    let new = move || NfDeploymentReconciler {
        clusters: clusters.clone(),
        seen: Vec::new(),
        debounce: Debounce::default(),
    };
    run_controller(hub, kinds::NF_DEPLOYMENT, new).await;
}

struct NfDeploymentReconciler {
    clusters: Arc<Clusters>,
    /// The workloads last seen. Their Flux objects may be deleted a moment before the function is.
    seen: Vec<WorkloadRef>,
    debounce: Debounce,
}

impl Reconciler for NfDeploymentReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue> {
        // Its Flux objects each say what they leave at a site.
        if handle.is_namespace_deleted(observer).await? {
            handle.set_finalizer(FINALIZER, false).await?;
            return Ok(Requeue::OnChange);
        }
        let hub = ClusterReader::hub(&self.clusters, observer);
        let function = handle.object().clone();
        let Some(assessment) = assess(&hub, &function, Timestamp::now()).await? else {
            handle.set_finalizer(FINALIZER, false).await?;
            return Ok(Requeue::OnChange);
        };
        if assessment.knows_all_workloads {
            self.seen.clear();
        }
        for workload_ref in assessment.workloads {
            if !self.seen.contains(&workload_ref) {
                self.seen.push(workload_ref);
            }
        }
        if !function.is_deleting() {
            handle.set_finalizer(FINALIZER, true).await?;
        } else if let mut known = awaited(&function)
            && self.seen.iter().any(|workload_ref| !known.contains(workload_ref))
        {
            // Stored, so that a restart still knows what to wait for. The change starts the next reconcile.
            known.retain(|workload_ref| !self.seen.contains(workload_ref));
            let patch = json!({"metadata": {"annotations": {AWAITED: json!([known, self.seen.clone()].concat()).to_string()}}});
            hub.cluster().merge_patch(&function.object_ref(), &patch).await?;
            return Ok(Requeue::OnChange);
        } else if assessment.is_gone {
            handle.set_finalizer(FINALIZER, false).await?;
            return Ok(Requeue::OnChange);
        }
        let stored = function.status().unwrap_or_default();
        if let Some(due) = self.debounce.delay_until(&stored, &assessment.status, Instant::now()) {
            return Ok(Requeue::At(due));
        }
        handle.write_status(&assessment.status).await?;
        Ok(Requeue::OnChange)
    }
}
