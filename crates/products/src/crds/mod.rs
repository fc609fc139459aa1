//! Collects a product's CRDs, and installs them from a Job. `plan` decides which to write.

mod plan;

use farside_api::product::{CrdSources, ProductSpec, SharedCrds};
use farside_api::{Error, Object, ObjectRef, Result, kinds, permanent};
use farside_cluster::{Cluster, ClusterError};
use farside_manifest::{Tree, VersionRange, merge_values, parse_rendered};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::plan::RequiredCrds;
pub(crate) use self::plan::{CrdView, PRODUCT_LABEL};
use self::plan::{RequiredCrd, SharedCrdPolicy, VERSION_ANNOTATION};
use crate::jobs::{CRD_INSTALLER_ACCOUNT, policy_rule};
use crate::{Jobs, MANAGER, RegistryClient};

const GATEWAY_API: &str = "gateway.networking.k8s.io";
/// The one file in the Job's input. Its name gives the version of the format.
const INPUT_FILE: &str = "v1.json";

/// The CRDs that a product requires, and the manifests of those that it includes.
#[derive(Default, Serialize, Deserialize)]
pub struct Bundle {
    pub needs: RequiredCrds,
    manifests: Vec<Value>,
}

fn policy(shared: &SharedCrds) -> Option<SharedCrdPolicy> {
    let SharedCrds { name, accepts, version_annotation, .. } = shared;
    let annotation = version_annotation.clone().unwrap_or(format!("{GATEWAY_API}/bundle-version"));
    Some(SharedCrdPolicy { name: name.clone(), accepts: accepts.clone(), annotation })
}

/// Each source of CRDs, its field path in the Product, and its policy if they are shared.
fn sources(spec: &ProductSpec) -> Vec<(&CrdSources, String, Option<SharedCrdPolicy>)> {
    let mut all = vec![(&spec.crds, "spec.crds".into(), None)];
    for (index, shared) in spec.shared_crds.iter().enumerate() {
        all.push((&shared.crds, format!("spec.sharedCrds[{index}].crds"), policy(shared)));
    }
    all
}

pub(crate) fn has_charts(spec: &ProductSpec) -> bool {
    sources(spec).iter().any(|(crds, ..)| !crds.charts.is_empty())
}

fn crds_in_chart(chart: &Tree) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for (path, content) in chart.under("crds").chain(chart.under("templates")) {
        let text = String::from_utf8_lossy(content);
        let is_manifest = [".yaml", ".yml", ".json"].iter().any(|suffix| path.ends_with(suffix));
        if is_manifest && text.contains("CustomResourceDefinition") {
            if path.starts_with("templates/") && text.contains("{{") {
                return Err(permanent!("its {path} is a template; give its CRDs as manifests"));
            }
            all.extend(parse_rendered(content).map_err(|error| permanent!("its {path}: {error}"))?);
        }
    }
    all.retain(|manifest| ObjectRef::from_manifest(manifest).kind.name == kinds::CRD.name);
    if all.is_empty() { Err(permanent!("it holds no CRD")) } else { Ok(all) }
}

impl Bundle {
    fn add(&mut self, manifest: Value, policy: &Option<SharedCrdPolicy>) -> Result<()> {
        let crd = Object::from_value(manifest.clone())?;
        let required = RequiredCrd::new(&crd, policy.clone());
        if crd.gvk() != kinds::CRD || crd.name().is_empty() || required.served.is_empty() {
            let api = kinds::CRD.api_version;
            return Err(permanent!("it must be a CRD of {api}, with a name and a served version"));
        }
        if policy.is_none() && crd.name().ends_with(GATEWAY_API) {
            return Err(permanent!("others use Gateway API's CRDs; put them in sharedCrds"));
        }
        if self.needs.crds.iter().any(|other| other.name == required.name) {
            return Err(permanent!("{} is there twice; remove one", required.name));
        }
        policy.iter().try_for_each(|policy| policy.check_version(&crd))?;
        self.needs.crds.push(required);
        self.manifests.push(manifest);
        Ok(())
    }

