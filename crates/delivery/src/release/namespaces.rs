//! A chart may list a namespace that exists already. helm takes that over, and would later delete it
//! with all that others keep there.

use farside_api::flux::ReleaseAddress;
use farside_api::{ObjectRef, kinds};
use farside_cluster::helm_storage::Release;
use farside_cluster::{Cluster, ClusterError};
use serde_json::json;

use super::ownership::{RESOURCE_POLICY, is_owned_by};

fn namespaces(release: &Release) -> Result<Vec<(usize, ObjectRef)>, ClusterError> {
    let objects = release.objects()?.into_iter().enumerate();
    Ok(objects.filter(|(_, name)| name.kind.is(&kinds::NAMESPACE)).collect())
}

/// Marks as kept each namespace that `rendered` is about to take over.
pub(super) async fn keep_foreign(
    cluster: &Cluster,
    address: &ReleaseAddress,
    rendered: &Release,
) -> Result<(), ClusterError> {
    if !rendered.manifest_text().contains("Namespace") {
        return Ok(());
    }
    for (_, name) in namespaces(rendered)? {
        let Some(live) = cluster.get(&name).await? else { continue };
        if !is_owned_by(&live, address) && live.annotation(RESOURCE_POLICY).is_none() {
            let keep = json!({"metadata": {"annotations": {RESOURCE_POLICY: "keep"}}});
            cluster.merge_patch(&name, &keep).await?;
        }
    }
    Ok(())
}

/// The indexes, among the release's objects, of the namespaces that are marked as kept.
pub(super) async fn kept(cluster: &Cluster, release: &Release) -> Result<Vec<usize>, ClusterError> {
    let mut kept = Vec::new();
    for (index, name) in namespaces(release)? {
        let live = cluster.get(&name).await?;
        if live.is_some_and(|live| live.annotation(RESOURCE_POLICY) == Some("keep")) {
            kept.push(index);
        }
    }
    Ok(kept)
}
