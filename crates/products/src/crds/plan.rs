//! Decides which CRDs to write, or why none may be.

use std::borrow::Borrow;
use std::cmp::Ordering;

use farside_api::{Error, Kind, Object, Result, permanent, views};
use farside_manifest::VersionRange;
use serde::{Deserialize, Serialize};

/// Names the product that owns a CRD.
pub(crate) const PRODUCT_LABEL: &str = "farside.dev/product";
pub(super) const VERSION_ANNOTATION: &str = "farside.dev/product-version";

/// Enough of a product's CRDs to check a cluster's against.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RequiredCrds {
    pub(crate) product: String,
    pub(crate) version: String,
    pub(crate) crds: Vec<RequiredCrd>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RequiredCrd {
    pub name: String,
    /// The served versions. It is empty if the product does not include the CRD.
    pub(super) served: Vec<String>,
    pub(super) scope: String,
    pub(super) shared: Option<SharedCrdPolicy>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct SharedCrdPolicy {
    pub name: String,
    pub accepts: String,
    pub annotation: String,
}

views! {
    /// A CRD's spec, without its schemas. A field of the wrong type is left for the API server to report.
    pub(crate) struct CrdView {
        group: String,
        scope: String,
        names: CrdNames,
        versions: Vec<CrdVersion>,
    }
    struct CrdNames { kind: String }
    struct CrdVersion { name: Option<String>, served: bool, storage: bool }
    struct CrdStatusView { stored_versions: Vec<String> }
}

impl CrdView {
    pub fn new(crd: &Object) -> Self {
        let mut view: Self = crd.spec_view();
        view.versions.retain(|version| version.served);
        view
    }

    /// In the storage version, if that is served.
    pub fn served_kind(self) -> Kind {
        let version = self.versions.into_iter().max_by_key(|version| version.storage);
        let version = version.and_then(|version| version.name).unwrap_or_default();
        Kind::new(format!("{}/{version}", self.group), self.names.kind)
    }
}

impl SharedCrdPolicy {
    pub fn check_version(&self, crd: &Object) -> Result<()> {
        let Self { name, accepts, annotation } = self;
        let found = crd.annotation(annotation);
        let range = VersionRange::parse(accepts).map_err(Error::permanent)?;
        if range.highest(found, |version| version).is_none() {
            let found = found.map_or(format!("no annotation {annotation}"), String::from);
            return Err(permanent!("found {found}; needs {name} {accepts}"));
        }
        Ok(())
    }
}

impl RequiredCrd {
    pub(super) fn new(crd: &Object, shared: Option<SharedCrdPolicy>) -> Self {
        let view = CrdView::new(crd);
        let served = view.versions.into_iter().filter_map(|version| version.name).collect();
        Self { name: crd.name().into(), served, scope: view.scope, shared }
    }
}

impl RequiredCrds {
    /// The CRDs to create or upgrade.
    pub(crate) fn plan(&self, installed: &[impl Borrow<Object>]) -> Result<Vec<&RequiredCrd>> {
        let mut writes = Vec::new();
        let mut conflicts = Vec::new();
        for crd in &self.crds {
            let found = installed.iter().map(Borrow::borrow).find(|found| found.name() == crd.name);
            match self.needs_write(crd, found) {
                Ok(needs_write) => writes.extend(needs_write.then_some(crd)),
                Err(error) => conflicts.push(format!("the CRD {}: {error}", crd.name)),
            }
        }
        if conflicts.is_empty() { Ok(writes) } else { Err(Error::permanent(conflicts.join(". "))) }
    }

    fn needs_write(&self, required: &RequiredCrd, installed: Option<&Object>) -> Result<bool> {
        let installed = match (installed, &required.shared) {
            (None, Some(SharedCrdPolicy { name, accepts, .. })) if required.served.is_empty() => {
                return Err(permanent!("found none; needs {name} {accepts}; install it"));
            }
            (None, _) => return Ok(true),
            (Some(crd), _) if crd.is_deleting() => {
                return Err(permanent!("it is being deleted; let that finish"));
            }
            (Some(crd), Some(policy)) => {
                let advise =
                    |error| permanent!("{error}; others may use it, so change it yourself");
                return policy.check_version(crd).map(|()| false).map_err(advise);
            }
            (Some(crd), None) => crd,
        };
        let Self { product, version, .. } = self;
        let is_ours = installed.label(PRODUCT_LABEL) == Some(product);
        let current = installed.annotation(VERSION_ANNOTATION).filter(|_| is_ours);
        let found = current.map(|current| format!("that of {current}"));
        let found = found.as_deref().unwrap_or("one that someone else installed");
        let versions = format!("found {found}; needs that of {product} {version}");
        let parse = |text: &str| semver::Version::parse(text).ok();
        let RequiredCrd { served, scope, .. } = RequiredCrd::new(installed, None);
        match current.and_then(parse).zip(parse(version)).map(|(a, b)| a.cmp_precedence(&b)) {
            // Manual edits to it stay.
            Some(Ordering::Equal) => Ok(false),
            Some(Ordering::Less) => {
                let stored = installed.status_view::<CrdStatusView>().stored_versions;
                match stored.iter().find(|version| !required.served.contains(version)) {
                    Some(old) => Err(permanent!(
                        "{versions}, which would strand objects stored as {old}; store them again in a version that it serves, and take {old} out of the CRD's status.storedVersions"
                    )),
                    None if scope != required.scope => Err(permanent!(
                        "{versions}, whose other scope would strand its objects; save them, and delete the CRD"
                    )),
                    None => Ok(true),
                }
            }
            _ => match required.served.iter().find(|version| !served.contains(version)) {
                None => Ok(false),
                Some(missing) => Err(permanent!(
                    "{versions}, which serves {missing}; a newer or foreign CRD is never replaced, so change it yourself, or choose a version that suits it"
                )),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn crd(version: &str, serves: &str, overrides: Value) -> Object {
        let versions: Vec<_> =
            serves.split(' ').map(|name| json!({"name": name, "served": true})).collect();
        let metadata = json!({"name": "a", "labels": {PRODUCT_LABEL: "p"}, "annotations": {VERSION_ANNOTATION: version, "bundle": version}});
        let mut crd = json!({"metadata": metadata, "spec": {"scope": "Namespaced", "versions": versions}, "status": {"storedVersions": [serves.split(' ').next()]}});
        farside_manifest::merge_values(&mut crd, overrides);
        Object::from_value(crd).unwrap()
    }

    #[test]
    fn each_crd_is_written_left_or_refused() {
        let ours = |version, serves| Some(crd(version, serves, json!({})));
        let foreign = |serves| {
            Some(crd("1.0.0", serves, json!({"metadata": {"labels": {PRODUCT_LABEL: "other"}}})))
        };
        let policy = Some(SharedCrdPolicy {
            name: "Gateway API".into(),
            accepts: ">=1.2 <2".into(),
            annotation: "bundle".into(),
        });
        let unserved = "found that of 2.0.0; needs that of p 1.10.0, which serves v2";
        let stranded =
            "found that of 1.0.0; needs that of p 1.10.0, which would strand objects stored as v1";
        for (shared, found, expected) in [
            (&None, None, "1"),
            (&None, ours("1.9.0", "v2"), "1"),
            (&None, ours("1.10.0-rc.1", "v2"), "1"),
            (&None, ours("1.10.0", "edited"), "0"),
            (&None, ours("2.0.0", "v3 v2"), "0"),
            (&None, ours("2.0.0", "v3"), unserved),
            (&None, ours("1.0.0", "v1 v2"), stranded),
            (&None, Some(crd("1.0.0", "v2", json!({"spec": {"scope": "Cluster"}}))), "other scope"),
            (&None, foreign("v2"), "0"),
            (&None, foreign("v1"), "someone else installed"),
            (&policy, None, "1"),
            (&policy, ours("v1.2.0", "v1"), "0"),
            (&policy, ours("v1.1.0", "v2"), "found v1.1.0; needs Gateway API >=1.2 <2"),
            (&policy, ours("v2.0.0", "v2"), "found v2.0.0"),
        ] {
            let needs = RequiredCrds {
                product: "p".into(),
                version: "1.10.0".into(),
                crds: vec![RequiredCrd::new(&crd("", "v2", json!({})), shared.clone())],
            };
            match needs.plan(found.as_slice()) {
                Ok(writes) => assert_eq!(writes.len().to_string(), expected, "{found:?}"),
                Err(e) => assert!(expected.len() > 1 && e.message().contains(expected), "{e}"),
            }
        }
    }
}
