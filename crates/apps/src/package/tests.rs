use proptest::prelude::*;

use super::*;

fn tree(files: &[(&str, &str)]) -> Tree {
    let mut tree = Tree::default();
    files.iter().for_each(|(path, text)| tree.insert(path, *text).unwrap());
    tree
}

fn document(kind: &str, name: &str, data: Value) -> String {
    let document =
        json!({"schema": format!("armada/{kind}"), "metadata": {"name": name}, "data": data});
    format!("---\n{}", farside_manifest::to_yaml(&document).unwrap())
}

fn chart(schema: &str, name: &str, rest: Value) -> String {
    let source = json!({"type": "tar", "location": "http://172.17.0.1/helm_charts/x/my-5g-app-v1.0.0-rc.1.tgz"});
    let mut data = json!({"chart_name": name, "release": name, "namespace": "ns", "source": source, "values": {"b": "static", "c": "static"}});
    farside_manifest::merge_values(&mut data, rest);
    document(&format!("Chart/{schema}"), name, data)
}

/// db then cache, and after those web and api side by side.
fn sample(metadata: &str, web: String) -> Tree {
    let toolkit = json!({"source": {"location": "http://host/toolkit-0.1.0.tgz"}});
    let front = json!({"chart_group": ["web", "api"], "test_charts": false});
    let all = json!({"release_prefix": "p", "chart_groups": ["db", "front"]});
    let manifest = [
        chart("v1", "db", json!({})),
        chart("v1", "cache", json!({})),
        web,
        chart("v1", "api", json!({})),
        chart("v1", "spare", json!({})),
        chart("v1", "toolkit", toolkit),
        document("ChartGroup/v1", "db", json!({"sequenced": true, "chart_group": ["db", "cache"]})),
        document("ChartGroup/v1", "front", front),
        document("Manifest/v1", "all", all),
    ];
    tree(&[
        (METADATA, &format!("app_name: sample\napp_version: 1.10\n{metadata}\n")),
        ("any-name.yaml", &manifest.concat()),
        ("charts/app/Chart.yaml", "name: my-5g-app\nversion: v1.0.0-rc.1\n"),
        ("charts/app/values.yaml", "{a: chart, b: chart}\n"),
        ("charts/other/Chart.yaml", "name: other\nversion: 1.0.0\n"),
        ("charts/other/requirements.yaml", "dependencies: [{name: toolkit}, {name: old}]\n"),
        ("charts/other/charts/old/Chart.yaml", "name: old\nversion: 1.0.0\n"),
        ("charts/toolkit/Chart.yaml", "name: toolkit\nversion: 0.1.0\n"),
    ])
}

fn plain() -> Tree {
    sample("", chart("v1", "web", json!({"wait": {"labels": {"app": "web"}}})))
}

fn read(files: Tree) -> Result<Package> {
    Package::read_complete(&Files::from_tree(files)?, &PackageDefaults::default())
}

pub(crate) fn armada(metadata: &str) -> Result<Package> {
    read(sample(metadata, chart("v1", "web", json!({}))))
}

fn converted(files: Tree) -> Tree {
    convert(&Files::from_tree(files).unwrap(), &PackageDefaults::default(), None).unwrap().files.0
}

/// All that decides what is installed.
fn outline(package: &Package) -> Value {
    let outline = |release: &Release| {
        let Release { name, release_name, namespace, enabled, depends_on, hooks, .. } = release;
        let mut options = release.options.clone();
        options.as_object_mut().unwrap().remove("chart");
        let chart = &release.chart.as_ref().unwrap().content;
        let values = &release.static_values;
        json!([name, release_name, namespace, chart, enabled, depends_on, values, options, hooks])
    };
    let releases: Value = package.releases.iter().map(outline).collect();
    json!([package.contents.version, package.contents.rules, releases])
}

