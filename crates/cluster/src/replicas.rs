//! How a hub's replicas find each other: each keeps a Lease of its own, which holds its address.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use farside_api::{ObjectRef, sha256_hex};
use jiff::Timestamp;
use serde_json::json;

use crate::lease::{HubState, LEASE, judge};
use crate::{Cluster, ClusterError, Observer, SYSTEM_NAMESPACE};

const LABEL: &str = "farside.dev/replica";
const RENEW_EVERY: Duration = Duration::from_secs(30);
/// Long, as the others learn of a death from their connections, and clocks may differ.
const DURATION: Duration = Duration::from_secs(180);

/// Keeps this replica's Lease, and deletes those that have lapsed.
pub async fn announce(cluster: &Cluster, address: &str) -> std::convert::Infallible {
    let name = format!("farside-replica-{}", &sha256_hex(address.as_bytes())[..12]);
    let renew = async || {
        let now = Timestamp::now();
        let spec = json!({"holderIdentity": address, "leaseDurationSeconds": DURATION.as_secs(), "renewTime": format!("{now:.6}")});
        let body = json!({"metadata": {"labels": {LABEL: "hub"}}, "spec": spec});
        cluster
            .apply("farside", &ObjectRef::new(LEASE, SYSTEM_NAMESPACE, &name).manifest(body))
            .await?;
        for lease in cluster.list(&LEASE, SYSTEM_NAMESPACE, LABEL).await? {
            if judge(&lease, now) != HubState::Running {
                cluster.delete(&lease.reference()).await?;
            }
        }
        Ok::<_, ClusterError>(())
    };
    loop {
        let outcome = renew().await;
        let outcome = outcome.inspect_err(|error| tracing::warn!(%error, "cannot renew {name}"));
        tokio::time::sleep(if outcome.is_ok() { RENEW_EVERY } else { RENEW_EVERY / 10 }).await;
    }
}

pub async fn addresses(
    observer: &Observer,
    cluster: &Arc<Cluster>,
) -> Result<BTreeSet<String>, ClusterError> {
    let leases = observer.list(cluster, &LEASE, SYSTEM_NAMESPACE, LABEL).await?;
    Ok(leases.iter().filter_map(|own| own.text("/spec/holderIdentity")).map(String::from).collect())
}
