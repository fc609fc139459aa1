//! Kustomizations that name files and Git folders by URL.

use farside_api::kinds;
use serde_json::json;

use crate::harness::Case;
use crate::manifests::*;

fn resources(list: &[&str]) -> String {
    json!({"resources": list}).to_string()
}

/// Publishes a base that has a remote base of its own, and a file, and gives a kustomization of both.
pub fn overlay(case: &Case) -> String {
    let repository = format!("git/{}-base", case.name);
    let url = case.origin.url(&repository);
    let inner = format!("{url}//inner?ref=v1");
    let files = |word| {
        tree(&[
            ("app/kustomization.yaml", resources(&["../common", &inner])),
            ("common/kustomization.yaml", resources(&["a.yaml"])),
            ("common/a.yaml", config_map("a", word)),
            ("inner/kustomization.yaml", resources(&["b.yaml"])),
            ("inner/b.yaml", config_map("b", word)),
            ("rogue/kustomization.yaml", resources(&["../../private.yaml"])),
        ])
    };
    let first = case.origin.commit(&repository, "main", &files("tagged")).unwrap();
    case.origin.tag(&repository, "v1", &first).unwrap();
    case.origin.commit(&repository, "main", &files("newest")).unwrap();
    let folder = format!("charts/{}", case.name);
    tree(&[("c.yaml", config_map("c", "file"))])
        .write_to(&case.layout.root().join("origin").join(&folder))
        .unwrap();
    resources(&[&format!("{url}//app"), &format!("{}/c.yaml", case.origin.url(&folder))])
}

#[tokio::test]
async fn remote_bases_are_fetched_and_stay_within_their_repository() {
    let case = Case::new("remote").await;
    let base = case.origin.url("git/remote-base");
    let files = [
        ("good/kustomization.yaml", overlay(&case)),
        ("rogue/kustomization.yaml", resources(&[&format!("{base}//rogue")])),
        ("rogue/private.yaml", config_map("private", "1")),
        ("absent/kustomization.yaml", resources(&[&format!("{base}//app?ref=v2")])),
        ("local/kustomization.yaml", resources(&["file:///etc"])),
    ];
    case.commit(&files).await;
    let name = case.apply(kustomization(case.name, json!({"path": "good"}))).await;
    case.wait_for_ready(&name, "ReconciliationSucceeded", "").await;
    for (path, words) in [
        ("rogue", "is outside the remote base's repository"),
        ("absent", "it has no tag or branch v2"),
        ("local", "a remote base must be public"),
    ] {
        case.change(&name, json!({"path": path})).await;
        case.wait_for_ready(&name, "BuildFailed", words).await;
    }
    for (map, word) in [("a", "newest"), ("b", "tagged"), ("c", "file")] {
        assert_eq!(case.fetch(kinds::CONFIG_MAP, map).await.text("/data/key"), Some(word));
    }
}
