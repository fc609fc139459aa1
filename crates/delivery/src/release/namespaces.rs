//! A chart may list a namespace that exists already. helm takes that over, and would later delete it
//! with all that others keep there.

use farside_api::{ObjectRef, kinds};
use farside_cluster::ClusterError;
use farside_cluster::helm_storage::Release;
use serde_json::json;

use super::helm::{Helm, storage_error};
use crate::halt::Halt;

/// With `keep` on the live object, no upgrade or rollback deletes it.
const RESOURCE_POLICY: &str = "helm.sh/resource-policy";

fn namespaces(release: &Release) -> Result<Vec<(usize, ObjectRef)>, ClusterError> {
    let objects = release.objects()?.into_iter().enumerate();
    Ok(objects.filter(|(_, name)| name.kind.is(&kinds::NAMESPACE)).collect())
}

impl Helm<'_> {
    /// Marks as kept each namespace that `rendered` is about to take over.
    pub async fn keep_foreign_namespaces(&self, rendered: &Release) -> Result<(), ClusterError> {
        for (_, name) in namespaces(rendered)? {
            let Some(live) = self.cluster.get(&name).await? else { continue };
            let is_ours = live.annotation("meta.helm.sh/release-name") == Some(&self.address.name)
                && live.annotation("meta.helm.sh/release-namespace")
                    == Some(&self.address.namespace);
            if !is_ours && live.annotation(RESOURCE_POLICY).is_none() {
                let keep = json!({"metadata": {"annotations": {RESOURCE_POLICY: "keep"}}});
                self.cluster.merge(&name, &keep).await?;
            }
        }
        Ok(())
    }

    /// An uninstall goes by the record alone, so the kept namespaces are taken out of that.
    pub async fn disown_kept_namespaces(&self, release: &mut Release) -> Result<(), Halt> {
        let mut kept = Vec::new();
        for (place, name) in namespaces(release).map_err(storage_error)? {
            let live = self.cluster.get(&name).await.map_err(storage_error)?;
            if live.is_some_and(|live| live.annotation(RESOURCE_POLICY) == Some("keep")) {
                kept.push(place);
            }
        }
        match self.database {
            _ if kept.is_empty() => Ok(()),
            None => release.disown(self.cluster, &kept).await.map_err(storage_error),
            Some(database) => {
                release.leave_out(&kept).map_err(storage_error)?;
                database.mark_failed(release, "Being uninstalled").await
            }
        }
    }
}
