//! StarlingX's own commands, and what metadata.yaml asks for.

use farside_api::app::AppState::*;
use farside_api::{ObjectRef, kinds};
use serde_json::json;

use super::{assert_contains, mute, values};
use crate::harness::{Case, FARSIDE, succeeded};

#[tokio::test]
async fn starlingxs_commands_work_on_the_hubs_own_cluster() {
    let case = Case::new("app-system").await;
    std::os::unix::fs::symlink(FARSIDE, case.layout.bin().join("system")).unwrap();
    let system = |line: &str| {
        succeeded(case.run("hub", &format!("system {line}")))
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    };
    let word = async |part: &str| {
        let found =
            case.hub.get(&case.at_site(kinds::CONFIG_MAP, &format!("p-{part}"))).await.unwrap();
        found.map(|found| found.text("/data/key").unwrap().to_owned())
    };
    let app = ObjectRef::new(kinds::APP, "default", case.name);
    let rules = "disabled_charts: [spare]\nbehavior: {forbidden_manual_operations: [remove, delete], evaluate_reapply: {triggers: [{type: on-demand-reapply}]}}";
    let parts = [("web", json!({})), ("spare", json!({}))];
    let folder = case.armada("1.0-1", rules, &parts);
    std::fs::write(case.layout.root().join(&folder).join("metadata.yaml"), rules).unwrap();
    assert_contains(
        &system(&format!("application-upload {folder} -n app-system -v 1.0-1")),
        &["| status | uploaded |", "| manifest_name | the-manifest |"],
    );
    let header = "| application | version | manifest name | manifest file | status | progress |";
    assert_contains(
        &system("application-list --nowrap"),
        &[header, "| app-system | 1.0-1 | the-manifest | manifest.yaml | uploaded | completed |"],
    );
    assert_contains(
        &system("helm-override-list app-system -l"),
        &["| spare | ['app-system'] | [False] |", "| web | ['app-system'] | [True] |"],
    );
    system("helm-chart-attribute-modify app-system spare app-system --enabled true");
    system("helm-override-update app-system web app-system --set dropped=1");
    system("helm-override-update app-system web app-system --set word=mine");
    std::fs::write(case.file("values.yaml"), "other: file\n").unwrap();
    system(
        "helm-override-update app-system web app-system --reuse-values --values app-system-values.yaml",
    );
    let shown = system("helm-override-show app-system web app-system");
    assert_contains(
        &shown,
        &[
            "| attributes | enabled: true |",
            "| user_overrides | other: file | | | word: mine |",
            "| system_overrides | None |",
        ],
    );
    assert_contains(&system("application-apply app-system"), &["application-show app-system"]);
    case.reaches(&app, Applied, "1.0-1").await;
    assert_eq!(
        [word("web").await, word("spare").await],
        [Some("mine".into()), Some("chart".into())]
    );
    assert_eq!(
        system("application-show app-system --column status --column active --format value"),
        "True applied"
    );
    system("helm-override-update app-system web app-system --set word=now --reapply");
    case.reaches(&app, Applied, "1.0-1").await;
    assert_eq!(word("web").await.unwrap(), "now");

    // The values are dropped by default, and the flag keeps the switches.
    system(&format!(
        "application-update {} --reuse-attributes true",
        case.fluxed("2.0-1", rules, &parts)
    ));
    case.reaches(&app, Applied, "2.0-1").await;
    assert_eq!(
        [word("web").await, word("spare").await],
        [Some("chart".into()), Some("chart".into())]
    );
    assert_contains(
        &system("application-list"),
        &["| app-system-fluxcd-manifests | fluxcd-manifests | applied |"],
    );

    assert_contains(
        &case.refusal("system application-remove app-system"),
        &["forbids its removal"],
    );
    assert_eq!(case.hub.get(&app).await.unwrap().unwrap().text("/spec/state"), Some("applied"));
    system("application-remove app-system -f");
    case.reaches(&app, Uploaded, "2.0-1").await;
    assert_contains(
        &case.refusal("system application-delete app-system"),
        &["forbids its deletion"],
    );
    assert_eq!(
        (system("application-delete app-system --force").as_str(), word("web").await),
        ("Application app-system deleted.", None)
    );
}

