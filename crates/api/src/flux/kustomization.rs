//! Kustomization.

use std::collections::BTreeMap;
use std::time::Duration;

use kube::CustomResource;
use kube::core::ObjectMeta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    CommonStatus, Dependency, HealthExpression, Image, Json6902Patch, KubeConfigRef, LocalRef,
    Patch, SourceRef, or,
};
use crate::{GoDuration, Kind, ObjectRef};

/// The labels that mark an applied object with its Kustomization.
pub const KUSTOMIZATION_NAME: &str = "kustomize.toolkit.fluxcd.io/name";
pub const KUSTOMIZATION_NAMESPACE: &str = "kustomize.toolkit.fluxcd.io/namespace";

/// What to apply, where, and how to know that it works.
#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "kustomize.toolkit.fluxcd.io",
    version = "v1",
    kind = "Kustomization",
    doc = "Manifests from a source, kept applied to a cluster.",
    shortname = "ks",
    namespaced,
    status = "KustomizationStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct KustomizationSpec {
    /// The GitRepository or OCIRepository that holds the manifests.
    pub source_ref: SourceRef,
    /// The folder in the source, with or without a kustomization.yaml; by default its root.
    pub path: Option<String>,
    /// Puts every namespaced object in this namespace.
    pub target_namespace: Option<String>,
    /// The cluster to apply to; by default the hub.
    pub kube_config: Option<KubeConfigRef>,
    /// The ServiceAccount to act as, in the namespace of that cluster that is named like this one.
    pub service_account_name: Option<String>,
    /// Goes before the name of every object.
    pub name_prefix: Option<String>,
    /// Goes after the name of every object.
    pub name_suffix: Option<String>,
    /// Folders of kustomize components, relative to path.
    #[serde(default)]
    pub components: Vec<String>,
    /// Ignores any of components that are missing.
    #[serde(default)]
    pub ignore_missing_components: bool,
    /// The older form of strategic merge patches.
    #[serde(default)]
    #[schemars(schema_with = "super::any_maps")]
    pub patches_strategic_merge: Vec<serde_json::Value>,
    /// The older form of JSON 6902 patches.
    #[serde(default)]
    pub patches_json6902: Vec<Json6902Patch>,
    /// How to decrypt what SOPS encrypted.
    pub decryption: Option<Decryption>,
    /// Strategic merge or JSON 6902 patches.
    #[serde(default)]
    pub patches: Vec<Patch>,
    /// Other names, tags or digests for images.
    #[serde(default)]
    pub images: Vec<Image>,
    /// Labels and annotations for every object.
    #[serde(default)]
    pub common_metadata: CommonMetadata,
    /// Variables to fill into the built manifests.
    #[serde(default)]
    pub post_build: PostBuild,
    /// Deletes and recreates an object whose change touches a field that cannot be changed.
    #[serde(default)]
    pub force: bool,
    /// What becomes of the applied objects when this one is deleted; by default, what prune says.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// Kustomizations that must be Ready first.
    #[serde(default)]
    pub depends_on: Vec<Dependency>,
    /// Deletes objects that leave the source, and all of them when this object is deleted.
    pub prune: bool,
    /// Waits for every applied object to be healthy, in place of healthChecks.
    #[serde(default)]
    pub wait: bool,
    /// Objects that must be healthy.
    #[serde(default)]
    pub health_checks: Vec<HealthCheck>,
    /// How to assess kinds that do not follow kstatus.
    #[serde(default)]
    pub health_check_exprs: Vec<HealthExpression>,
    /// How often to apply again, which corrects drift.
    pub interval: GoDuration,
    /// How soon to try again after a failure; by default the interval.
    pub retry_interval: Option<GoDuration>,
    /// How long building and health may each take, and never under 30s; by default the interval less 30s.
    pub timeout: Option<GoDuration>,
    /// Stops applying.
    #[serde(default)]
    pub suspend: bool,
}

