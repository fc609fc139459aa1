//! Taking over the NFDeployment CRD that Nephio installed, with its objects.
//!
//! The CRD becomes ours with v1alpha2 not yet served, so nothing needs the webhook and Nephio's
//! controllers go on unharmed. Whoever serves the webhook then finishes the work.

use farside_api::{MANAGED_BY, Object, ObjectRef, kinds, nephio_crds};
use farside_cluster::{Cluster, ClusterError, update_crd};
use serde_json::{Value, json};

use super::{Version, check, convert};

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
    crd.items("/status/storedVersions") == [json!("v1alpha2")]
}

/// Changes nothing unless every object can be converted whole.
pub async fn adopt(cluster: &Cluster) -> Result<Adoption, ClusterError> {
    let mut crd = definition();
    let name = ObjectRef::of_manifest(&crd);
    let found =
        cluster.get(&name).await?.filter(|found| found.label(MANAGED_BY) != Some("farside"));
    let versions = found.iter().flat_map(|found| found.items("/spec/versions"));
    match versions.filter_map(|version| version["name"].as_str()).collect::<Vec<_>>()[..] {
        ["v1alpha1"] => {}
        ref names if names.is_empty() || names.contains(&"v1alpha2") => {
            return Ok(Adoption::NotNeeded);
        }
        ref names => {
            let message = format!(
                "{name} has the versions {}; only v1alpha1 can be adopted",
                names.join(", ")
            );
            return Err(ClusterError::Invalid(message));
        }
    }
    let objects = cluster.list(&kinds::NF_DEPLOYMENT_V1ALPHA1, "", "").await?;
    for object in &objects {
        check(&json!(object)).and_then(|()| convert(json!(object), Version::V1alpha2)).map_err(
            |why| {
                ClusterError::Invalid(format!(
                    "nothing was adopted, as {} would lose fields: {why}",
                    object.reference()
                ))
            },
        )?;
    }
    let versions = &mut crd["spec"]["versions"];
    (versions[0]["served"], versions[0]["storage"], versions[1]["storage"]) =
        (json!(false), json!(false), json!(true));
    update_crd(cluster, crd).await?;
    Ok(Adoption::Begun { objects: objects.len() })
}

/// Stores every object in v1alpha2, after which reading that version needs no webhook.
pub(super) async fn migrate(cluster: &Cluster, crd: &Object) -> Result<(), ClusterError> {
    cluster.await_kind(&kinds::NF_DEPLOYMENT).await?;
    for object in cluster.list(&kinds::NF_DEPLOYMENT, "", "").await? {
        match cluster.merge(&object.reference(), &json!({})).await {
            Err(error) if !error.is_not_found() => return Err(error),
            _ => {}
        }
    }
    cluster
        .merge_status(&crd.reference(), &json!({"status": {"storedVersions": ["v1alpha2"]}}))
        .await
}
