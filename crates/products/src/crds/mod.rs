//! A product's CRDs: gathering them, and the installer that a Job runs. `plan` decides.

mod plan;

use farside_api::product::{Crds, ProductSpec};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::{Cluster, ClusterError};
use farside_manifest::{Tree, VersionRange, parse_rendered};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::plan::Needs;
pub(crate) use self::plan::PRODUCT;
use self::plan::{Need, Sharing, VERSION};
use crate::{Depot, Jobs, MANAGER};

const GATEWAY_API: &str = "gateway.networking.k8s.io";
/// The one file in what a Job is given. Its name gives the version of the format.
const FILE: &str = "v1.json";

/// What a product needs, and the manifests that it brings.
#[derive(Default, Serialize, Deserialize)]
pub struct Bundle {
    pub needs: Needs,
    manifests: Vec<Value>,
}

/// Each source, its place in the Product, and how its CRDs are shared.
fn sources(spec: &ProductSpec) -> impl Iterator<Item = (&Crds, String, Option<Sharing>)> {
    let shared = spec.shared_crds.iter().enumerate().map(|(at, own)| {
        let annotation =
            own.version_annotation.clone().unwrap_or(format!("{GATEWAY_API}/bundle-version"));
        let sharing = Sharing { name: own.name.clone(), accepts: own.accepts.clone(), annotation };
        (&own.crds, format!("spec.sharedCrds[{at}].crds"), Some(sharing))
    });
    [(&spec.crds, "spec.crds".into(), None)].into_iter().chain(shared)
}

pub(crate) fn has_charts(spec: &ProductSpec) -> bool {
    sources(spec).any(|(crds, ..)| !crds.charts.is_empty())
}

fn crds_of(chart: &Tree) -> Result<Vec<Value>, String> {
    let mut all = Vec::new();
    for (path, content) in chart.under("crds").chain(chart.under("templates")) {
        let text = String::from_utf8_lossy(content);
        if text.contains("CustomResourceDefinition")
            && [".yaml", ".yml", ".json"].iter().any(|end| path.ends_with(end))
        {
            if path.starts_with("templates/") && text.contains("{{") {
                return Err(format!("its {path} is a template; give its CRDs as manifests"));
            }
            all.extend(parse_rendered(content).map_err(|error| format!("its {path}: {error}"))?);
        }
    }
    all.retain(|manifest| manifest["kind"] == *kinds::CRD.name);
    if all.is_empty() { Err("it holds no CRD".into()) } else { Ok(all) }
}

impl Bundle {
    fn add(&mut self, manifest: Value, shared: &Option<Sharing>) -> Result<(), String> {
        let crd = Object::from_value(manifest.clone()).map_err(|error| error.to_string())?;
        let need = Need::of(&crd, shared.clone());
        match () {
            _ if crd.type_of() != kinds::CRD || crd.name().is_empty() || need.served.is_empty() => {
                return Err(format!(
                    "it must be a CRD of {}, with a name and a served version",
                    kinds::CRD.api_version
                ));
            }
            _ if shared.is_none() && crd.name().ends_with(GATEWAY_API) => {
                return Err("others use Gateway API's CRDs; put them in sharedCrds".into());
            }
            _ if self.needs.crds.iter().any(|other| other.name == need.name) => {
                return Err(format!("{} is there twice; remove one", need.name));
            }
            _ => shared.iter().try_for_each(|sharing| sharing.admits(&crd))?,
        }
        self.needs.crds.push(need);
        self.manifests.push(manifest);
        Ok(())
    }

    /// All but what charts hold.
    pub(crate) fn inline(spec: &ProductSpec) -> Result<Self, String> {
        let needs =
            Needs { product: spec.name.clone(), version: spec.version.clone(), crds: Vec::new() };
        let mut bundle = Self { needs, manifests: Vec::new() };
        for (at, own) in spec.shared_crds.iter().enumerate() {
            VersionRange::parse(&own.accepts)
                .map_err(|why| format!("spec.sharedCrds[{at}].accepts: {why}"))?;
        }
        for (crds, place, shared) in sources(spec) {
            for (at, manifest) in crds.manifests.iter().enumerate() {
                bundle
                    .add(manifest.clone(), &shared)
                    .map_err(|why| format!("{place}.manifests[{at}]: {why}"))?;
            }
        }
        for (own, (.., shared)) in spec.shared_crds.iter().zip(sources(spec).skip(1)) {
            bundle.needs.crds.extend(own.requires.iter().map(|name| Need {
                name: name.clone(),
                shared: shared.clone(),
                ..Need::default()
            }));
        }
        Ok(bundle)
    }

