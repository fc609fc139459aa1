//! Changes that kustomize makes, for Kustomizations and post-renderers alike.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A patch, as in a kustomization.yaml.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Patch {
    /// The patch itself.
    pub patch: String,
    /// The objects that it is for; by default the one that it names.
    pub target: Option<Target>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Json6902Patch {
    /// The operations.
    #[schemars(schema_with = "super::any_maps")]
    pub patch: Vec<Value>,
    /// The objects that it is for.
    pub target: Target,
}

/// The objects that match every field given. All but the selectors are regular expressions.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Target {
    /// Their API group.
    pub group: Option<String>,
    /// Their API version.
    pub version: Option<String>,
    /// Their kind.
    pub kind: Option<String>,
    /// Their namespace.
    pub namespace: Option<String>,
    /// Their name.
    pub name: Option<String>,
    /// A selector of their labels, as kubectl takes it.
    pub label_selector: Option<String>,
    /// The same, of their annotations.
    pub annotation_selector: Option<String>,
}

/// A change to an image, as in a kustomization.yaml.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    /// The image's name, with no tag.
    pub name: String,
    /// Its new name.
    pub new_name: Option<String>,
    /// Its new tag.
    pub new_tag: Option<String>,
    /// Its digest, in place of a tag.
    pub digest: Option<String>,
}

/// Patches of every form, in the one that kustomize still takes.
pub fn all_patches(patches: &[Patch], merges: &[Value], json: &[Json6902Patch]) -> Vec<Patch> {
    let merges = merges.iter().map(|merge| Patch { patch: merge.to_string(), target: None });
    let json = json.iter().map(|json| Patch {
        patch: serde_json::json!(json.patch).to_string(),
        target: Some(json.target.clone()),
    });
    patches.iter().cloned().chain(merges).chain(json).collect()
}
