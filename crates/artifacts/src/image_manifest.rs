//! Images in a blob store: a manifest or an index, and the blobs below it.

use std::collections::BTreeSet;

use farside_api::Digest;
use serde_json::Value;

use crate::Blobs;

pub const MAX_MANIFEST_BYTES: u64 = 4 << 20;
/// An index may list an index, and no real image nests deeper.
pub(crate) const MAX_DEPTH: usize = 3;

/// What a manifest or an index refers to.
pub struct Manifest {
    pub media_type: String,
    /// Of an index, only those that a node could run.
    pub manifests: Vec<Digest>,
    /// Each with its size.
    pub blobs: Vec<(Digest, u64)>,
}

impl Manifest {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let fields: Value = serde_json::from_slice(text).ok()?;
        let digest = |entry: &Value| Digest::try_from(entry["digest"].as_str()?.to_owned()).ok();
        let list = |field: &str| fields[field].as_array().into_iter().flatten();
        let is_our_platform = |entry: &&Value| {
            let platform = &entry["platform"];
            platform.is_null() || (platform["os"] == "linux" && platform["architecture"] == "amd64")
        };
        let blobs = list("layers").chain(fields.get("config"));
        let blobs = blobs.map(|blob| digest(blob).zip(blob["size"].as_u64()));
        let manifests = list("manifests").filter(is_our_platform).map(digest);
        let kind = if fields.get("manifests").is_some() { "index" } else { "manifest" };
        let parsed = Self {
            media_type: (fields["mediaType"].as_str().map(String::from))
                .unwrap_or_else(|| format!("application/vnd.oci.image.{kind}.v1+json")),
            manifests: manifests.collect::<Option<_>>()?,
            blobs: blobs.collect::<Option<_>>()?,
        };
        (!parsed.manifests.is_empty() || !parsed.blobs.is_empty()).then_some(parsed)
    }
}

impl Blobs {
    pub fn manifest(&self, digest: &Digest) -> Option<Manifest> {
        let file = self.path(digest);
        (file.metadata().ok()?.len() <= MAX_MANIFEST_BYTES).then_some(())?;
        Manifest::parse(&std::fs::read(file).ok()?)
    }

    /// Every blob of an image, or one that is missing or is no image for Linux on x86-64.
    pub fn image(&self, root: &Digest) -> Result<BTreeSet<Digest>, Digest> {
        let mut all = BTreeSet::new();
        let mut level = BTreeSet::from([root.clone()]);
        for _ in 0..MAX_DEPTH {
            for digest in std::mem::take(&mut level) {
                let manifest = self.manifest(&digest).ok_or_else(|| digest.clone())?;
                all.extend(manifest.blobs.into_iter().map(|(blob, _)| blob).chain([digest]));
                level.extend(manifest.manifests);
            }
        }
        match level.first().or(all.iter().find(|digest| !self.has(digest))) {
            Some(missing) => Err(missing.clone()),
            None => Ok(all),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_image_is_complete_with_the_blobs_of_our_platform() {
        let folder = tempfile::tempdir().unwrap();
        let blobs = Blobs::at(folder.path());
        let put = |content: String| {
            let digest = Digest::sha256(content.as_bytes());
            blobs.put(&digest, content.as_bytes()).unwrap();
            digest
        };
        let config = put("{}".into());
        let layer = Digest::sha256(b"layer");
        let manifest = json!({"config": {"digest": config, "size": 2}, "layers": [{"digest": layer, "size": 5}]});
        let entry = |digest: &Digest, architecture| json!({"digest": digest, "platform": {"os": "linux", "architecture": architecture}});
        let manifest = put(manifest.to_string());
        let other = Digest::sha256(b"absent");
        let index =
            put(json!({"manifests": [entry(&other, "arm64"), entry(&manifest, "amd64")]})
                .to_string());
        assert_eq!(blobs.image(&index), Err(layer.clone()));
        put("layer".into());
        assert_eq!(blobs.image(&index), Ok([index, manifest, config, layer].into()));
        let foreign = put(json!({"manifests": [entry(&other, "arm64")]}).to_string());
        assert_eq!(blobs.image(&foreign), Err(foreign));
    }
}
