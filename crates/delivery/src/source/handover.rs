//! Leaving the sources to Flux.

use farside_api::kinds;
use farside_cluster::{Cluster, ClusterError};
use serde_json::json;

use super::STORE_SCHEME;

/// Takes the engine's artifacts out of the sources' statuses. Flux's controllers wait for a source
/// that has none. With ours they would fail, and not try again for a whole interval.
pub async fn withdraw_artifacts(hub: &Cluster) -> Result<(), ClusterError> {
    for kind in [kinds::GIT_REPOSITORY, kinds::OCI_REPOSITORY, kinds::HELM_REPOSITORY] {
        let sources = match hub.list(&kind, "", "").await {
            Err(error) if error.is_not_found() => continue,
            listed => listed?,
        };
        for source in sources {
            if source.text("/status/artifact/url").is_some_and(|url| url.starts_with(STORE_SCHEME))
            {
                let metadata = json!({"resourceVersion": source.metadata.resource_version});
                let patch = json!({"metadata": metadata, "status": {"artifact": null}});
                hub.merge_patch_status(&source.object_ref(), &patch).await?;
            }
        }
    }
    Ok(())
}
