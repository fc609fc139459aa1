//! The engine applies what helm renders. The result must be the one that helm itself gives.

use farside_api::{Kind, ObjectRef, kinds};
use serde_json::{Value, json};

use crate::faults::hub_process;
use crate::harness::{Case, succeeded};
use crate::manifests::*;

const ODD_YAML: &str = r#"apiVersion: parity.example/v1
kind: Sample
metadata:
  name: odd
  labels: {empty: }
  annotations:
spec:
  words: [yes, yES, n, Off, ~, "1", 12e4567, 1:30, 2024-01-02, 2024-01-02 10:00:00, _1, 0x, 1.2.3, -, .]
  numbers: [0644, 0o17, 0x1F, -0b11, 1_000, 08, 1e3, 1.50, +.5, 2., 9007199254740993, 1e21, -0]
  tagged: [!!str 1, !!int "2", !!binary YQ==]
  keys: {on: a, 010: b, 1.5: c, twice: 1, twice: 2}
  base: &base {x: 1, z: 1}
  merged: {x: 2, <<: *base, z: 2}
  loose: [
1, "a
b"]
  folded: >
    one
    two

     three
  kept: |+
    text

"#;

/// The objects of a release and its hook, without what names the release.
async fn delivered(case: &Case, namespace: &str) -> Value {
    let mut all = json!({});
    for kind in [kinds::CONFIG_MAP, kinds::SECRET, Kind::new("parity.example/v1", "Sample")] {
        for found in case.site.list(&kind, namespace, "owner!=helm").await.unwrap() {
            let name = format!("{}/{}", found.kind, found.name());
            all[name] = json!([found.metadata.labels, found.metadata.annotations, found.body]);
        }
    }
    all.as_object_mut().unwrap().remove("ConfigMap/kube-root-ca.crt");
    all.to_string()
        .replace(&format!("namespace\":\"{namespace}"), "namespace\":\"")
        .parse()
        .unwrap()
}

fn history(case: &Case, namespace: &str) -> Vec<Value> {
    let listed =
        succeeded(case.run("site-1", &format!("helm history parity -n {namespace} -o json")));
    let fields = ["revision", "status", "chart", "description"];
    let revisions: Vec<Value> = serde_json::from_str(&listed).unwrap();
    revisions.iter().map(|entry| json!(fields.map(|field| &entry[field]))).collect()
}

#[tokio::test]
async fn helm_gives_the_same_objects_and_history_and_can_go_on_from_ours() {
    let case = Case::new("parity").await;
    let hook = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: hook\n  annotations: {helm.sh/hook: 'pre-install,post-upgrade'}\ndata:\n  last: |\n    {{ .Release.Revision }} {{ .Release.IsInstall }}";
    let list = format!(
        "{{apiVersion: v1, kind: List, items: [{}]}}",
        config_map("{{ .Values.name }}", "1")
    );
    let secret = "{{ $old := lookup `v1` `Secret` .Release.Namespace `seen` }}\napiVersion: v1\nkind: Secret\nmetadata: {name: seen}\nstringData: {before: '{{ not (empty $old) }}'}";
    let kept = "{{ if eq .Values.name `a` }}\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: kept, annotations: {helm.sh/resource-policy: keep}}\n{{ end }}";
    let files = [
        ("crds/sample.yaml", definition("parity.example", "Sample")),
        ("templates/odd.yaml", ODD_YAML.into()),
        ("templates/hook.yaml", hook.into()),
        ("templates/list.yaml", list),
        ("templates/secret.yaml", secret.into()),
        ("templates/kept.yaml", kept.into()),
        ("templates/NOTES.txt", "Revision {{ .Release.Revision }}".into()),
    ];
    case.publish("1.0.0", &files).await;
    let [ours, theirs] = ["parity", "parity-helm"];
    let helm = |line: &str, namespace: &str| {
        succeeded(case.run("site-1", &format!("helm {line} -n {namespace}")))
    };
    let name = case.object_ref(kinds::HELM_RELEASE);
    for (value, reason) in
        [("a", "InstallSucceeded"), ("b", "UpgradeSucceeded"), ("c", "UpgradeSucceeded")]
    {
        let spec = json!({"values": {"name": value}, "storageNamespace": ours, "maxHistory": 2});
        case.apply(release(case.name, spec)).await;
        case.wait_for_ready(&name, reason, "").await;
        let flags = format!("--create-namespace --history-max=2 --set=name={value}");
        helm(
            &format!("upgrade --install parity origin/charts/parity/app-1.0.0.tgz {flags}"),
            theirs,
        );
        assert_eq!(delivered(&case, ours).await, delivered(&case, theirs).await, "{value}");
        assert_eq!(history(&case, ours), history(&case, theirs));
    }
    for part in ["notes", "values", "hooks", "manifest"] {
        let [ours, theirs] =
            [ours, theirs].map(|namespace| helm(&format!("get {part} parity"), namespace));
        assert_eq!(ours, theirs);
    }
    case.change(&name, json!({"suspend": true})).await;
    for (line, has_b) in [("rollback parity 2", true), ("uninstall parity", false)] {
        helm(line, ours);
        helm(line, theirs);
        assert_eq!(delivered(&case, ours).await, delivered(&case, theirs).await, "{line}");
        assert_eq!(case.site_has(kinds::CONFIG_MAP, "b").await, has_b);
    }
}

#[tokio::test]
async fn an_upgrade_deletes_nothing_that_it_or_another_release_still_has() {
    let case = Case::new("still-has").await;
    let class = Kind::new("scheduling.k8s.io/v1", "PriorityClass");
    let stray = json!({"metadata": {"namespace": "{{ .Values.word }}"}, "value": 1});
    let moved =
        format!("{{{{ if eq .Values.word `one` }}}}\n{}\n{{{{ end }}}}", config_map("moved", "1"));
    let files = [
        ("templates/class.yaml", object(&class, case.name, stray).to_string()),
        ("templates/moved.yaml", moved),
    ];
    case.publish("1.0.0", &files).await;
    let name = case.apply(release(case.name, json!({"values": {"word": "one"}}))).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    let owner = json!({"metadata": {"annotations": {"meta.helm.sh/release-name": "other"}}});
    case.site.merge_patch(&case.at_site(kinds::CONFIG_MAP, "moved"), &owner).await.unwrap();
    case.change(&name, json!({"values": {"word": "two"}})).await;
    case.wait_for_ready(&name, "UpgradeSucceeded", "").await;
    assert!(case.site.exists(&ObjectRef::new(class, "", case.name)).await.unwrap());
    assert!(case.site_has(kinds::CONFIG_MAP, "moved").await);
}

/// Installing a release again gives helm the input that a second site would.
#[tokio::test]
async fn a_render_is_shared_only_if_helm_would_give_the_same() {
    let case = Case::alone("shared-render").await;
    let children_faults = || {
        let stat =
            std::fs::read_to_string(format!("/proc/{}/stat", hub_process(&case).as_raw_nonzero()));
        stat.unwrap().rsplit(')').next().unwrap().split(' ').nth(9).unwrap().to_owned()
    };
    let install = async || {
        let before = children_faults();
        let name = case.apply(release(case.name, json!({}))).await;
        case.wait_for_ready(&name, "InstallSucceeded", "").await;
        let has_run_helm = children_faults() != before;
        let value =
            case.fetch(kinds::CONFIG_MAP, "out").await.text("/data/key").unwrap().to_owned();
        case.delete(&name).await;
        (value, has_run_helm)
    };
    let publish = async |version: &str, expression: &str| {
        case.publish(version, &[("templates/out.yaml", config_map("out", expression))]).await;
        case.reconcile(&case.object_ref(kinds::HELM_REPOSITORY)).await;
    };

    let reads = "{{ (lookup `v1` `ConfigMap` .Release.Namespace `in`).data }} {{ .Capabilities.APIVersions.Has `render.example/v1` }}";
    publish("1.0.0", reads).await;
    assert_eq!(install().await, (" false".into(), true));
    assert_eq!(install().await, (" false".into(), false));
    let input = merged(
        config_map("in", "1").parse().unwrap(),
        json!({"metadata": {"namespace": case.name}}),
    );
    case.put(&input).await;
    assert_eq!(install().await, ("map[key:1] false".into(), true));
    let crd = definition("render.example", "Sample").parse().unwrap();
    let crd_name = case.put(&crd).await;
    case.site.await_crd(&crd).await.unwrap();
    case.site.delete(&ObjectRef::from_manifest(&input)).await.unwrap();
    assert_eq!(install().await, (" true".into(), true));
    case.site.delete(&crd_name).await.unwrap();

    publish("1.0.1", "{{ randAlphaNum 20 }}").await;
    assert_ne!(install().await.0, install().await.0);
}
