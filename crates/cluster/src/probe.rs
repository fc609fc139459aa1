//! A watch on a dead link just goes quiet, so a site that is in use is probed.

use std::sync::Arc;
use std::time::Duration;

use crate::{Cluster, ClusterError, Result};

const PERIOD_WHILE_UP: Duration = Duration::from_secs(10);
const PERIOD_WHILE_DOWN: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(10);

/// Probes until the cluster is dropped.
pub(crate) fn start(cluster: &Arc<Cluster>) {
    let requested = cluster.reachability.require_probe();
    let cluster = Arc::downgrade(cluster);
    tokio::spawn(async move {
        while let Some(cluster) = cluster.upgrade() {
            let result = probe(&cluster).await;
            let period = if result.is_ok() { PERIOD_WHILE_UP } else { PERIOD_WHILE_DOWN };
            cluster.reachability.record(result);
            drop(cluster);
            let _ = tokio::time::timeout(period, requested.notified()).await;
        }
    });
}

async fn probe(cluster: &Cluster) -> Result<()> {
    match tokio::time::timeout(TIMEOUT, cluster.readiness()).await {
        Err(_) => Err(ClusterError::timed_out(cluster.name())),
        Ok(Err(ClusterError::Refused { code: 500.., .. })) => Err(ClusterError::Unreachable {
            cluster: cluster.name().into(),
            cause: "its API server is not ready".into(),
        }),
        Ok(Err(error @ ClusterError::Unreachable { .. })) => Err(error),
        // Even a refusal proves that the site is there.
        Ok(_) => Ok(()),
    }
}
