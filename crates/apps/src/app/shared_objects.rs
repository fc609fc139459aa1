//! Objects that one release has taken over from another, as when a release is renamed.

use anyhow::Result;
use farside_api::app::Operation;
use farside_api::{Object, ObjectRef};
use farside_cluster::Cluster;
use farside_cluster::helm_storage::Release as HelmRecord;
use serde_json::json;

use super::AppContext;
use crate::helm_releases::{CHART_DIGEST, DESIRED_DIGEST};

async fn release_objects(site: &Cluster, record: &HelmRecord) -> Result<Vec<ObjectRef>> {
    let mut objects = record.objects()?;
    for object in &mut objects {
        if site.is_namespaced(&object.kind).await == Ok(false) {
            object.namespace.clear();
        }
    }
    Ok(objects)
}

impl AppContext<'_> {
    /// Keeps the uninstall of `obsolete` from deleting what `current` has too. In a recovery, those that
    /// shared something are marked to be upgraded, which puts their version of it back.
    pub(super) async fn disown_shared(
        &self,
        operation: &Operation,
        site: &Cluster,
        obsolete: &[Object],
        current: &[Object],
    ) -> Result<()> {
        for old in obsolete.iter().filter(|old| !old.is_deleting()) {
            let Some(mut record) = HelmRecord::for_helm_release(site, old).await? else { continue };
            let objects = release_objects(site, &record).await?;
            let mut shared = Vec::new();
            for release in current {
                let Some(other) = HelmRecord::for_helm_release(site, release).await? else {
                    continue;
                };
                let current_objects = release_objects(site, &other).await?;
                let before = shared.len();
                shared.extend((0..objects.len()).filter(|index| {
                    current_objects.iter().any(|other| other.is(&objects[*index]))
                }));
                if shared.len() > before && operation.failure.is_some() {
                    let stale = json!({"metadata": {"annotations": {CHART_DIGEST: "", DESIRED_DIGEST: ""}}});
                    self.hub().merge_patch(&release.object_ref(), &stale).await?;
                }
            }
            if !shared.is_empty() {
                record.remove_objects(&shared)?;
                record.store(site).await?;
            }
        }
        Ok(())
    }
}
