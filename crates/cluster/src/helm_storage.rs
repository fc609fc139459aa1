//! Helm's own records of a release: one Secret for each revision, holding gzipped JSON.

use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::{ReleaseState, Snapshot};
use farside_api::{Object, ObjectRef, sha256_hex};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{ClusterError, data_of};

/// Selects the latest record of every release, and spares most older ones.
pub const RECENT_RECORDS: &str = "owner=helm,status!=superseded";
const MAX_RECORD_BYTES: u64 = 64 << 20;

/// One revision of a release.
pub struct Release {
    record: Value,
    secret: ObjectRef,
    resource_version: Option<String>,
}

/// The revision that a Secret records for the release `name`, if it does.
pub fn revision_of(secret: &Object, name: &str) -> Option<i64> {
    let ours = secret.label("owner") == Some("helm") && secret.label("name") == Some(name);
    secret.label("version").filter(|_| ours)?.parse().ok()
}

impl Release {
    /// The newest revision of the release `name` among `secrets`.
    pub fn latest<'a>(
        secrets: impl IntoIterator<Item = &'a Object>,
        name: &str,
    ) -> Result<Option<Self>, ClusterError> {
        let revisions =
            secrets.into_iter().filter_map(|secret| Some((revision_of(secret, name)?, secret)));
        let Some((_, secret)) = revisions.max_by_key(|(revision, _)| *revision) else {
            return Ok(None);
        };
        let record = decode(secret).ok_or_else(|| {
            let name = secret.reference();
            ClusterError::Invalid(format!(
                "Helm's record {name} does not decode; restore or delete it"
            ))
        })?;
        let resource_version = secret.metadata.resource_version.clone();
        Ok(Some(Self { record, secret: secret.reference(), resource_version }))
    }

    fn text(&self, pointer: &str) -> &str {
        self.record.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    pub fn state(&self) -> ReleaseState {
        ReleaseState::deserialize(&self.record["info"]["status"]).unwrap_or_default()
    }

    /// The values that the user gave.
    pub fn values(&self) -> Value {
        self.record["config"].as_object().cloned().unwrap_or_default().into()
    }

    /// Whether Helm applied this revision on the server, as Helm 4 does by default.
    pub fn is_server_side(&self) -> bool {
        self.text("/apply_method") == "ssa"
    }

    pub fn snapshot(&self) -> Snapshot {
        let time = |pointer| {
            let exact: jiff::Timestamp = self.text(pointer).parse().unwrap_or_default();
            jiff::Timestamp::from_second(exact.as_second()).unwrap_or_default()
        };
        let digest = |value: &Value| format!("sha256:{}", sha256_hex(value.to_string().as_bytes()));
        Snapshot {
            name: self.text("/name").into(),
            namespace: self.text("/namespace").into(),
            version: self.record["version"].as_i64().unwrap_or_default(),
            status: self.state(),
            chart_name: self.text("/chart/metadata/name").into(),
            chart_version: self.text("/chart/metadata/version").into(),
            app_version: Some(self.text("/chart/metadata/appVersion").to_owned())
                .filter(|v| !v.is_empty()),
            config_digest: digest(&self.values()),
            digest: digest(&self.record),
            first_deployed: time("/info/first_deployed"),
            last_deployed: time("/info/last_deployed"),
        }
    }

    /// The objects of the release. Those that name no namespace get the release's.
    pub fn objects(&self) -> Result<Vec<ObjectRef>, ClusterError> {
        self.objects_in(self.text("/manifest"))
    }

    /// The hooks that have started and not succeeded.
    pub fn unfinished_hooks(&self) -> Result<Vec<ObjectRef>, ClusterError> {
        let mut objects = Vec::new();
        for hook in self.record["hooks"].as_array().into_iter().flatten() {
            if matches!(hook["last_run"]["phase"].as_str(), Some("Running" | "Failed" | "Unknown"))
            {
                objects.extend(self.objects_in(hook["manifest"].as_str().unwrap_or_default())?);
            }
        }
        Ok(objects)
    }

    fn objects_in(&self, manifest: &str) -> Result<Vec<ObjectRef>, ClusterError> {
        let documents = farside_manifest::parse_rendered(manifest.as_bytes()).map_err(|error| {
            ClusterError::Invalid(format!("the manifest in Helm's record {}: {error}", self.secret))
        })?;
        let opened = documents.iter().flat_map(|document| match document["items"].as_array() {
            Some(items) => items.as_slice(),
            None => std::slice::from_ref(document),
        });
        let place = |mut object: ObjectRef| {
            if object.namespace.is_empty() {
                object.namespace = self.text("/namespace").into();
            }
            object
        };
        Ok(opened.map(ObjectRef::of_manifest).filter(|o| !o.name.is_empty()).map(place).collect())
    }

    /// Records that this revision failed, as Helm does when its own wait fails.
    pub async fn mark_failed(
        &mut self,
        cluster: &crate::Cluster,
        why: &str,
    ) -> Result<(), ClusterError> {
        self.record["info"]["status"] = "failed".into();
        self.record["info"]["description"] = why.into();
        let encoded = encode(&self.record).map_err(|e| ClusterError::Invalid(e.to_string()))?;
        let patch = json!({
            "metadata": {"resourceVersion": self.resource_version, "labels": {"status": "failed"}},
            "data": {"release": encoded},
        });
        self.resource_version =
            cluster.merge(&self.secret, &patch).await?.metadata.resource_version;
        Ok(())
    }
}

fn decode(secret: &Object) -> Option<Value> {
    let packed = BASE64_STANDARD.decode(data_of(secret, "release")?).ok()?;
    let mut json = Vec::new();
    GzDecoder::new(packed.as_slice()).take(MAX_RECORD_BYTES).read_to_end(&mut json).ok()?;
    serde_json::from_slice(&json).ok().filter(|record: &Value| record["info"].is_object())
}

fn encode(record: &Value) -> std::io::Result<String> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::best());
    packed.write_all(record.to_string().as_bytes())?;
    Ok(BASE64_STANDARD.encode(BASE64_STANDARD.encode(packed.finish()?)))
}
