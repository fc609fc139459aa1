//! Taking over the NFDeployment CRD that Nephio installed, with its objects.
//!
//! The CRD becomes ours with v1alpha2 not yet served, so nothing needs the webhook and Nephio's
//! controllers go on unharmed. Whoever serves the webhook then finishes the work.

use farside_api::{MANAGED_BY, Object, ObjectRef, kinds, nephio_crds};
use farside_cluster::{Cluster, ClusterError, Result, update_crd};
use serde_json::{Value, json};

use super::{Version, check, convert};

farside_api::views! {
    struct CrdSpec { versions: Vec<CrdVersion> }
    struct CrdVersion { name: String }
    struct CrdStatus { stored_versions: Vec<String> }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Adoption {
    /// There is no CRD of someone else's that lacks v1alpha2.
    NotNeeded,
    Begun {
        objects: usize,
    },
}

pub(super) fn definition() -> Value {
    nephio_crds().swap_remove(0)
}

/// Whether v1alpha2 is served, and every object is stored in it.
pub fn is_settled(crd: &Object) -> bool {
    crd.status_view::<CrdStatus>().stored_versions == ["v1alpha2"]
}

/// Changes nothing unless every object can be converted whole.
pub async fn adopt(cluster: &Cluster) -> Result<Adoption> {
    let mut crd = definition();
    let name = ObjectRef::from_manifest(&crd);
    let found =
        cluster.get(&name).await?.filter(|found| found.label(MANAGED_BY) != Some("farside"));
    let versions = found.map(|found| found.spec_view::<CrdSpec>().versions).unwrap_or_default();
    match versions.iter().map(|version| version.name.as_str()).collect::<Vec<_>>()[..] {
        ["v1alpha1"] => {}
        ref names if names.is_empty() || names.contains(&"v1alpha2") => {
            return Ok(Adoption::NotNeeded);
        }
        ref names => {
            let names = names.join(", ");
            let message = format!("{name} has the versions {names}; only v1alpha1 can be adopted");
            return Err(ClusterError::Invalid(message));
        }
    }
    let objects = cluster.list(&kinds::NF_DEPLOYMENT_V1ALPHA1, "", "").await?;
    for object in &objects {
        let manifest = json!(object);
        if let Err(why) = check(&manifest).and_then(|()| convert(manifest, Version::V1alpha2)) {
            let name = object.object_ref();
            let message = format!("nothing was adopted, as {name} would lose fields: {why}");
            return Err(ClusterError::Invalid(message));
        }
    }
    let versions = &mut crd["spec"]["versions"];
    (versions[0]["served"], versions[0]["storage"], versions[1]["storage"]) =
        (json!(false), json!(false), json!(true));
    update_crd(cluster, crd).await?;
    Ok(Adoption::Begun { objects: objects.len() })
}

/// Stores every object in v1alpha2, after which reading that version needs no webhook.
pub(super) async fn migrate(cluster: &Cluster, crd: &Object) -> Result<()> {
    cluster.await_kind(&kinds::NF_DEPLOYMENT).await?;
    for object in cluster.list(&kinds::NF_DEPLOYMENT, "", "").await? {
        match cluster.merge_patch(&object.object_ref(), &json!({})).await {
            Err(error) if !error.is_not_found() => return Err(error),
            _ => {}
        }
    }
    let patch = json!({"status": {"storedVersions": ["v1alpha2"]}});
    cluster.merge_patch_status(&crd.object_ref(), &patch).await
}