impl KustomizationSpec {
    pub fn timeout(&self) -> Duration {
        let margin = Duration::from_secs(30);
        self.timeout.map_or(self.interval.0.saturating_sub(margin), |given| given.0).max(margin)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    MirrorPrune,
    Delete,
    WaitForTermination,
    Orphan,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Decryption {
    /// Only `sops`.
    pub provider: DecryptionProvider,
    /// A Secret whose keys that end in `.agekey` hold age identities.
    pub secret_ref: Option<LocalRef>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DecryptionProvider {
    Sops,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CommonMetadata {
    /// Labels.
    pub labels: BTreeMap<String, String>,
    /// Annotations.
    pub annotations: BTreeMap<String, String>,
}

impl CommonMetadata {
    /// An empty map is left out.
    pub fn to_object_meta(&self) -> ObjectMeta {
        let unless_empty = |map: &BTreeMap<_, _>| (!map.is_empty()).then(|| map.clone());
        let labels = unless_empty(&self.labels);
        ObjectMeta { labels, annotations: unless_empty(&self.annotations), ..Default::default() }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PostBuild {
    /// Variables, which win over those of substituteFrom.
    pub substitute: BTreeMap<String, String>,
    /// ConfigMaps and Secrets whose keys are variables; a later one wins.
    pub substitute_from: Vec<SubstituteRef>,
    /// Always fills in defaults even where there is no variable; WithVariables by default.
    pub substitute_strategy: SubstituteStrategy,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SubstituteStrategy {
    #[default]
    WithVariables,
    Always,
}

/// A ConfigMap or Secret of the same namespace.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SubstituteRef {
    /// The object's kind.
    pub kind: super::ValuesKind,
    /// The object's name.
    pub name: String,
    /// Ignores a missing object.
    #[serde(default)]
    pub optional: bool,
}

/// An object to wait for.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HealthCheck {
    /// The object's apiVersion; apps/v1 by default.
    pub api_version: Option<String>,
    /// The object's kind.
    pub kind: String,
    /// The object's name.
    pub name: String,
    /// The object's namespace; by default targetNamespace, then the Kustomization's own.
    pub namespace: Option<String>,
}

impl HealthCheck {
    pub fn resolve(&self, namespace: &str) -> ObjectRef {
        let kind = Kind::new(or(&self.api_version, "apps/v1"), &self.kind);
        ObjectRef::new(kind, or(&self.namespace, namespace), &self.name)
    }
}

/// The observed state of a Kustomization.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KustomizationStatus {
    #[serde(flatten)]
    pub common: CommonStatus,
    /// The last revision that was tried.
    pub last_attempted_revision: Option<String>,
    /// The last revision that was applied and passed its health checks.
    pub last_applied_revision: Option<String>,
    /// The objects that were applied.
    pub inventory: Option<Inventory>,
    /// The cluster that they were applied to.
    pub delivered_to: Option<super::DeliveredTo>,
}

/// The objects that were applied.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Inventory {
    /// One for each object.
    #[serde(default)]
    entries: Vec<InventoryEntry>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
struct InventoryEntry {
    /// `<namespace>_<name>_<group>_<kind>`.
    id: String,
    /// The API version, without the group.
    v: String,
}

impl Inventory {
    /// An object that is given in two versions is listed in the first.
    pub fn from_objects<'a>(objects: impl IntoIterator<Item = &'a ObjectRef>) -> Self {
        let entry = |object: &ObjectRef| {
            let ObjectRef { kind, namespace, name } = object;
            // Flux writes the colons of RBAC names as two underscores.
            let name = name.replace(':', "__");
            let id = format!("{namespace}_{name}_{}_{}", kind.group(), kind.name);
            InventoryEntry { id, v: kind.version().into() }
        };
        let mut entries: Vec<_> = objects.into_iter().map(entry).collect();
        entries.sort_by(|a, b| a.id.cmp(&b.id));
        entries.dedup_by(|a, b| a.id == b.id);
        Self { entries }
    }

    pub fn objects(&self) -> Vec<ObjectRef> {
        let parse = |entry: &InventoryEntry| {
            let (namespace, rest) = entry.id.split_once('_')?;
            let (rest, kind) = rest.rsplit_once('_')?;
            let (name, group) = rest.rsplit_once('_')?;
            let api_version = format!("{group}/{}", entry.v);
            let kind = Kind::new(api_version.trim_start_matches('/'), kind);
            Some(ObjectRef::new(kind, namespace, &name.replace("__", ":")))
        };
        self.entries.iter().filter_map(parse).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn entries_are_written_as_flux_writes_them() {
        let object = ObjectRef::new(crate::kinds::CONFIG_MAP, "core", "upf");
        let expected = serde_json::json!({"entries": [{"id": "core_upf__ConfigMap", "v": "v1"}]});
        assert_eq!(serde_json::json!(Inventory::from_objects([&object])), expected);
    }

    proptest! {
        #[test]
        fn an_inventory_gives_back_its_objects(
            api_version in "(v1|apps/v1|a\\.b/v1beta1)",
            namespace in "[a-z]{0,3}",
            name in "[a-z]{1,3}([:.-][a-z]{1,3}){0,2}",
        ) {
            let object = ObjectRef::new(Kind::new(api_version, "Thing"), &namespace, &name);
            prop_assert_eq!(Inventory::from_objects([&object]).objects(), [object]);
        }
    }
}
