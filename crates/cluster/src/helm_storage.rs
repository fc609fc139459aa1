//! Helm's own records of a release: one Secret for each revision, holding gzipped JSON.

use std::io::{Read, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::{HelmReleaseSpec, ReleaseState, Snapshot};
use farside_api::{Object, ObjectRef, sha256_hex};
use farside_manifest::to_flow_yaml;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Cluster, ClusterError, Result, data_value};

/// Selects the latest record of every release, and spares most older ones.
pub const RECENT_RECORDS: &str = "owner=helm,status!=superseded";
const MAX_RECORD_BYTES: u64 = 64 << 20;
/// A Secret holds 1 MiB, and base64 adds a third. Near that, every byte counts.
const NEAR_SECRET_LIMIT: usize = 700 << 10;
const RECORD_TYPE: &str = "helm.sh/release.v1";

farside_api::views! {
    struct Record {
        name: String,
        namespace: String,
        version: i64,
        info: Info,
        chart: Chart,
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
    pub struct Hook {
        pub name: String,
        /// The template that it came from.
        pub path: String,
        pub events: Vec<String>,
        pub weight: i64,
        #[serde(rename = "delete_policies")]
        pub delete_policies: Vec<String>,
        manifest: String,
        #[serde(rename = "last_run")]
        last_run: HookRun,
    }
    struct HookRun { phase: Option<HookPhase> }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum HookPhase {
    Running,
    Succeeded,
    Failed,
    Unknown,
}

/// The number and the state of a stored revision.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StoredRevision {
    pub version: i64,
    pub state: ReleaseState,
}

impl StoredRevision {
    pub fn new(version: i64, state: &str) -> Self {
        Self { version, state: serde_json::from_value(state.into()).unwrap_or_default() }
    }

    pub async fn list(cluster: &Cluster, namespace: &str, name: &str) -> Result<Vec<Self>> {
        let labels = format!("owner=helm,name={name}");
        let secrets =
            cluster.list_metadata(&farside_api::kinds::SECRET, namespace, &labels).await?;
        let revision = |secret: ObjectMeta| {
            let labels = secret.labels?;
            Some(Self::new(labels.get("version")?.parse().ok()?, labels.get("status")?))
        };
        Ok(secrets.into_iter().filter_map(revision).collect())
    }
}

/// One revision of a release.
#[derive(Clone)]
pub struct Release {
    /// Kept whole, as it is written back with the fields that only Helm knows.
    record: Value,
    /// The Secret that it lies in, and that one's version, unless it came from a database.
    secret: Option<(ObjectRef, ObjectMeta)>,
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
        let secret = Some((name, secret.metadata.clone()));
        Ok(Some(Self { secret, ..release }))
    }

    /// The newest revision, from the server: a watch may not have seen what helm just did.
    pub async fn read(cluster: &Cluster, namespace: &str, name: &str) -> Result<Option<Self>> {
        let labels = format!("{RECENT_RECORDS},name={name}");
        Self::latest(&cluster.list(&farside_api::kinds::SECRET, namespace, &labels).await?, name)
    }

    pub async fn read_revision(
        cluster: &Cluster,
        namespace: &str,
        name: &str,
        version: i64,
    ) -> Result<Option<Self>> {
        let revision = Snapshot { name: name.into(), version, ..Snapshot::default() };
        Self::latest(&cluster.get(&record_name(namespace, &revision)).await?, name)
    }

    /// The newest revision of the release that a HelmRelease names.
    pub async fn for_helm_release(cluster: &Cluster, release: &Object) -> Result<Option<Self>> {
        let spec: HelmReleaseSpec = release.spec().map_err(ClusterError::invalid)?;
        let address = spec.address(&release.object_ref());
        Self::read(cluster, &address.storage_namespace, &address.name).await
    }

    /// A record as helm prints it.
    pub fn from_record(record: Value) -> Self {
        Self { record, secret: None }
    }

    /// Makes what a dry run printed the revision after `previous`, as of now.
    pub fn follow(&mut self, previous: Option<&Self>, is_upgrade: bool) {
        let previous = previous.map(Self::view);
        let now = Timestamp::now();
        let first = previous.as_ref().filter(|_| is_upgrade).map(|last| last.info.first_deployed);
        self.record["version"] = previous.map_or(1, |last| last.version + 1).into();
        self.record["info"]["first_deployed"] = json!(first.unwrap_or(now));
        self.record["info"]["last_deployed"] = json!(now);
    }

    /// A Secret with no more of this revision than helm needs to render the next. Of its objects
    /// that is only their names, as helm is slow to parse the rest.
    pub fn outline(&self) -> Secret {
        let stub = |name: ObjectRef| document(&name.manifest(json!({})));
        let stubs = self.objects().map(|names| names.into_iter().map(stub).collect::<String>());
        let record = json!({
            "name": self.record["name"],
            "namespace": self.record["namespace"],
            "version": self.record["version"],
            "manifest": stubs.as_deref().unwrap_or(self.manifest_text()),
            "info": {"status": ReleaseState::Deployed},
            "chart": {"metadata": self.record["chart"]["metadata"]},
        });
        secret(ObjectMeta::default(), BASE64_STANDARD.encode(record.to_string()))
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

    pub fn version(&self) -> i64 {
        self.view().version
    }

    pub fn state(&self) -> ReleaseState {
        self.view().info.status
    }

    /// Its name and its version.
    pub fn chart(&self) -> (String, String) {
        let ChartMetadata { name, version, .. } = self.view().chart.metadata;
        (name, version)
    }

    /// By its cluster's clock, unless the record is in a database.
    pub fn created_at(&self) -> Timestamp {
        let created =
            self.secret.as_ref().and_then(|(_, metadata)| metadata.creation_timestamp.as_ref());
        created.map_or_else(|| self.snapshot().last_deployed, |time| time.0)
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
        let digest = |text: &[u8]| format!("sha256:{}", sha256_hex(text));
        Snapshot {
            name,
            namespace,
            version,
            status: info.status,
            chart_name: chart.metadata.name,
            chart_version: chart.metadata.version,
            app_version: Some(chart.metadata.app_version).filter(|version| !version.is_empty()),
            config_digest: digest(&farside_manifest::to_go_yaml(&self.values())),
            digest: digest(self.record.to_string().as_bytes()),
            action: None,
            first_deployed: whole_seconds(info.first_deployed),
            last_deployed: whole_seconds(info.last_deployed),
        }
    }

    /// The release's manifests. Those that name no namespace get the release's.
    pub fn manifests(&self) -> Result<Vec<Value>> {
        let mut manifests = self.manifests_in(self.manifest_text())?;
        // What was made with a `generateName` cannot be found again.
        manifests.retain(|manifest| !ObjectRef::from_manifest(manifest).name.is_empty());
        Ok(manifests)
    }

    /// Like `manifests`, with those that have no name.
    pub fn all_manifests(&self) -> Result<Vec<Value>> {
        self.manifests_in(self.manifest_text())
    }

    pub fn manifest_text(&self) -> &str {
        self.record["manifest"].as_str().unwrap_or_default()
    }

    pub fn objects(&self) -> Result<Vec<ObjectRef>> {
        Ok(self.manifests()?.iter().map(ObjectRef::from_manifest).collect())
    }

    pub fn hooks(&self) -> Vec<Hook> {
        Vec::deserialize(&self.record["hooks"]).unwrap_or_default()
    }

    pub fn hook_manifests(&self, hook: &Hook) -> Result<Vec<Value>> {
        self.manifests_in(&hook.manifest)
    }

    /// `index` is the hook's among [`Self::hooks`].
    pub fn set_hook_phase(&mut self, index: usize, phase: HookPhase) {
        let Some(hook) = self.record["hooks"].get_mut(index) else { return };
        let time = if phase == HookPhase::Running { "started_at" } else { "completed_at" };
        hook["last_run"][time] = json!(Timestamp::now());
        hook["last_run"]["phase"] = json!(phase);
    }

    /// The hooks that have started and not succeeded.
    pub fn unfinished_hooks(&self) -> Result<Vec<ObjectRef>> {
        let mut objects = Vec::new();
        for hook in self.hooks() {
            if hook.last_run.phase.is_some_and(|phase| phase != HookPhase::Succeeded) {
                objects.extend(self.hook_manifests(&hook)?.iter().map(ObjectRef::from_manifest));
            }
        }
        Ok(objects)
    }

    fn manifests_in(&self, manifest: &str) -> Result<Vec<Value>> {
        let Record { name, namespace, .. } = self.view();
        let documents = farside_manifest::parse_helm_manifests(manifest).map_err(|error| {
            ClusterError::Invalid(format!("the manifest in Helm's record of {name}: {error}"))
        })?;
        let opened = documents.into_iter().flat_map(list_items);
        let with_namespace = |mut manifest: Value| {
            let metadata = manifest.get_mut("metadata")?.as_object_mut()?;
            if metadata.get("namespace").and_then(Value::as_str).is_none_or(str::is_empty) {
                metadata.insert("namespace".into(), namespace.as_str().into());
            }
            Some(manifest)
        };
        Ok(opened.filter_map(with_namespace).collect())
    }

    /// Changes the record, and stores nothing.
    pub fn set_state(&mut self, state: ReleaseState, description: Option<&str>) {
        self.record["info"]["status"] = json!(state);
        if let Some(description) = description {
            self.record["info"]["description"] = description.into();
        }
    }

    pub fn encode(&self) -> std::io::Result<String> {
        let json = serde_json::to_vec(&self.record)?;
        let pack = |level| {
            let mut packed = GzEncoder::new(Vec::new(), Compression::new(level));
            packed.write_all(&json).and_then(|()| packed.finish())
        };
        let packed = pack(4)?;
        let packed = if packed.len() < NEAR_SECRET_LIMIT { packed } else { pack(9)? };
        Ok(BASE64_STANDARD.encode(packed))
    }

    /// Takes the objects at these indexes out of its manifests, so that an uninstall leaves them.
    pub fn remove_objects(&mut self, indexes: &[usize]) -> Result<()> {
        let kept =
            self.manifests()?.into_iter().enumerate().filter(|(at, _)| !indexes.contains(at));
        let documents = kept.map(|(_, manifest)| document(&manifest));
        self.record["manifest"] = documents.collect::<String>().into();
        Ok(())
    }

    /// Writes the record to a new Secret, with the labels that were given to `previous`.
    pub async fn create(
        &mut self,
        cluster: &Cluster,
        namespace: &str,
        previous: Option<&Self>,
    ) -> Result<()> {
        let Record { name, version, info, .. } = self.view();
        let previous = previous.and_then(|previous| previous.secret.as_ref());
        let mut labels = previous.and_then(|(_, secret)| secret.labels.clone()).unwrap_or_default();
        labels.remove("modifiedAt");
        let own = [
            ("owner", "helm".into()),
            ("name", name.clone()),
            ("version", version.to_string()),
            ("status", json!(info.status).as_str().unwrap_or_default().into()),
            ("createdAt", Timestamp::now().as_second().to_string()),
        ];
        labels.extend(own.map(|(key, value)| (key.into(), value)));
        let name = record_name(namespace, &Snapshot { name, version, ..Snapshot::default() });
        let metadata = ObjectMeta { labels: Some(labels), ..name.metadata() };
        let body = self.encode().map_err(ClusterError::invalid)?;
        self.secret = Some((name, cluster.create(&secret(metadata, body)).await?.metadata));
        Ok(())
    }

    /// Writes the record to the Secret that it came from.
    pub async fn store(&mut self, cluster: &Cluster) -> Result<()> {
        let body = self.encode().map_err(ClusterError::invalid)?;
        let state = self.state();
        let Some((secret, metadata)) = &mut self.secret else {
            return Err(ClusterError::Invalid("the record is in no Secret".into()));
        };
        let patch = json!({
            "metadata": {"resourceVersion": metadata.resource_version, "labels": {"status": state}},
            "data": {"release": BASE64_STANDARD.encode(body)},
        });
        *metadata = cluster.merge_patch(secret, &patch).await?.metadata;
        Ok(())
    }
}

fn document(manifest: &Value) -> String {
    format!("---\n{}", to_flow_yaml(manifest))
}

fn secret(metadata: ObjectMeta, body: String) -> Secret {
    let data = [("release".into(), ByteString(body.into()))];
    Secret {
        metadata,
        type_: Some(RECORD_TYPE.into()),
        data: Some(data.into()),
        ..Secret::default()
    }
}

/// The items of a list, or else the document itself. Those of a typed list need not say their kind.
fn list_items(mut document: Value) -> Vec<Value> {
    let Some(items) = document.get_mut("items").and_then(Value::as_array_mut) else {
        return vec![document];
    };
    let mut items = std::mem::take(items);
    let kind = document["kind"].as_str().unwrap_or_default().trim_end_matches("List");
    for item in items.iter_mut().filter_map(Value::as_object_mut) {
        item.entry("kind").or_insert_with(|| kind.into());
        item.entry("apiVersion").or_insert_with(|| document["apiVersion"].clone());
    }
    items.into_iter().flat_map(list_items).collect()
}
