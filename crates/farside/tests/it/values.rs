//! Values reach a chart with the types and content that helm and Flux would give it.

use farside_api::kinds;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::harness::{Case, succeeded, until};
use crate::manifests::{chart, named, object, release};
use crate::releases::{revisions, shows_values, values_at_site};

/// A ConfigMap, named after its release, that shows each value with its type in Go.
fn shows_types() -> (&'static str, String) {
    let shown =
        r#"{{ printf "%#v" (toJson .Values | sha256sum | list (deepCopy .Values.v)) | b64enc }}"#;
    let kinds = r#"{{ range $k, $v := .Values.v }}{{ kindOf $v }} {{ end }}"#;
    let data = format!(r#"{{key: "{shown}", kinds: "{kinds}"}}"#);
    let name = "{{ .Release.Name }}";
    (
        "templates/a.yaml",
        format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name} }}, data: {data} }}"),
    )
}

/// Characters that JSON leaves bare, and that YAML refuses or folds.
const NOT_PLAIN_IN_YAML: &str = "\u{7f}a \u{85} b\u{9f}\u{a0} \u{2028} \u{2029}\u{feff}\u{ffff}\n ";

fn sample<S: Strategy>(strategy: S, runner: &mut TestRunner) -> S::Value {
    strategy.new_tree(runner).unwrap().current()
}

/// helm reads its files 4,096 bytes at a time.
#[tokio::test]
async fn values_of_any_length_and_content_arrive_whole() {
    let case = Case::new("lengths").await;
    let mut runner = TestRunner::default();
    case.publish("1.0.0", &[shows_values(), ("values.yaml", "mark: default".into())]).await;
    let name = case.object_ref(kinds::HELM_RELEASE);
    let lengths = [4095, 4096, 8192, sample(100..20_000usize, &mut runner)];
    for (revision, length) in (1..).zip(lengths) {
        let text = sample("(?s).{12}", &mut runner) + NOT_PLAIN_IN_YAML;
        let mut values =
            json!({"mark": "given", "text": if revision % 2 == 0 { "" } else { &text }, "pad": ""});
        values["pad"] = "x".repeat(length - values.to_string().len()).into();
        case.apply(release(case.name, json!({"values": values}))).await;
        case.wait_for_ready(
            &name,
            if revision == 1 { "InstallSucceeded" } else { "UpgradeSucceeded" },
            &format!(".v{revision}"),
        )
        .await;
        assert_eq!(values_at_site(&case).await, values, "{length} bytes");
    }
    assert_eq!(revisions(&case, "default").len(), lengths.len());
}

#[tokio::test]
async fn a_charts_text_arrives_whole_whatever_its_characters() {
    let case = Case::new("characters").await;
    let data = farside_manifest::to_flow_yaml(&json!({"key": NOT_PLAIN_IN_YAML}));
    let map = format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: text}}\ndata: {data}");
    case.publish("1.0.0", &[("templates/a.yaml", map)]).await;
    let name = case.apply(release(case.name, json!({}))).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    let map = case.fetch(kinds::CONFIG_MAP, "text").await;
    assert_eq!(map.text("/data/key"), Some(NOT_PLAIN_IN_YAML));
}

#[tokio::test]
async fn values_files_of_a_whole_buffer_arrive() {
    let case = Case::new("files-4096").await;
    let padded = |key: &str| {
        let mut values = json!({key: "given", "pad": ""});
        values["pad"] = "x".repeat(4096 - values.to_string().len()).into();
        values.to_string()
    };
    case.publish(
        "1.0.0",
        &[shows_values(), ("values.yaml", padded("own")), ("edge.yaml", padded("edge"))],
    )
    .await;
    let name = case.apply(release(case.name, json!({}))).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    assert_eq!(values_at_site(&case).await["own"], "given");
    case.change(&name, json!({"chart": {"spec": {"valuesFiles": ["edge.yaml"]}}})).await;
    case.wait_for_ready(&name, "UpgradeSucceeded", "").await;
    assert_eq!(values_at_site(&case).await["edge"], "given");
}

