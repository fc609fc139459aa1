//! Helm's own records of a release: one Secret for each revision, holding gzipped JSON.

use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::{HelmReleaseSpec, ReleaseState, Snapshot};
use farside_api::{Object, ObjectRef, sha256_hex};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Cluster, ClusterError, Result, data_value};

/// Selects the latest record of every release, and spares most older ones.
pub const RECENT_RECORDS: &str = "owner=helm,status!=superseded";
const MAX_RECORD_BYTES: u64 = 64 << 20;

farside_api::views! {
    struct Record {
        name: String,
        namespace: String,
        version: i64,
        info: Info,
        chart: Chart,
        hooks: Vec<Hook>,
        #[serde(rename = "apply_method")]
        apply_method: String,
    }
    struct Info {
        status: ReleaseState,
        #[serde(rename = "first_deployed")]
        first_deployed: Timestamp,
        #[serde(rename = "last_deployed")]
        last_deployed: Timestamp,
    }
    struct Chart { metadata: ChartMetadata }
    struct ChartMetadata { name: String, version: String, app_version: String }
    struct Hook { manifest: String, #[serde(rename = "last_run")] last_run: HookRun }
    struct HookRun { phase: String }
}

/// One revision of a release.
pub struct Release {
    /// Kept whole, as it is written back with the fields that only Helm knows.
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
    ) -> Result<Option<Self>> {
        let revisions =
            secrets.into_iter().filter_map(|secret| Some((revision_of(secret, name)?, secret)));
        let Some((_, secret)) = revisions.max_by_key(|(revision, _)| *revision) else {
            return Ok(None);
        };
        let name = secret.object_ref();
        let Some(release) = data_value(secret, "release").and_then(|body| Self::decode(&body))
        else {
            let message = format!("Helm's record {name} does not decode; restore or delete it");
            return Err(ClusterError::Invalid(message));
        };
        let secret = Some((name, secret.metadata.resource_version.clone()));
        Ok(Some(Self { secret, ..release }))
    }

    /// The newest revision, from the server: a watch may not have seen what helm just did.
    pub async fn read(cluster: &Cluster, namespace: &str, name: &str) -> Result<Option<Self>> {
        let labels = format!("{RECENT_RECORDS},name={name}");
        Self::latest(&cluster.list(&farside_api::kinds::SECRET, namespace, &labels).await?, name)
    }

    /// The same, of the release that a HelmRelease names.
    pub async fn for_helm_release(cluster: &Cluster, release: &Object) -> Result<Option<Self>> {
        let spec: HelmReleaseSpec = release.spec().map_err(ClusterError::invalid)?;
        let address = spec.address(&release.object_ref());
        Self::read(cluster, &address.storage_namespace, &address.name).await
    }

    /// A record as helm prints it.
    pub fn from_record(record: Value) -> Self {
        Self { record, secret: None }
    }

    /// A record as every storage holds it: gzipped JSON in base64.
    pub fn decode(body: &[u8]) -> Option<Self> {
        let packed = BASE64_STANDARD.decode(body).ok()?;
        let mut json = Vec::new();
        GzDecoder::new(packed.as_slice()).take(MAX_RECORD_BYTES).read_to_end(&mut json).ok()?;
        let record =
            serde_json::from_slice(&json).ok().filter(|record: &Value| record["info"].is_object());
        Some(Self { record: record?, secret: None })
    }

    fn view(&self) -> Record {
        Record::deserialize(&self.record).unwrap_or_default()
    }

    pub fn state(&self) -> ReleaseState {
        self.view().info.status
    }

    /// The values that the user gave.
    pub fn values(&self) -> Value {
        self.record["config"].as_object().cloned().unwrap_or_default().into()
    }

    /// Whether Helm applied this revision on the server, as Helm 4 does by default.
    pub fn is_server_side(&self) -> bool {
        self.view().apply_method == "ssa"
    }

    pub fn snapshot(&self) -> Snapshot {
        let Record { name, namespace, version, info, chart, .. } = self.view();
        let whole_seconds =
            |time: Timestamp| Timestamp::from_second(time.as_second()).unwrap_or_default();
        let digest = |value: &Value| format!("sha256:{}", sha256_hex(value.to_string().as_bytes()));
        Snapshot {
            name,
            namespace,
            version,
            status: info.status,
            chart_name: chart.metadata.name,
            chart_version: chart.metadata.version,
            app_version: Some(chart.metadata.app_version).filter(|version| !version.is_empty()),
            config_digest: digest(&self.values()),
            digest: digest(&self.record),
            first_deployed: whole_seconds(info.first_deployed),
            last_deployed: whole_seconds(info.last_deployed),
        }
    }

    /// The release's manifests. Those that name no namespace get the release's.
    pub fn manifests(&self) -> Result<Vec<Value>> {
        self.manifests_in(self.record["manifest"].as_str().unwrap_or_default())
    }

    pub fn objects(&self) -> Result<Vec<ObjectRef>> {
        Ok(self.manifests()?.iter().map(ObjectRef::from_manifest).collect())
    }

    /// The hooks that have started and not succeeded.
    pub fn unfinished_hooks(&self) -> Result<Vec<ObjectRef>> {
        let mut objects = Vec::new();
        for hook in self.view().hooks {
            if matches!(hook.last_run.phase.as_str(), "Running" | "Failed" | "Unknown") {
                let manifests = self.manifests_in(&hook.manifest)?;
                objects.extend(manifests.iter().map(ObjectRef::from_manifest));
            }
        }
        Ok(objects)
    }

    fn manifests_in(&self, manifest: &str) -> Result<Vec<Value>> {
        let Record { name, namespace, .. } = self.view();
        let documents = farside_manifest::parse_rendered(manifest.as_bytes()).map_err(|error| {
            ClusterError::Invalid(format!("the manifest in Helm's record of {name}: {error}"))
        })?;
        let opened = documents.iter().flat_map(|document| match document["items"].as_array() {
            Some(items) => items.as_slice(),
            None => std::slice::from_ref(document),
        });
        let with_namespace = |manifest: &Value| {
            let name = ObjectRef::from_manifest(manifest);
            let mut manifest = manifest.clone();
            if name.namespace.is_empty() && !name.name.is_empty() {
                manifest["metadata"]["namespace"] = namespace.as_str().into();
            }
            (!name.name.is_empty()).then_some(manifest)
        };
        Ok(opened.filter_map(with_namespace).collect())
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

    /// Like `encode_as_failed`, but stores it in the Secret that it came from.
    pub async fn mark_failed(&mut self, cluster: &Cluster, why: &str) -> Result<()> {
        let body = self.encode_as_failed(why);
        self.store(cluster, body).await
    }

    /// Takes the objects at these indexes out of its manifests, so that an uninstall leaves them.
    pub fn remove_objects(&mut self, indexes: &[usize]) -> Result<()> {
        let kept =
            self.manifests()?.into_iter().enumerate().filter(|(at, _)| !indexes.contains(at));
        let document =
            |(_, manifest)| format!("---\n{}", farside_manifest::to_flow_yaml(&manifest));
        self.record["manifest"] = kept.map(document).collect::<String>().into();
        Ok(())
    }

    /// The same, stored in the Secret that it came from.
    pub async fn disown(&mut self, cluster: &Cluster, indexes: &[usize]) -> Result<()> {
        self.remove_objects(indexes)?;
        self.store(cluster, self.encode()).await
    }

    async fn store(&mut self, cluster: &Cluster, body: std::io::Result<String>) -> Result<()> {
        let body = body.map_err(ClusterError::invalid)?;
        let state = self.state();
        let Some((secret, version)) = &mut self.secret else {
            return Err(ClusterError::Invalid("the record is in no Secret".into()));
        };
        let patch = json!({
            "metadata": {"resourceVersion": version, "labels": {"status": state}},
            "data": {"release": BASE64_STANDARD.encode(body)},
        });
        *version = cluster.merge_patch(secret, &patch).await?.metadata.resource_version;
        Ok(())
    }
}