    /// Every CRD but those in charts.
    pub(crate) fn from_inline(spec: &ProductSpec) -> Result<Self> {
        let mut bundle = Self::default();
        bundle.needs.product.clone_from(&spec.name);
        bundle.needs.version.clone_from(&spec.version);
        for (index, shared) in spec.shared_crds.iter().enumerate() {
            VersionRange::parse(&shared.accepts)
                .map_err(|error| permanent!("spec.sharedCrds[{index}].accepts: {error}"))?;
        }
        for (crds, path, policy) in sources(spec) {
            for (index, manifest) in crds.manifests.iter().enumerate() {
                let added = bundle.add(manifest.clone(), &policy);
                added.map_err(|error| error.context(format!("{path}.manifests[{index}]")))?;
            }
        }
        for shared in &spec.shared_crds {
            let require = |name| RequiredCrd { name, shared: policy(shared), ..Default::default() };
            bundle.needs.crds.extend(shared.requires.iter().cloned().map(require));
        }
        Ok(bundle)
    }

    /// Every CRD, with those in charts fetched from the registry.
    pub async fn fetch(spec: &ProductSpec, registry: &RegistryClient) -> Result<Self> {
        let mut bundle = Self::from_inline(spec)?;
        for (crds, _, policy) in sources(spec) {
            for chart in &crds.charts {
                let name = format!("the chart {}@{}", chart.name, chart.version);
                let files = registry.fetch_chart(chart).await?;
                for manifest in crds_in_chart(&files).map_err(|error| error.context(&name))? {
                    bundle.add(manifest, &policy).map_err(|error| error.context(&name))?;
                }
            }
        }
        Ok(bundle)
    }

    pub(crate) async fn install_with_job(&self, jobs: &Jobs) -> Result<()> {
        let mut files = Tree::default();
        files.insert(INPUT_FILE, json!(self).to_string()).map_err(Error::permanent)?;
        let verbs = ["get", "create", "patch"];
        let rule = policy_rule(kinds::CRD.group(), &["customresourcedefinitions"], &verbs);
        let pod = jobs.apply_rbac(CRD_INSTALLER_ACCOUNT, vec![rule]).await?;
        let input = files.pack().map_err(Error::permanent)?;
        jobs.run_with_input::<Vec<String>>("crds", pod, input).await.map(drop)
    }

    /// What that Job does with its input. Returns the names of the CRDs that it wrote.
    pub async fn install(cluster: &Cluster, input: &[u8]) -> Result<Vec<String>> {
        let files = Tree::unpack(input).map_err(Error::permanent)?;
        let Self { needs: required, manifests } =
            serde_json::from_slice(files.get(INPUT_FILE).unwrap_or_default())
                .map_err(|_| permanent!("its input is from another version of Farside"))?;
        let RequiredCrds { product, version, .. } = &required;
        let installed = required.get_installed(cluster).await?;
        let find = |name: &str| installed.iter().find(|crd| crd.name() == name);
        let refused = |name: &str, error: ClusterError| {
            let found = find(name).map(|crd| crd.annotation(VERSION_ANNOTATION));
            let found = found.map_or("none", |version| version.unwrap_or("an unknown version"));
            let versions = format!("found {found}; needs that of {product} {version}");
            Error::from(error).context(format!("{name}: {versions}, which was refused"))
        };
        let mut writes = Vec::new();
        // All are dry run first, so that one which is refused keeps the others from changing.
        for RequiredCrd { name, shared, .. } in required.plan(&installed)? {
            let manifest = manifests.iter().find(|crd| ObjectRef::from_manifest(crd).name == *name);
            let mut manifest = manifest.cloned().unwrap_or_default();
            if shared.is_none() {
                let metadata = json!({"labels": {PRODUCT_LABEL: product}, "annotations": {VERSION_ANNOTATION: version}});
                merge_values(&mut manifest, json!({"metadata": metadata}));
            }
            // Another instance's Job may be writing a newer one.
            if let Some(old) = find(name) {
                manifest["metadata"]["resourceVersion"] = json!(old.metadata.resource_version);
            }
            let dry_run = cluster.apply_dry_run(MANAGER, &manifest).await;
            dry_run.map_err(|error| refused(name, error))?;
            writes.push((name.clone(), manifest));
        }
        for (name, manifest) in &writes {
            cluster.apply(MANAGER, manifest).await.map_err(|error| refused(name, error))?;
        }
        Ok(writes.into_iter().map(|(name, _)| name).collect())
    }
}

impl RequiredCrds {
    async fn get_installed(&self, cluster: &Cluster) -> Result<Vec<Object>> {
        let mut installed = Vec::new();
        for crd in &self.crds {
            installed.extend(cluster.get(&ObjectRef::new(kinds::CRD, "", &crd.name)).await?);
        }
        Ok(installed)
    }

    /// How many the installer would write, or why it would refuse.
    pub async fn apply_dry_run(&self, cluster: &Cluster) -> Result<usize> {
        Ok(self.plan(&self.get_installed(cluster).await?)?.len())
    }
}
