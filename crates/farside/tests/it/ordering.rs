//! One commit is one change, and what is deleted together goes in order.

use farside_api::{ObjectRef, kinds};
use serde_json::{Value, json};

use crate::harness::{Case, succeeded, until};
use crate::manifests::{
    config_map, deployment, gated, job, kustomization, merged, named, object, release,
};

const APPLIED: &str = "ReconciliationSucceeded";

/// A Kustomization that applies this test's repository to the hub.
fn on_hub(case: &Case) -> Value {
    let mut manifest =
        kustomization(case.name, json!({"targetNamespace": "default", "path": "hub"}));
    manifest["spec"].as_object_mut().unwrap().remove("kubeConfig");
    manifest
}

fn release_of(case: &Case, name: &str, version: &str, spec: Value) -> Value {
    let chart_spec = json!({"releaseName": name, "chart": {"spec": {"version": version}}});
    named(&format!("{}-{name}", case.name), release(case.name, merged(chart_spec, spec)))
}

fn release_name(case: &Case, name: &str) -> ObjectRef {
    ObjectRef::new(kinds::HELM_RELEASE, "default", &format!("{}-{name}", case.name))
}

#[tokio::test]
async fn dependents_of_one_commit_upgrade_after_their_dependencies() {
    let case = Case::new("lockstep").await;
    let word = ("templates/a.yaml", config_map("{{ .Release.Name }}", "{{ .Chart.Version }}"));
    let slow = format!(
        "{{{{ if eq .Release.Name `z-base` }}}}{}{{{{ end }}}}",
        deployment("web", gated())
    );
    case.publish("1.0.0", std::slice::from_ref(&word)).await;
    case.publish("2.0.0", &[word, ("templates/b.yaml", slow)]).await;
    let commit = async |version| {
        let after = |name| json!({"dependsOn": [{"name": format!("lockstep-{name}")}]});
        let all = [
            release_of(&case, "a-user", version, after("z-base")),
            release_of(&case, "b-indirect", version, after("c-unchanged")),
            release_of(&case, "c-unchanged", "1.0.0", after("z-base")),
            release_of(&case, "z-base", version, json!({})),
        ];
        case.commit(&[("hub/all.yaml", all.map(|manifest| manifest.to_string()).join("\n---\n"))])
            .await
    };
    commit("1.0.0").await;
    case.apply(on_hub(&case)).await;
    let dependents = ["a-user", "b-indirect"];
    for name in dependents {
        case.wait_for_ready(&release_name(&case, name), "InstallSucceeded", "").await;
    }
    case.wait_for_ready(&case.object_ref(kinds::KUSTOMIZATION), APPLIED, &commit("2.0.0").await)
        .await;
    for name in dependents {
        case.wait_for_ready(&release_name(&case, name), "DependencyNotReady", "lockstep-z-base")
            .await;
        assert_eq!(case.fetch(kinds::CONFIG_MAP, name).await.text("/data/key"), Some("1.0.0"));
    }
    case.open_gate().await;
    for name in dependents {
        case.wait_for_ready(&release_name(&case, name), "UpgradeSucceeded", "2.0.0").await;
    }
}

/// The chart lies in the same commit, so its source has it before the values are applied.
#[tokio::test]
async fn a_chart_changes_together_with_its_values() {
    let case = Case::new("together").await;
    let commit = async |version: &str, key: &str, extra: &str| {
        let chart =
            json!({"chart": "chart", "version": "*", "sourceRef": {"kind": "GitRepository"}});
        let spec = json!({"chart": {"spec": chart}, "valuesFrom": [{"kind": "ConfigMap", "name": case.name}]});
        let values = object(
            &kinds::CONFIG_MAP,
            case.name,
            json!({"data": {"values.yaml": format!("{key}: ours")}}),
        );
        let files = [
            (
                "chart/Chart.yaml",
                json!({"apiVersion": "v2", "name": "app", "version": version}).to_string(),
            ),
            (
                "chart/templates/a.yaml",
                config_map("seen", &format!("{{{{ .Values.{key} | default `unset` }}}}")),
            ),
            ("hub/release.yaml", release(case.name, spec).to_string()),
            ("hub/values.yaml", values.to_string()),
            ("hub/extra.yaml", extra.into()),
        ];
        case.commit(&files).await
    };
    let name = case.object_ref(kinds::HELM_RELEASE);
    let extra = config_map("together-extra", "1");
    commit("1.0.0", "old", &extra).await;
    case.apply(on_hub(&case)).await;
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    commit("2.0.0", "new", &extra).await;
    case.wait_for_ready(&name, "UpgradeSucceeded", "2.0.0").await;
    commit("3.0.0", "newer", "kind: [").await;
    case.wait_for_ready(&name, "DependencyNotReady", "has not applied its revision").await;
    commit("3.0.0", "newer", &extra).await;
    case.wait_for_ready(&name, "UpgradeSucceeded", "app@3.0.0 as together/together.v3").await;
    for revision in 1..=3 {
        let manifest = succeeded(
            case.run("site-1", &format!("helm get manifest together --revision {revision}")),
        );
        assert!(manifest.contains("ours"), "{revision}: {manifest}");
    }
}