#[test]
fn groups_give_the_order_and_a_chart_in_none_is_no_release() {
    let package = armada("disabled_charts: [cache]").unwrap();
    let describe = |release: &Release| {
        let Release { release_name, depends_on, enabled, options, .. } = release;
        format!("{release_name} {depends_on:?} {enabled} {}", options["test"]["enable"])
    };
    assert_eq!(
        Vec::from_iter(package.releases.iter().map(describe)),
        [
            "p-db [] true true",
            "p-cache [0] false true",
            "p-web [1] true false",
            "p-api [1] true false"
        ]
    );
    assert_eq!(package.contents.version, "1.10");
    assert!(package.contents.warnings.concat().contains("the Chart spare is in no group"));
}

#[test]
fn dependencies_take_the_place_of_a_charts_own_subcharts() {
    let web = json!({"source": {"location": "other-1.0.0.tgz"}, "dependencies": ["toolkit"]});
    let package = read(sample("", chart("v1", "web", web))).unwrap();
    let web = &package.releases[2];
    let files = Tree::unpack(&web.chart.as_ref().unwrap().archive).unwrap();
    assert!(files.is_folder("other/charts/toolkit") && !files.is_folder("other/charts/old"));
    let requirements = files.get("other/requirements.yaml").unwrap();
    assert_eq!(requirements, br#"{"dependencies":[{"name":"toolkit"}]}"#);
    assert_eq!((&web.depends_on[..], package.releases.len()), (&[1][..], 4));
}

#[test]
fn waits_and_deletes_follow_each_schemas_defaults() {
    let labels = json!({"a": 1});
    let no_resources =
        json!({"wait": {"labels": labels, "resources": [], "native": {"enabled": false}}});
    let by_type = json!({"wait": {"labels": labels, "resources": {"pod": false, "job": {}}}});
    let by_labels = json!({"wait": {"labels": labels}});
    let pre_delete = |entries: Value| json!({"upgrade": {"pre": {"delete": entries}}});
    let job = json!({"type": "job", "labels": labels});
    let describe = |selectors: &[WorkloadSelector]| {
        let describe = |one: &WorkloadSelector| {
            format!("{:?}{}", one.workload, if one.required { "!" } else { "" })
        };
        Vec::from_iter(selectors.iter().map(describe)).join(" ")
    };
    for (schema, data, helm_waits, waits, deletes) in [
        ("v1", json!({}), true, "", ""),
        ("v1", by_labels.clone(), true, "Job Pod!", ""),
        ("v1", no_resources, false, "", ""),
        ("v1", pre_delete(json!([job, {"type": "pod"}])), true, "", "CronJob Job"),
        ("v2", json!({}), true, "", ""),
        ("v2", by_labels, false, "Job DaemonSet StatefulSet Deployment Pod", ""),
        ("v2", by_type, false, "DaemonSet StatefulSet Deployment Job!", ""),
        ("v2", pre_delete(json!([job])), true, "", "Job"),
    ] {
        let web = read(sample("", chart(schema, "web", data.clone()))).unwrap().releases.remove(2);
        assert_eq!(web.options["install"]["disableWait"], !helm_waits, "{schema} {data}");
        assert_eq!(describe(&web.hooks.wait), waits, "{schema} {data}");
        assert_eq!(describe(&web.hooks.delete_before_upgrade), deletes, "{schema} {data}");
    }
}

#[test]
fn metadata_is_honoured_or_warned_of() {
    let text = "maintain_user_overrides: yes\nsupported_k8s_version: {maximum: 1.30}\nupgrades: {from_versions: [1.0], auto_update: 'no'}\n\
                class: critical\nbehavior: {platform_managed_app: yes, forbidden_manual_operations: [delete]}\n\
                dependent_apps: [{name: a}, [{name: b, action: apply}, {name: c}]]";
    let Contents { rules, warnings, .. } = armada(text).unwrap().contents;
    assert!(rules.keeps_overrides && !rules.auto_update);
    assert!(rules.forbids_delete && !rules.forbids_remove);
    assert_eq!(rules.maximum_kubernetes.unwrap(), "1.30");
    assert_eq!(rules.from_versions, ["1.0"]);
    assert_eq!(rules.dependencies.iter().map(Vec::len).collect::<Vec<_>>(), [1, 2]);
    assert!(rules.platform_managed);
    assert!(!rules.keeps_attributes);
    assert!(armada("maintain_attributes: true").unwrap().contents.rules.keeps_attributes);
    assert_eq!(warnings[0], "metadata.yaml: class is not acted on");
}

#[test]
fn what_tools_do_to_files_changes_nothing() {
    let built = Files::from_tree(plain()).unwrap().finish_build().unwrap().0;
    for original in [built, converted(plain())] {
        let mut mangled = tree(&[
            ("._wrap", "\0"),
            ("wrap/charts/._x.tgz", "\0"),
            ("wrap/._any-name.yaml", "armada/Manifest"),
        ]);
        for (path, content) in original.under("") {
            let text = String::from_utf8_lossy(content).replace("  ./", " *./");
            let content = if path.ends_with(".tgz") {
                content.into()
            } else {
                format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes()
            };
            mangled.insert(&format!("wrap/{path}"), content).unwrap();
        }
        let expected = outline(&read(original.clone()).unwrap());
        assert_eq!(outline(&read(mangled).unwrap()), expected);

        let mut padded = Tree::default();
        for (path, content) in original.under("").filter(|(path, _)| !path.ends_with(".md5")) {
            let with_empty = [b"---\n# none\n---\n", content, b"\n---\n"].concat();
            padded
                .insert(path, if path.ends_with(".yaml") { &with_empty } else { content })
                .unwrap();
        }
        assert_eq!(outline(&read(padded).unwrap()), expected);
    }
}

#[test]
fn bad_packages_are_refused_by_name() {
    let flux = converted(plain());
    let release = "fluxcd-manifests/db/helmrelease.yaml";
    let armada = plain();
    let root = "fluxcd-manifests/kustomization.yaml";
    let assert_refused = |base: &Tree, path: &str, from: &str, to: &str, fragment: &str| {
        let mut files = base.clone();
        files.retain(|other| !other.ends_with(".md5") || other == path);
        let edited = String::from_utf8_lossy(base.get(path).unwrap()).replacen(from, to, 1);
        files.insert(path, edited).unwrap();
        let error = read(files).err().unwrap_or_else(|| panic!("{to} was accepted"));
        assert!(format!("{error:#}").contains(fragment), "{error:#}");
    };

    let checksums =
        |to: &str, fragment| assert_refused(&flux, "checksum.md5", "./metadata.yaml", to, fragment);
    checksums("./../x", "checksum.md5: ./../x leaves the package");
    checksums(&format!("./{root}"), "kustomization.yaml does not match its checksum");

    let placeholder = "metadata.yaml: line 1 holds the placeholder @APP_NAME@";
    assert_refused(&flux, METADATA, "sample", "@APP_NAME@", placeholder);
    let metadata = |from, to, fragment| assert_refused(&armada, METADATA, from, to, fragment);
    metadata("app_name: sample", "", "has no app_name; add it, or give --app-name");
    metadata("1.10", "1\nfarside: {charts: [{name: db, enabled: '1 +'}]}", "not valid CEL");

    let release = |from, to: &str, fragment| assert_refused(&flux, release, from, to, fragment);
    release("v1.0.0-rc.1", "REPLACE_HELM_CHART_VERSION", "db/helmrelease.yaml: line");
    release("v1.0.0-rc.1", "2.0.0", "charts/ lacks my-5g-app 2.0.0, for db");
    let with_field =
        |field, fragment| release("  interval:", &format!("  {field}\n  interval:"), fragment);
    with_field("dependsOn: [{name: web}]", "cycle: db -> web -> cache -> db");
    with_field("kubeConfig: {secretRef: {name: x}}", "spec.kubeConfig cannot be used");
    release("name: db-static", "name: other", "makes no Secret/ns/other-overrides");
    release("    spec:\n", "    - spec:\n", "spec.chart.spec must be a map");

    let root = |from, to, fragment| assert_refused(&flux, root, from, to, fragment);
    root("- db", "- ../../db", "../../db leaves the package");
    root("- db", "- .", "leads in a circle");
    root("resources:", "patches: [{}]\nresources:", "patches is not supported");

    let manifest =
        |from, to, fragment| assert_refused(&armada, "any-name.yaml", from, to, fragment);
    manifest("- cache", "- cash", "the ChartGroup db: there is no Chart cash");
    manifest("  release: db", "  release: db\n  dependencies: [db]", "forms a cycle through db");
    manifest("  release: db", "  release: db\n  wiat: {}", "the Chart db: Armada has no data.wiat");
    manifest("  release: db", "  release: api", "ns/p-api appears twice");
}

#[test]
fn a_file_that_is_listed_too_often_is_refused() {
    let generator =
        json!({"secretGenerator": vec![json!({"name": "a", "files": ["big"]}); 20]}).to_string();
    let files = [
        (METADATA, "{app_name: a, app_version: 1}"),
        ("fluxcd-manifests/kustomization.yaml", &generator),
        ("fluxcd-manifests/big", &"x".repeat(1 << 20)),
    ];
    assert!(read(tree(&files)).err().unwrap().to_string().contains("more than 16 MiB"));
}

#[test]
fn a_skeleton_builds() {
    let files = skeleton("upf").unwrap().finish_build().unwrap();
    let package = Package::read_complete(&files, &PackageDefaults::default()).unwrap();
    assert!(package.needs_facts() && package.contents.warnings.is_empty());
}

fn any_values() -> impl Strategy<Value = Value> {
    let odd = "yes|0644|1e3|null|| a\n\n b\n|~|1_000|0x1f|a: b|<<|=|12:30";
    let odd = prop::sample::select(Vec::from_iter(odd.split('|')));
    let leaf = prop_oneof![
        odd.prop_map(Value::from),
        "[ -?a-z\n]{0,12}".prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        Just(Value::Null)
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::btree_map("[a-z0-9.]{1,4}", inner, 0..3).prop_map(|map| json!(map)),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]
    #[test]
    fn a_converted_package_installs_the_same(values in any_values(), schema in "v[12]", namespace in "ns|other", timeout in 1..9000) {
        let web = json!({"values": {"x": values}, "namespace": namespace, "wait": {"timeout": timeout, "labels": {"a": "b"}}});
        let original = sample("disabled_charts: [api]", chart(&schema, "web", web));
        let before = read(original.clone()).unwrap();
        let after = read(converted(original)).unwrap();
        prop_assert_eq!(&before.releases[2].static_values["x"], &values);
        prop_assert_eq!((after.contents.format, outline(&after)), (PackageFormat::Flux, outline(&before)));
    }
}

/// Each file of a package in turn, in both formats. One that is read is converted too.
#[test]
fn fuzz_packages() {
    let rules = "disabled_charts: [cache]\nupgrades: {auto_update: true, from_versions: [1.0-1]}\nsupported_k8s_version: {minimum: 1.24.4}";
    let web = json!({"wait": {"timeout": 60, "resources": [{"type": "deployment", "min_ready": "50%", "labels": {"a": "b"}}]}, "upgrade": {"pre": {"delete": [{"type": "job", "labels": {"a": "b"}}]}}});
    let armada = sample(rules, chart("v1", "web", web));
    for mut files in [converted(armada.clone()), armada] {
        files.retain(|path| !path.ends_with("checksum.md5"));
        let each = files.under("").filter(|(path, _)| !path.ends_with(".tgz"));
        let samples =
            Vec::from_iter(each.map(|(path, text)| [path.as_bytes(), b"\n", text].concat()));
        farside_testkit::fuzz(150, &samples, |input| {
            let (path, text) =
                input.split_at(input.iter().position(|byte| *byte == b'\n').unwrap_or(0));
            let read_and_convert = |mut files: Tree| {
                files.insert(&String::from_utf8_lossy(path), text)?;
                read(files.clone())?;
                convert(&Files::from_tree(files)?, &PackageDefaults::default(), None)
            };
            let outcome = read_and_convert(files.clone());
            outcome.err().map(|error| format!("{error:#}")).unwrap_or_default()
        });
    }
}
