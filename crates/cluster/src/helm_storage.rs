//! Helm's own records of a release: one Secret for each revision, holding gzipped JSON.

use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::{HelmReleaseSpec, ReleaseState, Snapshot};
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
    /// The Secret that it lies in, and that one's version, unless it came from a database.
    secret: Option<(ObjectRef, Option<String>)>,
}

/// The Secret that holds one revision.
pub fn record_name(namespace: &str, revision: &Snapshot) -> ObjectRef {
    let name = format!("sh.helm.release.v1.{}.v{}", revision.name, revision.version);
    ObjectRef::new(farside_api::kinds::SECRET, namespace, &name)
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
        let release =
            data_of(secret, "release").and_then(|body| Self::decode(&body)).ok_or_else(|| {
                let name = secret.reference();
                ClusterError::Invalid(format!(
                    "Helm's record {name} does not decode; restore or delete it"
                ))
            })?;
        let secret = Some((secret.reference(), secret.metadata.resource_version.clone()));
        Ok(Some(Self { secret, ..release }))
    }

    /// The newest revision, from the server: a watch may not have seen what helm just did.
    pub async fn read(
        cluster: &crate::Cluster,
        namespace: &str,
        name: &str,
    ) -> Result<Option<Self>, ClusterError> {
        let labels = format!("{RECENT_RECORDS},name={name}");
        Self::latest(&cluster.list(&farside_api::kinds::SECRET, namespace, &labels).await?, name)
    }

    /// The same, of the release that a HelmRelease names.
    pub async fn of(
        cluster: &crate::Cluster,
        release: &Object,
    ) -> Result<Option<Self>, ClusterError> {
        let spec: HelmReleaseSpec =
            release.spec().map_err(|e| ClusterError::Invalid(e.to_string()))?;
        let address = spec.address(&release.reference());
        Self::read(cluster, &address.storage_namespace, &address.name).await
    }

    /// A record as helm prints it.
    pub fn of_record(record: Value) -> Self {
        Self { record, secret: None }
    }

    /// A record as every storage holds it: gzipped JSON in base64.
    pub fn decode(body: &[u8]) -> Option<Self> {
        let (packed, mut json) = (BASE64_STANDARD.decode(body).ok()?, Vec::new());
        GzDecoder::new(packed.as_slice()).take(MAX_RECORD_BYTES).read_to_end(&mut json).ok()?;
        let record =
            serde_json::from_slice(&json).ok().filter(|record: &Value| record["info"].is_object());
        Some(Self { record: record?, secret: None })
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

    /// The release's manifests. Those that name no namespace get the release's.
    pub fn manifests(&self) -> Result<Vec<Value>, ClusterError> {
        self.manifests_in(self.text("/manifest"))
    }

    pub fn objects(&self) -> Result<Vec<ObjectRef>, ClusterError> {
        Ok(self.manifests()?.iter().map(ObjectRef::of_manifest).collect())
    }

    /// The hooks that have started and not succeeded.
    pub fn unfinished_hooks(&self) -> Result<Vec<ObjectRef>, ClusterError> {
        let mut objects = Vec::new();
        for hook in self.record["hooks"].as_array().into_iter().flatten() {
            if matches!(hook["last_run"]["phase"].as_str(), Some("Running" | "Failed" | "Unknown"))
            {
                let manifests = self.manifests_in(hook["manifest"].as_str().unwrap_or_default())?;
                objects.extend(manifests.iter().map(ObjectRef::of_manifest));
            }
        }
        Ok(objects)
    }

    fn manifests_in(&self, manifest: &str) -> Result<Vec<Value>, ClusterError> {
        let documents = farside_manifest::parse_rendered(manifest.as_bytes()).map_err(|error| {
            ClusterError::Invalid(format!(
                "the manifest in Helm's record of {}: {error}",
                self.text("/name")
            ))
        })?;
        let opened = documents.iter().flat_map(|document| match document["items"].as_array() {
            Some(items) => items.as_slice(),
            None => std::slice::from_ref(document),
        });
        let place = |manifest: &Value| {
            let (name, mut manifest) = (ObjectRef::of_manifest(manifest), manifest.clone());
            if name.namespace.is_empty() && !name.name.is_empty() {
                manifest["metadata"]["namespace"] = self.text("/namespace").into();
            }
            (!name.name.is_empty()).then_some(manifest)
        };
        Ok(opened.filter_map(place).collect())
    }

    /// Notes that this revision failed, as Helm does when its own wait fails, and gives the record.
    pub fn encode_as_failed(&mut self, why: &str) -> std::io::Result<String> {
        self.record["info"]["status"] = "failed".into();
        self.record["info"]["description"] = why.into();
        self.encode()
    }

    fn encode(&self) -> std::io::Result<String> {
        let mut packed = GzEncoder::new(Vec::new(), Compression::best());
        packed.write_all(self.record.to_string().as_bytes())?;
        Ok(BASE64_STANDARD.encode(packed.finish()?))
    }

    /// The same, stored in the Secret that it came from.
    pub async fn mark_failed(
        &mut self,
        cluster: &crate::Cluster,
        why: &str,
    ) -> Result<(), ClusterError> {
        let body = self.encode_as_failed(why);
        self.store(cluster, body).await
    }

    /// Takes the objects at these places out of its manifests, so that an uninstall leaves them.
    pub fn leave_out(&mut self, places: &[usize]) -> Result<(), ClusterError> {
        let kept = self.manifests()?.into_iter().enumerate().filter(|(at, _)| !places.contains(at));
        let document =
            |(_, manifest)| format!("---\n{}", farside_manifest::to_flow_yaml(&manifest));
        self.record["manifest"] = kept.map(document).collect::<String>().into();
        Ok(())
    }

    /// The same, stored in the Secret that it came from.
    pub async fn disown(
        &mut self,
        cluster: &crate::Cluster,
        places: &[usize],
    ) -> Result<(), ClusterError> {
        self.leave_out(places)?;
        self.store(cluster, self.encode()).await
    }

    async fn store(
        &mut self,
        cluster: &crate::Cluster,
        body: std::io::Result<String>,
    ) -> Result<(), ClusterError> {
        let (body, state) = (body.map_err(|e| ClusterError::Invalid(e.to_string()))?, self.state());
        let Some((secret, version)) = &mut self.secret else {
            return Err(ClusterError::Invalid("the record is in no Secret".into()));
        };
        let patch = json!({
            "metadata": {"resourceVersion": version, "labels": {"status": state}},
            "data": {"release": BASE64_STANDARD.encode(body)},
        });
        *version = cluster.merge(secret, &patch).await?.metadata.resource_version;
        Ok(())
    }
}
