//! The ten CRDs, on a real API server and beside upstream's.

use std::collections::BTreeMap;
use std::path::Path;

use farside_api::gnmic;
use farside_cluster::ensure_crds;
use farside_manifest::{Tree, parse_documents};
use serde_json::{Value, json};

use super::resources;
use crate::bare::Bare;
use crate::lab::{eventually, succeeded};

/// With the file of each.
fn upstreams(folder: &str) -> Vec<(String, Value)> {
    let corpus = std::env::var("FARSIDE_CORPUS").unwrap();
    let files = Tree::read_folder(&Path::new(&corpus).join("gnmic").join(folder)).unwrap();
    let read = |(name, content): (&str, &[u8])| {
        Vec::from_iter(
            parse_documents(content).unwrap().into_iter().map(|own| (name.to_owned(), own)),
        )
    };
    files.under("").flat_map(read).collect()
}

/// What decides whether a value is taken, and what is stored, by field.
fn shape(schema: &Value, path: String, all: &mut BTreeMap<String, Value>) {
    for key in ["type", "required", "enum", "default", "x-kubernetes-preserve-unknown-fields"] {
        let mut value = schema[key].clone();
        if let Some(items) = value.as_array_mut() {
            items.retain(|own| !own.is_null());
            items.sort_by_key(Value::to_string);
        }
        all.extend((!value.is_null()).then(|| (format!("{path} {key}"), value)));
    }
    let inner = ["items", "additionalProperties"].map(|key| ("*", &schema[key]));
    let fields = schema["properties"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, own)| (name.as_str(), own));
    for (name, own) in fields.chain(inner).filter(|(_, own)| own.is_object()) {
        shape(own, format!("{path}.{name}"), all);
    }
}

#[test]
#[ignore = "needs FARSIDE_CORPUS"]
fn each_kind_has_upstreams_fields() {
    let shapes = |crds: Vec<Value>| {
        let mut all = BTreeMap::new();
        for crd in crds {
            let (name, version) =
                (crd["spec"]["names"]["plural"].as_str().unwrap(), &crd["spec"]["versions"][0]);
            all.insert(
                name.into(),
                json!([crd["spec"]["scope"], version["name"], version["subresources"]]),
            );
            let columns = version["additionalPrinterColumns"].as_array().into_iter().flatten();
            all.insert(
                format!("{name} columns"),
                columns.map(|own| json!([own["name"], own["jsonPath"]])).collect(),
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
    let (ours, theirs) =
        (shapes(gnmic::crds()), shapes(upstreams("crds").into_iter().map(|own| own.1).collect()));
    let differs = |key: &String| {
        (ours.get(key) != theirs.get(key)).then(|| {
            format!("{key}: {} here, {} there", json!(ours.get(key)), json!(theirs.get(key)))
        })
    };
    let differences: std::collections::BTreeSet<_> =
        ours.keys().chain(theirs.keys()).filter_map(differs).collect();
    assert!(
        differences.is_empty() && theirs.len() > 300,
        "{}",
        Vec::from_iter(differences).join("\n")
    );
}

#[tokio::test]
#[ignore = "needs FARSIDE_CORPUS"]
async fn upstreams_crds_are_adopted_and_its_examples_fare_the_same() {
    let bare = Bare::start("gnmic-examples").await;
    for (_, crd) in upstreams("crds") {
        bare.cluster.apply("helm", &crd).await.unwrap();
    }
    let [kept, bad] =
        ["Target kept: {address: 'a:1', profile: p}", "Target bad: {address: a, profile: p}"]
            .map(|line| resources("default", line).remove(0));
    eventually("upstream's CRDs are served", async || {
        bare.cluster.apply("test", &kept).await.is_ok()
    })
    .await;
    succeeded(bare.farside("install --adopt-crds"));
    eventually("ours are served", async || bare.cluster.rehearse("test", &bad).await.is_err())
        .await;
    assert_eq!(bare.cluster.list(&gnmic::TARGET, "default", "").await.unwrap().len(), 1);

    let (examples, mut refused) = (upstreams("examples"), Vec::new());
    for (file, example) in &examples {
        let mut example = example.clone();
        example["metadata"]["namespace"] = "default".into();
        if let Err(error) = bare.cluster.rehearse("test", &example).await {
            refused
                .push(format!("{file} {}: {error}", example["metadata"]["name"].as_str().unwrap()));
        }
    }
    // Those that are not stale break a rule of upstream's webhooks.
    let expected: [(&str, &str); 2] =
        [("stale/ts-noAuth.yaml", "noAuthentication"), ("stale/ts.yaml", "authorization")];
    let is_expected = |(own, (start, words)): (&String, (&str, &str))| {
        own.starts_with(start) && own.contains(words)
    };
    assert!(
        refused.len() == expected.len() && refused.iter().zip(expected).all(is_expected),
        "{refused:#?}"
    );
    assert_eq!(examples.len(), 151);
}

#[tokio::test]
async fn admission_needs_no_webhook() {
    let bare = Bare::start("gnmic-admission").await;
    ensure_crds(&bare.cluster, gnmic::crds()).await.unwrap();
    let (early, late) = ("'2026-01-01T00:00:00Z'", "'2026-01-02T00:00:00Z'");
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
        let said = bare
            .cluster
            .rehearse("test", &resources("default", line)[0])
            .await
            .err()
            .map(|error| error.to_string())
            .unwrap_or_default();
        assert!(said.contains(refusal) && said.is_empty() == refusal.is_empty(), "{line}: {said}");
    }
}
