use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::kinds;
use serde_json::json;

use crate::harness::Case;
use crate::manifests::*;

#[tokio::test]
async fn each_kind_of_reference_finds_its_commit() {
    let case = Case::new("references").await;
    let mut commits = Vec::new();
    for (number, tag) in ["v1.0.0", "v1.2.0", "v2.0.0"].into_iter().enumerate() {
        commits.push(case.commit(&[("deep/a.yaml", config_map("a", &number.to_string()))]).await);
        case.origin.tag("git/references", tag, &commits[number]).unwrap();
    }
    let source = case.object_ref(kinds::GIT_REPOSITORY);
    let applied = case.apply(kustomization(case.name, json!({}))).await;
    for (reference, lead, number) in [
        (json!({"branch": "main"}), "main@", 2),
        (json!({"tag": "v1.0.0"}), "v1.0.0@", 0),
        (json!({"semver": "1.x"}), "v1.2.0@", 1),
        (json!({"commit": commits[0], "branch": null}), "", 0),
    ] {
        case.change(&source, json!({"ref": reference})).await;
        case.wait_for_ready(
            &applied,
            "ReconciliationSucceeded",
            &format!(": {lead}sha1:{}", commits[number]),
        )
        .await;
        let map = case.site.get(&case.at_site(kinds::CONFIG_MAP, "a")).await.unwrap().unwrap();
        assert_eq!(map.text("/data/key"), Some(&*number.to_string()));
    }
    case.change(&source, json!({"ref": {"commit": null, "semver": null, "tag": "v9"}})).await;
    let failed = case.wait_for_ready(&source, "GitOperationFailed", "has no tag v9").await;
    assert_eq!(failed.text("/status/artifact/revision"), Some(&*format!("sha1:{}", commits[0])));
    case.change(&source, json!({"url": "git@localhost:a"})).await;
    assert!(
        case.wait_for_ready(&source, "URLInvalid", "http://").await.conditions().is_true("Stalled")
    );
}

#[tokio::test]
async fn private_repositories_take_a_secret_and_a_ca() {
    let case = Case::new("private").await;
    case.commit(&[("a.yaml", config_map("a", "1"))]).await;
    case.publish("1.0.0", &[("templates/b.yaml", config_map("b", "1"))]).await;
    let header = format!("Basic {}", BASE64_STANDARD.encode("user:right-horse"));
    for (kind, repository) in
        [(kinds::GIT_REPOSITORY, "git/private"), (kinds::HELM_REPOSITORY, "charts/private")]
    {
        case.origin.protect(repository, &header).unwrap();
        let source = case.object_ref(kind);
        let (url, authority) = case.origin.secure_url(repository).unwrap();
        let secret = |password: &str, authority: &str| {
            let data = json!({"username": "user", "password": password, "ca.crt": authority});
            object(&kinds::SECRET, "private", json!({"stringData": data}))
        };
        case.apply(secret("wrong-horse", &authority)).await;
        case.change(&source, json!({"url": url, "secretRef": {"name": "private"}})).await;
        let refused = case.wait_for_ready(&source, "AuthenticationFailed", "401").await;
        assert!(!refused.body["status"].to_string().contains("horse"));
        case.apply(secret("right-horse", &authority)).await;
        case.wait_for_ready(&source, "Succeeded", "stored revision").await;
    }
    case.wait_for_ready(&case.apply(release(case.name, json!({}))).await, "InstallSucceeded", "")
        .await;

    let source = case.object_ref(kinds::GIT_REPOSITORY);
    case.change(&source, json!({"secretRef": null})).await;
    case.wait_for_ready(&source, "GitOperationFailed", "certificate").await;
}

/// Both sources have an interval of an hour.
#[tokio::test]
async fn a_damaged_copy_is_fetched_again_at_once() {
    let case = Case::new("damaged-copy").await;
    case.commit(&[("a.yaml", config_map("a", "1"))]).await;
    case.publish("1.0.0", &[("templates/b.yaml", config_map("b", "1"))]).await;
    for kind in [kinds::GIT_REPOSITORY, kinds::HELM_REPOSITORY] {
        let source = case.wait_for_ready(&case.object_ref(kind), "Succeeded", "").await;
        let store = case.layout.state("hub").join("hub/artifacts/v1");
        let copy = store.join(source.text("/status/artifact/path").unwrap());
        assert!(copy.is_file());
        std::fs::write(copy, "torn").unwrap();
    }
    let applied = case.apply(kustomization(case.name, json!({}))).await;
    case.wait_for_ready(&applied, "ReconciliationSucceeded", "").await;
    case.wait_for_ready(&case.apply(release(case.name, json!({}))).await, "InstallSucceeded", "")
        .await;
}
