//! Which objects are a release's to delete.

use farside_api::flux::ReleaseAddress;
use farside_api::{Object, ObjectRef};
use farside_cluster::{Cluster, ClusterError};

use super::helm::Helm;

pub(super) const RELEASE_NAME: &str = "meta.helm.sh/release-name";
pub(super) const RELEASE_NAMESPACE: &str = "meta.helm.sh/release-namespace";
/// With `keep` on the live object, no upgrade or rollback deletes it.
pub(super) const RESOURCE_POLICY: &str = "helm.sh/resource-policy";

/// Whether Helm has marked `live` as this release's.
pub(super) fn is_owned_by(live: &Object, address: &ReleaseAddress) -> bool {
    live.annotation(RELEASE_NAME) == Some(&address.name)
        && live.annotation(RELEASE_NAMESPACE) == Some(&address.namespace)
}

/// Takes the namespace from the names of cluster-scoped objects, so that each has only one name.
pub(super) async fn scoped(
    cluster: &Cluster,
    mut names: Vec<ObjectRef>,
) -> Result<Vec<ObjectRef>, ClusterError> {
    for name in &mut names {
        let mut scope = cluster.is_namespaced(&name.kind).await;
        if let Err(ClusterError::UnknownKind(kind)) = &scope {
            let Some(served) = cluster.served_version(kind).await? else { continue };
            name.kind = served;
            scope = cluster.is_namespaced(&name.kind).await;
        }
        if !scope? {
            name.namespace.clear();
        }
    }
    Ok(names)
}

impl Helm<'_> {
    /// Deletes an object that the release no longer has, unless it is to be kept, or another
    /// release has taken it over.
    pub async fn delete_dropped(
        &self,
        name: &ObjectRef,
        may_delete: impl Fn(&Object) -> bool,
    ) -> Result<(), ClusterError> {
        if let Some(live) = self.cluster.get(name).await?
            && (is_owned_by(&live, self.address) || live.annotation(RELEASE_NAME).is_none())
            && live.annotation(RESOURCE_POLICY) != Some("keep")
            && may_delete(&live)
        {
            self.cluster.delete(name).await?;
        }
        Ok(())
    }
}
