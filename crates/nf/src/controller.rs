//! The hub's controller. It has no timer: whatever an assessment reads wakes it.

use std::sync::Arc;

use farside_api::kinds;
use farside_cluster::{
    ClusterError, Clusters, Live, Next, Observer, Reconciler, Subject, run_controller,
};
use jiff::Timestamp;

use crate::assess;

/// Keeps the status of every NFDeployment true, until dropped.
pub async fn run(clusters: Arc<Clusters>) {
    let hub = clusters.hub().clone();
    run_controller(hub, kinds::NF_DEPLOYMENT, move || Reporter(clusters.clone())).await;
}

struct Reporter(Arc<Clusters>);

impl Reconciler for Reporter {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        let hub = Live::hub(&self.0, observer);
        if let Some(assessment) = assess(&hub, subject.object(), Timestamp::now()).await? {
            subject.write_status(&assessment.status).await?;
        }
        Ok(Next::OnChange)
    }
}
