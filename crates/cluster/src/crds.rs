//! Installing our CRDs without touching anyone else's.

use std::time::Duration;

use farside_api::{Kind, MANAGED_BY, Object, ObjectRef, sha256_hex};
use serde_json::{Value, json};

use crate::{Cluster, ClusterError, Result, drop_nulls};

const DIGEST: &str = "farside.dev/digest";

/// Creates the CRDs that are missing, updates those that are ours, and waits until all are served.
/// If a later Farside wrote one of them, none is changed.
pub async fn ensure_crds(cluster: &Cluster, crds: Vec<Value>) -> Result<()> {
    let mut kinds = Vec::new();
    let mut present = Vec::new();
    for crd in &crds {
        let name = ObjectRef::from_manifest(crd);
        let found = cluster.get(&name).await?;
        let ours = found.as_ref().filter(|found| is_ours(found));
        if let Some(part) =
            ours.and_then(|found| unknown_version_or_field(found.items("/spec/versions"), crd))
        {
            return Err(ClusterError::Invalid(format!(
                "{name} has {part}, so a later Farside wrote it, and this one would lose what is stored there; run that one"
            )));
        }
        present.push(found);
    }
    for (mut crd, found) in crds.into_iter().zip(present) {
        let name = ObjectRef::from_manifest(&crd);
        let text = |pointer| crd.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let wanted = text("/spec/versions/0/name");
        let kind = Kind::new(format!("{}/{wanted}", text("/spec/group")), text("/spec/names/kind"));
        match found {
            Some(found) if !is_ours(&found) => {
                let serves = |v: &Value| v["name"] == wanted && v["served"] == true;
                if !found.items("/spec/versions").iter().any(serves) {
                    let advice = if kind.is(&farside_api::kinds::NF_DEPLOYMENT) {
                        "`farside install --adopt-crds` takes it over, with its objects"
                    } else {
                        "upgrade it, or use another cluster"
                    };
                    return Err(ClusterError::Invalid(format!(
                        "{name} was installed by someone else and does not serve {wanted}; {advice}"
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

/// Installing Flux replaces our CRDs of its kinds, and leaves our label on them.
fn is_ours(crd: &Object) -> bool {
    let is_fluxs = crd.name().ends_with(".toolkit.fluxcd.io")
        && crd.annotation("controller-gen.kubebuilder.io/version").is_some();
    crd.label(MANAGED_BY) == Some("farside") && !is_fluxs
}

/// A version or a field that `crd` lacks. Farside never removes one, so a later build added it.
fn unknown_version_or_field(versions: &[Value], crd: &Value) -> Option<String> {
    fn unknown_field(found: &Value, known_here: &Value) -> Option<String> {
        let mut fields = found["properties"].as_object().into_iter().flatten();
        let named = fields.find_map(|(name, found)| match known_here["properties"].get(name) {
            Some(known_here) => Some(format!(".{name}{}", unknown_field(found, known_here)?)),
            None => Some(format!(".{name}")),
        });
        let nested = |key| unknown_field(found.get(key)?, &known_here[key]);
        named.or_else(|| nested("items")).or_else(|| nested("additionalProperties"))
    }
    versions.iter().find_map(|found| {
        let mut known = crd["spec"]["versions"].as_array().into_iter().flatten();
        let Some(known_here) = known.find(|known_here| known_here["name"] == found["name"]) else {
            return Some(format!("the version {}", found["name"].as_str()?));
        };
        let [found, known_here] =
            [found, known_here].map(|version| &version["schema"]["openAPIV3Schema"]);
        Some(format!("the field {}", unknown_field(found, known_here)?))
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
pub async fn update_crd(cluster: &Cluster, mut crd: Value) -> Result<()> {
    crd["metadata"]["annotations"][DIGEST] = digest(&crd).into();
    cluster.merge_patch(&ObjectRef::from_manifest(&crd), &crd).await.map(drop)
}

impl Cluster {
    /// Waits for discovery, which cannot be watched, to list the kind of a CRD that was just made.
    pub async fn await_kind(&self, kind: &Kind) -> Result<()> {
        let mut delay = Duration::from_millis(20);
        loop {
            match self.is_namespaced(kind).await {
                Err(ClusterError::UnknownKind(_)) if delay < Duration::from_secs(10) => {
                    tokio::time::sleep(delay).await;
                    delay *= 2;
                }
                result => return result.map(drop),
            }
        }
    }

    /// Waits until every version that a CRD's manifest serves is.
    pub async fn await_crd(&self, crd: &Value) -> Result<()> {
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
        let known_here =
            json!({"spec": {"versions": [version("v1", fields(json!({"name": {}, "role": {}})))]}});
        for (found, expected) in [
            (version("v1", fields(json!({"name": {"description": "other"}}))), None),
            (version("v1", fields(json!({"rack": {}}))), Some("the field .spec.nodes.rack")),
            (version("v2", json!({})), Some("the version v2")),
        ] {
            assert_eq!(unknown_version_or_field(&[found], &known_here).as_deref(), expected);
        }
    }
}
