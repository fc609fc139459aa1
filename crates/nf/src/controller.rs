//! The hub's controller. It never polls: whatever an assessment reads wakes it.

use std::sync::Arc;

use farside_api::kinds;
use farside_cluster::{
    ClusterError, Clusters, Live, Next, Observer, Reconciler, Subject, run_controller,
};
use farside_diagnose::Footprint;
use jiff::Timestamp;
use serde_json::json;
use tokio::time::Instant;

use crate::assess;
use crate::pace::Pace;
use crate::termination::{AWAITED, FINALIZER, awaited};

/// Keeps the status of every NFDeployment true, until dropped.
pub async fn run(clusters: Arc<Clusters>) {
    let hub = clusters.hub().clone();
    run_controller(hub, kinds::NF_DEPLOYMENT, move || Reporter {
        clusters: clusters.clone(),
        seen: Vec::new(),
        pace: Pace::default(),
    })
    .await;
}

struct Reporter {
    clusters: Arc<Clusters>,
    /// The workloads last seen. Their Flux objects may be deleted a moment before the function is.
    seen: Vec<Footprint>,
    pace: Pace,
}

impl Reconciler for Reporter {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        // Its Flux objects each say what they leave at a site.
        if subject.is_namespace_deleted(observer).await? {
            subject.set_finalizer(FINALIZER, false).await?;
            return Ok(Next::OnChange);
        }
        let (hub, function) = (Live::hub(&self.clusters, observer), subject.object().clone());
        let Some(assessment) = assess(&hub, &function, Timestamp::now()).await? else {
            subject.set_finalizer(FINALIZER, false).await?;
            return Ok(Next::OnChange);
        };
        if assessment.sees_all {
            self.seen.clear();
        }
        for footprint in assessment.footprints {
            if !self.seen.contains(&footprint) {
                self.seen.push(footprint);
            }
        }
        if !function.is_deleting() {
            subject.set_finalizer(FINALIZER, true).await?;
        } else if let mut known = awaited(&function)
            && self.seen.iter().any(|footprint| !known.contains(footprint))
        {
            // Stored, so that a restart still knows what to wait for. The change starts the next pass.
            known.retain(|footprint| !self.seen.contains(footprint));
            let patch = json!({"metadata": {"annotations": {AWAITED: json!([known, self.seen.clone()].concat()).to_string()}}});
            hub.cluster().merge(&function.reference(), &patch).await?;
            return Ok(Next::OnChange);
        } else if assessment.is_gone {
            subject.set_finalizer(FINALIZER, false).await?;
            return Ok(Next::OnChange);
        }
        let stored = function.status().unwrap_or_default();
        if let Some(due) = self.pace.holds(&stored, &assessment.status, Instant::now()) {
            return Ok(Next::At(due));
        }
        subject.write_status(&assessment.status).await?;
        Ok(Next::OnChange)
    }
}
