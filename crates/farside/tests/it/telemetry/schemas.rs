//! The ten CRDs, on a real API server and beside upstream's.

use std::collections::BTreeMap;
use std::path::Path;

use farside_api::gnmic;
use farside_cluster::ensure_crds;
use farside_manifest::{Tree, parse_documents};
use serde_json::{Value, json};

use super::resources;
use crate::bare::Bare;
use crate::harness::{eventually, succeeded};
use crate::manifests::merged;

fn upstreams(folder: &str) -> Vec<Value> {
    let corpus = std::env::var("FARSIDE_CORPUS").unwrap();
    let files = Tree::read_folder(&Path::new(&corpus).join("gnmic").join(folder)).unwrap();
    files.under("").flat_map(|(_, content)| parse_documents(content).unwrap()).collect()
}

/// An Output's servers are left unnamed, and nothing is started.
#[test]
fn corpus_the_collector_takes_each_output_and_processor() {
    let folder = tempfile::tempdir().unwrap();
    let mut refused = Vec::new();
    let mut examples = upstreams("examples");
    examples.retain(|example| example["kind"] == "Output" || example["kind"] == "Processor");
    assert!(examples.len() > 40, "{}", examples.len());
    for example in examples {
        let (type_, config) =
            (example["spec"]["type"].as_str().unwrap(), &example["spec"]["config"]);
        let mut file = json!({"api-server": {}, "outputs": {"o": {"type": "file", "event-processors": ["p"]}}, "processors": {"p": {type_: config}}});
        if example["kind"] == "Output" {
            let given = config.as_object().cloned().unwrap_or_default().into();
            file["outputs"]["o"] = merged(json!({"type": type_, "url": "http://127.0.0.1"}), given);
        }
        let path = folder.path().join("config.yaml");
        std::fs::write(&path, file.to_string().replace('$', "")).unwrap();
        let mut command = std::process::Command::new(crate::harness::FARSIDE);
        let output =
            command.args(["collector", "--dry-run", "--config"]).arg(&path).output().unwrap();
        let report = String::from_utf8_lossy(&output.stderr);
        refused.extend((!output.status.success()).then(|| {
            format!("{}: {}", example["metadata"]["name"], report.lines().last().unwrap())
        }));
    }
    // gnmic refuses these too.
    let expected = ["jq has no len", "transforms: [0]: it must be a map", "jq has no hasPrefix"];
    assert_eq!(refused.len(), expected.len(), "{refused:#?}");
    assert!(refused.iter().zip(expected).all(|(cause, end)| cause.ends_with(end)), "{refused:#?}");
}

