//! The commands that need no cluster.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::apps::assert_contains;
use crate::harness::{FARSIDE, failed, succeeded};

fn product(folder: &Path, line: &str) -> Output {
    Command::new(FARSIDE)
        .env_clear()
        .current_dir(folder)
        .arg("product")
        .args(line.split(' '))
        .output()
        .unwrap()
}

/// A version manifest in F5's layout, with a chart and an image that no component takes.
fn version_manifest(versions: &[&str]) -> String {
    let all = |names: &[&str]| {
        names.iter().map(|name| json!({"name": name, "version": "1.2.3"})).collect::<Vec<_>>()
    };
    let charts = all(&[
        "charts/f5-tmm",
        "charts/f5ingress",
        "charts/csrc",
        "charts/f5-spk-crds-common",
        "charts/f5-lifecycle-operator",
    ]);
    let release = |version| json!({"version": version, "helm_charts": charts, "docker_images": all(&["images/tmm-img", "images/other"])});
    json!({"releases": versions.iter().map(release).collect::<Vec<_>>()}).to_string()
}

#[test]
fn the_example_lints_and_plans_and_a_fault_names_its_file() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line| product(folder.path(), line);
    succeeded(run("init relay"));
    assert_contains(&failed(run("init relay")), &["choose another name"]);
    succeeded(run("lint -f relay/manifests"));
    let plan: Value = succeeded(run("plan -f relay/manifests -o json")).parse().unwrap();
    let forwarder = &plan[0]["components"][3];
    assert_eq!(
        (&forwarder["dependsOn"], &forwarder["values"]["image"]),
        (&json!(["signalling"]), &json!("registry.example/relay/busybox:1"))
    );
    let file = folder.path().join("relay/manifests/instance.yaml");
    std::fs::write(
        &file,
        std::fs::read_to_string(&file).unwrap().replace("region:", "regoin: x\n    region:"),
    )
    .unwrap();
    assert_contains(
        &failed(run("lint -f relay/manifests")),
        &["instance.yaml", "spec.settings", "regoin"],
    );
}

#[test]
fn an_import_lists_what_it_cannot_place() {
    let folder = tempfile::tempdir().unwrap();
    let spec = json!({
        "manifestVersion": "2.2.0-1.2", "deploymentSize": "Large", "wholeCluster": true, "image": {"repository": "vendor.test/images"},
        "advanced": {"tmm": {"env": [{"name": "A", "value": "b"}]}, "envDiscovery": {"stopOnFail": false, "disableCheckVFs": true, "runAfterSuccess": false}},
    });
    let theirs = json!({"apiVersion": "k8s.f5.com/v1", "kind": "BNKGatewayClass", "metadata": {"name": "edge"}, "spec": spec});
    let write = |name, text: String| std::fs::write(folder.path().join(name), text).unwrap();
    write("theirs.json", theirs.to_string());
    write("manifest.yaml", version_manifest(&["2.1.0"]));
    let import =
        || product(folder.path(), "import -f theirs.json --manifest manifest.yaml -o json");
    assert_contains(
        &failed(import()),
        &["manifest.yaml: it has no release 2.2.0-1.2; it has [2.1.0]"],
    );
    write("manifest.yaml", version_manifest(&["2.1.0", "2.2.0-1.2"]));
    let outcome = import();
    let output = String::from_utf8_lossy(&outcome.stderr).into_owned();
    assert_contains(
        &output,
        &[
            "for charts/f5-lifecycle-operator, images/other, the part rabbitmq",
            "the part afm and its settings (no chart)",
            "for spec.advanced.envDiscovery.runAfterSuccess, spec.wholeCluster\n",
        ],
    );
    let ours: Value = succeeded(outcome).parse().unwrap();
    assert_eq!(
        ours["items"][1]["spec"]["discovery"],
        json!({"haltOnFail": false, "skip": ["VirtualFunctions"]})
    );
    write("ours.json", ours.to_string());
    assert_contains(
        &succeeded(product(folder.path(), "plan -f ours.json")),
        &[
            "f5-tmm: charts/f5-tmm@1.2.3, in the data plane, after f5-ingress",
            "vendor.test/images/tmm-img:1.2.3",
            "\"Large\"",
        ],
    );
}

#[test]
#[ignore = "needs FARSIDE_CORPUS, a folder that holds flo"]
fn corpus_real_instances_import_and_plan() {
    let folder = tempfile::tempdir().unwrap();
    let corpus = Path::new(&std::env::var("FARSIDE_CORPUS").unwrap()).join("flo");
    std::fs::write(
        folder.path().join("manifest.yaml"),
        version_manifest(&["2.1.0-3.1736.1-0.1.27", "2.2.0-3.2226.0-0.0.385"]),
    )
    .unwrap();
    for file in
        ["bnkgatewayclass-2.1-dpu.yaml", "cneinstance-2.2-dpu.yaml", "cneinstance-2.2-vm-lab.yaml"]
    {
        std::fs::copy(corpus.join(file), folder.path().join(file)).unwrap();
        let outcome = product(folder.path(), &format!("import -f {file} --manifest manifest.yaml"));
        assert_contains(
            &String::from_utf8_lossy(&outcome.stderr),
            &["spec.advanced.demoMode.enabled"],
        );
        std::fs::write(folder.path().join("ours.yaml"), succeeded(outcome)).unwrap();
        assert_contains(
            &succeeded(product(folder.path(), "plan -f ours.yaml")),
            &["TMM_CALICO_ROUTER", "EXCLUDE_CIDR", "far-secret", "\"nfs\""],
        );
    }
}