#[tokio::test]
async fn metadata_bounds_an_update_and_brings_what_is_needed() {
    let case = Case::new("app-rules").await;
    let app = case.app();
    let web = [("web", json!({}))];
    let needs = r"dependent_apps: [[{name: absent, action: apply}, {name: app-base, version: '1\.\d-\d', action: apply}]]";
    case.farside(&format!(
        "app upload {} --site site-1 --auto-update",
        case.armada("1.0-1", needs, &web)
    ));
    assert_contains(&case.refusal("app apply app-rules"), &["it needs absent .* or app-base"]);
    case.farside(&format!(
        "app upload {} --site site-1",
        case.package("app-base", "1.0-1", "", &[("base", json!({}))])
    ));
    case.farside("app apply app-rules --wait");
    assert!(case.word("base").await.is_some());
    assert_contains(
        &case.refusal("app remove app-base"),
        &["app-rules 1.0-1 needs app-base 1.0-1"],
    );

    for (version, metadata, words) in [
        (
            "0.1-1",
            "supported_k8s_version: {maximum: 1.20}",
            "supports Kubernetes up to 1.20, and the cluster runs v1.",
        ),
        ("0.2-1", "upgrades: {from_versions: [0.1-1]}", "only from 0.1-1, not from 1.0-1"),
    ] {
        assert_contains(
            &case.refusal(&format!("app update {}", case.armada(version, metadata, &web))),
            &[words],
        );
    }
    let twin = case.package("app-twin", "1.0-1", "", &web);
    case.farside(&format!("app upload {twin} --site site-1"));
    assert_contains(
        &case.refusal("app apply app-twin"),
        &["app-rules/p-web belongs to app-rules.site-1"],
    );
    std::fs::write(case.layout.root().join(&twin).join("extra"), "").unwrap();
    assert_contains(
        &case.refusal(&format!("app upload {twin} --package-only")),
        &["with other content"],
    );

    // The newer one keeps its chart's version, and changes its files.
    case.farside(&format!(
        "app upload --package-only {}",
        case.armada("9.0-1", "upgrades: {auto_update: false}", &web)
    ));
    let newer = case.armada("2.0-1", "", &web);
    std::fs::write(
        case.layout.root().join(&newer).join("charts/part/values.yaml"),
        "word: rebuilt",
    )
    .unwrap();
    case.farside(&format!("app upload --package-only {newer}"));
    case.reaches(&app, Applied, "2.0-1").await;
    assert_eq!(case.word("web").await.unwrap(), "rebuilt");

    let stays = "upgrades: {update_failure_no_rollback: true, auto_update: false}";
    let broken = case.armada(
        "3.0-1",
        stays,
        &[("web", values(json!({"word": "three"}))), ("bad", mute()), ("never", json!({}))],
    );
    assert_contains(
        &case.refusal(&format!("app update {broken} --wait")),
        &["3.0-1 at site-1 is apply-failed", "say a word"],
    );
    assert_eq!([case.word("web").await, case.word("never").await], [Some("three".into()), None]);
    case.farside("app rollback app-rules --wait");
    assert_eq!(case.word("web").await.unwrap(), "rebuilt");
}

#[tokio::test]
async fn wait_labels_hold_the_next_chart_back_until_they_time_out() {
    let case = Case::new("app-waits").await;
    let waits = |seconds: u32| json!({"wait": {"timeout": seconds, "labels": {"app": "outside"}}});
    case.farside(&format!(
        "app upload {} --site site-1",
        case.armada("1.0-1", "", &[("first", waits(1)), ("next", json!({}))])
    ));
    assert_contains(
        &case.refusal("app apply app-waits --wait"),
        &["apply-failed", "after 1s, still waiting for a Pod labelled app=outside"],
    );
    case.farside("app remove app-waits --wait");
    case.farside("app delete app-waits");

    case.farside(&format!(
        "app upload {} --site site-1",
        case.armada("1.0-2", "", &[("first", waits(600)), ("next", json!({}))])
    ));
    case.farside("app apply app-waits");
    case.wait_for_ready(&case.app(), "Progressing", "labelled app=outside").await;
    assert_contains(
        &case.farside("app abort app-waits --wait"),
        &["is apply-failed", "it was aborted"],
    );
    case.farside("app apply app-waits");
    case.wait_for_ready(&case.app(), "Progressing", "labelled app=outside").await;
    assert_eq!(case.word("next").await, None);
    let mut outside: serde_json::Value =
        serde_json::from_str(&crate::manifests::deployment("outside", json!({}))).unwrap();
    outside["metadata"]["namespace"] = case.name.into();
    case.site.apply("test", &outside).await.unwrap();
    case.reaches(&case.app(), Applied, "1.0-2").await;
    case.site.delete(&ObjectRef::from_manifest(&outside)).await.unwrap();
}
