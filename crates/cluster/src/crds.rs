//! Installing our CRDs without touching anyone else's.

use std::sync::Arc;
use std::time::Duration;

use farside_api::{Kind, MANAGED_BY, ObjectRef, sha256_hex};
use serde_json::Value;

use crate::{Cluster, ClusterError};

const DIGEST: &str = "farside.dev/digest";

/// Creates the CRDs that are missing, updates those that are ours, and waits until all are served.
pub async fn ensure_crds(cluster: &Arc<Cluster>, crds: Vec<Value>) -> Result<(), ClusterError> {
    let mut kinds = Vec::new();
    for mut crd in crds {
        let name = ObjectRef::of_manifest(&crd);
        let digest = sha256_hex(crd.to_string().as_bytes());
        let text = |pointer| crd.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let version = format!("{}/{}", text("/spec/group"), text("/spec/versions/0/name"));
        kinds.push(Kind::new(&version, text("/spec/names/kind")));
        match cluster.get(&name).await? {
            Some(found) if found.label(MANAGED_BY) != Some("farside") => {
                let wanted = text("/spec/versions/0/name");
                let serves = |v: &Value| v["name"] == wanted && v["served"] == true;
                if !found.items("/spec/versions").iter().any(serves) {
                    return Err(ClusterError::Invalid(format!(
                        "{name} was installed by someone else and does not serve {version}; upgrade it, or use another cluster as the hub"
                    )));
                }
            }
            Some(found) if found.annotation(DIGEST) == Some(&digest) => {}
            _ => {
                crd["metadata"]["annotations"][DIGEST] = digest.into();
                cluster.apply("farside", &crd).await?;
            }
        }
    }
    for kind in kinds {
        cluster.await_kind(&kind).await?;
    }
    Ok(())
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
}
