//! Which CRDs to write, or why none may be.

use farside_api::Object;
use farside_manifest::VersionRange;
use serde::{Deserialize, Serialize};

/// The label that names the product which owns a CRD, and the annotation with that one's version.
pub(crate) const PRODUCT: &str = "farside.dev/product";
pub(super) const VERSION: &str = "farside.dev/product-version";

/// Enough of a product's CRDs to judge a cluster's.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Needs {
    pub(crate) product: String,
    pub(crate) version: String,
    pub(crate) crds: Vec<Need>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Need {
    pub name: String,
    /// None are, if the product does not bring it.
    pub(super) served: Vec<String>,
    pub(super) scope: String,
    pub(super) shared: Option<Sharing>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Sharing {
    pub name: String,
    pub accepts: String,
    pub annotation: String,
}

fn served(crd: &Object) -> Vec<String> {
    let all = crd.items("/spec/versions").iter().filter(|own| own["served"] == true);
    all.filter_map(|own| Some(own["name"].as_str()?.into())).collect()
}

impl Sharing {
    pub fn admits(&self, crd: &Object) -> Result<(), String> {
        let (Self { name, accepts, annotation }, found) = (self, crd.annotation(&self.annotation));
        if VersionRange::parse(accepts)?.highest(found, |version| version).is_none() {
            let found = found.map_or(format!("no annotation {annotation}"), String::from);
            return Err(format!("found {found}; needs {name} {accepts}"));
        }
        Ok(())
    }
}

impl Need {
    pub(super) fn of(crd: &Object, shared: Option<Sharing>) -> Self {
        Self {
            name: crd.name().into(),
            served: served(crd),
            scope: crd.text("/spec/scope").unwrap_or_default().into(),
            shared,
        }
    }
}

impl Needs {
    /// Those to create or upgrade.
    pub(crate) fn plan<'a>(
        &self,
        find: impl Fn(&str) -> Option<&'a Object>,
    ) -> Result<Vec<&Need>, String> {
        let (mut writes, mut obstacles) = (Vec::new(), Vec::new());
        for need in &self.crds {
            match self.is_to_write(need, find(&need.name)) {
                Ok(is_to_write) => writes.extend(is_to_write.then_some(need)),
                Err(why) => obstacles.push(format!("the CRD {}: {why}", need.name)),
            }
        }
        if obstacles.is_empty() { Ok(writes) } else { Err(obstacles.join(". ")) }
    }

    fn is_to_write(&self, need: &Need, found: Option<&Object>) -> Result<bool, String> {
        let found = match (found, &need.shared) {
            (None, Some(Sharing { name, accepts, .. })) if need.served.is_empty() => {
                return Err(format!("found none; needs {name} {accepts}; install it"));
            }
            (None, _) => return Ok(true),
            (Some(found), _) if found.is_deleting() => {
                return Err("it is being deleted; let that finish".into());
            }
            (Some(found), Some(sharing)) => {
                let way_out = |why| format!("{why}; others may use it, so change it yourself");
                return sharing.admits(found).map(|()| false).map_err(way_out);
            }
            (Some(found), None) => found,
        };
        let parse = |text: &str| semver::Version::parse(text).ok();
        let stamp =
            found.annotation(VERSION).filter(|_| found.label(PRODUCT) == Some(&self.product));
        let versions = format!(
            "found {}; needs that of {} {}",
            stamp.map_or("one that someone else installed".into(), |own| format!("that of {own}")),
            self.product,
            self.version
        );
        let order = stamp
            .and_then(parse)
            .zip(parse(&self.version))
            .map(|(has, wanted)| has.cmp_precedence(&wanted));
        match order {
            // Whatever has been done to it by hand stays.
            Some(std::cmp::Ordering::Equal) => Ok(false),
            Some(std::cmp::Ordering::Less) => {
                let mut stored =
                    found.items("/status/storedVersions").iter().filter_map(|own| own.as_str());
                match stored.find(|own| !need.served.iter().any(|kept| kept == own)) {
                    Some(old) => Err(format!(
                        "{versions}, which would strand objects stored as {old}; store them again in a version that it serves, and take {old} out of the CRD's status.storedVersions"
                    )),
                    None if found.text("/spec/scope") != Some(&need.scope) => Err(format!(
                        "{versions}, whose other scope would strand its objects; save them, and delete the CRD"
                    )),
                    None => Ok(true),
                }
            }
            _ => match need.served.iter().find(|own| !served(found).contains(own)) {
                None => Ok(false),
                Some(lacking) => Err(format!(
                    "{versions}, which serves {lacking}; a newer or foreign CRD is never replaced, so change it yourself, or choose a version that suits it"
                )),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn crd(stamp: &str, serves: &str, more: Value) -> Object {
        let versions: Vec<_> =
            serves.split(' ').map(|name| json!({"name": name, "served": true})).collect();
        let metadata = json!({"name": "a", "labels": {PRODUCT: "p"}, "annotations": {VERSION: stamp, "bundle": stamp}});
        let mut crd = json!({"metadata": metadata, "spec": {"scope": "Namespaced", "versions": versions}, "status": {"storedVersions": [serves.split(' ').next()]}});
        farside_manifest::merge_values(&mut crd, more);
        Object::from_value(crd).unwrap()
    }

    #[test]
    fn each_crd_is_written_left_or_refused() {
        let plain = |stamp, serves| Some(crd(stamp, serves, json!({})));
        let foreign = |serves| {
            Some(crd("1.0.0", serves, json!({"metadata": {"labels": {PRODUCT: "other"}}})))
        };
        let sharing = Some(Sharing {
            name: "Gateway API".into(),
            accepts: ">=1.2 <2".into(),
            annotation: "bundle".into(),
        });
        for (shared, found, expected) in [
            (&None, None, "1"),
            (&None, plain("1.9.0", "v2"), "1"),
            (&None, plain("1.10.0-rc.1", "v2"), "1"),
            (&None, plain("1.10.0", "edited"), "0"),
            (&None, plain("2.0.0", "v3 v2"), "0"),
            (
                &None,
                plain("2.0.0", "v3"),
                "found that of 2.0.0; needs that of p 1.10.0, which serves v2",
            ),
            (
                &None,
                plain("1.0.0", "v1 v2"),
                "found that of 1.0.0; needs that of p 1.10.0, which would strand objects stored as v1",
            ),
            (&None, Some(crd("1.0.0", "v2", json!({"spec": {"scope": "Cluster"}}))), "other scope"),
            (&None, foreign("v2"), "0"),
            (&None, foreign("v1"), "someone else installed"),
            (&sharing, None, "1"),
            (&sharing, plain("v1.2.0", "v1"), "0"),
            (&sharing, plain("v1.1.0", "v2"), "found v1.1.0; needs Gateway API >=1.2 <2"),
            (&sharing, plain("v2.0.0", "v2"), "found v2.0.0"),
        ] {
            let needs = Needs {
                product: "p".into(),
                version: "1.10.0".into(),
                crds: vec![Need::of(&crd("", "v2", json!({})), shared.clone())],
            };
            match needs.plan(|_| found.as_ref()) {
                Ok(writes) => assert_eq!(writes.len().to_string(), expected, "{found:?}"),
                Err(why) => assert!(expected.len() > 1 && why.contains(expected), "{why}"),
            }
        }
    }
}