    pub async fn gather(spec: &ProductSpec, depot: &Depot) -> Result<Self, String> {
        let mut bundle = Self::inline(spec)?;
        let all: Vec<_> = sources(spec).collect();
        for (crds, _, shared) in all {
            for chart in &crds.charts {
                let found = crds_of(&depot.chart(chart).await?);
                let added = found.and_then(|all| {
                    all.into_iter().try_for_each(|manifest| bundle.add(manifest, &shared))
                });
                added
                    .map_err(|why| format!("the chart {}@{}: {why}", chart.name, chart.version))?;
            }
        }
        Ok(bundle)
    }

    pub(crate) async fn install_by_job(&self, jobs: &Jobs) -> Result<(), String> {
        let mut files = Tree::default();
        files.insert(FILE, json!(self).to_string()).map_err(|error| error.to_string())?;
        let rule = json!({"apiGroups": [kinds::CRD.group()], "resources": ["customresourcedefinitions"], "verbs": ["get", "create", "patch"]});
        let pod = jobs.account(crate::jobs::CRD_INSTALLER, json!([rule])).await?;
        jobs.run_on::<Vec<String>>("crds", pod, &files.pack().map_err(|error| error.to_string())?)
            .await
            .map(drop)
    }

    /// What that Job does with its file. It gives the names of those that it wrote.
    pub async fn install(cluster: &Cluster, file: &[u8]) -> Result<Vec<String>, String> {
        let files = Tree::unpack(file).map_err(|error| error.to_string())?;
        let Self { needs, manifests } = serde_json::from_slice(files.get(FILE).unwrap_or_default())
            .map_err(|_| "its input is from another version of Farside")?;
        let found = needs.look_up(cluster).await?;
        let (mut writes, failed) = (Vec::new(), |name: &str, error: ClusterError| {
            let has = found
                .iter()
                .find(|own| own.name() == name)
                .map_or("none", |own| own.annotation(VERSION).unwrap_or("an unknown version"));
            format!(
                "{name}: found {has}; needs that of {} {}, which was refused: {error}",
                needs.product, needs.version
            )
        });
        // One that is refused keeps the others from changing.
        for need in needs.plan(|name| found.iter().find(|own| own.name() == name))? {
            let mut manifest = manifests
                .iter()
                .find(|own| own["metadata"]["name"] == *need.name)
                .cloned()
                .unwrap_or_default();
            if need.shared.is_none() {
                farside_manifest::merge_values(
                    &mut manifest,
                    json!({"metadata": {"labels": {PRODUCT: needs.product}, "annotations": {VERSION: needs.version}}}),
                );
            }
            // Another instance's Job may be writing a newer one.
            if let Some(old) = found.iter().find(|own| own.name() == need.name) {
                manifest["metadata"]["resourceVersion"] = json!(old.metadata.resource_version);
            }
            cluster
                .rehearse(MANAGER, &manifest)
                .await
                .map_err(|error| failed(&need.name, error))?;
            writes.push((need.name.clone(), manifest));
        }
        for (name, manifest) in &writes {
            cluster.apply(MANAGER, manifest).await.map_err(|error| failed(name, error))?;
        }
        Ok(writes.into_iter().map(|(name, _)| name).collect())
    }
}

impl Needs {
    async fn look_up(&self, cluster: &Cluster) -> Result<Vec<Object>, String> {
        let mut found = Vec::new();
        for need in &self.crds {
            found.extend(
                cluster
                    .get(&ObjectRef::new(kinds::CRD, "", &need.name))
                    .await
                    .map_err(|error| error.to_string())?,
            );
        }
        Ok(found)
    }

    /// How many the installer would write, or why it would refuse.
    pub async fn rehearse(&self, cluster: &Cluster) -> Result<usize, String> {
        let found = self.look_up(cluster).await?;
        Ok(self.plan(|name| found.iter().find(|own| own.name() == name))?.len())
    }
}
