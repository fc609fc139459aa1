//! Plain charts and kustomize folders as Apps.

use farside_api::app::AppState::Applied;
use farside_api::{ObjectRef, kinds};
use serde_json::json;

use super::assert_contains;
use crate::harness::{Case, until};
use crate::manifests::*;

impl Case {
    async fn key(&self, name: &str) -> String {
        self.fetch(kinds::CONFIG_MAP, name).await.text("/data/key").unwrap().into()
    }
}

#[tokio::test]
async fn a_chart_is_an_app_from_a_tarball_or_a_repository() {
    let case = Case::new("plain").await;
    for version in ["1.0.0", "2.0.0"] {
        let map =
            config_map("a", &format!("{{{{ .Values.word }}}} {version} {{{{ .Release.Name }}}}"));
        let files = [("templates/a.yaml", map), ("values.yaml", "word: chart".into())];
        case.origin.publish_chart("charts/plain", &chart(version, &files)).unwrap();
    }
    case.farside("app upload origin/charts/plain/app-1.0.0.tgz --app-name plain --site site-1 --release-name own");
    case.farside("app override set plain plain --set word=mine");
    case.farside("app apply plain --wait");
    assert_eq!(case.key("a").await, "mine 1.0.0 own");
    let function = ObjectRef { kind: kinds::NF_DEPLOYMENT, ..case.app() };
    case.wait_for_ready(&function, "Ready", "HelmRelease").await;
    let namespace =
        case.site.get(&ObjectRef::new(kinds::NAMESPACE, "", "plain")).await.unwrap().unwrap();
    assert_eq!(namespace.label("pod-security.kubernetes.io/enforce"), None);

    case.origin.protect("charts/plain", "Bearer right-horse").unwrap();
    let remote = format!("app --repo {} --app-name plain", case.origin.url("charts/plain"));
    assert_contains(&case.refusal(&format!("app update {remote} -v 2.0.0")), &["401", "secretRef"]);
    case.apply(object(
        &kinds::SECRET,
        "plain",
        json!({"stringData": {"bearerToken": "right-horse"}}),
    ))
    .await;
    assert_contains(
        &case.refusal(&format!("app update {remote} --secret plain -v 2.x")),
        &["no version 2.x", "2.0.0"],
    );
    assert_contains(
        &case.farside(&format!("app diff plain {remote} --secret plain -v 2.0.0")),
        &["- data.key: \"mine 1.0.0", "+ data.key: \"mine 2.0.0"],
    );
    case.farside(&format!("app update {remote} --secret plain -v 2.0.0 --wait"));
    assert_eq!(case.key("a").await, "mine 2.0.0 own");
    case.farside("app rollback plain --wait");
    assert_eq!(case.key("a").await, "mine 1.0.0 own");
    assert_contains(&case.farside("app history plain"), &["rollback", "update", "2.0.0"]);

    case.farside("app remove plain --wait");
    assert!(!case.site_has(kinds::CONFIG_MAP, "a").await);
    until(&case.hub, &function, |found| found.is_none()).await;
}

#[tokio::test]
async fn a_kustomize_folder_is_an_app() {
    let case = Case::new("folder").await;
    let commit = |text: &str, more: &str| {
        let web = merged(
            serde_json::from_str(&deployment("web", unpullable())).unwrap(),
            json!({"spec": {"replicas": "${count:=0}"}}),
        );
        let widget = object(&farside_api::Kind::new("folder.test/v1", "Widget"), "w", json!({}));
        let files = [
            ("base/a.yaml", config_map("a", text)),
            ("base/b.yaml", config_map(more, "x")),
            (
                "base/rest.yaml",
                [web.to_string(), definition("folder.test", "Widget"), widget.to_string()]
                    .join("\n---\n"),
            ),
            ("base/kustomization.yaml", "resources: [a.yaml, b.yaml, rest.yaml]".into()),
            ("edge/kustomization.yaml", "resources: [../base]".into()),
        ];
        let commit = case.origin.commit("git/folder", "main", &tree(&files)).unwrap();
        json!({"application": "folder", "git": {"url": case.origin.url("git/folder"), "ref": commit, "path": "edge"}})
    };
    let first = commit("{{{ .Values }} ${word} ${HOME} \"${word}\"", "old");
    let images =
        json!([{"name": "localhost/never-pushed", "newName": "localhost/farside/busybox"}]);
    let values = json!({"substitute": {"word": "a\n\"b: ${count}", "count": 1}, "images": images});
    let spec = json!({"site": "site-1", "state": "applied", "source": first, "values": values});
    let app = case.apply(object(&kinds::APP, "folder.site-1", json!({"spec": spec}))).await;
    let version = |source: &serde_json::Value| source["git"]["ref"].as_str().unwrap().to_owned();
    case.reaches(&app, Applied, &version(&first)).await;
    let text = "{{{ .Values }} a\n\"b: ${count} ${HOME} \"a\n\"b: ${count}\"";
    assert_eq!(case.key("a").await, text);
    assert_eq!(
        case.fetch(kinds::DEPLOYMENT, "web").await.integer("/status/readyReplicas"),
        Some(1)
    );

    let second = commit("${word}", "new");
    case.change(&app, json!({"source": second})).await;
    case.reaches(&app, Applied, &version(&second)).await;
    assert!(
        case.site_has(kinds::CONFIG_MAP, "new").await
            && !case.site_has(kinds::CONFIG_MAP, "old").await
    );
    case.farside("app override set folder folder --set substitute.word=mine");
    assert_contains(&case.farside("app diff folder"), &["+ data.key: \"mine"]);
    case.farside("app rollback folder --wait");
    assert_eq!(case.key("a").await, text);
    case.farside("app override set folder folder --set substitute.wrod=mine");
    assert_contains(&case.refusal("app apply folder --wait"), &["wrod"]);
}
