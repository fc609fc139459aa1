//! Installing our CRDs without touching anyone else's.

use std::time::Duration;

use farside_api::{Kind, MANAGED_BY, Object, ObjectRef, sha256_hex};
use serde_json::{Value, json};

use crate::{Cluster, ClusterError, drop_nulls};

const DIGEST: &str = "farside.dev/digest";

/// Creates the CRDs that are missing, updates those that are ours, and waits until all are served.
/// If a later Farside wrote one of them, none is changed.
pub async fn ensure_crds(cluster: &Cluster, crds: Vec<Value>) -> Result<(), ClusterError> {
    let (mut kinds, mut present) = (Vec::new(), Vec::new());
    for crd in &crds {
        let name = ObjectRef::of_manifest(crd);
        let found = cluster.get(&name).await?;
        let ours = found.as_ref().filter(|found| found.label(MANAGED_BY) == Some("farside"));
        if let Some(part) = ours.and_then(|found| later_part(found.items("/spec/versions"), crd)) {
            return Err(ClusterError::Invalid(format!(
                "{name} has {part}, so a later Farside wrote it, and this one would lose what is stored there; run that one"
            )));
        }
        present.push(found);
    }
    for (mut crd, found) in crds.into_iter().zip(present) {
        let name = ObjectRef::of_manifest(&crd);
        let text = |pointer| crd.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let wanted = text("/spec/versions/0/name");
        let kind = Kind::new(format!("{}/{wanted}", text("/spec/group")), text("/spec/names/kind"));
        match found {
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

/// A version or a field that `crd` lacks. Farside never removes one, so a later build added it.
fn later_part(versions: &[Value], crd: &Value) -> Option<String> {
    fn later_field(found: &Value, own: &Value) -> Option<String> {
        let mut fields = found["properties"].as_object().into_iter().flatten();
        let named = fields.find_map(|(name, found)| match own["properties"].get(name) {
            Some(own) => Some(format!(".{name}{}", later_field(found, own)?)),
            None => Some(format!(".{name}")),
        });
        named.or_else(|| {
            ["items", "additionalProperties"]
                .iter()
                .find_map(|key| later_field(found.get(key)?, &own[key]))
        })
    }
    versions.iter().find_map(|found| {
        let mut known = crd["spec"]["versions"].as_array().into_iter().flatten();
        let Some(own) = known.find(|own| own["name"] == found["name"]) else {
            return Some(format!("the version {}", found["name"].as_str()?));
        };
        let field =
            later_field(&found["schema"]["openAPIV3Schema"], &own["schema"]["openAPIV3Schema"]);
        Some(format!("the field {}", field?))
    })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_added_shows_a_later_build() {
        let version = |name, spec| json!({"name": name, "schema": {"openAPIV3Schema": {"properties": {"spec": spec}}}});
        let fields = |inner| json!({"properties": {"nodes": {"items": {"properties": inner}}}});
        let own =
            json!({"spec": {"versions": [version("v1", fields(json!({"name": {}, "role": {}})))]}});
        for (found, expected) in [
            (version("v1", fields(json!({"name": {"description": "other"}}))), None),
            (version("v1", fields(json!({"rack": {}}))), Some("the field .spec.nodes.rack")),
            (version("v2", json!({})), Some("the version v2")),
        ] {
            assert_eq!(later_part(&[found], &own).as_deref(), expected);
        }
    }
}