#[tokio::test]
async fn a_target_path_and_an_apps_set_give_what_helms_set_gives() {
    let case = Case::new("typed").await;
    let mut runner = TestRunner::default();
    let scalar = "(-?[0-9]{1,20}|0[0-9]|[0-9]\\.[0-9]|1e6|true|False|null|[a-z:/@é]{1,8})";
    let mut texts = sample(
        prop::collection::vec(
            prop::string::string_regex(&format!("({scalar}|\\{{{scalar},{scalar}\\}})")).unwrap(),
            40,
        ),
        &mut runner,
    );
    texts.retain(|text| text != "null");
    texts.extend(["208930000000001", "1000000", "7", "8947000000000000001"].map(String::from));
    let paths: Vec<_> = (0..texts.len()).map(|at| format!("v.k{at:02}")).collect();
    let set: Vec<_> =
        paths.iter().zip(&texts).map(|(path, text)| format!("--set {path}={text}")).collect();
    let set = set.join(" ");
    let files = [shows_types()];
    chart("1.0.0", &files).write_to(&case.file("chart")).unwrap();
    let expected = succeeded(case.run("hub", &format!("helm template x typed-chart {set}")));
    let expected =
        farside_manifest::parse_rendered(expected.as_bytes()).unwrap().remove(0)["data"].take();

    case.publish("1.0.0", &files).await;
    let data: Value = paths.iter().cloned().zip(texts.clone()).collect();
    case.apply(object(&kinds::SECRET, case.name, json!({"stringData": data}))).await;
    let from =
        |path| json!({"kind": "Secret", "name": case.name, "valuesKey": path, "targetPath": path});
    let spec = json!({"values": {"v": {"k00": "placeholder"}}, "valuesFrom": Vec::from_iter(paths.iter().map(from))});
    let name = case.apply(release(case.name, spec)).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    assert_eq!(case.fetch(kinds::CONFIG_MAP, "typed").await.body["data"], expected, "{set}");

    // The two are one float.
    let next = json!({"stringData": {paths.last().unwrap(): "8947000000000000002"}});
    case.hub.merge_patch(&case.object_ref(kinds::SECRET), &next).await.unwrap();
    case.wait_for_ready(&name, "UpgradeSucceeded", ".v2").await;

    let source = json!({"chart": {"repository": case.origin.url("charts/typed"), "name": "app", "version": "1.0.0"}});
    let spec = json!({"site": "site-1", "source": source, "targetNamespace": case.name, "releaseName": "by-app"});
    let app = case.apply(named("typed-app", object(&kinds::APP, "", json!({"spec": spec})))).await;
    case.wait_for_ready(&app, "Uploaded", "").await;
    case.farside(&format!("app override set typed-app by-app {set}"));
    case.farside("app apply typed-app --wait");
    assert_eq!(case.fetch(kinds::CONFIG_MAP, "by-app").await.body["data"], expected, "{set}");
}

#[tokio::test]
async fn an_app_keeps_large_integers_whole_and_masks_only_its_secret() {
    let case = Case::new("masked").await;
    let output = r#"{{ printf "%v %v %v" .Values.mode .Values.imsi .Values.word }}"#;
    let template = format!(
        "{{{{ if .Values.fails }}}}{{{{ fail (include \"said\" .) }}}}{{{{ end }}}}{}",
        crate::manifests::config_map("said", "{{ include `said` . }}")
    );
    case.publish(
        "1.0.0",
        &[
            ("templates/_said.tpl", format!("{{{{ define \"said\" }}}}{output}{{{{ end }}}}")),
            ("templates/a.yaml", template),
        ],
    )
    .await;
    case.apply(object(
        &kinds::SECRET,
        case.name,
        json!({"stringData": {"overrides.yaml": "- values: {word: right-horse}"}}),
    ))
    .await;
    let source = json!({"chart": {"repository": case.origin.url("charts/masked"), "name": "app", "version": "1.0.0"}});
    let values = json!({"mode": "crash", "imsi": 208_930_000_000_001u64});
    let spec = json!({"site": "site-1", "state": "applied", "source": source, "targetNamespace": case.name, "releaseName": case.name, "values": values, "overridesFrom": case.name});
    let app = case.apply(object(&kinds::APP, case.name, json!({"spec": spec}))).await;
    let map =
        until(&case.site, &case.at_site(kinds::CONFIG_MAP, "said"), |found| found.is_some()).await;
    assert_eq!(map.text("/data/key"), Some("crash 208930000000001 right-horse"));
    case.change(&app, json!({"values": {"fails": true}})).await;
    case.wait_for_ready(&app, "ApplyFailed", "crash 208930000000001 ***").await;
}

#[test]
fn an_installation_keeps_a_large_integer_whole() {
    let line =
        "install hub --image i --dry-run --set replicas=1000000,store.url=s3://b,store.secret=s";
    let output = std::process::Command::new(crate::harness::FARSIDE).args(line.split(' ')).output();
    crate::apps::assert_contains(&succeeded(output.unwrap()), &["\n  replicas: 1000000\n"]);
}
