//! HelmReleases on both sides.

use farside_api::{Kind, kinds};
use serde_json::{Value, json};

use super::pair::Pair;
use crate::long::servers::secret;
use crate::manifests::*;

pub const INSTALLED: &str = "Ready=True/InstallSucceeded";
pub const UPGRADED: &str = "Ready=True/UpgradeSucceeded";
const GAVE_UP: &str = "Stalled=True/RetriesExceeded";

/// A chart that shows its values, and has a ConfigMap for each of `maps`. With `fails`, it has a
/// Job that fails.
pub fn templates() -> Vec<(&'static str, String)> {
    let values = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: values}\ndata:\n  all: {{ toJson .Values | quote }}\n  release: {{ .Release.Name }} {{ .Release.Revision }} {{ .Release.IsUpgrade }}\n{{- with .Values.key }}\n  {{ . }}: here\n{{- end }}\n";
    let maps =
        format!("{{{{ range .Values.maps }}}}\n---\n{}\n{{{{ end }}}}", config_map("{{ . }}", "1"));
    let failing = job("fails-{{ .Release.Revision }}", None, json!({"command": ["false"]}));
    vec![
        ("values.yaml", "own: chart\n".into()),
        ("templates/values.yaml", values.into()),
        ("templates/maps.yaml", maps),
        ("templates/job.yaml", format!("{{{{ if .Values.fails }}}}\n{failing}\n{{{{ end }}}}")),
    ]
}

async fn with_chart(name: &'static str, more: &[(&str, String)]) -> Pair {
    let pair = Pair::new(name).await;
    pair.publish("1.0.0", &[&templates()[..], more].concat()).await;
    pair
}

