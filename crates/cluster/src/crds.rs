//! Installing our CRDs without touching anyone else's.

use std::time::Duration;

use farside_api::{Kind, MANAGED_BY, Object, ObjectRef, sha256_hex};
use serde_json::{Value, json};

use crate::{Cluster, ClusterError, drop_nulls};

const DIGEST: &str = "farside.dev/digest";

/// Creates the CRDs that are missing, updates those that are ours, and waits until all are served.
pub async fn ensure_crds(cluster: &Cluster, crds: Vec<Value>) -> Result<(), ClusterError> {
    let mut kinds = Vec::new();
    for mut crd in crds {
        let name = ObjectRef::of_manifest(&crd);
        let text = |pointer| crd.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let wanted = text("/spec/versions/0/name");
        let kind = Kind::new(format!("{}/{wanted}", text("/spec/group")), text("/spec/names/kind"));
        match cluster.get(&name).await? {
            Some(found) if found.label(MANAGED_BY) != Some("farside") => {
                let serves = |v: &Value| v["name"] == wanted && v["served"] == true;
                if !found.items("/spec/versions").iter().any(serves) {
                    let way_out = if kind.is(&farside_api::kinds::NF_DEPLOYMENT) {
                        "`farside install --adopt-crds` takes it over, with its objects"
                    } else {
                        "upgrade it, or use another cluster"
                    };
                    return Err(ClusterError::Invalid(format!(
                        "{name} was installed by someone else and does not serve {wanted}; {way_out}"
                    )));
                }
            }
            Some(found) if is_current_crd(&found, &crd) => {}
            Some(_) => update_crd(cluster, crd).await?,
            None => {
                crd["metadata"]["annotations"][DIGEST] = digest(&crd).into();
                drop_nulls(&mut crd);
                cluster.apply("farside", &crd).await?;
            }
        }
        kinds.push(kind);
    }
    for kind in kinds {
        cluster.await_kind(&kind).await?;
    }
    Ok(())
}

fn digest(crd: &Value) -> String {
    sha256_hex(crd.to_string().as_bytes())
}

/// Someone who applies the printed CRD again changes its webhook, and not its digest.
pub fn is_current_crd(found: &Object, crd: &Value) -> bool {
    let conversion = &crd["spec"]["conversion"];
    found.annotation(DIGEST) == Some(&digest(crd))
        && (conversion.is_null() || found.includes(&json!({"spec": {"conversion": conversion}})))
}

/// By a merge patch, in which a null removes a field whoever set it.
pub async fn update_crd(cluster: &Cluster, mut crd: Value) -> Result<(), ClusterError> {
    crd["metadata"]["annotations"][DIGEST] = digest(&crd).into();
    cluster.merge(&ObjectRef::of_manifest(&crd), &crd).await.map(drop)
}

impl Cluster {
    /// Waits for discovery, which cannot be watched, to list the kind of a CRD that was just made.
    pub async fn await_kind(&self, kind: &Kind) -> Result<(), ClusterError> {
        let mut pause = Duration::from_millis(20);
        loop {
            match self.is_namespaced(kind).await {
                Err(ClusterError::UnknownKind(_)) if pause < Duration::from_secs(10) => {
                    tokio::time::sleep(pause).await;
                    pause *= 2;
                }
                result => return result.map(drop),
            }
        }
    }

    /// Waits until every version that a CRD's manifest serves is.
    pub async fn await_crd(&self, crd: &Value) -> Result<(), ClusterError> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let versions = crd["spec"]["versions"].as_array().into_iter().flatten();
        for version in versions.filter(|version| version["served"] == true) {
            let api_version = format!("{}/{}", text(&crd["spec"]["group"]), text(&version["name"]));
            self.await_kind(&Kind::new(api_version, text(&crd["spec"]["names"]["kind"]))).await?;
        }
        Ok(())
    }
}
