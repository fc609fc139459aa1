//! The same objects go to the engine and to Flux, each with a hub and a site of its own, and the
//! results are compared. What `observe` leaves out is in the manual's table of differences.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use farside_api::{Kind, Object, ObjectRef, RECONCILING, kinds};
use farside_cluster::helm_storage::Release;
use farside_manifest::{Tree, leaves};
use serde_json::{Value, json};

use crate::harness::{Case, has};
use crate::manifests::{chart, object, tree};

/// How long after one side the other may come to the same result.
const MAX_LAG: Duration = Duration::from_secs(40);
pub const SERVICE_ACCOUNT: Kind = Kind::from_static("v1", "ServiceAccount");
const COMPARED: [Kind; 6] = [
    kinds::CONFIG_MAP,
    kinds::SECRET,
    kinds::DEPLOYMENT,
    kinds::JOB,
    SERVICE_ACCOUNT,
    kinds::NAMESPACE,
];

pub struct Pair {
    pub name: &'static str,
    pub engine: Case,
    pub flux: Case,
    differences: Mutex<Vec<String>>,
}

/// A test goes on after a difference, so that one run shows them all.
impl Drop for Pair {
    fn drop(&mut self) {
        let differences = self.differences.lock().unwrap().join("\n");
        if !std::thread::panicking() {
            assert!(differences.is_empty(), "{}: engine | Flux\n{differences}", self.name);
        }
        eprint!("{differences}");
    }
}

impl Pair {
    pub async fn new(name: &'static str) -> Self {
        let flux = Case::on_flux(name).await;
        Self { name, flux, engine: Case::new(name).await, differences: Mutex::default() }
    }

    pub fn sides(&self) -> [&Case; 2] {
        [&self.engine, &self.flux]
    }

    pub async fn apply(&self, manifest: Value) -> ObjectRef {
        self.engine.apply(manifest.clone()).await;
        self.flux.apply(manifest).await
    }

    pub async fn change(&self, name: &ObjectRef, spec: Value) {
        for side in self.sides() {
            side.change(name, spec.clone()).await;
        }
    }

    /// Applies an object in this test's namespace at both sites, as `manager`.
    pub async fn put(&self, manager: &str, mut manifest: Value) {
        manifest["metadata"]["namespace"] = self.name.into();
        for side in self.sides() {
            side.site.apply(manager, &manifest).await.unwrap();
        }
    }

    pub async fn source(&self, kind: &Kind, mut spec: Value, expected: &str) -> ObjectRef {
        spec["interval"] = "1h".into();
        let name = self.apply(object(kind, self.name, json!({"spec": spec}))).await;
        self.compare(&name, expected).await;
        name
    }

    pub async fn commit(&self, files: &[(&str, String)]) -> String {
        self.commit_tree(&tree(files)).await
    }

    pub async fn commit_tree(&self, files: &Tree) -> String {
        let repository = format!("git/{}", self.name);
        let commit = self.engine.origin.commit(&repository, "main", files).unwrap();
        let spec = json!({"url": self.engine.origin.url(&repository), "ref": {"branch": "main"}});
        self.source(&kinds::GIT_REPOSITORY, spec, "Ready=True/Succeeded").await;
        commit
    }

    pub async fn publish(&self, version: &str, files: &[(&str, String)]) {
        let repository = format!("charts/{}", self.name);
        self.engine.origin.publish_chart(&repository, &chart(version, files)).unwrap();
        let spec = json!({"url": self.engine.origin.url(&repository)});
        self.source(&kinds::HELM_REPOSITORY, spec, "Ready=True/Succeeded").await;
    }

    /// Changes the spec, and compares.
    #[track_caller]
    pub fn edit(&self, name: &ObjectRef, spec: Value, expected: &str) -> impl Future<Output = ()> {
        let compared = self.compare(name, expected);
        async move {
            self.change(name, spec).await;
            compared.await
        }
    }

    /// Has both sides reconcile, waits until Flux has the condition `Type=Status/Reason`, and compares.
    #[track_caller]
    pub fn compare(&self, name: &ObjectRef, expected: &str) -> impl Future<Output = ()> {
        let step = format!("{}, {name} with {expected}", std::panic::Location::caller());
        async move {
            tokio::join!(self.engine.reconcile(name), self.flux.reconcile(name));
            has(&self.flux.hub, name, expected, "").await;
            self.wait_until_equal(name, &step).await;
        }
    }