/// What decides whether a value is taken, and what is stored, by field.
fn shape(schema: &Value, path: String, all: &mut BTreeMap<String, Value>) {
    for key in ["type", "required", "enum", "default", "x-kubernetes-preserve-unknown-fields"] {
        let mut value = schema[key].clone();
        if let Some(items) = value.as_array_mut() {
            items.retain(|item| !item.is_null());
            items.sort_by_key(Value::to_string);
        }
        all.extend((!value.is_null()).then(|| (format!("{path} {key}"), value)));
    }
    let inner = ["items", "additionalProperties"].map(|key| ("*", &schema[key]));
    let fields = schema["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, child)| (name.as_str(), child));
    for (name, child) in fields.chain(inner).filter(|(_, child)| child.is_object()) {
        shape(child, format!("{path}.{name}"), all);
    }
}

#[test]
#[ignore = "needs FARSIDE_CORPUS"]
fn corpus_each_kind_has_upstreams_fields() {
    let shapes = |crds: Vec<Value>| {
        let mut all = BTreeMap::new();
        for crd in crds {
            let name = crd["spec"]["names"]["plural"].as_str().unwrap();
            let version = &crd["spec"]["versions"][0];
            all.insert(
                name.into(),
                json!([crd["spec"]["scope"], version["name"], version["subresources"]]),
            );
            let columns = version["additionalPrinterColumns"].as_array().into_iter().flatten();
            all.insert(
                format!("{name} columns"),
                columns.map(|column| json!([column["name"], column["jsonPath"]])).collect(),
            );
            for part in ["spec", "status"] {
                shape(
                    &version["schema"]["openAPIV3Schema"]["properties"][part],
                    format!("{name}.{part}"),
                    &mut all,
                );
            }
        }
        all
    };
    let ours = shapes(gnmic::crds());
    let theirs = shapes(upstreams("crds"));
    let differs = |key: &String| {
        (ours.get(key) != theirs.get(key)).then(|| {
            format!("{key}: {} here, {} there", json!(ours.get(key)), json!(theirs.get(key)))
        })
    };
    // Upstream takes a selector with an unknown operator, and fails on it later.
    let keys = ours.keys().filter(|key| !key.ends_with(".matchExpressions.*.operator enum"));
    let differences: std::collections::BTreeSet<_> =
        keys.chain(theirs.keys()).filter_map(differs).collect();
    assert!(
        differences.is_empty() && theirs.len() > 300,
        "{}",
        Vec::from_iter(differences).join("\n")
    );
}

#[tokio::test]
#[ignore = "needs FARSIDE_CORPUS"]
async fn corpus_upstreams_crds_are_adopted_and_its_examples_fare_the_same() {
    let bare = Bare::start("gnmic-examples").await;
    for crd in upstreams("crds") {
        let name = bare.cluster.apply("helm", &crd).await.unwrap().object_ref();
        crate::harness::until(&bare.cluster, &name, |found| {
            found.is_some_and(|crd| crd.conditions().is_true("Established"))
        })
        .await;
    }
    let [kept, bad] =
        ["Target kept: {address: 'a:1', profile: p}", "Pipeline bad: {clusterRef: c}"]
            .map(|line| resources("default", line).remove(0));
    eventually("upstream's CRDs are served", async || {
        bare.cluster.apply("test", &kept).await.is_ok()
    })
    .await;
    let before = refused_examples(&bare).await;
    succeeded(bare.farside("install --adopt-crds"));
    eventually("ours are served", async || bare.cluster.apply_dry_run("test", &bad).await.is_err())
        .await;
    assert_eq!(bare.cluster.list(&gnmic::TARGET, "default", "").await.unwrap().len(), 1);

    let mut after = refused_examples(&bare).await;
    // Two are stale, two have names in upper case, and one has no provider.
    assert_eq!(
        Vec::from_iter(before.keys()),
        ["netbox", "netbox-noauth", "targetsource-1", "vendorA-router1", "vendorB-router1"]
    );
    assert!(before.keys().all(|name| after.remove(name).is_some()));
    // These break a rule of upstream's webhooks.
    assert_eq!(Vec::from_iter(after.keys()), ["production-telemetry", "tenant-a-pipeline"]);
    assert!(after.values().all(|why| why.contains("targets need a subscription")), "{after:#?}");
}

/// Why, by name.
async fn refused_examples(bare: &Bare) -> BTreeMap<String, String> {
    let examples = upstreams("examples");
    let mut refused = BTreeMap::new();
    assert!(examples.len() > 150);
    for mut example in examples {
        // As `kubectl apply` does.
        farside_cluster::drop_nulls(&mut example);
        example["metadata"]["namespace"] = "default".into();
        if let Err(error) = bare.cluster.apply_dry_run("test", &example).await {
            refused.insert(example["metadata"]["name"].as_str().unwrap().into(), error.to_string());
        }
    }
    refused
}

#[tokio::test]
async fn admission_needs_no_webhook() {
    let bare = Bare::start("gnmic-admission").await;
    ensure_crds(&bare.cluster, gnmic::crds()).await.unwrap();
    let early = "'2026-01-01T00:00:00Z'";
    let late = "'2026-01-02T00:00:00Z'";
    let range = |start, end| {
        format!("Subscription a: {{paths: [/x], history: {{start: {start}, end: {end}}}}}")
    };
    for (line, refusal) in [
        ("Cluster a: {image: i, replicas: 0}", "replicas"),
        ("Cluster a: {image: i, api: {restPort: 70000}}", "restPort"),
        ("Cluster a: {image: i, api: {gnmiPort: 7890}}", "must differ"),
        ("Cluster a: {image: i, clientTLS: {}}", "issuerRef"),
        ("Cluster a: {image: i, grpcTunnel: {port: 1, tls: {issuerRef: ca}}}", ""),
        ("Pipeline a: {clusterRef: c, outputs: {outputRefs: [o]}}", "needs targets"),
        (
            "Pipeline a: {clusterRef: c, targetRefs: [t], outputs: {outputRefs: [o]}}",
            "need a subscription",
        ),
        ("Pipeline a: {clusterRef: c, inputs: {inputRefs: [i]}}", "needs an output"),
        ("Pipeline a: {clusterRef: c, inputs: {inputRefs: [i]}, outputs: {outputRefs: [o]}}", ""),
        ("Target a: {address: '[::1]:57400', profile: p}", ""),
        ("Target a: {address: 'a:0', profile: p}", "HOST:PORT"),
        ("Target a: {address: a, profile: p}", "HOST:PORT"),
        ("TargetProfile a: {retryTimer: 1s}", "at least 2s"),
        ("TargetProfile a: {tls: {minVersion: '1.0'}}", "1.1, 1.2 or 1.3"),
        ("TargetProfile a: {encoding: json}", "Unsupported value"),
        ("Subscription a: {mode: ONCE}", "give paths"),
        (&range(early, late), ""),
        (&range(late, early), "start must not be after end"),
        ("TunnelTargetPolicy a: {profile: p, match: {type: '(', id: x}}", "regular expression"),
        ("TunnelTargetPolicy a: {profile: p, match: {type: 'GNMI.*', id: x}}", ""),
        ("Output a: {type: pigeon}", "Unsupported value"),
        ("TargetSource a: {provider: {http: {}}}", "url, push or both"),
    ] {
        let output = bare
            .cluster
            .apply_dry_run("test", &resources("default", line)[0])
            .await
            .err()
            .map(|error| error.to_string())
            .unwrap_or_default();
        assert!(
            output.contains(refusal) && output.is_empty() == refusal.is_empty(),
            "{line}: {output}"
        );
    }
}
