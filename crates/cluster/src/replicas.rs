//! How a hub's replicas find each other: each keeps a Lease of its own, which holds its address.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use farside_api::kinds::LEASE;
use farside_api::{ObjectRef, sha256_hex};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use crate::lease::{HubState, holder, lease_state};
use crate::{Cluster, ClusterError, Observer, Result, SYSTEM_NAMESPACE};

const LABEL: &str = "farside.dev/replica";
const RENEW_EVERY: Duration = Duration::from_secs(30);
/// Long, as the others learn of a death from their connections, and clocks may differ.
const LEASE_SECONDS: i32 = 180;

/// Keeps this replica's Lease, and deletes those that have expired.
pub async fn announce(cluster: &Cluster, address: &str) -> std::convert::Infallible {
    let name = format!("farside-replica-{}", &sha256_hex(address.as_bytes())[..12]);
    let renew = async || {
        let now = Timestamp::now();
        let mut metadata = ObjectRef::new(LEASE, SYSTEM_NAMESPACE, &name).metadata();
        metadata.labels = Some([(LABEL.into(), "hub".into())].into());
        let spec = LeaseSpec {
            holder_identity: Some(address.into()),
            lease_duration_seconds: Some(LEASE_SECONDS),
            renew_time: Some(MicroTime(now)),
            ..Default::default()
        };
        cluster.apply("farside", &Lease { metadata, spec: Some(spec) }).await?;
        for lease in cluster.list(&LEASE, SYSTEM_NAMESPACE, LABEL).await? {
            if lease_state(&lease, now) != HubState::Running {
                cluster.delete(&lease.object_ref()).await?;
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

pub async fn addresses(observer: &Observer, cluster: &Arc<Cluster>) -> Result<BTreeSet<String>> {
    let leases = observer.list(cluster, &LEASE, SYSTEM_NAMESPACE, LABEL).await?;
    Ok(leases.iter().filter_map(|lease| holder(lease)).collect())
}