    pub async fn delete(&self, name: &ObjectRef) {
        tokio::join!(self.engine.delete(name), self.flux.delete(name));
        self.wait_until_equal(name, &format!("the deletion of {name}")).await;
    }

    async fn wait_until_equal(&self, name: &ObjectRef, step: &str) {
        // After a first difference, later ones are likely, and must not each cost the whole wait.
        let has_differed = !self.differences.lock().unwrap().is_empty();
        let deadline = Instant::now() + if has_differed { MAX_LAG / 8 } else { MAX_LAG };
        loop {
            let (engine, flux) =
                tokio::join!(observe(&self.engine, name), observe(&self.flux, name));
            let found = differences(&engine, &flux);
            if found.is_empty() {
                return;
            }
            if Instant::now() > deadline {
                let messages = async |side: &Case| {
                    let found = side.hub.get(name).await.unwrap().unwrap_or_default();
                    found.ready_condition().map(|ready| ready.message).unwrap_or_default()
                };
                let said =
                    format!("{} | {}", messages(&self.engine).await, messages(&self.flux).await);
                let report = format!("at {step}: {said}\n  {}", found.join("\n  "));
                return self.differences.lock().unwrap().push(report);
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}

fn differences(engine: &Value, flux: &Value) -> Vec<String> {
    let [engine, flux] = [engine, flux].map(|side| {
        BTreeMap::from_iter(leaves(side).into_iter().map(|(path, leaf)| (path, leaf.value.clone())))
    });
    // Flux drops Events once an object has had many, so the engine may have more.
    let paths = flux.keys().chain(engine.keys().filter(|path| !path.starts_with("events")));
    let differing = paths.filter(|path| engine.get(*path) != flux.get(*path));
    let describe =
        |path: &String| format!("{path}: {} | {}", json!(engine.get(path)), json!(flux.get(path)));
    BTreeSet::from_iter(differing).into_iter().map(describe).collect()
}

async fn observe(side: &Case, name: &ObjectRef) -> Value {
    let Some(found) = side.hub.get(name).await.unwrap() else {
        return json!({"site": applied(side).await, "records": records(side).await});
    };
    let mut observed = json!({"status": status(&found), "events": events(side, &found).await});
    if !name.kind.name.ends_with("Repository") {
        observed["site"] = applied(side).await;
        observed["records"] = records(side).await;
    }
    observed
}

fn status(found: &Object) -> Value {
    // Flux sets Reconciling afresh at each retry.
    let conditions = found.conditions();
    let conditions = conditions.iter().filter(|condition| condition.type_ != RECONCILING);
    let conditions: Value = conditions
        .map(|condition| (&condition.type_, format!("{:?}/{}", condition.status, condition.reason)))
        .collect();
    let entries = found.items("/status/inventory/entries").iter();
    let entries = entries.filter(|_| found.gvk().is(&kinds::KUSTOMIZATION));
    let newest = found.items("/status/history").first().filter(|_| found.kind == "HelmRelease");
    let newest = newest.filter(|newest| newest["status"] != "uninstalling");
    let revision = ["name", "namespace", "version", "status", "chartName", "configDigest"];
    let mut status = json!({
        "conditions": conditions,
        "inventory": entries.map(|entry| (entry["id"].as_str().unwrap(), entry["v"].clone())).collect::<Value>(),
        "history": newest.map(|newest| revision.map(|field| (field, newest[field].clone())).into_iter().collect::<Value>()),
        "chartVersion": newest.and_then(|newest| newest["chartVersion"].as_str()).map(comparable_version),
        "artifact": found.at("/status/artifact/revision").filter(|_| found.kind != "HelmRepository"),
        "lastAppliedRevision": found.at("/status/lastAppliedRevision"),
        "storageNamespace": found.at("/status/storageNamespace").filter(|_| newest.is_some()),
    });
    farside_cluster::drop_nulls(&mut status);
    status
}

/// Without the short build metadata that stands for `valuesFiles`. That of a revision is longer.
fn comparable_version(version: &str) -> &str {
    version
        .split_once('+')
        .filter(|(_, build)| build.len() <= 8)
        .map_or(version, |(plain, _)| plain)
}

async fn events(side: &Case, found: &Object) -> Value {
    let about_it = format!("involvedObject.uid={}", found.uid());
    let kind = Kind::new("v1", "Event");
    let events = side.hub.list_by_fields(&kind, found.namespace(), &about_it).await.unwrap();
    let is_source = found.kind.ends_with("Repository");
    let outcomes = events.iter().filter_map(|event| {
        let reason = event.text("/reason")?;
        let is_normal = event.text("/type")? == "Normal";
        let is_progress = reason.starts_with("HelmChart")
            || ["Progressing", "DependencyNotReady"].contains(&reason)
            || (is_source && is_normal);
        (!is_progress).then_some((reason, is_normal))
    });
    outcomes.collect()
}

/// The objects in this test's namespace at the site, and in those that are named after it.
async fn applied(side: &Case) -> Value {
    let mut all = json!({});
    for kind in COMPARED {
        for found in side.site.list(&kind, "", "").await.unwrap() {
            let namespace = if kind == kinds::NAMESPACE { found.name() } else { found.namespace() };
            let is_ours =
                namespace == side.name || namespace.starts_with(&format!("{}--", side.name));
            let is_generated = ["kube-root-ca.crt", "default"].contains(&found.name());
            if is_ours
                && !is_generated
                && found.label("owner") != Some("helm")
                && !found.is_deleting()
            {
                let name = found.object_ref().to_string();
                all[name] = comparable(found);
            }
        }
    }
    all
}

fn comparable(mut found: Object) -> Value {
    let managers = found.metadata.managed_fields.take().into_iter().flatten();
    let managers = managers.filter(|entry| entry.subresource.is_none());
    let managers = BTreeSet::from_iter(managers.map(|entry| (entry.manager, entry.operation)));
    let mut value = json!(found);
    value["metadata"] = json!({"labels": found.metadata.labels, "annotations": found.metadata.annotations, "generation": found.metadata.generation});
    value["managers"] = format!("{managers:?}").into();
    value["status"] = Value::Null;
    without_markers(value)
}

/// Without what differs from one cluster to another, and what only one of the two adds.
fn without_markers(value: Value) -> Value {
    let is_marker = |key: &str| {
        key.ends_with("controller-uid")
            // The API server labels a Job so only if it has no labels, and Flux adds two.
            || key.ends_with("job-name")
            || key == "farside.dev/created-by"
            || key == "helm.toolkit.fluxcd.io/name"
            || key == "helm.toolkit.fluxcd.io/namespace"
    };
    match value {
        Value::Array(items) => items.into_iter().map(without_markers).collect(),
        Value::Object(fields) => {
            let fields = fields.into_iter().filter(|(key, _)| !is_marker(key));
            let fields = fields.map(|(key, field)| (key, without_markers(field)));
            fields.filter(|(_, field)| !field.is_null() && *field != json!({})).collect()
        }
        other => other,
    }
}

/// Each revision in Helm's storage, of the releases that are named after this test.
pub async fn records(side: &Case) -> Value {
    let mut all = json!({});
    for secret in side.site.list(&kinds::SECRET, "", "owner=helm").await.unwrap() {
        let name = secret.label("name").unwrap();
        if name == side.name || name.starts_with(&format!("{}--", side.name)) {
            let release = Release::latest([&secret], name).unwrap().unwrap();
            let snapshot = release.snapshot();
            let manifests = release.manifests().unwrap().into_iter();
            let manifests: Value = manifests
                .map(|manifest| {
                    (ObjectRef::from_manifest(&manifest).to_string(), without_markers(manifest))
                })
                .collect();
            all[format!("{}/{name} v{}", secret.namespace(), snapshot.version)] = json!({
                "status": snapshot.status,
                "chart": format!("{}@{}", snapshot.chart_name, comparable_version(&snapshot.chart_version)),
                "values": release.values(),
                "serverSide": release.is_server_side(),
                "manifests": manifests,
            });
        }
    }
    all
}