#[tokio::test]
async fn a_source_whose_spec_has_changed_is_waited_for() {
    let case = Case::new("refetch").await;
    case.commit(&[("a/a.yaml", config_map("a", "1")), ("b/b.yaml", config_map("b", "stale"))])
        .await;
    let name = case.apply(kustomization(case.name, json!({"path": "a"}))).await;
    case.wait_for_ready(&name, APPLIED, "").await;
    case.change(&case.object_ref(kinds::GIT_REPOSITORY), json!({"ref": {"branch": "next"}})).await;
    case.wait_for_ready(&name, "ArtifactFailed", "has not fetched its present spec").await;
    case.change(&name, json!({"path": "b"})).await;
    case.wait_for_ready(&name, "ArtifactFailed", "has not fetched its present spec").await;
    assert!(
        case.site_has(kinds::CONFIG_MAP, "a").await && !case.site_has(kinds::CONFIG_MAP, "b").await
    );
}

#[tokio::test]
async fn a_dependency_outlasts_the_dependents_that_are_deleted_with_it() {
    let case = Case::new("last").await;
    let hook = format!(
        "{{{{ if eq .Release.Name `user` }}}}{}{{{{ end }}}}",
        job("leave", Some("pre-delete"), gated())
    );
    case.publish(
        "1.0.0",
        &[("templates/a.yaml", config_map("{{ .Release.Name }}", "1")), ("templates/b.yaml", hook)],
    )
    .await;
    let held = object(
        &kinds::CONFIG_MAP,
        "held",
        json!({"metadata": {"finalizers": ["example.org/hold"]}}),
    );
    case.commit(&[("base/a.yaml", config_map("applied", "1")), ("user/a.yaml", held.to_string())])
        .await;
    let depends = json!({"dependsOn": [{"name": "last-base"}]});
    let folder = |path, spec| {
        named(
            &format!("last-{path}"),
            kustomization(case.name, merged(json!({"path": path}), spec)),
        )
    };
    let mut all = Vec::new();
    for manifest in [
        release_of(&case, "base", "*", json!({})),
        folder("base", json!({})),
        release_of(&case, "user", "*", depends.clone()),
        folder("user", depends),
    ] {
        all.push(case.apply(manifest).await);
    }
    case.wait_for_ready(&all[2], "InstallSucceeded", "").await;
    case.wait_for_ready(&all[3], APPLIED, "").await;

    for name in &all {
        case.hub.delete(name).await.unwrap();
    }
    case.wait_for_ready(&all[3], "Progressing", "waiting for the deletion of ConfigMap/last/held")
        .await;
    for base in &all[..2] {
        case.wait_for_ready(base, "DependencyNotReady", "last-user, which depends on it").await;
    }
    assert!(
        case.site_has(kinds::CONFIG_MAP, "base").await
            && case.site_has(kinds::CONFIG_MAP, "applied").await
    );
    case.open_gate().await;
    case.site
        .merge_patch(
            &case.at_site(kinds::CONFIG_MAP, "held"),
            &json!({"metadata": {"finalizers": null}}),
        )
        .await
        .unwrap();
    for name in &all {
        until(&case.hub, name, |found| found.is_none()).await;
    }
    assert!(
        !case.site_has(kinds::CONFIG_MAP, "base").await
            && !case.site_has(kinds::CONFIG_MAP, "applied").await
    );
}