/// Values that YAML writes in each of its styles.
pub fn odd_values() -> Value {
    let long = "word ".repeat(40);
    json!({
        "text": ["", "yes", "No", "~", "1e3", "0x1f", "0644", "1_000", "12:30", "2026-01-31", "12e4567", "1.2.3", "a: b", "- a", "#", " a", "é", "a\tb", "it's", long, format!("{long}: \"x\""), format!("{long}\u{7}")],
        "lines": ["a\nb", "a\n", "a\n\n", "\na", " a\nb", "a \nb"],
        "numbers": [0, -1, 1.5, 1_000_000, 208_930_000_000_001u64, 1_234_567.5, 0.000_01],
        "keys": {"b": true, "a10": [], "a9": {}, "B": [[1], [{"z": 1, "y": 2}]], "1": 1, "on": 1},
    })
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn values_come_from_every_source() {
    let pair = with_chart("h-values", &[("other.yaml", "own: other\n".into())]).await;
    let from = json!([
        {"kind": "ConfigMap", "name": pair.name},
        {"kind": "Secret", "name": pair.name, "valuesKey": "imsi", "targetPath": "sim.imsi"},
        {"kind": "Secret", "name": pair.name, "valuesKey": "list", "targetPath": "sim.raw", "literal": true},
        {"kind": "Secret", "name": "absent", "optional": true},
    ]);
    let name = pair
        .apply(release(pair.name, json!({"valuesFrom": from, "values": {"a": {"b": 2}}})))
        .await;
    pair.compare(&name, "Ready=False/ValuesError").await;
    let data = json!({"values.yaml": "a: {b: 1, c: 1}\ncommit: 12e4567\nmode: oN\n"});
    pair.apply(object(&kinds::CONFIG_MAP, pair.name, json!({"data": data}))).await;
    pair.apply(secret(pair.name, json!({"imsi": "208930000000001", "list": "a,b={c}"}))).await;
    pair.compare(&name, INSTALLED).await;
    pair.edit(&name, json!({"valuesFrom": null, "values": odd_values()}), UPGRADED).await;
    pair.edit(&name, json!({"values": null}), UPGRADED).await;
    let files = json!({"valuesFiles": ["values.yaml", "absent.yaml", "other.yaml"], "ignoreMissingValuesFiles": true});
    pair.edit(&name, json!({"chart": {"spec": files}}), UPGRADED).await;
    pair.delete(&name).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn a_release_follows_versions_and_is_moved_and_trimmed() {
    let pair = with_chart("h-names", &[]).await;
    let spec =
        json!({"chart": {"spec": {"version": "1.x"}}, "maxHistory": 2, "values": {"maps": ["a"]}});
    let name = pair.apply(release(pair.name, spec)).await;
    pair.compare(&name, INSTALLED).await;
    for version in ["1.1.0", "2.0.0", "1.2.0"] {
        pair.publish(version, &templates()).await;
        pair.compare(&name, UPGRADED).await;
    }
    pair.edit(&name, json!({"storageNamespace": pair.name}), INSTALLED).await;
    pair.edit(&name, json!({"releaseName": "h-names--b"}), INSTALLED).await;
    // Not moved there, as Flux would leave the objects in the old namespace behind.
    pair.delete(&name).await;
    let elsewhere = json!({"targetNamespace": "h-names--b", "install": {"createNamespace": true}});
    pair.apply(release(pair.name, elsewhere)).await;
    pair.compare(&name, INSTALLED).await;
    pair.edit(
        &name,
        json!({"uninstall": {"keepHistory": true, "deletionPropagation": "foreground"}}),
        INSTALLED,
    )
    .await;
    pair.delete(&name).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn a_failed_upgrade_is_left_cleaned_up_or_rolled_back() {
    let pair = with_chart("h-upgrade", &[]).await;
    let name = pair.apply(release(pair.name, json!({"maxHistory": 3}))).await;
    pair.compare(&name, INSTALLED).await;
    // More failures than the history holds, and the revision that worked is still there.
    for attempt in 0..3 {
        let spec = json!({"upgrade": {"cleanupOnFail": true}, "values": {"fails": true, "maps": ["new"], "attempt": attempt}});
        pair.edit(&name, spec, GAVE_UP).await;
    }
    let spec = json!({"upgrade": {"cleanupOnFail": false, "remediation": {"retries": 1}}, "rollback": {"recreate": true}});
    pair.edit(&name, spec, GAVE_UP).await;
    pair.edit(&name, json!({"values": {"fails": false}}), UPGRADED).await;
    pair.edit(
        &name,
        json!({"values": {"fails": true}, "upgrade": {"remediation": {"retries": 0}}}),
        GAVE_UP,
    )
    .await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn a_failed_install_is_uninstalled_or_left() {
    let pair = with_chart("h-install", &[]).await;
    let remediation = json!({"retries": 1, "remediateLastFailure": true});
    let spec = json!({"values": {"fails": true}, "install": {"remediation": remediation}});
    let name = pair.apply(release(pair.name, spec)).await;
    pair.compare(&name, GAVE_UP).await;
    pair.edit(&name, json!({"install": null}), GAVE_UP).await;
    pair.delete(&name).await;
    for option in ["disableWait", "disableWaitForJobs"] {
        // A Job that fails at once would race with the wait.
        let spec = json!({"values": {"fails": option == "disableWait"}, "install": {option: true}});
        pair.apply(release(pair.name, spec)).await;
        pair.compare(&name, INSTALLED).await;
        pair.delete(&name).await;
    }
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn a_release_is_only_retried_or_times_out() {
    let gated =
        format!("{{{{ if .Values.gated }}}}\n{}\n{{{{ end }}}}", deployment("web", gated()));
    let pair = with_chart("h-retry", &[("templates/web.yaml", gated)]).await;
    let name = pair.apply(release(pair.name, json!({"timeout": "5s"}))).await;
    pair.compare(&name, INSTALLED).await;
    pair.edit(&name, json!({"values": {"gated": true}}), GAVE_UP).await;
    for side in pair.sides() {
        side.open_gate().await;
    }
    let strategy = json!({"name": "RetryOnFailure", "retryInterval": "1h"});
    pair.edit(&name, json!({"timeout": "2m", "upgrade": {"strategy": strategy}}), UPGRADED).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn hooks_and_tests_run_unless_they_are_off() {
    let hook = |name: &str, events| {
        job(
            &format!("{name}-{{{{ .Release.Revision }}}}"),
            Some(events),
            json!({"command": ["{{ .Values.command | default `true` }}"]}),
        )
    };
    let hooks = [
        ("templates/pre.yaml", hook("pre", "pre-install,pre-upgrade")),
        ("templates/post.yaml", hook("post", "post-install,post-upgrade,pre-delete")),
        ("templates/test.yaml", hook("test", "test")),
    ];
    let pair = with_chart("h-hooks", &hooks).await;
    let name = pair.apply(release(pair.name, json!({"test": {"enable": true}}))).await;
    pair.compare(&name, "Ready=True/TestSucceeded").await;
    let filters = json!([{"name": "test-2", "exclude": true}]);
    let spec = json!({"values": {"a": 1}, "upgrade": {"disableHooks": true}, "test": {"filters": filters}});
    pair.edit(&name, spec, "Ready=True/TestSucceeded").await;
    let spec = json!({"values": {"command": "false"}, "test": {"ignoreFailures": true}});
    pair.edit(&name, spec, "TestSuccess=False/TestFailed").await;
    let spec = json!({"values": {"a": 2}, "upgrade": null, "test": null, "uninstall": {"disableHooks": true}});
    pair.edit(&name, spec, GAVE_UP).await;
    pair.delete(&name).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn post_renderers_apply_and_drift_is_found() {
    let pair = with_chart("h-drift", &[]).await;
    let renderers = json!([{"kustomize": {"patches": [{"patch": config_map("a", "patched")}]}}]);
    let spec = json!({"values": {"maps": ["a", "b", "c"]}, "postRenderers": renderers, "driftDetection": {"mode": "warn"}});
    let name = pair.apply(release(pair.name, spec)).await;
    pair.compare(&name, "Drifted=False/NoDriftDetected").await;
    pair.edit(&name, json!({"commonMetadata": {"labels": {"tier": "front"}}}), UPGRADED).await;
    let opt_out = json!({"annotations": {"helm.toolkit.fluxcd.io/driftDetection": "disabled"}});
    for (map, metadata) in [("a", json!({})), ("b", json!({})), ("c", opt_out)] {
        pair.put(
            "test",
            object(
                &kinds::CONFIG_MAP,
                map,
                json!({"metadata": metadata, "data": {"key": "edited"}}),
            ),
        )
        .await;
    }
    pair.compare(&name, "Drifted=True/DriftDetected").await;
    let ignore = json!([{"paths": ["/data/key"], "target": {"name": "b"}}]);
    pair.change(&name, json!({"driftDetection": {"mode": "enabled", "ignore": ignore}})).await;
    for side in pair.sides() {
        side.reconcile(&name).await;
    }
    pair.compare(&name, "Drifted=False/NoDriftDetected").await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn crds_schemas_and_owners_are_checked() {
    let group = "h-options.example";
    let schema = json!({"properties": {"number": {"type": "integer"}}}).to_string();
    let pair = with_chart("h-options", &[("values.schema.json", schema)]).await;
    pair.put("test", config_map("taken", "theirs").parse().unwrap()).await;
    let spec = json!({"values": {"number": "one", "maps": ["taken"]}, "install": {"disableTakeOwnership": true}});
    let name = pair.apply(release(pair.name, spec)).await;
    pair.compare(&name, "Released=False/InstallFailed").await;
    pair.edit(
        &name,
        json!({"install": {"disableSchemaValidation": true}}),
        "Released=False/InstallFailed",
    )
    .await;
    pair.edit(&name, json!({"install": {"disableTakeOwnership": false}}), INSTALLED).await;

    // An upgrade creates the CRDs that are missing, and the legacy strategy waits for no custom resource.
    let widget = Kind::new(format!("{group}/v1"), "Widget");
    let more = [
        ("crds/widget.yaml", definition(group, "Widget")),
        ("templates/widget.yaml", object(&widget, "w", json!({})).to_string()),
    ];
    let rule = json!({"apiVersion": widget.api_version, "kind": "Widget", "current": "false"});
    let spec = json!({"waitStrategy": {"name": "legacy"}, "healthCheckExprs": [rule]});
    pair.edit(&name, spec, INSTALLED).await;
    pair.publish("2.0.0", &[&templates()[..], &more].concat()).await;
    pair.compare(&name, UPGRADED).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn a_field_that_a_chart_drops_goes_however_it_was_applied() {
    let pair = with_chart("h-apply", &[]).await;
    let spec = json!({"values": {"key": "a"}, "install": {"serverSideApply": false}});
    let name = pair.apply(release(pair.name, spec)).await;
    pair.compare(&name, INSTALLED).await;
    pair.edit(&name, json!({"values": {"key": "b"}}), UPGRADED).await;
    pair.edit(&name, json!({"values": {"key": "c"}, "upgrade": {"force": true}}), UPGRADED).await;
    pair.edit(
        &name,
        json!({"values": {"key": "d"}, "upgrade": {"serverSideApply": "enabled"}}),
        UPGRADED,
    )
    .await;
    pair.edit(&name, json!({"values": {"key": "e"}, "upgrade": null}), UPGRADED).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn a_chart_comes_from_git_after_its_dependency() {
    let pair = Pair::new("h-git").await;
    let commit = async |own: &str| {
        let mut files = farside_manifest::Tree::default();
        for (path, content) in chart("1.0.0", &templates()).under("") {
            files.insert(&format!("chart/{path}"), content).unwrap();
        }
        files.insert("chart/values.yaml", format!("own: {own}")).unwrap();
        pair.commit_tree(&files).await
    };
    commit("one").await;
    let chart = json!({"spec": {"chart": "./chart", "sourceRef": {"kind": "GitRepository"}}});
    let name = pair
        .apply(release(pair.name, json!({"chart": chart, "dependsOn": [{"name": "absent"}]})))
        .await;
    pair.compare(&name, "Ready=False/DependencyNotReady").await;
    pair.edit(&name, json!({"dependsOn": null}), INSTALLED).await;
    commit("two").await;
    pair.compare(&name, INSTALLED).await;
    pair.edit(&name, json!({"chart": {"spec": {"reconcileStrategy": "Revision"}}}), UPGRADED).await;
}
