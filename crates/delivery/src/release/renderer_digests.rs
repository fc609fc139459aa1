//! The digests of `postRenderers` and `commonMetadata` that a revision went through. They are
//! computed as Flux computes them, so that a handover causes no upgrade.

use farside_api::flux::{HelmReleaseSpec, HelmReleaseStatus};
use farside_api::{Digest, Object};
use serde_json::Value;

use super::post_render;

/// The order of the fields in Go's types. Maps are sorted by key.
const FIELDS: &[&str] = &[
    "patches",
    "images",
    "patch",
    "target",
    "group",
    "version",
    "kind",
    "namespace",
    "name",
    "newName",
    "newTag",
    "digest",
    "annotationSelector",
    "labelSelector",
];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct RendererDigests {
    post_renderers: Option<String>,
    common_metadata: Option<String>,
}

impl RendererDigests {
    pub fn from_spec(release: &Object) -> Self {
        let digest = |pointer| {
            let text = go_json(release.at(pointer)?, false) + "\n";
            Some(Digest::sha256(text.as_bytes()).to_string())
        };
        Self {
            post_renderers: digest("/spec/postRenderers"),
            common_metadata: digest("/spec/commonMetadata"),
        }
    }

    pub fn from_status(status: &HelmReleaseStatus) -> Self {
        Self {
            post_renderers: status.observed_post_renderers_digest.clone(),
            common_metadata: status.observed_common_metadata_digest.clone(),
        }
    }

    /// Equal to those of no spec.
    pub fn unknown() -> Self {
        Self { post_renderers: Some(String::new()), common_metadata: None }
    }

    pub fn store_in(self, status: &mut HelmReleaseStatus) {
        status.observed_post_renderers_digest = self.post_renderers;
        status.observed_common_metadata_digest = self.common_metadata;
    }

    /// Format version 1 stored one digest of both fields.
    pub fn migrate(release: &Object, spec: &HelmReleaseSpec, status: &mut HelmReleaseStatus) {
        let steps = post_render::steps(spec);
        let earlier = Digest::sha256(serde_json::json!(steps).to_string().as_bytes()).to_string();
        let never_had_any = steps.is_empty() && Self::from_status(status) == Self::default();
        if never_had_any || status.observed_post_renderers_digest == Some(earlier) {
            Self::from_spec(release).store_in(status);
        }
    }
}

/// JSON as Go writes it, which leaves out empty fields and escapes HTML.
fn go_json(value: &Value, is_map: bool) -> String {
    match value {
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|item| go_json(item, false))).join(","))
        }
        Value::Object(fields) => {
            let mut fields = Vec::from_iter(fields);
            if !is_map {
                let is_empty = |key: &str, field: &Value| match field {
                    Value::Array(items) => items.is_empty(),
                    Value::Object(entries) => entries.is_empty() && is_map_field(key),
                    _ => field.is_null() || *field == "",
                };
                fields.retain(|(key, field)| !is_empty(key, field));
                fields.sort_by_key(|(key, _)| FIELDS.iter().position(|known| known == key));
            }
            let fields = fields.into_iter().map(|(key, field)| {
                let name = go_json(&key.as_str().into(), false);
                format!("{name}:{}", go_json(field, is_map_field(key)))
            });
            format!("{{{}}}", Vec::from_iter(fields).join(","))
        }
        _ => ['<', '>', '&', '\u{2028}', '\u{2029}']
            .iter()
            .fold(value.to_string(), |text, c| text.replace(*c, &format!("\\u{:04x}", *c as u32))),
    }
}

fn is_map_field(key: &str) -> bool {
    matches!(key, "labels" | "annotations")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn fields_keep_gos_order_and_maps_are_sorted() {
        let patch = json!({"target": {"name": "a", "kind": "B", "group": ""}, "patch": "a<b"});
        let value = json!([{"kustomize": {"images": [], "patches": [patch]}}]);
        let expected = r#"[{"kustomize":{"patches":[{"patch":"a\u003cb","target":{"kind":"B","name":"a"}}]}}]"#;
        assert_eq!(go_json(&value, false), expected);
        let metadata = json!({"labels": {"version": "", "name": "a"}, "annotations": {}});
        assert_eq!(go_json(&metadata, false), r#"{"labels":{"name":"a","version":""}}"#);
    }

    #[test]
    fn a_digest_of_format_1_counts_only_for_the_spec_that_it_was_made_of() {
        let release = |tier: &str| {
            Object::from_value(json!({"spec": {"commonMetadata": {"labels": {"tier": tier}}}}))
                .unwrap()
        };
        let patch =
            r#"{"apiVersion":"v1","kind":"Any","metadata":{"labels":{"tier":"a"},"name":"any"}}"#;
        let step = json!({"patches": [{"patch": patch, "target": {"name": ".*"}}], "resources": ["rendered.yaml"]});
        let stored = Digest::sha256(json!([step]).to_string().as_bytes()).to_string();
        for (tier, is_current) in [("a", true), ("b", false)] {
            let release = release(tier);
            let observed_post_renderers_digest = Some(stored.clone());
            let mut status = HelmReleaseStatus { observed_post_renderers_digest, ..<_>::default() };
            RendererDigests::migrate(&release, &release.spec().unwrap(), &mut status);
            let found = RendererDigests::from_status(&status);
            assert_eq!(found == RendererDigests::from_spec(&release), is_current, "{tier}");
        }
    }
}
